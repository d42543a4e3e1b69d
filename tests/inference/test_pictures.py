"""Segment and Image, and the folder that their pictures go into."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import run
from tests.helpers.jobs import folder, job, paint  # noqa: F401
from tests.helpers.tasks import PASSING, fixed_outputs, phone_photo

BOX = 120, 70, 170, 120
SEGMENTER = PASSING.replace(task="Segment")  # A pixel's class is its strongest band.


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def files_in(name):
    return sorted(p.relative_to(name).as_posix() for p in Path(name).rglob("*.png") if p.is_file())


@pytest.mark.parametrize("size", [(7, 9), (20, 31), (45, 70), (133, 61)])
@pytest.mark.parametrize("classes", [1, 5, 300])
def test_masks_equal_pytorchs(size, classes):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((classes, 3, 1, 1))
    steps = L.Preprocessing(resize=(20, 31), mean=[0.5])
    layers = [L.ConvolutionLayer(bands=classes, window=1, weight=weight, precision="Double")]
    model = L.PipelineNetwork(
        layers=layers, task="Segment", preprocessing=steps, precision="Double"
    )
    photo = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size[::-1])
    logits = torch.tensor(model(model.preprocess(photo)))
    scores = torch.nn.functional.interpolate(logits, size, mode="bilinear")[0].numpy()
    mask = model.predict(photo)
    assert mask.mode == ("P" if classes < 256 else "I;16")
    assert np.array_equal(mask, scores.argmax(0) if classes > 1 else scores[0] > 0)


@pytest.mark.parametrize(
    "steps", [{"letterbox": 150}, {"resize": 100, "crop": 100}, {"layout": "NHWC"}]
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_mask_lies_on_the_upright_original(steps, orientation):
    photo = phone_photo("photo.png", BOX, orientation=orientation)
    expected = np.asarray(photo).argmax(2)
    if "crop" in steps:
        expected[:, :50] = expected[:, 250:] = 255
    model = SEGMENTER.replace(input_shape=None)
    mask = np.asarray(model.predict("photo.png", preprocessing=steps))
    assert (mask != expected).sum() <= 4  # Resizing rounds the box's corners.


def test_class_indices_are_never_blended():
    layers = [L.ArgMaxLayer(axis=1, keep_axis=False)]
    model = L.PipelineNetwork(layers=layers, task="Segment", preprocessing={"resize": [100, 150]})
    photo = phone_photo("photo.png", BOX)
    assert np.array_equal(model.predict(photo), np.asarray(photo).argmax(2))


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"divisor": 1},
        {"bands": "BGR", "mean": [0.1, 0.5, 0.7], "std": [0.3]},
        {"letterbox": [9, 40]},
    ],
)
def test_a_picture_undoes_the_preprocessing(steps):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    assert np.array_equal(PASSING.predict(pixels, task="Image", preprocessing=steps), pixels)


def test_levels_depth_and_size():
    depth = L.PipelineNetwork(
        layers=[L.ReductionLayer(mode="Sum", axis=1, alpha=7.0)], task="Image"
    )
    ramp = np.uint8([[10, 20, 60]])
    assert np.asarray(depth.predict(ramp)).tolist() == [[0, 51, 255]]
    deep = depth.predict(ramp, task={"class": "Image", "bits": 16, "levels": [0, 21]})
    assert np.asarray(deep).tolist() == [[2570, 5140, 15420]]
    back = {"task": {"class": "Image", "size": "Original"}, "preprocessing": {"letterbox": 10}}
    assert depth.predict(Image.new("RGB", (50, 20)), **back).size == (50, 20)
    with pytest.raises(lb.LayerbookError, match='"levels"'):
        PASSING.replace(alpha=255.0).predict(ramp, task="Image")


def test_the_folder_mirrors_the_inputs_and_no_two_share_a_name():
    names = ["a.jpg", "a.png", "A.gif", "a.jpg.bmp", "b.jpg", "in/b.jpg", "c.jpg", "c.png/d.jpg"]
    for i, name in enumerate(names):
        paint(f"tree/{name}", i % 3, size=(5 + i, 4))
    np.save("tree/x.npy", np.ones((2, 3, 4, 4), np.float32))
    assert run(**job(model=SEGMENTER, inputs="tree", output="masks")).failed == 0
    rows = [json.loads(line) for line in Path("masks/rows.jsonl").read_text().splitlines()]
    written = {row["input"][5:]: row["output"] for row in rows}
    assert len({name.lower() for name in written.values()}) == len(files_in("masks")) == 10
    assert [written[name][6:] for name in ("b.jpg", "in/b.jpg", "a.png", "x.npy[1]")] == [
        "b.png", "in/b.png", "a.png.png", "x.npy/1.png",
    ]  # fmt: skip
    for i, name in enumerate(names):
        assert np.array_equal(Image.open(written[name]), np.full((4, 5 + i), i % 3))


@pytest.mark.parametrize("output", ["photos", "photos.csv", "link", "./photos/../photos"])
def test_no_input_is_overwritten(output):
    os.symlink("photos", "link")
    before = {path: path.read_bytes() for path in Path("photos").iterdir()}
    with pytest.raises(lb.LayerbookError, match="is an input"):
        run(**job(model=SEGMENTER, output=output, overwrite=True))
    assert {path: path.read_bytes() for path in Path("photos").iterdir()} == before


def test_resuming_redoes_only_what_is_gone_or_changed():
    settings = job(model=SEGMENTER, output="photos/masks")
    assert run(**settings).done == 7
    with pytest.raises(lb.LayerbookError, match="exists; use --overwrite"):
        run(**settings)
    Path("photos/masks/1.png").unlink()
    paint("photos/2.png", 0)
    report = run(**settings, resume=True)
    assert (report.done, report.kept, report.passed_over) == (7, 5, [])
    assert np.asarray(Image.open("photos/masks/2.png")).max() == 0
    assert files_in("photos/masks") == [f"{i}.png" for i in (0, 1, 2, 4, 5, 6)]


def test_a_file_that_no_job_wrote_goes_only_on_request():
    paint("masks/1.png")
    for changes in {}, {"resume": True}:
        with pytest.raises(lb.LayerbookError, match=r"1\.png exists"):
            run(**job(model=SEGMENTER, output="masks", **changes))
    assert os.listdir("masks") == ["1.png"]
    run(**job(model=SEGMENTER, output="masks", overwrite=True))
    assert Image.open("masks/1.png").mode == "P"


@pytest.mark.parametrize("output", [None, "mask.png"])
def test_pictures_need_a_folder(output):
    with pytest.raises(lb.LayerbookError, match="name a folder"):
        run(**job(model=SEGMENTER, output=output))


def test_a_detectors_boxes_are_not_taken_for_a_map():
    boxes = fixed_outputs(boxes=np.ones((1, 39, 21))).replace(labels=["a", "b", "c"])
    with pytest.raises(lb.LayerbookError, match="a score for each label"):
        boxes.predict("photos/0.png", task="Segment")
