"""Wiring, sharing, weights, and users' own layers."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook import conveniences, ops
from layerbook import layers as L
from layerbook.layers.tree import with_weights
from tests.helpers.checks import assert_engines_agree

X = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype("f")


def conv(name, bands=3, **fields):
    return L.ConvolutionLayer(name=name, bands=bands, window=3, padding=1, **fields)


def test_keys_are_paths_of_names_or_positions():
    inner = L.PipelineNetwork(layers=[L.ActivationLayer(), conv(None, activation="PReLU")])
    model = L.PipelineNetwork(name="top", layers=[conv("first", bias=False), inner])
    keys = ["first.weight", "1.1.weight", "1.1.bias", "1.1.activation.weight"]
    assert list(model.initialized(0, (3, 6, 6)).parameters()) == keys


def test_equal_layers_are_not_shared_and_references_are():
    shared = L.PipelineNetwork(layers=[conv("a"), L.SharedLayer(layer="a")])
    nested = L.PipelineNetwork(layers=[shared, shared]).initialized(0, (3, 6, 6))
    weights = nested.parameters()
    assert list(weights) == ["0.a.weight", "0.a.bias", "1.a.weight", "1.a.bias"]
    assert weights["0.a.weight"] != weights["1.a.weight"]
    first = nested.layers[0].layers[0]
    np.testing.assert_allclose(nested.layers[0](X), first(first(X)), atol=1e-5)


def test_precision_is_inherited_and_alpha_is_not():
    layers = [
        L.ActivationLayer(mode="Identity"),
        L.ActivationLayer(mode="Identity", precision="Double"),
    ]
    y = L.PipelineNetwork(layers=layers, precision="Half", alpha=2).compile("reference")([[0.1]])
    assert y.dtype == np.float64 and y.item() == 2 * float(np.float16(0.1))


@pytest.mark.parametrize(
    ("inner", "own", "alpha", "dtype"),
    [("Half", "Float", 1e3, "f4"), ("Float", "Double", 1e40, "f8")],
)
def test_a_networks_alpha_has_the_range_of_its_own_precision(inner, own, alpha, dtype):
    last = L.ActivationLayer(precision=inner)
    y = L.PipelineNetwork(layers=[last], precision=own, alpha=alpha).compile("reference")([[512.0]])
    assert y.dtype == dtype and y.item() == 512 * alpha


def test_integers_and_lists_are_taken_as_float():
    assert L.SumLayer()(np.uint8([200]), np.int64([100])).tolist() == [300]
    assert L.SumLayer()(np.uint8([200]), np.int64([100])).dtype == np.float32


@pytest.mark.parametrize("x", ["text", None, np.ones(2, complex), [[1], [1, 2]], np.ma.ones(2)])
def test_inputs_that_are_not_real_numbers_are_refused(x):
    with pytest.raises(lb.LayerbookError, match="input 0"):
        L.ActivationLayer()(x)


def test_inner_outputs_can_be_asked_for():
    model = L.PipelineNetwork(layers=[conv("a"), conv("b")]).initialized(0, (3, 6, 6))
    np.testing.assert_array_equal(model.compile(outputs=["a"])(X), model.layers[0](X))


def test_missing_and_misshapen_weights_are_all_listed():
    model = L.PipelineNetwork(layers=[conv("a", 8), conv("b"), conv("c")])
    with pytest.raises(lb.WeightsError, match=r"missing: a.weight, a.bias, b.weight"):
        model(X)
    wrong = {"b.weight": np.ones((3, 7, 3, 3)), "c.bias": np.ones(2)}
    model = with_weights(model.initialized(0, (3, 6, 6)), wrong).replace(
        input_shape=(3, None, None)
    )
    message = r"b \(\w+\) after a: b.weight has shape \(3, 7, 3, 3\), but \(3, 8,.*\n.*c.bias"
    for fail in lambda: model(X), lambda: lb.from_json(model.to_json()):
        with pytest.raises(lb.ShapeError, match=message):
            fail()


def test_free_lengths_refuse_no_model_that_some_size_fits():
    layers = [conv("a"), L.FullyConnectedLayer(outputs=2)]
    model = L.PipelineNetwork(layers=layers, input_shape=(3, None, None))
    with pytest.raises(lb.ShapeError, match=r"1\.weight does not follow from input_shape"):
        model.initialized()
    assert lb.from_json(model.initialized(0, (3, 6, 6)).to_json())(X).shape == (2, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": [conv("a"), conv("a")]}, "more than one layer has the name or position a"),
        ({"layers": [conv("1"), conv(None)]}, "name or position 1"),
        ({"layers": [conv("input")]}, "names both"),
        ({"layers": [conv("a")], "links": {"a": ["inptu"]}}, "did you mean input"),
        ({"layers": [conv("a"), conv("b")], "links": {"a": ["b"]}}, "b must come earlier"),
        ({"layers": [conv("add")], "outputs": ["z", "ad"]}, "input z\n.*ad; did you mean add"),
    ],
)
def test_bad_wiring_is_refused(fields, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        L.DAGNetwork(**fields)


def test_a_network_cannot_share_itself():
    inner = L.PipelineNetwork(name="loop", layers=[L.SharedLayer(layer="loop")])
    with pytest.raises(lb.FormatError, match="cannot share loop, which contains it"):
        lb.from_json(L.PipelineNetwork(layers=[inner]).to_json())


def test_a_long_chain_runs_and_differentiates():
    y, backward = L.PipelineNetwork(layers=[L.ActivationLayer(alpha=-1)] * 3000).vjp(X)
    assert not y.any() and not backward(y + 1).inputs[0].any()


def test_weights_cannot_be_changed_from_outside():
    array = np.ones(3)
    layer = L.ScaleLayer(weight=array)
    array[0] = 5
    assert layer.weight.array.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.array[0] = 5


@lb.register
class GateLayer(lb.Layer):
    gate: lb.Layer
    weight: lb.Weight = None

    def lower(self, scope, x):
        mean = scope.apply(L.BandReducerLayer(mode="Avg", alpha=2), x)
        return x * ops.sigmoid(scope.apply(self.gate, mean)) * scope.weight("weight", (), 0.5)


def test_a_users_layer_gets_json_gradients_and_every_device():
    layer = GateLayer(gate=conv(None), alpha=3).initialized(0, (3, 6, 6))
    assert lb.from_json(layer.to_json()) == layer
    expected = 1.5 * X / (1 + np.exp(-layer.gate(2 * X.mean((2, 3), keepdims=True))))
    y, backward = layer.vjp(X)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert set(backward(y).parameters) == {"weight", "gate.weight", "gate.bias"}
    assert_engines_agree(layer, [X])


def test_a_layer_that_could_not_be_loaded_is_not_saved():
    class Unregistered(lb.Layer):
        pass

    with pytest.raises(lb.FormatError, match=r"give it @lb\.register"):
        Unregistered().to_json()
    with pytest.raises(lb.LayerbookError, match="already registered a PoolingLayer"):
        lb.register(type("PoolingLayer", (lb.Layer,), {"__module__": __name__}))


def test_importing_and_reading_json_load_nothing_heavy():
    heavy = "{'numba', 'llvmlite', 'cupy', 'huggingface_hub', 'onnx', 'PIL'}"
    read = """lb.from_json('{"class": "PoolingLayer"}')"""
    code = f"import sys, layerbook as lb; {read}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@lb.register
class StackLayer(lb.Layer):
    stages: list[lb.Layer]
    offsets: list[float]

    def lower(self, scope, x):
        for stage in self.stages:
            x = scope.apply(stage, x)
        tail = L.PipelineNetwork(layers=[L.ActivationLayer(), L.DropoutLayer()])
        return 2 ** scope.apply(tail, x) + np.array(self.offsets)


def test_a_users_layer_may_have_lists_repeat_a_layer_and_make_a_network():
    layer = StackLayer(stages=[L.ScaleLayer()] * 2, offsets=[1.0]).initialized(0, (3, 6, 6))
    assert lb.from_json(layer.to_json()) == layer and hash(layer)
    y, backward = layer.vjp(X)
    np.testing.assert_allclose(y, 2 ** np.maximum(X, 0) + 1, 1e-6)
    assert list(backward(y).parameters) == ["stages0.weight", "stages1.weight"]


def test_half_keeps_statistics_that_float16_cannot_hold():
    weights = {"weight": [1], "bias": [0], "running_mean": [0], "running_var": [90000]}
    assert L.BatchNormalizationLayer(precision="Half", **weights)([[300]]).item() == 1


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_corners_of_hard_sigmoid_are_the_same_on_every_device(device):
    y, backward = L.ActivationLayer(mode="HardSigmoid").compile(device).vjp([-3.0, 3.0])
    assert y.tolist() == [0, 1] and not backward([1, 1]).inputs[0].any()


def test_a_layer_that_has_run_is_freed_without_the_collector():
    gc.disable()
    try:
        layer = L.ActivationLayer()
        layer(X)
        compiled = weakref.ref(conveniences.on_default_device(layer))
        del layer
        assert compiled() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: L.PaddingLayer(padding=10**9)(X), "values at most"),
        (lambda: L.DropoutLayer()(X, training=True, draws=X), "name of a layer"),
        (lambda: L.DropoutLayer()(X, training=True, seed="a"), "seed must be a whole number"),
        (lambda: L.DropoutLayer().output_shape(2, 2), "a tuple of lengths"),
        (lambda: conv("a").with_parameters({"a.weight": "x"}), "a.weight: needs an array"),
        (lambda: conv("a").initialized(input_shape=3), "input_shape: needs a list"),
        (lambda: ops.reduce("sum", ops.constant([1.0]), 0), "one of Sum"),
        (lambda: lb.fit("digits", X, X), "needs a layer"),
        (lambda: lb.register(int), "subclass of Layer"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(lb.LayerbookError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ([None, 1, 8, 8], "input_shape leaves out the batch; did you mean [1, 8, 8]?"),
        ([8, 8, 1], "input_shape is [bands, height, width]; did you mean [1, 8, 8]?"),
        ([None, 8, 8, 1], "input_shape is [bands, height, width]; did you mean [1, 8, 8]?"),
        ([2, 2, 1], None),
        ([1, 2, 8], None),
    ],
)
def test_an_input_shape_in_another_librarys_order_gets_ours_if_that_fits(shape, advice):
    model = L.PipelineNetwork(layers=[L.ConvolutionLayer(bands=4, window=3)])
    for attempt in model.replace(input_shape=shape).check, lambda: model.initialized(0, shape):
        with pytest.raises(lb.ShapeError) as caught:
            attempt()
        assert str(caught.value).splitlines()[1:] == ([advice] if advice else [])


@pytest.mark.parametrize(
    ("shape", "ending"),
    [
        ((1, 8, 8), "x[None] adds the batch"),
        ((20, 8, 8, 1), "x.transpose(0, 3, 1, 2) puts them first"),
        ((20, 8, 8, 3), "got (20, 8, 8, 3)"),
    ],
)
def test_an_input_without_a_batch_or_with_bands_last_is_told_the_remedy(shape, ending):
    with pytest.raises(lb.ShapeError) as caught:
        L.ActivationLayer(input_shape=[1, 8, 8]).compile("reference")(np.zeros(shape))
    assert str(caught.value).endswith(ending)


def test_thawing_a_network_thaws_the_layers_inside():
    slopes = L.ActivationLayer(mode="PReLU", frozen=True)
    block = L.DAGNetwork(name="block", layers=[conv("a", frozen=True, activation=slopes)])
    model = L.PipelineNetwork(layers=[block, conv("b")]).initialized(0, X.shape[1:])

    def trained(network):
        y, backward = network.compile("reference").vjp(X)
        return set(backward(y).parameters)

    assert trained(model.replace(frozen=False)) == set(model.parameters())
    for kept in model.replace(name="renamed"), model.replace(frozen=False, layers=model.layers):
        assert trained(kept) == {"b.weight", "b.bias"}
