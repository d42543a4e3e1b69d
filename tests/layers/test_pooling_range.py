"""Lp and stochastic pooling of values from all over a type's range, side by side in one band."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.onnx_files import runtime

# Powers of two, so that a scaled input has an exactly scaled answer.
EXPONENTS = {"f4": [0, 125, -120, 70, -70, 0], "f8": [0, 1020, -1010, 600, -600, 0]}


@pytest.fixture(params=["reference", "cpu", "opencl"])
def device(request):
    if request.param == "opencl":
        request.getfixturevalue("opencl")
    return request.param


def blocks(dtype, side, bands=1):
    """Ordinary values, and the same with each square of `side` cells scaled by its own factor."""
    scales = np.ldexp(1.0, EXPONENTS[dtype])
    rng, shape = np.random.default_rng(0), (1, bands, side, side * len(scales))
    x = (rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    return x, (x * scales.repeat(side)).astype(dtype), scales


def assert_scales(layer, device, dtype, side, **options):
    """Such pooling has y(s x) = s y(x), and so a gradient that does not depend on s."""
    plain, x, scales = blocks(dtype, side, bands=3)
    expected, backward = layer.compile("reference").vjp(plain, **options)
    dy = np.ones_like(expected)
    gradient = backward(dy).inputs[0]
    run, scales = layer.compile(device), scales.repeat(expected.shape[-1] // len(scales))
    y, backward = run.vjp(x, **options)
    for actual in run(x, **options), y:
        np.testing.assert_allclose(actual / scales, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(backward(dy).inputs[0], gradient, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("p", "dtype"), [(2, "f4"), (2, "f8"), (100, "f4")])
def test_lp_pooling(device, p, dtype):
    assert_scales(L.PoolingLayer(mode="Lp", p=p), device, dtype, 2)


@pytest.mark.parametrize("p", [4, 5, 7, 64])
def test_whole_powers_agree_with_pytorch(p):
    torch = pytest.importorskip("torch", reason="needs PyTorch to compare with")
    x = blocks("f4", 2)[0]
    theirs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.lp_pool2d(theirs.abs(), p, 2)
    expected.sum().backward()
    y, backward = L.PoolingLayer(mode="Lp", p=p).compile("reference").vjp(x)
    np.testing.assert_allclose(y, expected.detach(), rtol=1e-6)
    np.testing.assert_allclose(backward(np.ones_like(y)).inputs[0], theirs.grad, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "dtype", "training"),
    [
        ({}, "f4", False),
        ({}, "f4", True),
        ({"mode": "Abs", "window": 5}, "f4", True),
        ({"mode": "Abs"}, "f8", False),
    ],
)
def test_stochastic_pooling(device, fields, dtype, training):
    layer = L.StochasticPoolingLayer(**fields)
    assert_scales(layer, device, dtype, layer.window, training=training, seed=0)


def test_depooling():
    assert_scales(L.StochasticPoolingLayer(depool=True), "reference", "f4", 2)


def test_norms_with_bands_last():
    plain, x, scales = blocks("f4", 2, bands=32)
    same = L.ConvolutionLayer(bands=32, groups=32, window=1, weight=np.ones((32, 1, 1, 1), "f"))
    network = L.PipelineNetwork(layers=[same, L.PoolingLayer(mode="Lp")])
    expected = network.compile("reference")(plain)
    np.testing.assert_allclose(network.compile("cpu")(x) / scales, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        *(L.BandReducerLayer(mode="Lp", p=p) for p in (1.5, 2, 7, 100)),
        L.StochasticPoolingLayer(mode="Abs"),
    ],
)
def test_whole_bands(layer):
    scales = np.ldexp(np.float32(1), EXPONENTS["f4"])[:, None, None]
    plain = np.float32([[[[1, -2], [3, 0]]]])
    y = layer.compile("reference")(plain * scales)
    np.testing.assert_allclose(y, layer.compile("reference")(plain) * scales, rtol=1e-6)


@pytest.mark.parametrize("p", [2, 9, 100.5])
def test_a_hot_pixel_touches_only_the_windows_that_hold_it(p):
    x = np.random.default_rng(0).uniform(0.5, 1.5, (1, 1, 9, 11))
    fields = {"window": (3, 2), "stride": (2, 1), "dilation": (1, 2), "padding": 1, "ceil": True}
    sums = L.PoolingLayer(mode="Sum", **fields).compile("reference")
    expected, hot = sums(x**p) ** (1 / p), np.zeros_like(x)
    hot[..., 4, 4] = 1e30
    y = L.PoolingLayer(mode="Lp", p=p, **fields).compile("reference")((x + hot).astype("f"))
    np.testing.assert_allclose(y, np.where(sums(hot), 1e30, expected), rtol=1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        *(L.PoolingLayer(mode="Lp", p=p, window=3, stride=2, padding=1) for p in (2, 100)),
        L.StochasticPoolingLayer(mode="Abs", window=3, stride=2),
    ],
)
def test_exported_files_keep_the_range(layer, tmp_path):
    lb.save(layer.replace(input_shape=(1, None, None)), path := tmp_path / "model.onnx")
    x = blocks("f4", 5)[1]
    for y in runtime(path)(x)[0], lb.load(path).compile("reference")(x):
        np.testing.assert_allclose(y, layer.compile("reference")(x), rtol=1e-4)
