"""From an image file, as cameras and editors write them, to a model's input."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from layerbook.errors import FormatError, LayerbookError
from layerbook.layers.preprocessing import Preprocessing
from layerbook.ops.graph import FLOAT, Array

# Not all that Pillow opens: for PostScript it would start another program.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k"),
    "TGA": (".tga",),
}
# HEIC photos cannot be read, but deserve a row that says so.
SUFFIXES = (*(suffix for known in _FORMATS.values() for suffix in known), ".heic", ".heif")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(path: str | os.PathLike[str], max_pixels: int) -> Image.Image:
    """The first frame of an image file, whatever its extension, turned upright."""
    with _decoding(max_pixels), open(path, "rb") as file:
        if not file.peek(1):
            raise FormatError("the file is empty")
        return _upright(Image.open(file, formats=list(_FORMATS)), max_pixels)


@contextlib.contextmanager
def _decoding(max_pixels: int) -> Iterator[None]:
    try:
        yield
    except LayerbookError:
        raise
    except UnidentifiedImageError:
        raise FormatError(f"not an image that layerbook reads ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise FormatError(f"the image has more pixels than max_pixels, {max_pixels:,}") from None
    except Exception as error:  # on a damaged file, Pillow's decoders raise nearly anything
        if isinstance(error, OSError) and error.strerror:
            raise FormatError(f"cannot read the file: {error.strerror}") from None
        raise FormatError(f"cannot decode the image: {str(error) or repr(error)}") from None


def opened(source: object, max_pixels: int) -> Image.Image:
    """An upright image from a file, a Pillow image or an array of pixels."""
    if isinstance(source, np.ndarray):
        bands = source.shape[2:]
        if source.dtype != np.uint8 or source.ndim < 2 or bands not in ((), (1,), (3,), (4,)):
            raise FormatError(
                "pixels must be uint8 of shape (height, width) or (height, width, bands), "
                f"got {source.dtype} of shape {source.shape}"
            )
        source = Image.fromarray(source[..., 0] if bands == (1,) else source)
    if isinstance(source, Image.Image):
        with _decoding(max_pixels):
            return _upright(source, max_pixels)
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"needs a path, a Pillow image or pixels, got a {type(source).__name__}")
    try:
        return decode(os.path.expanduser(source), max_pixels)
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None


def _upright(image: Image.Image, max_pixels: int) -> Image.Image:
    _check_size("has", image.width, image.height, max_pixels)
    image.load()  # a TIFF turns itself as it loads
    # ImageOps.exif_transpose also rewrites the tags, and fails on those of an unexpected type.
    turn = None
    with contextlib.suppress(Exception):  # viewers show a photo whose tags are damaged, as stored
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):  # before turning, which forgets the file's bit depth
        image = _eight_bit(image)
    return image if turn is None else image.transpose(turn)


def preprocessed(image: Image.Image, steps: Preprocessing, max_pixels: int) -> Array:
    """An upright image as float32 of shape (bands, height, width)."""
    image = _opaque(image, steps.transparency)
    if steps.bands == "Grey":
        image = image.convert("L")
    if steps.resize is not None:
        height, width = _resized(image, steps.resize)
        _check_size("would be resized to", width, height, max_pixels)
        image = image.resize((width, height), Image.Resampling[steps.filter.upper()])
    if steps.size:
        image = _centre(image, *steps.size)
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    values = np.empty((steps.band_count, image.height, image.width), FLOAT)
    values[:] = planes[::-1] if steps.bands == "BGR" else planes  # grey goes to every band
    values /= steps.divisor
    values -= np.array(steps.mean, FLOAT)[:, None, None]
    values /= np.array(steps.std, FLOAT)[:, None, None]
    return values


def _check_size(verb: str, width: int, height: int, max_pixels: int) -> None:
    if not width or not height:
        raise FormatError("the image has no pixels")
    if width * height > max_pixels:
        raise FormatError(
            f"the image {verb} {width} x {height} pixels, more than max_pixels, {max_pixels:,}"
        )


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey scaled to 8 bits. Pillow's own conversion clips it, which turns it white."""
    stored = np.asarray(image)
    tags: Any = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        white = _white(stored)
    grey = np.rint(stored * np.float32(255 / white)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        alpha = (stored != image.info["transparency"]) * np.uint8(255)
        return Image.fromarray(np.dstack([grey, alpha]))
    return Image.fromarray(grey)


def _white(stored: Array) -> int:
    """32-bit images state no range, so take the least of the usual ones that holds the values."""
    low, high = stored.min(), stored.max()
    floats = stored.dtype.kind == "f"
    overshoots = floats and 1 < high < 16  # no telling a bright 0-1 image from a black 0-255 one
    if overshoots or not 0 <= low <= high <= 65535:
        raise FormatError(
            f"the pixels run from {low:g} to {high:g}, so it is unclear which value is white; "
            "scale them to 0-1, 0-255 or 0-65535"
        )
    return 1 if floats and high <= 1 else 255 if high <= 255 else 65535


def _opaque(image: Image.Image, transparency: str) -> Image.Image:
    """In mode L or RGB."""
    if image.mode == "La":  # Pillow converts it to nothing else
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    image = image.convert("RGBA")
    if transparency == "Drop":
        return image.convert("RGB")
    background = Image.new("RGB", image.size, transparency)
    background.paste(image, mask=image)
    return background


def _resized(image: Image.Image, resize: int | tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(resize, tuple):
        return resize
    shorter = min(image.size)
    return resize * image.height // shorter, resize * image.width // shorter


def _centre(image: Image.Image, height: int, width: int) -> Image.Image:
    if height > image.height or width > image.width:
        raise FormatError(
            f"cannot crop {width} x {height} pixels from {image.width} x {image.height}; "
            "set a larger resize in the preprocessing"
        )
    # Halves round to even, as they do in the pipelines that the zoo's models were trained with.
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
