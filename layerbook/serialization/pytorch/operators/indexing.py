"""Lookups by index, and writes by index."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.graph import DType
from layerbook.ops.movement import with_length
from layerbook.ops.types import INT64, limits
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS, indexing
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.movement import concat, reshaped, unsqueezed
from layerbook.serialization.building.values import Operand, Variable, axis_in
from layerbook.serialization.pytorch.operators.creation import arange, detached, full, full_like
from layerbook.serialization.pytorch.operators.elementwise import (
    add,
    clamp,
    differs,
    divide,
    multiply,
    where,
)
from layerbook.serialization.pytorch.operators.movement import (
    flatten,
    pad_with,
    permute,
    section,
    transpose,
)
from layerbook.serialization.pytorch.operators.table import aten, stored, typed

_UPDATES = {
    None: "none", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip


@aten("embedding")
def embedding(builder: Builder, table: Operand, ids: Variable, padding: int, *_: Any) -> Operand:
    if (weight := stored(builder, table)) is table:
        rows = _taken(builder, table, 0, ids)
        if padding < 0 or not isinstance(table, Variable):
            return rows
        is_word = unsqueezed(builder, differs(builder, ids, padding), [-1])
        return where(builder, is_word, rows, detached(builder, rows), out=rows.dtype)
    return indexing.embedding(builder, weight, ids, padding_index=None if padding < 0 else padding)


def _taken(builder: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    return indexing.gathered(builder, L.GatherLayer(axis=axis_in(x.ndim, axis)), x, indices)


@aten("index_select.default")
def index_select(builder: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    return _taken(builder, x, axis, reshaped(builder, indices, indices.shape or (1,)))


def _by_axis(builder: Builder, indices: list[Operand | None]) -> dict[int, Operand]:
    """The indices for each axis that has any. A constant mask stands for its true positions."""
    found: list[Operand | None] = []
    for each in indices:
        if each is None or each.dtype.kind == "i":
            found.append(each if each is None else typed(builder, each, INT64))
        elif isinstance(each, np.ndarray):
            found += each.nonzero()
        else:
            raise FormatError("a mask picks a number of values that depends on the data; use where")
    return {axis: each for axis, each in enumerate(found) if each is not None}


def _positions(builder: Builder, indices: dict[int, Operand]) -> Operand:
    """The indices broadcast together, and side by side on a last axis."""
    shape = broadcast_shapes(*(each.shape for each in indices.values()))
    columns = (unsqueezed(builder, broadcast(builder, x, shape), [-1]) for x in indices.values())
    return concat(builder, *columns, axis=-1)


def _order(rank: int, axes: list[int], first: int = 0) -> list[int]:
    """All axes, with these together and after `first` of the others."""
    others = [axis for axis in range(rank) if axis not in axes]
    return [*others[:first], *axes, *others[first:]]


def _result_order(rank: int, axes: list[int], count: int) -> list[int]:
    """NumPy's rule: the indices' `count` axes go where those that they index were, if adjacent."""
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return _order(rank - len(axes) + count, list(range(count)), first)


@aten("index.Tensor _unsafe_index")
def index(builder: Builder, x: Operand, given: list[Operand | None]) -> Operand:
    axes = [*(indices := _by_axis(builder, given))]
    if len(axes) == 1:
        return _taken(builder, x, axes[0], indices[axes[0]])
    positions = _positions(builder, indices)
    front = builder.variable(permute(builder, x, _order(x.ndim, axes)))
    y = indexing.gather_points(builder, front, positions)
    return permute(builder, y, _result_order(x.ndim, axes, positions.ndim - 1))


@aten("index_put _unsafe_index_put")
def index_put(
    builder: Builder, x: Operand, given: list[Any], values: Operand, accumulate: bool
) -> Operand:
    values = typed(builder, values, x.dtype)
    *before, mask = given
    if all(each is None for each in before) and getattr(mask, "dtype", None) == np.bool_:
        after = x.ndim - len(before) - mask.ndim
        if prod(values.shape[: max(values.ndim - after, 0)]) == 1:  # the same at each place
            values = reshaped(builder, values, values.shape[max(values.ndim - after, 0) :])
            new = add(builder, x, values, out=x.dtype) if accumulate else values
            return where(builder, unsqueezed(builder, mask, range(-after, 0)), new, x, out=x.dtype)
    axes = [*(indices := _by_axis(builder, given))]
    positions, order = _positions(builder, indices), _order(x.ndim, axes)
    result_order = _result_order(x.ndim, axes, positions.ndim - 1)
    values = reshaped(builder, values, (*[1] * len(result_order), *values.shape)[values.ndim :])
    y = indexing.scatter_points(
        builder,
        permute(builder, x, order),
        positions,
        permute(builder, values, np.argsort(result_order).tolist()),
        reduction="add" if accumulate else "none",
    )
    return permute(builder, y, np.argsort(order).tolist())


@aten("gather.default")
def gather(builder: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    return indexing.gather_elements(builder, x, indices, axis=axis)


@aten("take_along_dim")
def take_along(builder: Builder, x: Operand, indices: Operand, axis: int | None) -> Operand:
    if axis is None:
        return take_along(builder, flatten(builder, x, 0, -1), flatten(builder, indices, 0, -1), 0)
    x = broadcast(builder, x, with_length(indices.shape, axis := axis_in(x.ndim, axis), 1))
    return gather(builder, x, axis, broadcast(builder, indices, with_length(x.shape, axis, 1)))


@aten("eye")
def identity(builder: Builder, *lengths: Length, out: DType) -> Any:
    return OPERATORS["EyeLike"](builder, full(builder, [lengths[0], lengths[-1]], out=out))


@aten("scatter")
def scatter(
    builder: Builder, x: Operand, axis: int, indices: Operand, values: Any, *, reduce: Any = None
) -> Operand:
    values = typed(builder, values, x.dtype)
    for each, (length, needed) in enumerate(zip(values.shape, indices.shape)):
        values = (
            values if repr(length) == repr(needed) else section(builder, values, each, 0, needed)
        )
    update: Any = _UPDATES[reduce]
    return indexing.scatter_elements(builder, x, indices, values, axis=axis, reduction=update)


aten("scatter_add")(partial(scatter, reduce="add"))


@aten("scatter_reduce")
def scatter_reduce(
    builder: Builder, x: Operand, *rest: Any, include_self: bool, out: DType
) -> Operand:
    axis, indices, values, reduce = rest
    if not include_self:  # the places that are written to start from what changes nothing
        low, high = (-np.inf, np.inf) if out.kind == "f" else limits(out)
        x = scatter(
            builder, x, axis, indices, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0)
        )
    y = scatter(builder, x, axis, indices, values, reduce=reduce)
    if reduce != "mean":
        return y
    own = full_like(builder, x, int(include_self), out=out)
    counts = clamp(builder, scatter(builder, own, axis, indices, 1, reduce="add"), 1, out=out)
    return divide(builder, y, counts, rounding_mode=None if out.kind == "f" else "floor", out=out)


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    builder: Builder, table: Operand, ids: Variable, starts: Operand, *rest: Any
) -> Any:
    _, mode, _, factors, has_end, padding, *_ = *rest, None
    rows, count = embedding(builder, table, ids, -1), starts.shape[0] - has_end
    if factors is not None:
        rows = multiply(builder, rows, unsqueezed(builder, factors, [1]), out=rows.dtype)
    # An id's bag is the number of bags that start at or before it, less one.
    none = full(builder, [ids.shape[0] + 1], out=INT64)
    marks = scatter(builder, none, 0, typed(builder, starts, INT64), 1, reduce="add")
    begun = OPERATORS["CumSum"](builder, section(builder, marks, 0, 0, -1), np.array(0))
    bags = add(builder, begun, -1, out=INT64)
    if padding is not None and padding >= 0:  # padding goes to a spare bag
        bags = where(builder, differs(builder, ids, padding), bags, count, out=INT64)
    places = broadcast(builder, unsqueezed(builder, bags, [1]), rows.shape)
    empty = full(builder, [count + 1, rows.shape[1]], out=rows.dtype)
    how = ("sum", "mean", "amax")[mode]
    y = scatter_reduce(builder, empty, 0, places, rows, how, include_self=False, out=rows.dtype)
    return [section(builder, y, 0, 0, -1)]


def _evenly_spaced(builder: Builder, shape: list[Length], strides: list[Length]) -> Operand:
    """For each place in a shape, the sum of its coordinates times the strides."""
    total: Operand = np.zeros((), INT64)
    for length, stride in zip(shape, strides):
        steps = multiply(builder, arange(builder, length, out=INT64), stride, out=INT64)
        total = add(builder, unsqueezed(builder, total, [-1]), steps, out=INT64)
    return total


@aten("unfold")
def unfold(builder: Builder, x: Operand, axis: int, size: int, step: int) -> Operand:
    count = (x.shape[axis := axis_in(x.ndim, axis)] - size) // step + 1
    y = _taken(builder, x, axis, _evenly_spaced(builder, [count, size], [step, 1]))
    return permute(builder, y, _order(y.ndim, [axis + 1], x.ndim))


@aten("im2col")
def patches(builder: Builder, x: Operand, window: list[int], *rest: list[int]) -> Operand:
    dilation, padding, stride = rest
    y = pad_with(builder, x, [padding[1]] * 2 + [padding[0]] * 2, 0)
    for axis, size, gap, step in zip((x.ndim - 2, x.ndim), window, dilation, stride):
        count = (y.shape[axis] - gap * (size - 1) - 1) // step + 1
        y = _taken(builder, y, axis, _evenly_spaced(builder, [size, count], [gap, step]))
    y = transpose(builder, y, -3, -2)
    return reshaped(builder, y, (*y.shape[:-5], prod(y.shape[-5:-2]), prod(y.shape[-2:])))


@aten("as_strided")
def as_strided(builder: Builder, x: Operand, shape: Any, strides: Any, offset: Length) -> Operand:
    """The walk has already made sure that x fills its memory, in order."""
    places = add(builder, _evenly_spaced(builder, shape, strides), offset or 0, out=INT64)
    return _taken(builder, reshaped(builder, x, [prod(x.shape)]), 0, places)


def _diagonal_places(builder: Builder, x: Operand, offset: int, *axes: int) -> tuple[Any, Any]:
    """An order that puts a diagonal's two axes last, and its indices after that."""
    rows, columns = (x.shape[axis] for axis in axes)
    first = max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - first[0], columns - first[1]), 0)
    indices = [arange(builder, n, n + count, out=INT64) for n in first]
    order = _order(x.ndim, [axis_in(x.ndim, axis) for axis in axes], x.ndim - 2)
    return order, [None] * (x.ndim - 2) + indices


@aten("diagonal.default")
def diagonal(builder: Builder, x: Operand, *place: int) -> Operand:
    order, indices = _diagonal_places(builder, x, *place)
    return index(builder, permute(builder, x, order), indices)


@aten("diagonal_scatter")
def with_diagonal(builder: Builder, x: Operand, new: Operand, *place: int) -> Operand:
    order, indices = _diagonal_places(builder, x, *place)
    y = index_put(builder, permute(builder, x, order), indices, new, False)
    return permute(builder, y, np.argsort(order).tolist())
