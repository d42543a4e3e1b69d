"""What joins cuDNN's call, what reaches Tensor Cores, and the traffic that is left."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu.calls import CudnnCall
from layerbook.engines.gpu.trials import Trial
from tests.cases.case import Case
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.gpu_samples import DTYPES, plans

IMAGES = 2, 4, 5, 6
NORM, RELU = L.BatchNormalizationLayer(), L.ActivationLayer(mode="ReLU")
CONVOLUTION = L.ConvolutionLayer(bands=4, window=3, padding=1)


def chain(*layers):
    return L.PipelineNetwork(layers=layers)


def block(main, shortcut=None):
    """A residual block."""
    parts = {"main": main, "shortcut": shortcut, "sum": L.SumLayer(), "relu": RELU}
    links = {"sum": ("main", "shortcut" if shortcut else "input")}
    layers = [layer.replace(name=name) for name, layer in parts.items() if layer]
    return L.DAGNetwork(layers=layers, links=links | ({"shortcut": ("input",)} if shortcut else {}))


def planned(case, precision, cudnn="always", **options):
    """The plan, once it is seen to be right."""
    layer, inputs = case.layer.replace(precision=precision), case.inputs(DTYPES[precision])
    run = layer.compile("cuda", cudnn=cudnn, **options)
    tolerance = 4e-3 if options.get("tf32") else None
    assert_close(run(*inputs), layer.compile("reference")(*inputs), tolerance)
    return plans(run, *inputs)[0]


def joined(plan):
    """What each cuDNN call does besides multiplying."""
    return [step.name.partition(", ")[2] for step in plan.steps if isinstance(step, CudnnCall)]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    ("layer", "terms"),
    [
        (CONVOLUTION.replace(activation="ReLU"), ["bias, ReLU"]),
        (chain(CONVOLUTION.replace(bias=False), RELU), ["ReLU"]),
        (CONVOLUTION.replace(alpha=-0.5), ["scale, bias"]),
        (block(chain(CONVOLUTION, NORM)), ["scale, bias, residual, ReLU"]),
        (
            block(chain(CONVOLUTION, NORM), chain(CONVOLUTION.replace(groups=2), NORM)),
            ["scale, bias", "scale, bias, residual, ReLU"],
        ),
    ],
)
def test_bias_residual_and_relu_join_the_call(cupy, layer, terms, precision):
    plan = planned(Case(layer, IMAGES), precision)
    assert joined(plan) == terms
    assert all(step.name.startswith(("cuDNN", "copy")) for step in plan.steps)


def test_the_fused_call_is_timed_like_any_other(standin):
    case = Case(CONVOLUTION.replace(activation="ReLU"), IMAGES)
    assert joined(planned(case, "Float", "timed")) == ["bias, ReLU"]
    standin.cudnn.costs, standin.cupy.kernel_cost = {1: 9}, 0.1
    assert joined(planned(case, "Double", "timed")) == []


@pytest.mark.parametrize(
    ("layer", "terms"),
    [
        (CONVOLUTION, "bias"),
        (CONVOLUTION.replace(activation="SiLU"), "bias"),
        (chain(CONVOLUTION, NORM, L.ActivationLayer(mode="GELU")), "scale, bias"),
        (L.TransposedConvolutionLayer(bands=4, window=2, stride=2), "bias (prefilled)"),
    ],
)
def test_half_stays_half_through_a_bias(cupy, layer, terms):
    plan = planned(Case(layer, IMAGES), "Half")
    assert joined(plan) == [terms]
    varying = (x for step in plan.steps for x in step.buffers if x.block.owner is None)
    assert {x.dtype.name for x in varying} <= {"float16", "uint8"}  # the second is a workspace


def test_half_stays_half_where_cudnn_refuses_the_fused_call(standin):
    standin.cudnn.status["cudnnConvolutionBiasActivationForward"] = 3000
    assert joined(planned(Case(CONVOLUTION, IMAGES), "Half")) == ["bias (prefilled)"]
    assert {call.out.dtype.name for call in standin.cudnn.calls} == {"float16"}


def test_a_bias_that_is_an_input_joins_the_call_too(cupy):
    layers = [CONVOLUTION.replace(bias=False, name="main"), L.SumLayer(name="sum")]
    links = {"main": ("x",), "sum": ("main", "bias")}
    network = L.DAGNetwork(inputs=("x", "bias"), layers=layers, links=links)
    assert joined(planned(Case(network, IMAGES, (1, 4, 1, 1)), "Half")) == ["bias"]


@pytest.mark.parametrize(
    "scales", [[1e-5, 2e-5, 1e-6, 1e-5], [1e6, 1e5, 1e3, 0], [1, 1e-20, -1, 1]]
)
def test_a_scale_that_would_take_the_weights_out_of_halfs_range(cupy, scales):
    variance = 1 / np.maximum(np.square(scales), 1e-30)
    norm = NORM.replace(
        weight=np.float32(np.sign(scales)),
        bias=np.zeros(4, "f"),
        running_mean=np.zeros(4, "f"),
        running_var=np.float32(variance),
        epsilon=1e-30,
    )
    layer = chain(Case(CONVOLUTION.replace(bias=False), IMAGES).layer, norm)
    x = np.random.default_rng(0).normal(0, min(1e-3 / max(scales), 1e3) + 1e-3, IMAGES).astype("f2")
    run, reference = (layer.compile(d, None, "Half", cudnn="always") for d in ("cuda", "reference"))
    assert_close(run(x), reference(x))
    assert max(scales) > 1 or joined(*plans(run, x)) == ["scale, bias"]


def test_a_float_network_keeps_a_rounding_that_it_asks_for(cupy):
    layers = CONVOLUTION, L.CastLayer(dtype="float16"), L.BiasLayer(precision="Float"), RELU
    case = Case(chain(*layers), IMAGES)
    (plan,) = plans(case.layer.compile("cuda", cudnn="always"), *case.inputs(np.float32))
    assert joined(plan) == ["bias"]


PRODUCTS = {
    "weights": Case(
        L.FullyConnectedLayer(mode="LastAxis", outputs=8, activation="ReLU"), (2, 5, 6)
    ),
    "batches": Case(L.MatMulLayer(), (2, 3, 5, 6), (2, 3, 6, 4)),
    "broadcast": Case(L.MatMulLayer(), (2, 1, 5, 6), (1, 3, 6, 4)),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("precision", "tf32"), [("Half", False), ("Float", True)])
def test_matrix_products_reach_tensor_cores(standin, name, precision, tf32):
    assert len(joined(planned(PRODUCTS[name], precision, tf32=tf32))) == 1
    calls = {(call.math, call.out.dtype, call.out.strides[1]) for call in standin.cudnn.calls}
    assert calls == {(1, np.dtype(DTYPES[precision]), 1)}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products_in_float_and_their_gradients(cupy, monkeypatch, name):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    assert_engines_agree(PRODUCTS[name].layer, PRODUCTS[name].inputs(np.float32), "cuda")


@pytest.fixture(scope="module")
def resnet50():
    pytest.importorskip("torch")
    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/gpu/speed.py"))
    return script["untrained"]("resnet50")


def with_biases(model, folder):
    """From an ONNX file whose normalisations are folded away, as PyTorch's exporter leaves them."""
    lb.save(model, folder / "plain.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "folded.onnx")
    onnxruntime.InferenceSession(folder / "plain.onnx", options)
    return lb.load(folder / "folded.onnx")


@pytest.mark.parametrize("source", ["zoo", "ONNX"])
def test_resnet50_in_half_at_batch_64_moves_under_4_gb(
    standin, monkeypatch, tmp_path, resnet50, source
):
    """When the first candidates win. They are not tried, which at this size would take minutes."""
    monkeypatch.setattr(Trial, "difference", lambda *arguments: None)
    model = resnet50 if source == "zoo" else with_biases(resnet50, tmp_path)
    x = np.broadcast_to(np.float32(0), (64, 3, 224, 224))
    (plan,) = plans(model.compile("cuda", precision="Half", cudnn="always"), x)
    terms = joined(plan)
    assert sum("ReLU" in each for each in terms) == 49
    assert sum("scale" in each for each in terms) == (53 if source == "zoo" else 0)
    assert 3.5e9 < plan.traffic <= 4e9
