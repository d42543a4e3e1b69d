"""A model that names an image's main colour, and a folder of photos to run it on."""

import csv
from pathlib import Path

import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import run

LABELS = ("red", "green", "blue")
COLOURS = L.PipelineNetwork(
    preprocessing=L.Preprocessing(resize=(4, 4)),
    labels=LABELS,
    layers=[
        L.PoolingLayer(name="pool", mode="Avg"),
        L.BandReducerLayer(mode="Avg"),
        L.FlattenLayer(),
    ],
)


def paint(path, band=0, size=(6, 5), level=255):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    colour = tuple(level * (band == i) for i in range(3))
    Image.new("RGB", size, colour).save(path, "PNG")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a model, and seven photos of which the fourth is bad."""
    monkeypatch.chdir(tmp_path)
    lb.save(COLOURS, "model.json")
    for i in range(7):
        paint(f"photos/{i}.png", i % 3, level=255 - i)
    Path("photos/3.png").write_text("not an image")
    return tmp_path


def job(**changes):
    return {"model": COLOURS, "inputs": "photos", "device": "reference"} | changes


def rows_of(**changes):
    return run(**job(**changes)).rows


def table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
