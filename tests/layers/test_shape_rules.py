"""Layers whose work depends on the input's shape: padding, cropping, switching and expanding."""

from itertools import product

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook import layers as L


def run(layer, *inputs):
    return layer.compile("reference")(*inputs)


@pytest.mark.parametrize("mode", ["Constant", "Reflect", "Symmetric", "Edge", "Wrap"])
def test_padding_agrees_with_numpy(mode):
    for n, before, after in product((1, 2, 4), (0, 1, 9), (0, 3, 4)):
        x, layer = (
            np.arange(1.0, n + 1),
            L.PaddingLayer(mode=mode, padding=[[before, after]], axis=0),
        )
        np.testing.assert_array_equal(run(layer, x), np.pad(x, (before, after), mode.lower()))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("Reflect", [9, 9, 3, 2, 1, 2, 3, 2]),
        ("Symmetric", [9, 3, 2, 1, 1, 2, 3, 3]),
        ("Wrap", [9, 1, 2, 3, 1, 2, 3, 1]),
    ],
)
def test_without_repeat_a_value_follows_one_copy(mode, expected):
    layer = L.PaddingLayer(mode=mode, padding=[[4, 1]], axis=0, repeat=False, value=9)
    assert run(layer, np.array([1.0, 2, 3])).tolist() == expected


@pytest.mark.parametrize(
    ("layer", "lengths"),
    [
        (L.PaddingLayer(multiple=3, remainder=1), [4, 4, 7, 7, 7]),
        (L.PaddingLayer(window=3, stride=2), [5, 5, 7, 7, 9]),
        (L.PaddingLayer(window=1, stride=3), [3, 4, 5, 6, 7]),
        (L.CropLayer(multiple=3), [3, 3, 3, 6, 6]),
        (L.CropLayer(multiple=3, remainder=2), [2, 2, 5, 5, 5]),
    ],
)
def test_lengths_follow_from_the_input(layer, lengths):
    assert [layer.output_shape((1, 1, n))[2] for n in range(3, 8)] == lengths


def test_a_switch_passes_over_a_layer_whose_weight_does_not_fit():
    layer = L.SwitchLayer(mode="Fit", layers=[L.BiasLayer(bias=[1, 2]), L.ScaleLayer(weight=[5])])
    assert run(layer, np.ones((1, 2))).tolist() == [[2, 3]]
    assert run(layer, np.ones((1, 1))).tolist() == [[5]]


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (L.CropLayer(multiple=4), [(1, 1, 3)], "cannot crop an axis of 3 to 4"),
        (L.SwitchLayer(ranges=[[1, 2]], layers=[L.SumLayer()]), [(3,)], "1 to 2 on axis 0, got 3"),
        (L.FlatLayer(layer=L.ConcatLayer()), [(1, 2), (1, 3)], r"result of shape \(1, 5\)"),
        (L.ExpandLayer(rank=2), [(1, 2, 3)], "cannot give rank 2"),
        (L.ExpandLayer(), [(1, 2), (1, 2, 3)], "cannot stretch"),
        (L.FilterBankLayer(filters=4, window=1), [(1, 3, 2)], "4 filters do not divide among 3"),
        (L.StraightThroughLayer(layer=L.ReductionLayer()), [(1, 2)], "keeps the shape"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, shapes, message):
    with pytest.raises(lb.ShapeError, match=message):
        layer.output_shape(*shapes)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (L.PaddingLayer, {"size": 2, "window": 2}),
        (L.PaddingLayer, {"size": 2, "stride": 2}),
        (L.PaddingLayer, {"size": 2, "remainder": 1}),
        (L.PaddingLayer, {"size": 2, "repeat": False}),
        (L.PaddingLayer, {"size": 2, "mode": "Wrap", "value": 1}),
        (L.CropLayer, {"size": 2, "multiple": 2}),
        (L.SwitchLayer, {"layers": [L.SumLayer()] * 2}),
        (L.SwitchLayer, {"layers": [L.SumLayer()], "mode": "Fit", "modulus": 2}),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(kind, fields):
    with pytest.raises(pydantic.ValidationError):
        kind(**fields)
