"""Recurrent layers against PyTorch's, and what they promise of lengths, time and memory."""

import tracemalloc

import numpy as np
import pydantic
import pytest

pytest.importorskip("torch")

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import layerbook as lb
from layerbook.engines.cpu import target
from layerbook.layers import FullyConnectedLayer, PipelineNetwork, RecurrentLayer
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import noise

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


def lstm(units=4, features=2, **fields):
    return RecurrentLayer(units=units, input_shape=(None, features), **fields).initialized()


def test_a_stream_in_pieces_gives_what_the_whole_does():
    whole = lstm(returns="All")
    run = whole.replace(initial_state=True, input_shape=None).compile("reference")
    x, states, pieces = noise(2, 7, 2), np.zeros((2, 2, 1, 4), "f"), []
    for piece in x[:, :3], x[:, :0], x[:, 3:]:
        y, *states = run(piece, *states)
        pieces.append(y)
    for ours, expected in zip([np.hstack(pieces), *states], whole.compile("reference")(x)):
        assert_close(ours, expected)
    y, *kept = run(x, *states, np.array([0, 0]))
    assert not y.any() and np.array_equal(kept, states)


@pytest.mark.parametrize("length", [-1, 4, 1.5, np.nan, np.inf, 2**32 + 1])
def test_a_bad_length_fails_the_call(length):
    run = lstm().replace(input_shape=None).compile("reference")
    with pytest.raises(lb.LayerbookError, match="lengths must be whole numbers from 0 to 3"):
        run(noise(2, 3, 2), np.array([2, length]))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mode": "GRU", "projection": 2}, "projection is for mode LSTM"),
        ({"weight_ih_reverse": [[1.0]]}, "weight_ih_reverse is given, but"),
        ({"activation": "PReLU"}, "without weights"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(fields, words):
    with pytest.raises(pydantic.ValidationError, match=words):
        RecurrentLayer(units=4, **fields)


@pytest.mark.parametrize(
    ("threads", "batch", "direction"), [(2, 1, "Forward"), (2, 9, "Reverse"), (8, 9, "Both")]
)
def test_threads_share_directions_rows_and_steps(threads, batch, direction, monkeypatch):
    monkeypatch.setattr(target, "cores", lambda: threads)
    layer, x = lstm(128, direction=direction), noise(batch, 30, 2)
    run = layer.compile("cpu", threads=threads)
    first = run(x)
    assert_close(first, layer.compile("reference")(x))
    assert all(np.array_equal(run(x), first) for _ in range(5))


def test_a_plan_does_not_grow_with_the_length():
    layer = lstm()
    run, x = layer.compile("cpu"), noise(1, 100_000, 2)
    start = run(x[:, :50])
    tracemalloc.start()
    y = run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * y.nbytes  # the gates' inputs are four times the output, and the states two
    assert_close(y[:, :50], start)


def test_multiply_adds_are_counted():
    summary = lstm(direction="Both").summary((7, 2))
    assert summary.multiply_adds == 2 * 7 * 16 * (2 + 4)


def test_fit_learns_to_remember():
    x = noise(256, 6, 1)
    labels = (x[:, 0, 0] > 0).astype(int)
    layers = [RecurrentLayer(units=8, returns="Last"), FullyConnectedLayer(outputs=2)]
    model = PipelineNetwork(layers=layers, input_shape=(None, 1)).initialized()
    trained = lb.fit(model, x, labels, epochs=15, learning_rate=0.03, device="reference")
    assert (trained.compile("reference")(x).argmax(1) == labels).mean() > 0.95
