"""Grid sampling, pixel shuffle and the newer normalisations, against PyTorch with gradients."""

import numpy as np
import pytest

from layerbook import layers as L
from tests.helpers.checks import assert_close

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
MODES = {"Linear": "bilinear", "Nearest": "nearest", "Cubic": "bicubic"}
rng = np.random.default_rng(0)


def assert_agrees(layer, function, *inputs):
    """`function` takes the inputs and then the layer's weights."""
    weights = [tensor.array for tensor in layer.parameters().values()]
    tensors = [torch.tensor(x, requires_grad=True) for x in (*inputs, *weights)]
    expected = function(*tensors)
    dy = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(dy))
    y, backward = layer.compile("reference").vjp(*inputs)
    assert_close(y, expected.detach().numpy())
    gradients = backward(dy)
    ours = [*gradients.inputs, *gradients.parameters.values()]
    for actual, tensor in zip(ours, tensors, strict=True):
        np.testing.assert_allclose(actual, tensor.grad.numpy(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("outside", ["Zeros", "Border", "Reflection"])
@pytest.mark.parametrize("mode", MODES)
def test_grid_sample(mode, outside, align_corners):
    layer = L.GridSampleLayer(mode=mode, outside=outside, align_corners=align_corners)
    settings = MODES[mode], outside.lower(), align_corners
    for shape in [(2, 9, 4, 5), (1, 2, 1, 2), *[(2, 2, 3, 5, 4)] * (mode != "Cubic")]:
        rank = len(shape) - 2
        grid = rng.normal(0, 2, (shape[0], *[6] * rank, rank))
        grid[:, :2] = rng.integers(-12, 13, grid[:, :2].shape) / 4  # on pixels, edges and ties
        grid[:, 2] *= 100
        assert_agrees(layer, lambda *a: F.grid_sample(*a, *settings), rng.normal(size=shape), grid)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("outside", "far"), [("Zeros", [0, 0]), ("Border", [1, 4]), ("Reflection", [np.nan, np.nan])]
)
def test_coordinates_that_are_not_finite(mode, outside, far, align_corners):
    x = np.array([[[[1, 2], [3, 4]]]], np.float32)
    grid = np.array([[[[np.nan, 0], [-np.inf] * 2, [np.inf] * 2, [3e38] * 2]]], np.float32)
    layer = L.GridSampleLayer(mode=mode, outside=outside, align_corners=align_corners)
    y, backward = layer.compile("reference").vjp(x, grid)
    np.testing.assert_allclose(y.ravel()[:3], [np.nan, *far], atol=1e-6)
    assert all(np.isfinite(each).all() for each in (y[..., 3], *backward(np.ones_like(y)).inputs))


@pytest.mark.filterwarnings("ignore:Since version 1.3.0, affine_grid")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(3, 4), (2, 1, 5)])
def test_affine_grid(size, align_corners):
    layer = L.AffineGridLayer(size=size, align_corners=align_corners)
    matrices = rng.normal(size=(2, len(size), len(size) + 1))
    assert_agrees(layer, lambda m: F.affine_grid(m, (2, 1, *size), align_corners), matrices)


SCALE, SHIFT = rng.normal(size=(2, 8))


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (L.PixelShuffleLayer(factor=2), lambda x: F.pixel_shuffle(x, 2)),
        (L.PixelShuffleLayer(mode="Unshuffle", factor=2), lambda x: F.pixel_unshuffle(x, 2)),
        (L.RMSNormalizationLayer(weight=SCALE), lambda x, w: F.rms_norm(x, (8,), w, 1e-5)),
        (
            L.GroupNormalizationLayer(groups=2, weight=SCALE, bias=SHIFT),
            lambda x, w, b: F.group_norm(x, 2, w, b),
        ),
        (L.InstanceNormalizationLayer(affine=False), F.instance_norm),
    ],
)
def test_shuffles_and_normalisations(layer, function):
    assert_agrees(layer, function, rng.normal(100, 1, (2, 8, 6, 8)))
