"""A decoded image: its pixels as they are stored, and what the file says about them."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image

from layerbook.errors import FormatError
from layerbook.ops.graph import Array

Mode = Literal["L", "RGB", "CMYK"]
"""Pillow's names for the colour models, in which each letter stands for one band."""


@dataclass(frozen=True)
class DeepPixels:
    """Pixels that do not simply run from 0 to 255: wider or signed integers, or floats."""

    samples: Array
    """Of shape (height, width, bands). A band after those of `mode` is alpha."""
    mode: Mode
    maximum: float | None = None
    """The value of white, if the file declares one."""
    opaque: float | None = None
    """The alpha of an opaque pixel, if the file declares one."""
    zero_is_white: bool = False
    premultiplied: bool = False
    """Whether the colours have been multiplied by alpha."""


@dataclass(frozen=True)
class Picture:
    pixels: Image.Image | DeepPixels
    orientation: int = 1
    """As EXIF numbers them, from 1 to 8."""
    profile: bytes | None = None
    """The ICC colour profile."""
    more_frames: bool = False
    """Whether the file has further pages or frames, which were not read."""

    @property
    def upright_size(self) -> tuple[int, ...]:
        """The height and the width."""
        pixels = self.pixels
        size = pixels.samples.shape[:2] if isinstance(pixels, DeepPixels) else pixels.size[::-1]
        return size[::-1] if 5 <= self.orientation <= 8 else size

    @property
    def note(self) -> str | None:
        return "only the first of its pages or frames is used" if self.more_frames else None


def from_samples(samples: Array, maximum: float | None = None) -> DeepPixels:
    """Grey or RGB, with or without alpha, from (height, width) or (height, width, bands)."""
    samples = samples[..., None] if samples.ndim == 2 else samples
    return DeepPixels(samples, "L" if samples.shape[2] < 3 else "RGB", maximum, maximum)


def check_size(verb: str, width: int, height: int, max_pixels: int) -> None:
    if not width or not height:
        raise FormatError("the image has no pixels")
    if width * height > max_pixels:
        raise FormatError(
            f"the image {verb} {width} x {height} pixels, more than max_pixels, {max_pixels:,}"
        )
