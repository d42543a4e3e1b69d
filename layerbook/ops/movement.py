"""Ops that only move values: views of an array, and joining arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod

import numpy as np

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.elementwise import cast, full
from layerbook.ops.graph import DType, Gradients, Op, Shape, Value
from layerbook.ops.types import promoted


def axis_of(x: Value, axis: int) -> int:
    """Normalise an axis that may be negative, and check that it exists."""
    if not -(rank := len(x.shape)) <= axis < rank:
        raise ShapeError(f"needs an input with an axis {axis}, got one of rank {rank}")
    return axis % rank


def axes_of(x: Value, axes: int | Sequence[int]) -> tuple[int, ...]:
    found = tuple([axis_of(x, axis) for axis in ([axes] if isinstance(axes, int) else axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {axes} name one axis twice in an input of rank {x.ndim}")
    return found


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class View(Op):
    """An op whose result an engine can usually give without copying."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        if not dims.expect_equal(prod(self.shape), x.size):
            raise ShapeError(f"cannot give shape {self.shape} to an input of shape {x.shape}")
        return self.shape, x.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [reshape(dy, y.inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        if len(self.axes) != x.ndim:
            raise ShapeError(f"needs an input of rank {len(self.axes)}, got one of rank {x.ndim}")
        return tuple(map(x.shape.__getitem__, self.axes)), x.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [transpose(dy, np.argsort(self.axes).tolist())]


@dataclass(frozen=True)
class Slice(View):
    """`count` positions of one axis, from `start` and `step` apart."""

    axis: int
    start: int
    count: int
    step: int
    # The start, stop and step as they were asked for, which suit an axis of any length.
    bounds: tuple[int | None, int | None, int] = field(compare=False, repr=False)

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.count * self.step, self.step)

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return with_length(inputs[0].shape, self.axis, self.count), inputs[0].dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        axis, positions, length = self.axis, self.positions, y.inputs[0].shape[self.axis]
        if not positions:
            return [None]
        if positions.step < 0:
            dy, positions = flip(dy, axis), positions[::-1]
        if len(positions) > 1:  # put the skipped positions back, as zeros
            dy = reshape(dy, (*dy.shape[: axis + 1], 1, *dy.shape[axis + 1 :]))
            dy = pad(dy, axis + 1, 0, positions.step - 1)
            dy = reshape(dy, with_length(y.shape, axis, len(positions) * positions.step))
        return [pad(dy, axis, positions.start, length - positions.start - dy.shape[axis])]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        first = inputs[0]
        for x in inputs[1:]:
            a, b = (with_length(each.shape, self.axis, 0) for each in (first, x))
            if x.ndim != first.ndim or not dims.expect_same_shape(a, b):
                raise ShapeError(
                    f"shapes {first.shape} and {x.shape} may differ only on axis {self.axis}"
                )
        length = sum(x.shape[self.axis] for x in inputs)
        return with_length(first.shape, self.axis, length), first.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        stops = list(accumulate(x.shape[self.axis] for x in y.inputs))
        return [section(dy, self.axis, start, stop) for start, stop in zip([0, *stops], stops)]


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """The same elements, in C order. Every length is stated; `x.reshape` also takes -1."""
    return x if dims.same_shape(x.shape, shape) else Reshape(tuple(shape))(x)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    """The axes in this order."""
    order = axes_of(x, axes)
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def swap_last(x: Value) -> Value:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def section(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """`x[start:stop:step]` along one axis."""
    axis = axis_of(x, axis)
    length, bounds = x.shape[axis], (start, stop, step)
    first, last = (0, length) if step > 0 else (length - 1, -1)

    def clamped(index: int) -> dims.Length:
        low, high = (first, last) if step > 0 else (last, first)
        if dims.known_at_least(index, 0):
            return dims.minimum(index, high)
        is_negative = dims.minimum(dims.maximum(-index, 0), 1)  # 1 or 0, also for a free length
        return dims.minimum(dims.maximum(index + is_negative * length, low), high)

    start, stop = (end if n is None else clamped(n) for n, end in ((start, first), (stop, last)))
    count = dims.maximum(-((start - stop) // step), 0)
    if dims.known_at_least(1, count):
        start, step = 0 if dims.known_equal(count, 0) else start, 1
    is_whole = step == 1 and dims.known_equal(count, length)
    return x if is_whole else Slice(axis, start, count, step, bounds)(x)


def narrow(x: Value, axis: int, start: int, count: int) -> Value:
    """`count` elements from `start`, all of which the caller knows to lie within the axis."""
    if dims.known_equal(count, x.shape[axis]):
        return x
    start = 0 if dims.known_equal(count, 0) else start
    return Slice(axis, start, count, 1, (start, start + count, 1))(x)


def flip(x: Value, axis: int) -> Value:
    """Reversed along one axis."""
    return section(x, axis, None, None, -1)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Values joined along an axis that they have, in their common type."""
    dtype = promoted(*(x.dtype for x in parts))
    parts = [cast(x, dtype) for x in parts]
    return parts[0] if len(parts) == 1 else Concat(axis_of(parts[0], axis))(*parts)


def pad(x: Value, axis: int, before: int, after: int, number: float = 0) -> Value:
    """Add elements that hold `number` at the ends of an axis. A negative amount crops."""
    axis = axis_of(x, axis)
    if dims.same_shape((before, after), (0, 0)):
        return x
    start, stop = (
        []
        if dims.known_equal(amount, 0)
        else [full(with_length(x.shape, axis, amount), number, x.dtype)]
        for amount in (dims.maximum(before, 0), dims.maximum(after, 0))
    )
    x = concat([*start, x, *stop], axis)
    return section(
        x, axis, dims.maximum(-before, 0), dims.maximum(x.shape[axis] + dims.minimum(after, 0), 0)
    )


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return reshape(x, with_length((1,) * rank, axis, x.size))


@dataclass(frozen=True)
class Iota(Op):
    """arange(length). An op rather than a constant, so that shape checks allocate nothing."""

    length: int
    dtype: DType

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self.length,), self.dtype


def count(shape: Shape, dtype: DType) -> Value:
    """Each element's flat index in C order."""
    return reshape(Iota(prod(shape), dtype)(), shape)
