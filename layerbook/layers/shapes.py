"""What follows from a model's stated inputs, with no data: checks, shapes and first weights.

The model is lowered once, with a name for each free length. Only where a layer branches on such a
length is it lowered again, once for each case.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from layerbook import dims
from layerbook.dims.algebra import substituted
from layerbook.dims.cases import Case, each_case
from layerbook.dims.parsing import LONGEST
from layerbook.dims.solving import solve
from layerbook.errors import LayerbookError, ShapeError, WeightsError
from layerbook.jsontext import inline
from layerbook.layers.fields import SampleShape
from layerbook.layers.lowering import Slot, Trace
from layerbook.layers.signature import Port, Signature
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, Shape, Value, placeholder
from layerbook.ops.random import random_key
from layerbook.ops.types import is_float
from layerbook.tensor import Tensor

if TYPE_CHECKING:
    from layerbook.layers.base import Layer

FREE_LENGTH = 224  # what a free length is shown and timed at, unless the user gives one
MOST_WEIGHTS = 2**32  # values that one model may be initialized with
_MOST_CASES = 32


def symbolic_inputs(ports: Sequence[Port]) -> tuple[Value, ...]:
    """For ports in which every length is a number or a name, as `Layer.input_ports` gives."""

    def lengths(port: Port) -> tuple[Any, ...]:
        return tuple(dims.named(n) if isinstance(n, str) else n for n in port.shape or ())

    return tuple(placeholder(lengths(port), port.exact_type or FLOAT) for port in ports)


def cases(tree: Tree, ports: Sequence[Port], sizes: Any = None) -> Iterator[tuple[Case, Trace]]:
    """The lowering in each case, up to a limit, with its errors in `shape_errors`.

    A user's layer that needs a free length as a number gets it from `sizes`, by name.
    """
    symbolic = symbolic_inputs(ports)

    def lowered(as_numbers: bool = False) -> Trace:
        trace = Trace(tree)
        numbered = (placeholder(tuple(map(int, x.shape)), x.dtype) for x in symbolic)
        with contextlib.suppress(ShapeError):
            trace.lower([*numbered] if as_numbers else symbolic, FLOAT)
        return trace

    sizes, run = sizes or _sizes(ports, 2, [FREE_LENGTH]), lowered
    try:
        for case, trace in islice(each_case(run, sizes), _MOST_CASES):
            yield case, trace
            if case.specialized:
                break
        else:
            return
    except LayerbookError:
        raise
    except Exception:  # a user's layer may refuse a case in its own way, as with an assert
        run = partial(lowered, as_numbers=True)
        yield next(each_case(run, sizes))
    # Code that needs a free length as a number has a case for every number, and nothing can be
    # proved of it. One more, far from the first, shows what does depend on that number.
    yield next(each_case(run, _sizes(ports, 3, [2 * FREE_LENGTH])))


def _sizes(ports: Sequence[Port], batch: int, lengths: Sequence[int]) -> Any:
    """A number for each name: the batch on first axes, and these lengths in turn on the others."""
    shapes = [port.shape or () for port in ports]
    free = dict.fromkeys(n for shape in shapes for n in shape[1:] if isinstance(n, str))
    batches = {n: batch for shape in shapes for n in shape[:1] if isinstance(n, str)}
    return dict(zip(free, cycle(lengths))) | batches


def check_shapes(tree: Tree, on_load: bool = False) -> None:
    """Raise if the model can run at no size.

    `on_load` raises only mistakes in fixed lengths, so that any other can be opened and mended.
    """
    model = tree.root
    if not (model.input_shape is not None or model.signature) or not (ports := model.input_ports()):
        return
    certain = _certain_errors(tree, ports, on_load)
    if certain and ports[1:] and not model.signature:  # `input_shape` does not tie the batches
        apart = [p.replace(shape=(f"batch{i}", *(p.shape or ())[1:])) for i, p in enumerate(ports)]
        certain = certain if _certain_errors(tree, apart, on_load) else []
    if certain:
        samples = model.input_shapes()
        advice = _advice(model, samples[0]) if len(samples) == 1 and not model.signature else []
        raise ShapeError("\n".join(certain + advice))


def _certain_errors(tree: Tree, ports: Sequence[Port], on_load: bool) -> list[str]:
    """Why inputs of these shapes fit at no size. Empty unless that is proved."""
    failures, is_complete = [], True
    for case, trace in cases(tree, ports):
        errors = trace.shape_errors
        if any(isinstance(error, dims.UndecidedError) for error in errors):
            return []
        lines = [str(error) for error in errors if error.blocks_loading or not on_load]
        if not (lines or on_load):
            lines = conflicts(case) or _misstated_outputs(tree.root, trace, case)
        if not lines:
            return []
        failures.append(lines)
        is_complete = not case.specialized and len(failures) < _MOST_CASES
    return [line for line in failures[0] if is_complete or all(line in f for f in failures)]


def conflicts(facts: dims.Facts) -> list[str]:
    """A message if no size meets all the constraints, and else none."""
    needs = [f"{each.where} needs {each.text}" for each in solve(facts).conflict[-3:]]
    return [f"no size of input suits every layer: {'; '.join(needs)}"] if needs else []


def _misstated_outputs(model: Layer, trace: Trace, case: Case) -> list[str]:
    ports = model.signature.outputs if model.signature else ()
    if ports and len(ports) != len(trace.outputs):
        return [f"the signature has {len(ports)} outputs, and the model gives {len(trace.outputs)}"]

    def fits(stated: int | str | None, length: dims.Length) -> bool:
        try:  # a name that no input has stands for any length
            value = (
                dims.evaluated(stated, trace.lengths.__getitem__)
                if isinstance(stated, str)
                else stated
            )
        except KeyError:
            return True
        return value is None or dims.expect_equal(value, length)

    lines = []
    for port, y in zip(ports, trace.outputs):
        with case.active():
            shape = port.shape
            if shape is not None and not (len(shape) == y.ndim and all(map(fits, shape, y.shape))):
                lines.append(f"{port.name} the shape {inline(shape)}, but it has {y.shape}")
        exact = port.exact_type
        if port.dtype and not (is_float(y.dtype) if exact is None else y.dtype == exact):
            lines.append(f"{port.name} the type {port.dtype}, but it has {y.dtype}")
    return [f"the signature gives {line}" for line in lines]


def _advice(model: Layer, shape: SampleShape) -> list[str]:
    """For a shape that is written as other libraries have it, if ours would fit."""
    guesses = {}
    if shape[1:] and (shape[0] is None or len(shape) == 4):
        guesses["leaves out the batch"] = shape[1:]
    if len(shape) in (3, 4) and shape[-1] in (1, 3):
        guesses["is [bands, height, width]"] = (shape[-1], *shape[-3:-1])
    for rule, guess in guesses.items():
        meant = model.replace(input_shape=guess)
        if any(not trace.shape_errors for _, trace in cases(Tree(meant), meant.input_ports())):
            return [f"input_shape {rule}; did you mean {inline(guess)}?"]
    return []


def inferred_signature(model: Layer) -> Signature:
    """The model's inputs, and its outputs as the graph proves them. What it cannot is null."""
    ports = model.input_ports()
    traces = [trace for _, trace in cases(Tree(model), ports)] if ports else []
    found = [trace.outputs for trace in traces if not trace.shape_errors]
    names = model.output_names(len(found[0])) if found else ()
    return Signature(inputs=ports, outputs=tuple(map(_output_port, names, zip(*found))))


def _output_port(name: str, ys: Sequence[Value]) -> Port:
    """What holds of one output in every case."""

    def agreed(lengths: Sequence[dims.Length]) -> int | str | None:
        text, *others = {repr(n) for n in lengths}
        if others or len(text) > LONGEST:
            return None
        return lengths[0] if isinstance(lengths[0], int) else text

    shape = tuple(map(agreed, zip(*(y.shape for y in ys))))
    same_rank = len({y.ndim for y in ys}) == 1
    return Port(name=name, dtype=ys[0].dtype.name, shape=shape if same_rank else None)  # type: ignore[arg-type]


def example_shapes(
    model: Layer, batch: int = 2, lengths: Sequence[int] = (FREE_LENGTH,)
) -> list[Shape]:
    """Input shapes that the model accepts, from this batch and these free lengths upwards.

    Free lengths take the numbers in turn. A number that is too large for one is halved.
    """
    tree, ports = Tree(model), model.input_ports()
    shapes = [x.shape for x in symbolic_inputs(ports)]
    near = _sizes(ports, batch, lengths)

    def nearest(case: Case) -> dict[str, int] | None:
        starts = dict(near)
        while (sizes := solve(case, [*near], starts).sizes) is not None:
            if not (too_long := [name for name in near if sizes[name] < starts[name]]):
                break
            starts |= {name: starts[name] // 2 for name in too_long}
        return sizes

    fitting = (nearest(case) for case, trace in cases(tree, ports, near) if not trace.shape_errors)
    found = [sizes for sizes in fitting if sizes is not None] or [near]
    best = min(found, key=lambda sizes: sum(abs(sizes[name] - near[name]) for name in near))
    return [tuple(substituted(n, best) for n in shape) for shape in shapes]


def first_weights(tree: Tree, ports: Sequence[Port], seed: int) -> dict[str, Tensor]:
    """Values for the missing weights. Each depends only on the seed, its key and its shape."""
    traces = [trace for _, trace in cases(tree, ports)]
    slots = {}
    for key in tree.missing():
        found = [trace.slots[key] for trace in traces if key in trace.slots]
        lengths = [n for slot in found for n in slot.value.shape]
        if (
            any(isinstance(n, dims.Dim) for n in lengths)
            or len({x.value.shape for x in found}) != 1
        ):
            cause = "".join(f"\n{error}" for error in traces[0].shape_errors)
            raise ShapeError(
                f"the shape of {key} does not follow from input_shape; "
                f"give every length that it depends on{cause}"
            )
        slots[key] = found[0]
    if (total := sum(prod(slot.value.shape) for slot in slots.values())) > MOST_WEIGHTS:
        raise WeightsError(f"a model may be given {MOST_WEIGHTS} weights at most, not {total}")
    return {key: _first_values(slot, seed, key) for key, slot in slots.items()}


def _first_values(slot: Slot, seed: int, key: str) -> Tensor:
    shape, dtype = slot.value.shape, slot.value.dtype
    if not callable(slot.initial):
        return Tensor.adopt(np.full(shape, slot.initial, dtype))
    values = slot.initial(np.random.default_rng(random_key(seed, key)), shape)
    return Tensor.adopt(np.array(values, dtype))
