"""Computed weights, pooling indices and folding, from PyTorch."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.checks import assert_close

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional


def test_a_normalised_weight_gives_its_parameters_their_gradients():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv3d(2, 3, 2)).eval()
    x = torch.randn(2, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    y, backward = lb.from_torch(module, x).compile("reference").vjp(x.numpy())
    gradients = backward(np.ones_like(y)).parameters
    module(x).sum().backward()
    assert set(gradients) == set(module.state_dict())
    for key, parameter in module.named_parameters():
        assert_close(gradients[key], parameter.grad.numpy())


class Indices(torch.nn.Module):
    def forward(self, x):
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        elsewhere = F.max_unpool2d(y, indices, 2, output_size=(5, 7))
        return indices, elsewhere, F.fold(x.flatten(2), (5, 8), (2, 3))


def test_indices_are_numbered_within_each_band():
    x = torch.randn(2, 6, 4, 6, generator=torch.Generator().manual_seed(0))
    results = lb.from_torch(Indices(), x).compile("reference")(x.numpy())
    for actual, expected in zip(results, Indices()(x), strict=True):
        assert_close(actual, expected.numpy(), 1e-6)
