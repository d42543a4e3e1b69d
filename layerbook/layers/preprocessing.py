"""How a model wants an image, a text or a sound turned into its input."""

from typing import Annotated, Literal, Self, TypeAlias, TypeVar

from pydantic import Field, model_validator

from layerbook.layers.fields import Count, ImageSize, Record, per_axis

ImageLayout: TypeAlias = Literal["NCHW", "NHWC", "NHW"]
Length = TypeVar("Length")


class Preprocessing(Record):
    """Resize, crop the centre or pad, divide by `divisor`, subtract `mean`, and divide by `std`."""

    resize: ImageSize | None = None
    """The new length of the shorter side, or an exact [height, width]."""
    longest: Count | None = None
    """The new length of the longer side. With `resize`, the most that it may become."""
    letterbox: ImageSize | None = None
    """The side of a square, or [height, width]. The image is scaled to fit, and padded."""
    anchor: Literal["Centre", "TopLeft"] = "Centre"
    """Where the image lies in a letterbox."""
    fill: Annotated[int, Field(ge=0, le=255)] = 114
    """The grey of a letterbox's margins."""
    filter: Literal["Bilinear", "Bicubic", "Nearest", "Box", "Lanczos"] = "Bilinear"
    """Pillow's filter of that name, which antialiases when it shrinks (Nearest aside)."""
    antialias: bool = True
    """False makes Bilinear take just the four nearest pixels, as OpenCV does."""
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
        if side := self.crop or self.letterbox:
            return per_axis(side, 2, "crop")
        return self.resize if isinstance(self.resize, tuple) else None

    def resized(self, height: int, width: int) -> tuple[int, ...]:
        """An image's height and width once it is scaled, and before any crop or padding."""
        if not self.resize and (frame := self.letterbox or self.longest):
            most = per_axis(frame, 2, "letterbox")
            scale = min(most[0] / height, most[1] / width)
            return max(round(height * scale), 1), max(round(width * scale), 1)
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

    def offset(self, margin: int) -> int:
        """Where the result begins on an axis of the scaled image that is `margin` longer.

        In a letterbox, both numbers are negative.
        """
        if self.letterbox:
            return -(-margin // 2) if self.anchor == "Centre" else 0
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
        for field in "resize", "crop", "letterbox":
            if isinstance(size := getattr(self, field), tuple) and len(size) != 2:
                raise ValueError(f"{field} needs one number or [height, width]")
        if self.longest and isinstance(self.resize, tuple):
            raise ValueError("longest needs resize to be one number, the shorter side")
        if self.letterbox and (self.resize or self.longest or self.crop):
            raise ValueError(
                "letterbox sets the size, so it cannot go with resize, longest or crop"
            )
        if not self.antialias and self.filter != "Bilinear":
            raise ValueError(f"antialias is for the filter Bilinear, not {self.filter}")
        return self


class Tokenizer(Record):
    """How a text becomes `input_ids`, with any `attention_mask` and `token_type_ids`."""

    definition: str = Field(repr=False)
    """The text of a tokenizer.json. A model file names that file instead."""
    max_tokens: Count | None = None
    """Longer texts are cut. By default, to the model's limit, or else the definition's."""
    padding: Literal["Never", "Masked"] = "Never"
    """Masked states that masked tokens at the end change no answer, so that texts of different
    lengths may share a batch."""


class Audio(Record):
    """How a recording becomes samples from -1 to 1."""

    rate: Annotated[int, Field(ge=1, le=768_000)] | None = None
    """Samples a second. A recording at another rate is resampled."""
    normalize: bool = False
    """Whether each recording is given a mean of 0 and a variance of 1, as for wav2vec 2.0."""
    length: Count | None = None
    """A recording is cut to so many samples, or padded with silence."""
