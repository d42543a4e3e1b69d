"""Products whose terms are paired. They are slower on most processors, but run on all."""

import numpy as np
import pytest

from layerbook import layers as L
from layerbook.engines.cpu import target
from tests.cases.general import conv, transposed
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.cpu import before_a_hole, images, steps

RNG = np.random.default_rng(1)


@pytest.fixture(autouse=True)
def _spare_adders(monkeypatch):
    monkeypatch.setattr(target, "SPARE_ADDERS", True)


def is_paired(layer, x):
    return any("paired" in step for step in steps(layer, x))


def dense(weight):
    return L.FullyConnectedLayer(outputs=len(weight), weight=weight.astype("f"), bias=False)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        *((conv(250, 1), (2, bands, 3, 5)) for bands in (143, 144, 145, 146, 147)),
        (conv(256, 1, groups=2), (1, 400, 9, 9)),
        (conv(250, 3, stride=2, padding=1), (2, 200, 9, 11)),  # several passes
        (conv(250, 3, padding=1), (1, 200, 40, 41)),  # inside Winograd's 3x3, in blocks
        (conv(250, 3, padding=1), (1, 200, 9, 9)),  # and in stages
        (conv(256, (3, 1), stride=2, padding=(1, 0)), (1, 256, 1, 2)),  # cropped to one pixel
        (conv(250, 5, dilation=2), (3, 100, 20)),
        (transposed(250, 2, stride=2), (1, 256, 5, 4)),
        (L.FullyConnectedLayer(outputs=1500), (130, 900)),
    ],
)
def test_paired_products_agree_with_the_reference(layer, shape):
    layer, x = layer.initialized(0, shape[1:]), images(*shape)
    assert is_paired(layer, x)
    assert_engines_agree(layer, [before_a_hole(x)])


def test_a_gate_and_a_transposed_input_before_a_paired_product():
    gated = L.PipelineNetwork(layers=[L.ProductLayer(), conv(250, 1)])
    gated = gated.initialized(0, [(200, 6, 6), (200, 1, 1)])
    assert_engines_agree(gated, [images(1, 200, 6, 6), images(1, 200, 1, 1)])
    turned = L.PipelineNetwork(layers=[L.TransposeLayer(axes=(1, 0)), dense(images(250, 200))])
    assert_engines_agree(turned, [images(200, 9)])


def spread(*shape):
    """Scales over nine decades, most of them near the largest."""
    return 10.0 ** (-9 * RNG.random(shape) ** 4)


@pytest.mark.parametrize(
    "kind", ["normal", "positive", "offset", "sparse", "samples", "features", "outputs", "tiny"]
)
def test_each_result_is_accurate_to_the_size_of_its_own_terms(kind):
    x, weight = RNG.normal(size=(40, 700)), RNG.normal(size=(256, 700))
    features = spread(700)
    x, weight = {
        "positive": (abs(x), abs(weight)),
        "offset": (x + 100, weight),
        "sparse": (x * (RNG.random(x.shape) < 0.05), weight),
        "samples": (x * spread(40, 1), weight),
        "features": (x / features, weight * features),
        "outputs": (x, weight * spread(256, 1)),
        "tiny": (x * 1e-42, weight * 1e7),
    }.get(kind, (x, weight))
    x, weight = x.astype("f"), weight.astype("f")
    assert is_paired(dense(weight), x)
    error = abs(dense(weight)(x) - x.astype("d") @ weight.T)
    assert (error <= 5e-6 * (abs(x).astype("d") @ abs(weight).T)).all()


def test_whole_numbers_stay_exact():
    x, weight = RNG.integers(-255, 256, (9, 200)), RNG.choice([-99, -2, 1, 77], (256, 200))
    np.testing.assert_array_equal(dense(weight)(x.astype("f")), x @ weight.T)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("size", [0, 1e-9])
def test_large_inputs_do_not_reach_an_output_that_ignores_them(columns, size):
    x, weight = images(20, 300), images(256, 300)
    x[::3, :columns] *= 1e9
    x[1, columns:] = 0
    weight[7, :columns] *= size
    assert is_paired(dense(weight), x)
    error = abs(dense(weight)(x) - x.astype("d") @ weight.T)
    assert (error <= 5e-6 * (abs(x).astype("d") @ abs(weight).T)).all()


@pytest.mark.parametrize("rows", [2, 3, 5, 8, 21])
@pytest.mark.parametrize("value", [0, 1e9, 3e38, np.nan])
def test_a_row_has_the_same_bits_wherever_it_is_and_whatever_is_beside_it(rows, value):
    layer, row = dense(images(256, 200)), images(1, 200)
    x = np.repeat(row, rows, 0)
    x[0, 5] = value
    np.testing.assert_array_equal(layer(x)[1:], np.repeat(layer(row), rows - 1, 0))


@pytest.mark.parametrize(
    "weight",
    [
        np.eye(256),
        np.eye(256) + 1e-9 * RNG.normal(size=(256, 256)),
        np.kron(np.eye(2), RNG.normal(size=(128, 128))),
        np.vstack([np.eye(256)[:1], RNG.normal(size=(255, 256))]),
        RNG.normal(size=(256, 256)) * (RNG.random((256, 256)) > 0.05),
        np.zeros((256, 256)),
        np.where(np.eye(256), np.inf, 1),
    ],
    ids=["identity", "nearly", "blocks", "one passed through", "pruned", "zeros", "infinite"],
)
def test_weights_that_keep_inputs_apart_are_not_paired(weight):
    assert not is_paired(dense(weight), images(2, 256))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_values_that_are_not_finite_or_nearly_come_out_as_without_pairing(value):
    layer, x = dense(0.1 * images(256, 200)), images(20, 200)
    x[11, 199] = value
    y, expected = layer(x), layer.compile("reference")(x)
    for row in range(20):
        assert_close(y[row], expected[row])


def scaled(array, where, factor):
    array = array.copy()
    array[where] *= factor
    return array


W, X = RNG.normal(size=(256, 512)), RNG.normal(size=(9, 512))


@pytest.mark.parametrize(
    ("weight", "x"),
    [
        *(
            (scaled(scaled(W, 1, size), (1, 1), 0), scaled(X * 1e-6, np.s_[:, 1], 1e6))
            for size in (100, 1e6)
        ),
        (scaled(W, np.s_[:, 3], 1e30), scaled(X * 1e-15, np.s_[:, 3], 0)),
        (scaled(W, np.s_[:, 3], 1e5), scaled(X * 1e-36, np.s_[:, 3], 0)),
        (W * 1e30, X * 1e-43),
        (W * 1e-30, X * 1e30),
        (scaled(W * 1e-25, np.s_[:, :5], 1e50), scaled(X, np.s_[:, :5], 0)),
        (scaled(W * 1e8, np.s_[:, :5], 1e-46), scaled(X * 1e20, np.s_[:, 5:], 0)),
    ],
)
def test_extreme_scales_keep_the_tolerance(weight, x):
    layer, x = dense(weight), x.astype("f")
    assert_close(layer(x), layer.compile("reference")(x))


def test_a_short_tile_owes_nothing_to_the_call_before():
    run, x = dense(W).replace(activation="Cos").compile("cpu", threads=1), images(1, 512) / 10
    results = []
    for size in 1, 1e9:
        run(images(8, 512) * np.float32(size))
        results.append(run(x))
    np.testing.assert_array_equal(*results)
