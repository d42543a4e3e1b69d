"""Recurrent layers against PyTorch's, and what they promise of lengths, time and memory."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from layerbook.layers import RecurrentLayer
from tests.helpers.checks import assert_close

MODULES = {
    "LSTM": (torch.nn.LSTM, {}, {}),
    "projected": (torch.nn.LSTM, {"proj_size": 3}, {"projection": 3}),
    "GRU": (torch.nn.GRU, {}, {}),
    "unbiased": (torch.nn.GRU, {"bias": False}, {"bias": False}),
    "tanh": (torch.nn.RNN, {}, {}),
    "ReLU": (torch.nn.RNN, {"nonlinearity": "relu"}, {"activation": "ReLU"}),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("both", [False, True])
def test_values_and_gradients_are_pytorchs(name, both):
    kind, options, fields = MODULES[name]
    torch.manual_seed(0)
    module = kind(4, 5, bidirectional=both, **options).double()
    weights = {key.replace("_l0", ""): w for key, w in module.named_parameters()}
    layer = RecurrentLayer(
        mode=kind.__name__,
        units=5,
        direction="Both" if both else "Forward",
        returns="All",
        initial_state=True,
        batch_first=False,
        **fields,
        **{key: w.detach().numpy() for key, w in weights.items()},
    )
    widths = [options.get("proj_size", 5), 5][: 1 + (kind is torch.nn.LSTM)]
    shapes = [(6, 3, 4), *((1 + both, 3, width) for width in widths)]
    x, *states = inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    lengths = np.array([2, 6, 1])
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    sequence, last = module(packed, tuple(states) if states[1:] else states[0])
    expected = pad_packed_sequence(sequence)[0], *(last if states[1:] else [last])
    seeds = [torch.randn_like(y) for y in expected]
    torch.autograd.backward(expected, seeds)

    arrays = [each.detach().numpy().copy() for each in inputs]
    arrays[0][np.arange(6)[:, None] >= lengths] = np.nan
    outputs, backward = layer.compile("reference").vjp(*arrays, lengths)
    gradients = backward(*(seed.numpy() for seed in seeds))
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_close(ours, theirs.detach().numpy())
    for ours, theirs in zip(gradients.inputs, inputs):
        assert_close(ours, theirs.grad.numpy())
    for key, weight in weights.items():
        assert_close(gradients.parameters[key], weight.grad.numpy())
