"""Putting patches back together as an image."""

from functools import reduce
from math import prod
from operator import add

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Padding, Size, SpatialExtent
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import sliding
from layerbook.ops import Value
from layerbook.ops.movement import narrow, with_length
from layerbook.ops.windows import Sliding


@register
class FoldLayer(Layer):
    """(N, C * cells in a window, windows) to (N, C, *size), adding where windows overlap.

    It is PyTorch's Fold and ONNX's Col2Im.

    >>> FoldLayer(size=[3], window=2)([[[1.0, 2.0], [10.0, 20.0]]]).tolist()
    [[[1.0, 12.0, 20.0]]]
    """

    size: SpatialExtent
    """The output's length on each of 1 to 3 axes. One number stands for height and width."""
    window: Size
    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1

    def lower(self, scope: Scope, x: Value) -> Value:
        size = scope.lengths(self.size if isinstance(self.size, tuple) else (self.size,) * 2)
        windows = sliding(size, self.window, self.stride, self.dilation, self.padding)
        sizes, counts = [axis.size for axis in windows], [axis.count for axis in windows]
        cells = prod(sizes)
        if not (
            x.ndim == 3
            and dims.expect_equal(x.shape[1] % cells, 0)
            and dims.expect_equal(x.shape[2], prod(counts))
        ):
            raise ShapeError(
                f"needs an input of shape (batch, bands * {cells}, {prod(counts)}), got {x.shape}"
            )
        x = ops.reshape(x, (x.shape[0], x.shape[1] // cells, *sizes, *counts))
        for axis, each in enumerate(windows, -len(windows)):
            taps = (_placed(narrow(x, 2, tap, 1), axis, each, tap) for tap in range(each.size))
            total = reduce(add, taps)
            x = ops.reshape(total, total.shape[:2] + total.shape[3:])
        return x


def _placed(x: Value, axis: int, windows: Sliding, tap: int) -> Value:
    """Each window's value where that tap of the window lies, and 0 elsewhere."""
    axis, stride = axis % x.ndim, windows.stride
    if stride > 1:
        column = ops.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        spaced = ops.pad(column, axis + 1, 0, stride - 1)
        x = ops.reshape(spaced, with_length(x.shape, axis, windows.count * stride))
    first = tap * windows.dilation
    # With this much, the axis reaches past the output's end, whatever the length.
    x = ops.pad(x, axis, first, windows.span - 1 - first)
    return narrow(x, axis, windows.before, windows.length)
