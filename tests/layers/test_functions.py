"""Functions that are composed from primitives, against NumPy's own."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L

FUNCTIONS = {
    "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh,
    "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Round": np.rint, "Floor": np.floor, "Ceil": np.ceil,
}  # fmt: skip
every_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def awkward(dtype):
    """Every size of number, with many near 1, near ties and near where exp overflows."""
    info = np.finfo(dtype)
    near = np.geomspace(info.eps, 1, 50)
    sizes = [
        np.geomspace(info.tiny * 4, info.max / 2, 300), np.linspace(0, 8, 257), 1 - near, 1 + near,
        0.5 - near / 4, [np.log(info.max) + 0.5, 1 / info.eps - 0.5, info.max, np.inf, np.nan],
    ]  # fmt: skip
    return np.concatenate(sizes).astype(dtype) * np.array([[1], [-1]], dtype)


def assert_within_rounding(actual, function, *inputs):
    with np.errstate(all="ignore"):
        expected = function(*(x.astype(np.float64) for x in inputs)).astype(actual.dtype)
    info = np.finfo(actual.dtype)
    np.testing.assert_allclose(actual, expected, 4 * info.eps, info.tiny)


@every_float
@pytest.mark.parametrize("mode", FUNCTIONS)
def test_a_function_is_right_to_rounding_at_every_size(mode, dtype):
    x = awkward(dtype)
    assert_within_rounding(L.ActivationLayer(mode=mode).compile("reference")(x), FUNCTIONS[mode], x)


@every_float
def test_atan2_tells_zeros_and_infinities_apart(dtype):
    sizes = np.array([0, 1e-30, 0.3, 1, 2.5, 1e30, np.inf, np.nan], dtype)
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    assert_within_rounding(L.BinaryLayer(mode="Atan2").compile("reference")(y, x), np.arctan2, y, x)


def on_integers(layer, *inputs):
    ports = [L.Port(name=f"x{i}", dtype=x.dtype.name) for i, x in enumerate(inputs)]
    return layer.replace(signature=L.Signature(inputs=ports)).compile("reference")(*inputs)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "int64", "uint64"])
def test_bitwise_functions_keep_every_bit(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(least, most, 40, dtype)
    values = np.concatenate(
        [drawn, np.array([least, most], dtype), np.arange(-2, 66).astype(dtype)]
    )
    a, b = np.meshgrid(values, values)
    expected = {"And": a & b, "Or": a | b, "Xor": a ^ b, "ShiftLeft": a << b, "ShiftRight": a >> b}
    for mode, y in expected.items():
        np.testing.assert_array_equal(on_integers(L.BitwiseLayer(mode=mode), a, b), y, strict=True)
    np.testing.assert_array_equal(on_integers(L.BitwiseLayer(mode="Not"), a), ~a, strict=True)


def test_whole_powers_are_exact():
    cases = [
        (3, 39, 3**39), (-2, 63, -(2**63)), (0, 0, 1), (0, 64, 0), (-1, 1001, -1), (-1, 64, 1),
        (2, -1, 0), (-1, -3, -1), (-1, -2, 1), (1, -5, 1), *((-2, n, (-2) ** n) for n in range(63)),
    ]  # fmt: skip
    base, exponent, expected = np.array(cases).T
    actual = on_integers(L.BinaryLayer(mode="WholePower"), base, exponent)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("layer", [L.BitwiseLayer(), L.BinaryLayer(mode="WholePower")], ids=repr)
def test_floats_have_no_bits_to_work_on(layer):
    with pytest.raises(lb.ShapeError, match="needs integers, got float32"):
        layer.output_shape((1, 2), (1, 2))
