"""Checks, shapes and first weights follow from the graph, for every size at once."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

import layerbook as lb
from layerbook import layers as L
from layerbook import ops
from layerbook.dims.algebra import substituted
from layerbook.dims.solving import holds
from layerbook.layers.shapes import cases, example_shapes, inferred_signature
from layerbook.layers.tree import Tree
from tests.cases.general import conv
from tests.helpers import strategies as random


def image_model(*layers, bands=3, **links):
    return L.DAGNetwork(input_shape=(bands, None, None), layers=layers, links=links)


@settings(max_examples=150)
@given(integers(0, 2**32))
def test_symbolic_shapes_are_those_of_every_call(seed):
    rng = np.random.default_rng(seed)
    shape = random.image_shape(rng)
    model = random.network(rng, shape).replace(input_shape=(shape[1], *[None] * len(shape[2:])))
    (port,) = model.input_ports()
    found = list(cases(Tree(model), [port]))
    assert model.check() is model
    for plane in shape[2:], *rng.integers(1, 40, (5, len(shape) - 2)).tolist():
        call = (shape[0], shape[1], *plane)
        sizes = {name: n for name, n in zip(port.shape, call) if isinstance(name, str)}
        proved = [
            tuple(substituted(n, sizes) for n in trace.outputs[0].shape)
            for case, trace in found
            if not trace.shape_errors and all(holds(each, sizes) for each in case.constraints)
        ]
        if proved:
            # A dilated window may miss a short axis, which only a call can tell.
            with (
                contextlib.suppress(lb.ShapeError)
                if "dilation" in repr(model)
                else contextlib.nullcontext()
            ):
                assert proved == [model.output_shape(call)]
        else:
            with pytest.raises(lb.ShapeError):
                model.output_shape(call)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (image_model(conv(3, 5), L.SumLayer(), **{"1": ["0", "input"]}), "H - 4 in one and H"),
        (image_model(conv(3, 3), L.ConcatLayer(), **{"1": ["0", "input"]}), "differ only on"),
        (image_model(L.SliceLayer(axis=2, stop=4), conv(3, 5)), "does not fit"),
        (
            image_model(
                L.ResizeLayer(scale=2),
                L.FullyConnectedLayer(outputs=1, weight=np.ones((1, 18))),
            ),
            r"weight has shape \(1, 18\), but \(1, 12\*H\*W\)",
        ),
        (
            image_model(
                L.PaddingLayer(padding=1),
                L.FullyConnectedLayer(outputs=1, weight=np.ones((1, 3 * 47))),
            ),
            "no size of input suits every layer",
        ),
    ],
)
def test_check_refuses_a_model_that_runs_at_no_size_but_its_file_opens(model, message):
    with pytest.raises(lb.ShapeError, match=message):
        model.check()
    assert lb.from_json(model.to_json()) == model


def test_check_accepts_a_model_that_runs_at_one_odd_size():
    tail = L.FullyConnectedLayer(outputs=1, weight=np.ones((1, 10_007)))
    model = L.PipelineNetwork(input_shape=(1, None), layers=[conv(1, 400, stride=160), tail])
    assert example_shapes(model.check()) == [(2, 1, 10_006 * 160 + 400)]


def test_first_weights_need_no_size_at_which_the_model_runs():
    layers = [conv(8, 4000, stride=160), conv(5, 1)]
    model = L.PipelineNetwork(input_shape=(1, None), layers=layers).initialized()
    assert model.parameters()["1.weight"].shape == (5, 8, 1)


def test_a_weight_whose_shape_changes_only_at_huge_sizes_is_not_guessed():
    layers = [L.PaddingLayer(size=5000), L.FullyConnectedLayer(outputs=2)]
    with pytest.raises(lb.ShapeError, match=r"1\.weight does not follow"):
        L.PipelineNetwork(input_shape=(1, None), layers=layers).initialized()


class Own(lb.Layer):
    def lower(self, scope, x):
        height, width = x.shape[2:]
        match self.name:
            case "divides":
                return x / (height * width)
            case "branches":
                return x if height > width else ops.transpose(x, (0, 1, 3, 2))
            case "numpy":
                return x + ops.constant(np.linspace(0, 1, width, dtype="f")) / math.sqrt(height)
            case "makes":
                return scope.apply(L.PoolingLayer(window=(height, 1)), x)
        return scope.apply(L.LocalResponseNormalizationLayer(window=height), x)


@pytest.mark.parametrize("name", ["divides", "branches", "numpy", "makes", "needs_an_int"])
def test_a_layer_of_ones_own_may_use_free_lengths_in_any_way(name):
    model = image_model(Own(name=name), conv(4, 1)).check().initialized()
    assert model.compile("reference")(np.ones((1, 3, 5, 6), "f")).shape[1] == 4
    with pytest.raises(lb.ShapeError, match="does not follow"):
        image_model(Own(name=name), L.FullyConnectedLayer(outputs=2)).initialized()


def test_a_free_length_that_is_looked_up_in_a_set_is_not_taken_to_be_absent(tmp_path):
    class Listed(lb.Layer):
        def lower(self, scope, x):
            return -x if x.shape[2] in {8, 12} else x

    with pytest.raises(lb.LayerbookError, match="Listed"):
        lb.save(image_model(Listed()), tmp_path / "model.onnx")


def test_the_zoo_has_output_shapes_in_terms_of_its_inputs():
    stem = lb.load("resnet18")
    stem = L.PipelineNetwork(input_shape=(3, None, None), layers=stem.layers[:5])
    assert inferred_signature(stem).outputs[0].shape == ("N", 64, "(H + 3)//4", "(W + 3)//4")


@pytest.mark.parametrize(
    "block",
    [
        [conv(3, 3, stride=2, padding="SameUpper"), L.ResizeLayer(scale=1.7)],
        [L.PoolingLayer(window=3, stride=2, ceil=True)],
        [L.PaddingLayer(multiple=7), L.CropLayer(multiple=5), L.SliceLayer(axis=2, start=-900)],
    ],
)
def test_lengths_that_grow_too_intricate_or_too_large_are_left_to_the_calls(block):
    model = L.PipelineNetwork(input_shape=(3, None, None), layers=block * 100)
    assert model.check() is model


class Windowed(lb.Layer):
    def lower(self, scope, x):
        if x.shape[2] % 7:
            raise ValueError("needs whole windows")
        return x


class Offset(lb.Layer):
    def lower(self, scope, x):
        assert int(x.shape[0]) <= 3, "an array for a large batch would exhaust memory"
        return x + np.ones(x.shape, "f")


@pytest.mark.parametrize("own", [Windowed(), Offset()])
def test_a_users_layer_may_refuse_lengths_or_need_them_as_numbers(own):
    model = image_model(own, L.ConvolutionLayer(bands=2, window=1)).check().initialized()
    assert model.summary().rows[-1].outputs == ((1, 2, 224, 224),)
    assert model.summary().multiply_adds == 6 * 224 * 224
    assert inferred_signature(model).outputs[0].shape == (None, 2, None, None)


def test_inputs_may_have_different_batches():
    """As in the files that earlier versions wrote for ONNX inputs with fixed first axes."""
    layers = [
        L.ReshapeLayer(name="left", shape=(2, 0)),
        L.ReshapeLayer(name="right", shape=(3, 0)),
        L.MatMulLayer(name="product"),
    ]
    links = {"left": "a", "right": "b", "product": ["left", "right"]}
    model = L.DAGNetwork(inputs=["a", "b"], input_shape=[[3], [5]], layers=layers, links=links)
    assert model.check().output_shape((2, 3), (3, 5)) == (2, 5)
    with pytest.raises(lb.ShapeError, match="right"):
        model.replace(links=links | {"right": "a"}).check()
