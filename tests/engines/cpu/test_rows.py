"""The gradients that are written in closed form, and how the CPU engine keeps them in its cache."""

from itertools import product

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F

from layerbook import layers as L
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.cpu import before_a_hole, images


def gradients_of(layer, x, dy, device="cpu"):
    """That of x, then those of the weights."""
    found = layer.compile(device).vjp(x, training=True)[1](dy)
    return [*found.inputs, *found.parameters.values()]


def in_pytorch(function, arrays, dy):
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    return torch.autograd.grad(function(*tensors), tensors, torch.tensor(dy, dtype=torch.float64))


# Rows of one element, of whole vectors and of several blocks; one row, and a last tile cut short.
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5, 1), 1), ((1, 37), 1), ((3, 67, 48), 1), ((2, 5003), 1), ((131, 3, 7), 2)],
)
def test_layer_normalisation_has_pytorchs_gradients(shape, axes):
    rng, row = np.random.default_rng(0), shape[-axes:]
    x, dy, weight, bias = (rng.standard_normal(n, "f") for n in (shape, shape, row, row))
    layer = L.LayerNormalizationLayer(axis=tuple(range(-axes, 0)), weight=weight, bias=bias)
    expected = in_pytorch(lambda x, w, b: F.layer_norm(x, row, w, b), [x, weight, bias], dy)
    for actual, wanted in zip(gradients_of(layer, x, dy), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("fields", "twin"), [({}, F.softmax), ({"mode": "Log"}, F.log_softmax)])
def test_what_is_not_finite_stays_in_its_row(fields, twin, device):
    x, dy = np.random.default_rng(0).standard_normal((2, 6, 21), "f")
    x[0, 3], x[1, 20], x[2, :5], x[3] = np.nan, np.inf, -np.inf, -np.inf
    layer = L.SoftmaxLayer(axis=-1, **fields)
    (expected,) = in_pytorch(lambda x: twin(x, -1), [x], dy)
    np.testing.assert_allclose(layer.compile(device)(x), twin(torch.tensor(x), -1), 1e-5)
    np.testing.assert_allclose(gradients_of(layer, x, dy, device)[0], expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "layer",
    [L.BatchNormalizationLayer(), L.GroupNormalizationLayer(groups=4), L.SoftmaxLayer()],
    ids=lambda each: type(each).__name__,
)
def test_slices_of_a_batch_add_up_to_its_gradients(layer):
    x = images(16, 16, 33, 35)  # as many channels as samples, to be mistaken for them
    assert_engines_agree(layer.initialized(0, x.shape[1:]), [x], training=True, seed=0)


@pytest.mark.parametrize("mode", ["Reflect", "Symmetric", "Edge", "Wrap"])
def test_padding_gives_each_element_the_gradients_of_its_copies(mode):
    x, rng = np.zeros((1, 1, 5, 4)), np.random.default_rng(0)
    for before, after in product(range(5), repeat=2):
        amounts = (before, after), (after, before)
        sources = np.pad(np.arange(20).reshape(5, 4), amounts, mode.lower())
        dy = rng.standard_normal((1, 1, *sources.shape))
        (dx,) = gradients_of(L.PaddingLayer(mode=mode, padding=amounts), x, dy, "reference")
        assert_close(dx, np.bincount(sources.ravel(), dy.ravel()).reshape(x.shape))


@pytest.mark.parametrize("mode", ["Reflect", "Symmetric", "Edge"])
@pytest.mark.parametrize("shape", [(2, 3, 1, 2), (1, 20, 5, 7), (2, 1, 130, 67), (3, 2, 100)])
def test_padding_an_input_copies_its_bits(mode, shape):
    x = images(*shape)
    x.flat[:3] = -0.0, np.nan, -np.inf
    for ends in (0, 1), (2, 2), (40, 9):
        amounts = [ends, ends[::-1]][: x.ndim - 2]
        y = L.PaddingLayer(mode=mode, padding=amounts).compile("cpu")(before_a_hole(x))
        assert y.tobytes() == np.pad(x, [(0, 0), (0, 0), *amounts], mode.lower()).tobytes()
