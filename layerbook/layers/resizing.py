"""Resizing by interpolation."""

from math import floor
from typing import Literal, Self

from pydantic import model_validator

from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Factors, Size, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of
from layerbook.ops import Value
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Alignment, Interpolation, Rounding


@register
class ResizeLayer(Layer):
    """Resizes the axes after batch and band, without antialiasing, by default as PyTorch does."""

    mode: Literal["Nearest", "Linear"] = "Nearest"
    size: Size | None = None
    scale: Factors | None = None
    """A length n becomes floor(n * scale)."""
    alignment: Alignment | None = None
    """Output cell j lies at (j + 0.5) / scale - 0.5 for HalfPixel (Linear's default), at j / scale
    for Asymmetric (Nearest's default), and for Corners so that the end cells coincide."""
    rounding: Rounding = "Floor"
    """How Nearest rounds that position."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if (self.size is None) == (self.scale is None):
            raise ValueError("needs either size or scale")
        return self.only_in_modes(rounding=["Nearest"])

    def lower(self, scope: Scope, x: Value) -> Value:
        plane = plane_of(x)
        if self.size:
            lengths = per_axis(self.size, len(plane), "size")
        else:
            lengths = tuple(n * s for n, s in zip(plane, per_axis(self.scale, len(plane), "scale")))
        if min(lengths) < 1:
            raise ShapeError(f"scale {self.scale} leaves nothing of a band of shape {plane}")
        nearest = self.mode == "Nearest"
        rule = self.alignment or ("Asymmetric" if nearest else "HalfPixel")
        rounding = self.rounding if nearest else None
        windows = (Interpolation(n, floor(m), m, rule, rounding) for n, m in zip(plane, lengths))
        return Pool("Sum", tuple(windows))(x)
