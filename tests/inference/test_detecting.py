"""Detect: each family's outputs, overlaps, and the way back to the original's pixels."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import run
from tests.helpers.jobs import folder, job, rows_of, table  # noqa: F401
from tests.helpers.tasks import Finder, fixed_outputs, phone_photo

BOX = 120, 70, 170, 120
PHOTO = Image.new("RGB", (160, 80))  # twice the model's input
# Two of one class that overlap by 0.8, one of another class in the same place, and a weak one.
CENTRES = np.float32([[20, 20, 20, 10], [20, 20, 16, 10], [20, 20, 20, 10], [60, 10, 8, 8]])
CORNERS = np.hstack([CENTRES[:, :2] - CENTRES[:, 2:] / 2, CENTRES[:, :2] + CENTRES[:, 2:] / 2])
SCORES = np.float32([[0.9, 0.05], [0.8, 0.05], [0.1, 0.7], [0.1, 0.1]])
KEPT = [("cat", 0.9, (20, 30, 60, 50)), ("dog", 0.7, (20, 30, 60, 50))]
SIZE = 80, 40, 80, 40
REST = 1 - SCORES.sum(axis=1, keepdims=True)
YOLO = fixed_outputs(y=np.hstack([CENTRES, SCORES]).T).replace(labels=["cat", "dog"], task="Detect")


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def found(detections):
    return [(d.label, round(d.score, 4), d.box) for d in detections]


@pytest.mark.parametrize(
    ("outputs", "task"),
    [
        ({"y": np.hstack([CENTRES, SCORES]).T}, {}),
        ({"y": np.hstack([CENTRES, np.full((4, 1), 0.9), SCORES / 0.9])}, {}),
        ({"y": np.c_[CORNERS, SCORES.max(1), SCORES.argmax(1)][[0, 2, 3]]}, {"mode": "Rows"}),
        ({"logits": np.log(np.c_[SCORES, REST]), "b": CENTRES / SIZE}, {"overlap": 0.7}),
        ({"b": CORNERS / SIZE, "s": SCORES}, {"mode": "Separate"}),
        (
            {"b": CORNERS / SIZE, "s": np.c_[REST, SCORES]},
            {"mode": "Separate", "background": "First"},
        ),
        (
            {"b": CORNERS[:, [1, 0, 3, 2]], "s": np.log(SCORES / (1 - SCORES))},
            {"mode": "Separate", "activation": "Sigmoid", "box": "CornersYX", "units": "Pixels"},
        ),
    ],
)
def test_every_family_gives_the_same_boxes(outputs, task):
    model = fixed_outputs(**outputs).replace(task={"class": "Detect"} | task, labels=["cat", "dog"])
    assert found(lb.from_json(model.to_json()).predict(PHOTO)) == KEPT


def test_settings_change_only_what_they_name():
    model = YOLO.replace(task=lb.tasks.Detect(overlap=0.85))
    assert [d.score for d in model.predict(PHOTO)] == [0.9, 0.8, 0.7]
    assert [d.score for d in model.predict(PHOTO, threshold=0.75)] == [0.9, 0.8]
    assert [d.score for d in model.predict(PHOTO, task={"class": "detect", "most": 2})] == [
        0.9,
        0.8,
    ]
    assert [d.label for d in model.predict(PHOTO, top_k=1, labels=["a", "b"])] == ["a"]
    assert model.predict(PHOTO, threshold=1.0) == ()
    assert model.predict(PHOTO, raw=True).shape == (6, 4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"resize": [150, 120]},
        {"resize": 130, "crop": [100, 120]},
        {"longest": 200},
        {"resize": 400, "longest": 450},
        {"letterbox": 151},
        {"letterbox": [120, 400], "antialias": False},
        {"letterbox": [240, 200], "anchor": "TopLeft"},
    ],
)
def test_boxes_are_in_the_upright_originals_pixels(steps, orientation):
    phone_photo("photo.png", BOX, orientation=orientation)
    model = L.PipelineNetwork(layers=[Finder()], task=lb.tasks.Detect(mode="YOLO"))
    (row,) = rows_of(model=model, inputs="photo.png", preprocessing=steps)
    assert row.detections[0].box == pytest.approx(BOX, abs=1.3)  # half a pixel of the input


@pytest.mark.parametrize(
    ("outputs", "task", "message"),
    [
        ({"b": CORNERS, "s": SCORES}, {"mode": "Separate"}, 'not in Fractions.*"units"'),
        ({"b": CENTRES / SIZE, "s": SCORES}, {"mode": "Separate"}, 'not Corners.*"box"'),
        ({"b": CORNERS / SIZE, "s": SCORES * 9}, {"mode": "Separate"}, '"activation"'),
        ({"y": np.zeros((9, 6))}, {}, 'state the task.s "mode"'),
        ({"a": CORNERS, "b": CORNERS}, {}, r"gives a \(4, 4\), b \(4, 4\)"),
        ({"a": SCORES, "b": CORNERS}, {"scores": "c"}, "no output c"),
    ],
)
def test_a_default_that_does_not_fit_is_an_error(outputs, task, message):
    with pytest.raises(lb.LayerbookError, match=message):
        fixed_outputs(**outputs).predict(PHOTO, task={"class": "Detect"} | task)


def test_yolo_metadata_gives_the_names_the_task_and_the_letterbox():
    lb.save(YOLO.replace(labels=None, task=None), "yolo.onnx")
    file = onnx.load("yolo.onnx")
    names = {"names": "{0: 'cat', 1: \"a dog's\"}", "task": "detect", "imgsz": "[40, 80]"}
    onnx.helper.set_model_props(file, names)
    onnx.save(file, "yolo.onnx")
    # Fitted into 80 x 40, this lies from 20 to 60 across.
    boxes = lb.load("yolo.onnx").predict(Image.new("RGB", (400, 400)))
    assert found(boxes) == [("cat", 0.9, (0, 150, 100, 250)), ("a dog's", 0.7, (0, 150, 100, 250))]
    onnx.helper.set_model_props(file, names | {"task": "classify"})
    onnx.save(file, "yolo.onnx")
    assert lb.load("yolo.onnx").preprocessing == lb.layers.Preprocessing(
        resize=(40, 80), crop=(40, 80)
    )
    onnx.helper.set_model_props(file, {"names": "__import__('os').abort()"})
    onnx.save(file, "yolo.onnx")
    assert lb.load("yolo.onnx").labels is None


def test_a_face_detector_that_others_made(shared):
    path, photo = shared / "onnx/version-slim-320.onnx", shared / "photos/400.jpg"
    steps = {"divisor": 128, "mean": [127 / 128]}
    report = run(**job(model=path, inputs=photo, task="Detect", preprocessing=steps))
    x = np.float32(Image.open(photo).resize((320, 240), Image.Resampling.BILINEAR)) - 127
    scores, boxes = onnxruntime.InferenceSession(path).run(
        None, {"input": x.transpose(2, 0, 1)[None] / 128}
    )
    best, (face,) = scores[0, :, 1].argmax(), report.rows[0].detections
    assert (face.index, face.score) == (1, pytest.approx(scores[0, best, 1], abs=1e-4))
    assert face.box == pytest.approx(boxes[0, best] * 256, abs=0.02)
    assert "read as Separate" in report.notes[0]


def test_files_and_drawings(command):
    lb.save(YOLO, "yolo.json")
    phone_photo("photos/0.png", BOX, orientation=6)
    status, shown, _ = command("run", "yolo.json", "photos/0.png", "--device", "reference")
    assert status == 0 and shown.split("\n")[1].split() == [
        "photos/0.png",
        "cat",
        "0.900",
        "38",
        "75",
        "112",
        "125",
    ]
    run(**job(model=YOLO, output="out.jsonl", draw="drawn"))
    first = json.loads(Path("out.jsonl").read_text().split("\n")[0])
    assert first["detections"][0] == {
        "index": 0,
        "label": "cat",
        "score": 0.9,
        "box": [37.5, 75, 112.5, 125],
    }
    drawn = Image.open(first["output"])
    assert (first["output"], drawn.size, drawn.getexif().get(274)) == (
        "drawn/0.jpg",
        (300, 200),
        None,
    )
    assert drawn.getpixel((70, 124))[2] < 180 < drawn.getpixel((70, 110))[2]

    run(**job(model=YOLO, output="out.csv"))
    lines = [(line["input"][7], line["found"], line["label"]) for line in table("out.csv")]
    assert lines[4:7] == [("2", "2", "cat"), ("2", "2", "dog"), ("3", "", "")]
    with pytest.raises(lb.LayerbookError, match="an array cannot hold"):
        run(**job(model=YOLO, output="out.npy"))


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("threshold", [0.5, 1.0])
def test_resuming_after_a_cut_anywhere(name, threshold):
    settings = job(model=YOLO, inputs="photos/[2-4].png", output=name, threshold=threshold)
    run(**settings)
    whole = Path(name).read_bytes()
    for size in range(0, len(whole), 23):
        Path(name).write_bytes(whole[:size])
        run(**settings, resume=True)
        assert Path(name).read_bytes() == whole
    assert run(**settings, resume=True).kept == 3
