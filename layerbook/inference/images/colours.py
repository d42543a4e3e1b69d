"""Converting colours to sRGB by an image's ICC profile, with Little CMS.

Pillow's binding of it handles 8 bits, and that of imagecodecs handles floats. As in a web browser,
a profile is ignored if it is damaged or is for another colour model than the image's.
"""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import Image

from layerbook.inference.images.picture import Mode
from layerbook.ops.graph import FLOAT, Array

_SPACES = {"L": "gray", "RGB": "rgb", "CMYK": "cmyk"}
_SRGB_TOLERANCE = 1  # of 255 levels: the many sRGB profiles differ by their rounding


def image_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An 8-bit image of any mode, with its transparency kept."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not (convert := _conversion(profile, mode)):
        return image
    if not image.has_transparency_data:
        return convert(image if image.mode == mode else image.convert(mode))
    image = image.convert("RGBA")
    converted = convert(image.convert(mode))
    converted.putalpha(image.getchannel("A"))
    return converted


def floats_to_srgb(values: Array, mode: Mode, profile: bytes | None) -> Array:
    """Floats from 0 to 255, of shape (height, width, bands), as one grey band or three of RGB."""
    if profile is None or not _conversion(profile, mode):
        return (255 - values[..., :3]) * (1 - values[..., 3:] / 255) if mode == "CMYK" else values
    from imagecodecs import cms_profile, cms_transform

    full = 100 if mode == "CMYK" else 1  # Little CMS takes inks as percentages
    source = np.clip(values, 0, 255) * (full / 255)
    rgb: Array = cms_transform(
        source[..., 0] if mode == "L" else source,
        profile,
        cms_profile("srgb"),
        colorspace=_SPACES[mode],
        outcolorspace="rgb",
        planar=False,
        outdtype=FLOAT,
    )
    return np.asarray(np.clip(rgb[..., 1:2] if mode == "L" else rgb, 0, 1) * 255)


def _conversion(profile: object, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """From 8 bits in this profile to sRGB. None if the profile changes nothing or is unusable."""
    return _built(profile, mode) if profile and isinstance(profile, bytes) else None


@lru_cache(16)
def _built(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    from PIL import ImageCms

    # Optimising a grey transform bends its shadows, and it is only run on 256 levels here.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform.apply
    # Profiles are told from sRGB by what they do, since their names prove nothing.
    probe = np.array([[(level,) * 3 for level in range(256)]], np.uint8)
    if mode == "RGB":
        probe = np.hstack([probe, np.array([[*product(range(0, 256, 51), repeat=3)]], np.uint8)])
    converted = np.asarray(transform.apply(Image.fromarray(probe).convert(mode)), int)
    if np.abs(converted - probe).max() <= _SRGB_TOLERANCE:
        return None
    if mode == "RGB":
        return transform.apply
    return lambda image: image.point(converted[0, :, 1].tolist())
