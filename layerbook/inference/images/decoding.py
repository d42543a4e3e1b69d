"""Decoding a file, a Pillow image or an array. Pillow does all that it can do without loss."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference import reading
from layerbook.inference.images import deep_formats, tiff
from layerbook.inference.images.picture import DeepPixels, Picture, check_size, from_samples
from layerbook.ops.graph import Array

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
_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
SUFFIXES = (*(suffix for known in _FORMATS.values() for suffix in known), ".heic", ".heif")


def decode(source: str | os.PathLike[str] | IO[bytes], max_pixels: int) -> Picture:
    """The first frame of an image file, whatever its extension. An open file is left open."""
    with _decoding(max_pixels):
        if not isinstance(source, str | os.PathLike):
            return _from_file(source, max_pixels)
        with reading.opened(source) as file:
            # A decoder's OSError must be explained before `opened` takes it for a failed read.
            return decode(file, max_pixels)


def opened(source: object, max_pixels: int) -> Picture:
    """The picture in a file, a Pillow image or an array of pixels."""
    if isinstance(source, np.ndarray):
        return _from_array(source, max_pixels)
    if isinstance(source, Image.Image):
        with _decoding(max_pixels):
            return _from_image(source, max_pixels)
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"needs a path, a Pillow image or pixels, got a {type(source).__name__}")
    try:
        return decode(os.path.expanduser(source), max_pixels)
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None


@contextlib.contextmanager
def _decoding(max_pixels: int) -> Iterator[None]:
    try:
        yield
    except LayerbookError:
        raise
    except UnidentifiedImageError:
        raise FormatError(
            f"not an image that layerbook reads ({', '.join(_FORMATS)}, HEIC)"
        ) from None
    except Image.DecompressionBombError:
        raise FormatError(f"the image has more pixels than max_pixels, {max_pixels:,}") from None
    except Exception as error:  # on a damaged file, decoders raise nearly anything
        if isinstance(error, OSError) and error.strerror:
            raise FormatError(f"cannot read the file: {error.strerror}") from None
        raise FormatError(f"cannot decode the image: {str(error) or repr(error)}") from None


def _from_array(array: Array, max_pixels: int) -> Picture:
    shaped = array.ndim > 1 and array.shape[2:] in ((), (1,), (2,), (3,), (4,))
    if not shaped or array.dtype.kind not in "uif":
        raise FormatError(
            "pixels must be uint8, wider integers or floats, of shape (height, width) or "
            f"(height, width, 1 to 4 bands), got {array.dtype} of shape {array.shape}"
        )
    check_size("has", array.shape[1], array.shape[0], max_pixels)
    if array.dtype != np.uint8:
        return Picture(from_samples(array))
    return Picture(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _from_file(file: IO[bytes], max_pixels: int) -> Picture:
    file.seek(0)
    if not (signature := file.read(4)):
        raise FormatError("the file is empty")
    try:
        image = Image.open(file, formats=list(_FORMATS))
    except UnidentifiedImageError:
        file.seek(4)
        if file.read(4) == b"ftyp" and file.read(4) in _HEIF_BRANDS:
            return _from_heif(file, max_pixels)
        if signature in tiff.SIGNATURES:
            return tiff.read(file, max_pixels)
        if pixels := deep_formats.ppm(file, max_pixels):
            return Picture(pixels)
        if found := deep_formats.jpeg(file, max_pixels):
            pixels, header = found
            return Picture(pixels, _orientation(header), header.info.get("icc_profile"))
        raise
    picture = _from_image(image, max_pixels)
    return replace(picture, more_frames=picture.more_frames or _has_more_frames(image, file))


def _from_heif(file: IO[bytes], max_pixels: int) -> Picture:
    """libheif turns the image upright itself, so the orientation in its EXIF does not count."""
    try:
        import pi_heif
    except ImportError:
        raise FormatError('a HEIC photo needs an extra: pip install "layerbook[heic]"') from None
    file.seek(0)
    photo = pi_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    check_size("has", photo.size[0], photo.size[1], max_pixels)
    samples, bits = np.array(photo), photo.info["bit_depth"]
    pixels = from_samples(samples, 2**bits - 1) if bits > 8 else photo.to_pillow()
    return Picture(pixels, 1, photo.info.get("icc_profile"), len(photo) > 1)


def _has_more_frames(image: Any, file: IO[bytes]) -> bool:
    if image.format == "MPO":  # a camera's previews of the photo are not further frames
        entries = image.mpinfo[0xB002][1:]
        return any("Thumbnail" not in entry["Attribute"]["MPType"] for entry in entries)
    if image.format == "TIFF" and tiff.is_stack(image.tag_v2):
        return True
    try:
        # A GIF finds out by seeking, which would discard the frame that has been loaded.
        fresh = Image.open(file, formats=["GIF"]) if image.format == "GIF" else image
        return bool(getattr(fresh, "is_animated", False))
    except Exception:  # something follows the first frame, though it is damaged
        return True


def _from_image(image: Image.Image, max_pixels: int) -> Picture:
    """Until Pillow has loaded an image, all of its levels can still be read from its file."""
    check_size("has", image.width, image.height, max_pixels)
    # Tiles are what Pillow has yet to read. An AVIF lists none, and drops its file once loaded.
    unread = getattr(image, "tile", None) or image.format == "AVIF"
    file = getattr(image, "fp", None) if unread else None
    tags = getattr(image, "tag_v2", None)
    if file and tags and (tiff.is_deep(tags) or tiff.is_volume(tags)):
        return tiff.read(file, max_pixels, image.tell())
    if file and tags and getattr(image, "filename", ""):
        # Pillow maps a TIFF whose name it knows, and then scrambles one that lies on its side.
        page, image = image.tell(), Image.open(file, formats=["TIFF"])
        image.seek(page)
    profile = image.info.get("icc_profile")
    if file and image.format == "JPEG2000":
        profile = deep_formats.jpeg2000_profile(file)
    if file and not image.tell() and (pixels := _deep_in_file(image, file, max_pixels)):
        # Asking a PNG for its tags loads it, and the caller's image must stay unloaded.
        return Picture(pixels, _orientation(Image.open(file, formats=list(_FORMATS))), profile)
    image.load()  # a TIFF turns itself as it loads
    return Picture(_deep_in_memory(image, tags) or image, _orientation(image), profile)


def _deep_in_file(image: Image.Image, file: IO[bytes], max_pixels: int) -> DeepPixels | None:
    match image.format:
        case "PNG":
            return deep_formats.png(file)
        case "JPEG2000":
            return deep_formats.jpeg2000(file, image)
        case "AVIF":
            return deep_formats.avif(file)
        case "PPM":
            return deep_formats.ppm(file, max_pixels)
    return None


def _deep_in_memory(image: Image.Image, tags: tiff.Tags | None) -> DeepPixels | None:
    """The pixels of a loaded image, if they are deep. Pillow holds only grey ones so."""
    wide = image.mode.startswith(("I", "F"))
    if tags and (wide or image.mode == "L") and tiff.is_deep(tags):
        return tiff.described(tiff.as_stored(image, tags), tags)
    if not wide:
        return None
    samples = np.asarray(image)
    if (image.format, image.mode) == ("PPM", "I"):  # Pillow has stretched maxval to 16 bits
        return from_samples(samples, 65535)
    if "transparency" not in image.info:
        return from_samples(samples)
    alpha = (samples != image.info["transparency"]).astype(samples.dtype)
    return DeepPixels(np.dstack([samples, alpha]), "L", opaque=1)


def _orientation(image: Image.Image) -> int:
    # ImageOps.exif_transpose also rewrites the tags, and fails on those of an unexpected type.
    with contextlib.suppress(Exception):  # viewers show a photo whose tags are damaged, as stored
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1
