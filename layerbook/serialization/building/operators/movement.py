"""Operators that reorder values: reshaping, transposing, joining and stretching."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.dims.algebra import exact_quotient
from layerbook.errors import FormatError
from layerbook.ops.graph import Array, Shape
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Operand,
    Static,
    Variable,
    axis_in,
    integers,
    is_fixed,
)

# Reshaping


def reshaped(
    builder: Builder, x: Operand, shape: Sequence[Length], inferred: int | None = None
) -> Operand:
    """x in another shape. `inferred` is the axis whose length the file leaves to be worked out."""
    if isinstance(x, Variable) or not is_fixed(*shape):
        return _reshaped_variable(builder, builder.variable(x), tuple(shape), inferred)
    if prod(shape) != prod(x.shape) or min(shape, default=0) < 0:
        raise ValueError(f"cannot give shape {list(shape)} to a tensor of shape {list(x.shape)}")
    if isinstance(x, np.ndarray) and not x.flags.c_contiguous:  # then it may be copied
        builder.allow(shape)
    return builder.folded(lambda array: array.reshape(shape), x)


def _reshaped_variable(
    builder: Builder, x: Variable, shape: Shape, inferred: int | None
) -> Variable:
    """Takes the first form that is proved: a flatten, 0 and -1, another tensor, expressions."""
    if dims.same_shape(x.shape, shape):
        return x
    source = x
    while _only_reshapes(source):
        source = source.inputs[0]
        if dims.same_shape(source.shape, shape):
            return source
    last = len(shape) - 1
    if 0 < last < x.ndim and dims.same_shape(shape, (*x.shape[:last], prod(x.shape[last:]))):
        return builder.add(L.FlattenLayer(axis=last), x)
    free = {axis: n for axis, n in enumerate(shape) if not is_fixed(n) or n == 0}
    new = [a for a, n in free.items() if not dims.same_shape(x.shape[a : a + 1], [n])]
    entries: list[int | str] = [0 if axis in free else n for axis, n in enumerate(shape)]
    if len(new) == 1 and dims.known_equal(prod(shape), prod(x.shape)):
        inferred = new[0]
    if set(new) - {inferred} and (like := builder.alike(free)):
        return builder.add(L.ReshapeLayer(shape=tuple(entries)), x, like, dtype=x.dtype)
    for axis in new:
        entries[axis] = -1 if axis == inferred else str(builder.field(shape[axis]))
    return builder.add(L.ReshapeLayer(shape=tuple(entries)), x)


def _only_reshapes(y: Variable) -> bool:
    if isinstance(y.layer, L.TransposeLayer):  # which it does if it moves only axes of length 1
        moved = [axis for axis, n in zip(y.layer.axes, y.shape) if not dims.known_equal(n, 1)]
        return moved == sorted(moved)
    return isinstance(y.layer, L.ReshapeLayer | L.FlattenLayer)


def _resolved(
    before: Shape, target: Sequence[Length], allowzero: int
) -> tuple[list[Length], int | None]:
    """A Reshape's target with its 0s and its -1 worked out, and the axis that had the -1."""
    after = [
        before[axis] if is_fixed(n) and n == 0 and not allowzero else n
        for axis, n in enumerate(target)
    ]
    negative = [axis for axis, n in enumerate(after) if is_fixed(n) and n < 0]
    if not negative:
        return after, None
    if negative[1:] or after[negative[0]] < -1:
        raise ValueError(f"cannot give shape {list(target)} to a tensor")
    after[negative[0]] = prod(before) // -prod(after)
    return after, negative[0]


def reshaped_to(
    builder: Builder, x: Operand, target: Sequence[Length], allowzero: int = 0
) -> Operand:
    """ONNX's Reshape. A target that was written for the declared batch is made to suit any."""
    declared = tuple(map(builder.as_declared, x.shape))
    batched = [axis for axis, n in enumerate(x.shape) if repr(n) != repr(declared[axis])]
    if not batched or any(repr(n) != repr(builder.as_declared(n)) for n in target):
        return reshaped(builder, x, *_resolved(x.shape, target, allowzero))
    (axis,), (after, inferred) = batched, _resolved(declared, target, allowzero)
    # The batch must stay the outermost part of one axis, or later reshapes could not find it.
    for place, length in enumerate(after):
        starts_here = dims.known_equal(prod(after[:place]), prod(declared[:axis]))
        if starts_here and (
            not axis or place == inferred or dims.known_equal(length, declared[axis])
        ):
            after[place] = exact_quotient(length * x.shape[axis], declared[axis])
            if after[place] is not None:
                return reshaped(builder, x, after, inferred)
            break
    raise ValueError("it mixes the batch with other axes")


@operator("Reshape")
def reshape(builder: Builder, x: Operand, shape: Static, *, allowzero: int = 0) -> Operand:
    return reshaped_to(builder, x, integers(shape), allowzero)


@operator("Flatten")
def flatten(builder: Builder, x: Operand, *, axis: int = 1) -> Operand:
    cut = axis if axis == x.ndim else axis_in(x.ndim, axis)
    return reshaped(builder, x, (prod(x.shape[:cut]), prod(x.shape[cut:])))


def squeezed(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    gone = {axis_in(x.ndim, axis) for axis in axes}
    return reshaped(builder, x, [n for a, n in enumerate(x.shape) if a not in gone])


def unsqueezed(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    rank = x.ndim + len(axes)
    new = {axis_in(rank, axis) for axis in axes}
    if len(new) < len(axes):
        raise FormatError(f"axes {list(axes)} name one axis twice")
    old = iter(x.shape)
    return reshaped(builder, x, [1 if axis in new else next(old) for axis in range(rank)])


@operator("Squeeze")
def squeeze(
    builder: Builder, x: Operand, chosen: Array | None = None, *, axes: list[int] | None = None
) -> Operand:
    ones = [axis for axis, n in enumerate(x.shape) if dims.known_equal(builder.as_declared(n), 1)]
    return squeezed(builder, x, integers((axes or ones) if chosen is None else chosen))


@operator("Unsqueeze")
def unsqueeze(
    builder: Builder, x: Operand, chosen: Array | None = None, *, axes: list[int] | None = None
) -> Operand:
    return unsqueezed(builder, x, integers((axes or []) if chosen is None else chosen))


# Transposing


@operator("Transpose")
def transpose(builder: Builder, x: Operand, *, perm: Sequence[int] | None = None) -> Operand:
    axes = tuple(range(x.ndim)[::-1] if perm is None else perm)
    if sorted(axes) != list(range(x.ndim)):
        raise FormatError(f"perm {list(axes)!r:.80} is no order of {x.ndim} axes")
    if isinstance(x, Variable):
        return builder.add(L.TransposeLayer(axes=axes), x)
    return builder.folded(lambda array: array.transpose(axes), x)


def swapped(builder: Builder, x: Operand) -> Operand:
    return transpose(builder, x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _pixel_shuffle(
    direction: Any,
    builder: Builder,
    x: Variable,
    *,
    blocksize: int,
    mode: Literal["DCR", "CRD"] = "DCR",
) -> Variable:
    order: Any = "PixelsFirst" if mode == "DCR" else "BandsFirst"
    return builder.add(L.PixelShuffleLayer(mode=direction, factor=blocksize, order=order), x)


operator("DepthToSpace")(functools.partial(_pixel_shuffle, "Shuffle"))
operator("SpaceToDepth")(functools.partial(_pixel_shuffle, "Unshuffle"))


# Joining and stretching


@operator("Concat")
def concat(builder: Builder, first: Operand, *rest: Operand, axis: int) -> Operand:
    parts, axis = (first, *rest), axis_in(first.ndim, axis)

    def joined(*arrays: Array) -> Array:
        builder.allow([sum(array.size for array in arrays)])
        return np.concatenate(arrays, axis)

    data = [x for x in parts if isinstance(x, Variable)]
    if not data:
        return builder.folded(joined, *(x for x in parts if not isinstance(x, Variable)))
    if not rest:
        return first
    return builder.add(
        L.ConcatLayer(axis=axis), *(_beside(builder, x, data[0], axis) for x in parts)
    )


def _beside(builder: Builder, x: Operand, data: Variable, axis: int) -> Variable:
    """A part to join to data. A constant that every sample has, like a class token, is repeated."""
    if not isinstance(x, np.ndarray):
        return builder.variable(x)
    is_learnt = builder.is_learnt(x)
    if axis and (is_learnt or (builder.batch and not is_fixed(data.shape[0]))):
        builder.allow(x.shape)
        if (x == x[:1]).all():
            one = builder.weight_as_data(x[:1]) if is_learnt else x[:1]
            batch = builder.for_any_batch(len(x), data.shape[0])
            return builder.variable(broadcast(builder, one, (batch, *x.shape[1:])))
    return builder.weight_as_data(x) if is_learnt else builder.variable(x)


@operator("Tile")
def tile(builder: Builder, x: Operand, repeats: Static) -> Operand:
    times = integers(repeats)
    shape = [n * m for n, m in zip(x.shape, times, strict=True)]
    if not isinstance(x, Variable) and is_fixed(*times):
        builder.allow(shape)
        return builder.folded(lambda array: np.tile(array, times), x)
    for axis, count in enumerate(times):
        if not dims.known_equal(count, 1):
            before, after = x.shape[:axis], x.shape[axis:]
            copies = broadcast(builder, unsqueezed(builder, x, [axis]), (*before, count, *after))
            x = reshaped(builder, copies, (*before, shape[axis], *after[1:]))
    return x


@operator("Expand")
def expand(builder: Builder, x: Operand, shape: Static) -> Operand:
    lengths = integers(shape)
    for axis in range(-min(x.ndim, len(lengths)), 0):
        lengths[axis] = builder.for_any_batch(lengths[axis], x.shape[axis])
    return broadcast(builder, x, lengths)
