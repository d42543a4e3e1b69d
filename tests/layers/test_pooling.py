"""Pooling's edge cases, its random draws, and lengths that vary."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.cpu import library

INF, NAN = np.inf, np.nan
on_both = pytest.mark.parametrize("device", ["reference", "cpu"])
EDGE = {"window": 3, "stride": 2, "padding": 1, "ceil": True}


@on_both
@pytest.mark.parametrize(
    ("fields", "x", "expected"),
    [
        ({"mode": "Avg", "count_padding": True, **EDGE}, [1, 2, 3, 4], [1, 3, 2]),
        ({"mode": "Avg", **EDGE}, [1, 2, 3, 4], [1.5, 3, 4]),
        ({"padding": 1, "ceil": True}, [-1, -2, -3], [-1, -2]),
        ({"mode": "Sum", "window": 3, "stride": 2, "padding": "SameUpper"}, [1, 2, 3, 4], [6, 7]),
        ({"mode": "Sum", "window": 3, "stride": 2, "padding": "samelower"}, [1, 2, 3, 4], [3, 9]),
        ({"alpha": -1}, [1, 2, 4, 3], [-2, -4]),
        ({}, [NAN, 1, 1, NAN, -INF, -INF], [NAN, NAN, -INF]),
        ({"mode": "MaxAbs"}, [-3, 3, 3, -3, 1, -INF], [-3, 3, -INF]),
        ({"mode": "Lp", "p": 1}, [-3, 4, 0, 0], [7, 0]),
    ],
)
def test_edges(device, fields, x, expected):
    y = L.PoolingLayer(**fields).compile(device)(np.float32([[x]]))
    np.testing.assert_array_equal(y, np.float32([[expected]]), strict=True)


@on_both
@pytest.mark.parametrize("layer", [L.PoolingLayer(window=(2, 2), padding=0), L.BandReducerLayer()])
def test_the_first_of_equal_values_gets_the_gradient(device, layer):
    _, backward = layer.compile(device).vjp([[[[0.0, 5.0], [5.0, 5.0]]]])
    assert backward([[[[2.0]]]]).inputs[0].tolist() == [[[[0, 2], [0, 0]]]]


@on_both
def test_lp_has_a_finite_gradient_at_zero(device):
    y, backward = L.PoolingLayer(mode="Lp").compile(device).vjp(np.zeros((1, 1, 4)))
    assert not backward(np.ones_like(y)).inputs[0].any()


@on_both
def test_half_sums_in_float32(device):
    x = np.full((1, 1, 300, 300), 1000, np.float16)
    assert L.BandReducerLayer(mode="Avg").compile(device)(x).item() == 1000


def test_a_band_reducer_is_the_pooling_layer_over_its_whole_input():
    layer = L.BandReducerLayer(mode="Lp", p=3, alpha=2, precision="Float")
    pooling = L.PoolingLayer(mode="Lp", p=3, alpha=2, precision="Float", window=(3, 5))
    x = np.random.default_rng(0).normal(size=(2, 2, 3, 5))
    assert layer.pooling_layer((3, 5)) == pooling
    np.testing.assert_array_equal(layer(x), pooling(x), strict=True)


@on_both
@pytest.mark.parametrize(
    ("mode", "window", "chances"),
    [
        ("Positive", [1, -2, 3, 6], [0.1, 0, 0.3, 0.6]),
        ("Abs", [1, -2, 3, -4], [0.1, 0.2, 0.3, 0.4]),
        ("Positive", [-1, -2, -3, 0], [0.25] * 4),
    ],
)
def test_the_sampler_keeps_to_its_probabilities(device, mode, window, chances):
    x = np.tile(np.float32(window).reshape(2, 2), (4, 5, 100, 100))
    run = L.StochasticPoolingLayer(mode=mode).compile(device)
    y = run(x, training=True, seed=0)
    for value, chance in zip(window, chances):
        hits, spread = y == value, np.sqrt(chance * (1 - chance) / y.size)
        assert abs(hits.mean() - chance) <= 4 * spread
        for axis in range(4):  # neighbours along every axis are drawn independently
            both = np.delete(hits, 0, axis) & np.delete(hits, -1, axis)
            assert abs(both.mean() - chance**2) <= 6 * spread
    np.testing.assert_allclose(run(x), np.dot(window, chances), rtol=1e-6)


@on_both
def test_a_cell_that_is_never_sampled_has_no_part_in_the_expectation(device):
    run = L.StochasticPoolingLayer().compile(device)
    assert run([[[-INF, 3]]]).item() == run.vjp([[[-INF, 3]]])[0].item() == 3


@pytest.mark.parametrize(
    "layer",
    [L.DropoutLayer(), L.StochasticPoolingLayer(), L.FractionalMaxPoolingLayer(output_ratio=0.6)],
)
def test_a_seed_fixes_the_draws_on_every_device(layer):
    x = np.random.default_rng(0).normal(size=(2, 3, 20, 20)).astype("f")
    cpu, reference = layer.compile("cpu"), layer.compile("reference")
    y = cpu(x, training=True, seed=1)
    np.testing.assert_array_equal(y, reference(x, training=True, seed=1))
    assert (y != cpu(x, training=True, seed=2)).any()
    assert (cpu(x, training=True) != cpu(x, training=True)).any()


def test_two_layers_and_two_uses_of_one_draw_apart():
    layers = [L.DropoutLayer(name="drop"), L.SharedLayer(layer="drop"), L.DropoutLayer()]
    y = L.PipelineNetwork(layers=layers).compile("reference")(
        np.ones((50, 1000)), training=True, seed=0
    )
    assert set(np.unique(y)) == {0, 8} and (y > 0).mean() == pytest.approx(1 / 8, abs=0.006)


def test_fractional_regions_are_per_sample_in_training_and_per_band_otherwise():
    x = np.broadcast_to(np.arange(2500.0).reshape(50, 50), (2, 3, 50, 50))
    layer = L.FractionalMaxPoolingLayer(output_size=36)
    drawn, fixed = layer(x, training=True, seed=0), layer(x)
    assert (drawn[0] != drawn[1]).any() and (fixed[0] == fixed[1]).all()
    assert (fixed[0, 0] != fixed[0, 1]).any() and (fixed != layer.replace(seed=1)(x)).any()
    np.testing.assert_array_equal(layer.replace(fixed_regions=True)(x, training=True), fixed)
    np.testing.assert_array_equal(layer(x[0]), fixed[0])


@on_both
def test_unpooling_puts_values_back(device):
    x, values = np.array([[[1.0, 4, 2, 0, 9]]]), np.array([[[7.0, 8]]])
    for fields, expected in [
        ({}, [0, 7, 8, 0, 0]),
        ({"mode": "Avg"}, [7, 7, 8, 8, 0]),
        ({"window": 3, "stride": 2, "mode": "Avg"}, [7, 7, 7.5, 8, 8]),
        ({"window": 4, "stride": 1}, [0, 7, 0, 0, 8]),
    ]:
        assert L.UnpoolingLayer(**fields).compile(device)(values, x).tolist() == [[expected]]
    twice = L.UnpoolingLayer(window=2, stride=1).compile(device)(values, x[..., :3])
    assert twice.tolist() == [[[0, 8, 0]]]  # written, not summed


@on_both
def test_mean_pooling_ignores_what_lies_beyond_each_length(device):
    run = L.MeanPoolingLayer(precision="Half").compile(device)
    x = np.full((2, 2100), NAN)
    x[0, :1], x[1, :2049] = 3, 1  # 2049 is not a float16
    y, backward = run.vjp(x, [1, 2049])
    assert y.tolist() == [[3], [1]]
    np.testing.assert_array_equal(backward(y).inputs[0] != 0, ~np.isnan(x))
    for lengths in [0, 1], [1, 2101], [1.5, 1], [NAN, 1]:
        with pytest.raises(lb.LayerbookError, match="lengths must be whole numbers from 1 to 2100"):
            run(x, lengths)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_new_lengths_compile_nothing_and_keep_no_more_plans(axis):
    run = L.MeanPoolingLayer(axis=axis).compile("cpu")

    def check(length):
        x = np.random.default_rng(0).normal(size=np.insert([3, 4], axis, length)).astype("f")
        y, backward = run.vjp(x)
        np.testing.assert_allclose(run(x), x.mean(axis, keepdims=True), atol=1e-6)
        np.testing.assert_allclose(
            backward(y).inputs[0], np.broadcast_to(y / length, x.shape), 1e-6
        )

    check(7)
    kernels = set(library._addresses)
    for length in range(1, 96):
        check(length)
    assert set(library._addresses) == kernels


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        ({"pol": 0}, {"training": True}, "did you mean pool"),
        ({"pool": np.zeros((1, 1, 2))}, {"training": True}, r"needs shape \(1, 1, 1\)"),
        ({"pool": [[[65536]]]}, {"training": True}, r"must lie in \[0, 65536\)"),
        ({"pool": [[[0]]]}, {}, "takes none unless training=True"),
    ],
)
def test_bad_draws_are_refused(draws, options, message):
    with pytest.raises(lb.LayerbookError, match=message):
        L.StochasticPoolingLayer(name="pool").vjp(np.ones((1, 1, 2)), draws=draws, **options)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (
            L.PoolingLayer(name="p", window=5),
            (1, 1, 4, 4),
            r"p \(PoolingLayer\).*spans 5.*length 4",
        ),
        (L.PoolingLayer(padding=2), (1, 1, 4, 4), "nothing but padding"),
        (L.PoolingLayer(window=(2, 2)), (1, 1, 4), "is for 2 axes, the input has 1"),
        (L.BandReducerLayer(), (4, 4), r"^BandReducerLayer: needs an input of shape \(batch"),
        (L.BandReducerLayer(), (1, 1, 0, 4), "at least one cell"),
        (L.FractionalMaxPoolingLayer(output_size=4), (1, 4, 4), "room for 1 to 3 windows"),
        (L.FractionalMaxPoolingLayer(window=1, output_size=1), (1, 1, 2**21), "cells at most"),
        (L.MeanPoolingLayer(), (3, 0), "empty"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, shape, message):
    with pytest.raises(lb.ShapeError, match=message):
        layer(np.zeros(shape))


@on_both
@pytest.mark.parametrize("p", [3, 16, 50, 500])
def test_high_powers_neither_overflow_nor_underflow(device, p):
    x = np.float32([[[300, 300], [1e-3, 1e-3], [3e30, 3e30], [0, 0]]])
    y, backward = L.PoolingLayer(mode="Lp", p=p).compile(device).vjp(x)
    np.testing.assert_allclose(y, x[..., :1] * 2 ** (1 / p), 1e-6)
    np.testing.assert_allclose(backward(y * 0 + 1).inputs[0], (x > 0) * 2 ** (1 / p - 1), 1e-6)


@pytest.mark.parametrize(
    "layer",
    [L.PoolingLayer(mode="Avg", window=10**6), L.AdaptivePoolingLayer(mode="Avg", output_size=2)],
)
def test_long_windows_do_not_drift(layer):
    np.testing.assert_allclose(layer(np.full((1, 1, 2 * 10**6), 0.1, "f")), 0.1, 1e-6)
