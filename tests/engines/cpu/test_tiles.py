"""Winograd's tiles are taken where they are safe, and keep what the direct sum guarantees."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops
from layerbook.program import Call
from tests.cases.general import conv
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.cpu import BLOCK, before_a_hole, images, steps

RNG = np.random.default_rng(3)
LAYER = conv(32, 3, padding=1).initialized(0, (32, 20, 20))


def is_tiled(layer, x):
    return any("winograd" in step for step in steps(layer, x))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_its_own_windows_alone(value):
    x = images(2, 32, 20, 20)
    assert is_tiled(LAYER, x)
    x[0, 3, 9, 9] = value
    assert (~np.isfinite(LAYER(x))).sum() == 32 * 9
    assert_engines_agree(LAYER, [x])


@pytest.mark.parametrize("value", [-9999, 1e6, 1e30])
def test_the_rounding_error_of_an_outlier_does_not_spread(value):
    layer, x = LAYER.replace(activation="Tanh"), images(2, 32, 20, 20)
    x[0, 3, 9, 9] = value
    assert_close(layer(x), layer.compile("reference")(x))


@pytest.mark.parametrize("batch", [2, 32])  # whole, and in slices
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20, 0])
def test_a_sample_has_the_same_bits_whatever_is_beside_it(batch, value):
    model = L.PipelineNetwork(layers=[LAYER, conv(256, 1), conv(256, 1, activation="Sin")])
    run, x = model.initialized(0, (32, 18, 18)).compile("cpu"), images(batch, 32, 18, 18)
    x[..., :5, :] = 0.5
    alone = run(x)[1:]
    x[0, :, 9:] = value
    np.testing.assert_array_equal(run(x)[1:], alone)


@pytest.mark.parametrize(
    ("bands", "shape"),
    [(40, (1, 21, 70, 121)), (200, (1, 300, 13, 14)), (256, (1, 256, 5, 6))],
    ids=["in blocks", "in stages", "small tiles"],
)
@pytest.mark.parametrize("axes", [(2, 3), (2,), (3,)])
def test_equal_windows_of_a_flat_region_give_equal_bits(bands, shape, axes):
    layer, x = conv(bands, 3).initialized(0, shape[1:]), images(*shape)
    region = x[..., 1:, 1:]
    region[...] = region.max(axes, keepdims=True)
    layer = layer.replace(padding=1)
    assert is_tiled(layer, x)
    y = layer(before_a_hole(x))
    assert_close(y, layer.compile("reference")(x))
    assert not np.ptp(y[..., 2:-1, 2:-1], axes).any()


def test_the_direct_sums_get_the_batch_norm_and_the_residual_too():
    x = images(3, 32, 30, 27) * (RNG.random((3, 1, 30, 27)) < 0.1)
    model = BLOCK.initialized(0, x.shape[1:])
    assert is_tiled(model, x)
    assert_close(model(x), model.compile("reference")(x))


def test_the_gradient_of_one_output_is_zero_outside_its_window():
    y, backward = LAYER.vjp(images(1, 32, 20, 20))
    assert "winograd" in str(backward.prepared.backward)
    dy = np.zeros_like(y)
    dy[0, :, 9, 9] = 1
    assert np.count_nonzero(backward(dy).inputs[0]) == 32 * 9


DENSE = RNG.normal(size=(32, 32, 3, 3))
IDENTITY = np.eye(32)[..., None, None] * np.outer([0, 1, 0], [0, 1, 0])


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (DENSE, True),
        (DENSE.astype("float16"), True),
        (
            DENSE * (np.arange(32) > 3)[:, None, None] * (np.arange(32) > 5)[:, None, None, None],
            True,
        ),
        (DENSE * (RNG.random(DENSE.shape) > 0.05), False),
        (DENSE * np.tri(3), False),
        (DENSE * np.eye(32)[..., None, None], False),
        (DENSE * 1e-3 + IDENTITY, False),
        (np.sign(DENSE), False),
        (np.where(IDENTITY, np.nan, DENSE), False),
    ],
    ids=["dense", "rounded", "dead", "pruned", "masked", "diagonal", "identity", "binary", "NaN"],
)
def test_only_dense_weights_are_tiled(weight, expected):
    assert is_tiled(LAYER.replace(weight=weight.astype("f")), images(1, 32, 20, 20)) == expected


class Peaks(lb.Layer):
    def lower(self, scope, x):
        return x >= ops.reduce("Max", x, (2, 3))


def test_ties_of_a_repeating_pattern_hold_where_the_model_compares():
    x = np.tile(images(1, 32, 3, 3), (8, 8))
    peaks = L.PipelineNetwork(layers=[LAYER.replace(padding=0), Peaks()])(x)
    np.testing.assert_array_equal(peaks[..., 3:, 3:], peaks[..., :-3, :-3])


class Changes(lb.Layer):
    """Where a value differs from the one three columns on."""

    by_sign: bool

    def lower(self, scope, x):
        later, earlier = ops.section(x, 3, 3, None), ops.section(x, 3, 0, -3)
        return ops.sign(later - earlier) if self.by_sign else abs(later + earlier * -1) > 0


@pytest.mark.parametrize("by_sign", [False, True])
def test_ties_of_a_repeating_pattern_hold_where_the_model_tests_a_difference(by_sign):
    model = L.PipelineNetwork(layers=[LAYER.replace(padding=0), Changes(by_sign=by_sign)])
    assert not model(np.tile(images(1, 32, 3, 3), (8, 8))).any()


def test_a_forward_pass_that_is_differentiated_takes_the_direct_sum():
    call = Call((((1, 32, 20, 20), np.dtype("f")),), gradients=True)
    assert "winograd" not in str(LAYER.compile("cpu").prepared(call).forward)


@pytest.mark.parametrize("mode", ["SiLU", "Square", "HardSwish"])
def test_equal_products_cancel(mode):
    twins = [L.ActivationLayer(mode=mode), L.ActivationLayer(mode=mode, alpha=-1.0), L.SumLayer()]
    links = {"0": ["a"], "1": ["b"], "2": ["0", "1"]}
    x = images(3, 100)
    assert not L.DAGNetwork(inputs=["a", "b"], layers=twins, links=links)(x, x.copy()).any()


@pytest.mark.parametrize(
    ("side", "fields", "expected"),
    [
        ((16, 31), {"dilation": 2, "padding": 2}, "winograd"),
        ((23, 15), {"dilation": (3, 1), "padding": (3, 1)}, "winograd"),
        ((9, 14), {"dilation": 6, "padding": 6}, "convolution 1x2"),
        ((9, 9), {"dilation": 12, "padding": 12, "stride": 2}, "convolution 1x1"),
        ((9, 9), {"dilation": 7, "padding": ((9, 3), (7, 14))}, "convolution"),
    ],
    ids=str,
)
def test_dilated_convolutions(side, fields, expected):
    x = images(2, 32, *side)
    layer = L.ConvolutionLayer(bands=32, window=3, bias=False, **fields).initialized(0, x.shape[1:])
    assert any(expected in step for step in steps(layer, x))
    assert_close(layer.compile("cpu")(x), layer.compile("reference")(x))
