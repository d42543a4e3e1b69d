"""Convolution whose number of output bands follows from the input's."""

from math import prod

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Count, Padding, Size, Weight
from layerbook.layers.linear import he_normal
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.ops import Value
from layerbook.ops.linear import Convolution


@register
class FilterBankLayer(Layer):
    """A ConvolutionLayer with a fixed number of filters: C bands become `filters` / C bands."""

    filters: Count
    window: Size
    stride: Size = 1
    padding: Padding = 0
    weight: Weight = None
    """Of shape (filters, *window). Filter o * C + c leads from input band c to output band o."""

    def lower(self, scope: Scope, x: Value) -> Value:
        windows = sliding(plane_of(x), self.window, self.stride, padding=self.padding)
        bands, sizes = x.shape[1], tuple(axis.size for axis in windows)
        if not (dims.expect_at_least(bands, 1) and dims.expect_equal(self.filters % bands, 0)):
            raise ShapeError(f"{self.filters} filters do not divide among {bands} input bands")
        weight = scope.weight("weight", (self.filters, *sizes), he_normal(bands * prod(sizes)))
        return Convolution(windows, 1)(
            x, ops.reshape(weight, (self.filters // bands, bands, *sizes))
        )
