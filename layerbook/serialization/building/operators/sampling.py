"""GridSample and AffineGrid."""

from typing import Any, Literal

from layerbook import layers as L
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Static, Variable, integers


@operator("GridSample")
def grid_sample(
    builder: Builder,
    x: Variable,
    grid: Variable,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Variable:
    words: Any = {"mode": mode.removeprefix("bi"), "outside": padding_mode}
    layer = L.GridSampleLayer(align_corners=bool(align_corners), **words)
    return builder.add(layer, x, grid, dtype=x.dtype)


@operator("AffineGrid")
def affine_grid(
    builder: Builder, matrices: Variable, size: Static, *, align_corners: int = 0
) -> Variable:
    """`size` starts with a batch and a number of channels, which do not change the grid."""
    lengths = builder.field(integers(size)[2:])
    return builder.add(L.AffineGridLayer(size=lengths, align_corners=bool(align_corners)), matrices)
