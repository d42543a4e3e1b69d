"""Gradients along the last axes, one row at a time, so that each array crosses memory once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.cpu import loops, target
from layerbook.engines.cpu.schedule import Schedule
from layerbook.engines.cpu.slicing import EachSlice, Result
from layerbook.ops.fusion import FusedExpression, expression_of
from layerbook.ops.graph import DType, Graph, Shape, Value, ordered, placeholder
from layerbook.ops.reduction import Reduce, RowGradient

_MOST_ROWS = 64  # in one tile, which bounds the rounding error of its column sums


@dataclass(frozen=True, eq=False)
class EachRow(EachSlice):
    """All the parts of a RowGradient in one kernel. The graph has their whole shapes."""

    axes: tuple[int, ...] = ()


def by_row(value: Value) -> Value | None:
    if not isinstance(op := value.op, RowGradient) or value.constant:
        return None
    dy = value.inputs[0]
    if not dy.size or op.axes != tuple(range(dy.ndim - len(op.axes), dy.ndim)):
        return None
    each = _each_row(op.with_part(0), tuple((x.shape, x.dtype) for x in value.inputs))
    return Result(op.part)(each(*value.inputs))


@lru_cache(256)  # the parts of one gradient must get the very same op, to be merged
def _each_row(op: RowGradient, kinds: tuple[tuple[Shape, DType], ...]) -> EachRow:
    inputs = tuple(placeholder(*kind) for kind in kinds)
    return EachRow(Graph(inputs, tuple(op.parts(*inputs))), (), axes=op.axes)


def each_row(schedule: Schedule, op: EachRow, inputs: Sequence[Buffer]) -> list[Buffer]:
    """Add the steps, for inputs in C order, and return the results."""
    graph, shape, dtype = op.graph, inputs[0].shape, inputs[0].dtype
    columns = prod(shape[axis] for axis in op.axes)
    rows, first = prod(shape) // columns, len(shape) - len(op.axes)
    summed = [y for y in graph.outputs if isinstance(y.op, Reduce)]
    stored = {y: Buffer.new(shape, dtype) for y in graph.outputs if y not in summed}
    per_row = tuple(prod(x.shape[first:]) == 1 for x in inputs)

    work = rows * (10 * -(-columns // target.lanes(dtype)) + 20)
    chunk = min(-(-rows // schedule.work_items(work)), _MOST_ROWS)
    tiles, padded = -(-rows // chunk), round_up(columns, target.lanes(dtype))
    partials = [Buffer.new((tiles, padded), dtype) for _ in summed]
    arrays = [*partials, *stored.values(), *inputs]
    strides = [0] * len(partials) + [
        prod(x.shape[first:]) * (x.shape[:first] == shape[:first]) for x in arrays[len(partials) :]
    ]
    nest = [(rows, tuple(strides)), (columns, (1,) * len(arrays))]
    body = "rows.two_passes", per_row, *_formulas(graph, summed, [*stored])
    copies = [padded] * len(partials)
    loops.add_loop_nest(schedule, "each row", body, arrays, nest, work, (chunk, columns), copies)

    plain = FusedExpression((dtype.name,))
    for y, partial in zip(summed, partials):
        terms = partial.sliced(1, range(columns))
        total = loops.reduce(schedule, plain, [terms], [0], "Sum", terms.shape, 1).reshaped(y.shape)
        assert total is not None
        stored[y] = total
    return [stored[y] for y in graph.outputs]


def _formulas(graph: Graph, summed: list[Value], stored: list[Value]) -> tuple[Any, ...]:
    """The kernel's terms, column sums and results."""
    along_rows = [(x, x.op.mode) for x in ordered(stored) if isinstance(x.op, Reduce)]
    leaves = {x: i for i, x in enumerate([*graph.inputs, *(x for x, _ in along_rows)])}

    def formula(y: Value) -> tuple[FusedExpression, tuple[int, ...]]:
        values = ordered([y], leaves)
        operands = [x for x in values if x in leaves]
        expression = expression_of(operands, [x for x in values if x not in leaves])
        return expression, tuple(leaves[x] for x in operands)

    return (
        tuple((mode, formula(x.inputs[0])) for x, mode in along_rows),
        tuple(formula(y.inputs[0]) for y in summed),
        tuple(map(formula, stored)),
    )
