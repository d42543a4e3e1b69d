"""Batch, layer, RMS, group and local response normalisation."""

from dataclasses import dataclass
from math import prod

from layerbook.dims import known_equal
from layerbook.ops.elementwise import broadcast, sqrt
from layerbook.ops.graph import Composite, Value
from layerbook.ops.movement import along, reshape
from layerbook.ops.pooling import Pool
from layerbook.ops.reduction import detach, reduce
from layerbook.ops.windows import Sliding


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """Mean and variance, in two passes: one would lose the variance of values far from 0."""
    mean = reduce("Avg", x, axes)
    # The deviations sum to 0, so no gradient reaches the mean through the variance.
    return mean, reduce("Avg", (x - detach(mean)) ** 2, axes)


@dataclass(frozen=True)
class BatchNormalization(Composite):
    """Inputs: x, then a weight, a bias, a mean and a variance for each channel."""

    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x, weight, bias, mean, variance = inputs
        scale = weight / sqrt(variance + self.epsilon)
        mean, scale, bias = (along(each, 1, x.ndim) for each in (mean, scale, bias))
        return (x - mean) * scale + bias


@dataclass(frozen=True)
class LayerNormalization(Composite):
    """Inputs: x, then perhaps a weight, and then perhaps a bias, with the lengths of `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x = inputs[0]
        mean, variance = moments(x, self.axes)
        return _affine((x - mean) * (1 / sqrt(variance + self.epsilon)), self.axes, inputs[1:])


@dataclass(frozen=True)
class RMSNormalization(Composite):
    """Inputs: x, then perhaps a weight with the lengths of `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x = inputs[0]
        scale = 1 / sqrt(reduce("Avg", x * x, self.axes) + self.epsilon)
        return _affine(x * scale, self.axes, inputs[1:])


@dataclass(frozen=True)
class GroupNormalization(Composite):
    """Inputs: x, then perhaps a weight, and then perhaps a bias, for each channel."""

    groups: int
    epsilon: float

    def definition(self, *inputs: Value) -> Value:
        x = inputs[0]
        centred = x - (mean := self._mean(x))
        variance = self._mean((x - detach(mean)) ** 2)  # detached as in `moments`
        return _affine(centred * (1 / sqrt(variance + self.epsilon)), (1,), inputs[1:])

    def _mean(self, x: Value) -> Value:
        """For each channel, that of its group. x is never reshaped, and so keeps its layout."""
        means = reduce("Avg", x, range(2, x.ndim))
        if known_equal(self.groups, x.shape[1]):
            return means
        grouped = reshape(means, (x.shape[0], self.groups, x.shape[1] // self.groups))
        return reshape(broadcast(reduce("Avg", grouped, 2), grouped.shape), means.shape)


def _affine(y: Value, axes: tuple[int, ...], weights: tuple[Value, ...]) -> Value:
    """y * weight + bias, for as many of those two as are given. They run along these axes."""
    shape = [n if axis in axes else 1 for axis, n in enumerate(y.shape)]
    if weights:
        y = y * reshape(weights[0], shape)
    return y + reshape(weights[1], shape) if weights[1:] else y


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
