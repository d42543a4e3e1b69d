"""Batch, layer, RMS, group and local response normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from layerbook.dims import known_equal
from layerbook.ops.elementwise import Elementwise, broadcast, sqrt
from layerbook.ops.graph import Composite, Gradients, Value
from layerbook.ops.movement import along, reshape
from layerbook.ops.pooling import Pool
from layerbook.ops.reduction import RowGradient, detach, reduce, sum_to
from layerbook.ops.windows import Sliding


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """Mean and variance, in two passes: one would lose the variance of values far from 0."""
    mean = reduce("Avg", x, axes)
    return mean, reduce("Avg", _squared_deviations(x, mean), axes)


def _squared_deviations(x: Value, mean: Value) -> Value:
    # The deviations sum to 0, so no gradient reaches the mean through the variance. They are not
    # written as x - mean, which would be shared with the normalisation itself and so stored.
    return (detach(mean) - x) ** 2


@dataclass(frozen=True)
class _Rescale(Elementwise, Composite):
    """(x - mean) * scale, plus any bias. The mean, the scale and the bias broadcast to x.

    Its gradient applies the scale after summing, which saves the chain rule's passes over memory.
    """

    def definition(self, *inputs: Value) -> Value:
        x, mean, scale, *bias = inputs
        return (x - mean) * scale + bias[0] if bias else (x - mean) * scale

    def differentiable(self, *inputs: Value) -> None:
        return None

    def gradient(self, dy: Value, y: Value) -> Gradients:
        x, mean, scale, *bias = y.inputs
        total = sum_to(dy, scale.shape)
        return [dy * scale, -total * scale, dy * (x - mean), *[total for _ in bias]]


@dataclass(frozen=True)
class _Standardize(Elementwise, Composite):
    """(x - mean) * scale * weight + bias, for as many of the last two as are given.

    The mean and the scale are those of x along `axes`, and the gradient of x includes theirs.
    """

    axes: tuple[int, ...]

    def definition(self, *inputs: Value) -> Value:
        x, mean, scale, *weights = inputs
        return _affine((x - mean) * scale, weights)

    def differentiable(self, *inputs: Value) -> None:
        return None

    def gradient(self, dy: Value, y: Value) -> Gradients:
        dx, *others = (
            _StandardizeGradient(self.axes, part)(dy, *y.inputs[:4])
            for part in range(len(y.inputs) - 2)
        )
        return [dx, None, None, *others]


@dataclass(frozen=True)
class _StandardizeGradient(RowGradient):
    """The gradients of x and, if there is a weight, of that and of a bias."""

    def parts(self, *inputs: Value) -> list[Value]:
        dy, x, mean, scale, *weight = inputs
        standard, dstandard = (x - mean) * scale, _affine(dy, weight)
        shift, slope = (reduce("Avg", v, self.axes) for v in (dstandard, dstandard * standard))
        dx = (dstandard - shift - standard * slope) * scale
        across = [axis for axis in range(x.ndim) if axis not in self.axes]
        return [dx, *(reduce("Sum", v, across) for v in (dy * standard, dy) if weight)]


@dataclass(frozen=True)
class BatchNormalization(Composite):
    """Inputs: x, then a weight, a bias, a mean and a variance for each channel."""

    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x, weight, bias, mean, variance = inputs
        scale = weight / sqrt(variance + self.epsilon)
        mean, scale, bias = (along(each, 1, x.ndim) for each in (mean, scale, bias))
        return _Rescale()(x, mean, scale, bias)


@dataclass(frozen=True)
class LayerNormalization(Composite):
    """Inputs: x, then perhaps a weight, and then perhaps a bias, with the lengths of `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x = inputs[0]
        mean, variance = moments(x, self.axes)
        weights = [_along_axes(each, self.axes, x) for each in inputs[1:]]
        return _Standardize(self.axes)(x, mean, 1 / sqrt(variance + self.epsilon), *weights)


@dataclass(frozen=True)
class RMSNormalization(Composite):
    """Inputs: x, then perhaps a weight with the lengths of `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x = inputs[0]
        scale = 1 / sqrt(reduce("Avg", x * x, self.axes) + self.epsilon)
        return _affine(x * scale, [_along_axes(each, self.axes, x) for each in inputs[1:]])


@dataclass(frozen=True)
class GroupNormalization(Composite):
    """Inputs: x, then perhaps a weight, and then perhaps a bias, for each channel."""

    groups: int
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x, *weights = inputs[0], *(along(each, 1, inputs[0].ndim) for each in inputs[1:])
        mean = self._mean(x)
        scale = 1 / sqrt(self._mean(_squared_deviations(x, mean)) + self.epsilon)
        return _Rescale()(x, mean, scale * weights[0] if weights else scale, *weights[1:])

    def _mean(self, x: Value) -> Value:
        """For each channel, that of its group. x is never reshaped, and so keeps its layout."""
        means = reduce("Avg", x, range(2, x.ndim))
        if known_equal(self.groups, x.shape[1]):
            return means
        grouped = reshape(means, (x.shape[0], self.groups, x.shape[1] // self.groups))
        return reshape(broadcast(reduce("Avg", grouped, 2), grouped.shape), means.shape)


def _affine(y: Value, weights: Sequence[Value]) -> Value:
    """y * weight + bias, for as many of those two as are given."""
    y = y * weights[0] if weights else y
    return y + weights[1] if weights[1:] else y


def _along_axes(weight: Value, axes: tuple[int, ...], x: Value) -> Value:
    """A weight, shaped to run along these axes of x."""
    return reshape(weight, [n if axis in axes else 1 for axis, n in enumerate(x.shape)])


@dataclass(frozen=True)
class LocalResponseNormalization(Composite):
    """x / (offset + scale / window * S) ** exponent, where S sums x ** 2 over nearby channels."""

    window: int
    scale: float
    exponent: float
    offset: float

    def definition(self, *inputs: Value) -> Value:
        (x,) = inputs
        channels, pixels = x.shape[1], prod(x.shape[2:])
        across = Sliding.fit(channels, self.window, 1, padding="SameUpper")
        squares = reshape(x * x, (x.shape[0], 1, channels, pixels))
        total = reshape(Pool("Sum", (across, Sliding.fit(pixels, 1, 1)))(squares), x.shape)
        return x * (self.offset + self.scale / self.window * total) ** -self.exponent
