"""`evaluate` and `layerbook eval`, on the model that names an image's main colour."""

import json
from pathlib import Path

import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from tests.helpers.jobs import COLOURS, folder, paint  # noqa: F401

PHOTOS = {"Red/a": 0, "Red/deep/b": 0, "Red/faint": 1, "blue/c": 2, "blue/sure": 0}


@pytest.fixture(autouse=True)
def classes(folder, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    for name, band in PHOTOS.items():
        paint(f"set/{name}.png", band, level=90 if "faint" in name else 255)
    Path("set/blue/bad.png").write_text("not an image")
    lines = [f"set/{name}.png;{name.partition('/')[0]}" for name in [*PHOTOS, "blue/bad"]]
    Path("set.csv").write_text("\n".join(["path;Label", *lines]))


@pytest.mark.parametrize("source", ["set", "set.csv"])
def test_the_figures(source):
    result = lb.evaluate("model.json", source)
    assert (result.count, result.accuracy, result.top5) == (5, 3 / 5, 1)
    assert (result.recall, result.support) == ({"red": 2 / 3, "blue": 1 / 2}, {"red": 3, "blue": 2})
    assert [m[:3] for m in result.mistakes] == [
        ("set/blue/sure.png", "blue", "red"),
        ("set/Red/faint.png", "red", "green"),
    ]
    assert [*result.errors] == ["set/blue/bad.png"]


def test_the_command(command):
    status, shown, notes = command("eval", "model.json", "set", "-o", "matrix.png")
    assert status == 1 and "bad.png: not an image" in notes
    assert {"accuracy 60.0%", "red 66.7% 3"} <= {
        " ".join(line.split()) for line in shown.split("\n")
    }
    colours = {colour for _, colour in Image.open("matrix.png").getcolors(2**16)}
    assert {(94, 158, 201), (237, 161, 162)} <= colours  # for 2 of 3 right, and 1 of 3 wrong
    assert "matrix.png exists" in command("eval", "model.json", "set", "-o", "matrix.png")[2]
    photo = next(Path("set").glob("*/*.png"))
    assert "is read by" in command("eval", "model.json", "set", "-o", photo, "--overwrite")[2]
    assert ["blue", "red", 1] in json.loads(command("eval", "model.json", "set", "--json")[1])[
        "confusion"
    ]


def test_a_table_of_numbers_with_indices_for_labels():
    rows = [
        "class,a,b,c,d,e,f",
        "0,9,1,2,3,4,5",
        "0.0,0,1,2,3,4,5",
        "1,0,1,2,3,4,5",
        ",1,1,1,1,1,1",
    ]
    Path("t.csv").write_text("\n".join(rows))
    result = lb.evaluate(L.SoftmaxLayer(input_shape=(6,)), "t.csv", "class")
    assert (result.accuracy, result.top5, result.errors) == (
        1 / 3,
        2 / 3,
        {"t.csv[3]": "it has no class"},
    )


def test_one_logit_is_two_classes():
    Path("t.csv").write_text("x,label\n-1,0\n2,1\n3,0\n")
    result = lb.evaluate(L.ActivationLayer(mode="Sigmoid", input_shape=(1,)), "t.csv")
    assert result.recall == {"0": 0.5, "1": 1}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["red", "green", "blu"], "no class blue; did you mean blu"),
        (["red", "blue", "blue"], r"classes \[1, 2\] share the label blue"),
        (None, "give them with --labels"),
    ],
)
def test_classes_are_matched_by_name_and_never_by_order(labels, message):
    with pytest.raises(lb.LayerbookError, match=message):
        lb.evaluate(COLOURS.replace(labels=labels), "set")


def test_what_cannot_be_scored():
    with pytest.raises(lb.LayerbookError, match="a subfolder for each class"):
        lb.evaluate(COLOURS, "photos")
    with pytest.raises(lb.LayerbookError, match=r"no column kind.*--label-column"):
        lb.evaluate(COLOURS, "set.csv", "kind")
    with pytest.raises(lb.LayerbookError, match="only the task Classify"):
        lb.evaluate(COLOURS.replace(task="Embed"), "set")
