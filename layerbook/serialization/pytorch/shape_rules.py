"""Stand-ins for what would fix a free length, as a recurrence does by running each step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def keeping_lengths_free() -> Iterator[None]:
    """While this is active, some operators just give empty tensors of the right shapes, and two
    functions that need plain numbers take free lengths too.
    """
    key, aten = torch._C.DispatchKey.CompositeImplicitAutograd, torch.ops.aten
    rules: dict[Any, Any] = {aten.take_along_dim.default: _taken_along}
    for name in "lstm", "gru", "rnn_tanh", "rnn_relu":
        rules[getattr(aten, name).input] = _recurrence
        rules[getattr(aten, f"{name}_cell").default] = _cell
    with ExitStack() as stack:
        for operator, rule in rules.items():
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(patch.dict(operator.py_kernels, {key: rule}))
            operator._dispatch_cache.clear()
        stack.enter_context(patch("math.sqrt", partial(_root, math.sqrt)))
        stack.enter_context(patch("torch.linspace", partial(_spaced, torch.linspace)))
        yield


def _root(plain: Any, x: Any) -> Any:
    return torch.sym_sqrt(x) if isinstance(x, torch.SymInt | torch.SymFloat) else plain(x)


def _spaced(plain: Any, start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not isinstance(steps, torch.SymInt):
        return plain(start, end, steps, **options)
    shares = torch.arange(steps, dtype=torch.float64) / torch.sym_max(steps - 1, 1)
    return (start + shares * (end - start)).to(options.get("dtype") or torch.get_default_dtype())


def _taken_along(x: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return x.new_empty(indices.numel())
    return x.new_empty(torch.broadcast_shapes(x.sum(dim, keepdim=True).shape, indices.shape))


def _recurrence(x: Any, state: Any, *settings: Any) -> tuple[Any, ...]:
    states = [state] if isinstance(state, torch.Tensor) else state
    directions = 2 if settings[-2] else 1
    y = x.new_empty((*x.shape[:2], directions * states[0].shape[2]))
    return y, *map(torch.empty_like, states)


def _cell(x: Any, state: Any, *weights: Any) -> Any:
    is_one = isinstance(state, torch.Tensor)
    return torch.empty_like(state) if is_one else tuple(map(torch.empty_like, state))
