"""Resizing by scales that are inexact, against ONNX Runtime and PyTorch."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, runtime

SCALES = 5 / 3, 5 / 6, 1 / 9, 2 / 3, 7 / 3, 0.29, 0.7, 1.1
LENGTHS = 13, 18, 48, 81, 100, 240


@pytest.mark.parametrize(
    "attributes",
    [
        'coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        'nearest_mode="round_prefer_ceil"',
        'mode="linear"',
        'mode="cubic", coordinate_transformation_mode="align_corners"',
    ],
)
@pytest.mark.parametrize("scale", [*SCALES, 1.02])
def test_imports_and_their_exports_agree_with_the_runtime(attributes, scale, tmp_path):
    text = f"(float[n, 1, 2, w] x) => (y) {{ y = Resize<{attributes}>(x, , s) }}"
    network = loaded(graph(text, s=np.float32([1, 1, 1, scale])), tmp_path)
    network = lb.from_json(network.to_json())
    lb.save(network, tmp_path / "again.onnx")
    for run in map(runtime, (tmp_path / "model.onnx", tmp_path / "again.onnx")):
        for n in LENGTHS:
            assert_same(network, run, noise(1, 1, 2, n))


@pytest.mark.parametrize(("mode", "theirs"), [("Nearest", "nearest"), ("Linear", "linear")])
@pytest.mark.parametrize("scale", SCALES)
def test_a_layer_and_its_export_agree_with_pytorch(mode, theirs, scale, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch to compare with")
    for n in LENGTHS:
        x, layer = noise(1, 1, n), L.ResizeLayer(mode=mode, scale=scale, input_shape=(1, n))
        expected = torch.nn.functional.interpolate(torch.tensor(x), None, scale, theirs).numpy()
        lb.save(layer, tmp_path / "model.onnx")
        for y in layer.compile("reference")(x), runtime(tmp_path / "model.onnx")(x)[0]:
            assert_close(y, expected)


@pytest.mark.parametrize("alignment", ["half_pixel", "asymmetric", "half_pixel_symmetric"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "round_prefer_ceil"])
def test_positions_on_a_border_take_the_runtimes_cell(alignment, rounding, tmp_path):
    attributes = f'coordinate_transformation_mode="{alignment}", nearest_mode="{rounding}"'
    text = f"(float[n, 1, 2, w] x) => (y) {{ y = Resize<{attributes}>(x, , s) }}"
    for scale in 0.9, 1.2, 1.3, 1.5:
        network = loaded(graph(text, 19, s=np.float32([1, 1, 1, scale])), tmp_path)
        run = runtime(tmp_path / "model.onnx")
        for n in 44, 80, 103:
            x = noise(1, 1, 2, n)
            assert (network.compile("reference")(x) == run(x)[0]).all()
