"""How a model wants an image turned into its input."""

from typing import Annotated, Literal, Self, TypeAlias, TypeVar

from pydantic import Field, model_validator

from layerbook.layers.fields import Count, ImageSize, Record, per_axis

ImageLayout: TypeAlias = Literal["NCHW", "NHWC", "NHW"]
Length = TypeVar("Length")


class Preprocessing(Record):
    """Resize, crop the centre, divide by `divisor`, subtract `mean`, and divide by `std`."""

    resize: ImageSize | None = None
    """The new length of the shorter side, or an exact [height, width]."""
    longest: Count | None = None
    """The most that the longer side may become, which then holds the shorter below `resize`."""
    filter: Literal["Bilinear", "Bicubic", "Nearest", "Box", "Lanczos"] = "Bilinear"
    """Pillow's filter of that name, which antialiases when it shrinks (Nearest aside)."""
    crop: ImageSize | None = None
    """The side of a square, or [height, width]."""
    crop_rounding: Literal["Even", "Down"] = "Even"
    """How a crop's offset is rounded: to even as in torchvision, or down as in transformers."""
    transparency: Literal["White", "Black", "Drop"] = "White"
    """The background that shows through. Drop ignores alpha, and so shows any hidden colour."""
    bands: Literal["RGB", "BGR", "Grey"] = "RGB"
    divisor: Annotated[float, Field(gt=0)] = 255.0
    """A model that takes integers gets pixels from 0 to 255, so there 255 stands for 1."""
    mean: tuple[float, ...] = (0.0,)
    """One number, or one for each band in the order of `bands`. So too `std`."""
    std: tuple[Annotated[float, Field(gt=0)], ...] = (1.0,)
    white: Annotated[float, Field(gt=0)] | None = None
    """The value of white in images of more than 8 bits. By default, the file's or its type's."""
    profile: Literal["Apply", "Ignore"] = "Apply"
    """Whether an image's ICC colour profile is used to convert it to sRGB."""
    layout: ImageLayout | None = None
    """Channels first, channels last, or grey with no axis for them. By default, as the model's
    input shape or its graph shows."""

    @property
    def band_count(self) -> int:
        return 1 if self.bands == "Grey" else 3

    @property
    def size(self) -> tuple[int, ...] | None:
        """The height and width of the result, unless they depend on the image."""
        if self.crop is not None:
            return per_axis(self.crop, 2, "crop")
        return self.resize if isinstance(self.resize, tuple) else None

    def resized(self, height: int, width: int) -> tuple[int, ...]:
        """What `resize` makes of an image's height and width."""
        if not isinstance(self.resize, int):
            return self.resize or (height, width)
        shorter, longer = sorted((height, width))
        if not self.longest or longer / shorter * self.resize <= self.longest:
            return self.resize * height // shorter, self.resize * width // shorter
        # In floats, as transformers has it. Rounding may leave the longer side a pixel short.
        exact = self.longest * shorter / longer
        if round(exact) == shorter:
            return height, width
        side, other = max(round(exact), 1), max(int(exact * longer / shorter), 1)
        return (other, side) if width < height else (side, other)

    def crop_offset(self, margin: int) -> int:
        """How many of the pixels that a crop removes from an axis come before it."""
        return round(margin / 2) if self.crop_rounding == "Even" else margin // 2

    def sample_shape(self, height: Length, width: Length) -> tuple[Length | int, ...]:
        """The shape of a result of this size."""
        lengths: dict[str, Length | int] = {"C": self.band_count, "H": height, "W": width}
        return tuple(lengths[axis] for axis in (self.layout or "NCHW")[1:])

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field in "mean", "std":
            if (given := len(getattr(self, field))) not in (1, self.band_count):
                raise ValueError(f"{field} has {given} numbers for {self.band_count} bands")
        for field in "resize", "crop":
            if isinstance(size := getattr(self, field), tuple) and len(size) != 2:
                raise ValueError(f"{field} needs one number or [height, width]")
        if self.longest and not isinstance(self.resize, int):
            raise ValueError("longest needs resize to be one number, the shorter side")
        return self
