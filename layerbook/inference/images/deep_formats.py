"""Readers of PNG, JPEG, JPEG 2000, AVIF and PPM files with more than the 8 bits that Pillow keeps.

Each gives None for a file of 8 bits. imagecodecs is imported only when a file needs it.
"""

import re
from dataclasses import replace
from io import BytesIO
from typing import IO

import numpy as np
from PIL import Image

from layerbook.inference.images.picture import DeepPixels, check_size, from_samples

_PNG_DEPTH = 24  # the offset of the bit depth, in the header chunk that must come first

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_FRAMES = 0xC1, 0xC2, 0xC3  # the markers of extended, progressive and lossless frames

_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's markers SOC and SIZ
_CODESTREAM_DEPTH = 42  # the offset of the first band's sign and bit depth
_JP2_PROFILE = re.compile(rb"(.{4})colr[\x02\x03]..", re.DOTALL)  # a box's length, name and method

_AV1_FLAGS = re.compile(rb"\0\0..av1C\x81.(.)", re.DOTALL)  # in an AVIF's codec configuration box
_HIGH_BITDEPTH, _TWELVE_BIT = 0x40, 0x20

_FIELD = rb"(?:\s|#[^\r\n]*[\r\n])+([-+.\deE]+)"
_PPM_HEADER = re.compile(rb"P([2356fF])" + _FIELD * 3 + rb"\s")


def png(file: IO[bytes]) -> DeepPixels | None:
    if _contents(file, _PNG_DEPTH + 1)[_PNG_DEPTH] <= 8:
        return None
    from imagecodecs import png_decode

    return from_samples(png_decode(_contents(file)))


def jpeg(file: IO[bytes], max_pixels: int) -> tuple[DeepPixels, Image.Image] | None:
    """The pixels, and an unloaded image that has the file's tags and profile."""
    if _contents(file, 2) != _JPEG_START:
        return None
    data, start = _contents(file), 2
    while start + 4 < len(data) and data[start + 1] not in _JPEG_FRAMES:
        start += 2 + int.from_bytes(data[start + 2 : start + 4])  # a marker, then a length
    depth_at = start + 4
    if depth_at >= len(data) or data[start] != 0xFF or (bits := data[depth_at]) <= 8:
        return None
    # Pillow reads the header only if that says 8 bits.
    header = Image.open(BytesIO(data[:depth_at] + b"\x08" + data[depth_at + 1 :]), formats=["JPEG"])
    check_size("has", header.width, header.height, max_pixels)
    if header.mode == "CMYK":
        raise ValueError(f"a JPEG of {bits} bits must be grey or RGB")
    if data.rfind(_JPEG_END) < start:  # the decoder would fill the rest with grey
        raise ValueError("image file is truncated")
    from imagecodecs import jpeg8_decode

    return from_samples(jpeg8_decode(data), 2**bits - 1 if bits < 16 else None), header


def jpeg2000(file: IO[bytes], image: Image.Image) -> DeepPixels | None:
    data = _contents(file)
    start = _codestream_start(data)
    signed, depth = divmod(data[start + _CODESTREAM_DEPTH], 128)
    bits = depth + 1
    if bits <= 8 and not signed:
        return None
    from imagecodecs import jpeg2k_decode

    # Given the boxes around the codestream, the decoder would apply the profile by itself.
    samples = jpeg2k_decode(data[start:] if jpeg2000_profile(file) else data, planar=False)
    maximum = 2 ** (bits - signed) - 1 if bits < 8 * samples.dtype.itemsize else None
    pixels = from_samples(samples, maximum)
    return replace(pixels, mode="CMYK") if image.mode == "CMYK" else pixels


def jpeg2000_profile(file: IO[bytes]) -> bytes | None:
    """The ICC profile, which Pillow does not read from this format."""
    data = _contents(file)
    box = _JP2_PROFILE.search(data, 0, _codestream_start(data))
    return data[box.end() : box.start() + int.from_bytes(box[1])] if box else None


def _codestream_start(data: bytes) -> int:
    return 0 if data.startswith(_CODESTREAM) else data.index(b"jp2c" + _CODESTREAM) + len(b"jp2c")


def avif(file: IO[bytes]) -> DeepPixels | None:
    data = _contents(file)
    deep = [flags for (flags,) in _AV1_FLAGS.findall(data) if flags & _HIGH_BITDEPTH]
    if not deep:
        return None
    from imagecodecs import avif_decode

    samples = avif_decode(data, index=0)
    if samples.dtype == np.uint8:  # the deep item was another one, such as a gain map
        return None
    return from_samples(samples, 4095 if deep[0] & _TWELVE_BIT else 1023)


def ppm(file: IO[bytes], max_pixels: int) -> DeepPixels | None:
    """PGM and PPM, in binary or as text, and PFM, which holds floats."""
    header = _PPM_HEADER.match(_contents(file, 2**16))
    if not header:
        return None
    kind, width, height, last = header[1], int(header[2]), int(header[3]), float(header[4])
    if kind not in b"fF" and last <= 255:
        return None
    check_size("has", width, height, max_pixels)
    bands = 3 if kind in b"36F" else 1
    count, body = height * width * bands, _contents(file)[header.end() :]
    if kind in b"fF":  # the last field's sign gives the byte order, and rows run upwards
        floats = np.frombuffer(body, "<f4" if last < 0 else ">f4", count)
        return from_samples(floats.reshape(height, width, bands)[::-1])
    if kind in b"23":
        samples = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.uint16)
    else:
        samples = np.frombuffer(body, ">u2", count)
    return from_samples(samples.reshape(height, width, bands), last)


def _contents(file: IO[bytes], size: int = -1) -> bytes:
    file.seek(0)
    return file.read(size)
