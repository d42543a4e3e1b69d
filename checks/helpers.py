"""What the checks on real models share."""

from pathlib import Path

import numpy as np
from PIL import Image

import layerbook as lb
from layerbook.inference.config import MAX_PIXELS
from layerbook.inference.images.decoding import opened
from layerbook.inference.images.preprocessing import preprocessed
from tests.helpers.onnx_files import assert_same

CAT = Path(__file__).parents[1] / "examples/cat.png"


def assert_agrees(model, expected, calls, folder):
    """A model gives what a function does: by the reference, and on the CPU after a save."""
    lb.save(model, folder / "model.json")
    loaded = lb.load(folder / "model.json")
    for inputs in calls:
        assert_same(model, expected, *inputs)
        assert_same(loaded, expected, *inputs, device="cpu")


def assert_prepares_as(steps, prepare):
    """Preprocessing gives what a function of a Pillow image does, on a photo and crops of it."""
    photo = Image.open(CAT)
    for image in photo, photo.crop((0, 0, 251, 97)), photo.crop((9, 0, 120, 169)):
        ours = preprocessed(opened(image, MAX_PIXELS), steps, MAX_PIXELS)
        np.testing.assert_allclose(ours, np.asarray(prepare(image)), atol=1e-5)
