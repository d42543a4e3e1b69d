"""Pooling and argmax pooling over the spatial axes of (N, C, *spatial).

A plane is the spatial extent of one channel of one sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Literal

import numpy as np

from layerbook.dims import known_at_least
from layerbook.errors import ShapeError
from layerbook.ops.activations import relu
from layerbook.ops.elementwise import cast, equal, sign, where
from layerbook.ops.graph import (
    DOUBLE,
    FLOAT,
    INDEX,
    Array,
    Composite,
    DType,
    Gradients,
    Op,
    Shape,
    Value,
)
from layerbook.ops.indexing import Gather, Scatter
from layerbook.ops.movement import along, reshape
from layerbook.ops.reduction import detach, first_position, is_first, reduce
from layerbook.ops.unfolding import unfolded
from layerbook.ops.windows import Windows, transposed

DRAW_RANGE = 65536  # stochastic pooling's random draws are integers below this
LARGEST_PLANE = 2**31 - 1  # indices within a plane are 32-bit
SCALED_MODES = "Positive", "Abs", "L2"  # these square their inputs, so may need rescaling
_HIGHEST_PLAIN_POWER = 6  # up to this power, no float32 overflows or underflows in float64


def _pooled_shape(x: Value, windows: tuple[Windows, ...]) -> Shape:
    shape = (*x.shape[:2], *(axis.count for axis in windows))
    for elements in prod(x.shape[2:]), prod(shape[2:]):
        if known_at_least(elements, LARGEST_PLANE + 1):
            raise ShapeError(f"a band may have {LARGEST_PLANE} cells at most, got {elements}")
    return shape


@dataclass(frozen=True)
class Pool(Composite):
    """Reduces each window to one value. Padding never wins a maximum, and NaN always does.

    "Positive" and "Abs" give the expected value of stochastic pooling (an ArgPool of that mode),
    and "L2" the Euclidean norm. These three need regular windows, and do not overflow or underflow
    unless their result does.
    """

    mode: Literal["Max", "MaxAbs", "Sum", "Avg", "Positive", "Abs", "L2"]
    windows: tuple[Windows, ...]
    has_kernels = True

    @property
    def whole(self) -> bool:
        return all(axis.whole for axis in self.windows)

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return _pooled_shape(inputs[0], self.windows), inputs[0].dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        if self.mode == "Positive" or self.mode == "Abs":
            x, y, dy = (cast(each, DOUBLE) for each in (y.inputs[0], y, dy))
            return [_expectation_gradient(self.mode, self.windows, x, y, dy)]
        if self.mode == "Avg":
            dy = dy / divisors(self.windows, dy.dtype)
        return [spread(dy, self.windows)]

    def definition(self, *inputs: Value) -> Value | None:
        (x,), mode = inputs, self.mode
        axes = tuple(range(2, x.ndim))
        if mode == "L2":
            return lp_norms(x, self.windows, 2)
        if mode == "Positive" or mode == "Abs":
            wide = cast(x, DOUBLE) if self.whole else x
            return cast(_expectations(mode, wide, self.windows), x.dtype)
        if self.whole and mode == "MaxAbs":
            size = abs(x)
            return reduce("Sum", where(is_first(size, reduce("Max", size, axes), axes), x, 0), axes)
        if self.whole and mode != "MaxAbs":
            return reduce(mode, x, axes)
        if mode == "Max" or mode == "MaxAbs":
            return gather_spatial(x, ArgPool(mode, self.windows)(x))
        return None

    def differentiable(self, *inputs: Value) -> Value | None:
        (x,), mode = inputs, self.mode
        if mode == "Max":  # also for global pooling, so that only the indices are saved
            return gather_spatial(x, ArgPool("Max", self.windows)(x))
        if mode == "Positive" or mode == "Abs":
            return None
        return self.definition(x)


def safe_range(dtype: DType) -> tuple[float, float, float]:
    """How kernels avoid overflow and underflow in a window's squares: (limit, down, up).

    A window is multiplied by `down` if its magnitudes sum to more than `limit`, and by `up` if they
    sum to less than 1 / `limit`. Both are powers of two, so the scaling is exact.
    """
    unit = np.finfo(dtype).maxexp // 32
    return 2.0 ** (10 * unit), 2.0 ** (-20 * unit), 2.0 ** (25 * unit)


def as_scale(largest: Value) -> Value:
    """A window's largest magnitude as a scale, with no gradient. 1 if it is 0 or not finite."""
    return detach(where(largest > 0, where(largest < inf, largest, 1), 1))


def lp_norms(x: Value, windows: tuple[Windows, ...], p: float) -> Value:
    """sum(abs(x) ** p) ** (1 / p) over each window, with no overflow or underflow in between."""
    size = abs(x) if p <= 1 else abs(cast(x, DOUBLE))
    total = Pool("Sum", windows)
    if p <= 1 or (x.dtype == FLOAT and p <= _HIGHEST_PLAIN_POWER):
        return cast(_flat_at_zero(total(_flat_at_zero(size, p)), 1 / p), x.dtype)
    elements, axes = unfolded(size, windows)
    scale = as_scale(reduce("Max", elements, axes))
    y = scale * _flat_at_zero(reduce("Sum", _raised(elements / scale, p), axes), 1 / p)
    return cast(reshape(y, _pooled_shape(x, windows)), x.dtype)


def _flat_at_zero(x: Value, exponent: float) -> Value:
    """x ** exponent, with a gradient of 0 where x is 0 and the true one is infinite."""
    if exponent >= 1:
        return _raised(x, exponent)
    zero = equal(x, 0)
    return where(zero, 0, where(zero, 1, x) ** exponent)


def _raised(x: Value, exponent: float) -> Value:
    """x ** exponent. Small integer exponents use repeated squaring, which is faster than pow."""
    if exponent % 1 or not 3 < exponent <= 64:
        return x**exponent
    root = _raised(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _expectations(
    mode: Literal["Positive", "Abs"], x: Value, windows: tuple[Windows, ...]
) -> Value:
    elements, axes = unfolded(x, windows)
    scale = as_scale(reduce("Max", chances(mode, elements), axes))
    weight = chances(mode, elements) / scale
    amount = weight * (weight if mode == "Positive" else elements / scale)  # never 0 * -inf
    mean = Pool("Avg", windows)(x)
    amount, total, scale = (
        reshape(each, mean.shape)
        for each in (reduce("Sum", amount, axes), reduce("Sum", weight, axes), scale)
    )
    return scale * weighted(amount, total, mean)  # the scale is 1 where the total is 0


def _expectation_gradient(
    mode: Literal["Positive", "Abs"], windows: tuple[Windows, ...], x: Value, y: Value, dy: Value
) -> Value:
    """With sampling weights c, dy/dx is (2 c - y dc/dx) / sum(c), which squares nothing."""
    chance = chances(mode, x)
    total = Pool("Sum", windows)(chance)
    even = equal(total, 0)  # then y is the plain mean
    share = where(even, 0, dy / total)
    # An element with a nonzero weight lies in no all-zero window, so it gets only `by_chance`. One
    # with weight 0 gets only its share of the plain means.
    by_chance = 2 * chance * spread(share, windows)
    by_chance -= sign(x) * spread(where(even, 0, share * y), windows)
    evenly = spread(where(even, dy / divisors(windows, dy.dtype), 0), windows)
    return where(equal(chance, 0), evenly, by_chance)


def chances(mode: Literal["Positive", "Abs"], x: Value) -> Value:
    """Each element's unnormalised probability in stochastic pooling."""
    return relu(x) if mode == "Positive" else abs(x)


def weighted(amount: Value, total: Value, otherwise: Value) -> Value:
    """`amount / total`, or `otherwise` where the total is 0, with a finite gradient there."""
    nothing = equal(total, 0)
    return where(nothing, otherwise, amount / where(nothing, 1, total))


def spread(x: Value, windows: tuple[Windows, ...]) -> Value:
    """Add each value to every element of its window: the transpose of sum pooling."""
    return Pool("Sum", tuple(map(transposed, windows)))(x)


@dataclass(frozen=True)
class Divisors(Op):
    windows: Windows
    dtype: DType

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self.windows.count,), self.dtype


def divisors(windows: tuple[Windows, ...], dtype: DType) -> Value:
    """What an average divides each window's sum by, shaped to broadcast over batch and channels."""
    first, *rest = (
        along(Divisors(axis, dtype)(), i, len(windows)) for i, axis in enumerate(windows)
    )
    return prod(rest, start=first)


@dataclass(frozen=True)
class ArgPool(Composite):
    """The flattened spatial index of one element of each window, scanned row by row.

    "Max" and "MaxAbs" are argmax pooling, where the first of equal values wins. "Positive" and
    "Abs" are stochastic pooling, with a second input of draws r. They take the first element of
    weight w > 0 at which the running sum of w reaches r / 65536 of the total; or, if all n weights
    are 0, element floor(r / 65536 * n). The first NaN beats everything.
    """

    mode: Literal["Max", "MaxAbs", "Positive", "Abs"]
    windows: tuple[Windows, ...]
    has_kernels = True

    def differentiable(self, *inputs: Value) -> None:
        return None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return _pooled_shape(inputs[0], self.windows), INDEX

    def definition(self, *inputs: Value) -> Value | None:
        if self.mode != "Max" or not all(axis.whole for axis in self.windows):
            return None
        x, axes = inputs[0], tuple(range(2, inputs[0].ndim))
        return cast(first_position(x, reduce("Max", x, axes), axes)[0], INDEX)


@dataclass(frozen=True)
class ArgPoolInRegions(Op):
    """Argmax for fractional max pooling: windows of one size, placed anew in each plane.

    Inputs: x, then the starts on each spatial axis, each (batch or 1, channels, windows). Kernels
    rely on the starts being evenly spaced, to within one element, from the first possible position
    to the last.
    """

    size: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, *starts = inputs
        return (*x.shape[:2], *(each.shape[2] for each in starts)), INDEX

    def places(self, spatial: Shape, starts: Sequence[Array]) -> tuple[Array, Array]:
        """Flat spatial indices: of each window's first element, and of its others from there."""
        corners = np.zeros(starts[0].shape[:2], np.int64)
        for axis, (length, each) in enumerate(zip(spatial, starts)):
            corners = corners[..., None] * length + np.expand_dims(each, tuple(range(2, 2 + axis)))
        return corners, np.ravel_multi_index(tuple(np.indices(self.size)), spatial).ravel()


# Between (N, C, *spatial) and the flattened spatial indices that pooling gives for each channel.
gather_spatial = Gather(leading=2, trailing=0)
scatter_spatial = partial(Scatter, 2, 0)
