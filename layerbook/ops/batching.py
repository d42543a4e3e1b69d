"""Proving from a graph that the samples of a batch do not affect one another.

The batch is followed from the inputs to the outputs. A reshape may merge it with other axes, as
for attention heads or windows, so its place is an axis and a position within that axis.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from layerbook.dims.algebra import Dim, Length, exact_quotient
from layerbook.ops.axes import mentions, result_axes, same
from layerbook.ops.elementwise import Broadcast
from layerbook.ops.graph import Value, ordered
from layerbook.ops.indexing import Indexing
from layerbook.ops.movement import Concat, Reshape


class _Place(NamedTuple):
    """The batch is the middle of three axes (outer, batch, inner) that are merged into `axis`."""

    axis: int
    outer: Length = 1


def keeps_samples_apart(inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    """Whether the graph proves that sample i of each output follows from sample i of the inputs.

    It may depend on no other sample, nor on the batch's size or its own place in it. Batched
    inputs have the same named length on their first axis; all samples share the other inputs.
    """
    batched = [x for x in inputs if x.ndim and isinstance(x.shape[0], Dim)]
    if not batched:
        return False
    batch = batched[0].shape[0]
    if not all(_has_batch_first(x, batch) for x in batched):
        return False
    places = dict.fromkeys(batched, _Place(0))
    for y in ordered(outputs):
        if y in places:
            continue
        if any(x in places for x in y.inputs) or mentions((y.op, y.shape), batch):
            if (place := _place_in(y, places, batch)) is None:
                return False
            places[y] = place
    return all(y in places and _has_batch_first(y, batch) for y in outputs)


def _has_batch_first(x: Value, batch: Length) -> bool:
    return _batch_axes(x, batch) == [0] and same(x.shape[0], batch)


def _batch_axes(x: Value, batch: Length) -> list[int]:
    return [axis for axis, length in enumerate(x.shape) if mentions(length, batch)]


def _place_in(y: Value, places: dict[Value, _Place], batch: Length) -> _Place | None:
    """Where the batch is in an op's result. None if the op may mix samples."""
    op, axes = y.op, _batch_axes(y, batch)
    if len(axes) != 1 or (
        mentions(op, batch) and not isinstance(op, Reshape | Broadcast | Indexing)
    ):
        return None
    (axis,) = axes
    if isinstance(op, Reshape):
        (x,) = y.inputs
        before = prod(x.shape[: places[x].axis]) * places[x].outer if x in places else 0
        outer = _quotient(before, prod(y.shape[:axis]))
    elif isinstance(op, Broadcast) and y.inputs[0] not in places:  # a copy for each sample
        outer = 1 if _is_shared(y.inputs[0], result_axes(op, y, 0), axis) else None
    else:
        outer = _common_outer(y, axis, places)
    if outer is None or mentions(outer, batch):
        return None
    inner = _quotient(y.shape[axis], outer * batch)
    return None if inner is None or mentions(inner, batch) else _Place(axis, outer)


def _quotient(a: Length, b: Length) -> Length | None:
    return None if same(a, 0) or same(b, 0) else exact_quotient(a, b)


def _common_outer(y: Value, axis: int, places: dict[Value, _Place]) -> Length | None:
    """The `outer` of the batched inputs, if the op lines up their samples on this axis of y."""
    outers = {}
    for i, x in enumerate(y.inputs):
        axes = result_axes(y.op, y, i)
        if x in places:
            own, outer = places[x]
            if axes.get(own) != axis or not same(x.shape[own], y.shape[axis]):
                return None
            outers[repr(outer)] = outer
        elif isinstance(y.op, Concat) or not _is_shared(x, axes, axis):
            return None
    return outers.popitem()[1] if len(outers) == 1 else None


def _is_shared(x: Value, axes: dict[int, int], axis: int) -> bool:
    """Whether an input is the same all along this axis of the result."""
    return all(same(x.shape[own], 1) for own, new in axes.items() if new == axis)
