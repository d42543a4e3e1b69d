"""Tensors of every stored type keep their bits, inline and in a weights file."""

import json
import subprocess
import sys

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.ops.types import STORED_TYPES, named
from tests.helpers.model_files import give_weights, refusal, saved


def extremes(name, size):
    dtype = named(name)
    values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 1] if dtype.kind in "iu" else [0, 1.5, -0.1]
    return np.resize(np.array(values, dtype), size)


@pytest.mark.parametrize("size", [3, 5000])  # as numbers; and as base64, or in a weights file
@pytest.mark.parametrize("name", STORED_TYPES)
def test_every_bit_survives(name, size, tmp_path):
    array = extremes(name, size)
    model = L.DAGNetwork(
        layers=[L.ConstantLayer(value=array), L.BiasLayer(bias=lb.Tensor(array))],
        links={"0": [], "1": ["input"]},
        outputs=["0", "1"],
    )
    for loaded in lb.from_json(model.to_json()), lb.load(saved(tmp_path, model)):
        for tensor in loaded.layers[0].value, loaded.layers[1].bias:
            assert (tensor.dtype, tensor.array.tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"dtype": "int8", "data": [128]}, "too large for int8"),
        ({"dtype": "uint64", "data": [-1]}, "too large for uint64"),
        ({"dtype": "bfloat16", "data": [1e39]}, "too large for bfloat16"),
        ({"dtype": "int32", "data": [1.5]}, "whole numbers only"),
        ({"dtype": "bool", "data": [1]}, "true and false only"),
        ({"dtype": "bool", "base64": "Ag=="}, "the byte 0 or 1"),
    ],
)
def test_values_that_the_type_cannot_hold_are_refused(tensor, message):
    with pytest.raises(lb.FormatError, match=message):
        lb.from_json(json.dumps({"class": "ConstantLayer", "value": tensor | {"shape": [1]}}))


def test_a_false_bool_in_a_weights_file_is_refused(tmp_path):
    path = give_weights(saved(tmp_path), {"fc.bias": np.uint8([0, 1, 2]).view(bool)})
    assert "the byte 0 or 1" in refusal(path, lb.WeightsError)


def test_only_a_stated_type_is_kept():
    assert L.ConstantLayer(value=2).value.dtype == L.ConstantLayer(value=[2]).value.dtype == float
    assert L.BiasLayer(bias=np.int64([2])).bias.dtype == float
    assert L.BiasLayer().with_parameters({"bias": np.int8([2])}).bias.dtype == np.float32


@pytest.mark.parametrize(("name", "trained"), [("bfloat16", True), ("int8", False)])
@pytest.mark.parametrize("precision", ["Auto", "Half"])
def test_weights_run_as_floats_and_integers_are_not_trained(name, trained, precision):
    layer = L.ScaleLayer(weight=lb.Tensor(np.array([3, -2], named(name))), precision=precision)
    y, backward = layer.compile("reference").vjp(np.float32([[0.5, 4]]))
    assert y.tolist() == [[1.5, -8]]
    gradients = {key: dw.tolist() for key, dw in backward(np.ones_like(y)).parameters.items()}
    assert gradients == ({"weight": [0.5, 4]} if trained else {})


def test_bfloat16_loads_in_a_fresh_process(tmp_path):
    path = saved(tmp_path, L.BiasLayer(bias=extremes("bfloat16", 2000)))
    script = "import sys, layerbook as lb; print(lb.load(sys.argv[1]).bias)"
    assert b"bfloat16[2000]" in subprocess.check_output([sys.executable, "-c", script, path])


def test_diff_sees_the_last_bit_of_an_integer(command, tmp_path):
    old, new = (
        saved(tmp_path, L.ConstantLayer(value=np.int64([2**60 + i])), f"{i}.json") for i in (0, 1)
    )
    assert "differ, by up to 1" in command("diff", old, new)[1]
