"""TIFFs that Pillow would cut to 8 bits, misread as unsigned, or not open. tifffile reads them."""

import re
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from layerbook.errors import FormatError
from layerbook.inference.images.picture import DeepPixels, Mode, Picture, check_size
from layerbook.ops.graph import Array

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # the last two are BigTIFF's

Tags = Mapping[int, Any]
# By PhotometricInterpretation: WhiteIsZero, BlackIsZero, RGB and Separated.
_MODES: dict[int, Mode] = {0: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_UNSIGNED, _SIGNED = 1, 2  # of SampleFormat
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # of ExtraSamples
_RGB, _YCBCR = 2, 6  # of PhotometricInterpretation
_JPEG = 7  # of Compression
_IMAGE_DEPTH = 32997  # a tag that Pillow has no name for
# How ImageJ and tifffile describe a stack whose planes all follow its first page.
_STACK = re.compile(r'^images=(?!1$)\d+$|"truncated": true', re.MULTILINE)
_MOST_SAMPLES = 8  # in a pixel, so that max_pixels also bounds memory
_USED = {
    Tag.BitsPerSample,
    Tag.ExtraSamples,
    Tag.ImageDescription,
    Tag.InterColorProfile,
    Tag.MaxSampleValue,
    Tag.Orientation,
    Tag.PhotometricInterpretation,
    Tag.SampleFormat,
    Tag.SMaxSampleValue,
    _IMAGE_DEPTH,
}


def is_deep(tags: Tags) -> bool:
    """Whether the samples are anything but unsigned, of 8 bits or fewer, and of full range."""
    bits = _numbers(tags, Tag.BitsPerSample, 1)[0]
    if bits > 8 or _numbers(tags, Tag.SampleFormat, _UNSIGNED)[0] != _UNSIGNED:
        return True
    plain = bits == 8 and tags.get(Tag.PhotometricInterpretation) in _MODES
    return plain and min(_maxima(tags) or [255]) < 255


def is_volume(tags: Tags) -> bool:
    """Whether a page has a third axis. Pillow would read its last plane in place of its first."""
    return bool(_numbers(tags, _IMAGE_DEPTH, 1)[0] > 1)


def is_stack(tags: Tags) -> bool:
    """Whether a page stands for several planes, as in a microscope's stack or a volume."""
    description = str(tags.get(Tag.ImageDescription, ""))
    return is_volume(tags) or bool(_STACK.search(description))


def read(file: IO[bytes], max_pixels: int, page_number: int = 0) -> Picture:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif") as document:
        page = document.pages[page_number].aspage()
        planes, depth, height, width, interleaved = page.shaped
        check_size("has", width, height * depth, max_pixels)
        if planes * interleaved > _MOST_SAMPLES:
            raise _unknown_bands(planes * interleaved)
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        tags = {tag.code: tag.value for tag in page.tags if tag.code in _USED}
        if (page.photometric, page.compression, planes) == (_YCBCR, _JPEG, 1):
            tags[Tag.PhotometricInterpretation] = _RGB  # which the JPEG decoder converts to
        more = is_stack(tags) or document.pages.is_multipage
    samples = np.moveaxis(stored, 0, 2).reshape(height, width, -1)
    orientation = _numbers(tags, Tag.Orientation, 1)[0]
    return Picture(described(samples, tags), orientation, tags.get(Tag.InterColorProfile), more)


def described(samples: Array, tags: Tags) -> DeepPixels:
    """Samples of shape (height, width, bands), with the meaning that a page's tags give them."""
    photometric = tags.get(Tag.PhotometricInterpretation, 1)
    if photometric not in _MODES or samples.dtype.kind not in "uif":
        name = getattr(photometric, "name", photometric)
        raise FormatError(
            f"a TIFF of {samples.dtype} must hold real numbers in grey, RGB or CMYK, "
            f"but its photometric interpretation is {name}"
        )
    mode, bands = _MODES[photometric], samples.shape[2]
    extra = _numbers(tags, Tag.ExtraSamples, _ALPHA)[0]
    has_alpha = bands > len(mode) and extra in (_PREMULTIPLIED_ALPHA, _ALPHA)
    if bands < len(mode) or (mode == "L" and bands > 1 + has_alpha):
        raise _unknown_bands(bands)

    bits = _numbers(tags, Tag.BitsPerSample, 1)[0]
    by_bits = None
    if samples.dtype.kind != "f" and bits < 8 * samples.dtype.itemsize:
        by_bits = 2 ** (bits - (samples.dtype.kind == "i")) - 1
    maxima = _maxima(tags)
    return DeepPixels(
        samples[..., : len(mode) + has_alpha],
        mode,
        maximum=max(maxima[: len(mode)], default=by_bits),
        opaque=maxima[min(len(mode), len(maxima) - 1)] if maxima else by_bits,
        zero_is_white=photometric == 0,
        premultiplied=has_alpha and extra == _PREMULTIPLIED_ALPHA,
    )


def as_stored(image: Image.Image, tags: Tags) -> Array:
    """The samples of a grey page that Pillow has loaded, as the file has them."""
    samples = np.asarray(image)[..., None]
    if image.mode == "L" and tags.get(Tag.PhotometricInterpretation) == 0:
        samples = 255 - samples  # Pillow inverts this mode alone
    if image.mode not in ("L", "I"):
        return samples
    # Pillow's L is unsigned and its I is signed, whatever the file says.
    kind = "i" if _numbers(tags, Tag.SampleFormat, _UNSIGNED)[0] == _SIGNED else "u"
    return samples.astype(f"{kind}{_numbers(tags, Tag.BitsPerSample, 8)[0] // 8}")


def _maxima(tags: Tags) -> list[float]:
    """The declared maximum of each band, or one for them all, or none."""
    for tag in Tag.SMaxSampleValue, Tag.MaxSampleValue:
        values = _numbers(tags, tag, 0)
        # The default of SMaxSampleValue for floats is the largest float, which declares nothing.
        if all(0 < value < np.finfo(np.float32).max.item() for value in values):
            return values
    return []


def _numbers(tags: Tags, tag: int, default: int) -> list[Any]:
    """A tag's values as a list, whether it holds one for each band or one for them all."""
    value = tags.get(tag, default)
    return list(value if isinstance(value, bytes) else np.ravel(value).tolist()) or [default]


def _unknown_bands(bands: int) -> FormatError:
    return FormatError(
        f"the TIFF has {bands} bands that are not grey, RGB or CMYK and alpha; "
        "save them as a .npy array, which goes to the model as it is"
    )
