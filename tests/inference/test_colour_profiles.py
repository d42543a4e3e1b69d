"""An ICC profile other than sRGB is applied, at any depth."""

import struct
from itertools import product

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.helpers.images import DEEP, GREY, RGB, pixels, saved, tiff, written

D65 = [0.3127, 0.329, 1]
LINEAR = imagecodecs.cms_profile(
    "rgb", whitepoint=D65, primaries=[0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1], gamma=1.0
)
LINEAR_GREY = imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.0)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encoded(light):
    """sRGB's curve, from linear light between 0 and 1 to a level between 0 and 255."""
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def ink_profile():
    """A press on which only black ink shows, and L* falls with it from 100 to 0."""
    corners = [(0xFF00 * (1 - inks[3]), 0x8000, 0x8000) for inks in product((0, 1), repeat=4)]
    table = b"mft2" + struct.pack(">4x3Bx9i2H", 4, 3, 2, *np.eye(3, dtype=int).ravel() << 16, 2, 2)
    table += np.array([0, 65535] * 4 + [*np.ravel(corners)] + [0, 65535] * 3, ">u2").tobytes()
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def with_jp2_profile(path, profile):
    data = path.read_bytes()
    header, old = data.index(b"jp2h") - 4, data.index(b"colr") - 4
    box = struct.pack(">I4s3B", 11 + len(profile), b"colr", 2, 0, 0) + profile
    length = struct.pack(">I", int.from_bytes(data[header : header + 4]) + len(box) - 15)
    path.write_bytes(data[:header] + length + data[header + 4 : old] + box + data[old + 15 :])
    return path


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jp2"])
def test_an_rgb_profile_is_applied_unless_it_is_to_be_ignored(suffix, tmp_path):
    path = saved(Image.fromarray(RGB), tmp_path / f"a.{suffix}", icc_profile=LINEAR, lossless=True)
    if suffix == "jp2":
        with_jp2_profile(path, LINEAR)
    assert np.abs(pixels(path) - encoded(RGB / 255)).max() < 1
    with Image.open(path) as image:
        assert (pixels(image) == pixels(path)).all()
    assert (pixels(path, profile="Ignore") == RGB).all()


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA"])
def test_other_modes_keep_their_transparency(mode, tmp_path):
    image, expected = Image.fromarray(GREY).convert(mode), encoded(GREY / 255)
    if "A" in mode:
        image.putalpha(51)
        expected = 204 + expected / 5
    path = saved(image, tmp_path / "a.png", icc_profile=LINEAR_GREY if "L" in mode else LINEAR)
    assert np.abs(pixels(path) - expected[..., None]).max() < 1


@pytest.mark.parametrize(("bands", "profile"), [(1, LINEAR_GREY), (3, LINEAR)], ids=["grey", "rgb"])
def test_a_deep_image_keeps_its_levels(bands, profile, tmp_path):
    samples = DEEP[..., :bands]
    for path in (
        tiff(tmp_path / "a.tif", samples.squeeze(), iccprofile=profile),
        with_jp2_profile(written(tmp_path, "jp2", samples), profile),
    ):
        assert np.abs(pixels(path) - encoded(samples / 65535)).max() < 0.02
        assert np.abs(pixels(path, profile="Ignore") - samples / 257).max() < 1e-4


def test_inks(tmp_path):
    inks = np.array([[[255, 0, 0, 0], [0, 0, 0, 102], [0, 0, 0, 255]]], np.uint8)
    expected = encoded(np.array([[[1], [(76 / 116) ** 3], [0]]]))
    for samples in inks, inks * np.uint16(257):
        path = tiff(tmp_path / "a.tif", samples, photometric="separated", iccprofile=ink_profile())
        assert np.abs(pixels(path) - expected).max() < 1
        assert pixels(path, profile="Ignore")[0, 0].tolist() == [0, 255, 255]


@pytest.mark.parametrize(
    "profile", [SRGB, LINEAR_GREY, b"damaged"], ids=["srgb", "grey", "damaged"]
)
def test_srgb_and_unusable_profiles_change_no_bit(profile, tmp_path):
    path = saved(Image.fromarray(RGB), tmp_path / "a.png", icc_profile=profile)
    assert (pixels(path) == RGB).all()
    path = tiff(tmp_path / "a.tif", DEEP[..., :3], iccprofile=profile)
    assert (pixels(path) == pixels(DEEP[..., :3])).all()
