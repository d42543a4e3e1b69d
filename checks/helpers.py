"""What the checks on real models share."""

import layerbook as lb
from tests.helpers.onnx_files import assert_same


def assert_agrees(model, expected, calls, folder):
    """A model gives what a function does: by the reference, and on the CPU after a save."""
    lb.save(model, folder / "model.json")
    loaded = lb.load(folder / "model.json")
    for inputs in calls:
        assert_same(model, expected, *inputs)
        assert_same(loaded, expected, *inputs, device="cpu")
