"""The steps of a Preprocessing, applied to a decoded picture."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from layerbook.errors import FormatError
from layerbook.inference.images import colours, levels
from layerbook.inference.images.geometry import Geometry
from layerbook.inference.images.picture import DeepPixels, Picture, check_size
from layerbook.layers.preprocessing import Preprocessing
from layerbook.ops.graph import FLOAT, Array, DType
from layerbook.ops.types import limits

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601, which Pillow uses for 8 bits

Resize = Callable[[Image.Image, tuple[int, int], Image.Resampling], Image.Image]


def preprocessed(
    picture: Picture, steps: Preprocessing, max_pixels: int, dtype: DType = FLOAT
) -> Array:
    """The picture, upright, as one sample of this type in the steps' layout."""
    profile = picture.profile if steps.profile == "Apply" else None

    def fitted(image: Image.Image, resize: Resize) -> Array:
        image = _turned(image, picture)
        geometry = Geometry.of(steps, image.height, image.width)
        if geometry.scaled != geometry.original:
            height, width = geometry.scaled
            check_size("would be resized to", width, height, max_pixels)
            if steps.antialias:
                image = resize(image, (width, height), Image.Resampling[steps.filter.upper()])
            else:
                image = image.transform(
                    (width, height),
                    Image.Transform.EXTENT,
                    (0, 0, *image.size),
                    Image.Resampling.BILINEAR,
                )
        if steps.letterbox:
            return _padded(np.asarray(image), geometry, steps.fill, max_pixels)
        return np.asarray(_centre(image, geometry) if steps.crop else image)

    if isinstance(picture.pixels, DeepPixels):
        bands = _float_bands(picture.pixels, profile, steps)
        planes = np.stack([fitted(band, _resize_floats) for band in bands])
    else:
        image = _eight_bit(picture.pixels, profile, steps)
        planes = np.atleast_3d(fitted(image, Image.Image.resize)).transpose(2, 0, 1)
    values = np.empty((steps.band_count, *planes.shape[1:]), FLOAT)
    values[:] = planes[::-1] if steps.bands == "BGR" else planes  # grey goes to every band
    values /= steps.divisor
    values -= np.array(steps.mean, FLOAT)[:, None, None]
    values /= np.array(steps.std, FLOAT)[:, None, None]
    if dtype != FLOAT:  # a deep image may lie below black or above white
        values = np.clip(np.rint(values), *limits(dtype)).astype(dtype)
    if steps.layout == "NHWC":
        return np.ascontiguousarray(values.transpose(1, 2, 0))
    return values[0] if steps.layout == "NHW" else values


def upright(picture: Picture, steps: Preprocessing) -> Image.Image:
    """The picture as a viewer shows it, in RGB of 8 bits."""
    shown = Preprocessing(transparency=steps.transparency, white=steps.white)
    if isinstance(picture.pixels, DeepPixels):
        bands = [band.convert("L") for band in _float_bands(picture.pixels, picture.profile, shown)]
        return _turned(Image.merge("RGB", (bands * 3)[:3]), picture)
    return _turned(_eight_bit(picture.pixels, picture.profile, shown).convert("RGB"), picture)


def _turned(image: Image.Image, picture: Picture) -> Image.Image:
    turn = _UPRIGHT.get(picture.orientation)
    return image if turn is None else image.transpose(turn)


def _eight_bit(image: Image.Image, profile: bytes | None, steps: Preprocessing) -> Image.Image:
    """Opaque and in sRGB, in mode L or RGB."""
    if image.mode == "La":  # Pillow converts it to nothing else
        image = image.convert("LA")
    image = _opaque(colours.image_to_srgb(image, profile), steps.transparency)
    return image.convert("L") if steps.bands == "Grey" else image


def _opaque(image: Image.Image, transparency: str) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    image = image.convert("RGBA")
    if transparency == "Drop":
        return image.convert("RGB")
    background = Image.new("RGB", image.size, transparency)
    background.paste(image, mask=image)
    return background


def _float_bands(
    pixels: DeepPixels, profile: bytes | None, steps: Preprocessing
) -> list[Image.Image]:
    """Opaque and in sRGB, as one grey band or three of RGB, each an image of mode F."""
    values, alpha = levels.scaled(pixels, steps.white)
    values = colours.floats_to_srgb(values, pixels.mode, profile)
    if alpha is not None and steps.transparency != "Drop":
        values = values * alpha + (255 if steps.transparency == "White" else 0) * (1 - alpha)
    if steps.bands == "Grey" and values.shape[2] == 3:
        values = (values @ _LUMA).astype(FLOAT)[..., None]
    return [Image.fromarray(band) for band in np.moveaxis(values, 2, 0)]


def _resize_floats(
    band: Image.Image, size: tuple[int, int], resampling: Image.Resampling
) -> Image.Image:
    """Clips the filter's overshoot after each axis, as Pillow does for 8 bits, but no levels."""
    stored = np.asarray(band)
    low, high = min(stored.min(), 0), max(stored.max(), 255)
    for step in (size[0], band.height), size:
        band = Image.fromarray(np.asarray(band.resize(step, resampling)).clip(low, high))
    return band


def _centre(image: Image.Image, geometry: Geometry) -> Image.Image:
    (height, width), (top, left) = geometry.size, geometry.offset
    if height > image.height or width > image.width:
        raise FormatError(
            f"cannot crop {width} x {height} pixels from {image.width} x {image.height}; "
            "set a larger resize in the preprocessing"
        )
    return image.crop((left, top, left + width, top + height))


def _padded(pixels: Array, geometry: Geometry, fill: int, max_pixels: int) -> Array:
    (height, width), (top, left) = geometry.size, geometry.offset
    check_size("would be padded to", width, height, max_pixels)
    frame = np.full((height, width, *pixels.shape[2:]), fill, pixels.dtype)
    frame[-top : pixels.shape[0] - top, -left : pixels.shape[1] - left] = pixels
    return frame
