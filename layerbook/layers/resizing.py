"""Resizing by interpolation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Bound, Factors, SpatialExtent, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of
from layerbook.ops import Value
from layerbook.ops.resizing import Resize
from layerbook.ops.windows import Alignment, Rounding

_Share = Annotated[float, Field(ge=-1000, le=1000)]


@register
class ResizeLayer(Layer):
    """Resizes the axes after batch and band: to `size`, by `scale`, or to those of a second input.

    The defaults are PyTorch's, and the other fields give every variant that ONNX has.

    >>> ResizeLayer(mode="Linear", scale=2)([[[0.0, 4.0]]]).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """

    mode: Literal["Nearest", "Linear", "Cubic"] = "Nearest"
    size: SpatialExtent | None = None
    scale: Factors | None = None
    """A length n becomes floor(n * scale)."""
    arithmetic: Literal["Double", "Float", "PyTorch"] = "Double"
    """The type in which lengths and Nearest's positions are worked out. Double gives PyTorch's
    lengths. Float gives ONNX Runtime's lengths and cells, and copies an input whose size stays.
    PyTorch gives that library's lengths and cells, which it too finds in float32."""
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
        is_in_pytorch = not self.region and self.aligned_by in ("Asymmetric", "HalfPixel")
        if self.arithmetic == "PyTorch" and self.mode == "Nearest" and not is_in_pytorch:
            raise ValueError("PyTorch's Nearest is aligned as Asymmetric or HalfPixel")
        smooth = ["Linear", "Cubic"]
        return self.only_in_modes(
            rounding=["Nearest"], antialias=smooth, edges=smooth, coefficient=["Cubic"]
        )

    def input_counts(self) -> range:
        return range(1, 2) if self.size or self.scale else range(2, 3)

    @property
    def aligned_by(self) -> Alignment:
        return self.alignment or ("Asymmetric" if self.mode == "Nearest" else "HalfPixel")

    def op(self, sizes: Any, rank: int) -> Resize:
        """For so many spatial axes: to these lengths, or without them by `scale`."""
        return Resize(
            None if sizes is None else per_axis(sizes, rank, "size"),
            per_axis(self.scale, rank, "scale") if sizes is None else None,
            self.fit,
            self.arithmetic == "Float",
            self.aligned_by,
            self.rounding if self.mode == "Nearest" else None,
            self.coefficient if self.mode == "Cubic" else None,
            self.antialias,
            self.edges == "Repeat",
            self.region and per_axis(self.region, rank, "region"),
            self.value,
            self.arithmetic == "PyTorch",
        )

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        sizes = scope.lengths(self.size) if like is None else plane_of(like)
        return self.op(sizes, len(plane_of(x)))(x)
