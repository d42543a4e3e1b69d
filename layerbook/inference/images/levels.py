"""Which value of a deep image is white. That never depends on how bright the image is."""

import numpy as np

from layerbook.errors import FormatError
from layerbook.inference.images.picture import DeepPixels
from layerbook.ops.graph import FLOAT, Array, DType

_OVERSHOOT = 1.5  # of white: sharpening and resampling leave values a little past it
_SPARE_BITS = 4  # a 12-bit camera leaves this many unused at the top of a 16-bit file


def scaled(pixels: DeepPixels, white: float | None) -> tuple[Array, Array | None]:
    """Colours as float32 with black at 0 and white at 255, unclipped, and alpha from 0 to 1."""
    samples = pixels.samples
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise FormatError("some pixels are NaN or infinite")
    colours, rest = np.split(samples, [len(pixels.mode)], axis=2)
    # A stated white is not for ordinary 8 bits, which come here if Pillow cannot read their file.
    if white is None or (samples.dtype == np.uint8 and pixels.maximum in (None, 255)):
        white = _own_white(colours, pixels.maximum)
    # Multiplying in float64 puts a multiple of 257 exactly on its 8-bit level.
    values = np.multiply(colours, np.float64(255 / white), out=np.empty(colours.shape, FLOAT))
    alpha = None
    if rest.size:
        alpha = np.clip(rest.astype(FLOAT) / (pixels.opaque or _full_scale(rest.dtype)), 0, 1)
        if pixels.premultiplied:
            np.divide(values, alpha, out=values, where=alpha > 0)
    return 255 - values if pixels.zero_is_white else values, alpha


def _own_white(colours: Array, declared: float | None) -> float:
    """The declared maximum, or else the type's, unless the values cast doubt on it."""
    white, dtype = declared or _full_scale(colours.dtype), colours.dtype
    low, high = colours.min().item(), colours.max().item()
    floats = dtype.kind == "f"
    too_bright = max(high, -low if floats else 0) > _OVERSHOOT * white
    wide_integers = not floats and dtype.itemsize > 1
    too_dark = wide_integers and not declared and high < 2 ** (8 * dtype.itemsize - _SPARE_BITS)
    black = low == high == 0  # which it is whatever white may be
    if (too_bright or too_dark) and not black:
        whose = "the file declares a maximum of" if declared else f"{dtype.name} has white at"
        raise FormatError(
            f"the pixels run from {low:g} to {high:g} and {whose} {white:.10g}, so it is unclear "
            'which value is white; state it in the preprocessing, as in {"white": 4095}'
        )
    return white


def _full_scale(dtype: DType) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max
