"""Proving from a graph that the samples of a batch do not affect one another.

The batch is followed from the inputs to the outputs. A reshape may merge it with other axes, as
for attention heads or windows, so its place is an axis and a position within that axis.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from layerbook.dims.algebra import Dim, Length, exact_quotient, names_in
from layerbook.ops.attention import Attention
from layerbook.ops.cumulative import CumulativeSum
from layerbook.ops.elementwise import Broadcast, Elementwise
from layerbook.ops.graph import Op, Value, ordered
from layerbook.ops.indexing import Gather, Indexing, Lookup
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.movement import Concat, Reshape, Slice, Transpose
from layerbook.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    LocalResponseNormalization,
    RMSNormalization,
)
from layerbook.ops.ordering import ArgMax, ArgSort
from layerbook.ops.padding import Pad
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.recurrence import Outcome, Recurrence
from layerbook.ops.reduction import Detach, Reduce, Softmax
from layerbook.ops.resizing import Resize
from layerbook.ops.sampling import GridSample
from layerbook.ops.shuffling import PixelShuffle
from layerbook.ops.unfolding import Unfold
from layerbook.ops.updating import GatherPoints, ScatterElements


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
        if any(x in places for x in y.inputs) or _mentions((y.op, y.shape), batch):
            if (place := _place_in(y, places, batch)) is None:
                return False
            places[y] = place
    return all(y in places and _has_batch_first(y, batch) for y in outputs)


def _has_batch_first(x: Value, batch: Length) -> bool:
    return _batch_axes(x, batch) == [0] and _same(x.shape[0], batch)


def _batch_axes(x: Value, batch: Length) -> list[int]:
    return [axis for axis, length in enumerate(x.shape) if _mentions(length, batch)]


def _same(a: Length, b: Length) -> bool:
    """Whether two lengths are the same expression, whatever else has been assumed of them."""
    return repr(a) == repr(b)


def _mentions(thing: object, batch: Length) -> bool:
    """Whether the batch's size occurs in a length, a shape or an op's settings."""
    if isinstance(thing, Dim):
        return not names_in(thing).isdisjoint(names_in(batch))
    parts = thing if isinstance(thing, tuple) else getattr(thing, "__dict__", {}).values()
    return any(_mentions(part, batch) for part in parts)


def _place_in(y: Value, places: dict[Value, _Place], batch: Length) -> _Place | None:
    """Where the batch is in an op's result. None if the op may mix samples."""
    op, axes = y.op, _batch_axes(y, batch)
    if len(axes) != 1 or (
        _mentions(op, batch) and not isinstance(op, Reshape | Broadcast | Indexing)
    ):
        return None
    (axis,) = axes
    if isinstance(op, Reshape):
        (x,) = y.inputs
        before = prod(x.shape[: places[x].axis]) * places[x].outer if x in places else 0
        outer = _quotient(before, prod(y.shape[:axis]))
    elif isinstance(op, Broadcast) and y.inputs[0] not in places:  # a copy for each sample
        outer = 1 if _is_shared(y.inputs[0], _result_axes(op, y, 0), axis) else None
    else:
        outer = _common_outer(y, axis, places)
    if outer is None or _mentions(outer, batch):
        return None
    inner = _quotient(y.shape[axis], outer * batch)
    return None if inner is None or _mentions(inner, batch) else _Place(axis, outer)


def _quotient(a: Length, b: Length) -> Length | None:
    return None if _same(a, 0) or _same(b, 0) else exact_quotient(a, b)


def _common_outer(y: Value, axis: int, places: dict[Value, _Place]) -> Length | None:
    """The `outer` of the batched inputs, if the op lines up their samples on this axis of y."""
    outers = {}
    for i, x in enumerate(y.inputs):
        axes = _result_axes(y.op, y, i)
        if x in places:
            own, outer = places[x]
            if axes.get(own) != axis or not _same(x.shape[own], y.shape[axis]):
                return None
            outers[repr(outer)] = outer
        elif isinstance(y.op, Concat) or not _is_shared(x, axes, axis):
            return None
    return outers.popitem()[1] if len(outers) == 1 else None


def _is_shared(x: Value, result_axes: dict[int, int], axis: int) -> bool:
    """Whether an input is the same all along this axis of the result."""
    return all(_same(x.shape[own], 1) for own, new in result_axes.items() if new == axis)


def _result_axes(op: Op, y: Value, index: int) -> dict[int, int]:
    """The axes of an input whose positions the op treats apart, each with its axis in the result.

    An op that is not listed here has none.
    """
    rank = y.inputs[index].ndim
    from_end = {axis: axis + y.ndim - rank for axis in range(rank)}

    def all_but(*used: int) -> dict[int, int]:
        return {axis: new for axis, new in from_end.items() if axis not in used}

    match op:
        case Elementwise() | Detach():
            return from_end
        case Transpose():
            return {old: new for new, old in enumerate(op.axes)}
        case Slice() | Concat() | ArgMax() | CumulativeSum() | ScatterElements():
            return all_but(op.axis)
        case Attention():
            is_by_query = index not in (1, 2) and not op.causal
            return all_but(rank - 1) if is_by_query else all_but(rank - 2, rank - 1)
        case MatMul():
            return all_but(rank - 1 - index)
        case Pool() | ArgPool() | ArgPoolInRegions() | Resize():
            return {0: 0, 1: 1}
        case Gather() if index == 1:
            return from_end
        case Lookup() if index == 1:
            return {axis: axis for axis in range(rank)}
        case GridSample():
            return {0: 0}
        case ArgSort():
            return all_but(rank - 1)
        case GatherPoints() if index == 1:
            return {axis: axis for axis in range(rank - 1)}
        case GatherPoints():
            leading = {axis: axis for axis in range(op.batch_axes)}
            return leading | all_but(*range(op.batch_axes + y.inputs[1].shape[-1]))
        case Indexing():
            leading = {axis: axis for axis in range(op.leading)}
            return leading | all_but(*range(rank - op.trailing))
        case Recurrence():
            batch = {"x": 1, "hidden": 1, "cell": 1, "lengths": 0}.get(op.names[index])
            return {} if batch is None else {batch: 2}
        case Outcome():
            return {0 if index else 2: 1}
        case _ if index > 0:  # the other inputs of the ops below are weights
            return {}
        case Reduce() | Softmax() | LayerNormalization() | RMSNormalization() | Pad():
            return all_but(*op.axes)
        case BatchNormalization():
            return all_but(1)
        case Convolution() | TransposedConvolution() | LocalResponseNormalization():
            return {0: 0}
        case GroupNormalization() | PixelShuffle():
            return {0: 0}
        case Unfold():
            return {axis: axis + (axis > op.axis) for axis in range(rank) if axis != op.axis}
    return {}
