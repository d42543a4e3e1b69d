"""Ops that move or index values, and lengths that are used as data."""

from math import prod

from layerbook.dims import Dim, Length, known_at_least, known_equal, same_shape
from layerbook.ops.elementwise import Broadcast, broadcast, full
from layerbook.ops.graph import Scalar, Shape, Value
from layerbook.ops.indexing import Gather, Indexing, Lookup, Scatter
from layerbook.ops.movement import (
    Concat,
    Iota,
    Reshape,
    Slice,
    Transpose,
    flip,
    reshape,
    with_length,
)
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions
from layerbook.ops.reduction import Detach
from layerbook.ops.shuffling import PixelShuffle
from layerbook.ops.types import INT64, is_float
from layerbook.serialization.onnx.writing import pooling
from layerbook.serialization.onnx.writing.lengths import Renamed, settled
from layerbook.serialization.onnx.writing.writer import Cut, Writer, writes


@writes(Detach, Renamed)
def unchanged(w: Writer, op: Detach | Renamed, y: Value, x: Value) -> Value:
    return x


@writes(Scalar)
def length_as_data(w: Writer, op: Scalar, y: Value) -> str:
    return w.cast(_scalar(w, op.number), y.dtype)


@writes(Iota)
def iota(w: Writer, op: Iota, y: Value) -> str:
    handle = w.node("Range", w.constant(0), _scalar(w, op.length), w.constant(1))
    return handle if y.dtype == INT64 else w.cast(handle, y.dtype)


def _scalar(w: Writer, length: Length) -> str:
    return w.node("Squeeze", w.vector([length]))


@writes(Broadcast)
def expand(w: Writer, op: Broadcast, y: Value, x: Value) -> str:
    return w.node("Expand", x, w.vector(y.shape))


@writes(Reshape)
def reshaped(w: Writer, op: Reshape, y: Value, x: Value) -> str:
    """A target's 0 keeps the input's length, and its -1 takes what is left."""
    if y.ndim == 2 < x.ndim and known_equal(x.shape[0], y.shape[0]):
        return w.node("Flatten", x)
    target = [settled(length) for length in y.shape]
    for axis, (old, new) in enumerate(zip(x.shape, target)):
        if known_equal(old, new) and (axis == 0 or isinstance(new, Dim) or new == 0):
            target[axis] = 0
    may_be_empty = [axis for axis, n in enumerate(y.shape) if not known_at_least(n, 1)]
    free = [axis for axis, n in enumerate(target) if isinstance(n, Dim)]
    if len(free) == 1 and set(may_be_empty) <= set(free):
        target[free[0]] = -1
    elif any(
        axis >= x.ndim or not known_equal(x.shape[axis], y.shape[axis]) for axis in may_be_empty
    ):
        return w.node("Reshape", x, w.vector(y.shape), allowzero=1)
    return w.node("Reshape", x, w.vector(target))


@writes(Transpose)
def transpose(w: Writer, op: Transpose, y: Value, x: Value) -> str:
    return w.node("Transpose", x, perm=op.axes)


@writes(Concat)
def concat(w: Writer, op: Concat, y: Value, *parts: Value) -> str:
    return w.node("Concat", *parts, axis=op.axis)


@writes(Slice)
def section(w: Writer, op: Slice, y: Value, x: Value) -> str:
    """The slices that one layer takes along several axes are one node."""
    cuts: dict[int, Cut] = {}
    source = y
    while (
        isinstance(own := source.op, Slice) and own.axis not in cuts and source.origin == y.origin
    ):
        (start, stop, step), (source,) = own.bounds, source.inputs
        length = source.shape[own.axis]
        if step < 0 and start is not None and not known_at_least(start, -length):
            # Python takes nothing from a start before the axis, but ONNX takes the first element.
            cuts[own.axis] = -1 - start, None if stop is None else -1 - stop, -step
            return w.sliced(flip(source, own.axis), cuts)
        cuts[own.axis] = _plainest(start, length), _plainest(stop, length), step
    return w.sliced(source, dict(sorted(cuts.items())))


def _plainest(index: Length | None, length: Length) -> Length | None:
    """An index that is a fixed distance from the end, as a negative number."""
    if isinstance(index, Dim) and known_at_least(index, 0):
        from_end = settled(index - length)
        return from_end if isinstance(from_end, int) and from_end < 0 else index
    return index


@writes(PixelShuffle)
def pixel_shuffle(w: Writer, op: PixelShuffle, y: Value, x: Value) -> str | None:
    """ONNX Runtime has both operators only for floats, and SpaceToDepth has one order."""
    if not is_float(x.dtype) or (op.inverse and not op.pixels_first):
        return None
    if op.inverse:
        return w.node("SpaceToDepth", x, blocksize=op.factor)
    return w.node("DepthToSpace", x, blocksize=op.factor, mode="DCR" if op.pixels_first else "CRD")


@writes(Lookup)
def lookup(w: Writer, op: Lookup, y: Value, table: Value, ids: Value) -> str:
    return w.node("Gather", table, ids)


@writes(Gather)
def gather(w: Writer, op: Gather, y: Value, table: Value, indices: Value) -> Value | str:
    if isinstance(indices.op, ArgPoolInRegions) and indices.inputs[0] is table:
        return pooling.fractional(w, indices.op, *indices.inputs)
    before, middle, after = op.parts(indices.shape)
    table = reshape(table, _on_one_axis(op, table.shape))
    if all(known_equal(n, 1) for n in (*before, *after)):
        source = indices.inputs[0] if isinstance(indices.op, Reshape) else indices
        return w.node("Gather", table, reshape(source, middle), axis=op.leading)
    before, _, after = op.parts(y.shape)
    table = broadcast(table, (*before, table.shape[op.leading], *after))
    flat = reshape(broadcast(indices, y.shape), _on_one_axis(op, y.shape))
    return _unflattened(w, w.node("GatherElements", table, flat, axis=op.leading), flat.shape, y)


@writes(Scatter)
def scatter(w: Writer, op: Scatter, y: Value, updates: Value, indices: Value) -> str:
    if isinstance(indices.op, ArgPool):
        return pooling.max_unpool(w, indices.op, indices.inputs[0], updates, op.overwrite)
    shape, selection = _on_one_axis(op, y.shape), _on_one_axis(op, updates.shape)
    if not same_shape(with_length(shape, op.leading, selection[op.leading]), selection):
        raise w.refusal("it has no operator that scatters into an axis that is broadcast")
    inputs = (reshape(broadcast(x, updates.shape), selection) for x in (indices, updates))
    reduction = "none" if op.overwrite else "add"
    zeros = full(shape, 0, y.dtype)
    handle = w.node("ScatterElements", zeros, *inputs, axis=op.leading, reduction=reduction)
    return _unflattened(w, handle, shape, y)


def _on_one_axis(op: Indexing, shape: Shape) -> Shape:
    before, middle, after = op.parts(shape)
    return (*before, prod(middle), *after)


def _unflattened(w: Writer, handle: str, shape: Shape, y: Value) -> str:
    return handle if len(shape) == y.ndim else w.node("Reshape", handle, w.vector(y.shape))
