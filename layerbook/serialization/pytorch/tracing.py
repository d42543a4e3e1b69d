"""Running torch.export, and noting which way the module's Python code went at each free length.

PyTorch's own guards cannot serve for that. They take every free length to be 2 or more, so a
branch on a batch of 1 leaves no trace in them, and most are about strides, which mean nothing here.
"""

import dataclasses
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from layerbook.errors import FormatError, LayerbookError

aten = torch.ops.aten
_MOST_TRACES = 8


class Traced(NamedTuple):
    program: ExportedProgram
    conditions: list[Any]  # SymPy relations between lengths, under which the graph is the module


def traced(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Traced:
    export = partial(_exported, module, args, kwargs, dynamic_shapes)
    first = export(set())
    # Export may since have found a symbol to equal another.
    shape_env = shape_env_of(first.program)
    final = {each: shape_env.replace(each) for each in first.conditions}

    def excluding(symbols: Collection[Any]) -> set[Any]:
        return {c for c, now in final.items() if any(_excludes_only_one(now, s) for s in symbols)}

    # Code such as `if length > 1 and is_causal` often makes the same graph either way.
    proved: list[set[Any]] = [set()]  # each choice of lengths that may be 1 together
    for symbol in sorted({s for each in final.values() for s in each.free_symbols}, key=str):
        if excluding([symbol]) and len(proved) < _MOST_TRACES:
            cases = [ones | {symbol} for ones in proved]
            if all(_is_same(export, first, excluding(ones), ones) for ones in cases):
                proved += cases
    needless = excluding(proved[-1])
    return Traced(first.program, [now for each, now in final.items() if each not in needless])


def shape_env_of(program: ExportedProgram) -> Any:
    """PyTorch's record of a program's symbols, if it has any."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return getattr(torch._guards.detect_fake_mode(examples), "shape_env", None)


def _excludes_only_one(condition: Any, symbol: Any) -> bool:
    larger = sympy.Dummy(integer=True, nonnegative=True) + 2
    return (condition.subs(symbol, 1), condition.subs(symbol, larger)) == (False, True)


def _is_same(export: Any, first: Traced, untrue: set[Any], ones: set[Any]) -> bool:
    """Whether the module makes the same graph where these symbols are 1, and so these untrue."""
    try:
        second = export(untrue)
    except LayerbookError:
        return False
    programs = first.program, second.program
    constants = (list(each.constants.values()) for each in programs)
    return (
        set(second.conditions) <= set(first.conditions)
        and _steps(programs[0], ones) == _steps(programs[1], ones)
        and all(map(torch.equal, *constants))
    )


def _steps(program: ExportedProgram, ones: set[Any]) -> list[str]:
    """What a program does where these symbols are 1, as text."""
    steps = []
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            args, kwargs = node.args, node.kwargs
            if node.target is aten.scaled_dot_product_attention.default:
                keys = args[1].meta["val"].shape[-2]
                if isinstance(keys, torch.SymInt) and keys.node.expr in ones:
                    # A single key is never hidden, so `is_causal` makes no difference.
                    args = (*args, *(None, 0.0)[len(args) - 3 :])[:5]
            steps.append(f"{node.name} = {node.target}{args}{kwargs}")
    return steps


def _exported(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, untrue: set[Any]
) -> Traced:
    conditions: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(_in_inference(module))
        stack.enter_context(_noting_branches(conditions, untrue))
        stack.enter_context(_without_unrolling())
        stack.enter_context(module.register_forward_hook(lambda _, __, y: _plain(y)))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            program = _program(module, args, kwargs, dynamic_shapes)
        except Exception as error:  # the module's own code may raise anything
            reason = str(error).strip().partition("\n\n")[0][:1000]
            raise FormatError(
                f"torch.export cannot trace {type(module).__name__} on these inputs: "
                f"{type(error).__name__}: {reason}"
            ) from error
    return Traced(program, list(dict.fromkeys(conditions)))


def _program(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    export = partial(torch.export.export, module, args, kwargs, dynamic_shapes=shapes, strict=False)
    try:
        with torch.enable_grad():  # or the module's own no_grad would leave no mark
            return export()
    except RuntimeError as error:
        if not re.search("in-?place", str(error)):
            raise
    with torch.no_grad():  # autograd forbids some writes that are fine in inference
        return export()


def _plain(output: Any) -> Any:
    """An output without the objects that torch.export refuses, such as a language model's cache."""

    def leaf(x: Any) -> Any:
        if dataclasses.is_dataclass(x):
            return {field.name: _plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
        if isinstance(x, Mapping):
            return _plain(dict(x))
        return x if isinstance(x, torch.Tensor | torch.SymInt | int | float) else None

    return pytree.tree_map(leaf, output)


@contextmanager
def _in_inference(module: torch.nn.Module) -> Iterator[None]:
    """Also turns off the fused kernels of PyTorch's transformers, which hide their modules."""
    modes = {each: each.training for each in module.modules()}
    was_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for each in modes:
            each.training = False
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        for each, mode in modes.items():
            each.training = mode


def _noting_branches(conditions: list[Any], untrue: set[Any]) -> Any:
    """While this is active, each use of a free length as a plain number or truth is noted.

    The code is sent the other way at the conditions that are to be `untrue`.
    """
    evaluate = SymNode.evaluate

    def noting(node: SymNode, *args: Any, **kwargs: Any) -> Any:
        asked = node.expr
        value = evaluate(node, *args, **kwargs)
        if not (asked.free_symbols and _is_in_forward()):
            return value
        if not node.is_bool():
            conditions.append(sympy.Eq(asked, value))
            return value
        if sys._getframe(2).f_code.co_name not in ("bool_", "expect_true"):
            return value  # PyTorch's C++ asks, to choose between ways that give the same values
        condition = asked if value else sympy.Not(asked)
        if condition in untrue:
            return not value
        conditions.append(condition)
        return value

    return patch.object(SymNode, "evaluate", noting)


def _is_in_forward() -> bool:
    """Whether the caller is a module's code, and not the inside of an operator."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("__torch_dispatch__", "_call_impl"):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "_call_impl")


@contextmanager
def _without_unrolling() -> Iterator[None]:
    """PyTorch finds a recurrence's shapes by running every step, which fixes the length."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    operators = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
    with ExitStack() as stack:
        for each in operators:
            stack.callback(each._dispatch_cache.clear)
            stack.enter_context(patch.dict(each.py_kernels, {key: _recurrent_shapes}))
            each._dispatch_cache.clear()
        yield


def _recurrent_shapes(x: Any, state: Any, *settings: Any) -> tuple[Any, ...]:
    states = [state] if isinstance(state, torch.Tensor) else state
    directions = 2 if settings[-2] else 1
    y = x.new_empty((*x.shape[:2], directions * states[0].shape[2]))
    return y, *map(torch.empty_like, states)
