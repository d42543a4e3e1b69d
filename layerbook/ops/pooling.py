"""Ops over windows of the axes after batch and band: pooling, and picking a cell."""

from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Literal

import numpy as np

from layerbook.dims import known_at_least
from layerbook.errors import ShapeError
from layerbook.ops.activations import relu
from layerbook.ops.elementwise import cast, equal, sign, where
from layerbook.ops.graph import DOUBLE, FLOAT, INDEX, Composite, DType, Gradients, Op, Shape, Value
from layerbook.ops.indexing import Gather, Scatter
from layerbook.ops.movement import along, reshape
from layerbook.ops.reduction import detach, first_position, is_first, reduce
from layerbook.ops.unfolding import unfolded
from layerbook.ops.windows import Windows, transposed

DRAW_RANGE = 65536  # a stochastic pick's draws are whole numbers below this
LARGEST_PLANE = 2**31 - 1  # positions in a plane are 32-bit
SCALED_MODES = "Positive", "Abs", "L2"  # whose kernels square cells, and so may have to scale them
_HIGHEST_PLAIN_POWER = 6  # up to which float64 holds the power of every float32


def _pooled_shape(x: Value, windows: tuple[Windows, ...]) -> Shape:
    shape = (*x.shape[:2], *(axis.count for axis in windows))
    for cells in prod(x.shape[2:]), prod(shape[2:]):
        if known_at_least(cells, LARGEST_PLANE + 1):
            raise ShapeError(f"a band may have {LARGEST_PLANE} cells at most, got {cells}")
    return shape


@dataclass(frozen=True)
class Pool(Composite):
    """One value for each window. Padding never wins a maximum, and NaN always does.

    "Positive" and "Abs" give the expected value of a Pick of that mode, and "L2" the Euclidean
    norm. These take regular windows, and are right wherever their result is in range.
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
            return gather_spatial(x, Pick(mode, self.windows)(x))
        return None

    def differentiable(self, *inputs: Value) -> Value | None:
        (x,), mode = inputs, self.mode
        if mode == "Max":  # even over a whole plane: then only the positions need be saved
            return gather_spatial(x, Pick("Max", self.windows)(x))
        if mode == "Positive" or mode == "Abs":
            return None
        return self.definition(x)


def safe_range(dtype: DType) -> tuple[float, float, float]:
    """How kernels keep a window's squares in range: a limit, and two powers of two.

    The cells are multiplied by the first power if their magnitudes sum to more than the limit, and
    by the second if they sum to less than its reciprocal. Both products are exact.
    """
    unit = np.finfo(dtype).maxexp // 32
    return 2.0 ** (10 * unit), 2.0 ** (-20 * unit), 2.0 ** (25 * unit)


def as_scale(largest: Value) -> Value:
    """A window's largest magnitude as a divisor that cancels out: 1 if it is 0 or not finite."""
    return detach(where(largest > 0, where(largest < inf, largest, 1), 1))


def lp_norms(x: Value, windows: tuple[Windows, ...], p: float) -> Value:
    """sum(abs(x) ** p) ** (1 / p) over each window, with no power that leaves the range."""
    size = abs(x) if p <= 1 else abs(cast(x, DOUBLE))
    total = Pool("Sum", windows)
    if p <= 1 or (x.dtype == FLOAT and p <= _HIGHEST_PLAIN_POWER):
        return cast(_flat_at_zero(total(_flat_at_zero(size, p)), 1 / p), x.dtype)
    cells, axes = unfolded(size, windows)
    scale = as_scale(reduce("Max", cells, axes))
    y = scale * _flat_at_zero(reduce("Sum", _raised(cells / scale, p), axes), 1 / p)
    return cast(reshape(y, _pooled_shape(x, windows)), x.dtype)


def _flat_at_zero(x: Value, exponent: float) -> Value:
    """x ** exponent, with a gradient of 0 where x is 0 and the true one is infinite."""
    if exponent >= 1:
        return _raised(x, exponent)
    zero = equal(x, 0)
    return where(zero, 0, where(zero, 1, x) ** exponent)


def _raised(x: Value, exponent: float) -> Value:
    """x ** exponent. A small whole one is taken by squaring, which needs no logarithm."""
    if exponent % 1 or not 3 < exponent <= 64:
        return x**exponent
    root = _raised(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _expectations(
    mode: Literal["Positive", "Abs"], x: Value, windows: tuple[Windows, ...]
) -> Value:
    cells, axes = unfolded(x, windows)
    scale = as_scale(reduce("Max", chances(mode, cells), axes))
    weight = chances(mode, cells) / scale
    amount = weight * (weight if mode == "Positive" else cells / scale)  # never 0 * -inf
    mean = Pool("Avg", windows)(x)
    amount, total, scale = (
        reshape(each, mean.shape)
        for each in (reduce("Sum", amount, axes), reduce("Sum", weight, axes), scale)
    )
    return scale * weighted(amount, total, mean)  # the scale is 1 where the total is 0


def _expectation_gradient(
    mode: Literal["Positive", "Abs"], windows: tuple[Windows, ...], x: Value, y: Value, dy: Value
) -> Value:
    """With chances c, dy/dx is (2 c - y dc/dx) / sum(c), in which nothing is squared."""
    chance = chances(mode, x)
    total = Pool("Sum", windows)(chance)
    even = equal(total, 0)  # then y is the plain mean
    share = where(even, 0, dy / total)
    # A cell with a chance lies in no window that is even, and one without has no other gradient.
    by_chance = 2 * chance * spread(share, windows)
    by_chance -= sign(x) * spread(where(even, 0, share * y), windows)
    evenly = spread(where(even, dy / divisors(windows, dy.dtype), 0), windows)
    return where(equal(chance, 0), evenly, by_chance)


def chances(mode: Literal["Positive", "Abs"], x: Value) -> Value:
    """The weight that a stochastic pick gives each cell."""
    return relu(x) if mode == "Positive" else abs(x)


def weighted(amount: Value, total: Value, otherwise: Value) -> Value:
    """`amount / total`, or `otherwise` where the total is 0, with a finite gradient there."""
    nothing = equal(total, 0)
    return where(nothing, otherwise, amount / where(nothing, 1, total))


def spread(x: Value, windows: tuple[Windows, ...]) -> Value:
    """Add each value to every cell of its window: the transpose of sum pooling."""
    return Pool("Sum", tuple(map(transposed, windows)))(x)


@dataclass(frozen=True)
class Divisors(Op):
    windows: Windows
    dtype: DType

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (self.windows.count,), self.dtype


def divisors(windows: tuple[Windows, ...], dtype: DType) -> Value:
    """What an average divides each window's sum by, shaped to broadcast over batch and bands."""
    first, *rest = (
        along(Divisors(axis, dtype)(), i, len(windows)) for i, axis in enumerate(windows)
    )
    return first * rest[0] if rest else first


@dataclass(frozen=True)
class Pick(Composite):
    """The position in its plane of one cell of each window, scanned row by row.

    "Max" and "MaxAbs" take the first largest. "Positive" and "Abs" have a second input of draws r
    and take the first cell of weight w > 0 at which the running sum of w reaches r / 65536 of the
    total; if all weights are 0, cell floor(r / 65536 * cells). The first NaN beats everything.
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
class PickInRegions(Op):
    """A "Max" Pick in windows of one size, which start at different places in each plane.

    Inputs: x, then the rows' and the columns' starts, each (batch or 1, bands, windows). They
    must rise in even steps, to within a cell, from the first place to the last: kernels rely on it.
    """

    size: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, rows, columns = inputs
        return (*x.shape[:2], rows.shape[2], columns.shape[2]), INDEX


# Between (N, C, *spatial) and the flattened spatial indices that pooling gives for each channel.
gather_spatial = Gather(leading=2, trailing=0)
scatter_spatial = partial(Scatter, 2, 0)
