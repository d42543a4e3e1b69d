"""Reductions, and the ops built directly on them, such as softmax."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Literal, get_args

from layerbook.dims import known_at_least
from layerbook.errors import LayerbookError
from layerbook.ops.elementwise import broadcast, cast, equal, exp, log1p, maximum, where
from layerbook.ops.graph import DOUBLE, Composite, DType, Gradients, Op, Shape, Value
from layerbook.ops.movement import axes_of, count, reshape
from layerbook.ops.types import BOOL, BYTE, accumulator, float_type, is_float

Reduction = Literal["Sum", "Avg", "Max", "Product"]


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes keep length 1. Max propagates NaN; its first winner gets the gradient."""

    mode: Reduction
    axes: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)), x.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        (x,) = y.inputs
        match self.mode:
            case "Sum":
                return [broadcast(dy, x.shape)]
            case "Avg":
                return [broadcast(dy / prod(x.shape[axis] for axis in self.axes), x.shape)]
            case "Max":
                return [where(is_first(x, y, self.axes), dy, 0)]
            case "Product":  # y / x, but right where x is 0 too
                zero = equal(x, 0)
                nonzero = where(zero, 1, x)
                others = self(nonzero) / nonzero
                return [where(equal(reduce("Sum", zero, self.axes), zero), dy * others, 0)]


def reduce(mode: Reduction, x: Value, axes: int | Sequence[int]) -> Value:
    """The Sum, Avg, Max or Product along these axes, which keep a length of 1."""
    if mode not in (modes := get_args(Reduction)):
        raise LayerbookError(f"a reduction is one of {', '.join(modes)}, got {mode!r:.40}")
    found = tuple(sorted(axes_of(x, axes)))
    if x.dtype == BOOL and mode == "Max":
        return cast(reduce(mode, cast(x, BYTE), found), BOOL)
    if not is_float(x.dtype) and mode != "Max":
        x = cast(x, float_type(x.dtype) if mode == "Avg" else accumulator(x.dtype))
    return Reduce(mode, found)(x) if found else x


def first_position(x: Value, largest: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The argmax along `axes` (first of ties), and each element's own index along them."""
    shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    positions = count(shape, x.dtype if known_at_least(2**24, prod(shape)) else DOUBLE)
    winners = maximum(equal(x, largest), 1 - equal(x, x))
    return -reduce("Max", where(winners, -positions, -inf), axes), positions


def is_first(x: Value, largest: Value, axes: tuple[int, ...]) -> Value:
    """1 at the first element along `axes` that holds the maximum `largest`, and 0 elsewhere."""
    return cast(equal(*first_position(x, largest, axes)), x.dtype)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("Sum", x, [i for i, n in enumerate(padded) if n != x.shape[i]]), shape)


@dataclass(frozen=True)
class Detach(Op):
    """Its input, with no gradient."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [None]


detach = Detach()


@dataclass(frozen=True)
class RowGradient(Composite):
    """One of the gradients of an op that works along `axes`. An engine may make all in one kernel.

    The first input is dy. The others have its shape, or one value for each row, or for each column.
    A part is made of primitive functions of those, and of sums and averages of such functions along
    `axes`. All but the first may end in a sum along the other axes.
    """

    axes: tuple[int, ...]
    part: int = 0

    def parts(self, *inputs: Value) -> list[Value]:
        raise TypeError(f"{self} has no definition")

    def with_part(self, part: int) -> "RowGradient":
        return replace(self, part=part)

    def definition(self, *inputs: Value) -> Value:
        return self.parts(*inputs)[self.part]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        y = self.definition(*inputs)
        return y.shape, y.dtype


@dataclass(frozen=True)
class Softmax(Composite):
    axes: tuple[int, ...]
    log: bool = False

    def definition(self, *inputs: Value) -> Value:
        (x,), axes = inputs, self.axes
        largest = reduce("Max", x, axes)  # subtracting it keeps exp from overflowing
        if not self.log:
            e = exp(x - largest)
            return e / reduce("Sum", e, axes)
        # Each maximum adds exactly 1 to the sum, which would absorb small terms and round its own
        # log-probability to 0. So one 1 is left out of the sum, and log1p adds it back.
        gap = largest - x  # not x - largest, which would be shared with the last line and so stored
        rest = reduce("Sum", where(gap, exp(-gap), 0), axes)
        return x - largest - log1p(rest + (reduce("Sum", equal(x, largest), axes) - 1))

    def differentiable(self, *inputs: Value) -> None:
        return None

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [_SoftmaxGradient(self.axes, log=self.log)(dy, y)]


@dataclass(frozen=True)
class _SoftmaxGradient(RowGradient):
    log: bool = False

    def parts(self, *inputs: Value) -> list[Value]:
        dy, y = inputs
        if self.log:
            return [dy - exp(y) * reduce("Sum", dy, self.axes)]
        return [(dy - reduce("Sum", dy * y, self.axes)) * y]


def softmax(x: Value, axes: int | Sequence[int]) -> Value:
    """exp(x) / sum(exp(x)) along these axes, without overflow."""
    return Softmax(tuple(sorted(axes_of(x, axes))))(x)


def log_softmax(x: Value, axes: int | Sequence[int]) -> Value:
    """The logarithm of `softmax`, which stays finite where that is 0."""
    return Softmax(tuple(sorted(axes_of(x, axes))), log=True)(x)
