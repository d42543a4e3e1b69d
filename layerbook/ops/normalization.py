"""Batch, layer and local response normalisation."""

from dataclasses import dataclass
from math import prod

from layerbook.ops.elementwise import sqrt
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
        shape = [n if axis in self.axes else 1 for axis, n in enumerate(x.shape)]
        mean, variance = moments(x, self.axes)
        y = (x - mean) * (1 / sqrt(variance + self.epsilon))
        if len(inputs) > 1:
            y = y * reshape(inputs[1], shape)
        return y + reshape(inputs[2], shape) if len(inputs) > 2 else y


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
