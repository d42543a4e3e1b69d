"""Comparing a converted model with the PyTorch module that it came from."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils import _pytree as pytree


class Steps(nn.Module):
    """A module made of a function, which also gets the module, and of that module's members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _results(module, inputs):
    leaves = pytree.tree_leaves(module(*(x.clone() for x in inputs)))
    return [y for y in leaves if y is not None]


def _assert_close(actual, expected, name, tolerance):
    expected = expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size, err_msg=name)


def assert_same_outputs(model, module, *inputs, device="reference", tolerance=1e-5):
    outputs = model.compile(device)(*(x.numpy() for x in inputs))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    expected = _results(module, inputs)
    for port, actual, y in zip(model.signature.outputs, outputs, expected, strict=True):
        _assert_close(actual, y, port.name, tolerance)


def assert_same_gradients(model, module, *inputs, tolerance=1e-4):
    """Of every float input, and by key of every parameter that gets one."""
    _, backward = model.compile("reference").vjp(*(x.numpy() for x in inputs))
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    named = zip(model.signature.outputs, _results(module, inputs), strict=True)
    outputs = {port.name: y for port, y in named if y.is_floating_point()}
    seeds = {name: torch.randn(y.shape, dtype=y.dtype) for name, y in outputs.items()}
    module.zero_grad()
    sum((outputs[name] * seed).sum() for name, seed in seeds.items()).backward()
    gradients = backward({name: seed.numpy() for name, seed in seeds.items()})
    for actual, x in zip(gradients.inputs, inputs):
        if x.grad is not None:
            _assert_close(actual, x.grad, "an input's gradient", tolerance)
    expected = {key: x.grad for key, x in module.named_parameters() if x.grad is not None}
    for key, gradient in expected.items():
        _assert_close(gradients.parameters[key], gradient, key, tolerance)
    assert not any(np.any(g) for key, g in gradients.parameters.items() if key not in expected)
