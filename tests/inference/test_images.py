"""Image files of every kind decode to the pixels that a person sees."""

import json
import struct
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import layerbook as lb
from layerbook.inference import images
from layerbook.inference.images.decoding import opened
from layerbook.inference.images.preprocessing import preprocessed
from layerbook.layers.preprocessing import Preprocessing
from tests.helpers.images import GREY, RGB, STORED, pixels, saved


def test_awkward_files(shared):
    folder = shared / "images"
    paths = {unicodedata.normalize("NFC", path.name): path for path in folder.iterdir()}
    expected = json.loads((folder / "expected.json").read_bytes())["files"]
    assert len(expected) == 25
    for name, facts in expected.items():
        if facts["expect"] == "error":
            with pytest.raises(lb.FormatError, match=name):
                pixels(paths[name])
        else:
            reference = np.asarray(Image.open(folder / facts["expect"]).convert("RGB"))
            assert np.abs(pixels(paths[name]) - reference).mean() <= facts["max_mad"], name


# How a camera stores an upright picture under each orientation tag.


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("order", "<>")
def test_orientations(orientation, order, tmp_path):
    exif = Image.Exif()
    exif.endian = order
    exif[0x0112] = orientation
    deep = GREY.astype(f"{order}u2") * 257
    for suffix, upright, expected in [
        ("png", RGB, RGB),
        ("webp", RGB, RGB),
        ("tif", RGB, RGB),
        ("tif", GREY, GREY[..., None]),
        ("tif", deep, GREY[..., None]),
        ("png", deep, GREY[..., None]),
    ]:
        stored = Image.fromarray(STORED[orientation](upright))
        path = saved(stored, tmp_path / f"a.{suffix}", exif=exif, lossless=True)
        assert (pixels(path) == expected).all(), (suffix, upright.dtype)
    blocks = GREY.repeat(8, 0).repeat(8, 1)
    stored = Image.fromarray(STORED[orientation](blocks))
    path = saved(stored, tmp_path / "a.jpg", exif=exif, quality=100)
    assert np.abs(pixels(path)[..., 0] - blocks).max() <= 1
    with Image.open(path) as image:
        assert (pixels(image) == pixels(image)).all()
        assert (pixels(image) == pixels(path)).all()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_tags_leave_the_photo_as_stored(exif, tmp_path):
    assert (pixels(saved(Image.fromarray(RGB), tmp_path / "a.png", exif=exif)) == RGB).all()


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode(mode):
    grey = Image.fromarray(GREY)
    if mode == "1":
        image, expected = Image.fromarray(GREY > 127), (GREY > 127) * 255
    elif mode.startswith("I;16"):
        order = {"B": ">", "N": "="}.get(mode[-1], "<")
        raw = (GREY.astype(int) * 257).astype(f"{order}u2").tobytes()
        image, expected = Image.frombytes(mode, grey.size, raw), GREY
    else:
        via = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "HSV": "RGB"}.get(mode, "L")
        image, expected = grey.convert(via).convert(mode), GREY
    assert image.mode == mode
    rounding = 1 if mode in ("LAB", "YCbCr") else 0
    white = 255.0 if mode in ("I", "F") else None
    assert np.abs(pixels(image, white=white) - expected[..., None]).max() <= rounding


def test_transparency(tmp_path):
    rgba = np.array([[[0, 255, 0, 0], [200, 0, 0, 255], [0, 0, 0, 51]]], np.uint8)
    assert pixels(rgba)[0].tolist() == [[255, 255, 255], [200, 0, 0], [204, 204, 204]]
    assert pixels(rgba, transparency="Black")[0].tolist() == [[0, 0, 0], [200, 0, 0], [0, 0, 0]]
    assert (pixels(rgba, transparency="Drop") == rgba[..., :3]).all()
    for image, key in [
        (Image.fromarray(np.array([[9, 0]], np.uint8)), 9),
        (Image.fromarray(np.array([[9, 0]], np.uint8)).convert("P"), 9),
        (Image.fromarray(np.array([[9, 0]], np.uint8)).convert("RGB"), (9, 9, 9)),
        (Image.fromarray(np.array([[9, 0]], np.uint16)), 9),
    ]:
        path = saved(image, tmp_path / "a.png", transparency=key)
        assert pixels(path, white=9.0 * 257)[0].tolist() == [[255] * 3, [0] * 3], image.mode


def test_shrinking_antialiases():
    row = np.array([[0, 0, 0, 255]], np.uint8)
    assert pixels(row, resize=(1, 2), bands="Grey").ravel().tolist() == [0, 109]


def test_the_longer_side_is_truncated_and_the_crop_rounds_to_even():
    assert pixels(RGB, resize=4).shape == (4, 6, 3)
    assert pixels(RGB.swapaxes(0, 1), resize=4).shape == (6, 4, 3)
    assert (pixels(RGB, crop=(3, 5)) == RGB[2:5, 2:7]).all()
    with pytest.raises(lb.FormatError, match="cannot crop 7 x 7 pixels from 10 x 6"):
        pixels(RGB, crop=7)


def test_mean_and_std_follow_the_order_of_the_bands():
    got = pixels(RGB, bands="BGR", divisor=255.0, mean=(0.1, 0.2, 0.3), std=(1.0, 2.0, 4.0))
    np.testing.assert_allclose(got, (RGB[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / [1, 2, 4], atol=1e-6)


def test_the_pixel_limit_holds_before_and_after_resizing(tmp_path):
    path = saved(Image.fromarray(RGB), tmp_path / "a.bmp")
    assert pixels(path, max_pixels=60).shape == RGB.shape
    with pytest.raises(lb.FormatError, match="10 x 6 pixels, more than max_pixels, 59"):
        pixels(path, max_pixels=59)
    with pytest.raises(lb.FormatError, match="would be resized to 224000 x 224"):
        pixels(np.zeros((1, 1000), np.uint8), resize=224)
    vast = bytearray(path.read_bytes())
    vast[18:26] = struct.pack("<2i", 50_000, 50_000)
    path.write_bytes(vast)
    with pytest.raises(lb.FormatError, match="max_pixels"):
        pixels(path)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@settings(max_examples=150)
@given(st.sampled_from(["jpg", "png", "gif", "bmp", "tif", "webp", "ppm"]), st.data())
def test_a_damaged_file_gives_pixels_or_our_error(tmp_path_factory, suffix, data):
    path = saved(Image.fromarray(RGB), tmp_path_factory.getbasetemp() / f"damaged.{suffix}")
    raw = bytearray(path.read_bytes())
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(raw)
    try:
        assert np.isfinite(pixels(path)).all()
    except lb.FormatError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif", "mpo"])
def test_further_frames_are_noticed(suffix, tmp_path):
    first, second = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (8, 8), "black")
    assert not images.decode(saved(first, tmp_path / f"one.{suffix}"), 64).more_frames
    path = saved(first, tmp_path / f"two.{suffix}", save_all=True, append_images=[second])
    assert images.decode(path, 64).more_frames
    assert pixels(path).min() > 250


@pytest.mark.parametrize(
    ("size", "resized"),
    [((480, 640), (800, 1066)), ((1000, 300), (1333, 400)), ((1, 9000), (1, 1333))],
)
def test_the_longer_side_can_be_limited(size, resized):
    assert Preprocessing(resize=800, longest=1333).resized(*size) == resized


@pytest.mark.parametrize(("rounding", "first"), [("Even", 2), ("Down", 1)])
def test_a_crop_rounds_its_offset_either_way(rounding, first):
    steps = Preprocessing(crop=1, crop_rounding=rounding, bands="Grey", divisor=1)
    assert preprocessed(opened(np.uint8([[0, 1, 2, 3]]), 4), steps, 4).item() == first
