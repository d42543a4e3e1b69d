"""Images of more than 8 bits reach the model with all their levels, on a scale that is stated."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import images
from tests.helpers.images import DEEP, RGB, STORED, pixels, saved, tiff, written

IDENTITY = L.PipelineNetwork(
    input_shape=(1, None, None), layers=[L.ActivationLayer(mode="Identity")]
)


def on_white(fractions):
    """From 0 to 255, of (height, width, bands) from 0 to 1 whose even last band is alpha."""
    if fractions.shape[2] % 2 == 0:
        alpha = fractions[..., -1:]
        fractions = fractions[..., :-1] * alpha + 1 - alpha
    return np.broadcast_to(fractions * 255, (*fractions.shape[:2], 3))


def assert_levels(got, expected):
    """To a twentieth of a 16-bit level."""
    np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("suffix", "bits"),
    [(suffix, 16) for suffix in ("png", "tif", "jp2", "ppm")]
    + [(suffix, 12) for suffix in ("tif", "jp2", "j2k", "avif", "ppm", "pnm")]
    + [("avif", 10)],
)
def test_every_level_arrives(suffix, bits, tmp_path):
    for bands in (1, 3) if suffix in ("ppm", "pnm") else (1, 2, 3, 4):
        samples = DEEP[..., :bands] >> (16 - bits)
        path, expected = written(tmp_path, suffix, samples, bits), on_white(samples / (2**bits - 1))
        assert_levels(pixels(path), expected)
        if (suffix, bands) != ("tif", 2):  # which Pillow does not open
            with Image.open(path) as image:
                assert_levels(pixels(image), expected)
                assert_levels(pixels(image), expected)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_white_is_the_types_in_arrays_and_tiffs(dtype, bands, tmp_path):
    white = 1 if dtype[0] == "f" else np.iinfo(dtype).max
    samples = (DEEP[..., :bands] / 65535 * white).astype(dtype)
    expected = on_white(samples.astype(float) / white)
    assert_levels(pixels(samples), expected)
    assert_levels(pixels(tiff(tmp_path / "a.tif", samples.squeeze())), expected)


@pytest.mark.parametrize(
    "options", [{"bigtiff": True}, {"byteorder": ">"}, {"tile": (16, 16)}, {"planarconfig": 2}]
)
def test_tiff_layouts(options, tmp_path):
    samples = DEEP[..., :3].transpose(2, 0, 1) if "planarconfig" in options else DEEP[..., :3]
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", **options)
    assert_levels(pixels(tmp_path / "a.tif"), DEEP[..., :3] / 257)


@pytest.mark.parametrize(("bands", "order"), [(1, "<"), (3, ">")])
def test_portable_float_maps(bands, order, tmp_path):
    samples = (DEEP[..., :bands] / 65535).astype(f"{order}f4")
    header = f"P{'fF'[bands // 3]}\n10 6\n{-1.0 if order == '<' else 1.0}\n"
    (path := tmp_path / "a.pfm").write_bytes(header.encode() + samples[::-1].tobytes())
    assert_levels(pixels(path), DEEP[..., :bands] / 257)


@pytest.mark.parametrize(
    ("dtype", "values", "tags", "options", "expected"),
    [
        ("u2", [0, 10, 1000], [(281, "H", 1000)], {}, [0, 0.01, 1]),
        ("u2", [0, 100], [(281, "H", 65535)], {}, [0, 100 / 65535]),
        ("u2", [0, 100], [], {"bitspersample": 12}, [0, 100 / 4095]),
        ("u2", [0, 65535], [], {"photometric": "miniswhite"}, [1, 0]),
        ("u1", [0, 50], [(281, "H", 100)], {}, [0, 0.5]),
        ("u1", [0, 25], [(281, "H", 100)], {"photometric": "miniswhite"}, [1, 0.75]),
        ("f4", [0, 50], [(341, "d", 200.0)], {}, [0, 0.25]),
        ("i1", [-127, 0, 127], [], {}, [-1, 0, 1]),
        ("i2", [-32767, 0, 32767], [], {}, [-1, 0, 1]),
        ("i2", [-1000, 500], [(341, "h", 2000)], {}, [-0.5, 0.25]),
        ("i4", [1 - 2**31, 2**30], [], {}, [-1, 0.5]),
        ("u4", [0, 2**32 - 1], [], {}, [0, 1]),
    ],
)
def test_what_a_tiff_declares(dtype, values, tags, options, expected, tmp_path):
    path = tiff(tmp_path / "a.tif", np.array([values], dtype), tags, **options)
    assert_levels(pixels(path, bands="Grey").ravel(), np.multiply(expected, 255))
    with Image.open(path) as image:
        image.load()
        assert_levels(pixels(image, bands="Grey").ravel(), np.multiply(expected, 255))


def test_premultiplied_alpha_and_inks(tmp_path):
    path = tiff(
        tmp_path / "a.tif", np.array([[[0.1, 0.2, 0.3, 0.5]]], "f"), extrasamples=["assocalpha"]
    )
    assert_levels(pixels(path), [153, 178.5, 204])
    assert_levels(pixels(path, transparency="Black"), [25.5, 51, 76.5])
    assert_levels(pixels(path, transparency="Drop"), [51, 102, 153])
    path = tiff(path, DEEP, photometric="separated")
    assert_levels(pixels(path), 255 * (1 - DEEP[..., :3] / 65535) * (1 - DEEP[..., 3:] / 65535))


@pytest.mark.parametrize(
    ("dtype", "peak"),
    [("u2", 4095), ("u2", 1), ("i2", 3071), ("i4", 65535), ("f4", 2), ("f8", 255)],
)
def test_an_unclear_white_must_be_stated(dtype, peak, tmp_path):
    samples = np.array([[0, peak]], dtype)
    sources = [samples, tiff(tmp_path / "a.tif", samples), Image.fromarray(samples)]
    if dtype == "u2":
        sources += [written(tmp_path, suffix, samples[..., None]) for suffix in ("png", "jp2")]
    for source in sources:
        with pytest.raises(lb.FormatError, match=r'unclear which value is white.*"white"'):
            pixels(source)
        assert_levels(pixels(source, white=2.0 * peak, bands="Grey").ravel(), [0, 127.5])


def test_a_stated_white_wins_but_leaves_alpha_and_eight_bits_alone(tmp_path):
    path = tiff(tmp_path / "a.tif", np.array([[0, 4000]], "u2"), [(281, "H", 1000)])
    with pytest.raises(lb.FormatError, match="declares a maximum of 1000"):
        pixels(path)
    assert_levels(pixels(path, white=2000.0, bands="Grey").ravel(), [0, 510])
    assert_levels(pixels(np.array([[[0, 13107]]], "u2"), white=4095.0), 204)
    assert (pixels(RGB, white=4095.0) == RGB).all()


def test_one_pixel_does_not_change_the_scale_of_the_others():
    for peak in 0.5, 1.0, 1.2, -0.3:
        got = pixels(np.array([[0.25, peak]], "f"), bands="Grey").ravel()
        assert_levels(got, [63.75, 255 * peak])
    assert_levels(pixels(np.array([[257, 4096]], "u2"))[0, 0], 1)
    assert not pixels(np.zeros((2, 2), "u2")).any()
    with pytest.raises(lb.FormatError, match="NaN or infinite"):
        pixels(np.array([[0, np.nan]]), white=1.0)


@pytest.mark.parametrize("orientation", STORED)
def test_deep_colour_is_turned_upright(orientation, tmp_path):
    stored = STORED[orientation](DEEP[..., :3])
    path = tiff(tmp_path / "a.tif", stored, [(274, "H", orientation)])
    assert_levels(pixels(path), DEEP[..., :3] / 257)


@pytest.mark.parametrize("filter", ["Bilinear", "Bicubic", "Nearest", "Box", "Lanczos"])
@pytest.mark.parametrize("bands", ["RGB", "BGR", "Grey"])
def test_the_steps_are_those_of_eight_bits_without_the_rounding(filter, bands):
    steps = {"resize": 9, "crop": (7, 12), "filter": filter, "bands": bands}
    assert np.abs(pixels(RGB * np.uint16(257), **steps) - pixels(RGB, **steps)).max() < 2
    # All of this image lies within one 8-bit level.
    faint = pixels(RGB + np.uint16(128 * 257), **steps)
    unclipped = pixels((RGB / 4 + 96) / 255, **steps)
    assert_levels(faint, 128 + (unclipped - 96) * 4 / 257)


def test_further_pages_of_a_deep_tiff(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, DEEP.transpose(2, 0, 1), photometric="minisblack")
    assert images.decode(path, 60).more_frames
    assert_levels(pixels(path), DEEP[..., :1] / 257)
    with Image.open(path) as image:
        image.seek(2)
        assert_levels(pixels(image), DEEP[..., 2:3] / 257)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    "options",
    [{"imagej": True, "truncate": True}, {"truncate": True}, {"volumetric": True}],
)
def test_a_stack_in_one_page_is_noticed(dtype, options, tmp_path):
    path, planes = tmp_path / "a.tif", DEEP.transpose(2, 0, 1).astype(dtype)
    tifffile.imwrite(path, planes, photometric="minisblack", **options)
    assert images.decode(path, 240).more_frames
    assert_levels(pixels(path), planes[0, ..., None] / np.iinfo(dtype).max * 255)
    tifffile.imwrite(path, planes[0], imagej=True)
    assert not images.decode(path, 240).more_frames


def test_white_leaves_8_bits_alone_whichever_library_reads_them(tmp_path):
    grey = DEEP[..., :1].astype(np.uint8)
    path = tiff(tmp_path / "a.tif", grey[..., 0], compression="png")  # which Pillow lacks
    assert_levels(pixels(path, white=4095), grey)


def test_deep_jpegs(tmp_path):
    path, grey = tmp_path / "a.jpg", DEEP[..., 0] >> 4
    data = imagecodecs.jpeg8_encode(grey, lossless=True, bitspersample=12)
    tags = Image.Exif()
    tags[274] = 6  # on its side
    exif = tags.tobytes()
    path.write_bytes(data[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + data[2:])
    assert_levels(pixels(path), np.rot90(grey, -1)[..., None] / 4095 * 255)
    with pytest.raises(lb.FormatError, match="more than max_pixels"):
        pixels(path, max_pixels=59)
    path.write_bytes(data[:-20])
    with pytest.raises(lb.FormatError, match="truncated"):
        pixels(path)

    colour = np.full((16, 16, 3), (3001, 1502, 403), np.uint16)
    path.write_bytes(imagecodecs.jpeg8_encode(colour, 100, bitspersample=12))
    for file in path, tiff(tmp_path / "a.tif", colour, compression="jpeg", bitspersample=12):
        assert np.abs(pixels(file) / 255 * 4095 - colour).max() < 2  # JPEG rounds to YCbCr


def test_an_open_tiff_on_its_side_is_turned_upright(tmp_path):
    grey = DEEP[..., 0].astype(np.uint8)
    with Image.open(tiff(tmp_path / "a.tif", grey, [(274, "H", 6)])) as image:
        assert_levels(pixels(image), np.rot90(grey, -1)[..., None])


def test_predict_says_why_a_file_cannot_be_decoded(tmp_path):
    path = saved(Image.fromarray(DEEP[..., :3].astype(np.uint8)), tmp_path / "a.jpg")
    for data, reason in (path.read_bytes()[:-20], "truncated"), (b"text", "not an image"):
        path.write_bytes(data)
        with pytest.raises(lb.FormatError, match=reason):
            IDENTITY.predict(path)


def test_further_pages_are_reported_once_by_a_job_and_by_predict(tmp_path, caplog):
    one, stack = tiff(tmp_path / "one.tif", DEEP[:1, :, 0]), tmp_path / "stack.tif"
    tifffile.imwrite(stack, DEEP.transpose(2, 0, 1)[:, :1], photometric="minisblack")
    rows = lb.run(model=IDENTITY, inputs=[stack, one], raw=True, device="reference").rows
    assert "pages" in rows[0].note and rows[1].note is None
    assert (rows[0].values == rows[1].values).all()
    assert IDENTITY.predict(stack) == IDENTITY.predict(one)
    assert [message for message in caplog.messages if ".tif" in message] == [
        f"layerbook: {stack}: only the first of its pages or frames is used"
    ] * 2


def test_files_that_cannot_be_read_say_why(tmp_path):
    path = tiff(tmp_path / "a.tif", DEEP[..., :3].astype("f"))
    with pytest.raises(lb.FormatError, match="10 x 6 pixels, more than max_pixels"):
        pixels(path, max_pixels=59)
    tifffile.imwrite(path, DEEP, photometric="minisblack", planarconfig="contig")
    with pytest.raises(lb.FormatError, match="has 4 bands"):
        pixels(path)
    for suffix in "png", "tif", "jp2", "avif", "ppm":
        path = written(tmp_path, suffix, DEEP[..., :3] >> 4, 12)
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(lb.FormatError, match=path.name):
            pixels(path)


def test_a_job_and_predict_take_white_from_the_preprocessing(tmp_path):
    ramp = np.arange(4096, dtype="u2").reshape(64, 64)
    path = saved(Image.fromarray(ramp), tmp_path / "a.png")
    settings = {"model": IDENTITY, "inputs": path, "raw": True, "device": "reference"}
    assert '"white"' in lb.run(**settings).rows[0].error
    (row,) = lb.run(**settings, preprocessing={"white": 4095}).rows
    np.testing.assert_allclose(row.values[0], ramp / 4095, rtol=1e-6)
    steps = L.Preprocessing(white=4095, bands="Grey")
    model = lb.from_json(IDENTITY.replace(preprocessing=steps, scores="Probabilities").to_json())
    (best,) = model.predict(ramp[:1], top_k=1)
    assert (best.index, best.score) == (63, pytest.approx(63 / 4095))


def test_eight_bit_files_need_no_other_decoder(tmp_path):
    suffixes = "jpg", "png", "tif", "ppm", "jp2", "avif"
    paths = [saved(Image.fromarray(RGB), tmp_path / f"a.{suffix}") for suffix in suffixes]
    code = """
import sys
from layerbook.inference import images
assert all(images.decode(path, 60).pixels.mode == "RGB" for path in sys.argv[1:])
assert not {"imagecodecs", "tifffile"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
