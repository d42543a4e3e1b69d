"""Which of a file's constants become weights, and which of those are shared."""

import copy
import warnings

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import graph, loaded, noise

torch = pytest.importorskip("torch", reason="needs PyTorch to export from")
pytest.importorskip("onnxscript", reason="needs what PyTorch's default exporter does")
nn = torch.nn


class Fresh(nn.Module):
    """Equal weights that are separate, weights that are shared, and constants that are neither."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1))
        self.norms = nn.Sequential(
            *(nn.InstanceNorm2d(4, affine=affine) for affine in (True, False)),
            *(nn.GroupNorm(n, 4, affine=affine) for n, affine in [(4, True), (2, False)]),
            *(nn.BatchNorm2d(4, affine=affine) for affine in (True, True, False)),
            *(nn.LayerNorm(6, elementwise_affine=affine) for affine in (True, True, False)),
            *(nn.PReLU(), nn.PReLU()),
        )
        self.twice, self.last_norm = nn.Linear(6, 6), nn.LayerNorm(6)
        self.twin = copy.deepcopy(self.twice)
        for layer in *self.convolutions[::2], self.twice, self.twin:
            nn.init.zeros_(layer.bias)
        self.gamma = nn.Parameter(torch.ones(4, 1, 1))
        self.position = nn.Parameter(torch.zeros(6, 6))
        self.register_buffer("keep", torch.tensor([1.0, 1, 0, 1]).view(4, 1, 1))
        self.register_buffer("anchors", torch.rand(6, 6))
        self.register_buffer("blur", torch.rand(4, 1, 3, 3))

    def forward(self, x):
        x = self.norms(self.convolutions(x).sin())
        x = self.twin(self.twice(self.last_norm(self.twice(self.last_norm(x)).sin())).sin())
        x = torch.conv2d(x * self.gamma + self.position, self.blur, padding=1, groups=4).sin()
        return (x * self.keep + self.anchors + torch.linspace(0, 1, 6)).flatten(1)


@pytest.mark.parametrize("dynamo", [True, False])
def test_an_import_from_pytorch_trains_as_its_module_does(dynamo, tmp_path):
    torch.manual_seed(0)
    module, x, targets = Fresh().eval(), torch.tensor(noise(4, 4, 6, 6)), noise(4, 144, seed=1)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    network = lb.load(tmp_path / "model.onnx")
    for name in "again.json", "again.onnx":
        lb.save(network, tmp_path / name)

    nn.functional.mse_loss(module.train()(x), torch.tensor(targets)).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    expected = module.eval()(x).detach().numpy()
    step = {"epochs": 1, "optimizer": "SGD", "learning_rate": 0.5, "device": "reference"}
    for each in network, lb.load(tmp_path / "again.json"), lb.load(tmp_path / "again.onnx"):
        assert each.summary().parameters == sum(p.numel() for p in module.parameters())
        trained = lb.fit(each, x.numpy(), targets, loss="MeanSquare", **step)
        assert_close(trained.compile("reference")(x.numpy()), expected)


def test_a_tied_transpose_stays_tied_and_a_folded_bias_stays(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3)
            self.encode = nn.Linear(3, 5, bias=False)

        def forward(self, x):
            code = self.encode(self.norm(self.conv(x)).mean(2)).relu()
            return nn.functional.linear(code, self.encode.weight.t())

    module, x = Tied().eval(), torch.tensor(noise(2, 2, 4))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), tmp_path / "model.onnx", verbose=False)
    network = lb.load(tmp_path / "model.onnx")
    assert sizes(network) == [6, 3, 15] and network.layers[0].name == "conv"
    assert_close(network.compile("reference")(x.numpy()), module(x).detach().numpy())


def sizes(network):
    return [tensor.array.size for tensor in network.parameters().values()]


def test_layers_that_start_alike_are_separate_in_any_file(tmp_path):
    nodes = """
        a = BatchNormalization(x, one, zero, zero, one) b = Gemm(a, u, zero)
        c = BatchNormalization(b, one, zero, zero, one) d = Gemm(c, v, zero) y = Gemm(d, v, zero)
    """
    weights = {"one": np.ones(2, "f"), "zero": np.zeros(2, "f")}
    weights |= {"u": noise(2, 2), "v": noise(2, 2, seed=1)}
    network = loaded(graph(f"(float[n, 2] x) => (y) {{ {nodes} }}", **weights), tmp_path)
    assert sizes(network) == [2, 2, 2, 2, 4, 2] * 2
    assert network.layers[-1].bias == lb.Shared("fc2.bias")


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Mul(x, gain)", [3]),
        ("y = Mul(x, keep)", []),
        ("y = Add(x, anchors)", []),
        ("y = Sub(x, gain)", []),
        ("c = Constant<value=float[3] {0.1, 0.2, 0.3}>() y = Add(x, c)", []),
        ("c = Constant<value=float[3, 1] {0.1, 0.2, 0.3}>() y = MatMul(x, c)", []),
    ],
)
def test_fixed_constants_are_no_parameters(nodes, expected, tmp_path):
    weights = {"gain": noise(3), "keep": np.float32([1, 0, 1]), "anchors": noise(3)}
    network = loaded(graph(f"(float[n, 3] x) => (y) {{ {nodes} }}", **weights), tmp_path)
    assert sizes(network) == expected and network.summary().parameters == sum(expected)


@pytest.mark.parametrize(
    ("nodes", "name", "values", "learnt"),
    [
        ("y = Mul(x, c)", "anchor_sizes", noise(6), False),
        ("y = MatMul(x, c)", "band_mask", noise(6, 2), False),
        ("y = Mul(x, c)", "mask_token", noise(6), True),
        ("y = Mul(x, c)", "c", np.maximum(noise(6), 0), False),
        ("y = Mul(x, c)", "c", [1.08, 1.19, 3.42, 4.41, 6.63, 11.38], False),
        ("y = Add(x, c)", "c", np.tile(noise(2), 3), False),
        ("e = Exp(x) y = Mul(e, c)", "c", noise(6), False),
        ("s = Sigmoid(x) q = Mul(s, s) y = Mul(q, c)", "c", noise(6), False),
        ("s = Sigmoid(x) y = Mul(s, c)", "c", np.ones(6), True),
        ("s = Sigmoid(x) swish = Mul(x, s) y = Mul(swish, c)", "c", noise(6), True),
        ("y = Mul(x, c)", "c", np.full(6, 0.1), True),
    ],
)
def test_tables_are_told_from_weights_by_name_values_and_place(
    nodes, name, values, learnt, tmp_path
):
    text = f"(float[n, 6] x) => (y) {{ {nodes.replace(', c)', f', {name})')} }}"
    network = loaded(graph(text, **{name: np.float32(values)}), tmp_path)
    assert sizes(network) == [6] * learnt


def test_a_branch_that_starts_with_a_factor_of_zero_still_learns(tmp_path):
    class ReZero(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return x + self.gate * x.sin()

    x = noise(4, 3)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ReZero(), (torch.tensor(x),), tmp_path / "model.onnx", dynamo=False)
    y, backward = lb.load(tmp_path / "model.onnx").compile("reference").vjp(x)
    (gradient,) = backward(np.ones_like(y)).parameters.values()
    assert_close(gradient, np.sin(x).sum())


def test_our_own_files_say_what_is_a_weight(tmp_path):
    ones = lb.Tensor(np.ones(3, "f"))
    layers = [
        *(L.ScaleLayer(name=name, weight=ones) for name in "ab"),
        L.ScaleLayer(name="c", weight=lb.Shared("a.weight")),
        L.ScaleLayer(name="mask", weight=np.float32([1, 0, 1])),
        L.ConstantLayer(name="offsets", value=noise(3)),
        L.SumLayer(name="sum"),
    ]
    network = L.DAGNetwork(layers=layers, links={"sum": ["mask", "offsets"]}, input_shape=(3,))
    lb.save(network, tmp_path / "model.onnx")
    assert lb.load(tmp_path / "model.onnx").parameters() == network.parameters()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (L.LayerNormalizationLayer, {"affine": False, "weight": [1]}),
        (L.ConvolutionLayer, {"bands": 1, "window": 1, "weight": [[[1]]], "fixed_weight": [[[1]]]}),
    ],
)
def test_a_weight_that_would_be_ignored_is_refused(kind, fields):
    with pytest.raises(ValueError, match="weight"):
        kind(**fields)
