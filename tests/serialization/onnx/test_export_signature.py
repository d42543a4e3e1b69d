"""A written file has the model's names, types and shapes, and keeps integers exact."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops
from layerbook.layers.fields import choices
from tests.helpers.checks import outputs
from tests.helpers.onnx_files import assert_same, noise, onnx, runtime

EXACT_TYPES = "bool", "uint8", "int8", "int16", "uint32", "int32", "int64"


def port(name, dtype=None, shape=None):
    return {"name": name, "dtype": dtype, "shape": shape}


def exported(model, folder):
    """The file as a function, and the name, type and shape of each input and output."""
    lb.save(model, path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    return runtime(path), [
        (
            each.name,
            onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name,
            [n.dim_param or n.dim_value or None for n in each.type.tensor_type.shape.dim],
        )
        for each in (*graph.input, *graph.output)
    ]


def assert_equal(model, run, *inputs):
    for actual, expected in zip(run(*inputs), outputs(model.compile("reference")(*inputs))):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_names_types_lengths_and_scalars(tmp_path):
    inputs = port("ids", "int64", ["B", "T"]), port("gain", "float32", [])
    model = L.DAGNetwork(
        signature={"inputs": inputs, "outputs": [port("scaled"), port("half"), port("ids")]},
        layers=[L.ProductLayer(name="a"), L.SliceLayer(name="b", stop="T//2")],
        links={"b": "ids"},
        outputs=["a", "b", "ids"],
    )
    run, ports = exported(model, tmp_path)
    assert ports == [
        ("ids", "int64", ["B", "T"]),
        ("gain", "float32", []),
        ("scaled", "float32", ["B", "T"]),
        ("half", "int64", ["B", None]),
        ("ids", "int64", ["B", "T"]),
    ]
    assert_equal(model, run, 2**40 + np.arange(10).reshape(2, 5), np.array(2, "f4"))


def test_a_signature_without_shapes_still_gives_its_names(tmp_path):
    signature = {"inputs": [port("pixels", "uint8")], "outputs": [port("features")]}
    layer = L.ConvolutionLayer(bands=2, window=1, weight=noise(2, 3, 1, 1), signature=signature)
    assert exported(layer, tmp_path)[1] == [
        ("pixels", "uint8", ["batch", 3, "height", "width"]),
        ("features", "float32", ["batch", 2, "height", "width"]),
    ]


@pytest.mark.parametrize(
    ("precision", "expected"),
    [("Auto", [16, 64, 64]), ("Double", [16, 64, 64]), ("Float", [32, 32, 32])],
)
def test_stated_floats_give_way_only_to_another_precision(precision, expected, tmp_path):
    inputs = port("a", "float16", [3]), port("b", "float64", [3])
    layer = L.SumLayer(signature={"inputs": inputs}, precision=precision)
    run, ports = exported(layer, tmp_path)
    assert [dtype for _, dtype, _ in ports] == [f"float{bits}" for bits in expected]
    assert_same(layer, run, *(noise(3).astype(dtype) for _, dtype, _ in ports[:2]))


def test_preprocessing_fixes_the_named_lengths_that_a_layer_needs(tmp_path):
    model = L.PipelineNetwork(
        signature={"inputs": [port("image", None, ["B", 3, "H", "W"])]},
        preprocessing=L.Preprocessing(crop=10),
        layers=[L.AdaptivePoolingLayer(output_size=3)],
    )
    run, ports = exported(model, tmp_path)
    assert ports[0] == ("image", "float32", ["B", 3, 10, 10])
    assert_same(model, run, noise(2, 3, 10, 10))


@pytest.mark.parametrize("any_batch", [False, True])
def test_a_fixed_first_axis_stays_that_number(any_batch, tmp_path):
    layer = L.FlattenLayer(
        signature={"inputs": [port("x", None, [5, 2, "L"])], "any_batch": any_batch}
    )
    run, ports = exported(layer, tmp_path)
    assert ports == [("x", "float32", [5, 2, "L"]), ("output", "float32", [5, None])]
    assert_same(layer, run, noise(5, 2, 3))


def test_a_first_axis_that_the_layers_pin_is_that_number(tmp_path):
    layer = L.ReshapeLayer(shape=(3, 5), input_shape=(3,))
    run, ports = exported(layer, tmp_path)
    assert ports == [("input", "float32", [5, 3]), ("output", "float32", [3, 5])]
    assert_same(layer, run, noise(5, 3))


@pytest.mark.parametrize("dtype", EXACT_TYPES)
@pytest.mark.parametrize(
    "layer",
    [
        *(
            kind(mode=mode)
            for kind in (L.ComparisonLayer, L.LogicLayer, L.DivisionLayer)
            for mode in choices(kind, "mode")
        ),
        *(L.ReductionLayer(mode=mode) for mode in ("Sum", "Max", "Min")),
        L.BinaryLayer(mode="Min"),
        L.SumLayer(factors=(1, -2)),
        L.ProductLayer(),
        L.SelectLayer(),
        L.PaddingLayer(padding=1, axis=1),
        L.CastLayer(dtype="int16"),
    ],
    ids=lambda layer: f"{type(layer).__name__}-{layer.mode}",
)
def test_integers_and_booleans_are_exact(layer, dtype, tmp_path):
    count = next(n for n in (2, 1, 3) if n in layer.input_counts())
    layer = layer.replace(signature={"inputs": [port(n, dtype, ["N", 6]) for n in "abc"[:count]]})
    rows = [0, 1, -7, 100, 3, 16777217], [1, 1, 3, -3, 3, 2], [5, 0, 0, 1, -1, 9]
    inputs = [np.array([row, row[::-1]]).astype(dtype) for row in rows[:count]]
    assert_equal(layer, exported(layer, tmp_path)[0], *inputs)


@pytest.mark.parametrize("shape", [("N", "T", 3), ("N", "T", 1), (1, "T", 1)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_gather_and_scatter(shape, overwrite, tmp_path):
    class Moved(lb.Layer):
        def takes_as_is(self, position):
            return position == 1

        def lower(self, scope, x, indices):
            taken = ops.gather(x, indices, 1)
            return taken, ops.scatter(x, indices, 2 * taken, 1, overwrite)

    layer = Moved(signature={"inputs": [port("x", None, ["N", 4, 3]), port("i", "int64", shape)]})
    lengths = [{"N": 2, "T": 5}.get(n, n) for n in shape]
    indices = np.random.default_rng(0).integers(-4, 4, lengths)
    assert_same(layer, exported(layer, tmp_path)[0], noise(2, 4, 3), indices)
