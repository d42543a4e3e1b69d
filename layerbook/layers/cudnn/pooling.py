"""Pooling over regular windows."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Padding, Size
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.ops import Value
from layerbook.ops.graph import DOUBLE
from layerbook.ops.pooling import Pool, lp_norms
from layerbook.ops.windows import Sliding

PoolingMode: TypeAlias = Literal["Max", "Avg", "Sum", "MaxAbs", "Lp"]
Exponent: TypeAlias = Annotated[float, Field(gt=0)]
# In wider windows, summing float32's squares in float64 is faster than visiting each cell in turn.
_LARGEST_FOR_L2_KERNELS = 3


class WindowedLayer(Layer):
    """The fields that place pooling windows."""

    window: Size = 2
    stride: Size | None = None
    """The window, by default."""
    padding: Padding = 0
    """Cells added at the ends of each axis. They are never candidates for a maximum."""
    dilation: Size = 1
    ceil: bool = False
    """Adds a last window that is cut short, unless it would start past the data."""

    def windows(self, x: Value, count_padding: bool = False) -> tuple[Sliding, ...]:
        placement = self.window, self.stride or self.window, self.dilation, self.padding
        windows = sliding(plane_of(x), *placement, self.ceil, count_padding)
        for axis in windows:
            if axis.has_empty_window:
                raise ShapeError(
                    f"with padding {axis.before} + {axis.after}, a window of {axis.size} would "
                    "hold nothing but padding; use less padding"
                )
        return windows


@register
class PoolingLayer(WindowedLayer):
    """One value for each window of each band of (N, C, H, W), (N, C, L) or (N, C, D, H, W).

    Max and MaxAbs (which keeps the sign) take the first of equal values, and NaN if there is one.
    Lp is sum(abs(x) ** p) ** (1 / p). Its powers neither overflow nor underflow, for any p.

    >>> PoolingLayer(mode="Avg", window=2)([[[1.0, 2.0, 3.0, 5.0]]]).tolist()
    [[[1.5, 4.0]]]
    """

    mode: PoolingMode = "Max"
    count_padding: bool = False
    """Whether Avg divides by the padding too. What `ceil` adds beyond it never counts."""
    p: Exponent = 2.0
    """The exponent of Lp."""

    def lower(self, scope: Scope, x: Value) -> Value:
        windows = self.windows(x, self.count_padding and self.mode == "Avg")
        if self.mode != "Lp":
            return Pool(self.mode, windows)(x)
        small = all(dims.known_at_least(_LARGEST_FOR_L2_KERNELS, axis.size) for axis in windows)
        if self.p == 2 and (small or x.dtype == DOUBLE):
            return Pool("L2", windows)(x)
        return lp_norms(x, windows, self.p)
