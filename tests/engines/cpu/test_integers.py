"""The integer GEMMs behind Half and Int8: taken where they should be, and right on any data."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis.strategies import integers

from layerbook import layers as L
from layerbook.engines.cpu.variants import narrowest
from tests.helpers.checks import assert_close
from tests.helpers.cpu import RNG, before_a_hole, case, convolution, images, steps

BITS = {"Half": 16, "Int8": 8}


def product(weight, precision):
    return L.FullyConnectedLayer(outputs=len(weight), weight=weight, precision=precision)


def relative(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize(
    ("bands", "fields"),
    [
        (61, {"window": 1}),
        (1100, {"window": 1}),
        (70, {"window": 3, "stride": 2, "padding": 1}),
        (66, {"window": (1, 2), "dilation": 3, "groups": 2}),
        (3, {"window": 7, "stride": 2, "padding": 3}),
        (3, {"window": (8, 5), "stride": 4}),
    ],
    ids=str,
)
def test_convolutions_of_every_shape(precision, bands, fields):
    x = before_a_hole(images(2, bands, 11, 13))
    layer = L.ConvolutionLayer(bands=122, bias=False, precision=precision, **fields)
    layer = layer.initialized(0, x.shape[1:])
    variant = narrowest(BITS[precision] if bands > 3 else 16)
    assert any(f"int{variant.bits} conv".replace("int32 ", "") in step for step in steps(layer, x))
    exact, rounded = (layer.compile("reference", precision=p)(x) for p in ("Double", precision))
    if precision == "Half":  # no further from the truth than rounding to float16 is
        assert relative(layer.compile("cpu")(x), exact) <= 1.1 * relative(rounded, exact)
    else:  # the weights are the reference's, and the inputs have 8 bits
        assert relative(layer.compile("cpu")(x), rounded.astype(float)) < 0.01


@settings(max_examples=120)
@given(integers(0, 2**32))
@example(345)  # a pixel that is a few times smaller than the rest of its tile
def test_half_is_accurate_to_the_size_of_each_result_s_own_terms(seed):
    """Rounding to float16 three times could err by 1.5e-3 of that."""
    _, x, weight = case(seed)
    x, weight = (each * (100 / max(abs(each).max(), 100)) for each in (x, weight))
    exact, size = (
        convolution(f(weight)).compile("reference", precision="Double")(f(x))
        for f in (np.asarray, abs)
    )
    y = convolution(weight, precision="Half")(x)
    in_range = size < 6e4
    assert (abs(y - exact) <= 3e-3 * size + 6e-8)[in_range].all()
    assert (y[size == 0] == 0).all()


@pytest.mark.parametrize("precision", BITS)
def test_what_is_not_finite_reaches_only_its_own_sample(precision):
    layer, x = product(images(128, 600), precision), images(13, 600)
    plain = layer(x)
    x[1, 5], x[6, 599], x[7, 0], x[12] = np.nan, np.inf, -np.inf, 0
    y, expected = layer(x), layer.compile("reference")(x)
    for row in 1, 6, 7, 12:
        np.testing.assert_array_equal(y[row], expected[row])
    untouched = [0, 2, 3, 4, 5, 8, 9, 10, 11]
    np.testing.assert_array_equal(y[untouched], plain[untouched])


def test_a_huge_input_does_not_spoil_the_units_that_ignore_it():
    weight, x = images(128, 256), images(5, 256) / 100
    weight[::2, 7], x[:, 7] = 0, 3000
    assert_close(product(weight, "Half")(x)[:, ::2], (x @ weight[::2].T).astype(np.float16), 1e-3)


@pytest.mark.parametrize("precision", BITS)
def test_sums_cannot_overflow(precision):
    """Every term has one sign, and the operands are as large as their scales allow."""
    weight = RNG.uniform(0.99, 1, (128, 2048)).astype("f") / 2048
    x = np.float32([[1.0], [-300], [1e-3]]) * np.ones(2048, "f")
    y = product(weight, precision)(x)
    np.testing.assert_allclose(y, x @ weight.T, 5e-3)


@pytest.mark.parametrize("terms", [193, 200, 768, 1000])
def test_the_largest_input_and_weight_can_be_added_wherever_they_are(terms):
    """Pairs add an input to its neighbour's weight, and both may be all of their 2-norms."""
    peaks = 40 * np.eye(terms, dtype="f")
    weight, x = (images(terms, terms) / 4 + peaks for _ in range(2))
    for sign in 1, -1:
        layer = product(sign * weight, "Half")
        assert "int16" in steps(layer, x)[0] or narrowest(16).bits == 32
        assert_close(layer(x), (sign * x @ weight.T).astype(np.float16), 1e-3)


def test_channels_that_died_in_training_do_not_cost_a_layer_its_integers():
    weight, x = images(128, 256) / 16, images(9, 256)
    weight[:, :40] *= 1e-12
    weight[:9, 40:] *= 1e-17
    layer = product(weight, "Half")
    assert "int16" in steps(layer, x)[0] or narrowest(16).bits == 32
    assert_close(layer(x), (x @ weight.T).astype(np.float16), 1e-3)


def test_whole_weights_keep_exact_sums():
    weight, x = (RNG.integers(-3, 4, shape).astype("f") for shape in ((128, 256), (7, 256)))
    np.testing.assert_array_equal(product(weight, "Half")(x), x @ weight.T)


def test_stored_int8_weights_are_used_as_they_are():
    whole = RNG.integers(-127, 128, (128, 64)).astype(np.int8)
    whole[:, 0], scales = 127, RNG.uniform(1e-4, 1e-2, 128).astype("f")
    layer = product(whole.astype("f"), "Int8").replace(weight_scale=scales)
    x = RNG.integers(0, 256, (9, 64)).astype("f")
    x[:, 1] = 255  # so that the inputs are on the grid too
    assert_close(layer(x), (x @ whole.T * scales).astype(np.float16), 1e-3)


def test_a_cast_to_float16_is_never_skipped():
    casts = [L.CastLayer(dtype=name) for name in ("float16", "float32")]
    x = images(3, 40)
    np.testing.assert_array_equal(L.PipelineNetwork(layers=casts)(x), x.astype(np.float16))


def expansion(activation, bands, **fields):
    layers = [
        L.ConvolutionLayer(bands=bands, window=1, activation=activation),
        L.ConvolutionLayer(bands=bands, groups=bands, padding=1, **{"window": 3} | fields),
    ]
    return L.PipelineNetwork(layers=layers, precision="Half", output_precision="Float")


@pytest.mark.parametrize(("bands", "fields"), [(96, {}), (37, {"stride": 2})])
def test_a_depthwise_convolution_reads_float16_from_the_product_before_it(bands, fields):
    x = images(2, 24, 9, 11)
    x[1, 0, 4, 4] = np.nan
    model = expansion("ReLU", bands, **fields).initialized(0, x.shape[1:])
    assert any("convolution 1x1" in step and step.endswith("cast") for step in steps(model, x))
    y, expected = model.compile("cpu")(x), model.compile("reference")(x)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    assert relative(np.nan_to_num(y), np.nan_to_num(expected)) < 1e-3


@pytest.mark.parametrize(
    "product",
    [
        L.ConvolutionLayer(name="product", bands=32, window=3, dilation=6, padding=6),
        L.TransposedConvolutionLayer(name="product", bands=32, window=2, stride=2),
    ],
    ids=["dilated", "transposed"],
)
def test_a_convolution_in_parts_adds_its_residual_before_it_is_narrowed(product):
    x = images(2, 32, 10, 10)
    residual = images(*product.initialized(0, x.shape[1:])(x).shape)
    depthwise = L.ConvolutionLayer(name="depthwise", bands=32, groups=32, window=3)
    model = L.DAGNetwork(
        inputs=["x", "residual"],
        layers=[product, L.SumLayer(name="sum"), depthwise],
        links={"product": ["x"], "sum": ["product", "residual"]},
        precision="Half",
        output_precision="Float",
    ).initialized(0, [x.shape[1:], residual.shape[1:]])
    y, expected = (model.compile(device)(x, residual) for device in ("cpu", "reference"))
    assert relative(y, expected) < 1e-3


def test_squares_reach_a_depthwise_convolution_unrounded():
    x = 1000 * images(1, 24, 9, 11)
    model = expansion("Square", 32).initialized(0, x.shape[1:])
    assert (
        relative(model.compile("cpu")(x), model.compile("reference", precision="Double")(x)) < 2e-3
    )


def test_int8_keeps_winograd_s_tiles_though_rounding_makes_weights_zero():
    weight, x = RNG.standard_normal((64, 64, 3, 3), np.float32) ** 3, images(2, 64, 28, 28)
    layer = convolution(weight, precision="Int8")
    # Otherwise there are no int16 tiles, or the direct sum may be the faster.
    if narrowest(16).bits == 16 and narrowest(16).cost < 2.5 * narrowest(8).cost:
        assert any("int16 winograd" in step for step in steps(layer, x))
    assert relative(layer.compile("cpu")(x), layer.compile("reference")(x).astype(float)) < 0.01
