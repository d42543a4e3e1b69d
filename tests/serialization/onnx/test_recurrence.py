"""ONNX's recurrent operators against ONNX Runtime, and recurrent networks from PyTorch."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import layerbook as lb
from layerbook import layers as L
from layerbook.layers.batching import Batching
from layerbook.ops.recurrence import GATES
from tests.helpers.onnx_files import (
    assert_same,
    graph,
    kinds,
    loaded,
    noise,
    one_at_a_time,
    onnx,
    runtime,
)

NODES = [
    ("LSTM", {}),
    ("LSTM", {"clip": 0.4}),
    ("LSTM", {"input_forget": 1}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "LeakyRelu", "Softsign"] * 2,
            "activation_alpha": [0.3, 0.1] * 2,
            "activation_beta": [0.4] * 2,
        },
    ),
    ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Tanh"]}),
    ("GRU", {}),
    ("GRU", {"clip": 0.4}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
    ("GRU", {"activations": ["HardSigmoid", "Elu"] * 2}),
    ("GRU", {"activations": ["Sigmoid", "LeakyRelu"] * 2}),
    ("RNN", {"clip": 0.4}),
    (
        "RNN",
        {
            "activations": ["Affine"] * 2,
            "activation_alpha": [0.5] * 2,
            "activation_beta": [0.1] * 2,
        },
    ),
    (
        "RNN",
        {
            "activations": ["Sigmoid", "LeakyRelu"],
            "activation_alpha": [0.5, 0.2],
            "activation_beta": [0.1, 0.3],
        },
    ),
    ("RNN", {"activations": ["Softplus"] * 2}),
]


@pytest.mark.parametrize(("kind", "attributes"), NODES, ids=str)
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_nodes_are_read_and_written(kind, attributes, direction, tmp_path):
    ways, rows, states = 1 + (direction == "bidirectional"), 4 * GATES[kind], 1 + (kind == "LSTM")
    shapes = {"W": (rows, 3), "R": (rows, 4), "B": (2 * rows,), "P": (12,)}
    weights = {name: noise(ways, *shape, seed=ord(name)) / 2 for name, shape in shapes.items()}
    first = ", ".join(f"float[{ways}, N, 4] {name}" for name in "hc"[:states])
    results, operands = ("y, yh, yc", "h, c, P") if kind == "LSTM" else ("y, yh", "h")
    model = graph(
        f"(float[T, N, 3] x, int32[N] n, {first}) => ({results})"
        f"{{ {results} = {kind}(x, W, R, B, n, {operands}) }}",
        **weights,
    )
    lists = {k: v[: len(v) * ways // 2] for k, v in attributes.items() if isinstance(v, list)}
    for name, value in {"hidden_size": 4, "direction": direction, **attributes, **lists}.items():
        model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value))
    network = loaded(model, tmp_path)
    lb.save(network, tmp_path / "again.onnx")
    for lengths in [5, 1, 3], [2, 7]:
        x, batch = noise(max(lengths), len(lengths), 3), len(lengths)
        inputs = x, np.int32(lengths), *noise(states, ways, batch, 4)
        assert_same(network, runtime(tmp_path / "model.onnx"), *inputs)
        assert_same(network, runtime(tmp_path / "again.onnx"), *inputs)


class Reader(torch.nn.Module):
    """A CRNN, which reads the columns of an image."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 4, 3, padding=1)
        self.rnn = torch.nn.LSTM(16, 6, 2, bidirectional=True, batch_first=True)
        self.fc = torch.nn.Linear(12, 5)

    def forward(self, x):
        x = torch.nn.functional.max_pool2d(self.conv(x).relu(), 2)
        return self.fc(self.rnn(x.flatten(1, 2).permute(0, 2, 1))[0])


@pytest.mark.filterwarnings("ignore")
def test_a_crnn_reads_as_its_layers_at_any_width(tmp_path):
    torch.manual_seed(0)
    module, path = Reader().eval(), tmp_path / "model.onnx"
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N", 3: "W"}}}
    torch.onnx.export(module, (torch.randn(2, 1, 8, 20),), path, dynamo=False, **free)
    network = lb.load(path)
    lb.save(network, tmp_path / "model.json")
    lb.save(network, tmp_path / "again.onnx")
    for model in network, lb.load(tmp_path / "model.json"), lb.load(tmp_path / "again.onnx"):
        assert kinds(model)[2:] == ["Reshape", "Transpose", *["Recurrent"] * 2, "FullyConnected"]
        assert Batching.of(model, [(1, 8, 12)]).is_safe
        for x in noise(1, 1, 8, 12), noise(3, 1, 8, 34):
            assert_same(model, lambda x: [module(torch.tensor(x)).detach().numpy()], x)
        y, backward = model.compile("reference").vjp(x)
        trained = sum(each.size for each in backward(y).parameters.values())
        assert trained == sum(each.numel() for each in module.parameters())


def test_a_projection_is_folded_into_the_node(tmp_path):
    layer = L.RecurrentLayer(units=5, projection=2, direction="Both", returns="All")
    layer = layer.replace(input_shape=(None, 3)).initialized()
    lb.save(layer, tmp_path / "model.onnx")
    assert_same(layer, runtime(tmp_path / "model.onnx"), noise(2, 7, 3))
    with pytest.raises(lb.FormatError, match="has no projection"):
        stateful = layer.replace(initial_state=True, input_shape=[(None, 3), (2, 2), (2, 5)])
        lb.save(stateful, tmp_path / "model.onnx")


def test_one_direction_for_a_fixed_batch_reads_as_one_layer(tmp_path):
    text = """(float[1, T, 3] x) => (z) {
        t = Transpose<perm = [1, 0, 2]>(x) y, h = GRU<hidden_size = 3>(t, W, R, "", "", zeros)
        u = Transpose<perm = [0, 2, 1, 3]>(y) v = Reshape(u, shape)
        z = Transpose<perm = [1, 0, 2]>(v)
    }"""
    weights = {"W": noise(1, 9, 3), "R": noise(1, 9, 3, seed=1), "zeros": np.zeros((1, 1, 3), "f")}
    network = loaded(graph(text, shape=[-1, 1, 3], **weights), tmp_path)
    (layer,) = network.layers
    assert (layer.returns, layer.initial_state, layer.batch_first) == ("Sequence", False, True)
    assert_same(network, one_at_a_time(runtime(tmp_path / "model.onnx")), noise(3, 4, 3))


def test_two_nodes_with_one_weight_share_it(tmp_path):
    text = """(float[T, N, 3] x) => (z) {
        y = GRU<hidden_size = 3>(x, W, R) s = Squeeze(y, axis) z = GRU<hidden_size = 3>(s, W, R)
    }"""
    model = graph(text, W=noise(1, 9, 3), R=noise(1, 9, 3, seed=1), axis=[1])
    network = loaded(model, tmp_path)
    assert len(network.parameters()) == 2
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(4, 2, 3))


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ("hidden_size = 2", r"needs W of shape \[1, 2, 3\], got \[1, 3, 3\]"),
        ('activations = ["ScaledTanh"]', "'ScaledTanh' is not supported"),
        ('activations = ["Affine"]', "needs an activation_alpha"),
    ],
)
def test_what_is_refused(attributes, words, tmp_path):
    model = graph(
        f"(float[T, N, 3] x) => (y) {{ y = RNN<{attributes}>(x, W, W) }}", W=noise(1, 3, 3)
    )
    with pytest.raises(lb.FormatError, match=words):
        loaded(model, tmp_path)


@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence_takes_lengths_as_an_input(time, tmp_path):
    text = f"""(float[{"N, T" if time else "T, N"}, 2] x, int64[N] n) => (y) {{
        y = ReverseSequence<time_axis = {time}, batch_axis = {1 - time}>(x, n)
    }}"""
    network, x = loaded(graph(text), tmp_path), noise(4, 3, 2).swapaxes(0, time)
    assert_same(network, runtime(tmp_path / "model.onnx"), x, np.array([4, 0, 2]))
    for bad in -1, 5:
        with pytest.raises(lb.LayerbookError, match="from -4 to 3"):
            network.compile("reference")(x, np.array([4, bad, 2]))
