"""Normalisations and norms in Half, and what a float16 input means for a model's precision."""

import warnings

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import graph, loaded, noise, runtime

MOMENTS = "m = ReduceMean(x, last) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, last)"
NODES = [
    "y = InstanceNormalization(x, w, b)",
    "y = GroupNormalization<num_groups=2>(x, w, b)",
    "y = LayerNormalization(x, row)",
    "y = RMSNormalization(x, row)",
    "y = LpNormalization<p=1>(x)",
    "y = LpNormalization(x)",
    "y = MeanVarianceNormalization<axes=[2, 3]>(x)",
    "y = LRN<size=3>(x)",
    "n = ReduceL2(x, plane) y = Div(x, n)",
    "n = ReduceL1(x, plane) y = Div(x, n)",
    "s = ReduceSumSquare(x, last) y = Sqrt(s)",
    "y = ReduceLogSumExp<keepdims=0>(x, last)",
    "n = LpPool<kernel_shape=[16, 17]>(x) y = Div(x, n)",
    f"{MOMENTS} r = Sqrt(v) y = Div(d, r)",
    "q = Mul(x, x) v = GlobalAveragePool(q) r = Sqrt(v) i = Reciprocal(r) y = Mul(x, i)",
    "c = Conv(x, k) q = Pow(c, two) s = ReduceSum(q, last) y = Sqrt(s)",
    "q = Mul(x, x) s = Conv(q, k) r = Sqrt(s) y = Div(x, r)",
    "t = Transpose<perm=[0, 1, 3, 2]>(x) g = MatMul(x, t) n = ReduceL1(g, last) y = Div(g, n)",
]
WEIGHTS = {
    "w": np.float32([1, 2, 0.5, 1]),
    "b": np.float32([0, 1, 0, -1]),
    "row": np.linspace(1, 2, 17),
    "k": np.full((4, 4, 1, 1), 0.25),
    "two": 2,
}


def written(nodes, dtype):
    weights = {name: np.asarray(values, dtype) for name, values in WEIGHTS.items()}
    kind = {"f2": "float16", "f4": "float"}[dtype]
    text = f"({kind}[n, 4, 16, 17] x) => (y) {{ {nodes} }}"
    return graph(text, 23, last=[-1], plane=[2, 3], **weights)


def assert_right_in_half(actual, expected):
    assert actual.dtype == np.float16 and np.isfinite(expected).all()
    assert_close(actual.astype("f4"), expected, 4e-3)


@pytest.mark.parametrize("nodes", NODES)
def test_imported_normalisations_neither_overflow_nor_underflow(nodes, tmp_path):
    half = loaded(written(nodes, "f2"), tmp_path)
    full = loaded(written(nodes, "f4"), tmp_path)
    lb.save(half, tmp_path / "half.onnx")
    runs = [
        lb.from_json(half.to_json()).compile("reference"),
        full.compile("reference", precision="Half"),
        lambda x: runtime(tmp_path / "half.onnx")(x)[0],
    ]
    for scale in 5000, 2e-4:
        x = (noise(2, 4, 16, 17) * scale).astype("f2")
        (expected,) = runtime(tmp_path / "model.onnx")(x.astype("f4"))
        for run in runs:
            assert_right_in_half(run(x), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda torch, x: torch.nn.functional.normalize(x),
        lambda torch, x: torch.cosine_similarity(x, x.flip(1) + x),
        lambda torch, x: (x - x.mean(1, True)) / x.std(1, keepdim=True),
        lambda torch, x: x * torch.rsqrt((x * x).mean(1, True) + 1e-6),
    ],
)
def test_what_pytorch_spells_out(function, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch to export from")
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(torch, x)})()
    x = (noise(2, 768) * 4000).astype("f2")
    example = torch.tensor(x).float()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), tmp_path / "model.onnx", dynamo=False)
    y = lb.load(tmp_path / "model.onnx").compile("reference", precision="Half")(x)
    assert_right_in_half(y, module(example).numpy())


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_norm_of_our_own_layers_and_its_gradient(device):
    squares = L.FlatLayer(layer=L.ActivationLayer(mode="Square"))
    layers = [squares, L.ReductionLayer(), L.ActivationLayer(mode="Sqrt")]
    x = np.full((1, 2, 2), 300, np.float16)
    y, backward = L.PipelineNetwork(layers=layers).compile(device).vjp(x)
    assert y.dtype == np.float16 and y.item() == 600
    assert (backward(np.ones_like(y)).inputs[0] == 0.5).all()


def test_a_convolution_rounds_what_a_normalisation_gives_it():
    mean = L.ReductionLayer(mode="Avg", axis=2)
    convolution = L.ConvolutionLayer(bands=1, window=1, weight=[[[1], [-1]]])
    network = L.PipelineNetwork(layers=[mean, convolution], precision="Half")
    assert network.compile("reference")([[[2048, 2050], [2048, 2048]]]).item() == 0


def test_an_exported_variance_is_not_rounded_to_half(tmp_path):
    weights = {"weight": [1], "bias": [0], "running_mean": [0], "running_var": [90000]}
    layer = L.BatchNormalizationLayer(precision="Half", input_shape=(1,), **weights)
    lb.save(layer, tmp_path / "model.onnx")
    assert runtime(tmp_path / "model.onnx")(np.float16([[300]]))[0].item() == 1


def wide_model(dtype):
    total = L.FullyConnectedLayer(name="sum", outputs=1, weight=np.full((1, 64), 100, dtype))
    return L.PipelineNetwork(layers=[total, L.ActivationLayer(mode="Linear", slope=2**-10)])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_float16_input_does_not_narrow_a_model_with_wider_weights(dtype):
    x = np.full((1, 64), 2048, np.float16)
    y, backward = wide_model(dtype).compile("reference").vjp(x)
    assert y.dtype == np.float32 and y.item() == 12800
    gradients = backward(np.full_like(y, 2**20))
    assert (gradients.inputs[0] == 102400).all()
    assert (gradients.parameters["sum.weight"] == 2**21).all()


def test_a_float16_input_means_half_where_the_weights_or_the_caller_say_so():
    x = np.ones((1, 64), np.float16)
    assert wide_model("f2").compile("reference")(x).dtype == np.float16
    assert wide_model("f4").compile("reference", precision="Half")(x).dtype == np.float16


def test_fit_learns_the_same_from_float16_samples():
    x, classes = (noise(16, 64) * 2000).astype("f2"), np.arange(16) % 2
    model = L.PipelineNetwork(layers=[L.FullyConnectedLayer(outputs=2)])
    half, full = (lb.fit(model, v, classes, device="reference") for v in (x, x.astype("f4")))
    assert half.parameters() == full.parameters()
