"""Resizing by interpolation."""

from math import floor
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import PRECISIONS, Bound, Factors, Size, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of
from layerbook.ops import Value
from layerbook.ops.graph import DOUBLE, Shape
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Alignment, Interpolation, Rounding

_Share = Annotated[float, Field(ge=-1000, le=1000)]


@register
class ResizeLayer(Layer):
    """Resizes the axes after batch and band: to `size`, by `scale`, or to those of a second input.

    The defaults are PyTorch's, and the other fields give every variant that ONNX has.

    >>> ResizeLayer(mode="Linear", scale=2)([[[0.0, 4.0]]]).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """

    mode: Literal["Nearest", "Linear", "Cubic"] = "Nearest"
    size: Size | None = None
    scale: Factors | None = None
    """A length n becomes floor(n * scale)."""
    arithmetic: Literal["Double", "Float"] = "Double"
    """The type in which lengths and Nearest's positions are worked out. Double gives PyTorch's
    lengths. Float gives ONNX Runtime's lengths and cells, and copies an input whose size stays."""
    fit: Literal["Stretch", "Inside", "Cover"] = "Stretch"
    """Inside and Cover keep the aspect ratio, so the output lies within `size` or covers it."""
    alignment: Alignment | None = None
    """Output cell j lies at (j + 0.5) / scale - 0.5 for HalfPixel (the default but for Nearest), at
    j / scale for Asymmetric (Nearest's default), and for Corners so that the end cells coincide.
    HalfPixelCentred shares between both ends what rounding the length leaves unread, and
    HalfPixelOrFirst takes the first cell for an output of length 1."""
    rounding: Rounding = "Floor"
    """How Nearest rounds that position."""
    antialias: bool = False
    """Widens the filter when shrinking, so that every cell is read."""
    edges: Literal["Repeat", "Exclude"] = "Repeat"
    """Where the filter overhangs: the end cell repeats, or the cells inside share its weight."""
    coefficient: Annotated[float, Field(ge=-3, le=0)] = -0.75
    """The slope of Cubic's filter one cell from its middle. Pillow and TensorFlow use -0.5."""
    region: tuple[tuple[_Share, _Share], ...] | None = None
    """A [start, stop] for each axis, from 0 at its first cell to 1 at its last: where the output's
    end cells lie. It takes the place of `alignment`."""
    value: Bound = 0.0
    """What fills the part of a region that is outside the input."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.size and self.scale:
            raise ValueError("takes size or scale, not both")
        if self.scale and self.fit != "Stretch":
            raise ValueError("fit is for a size, not for a scale")
        if self.region is None and self.value != 0:
            raise ValueError("value needs a region")
        if self.region is not None and self.alignment:
            raise ValueError("takes alignment or region, not both")
        if any(start > stop for start, stop in self.region or ()):
            raise ValueError("a region cannot start after it stops")
        smooth = ["Linear", "Cubic"]
        return self.only_in_modes(
            rounding=["Nearest"], antialias=smooth, edges=smooth, coefficient=["Cubic"]
        )

    def input_counts(self) -> range:
        return range(1, 2) if self.size or self.scale else range(2, 3)

    @property
    def aligned_by(self) -> Alignment:
        return self.alignment or ("Asymmetric" if self.mode == "Nearest" else "HalfPixel")

    def windows(self, plane: Shape, like: Shape | None = None) -> tuple[Interpolation, ...]:
        """The cells that are read on each axis, for bands of that shape."""
        stretched, scales = self._stretched(plane, like or self.size)
        counts = [floor(m if self.fit == "Stretch" else m + 0.5) for m in stretched]
        if self.arithmetic == "Float" and tuple(counts) == plane:
            stretched, scales = self._stretched(plane, plane)
        if min(counts) < 1:
            raise ShapeError(f"resizing leaves nothing of a band of shape {plane}")
        nearest = self.mode == "Nearest"
        rule = (
            self.aligned_by,
            self.rounding if nearest else None,
            self.coefficient if self.mode == "Cubic" else None,
            self.antialias,
            self.edges == "Repeat",
        )
        regions = per_axis(self.region, len(plane), "region")
        return tuple(
            Interpolation(n, count, m, *rule, region, scale if self.arithmetic == "Float" else None)
            for n, count, m, region, scale in zip(plane, counts, stretched, regions, scales)
        )

    def _stretched(self, plane: Shape, size: Shape | int | None) -> tuple[list[float], list[float]]:
        """Each axis's new length before it is rounded, and its scale."""
        lengths = np.array(plane, PRECISIONS[self.arithmetic])
        if size is None:
            scales = np.array(per_axis(self.scale, len(plane), "scale"), lengths.dtype)
            return (lengths * scales).tolist(), scales.tolist()
        sizes = per_axis(size, len(plane), "size")
        scales = np.array(sizes, lengths.dtype) / lengths
        if self.fit == "Stretch":
            return list(sizes), scales.tolist()
        axis = scales.argmin() if self.fit == "Inside" else scales.argmax()
        exact = lengths * sizes[axis] / lengths[axis]
        stretched = exact if self.arithmetic == "Double" else lengths * scales[axis]
        return stretched.tolist(), [float(scales[axis])] * len(plane)

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        windows = self.windows(plane_of(x), None if like is None else plane_of(like))
        y = Pool("Sum", windows)(x)
        for axis, window in enumerate(windows if self.region else (), 2):
            position = window.position(ops.count((window.count,), DOUBLE))
            inside = ops.cast((position >= 0) * (position <= window.length - 1), y.dtype)
            y = ops.where(ops.along(inside, axis, y.ndim), y, self.value)
        return y
