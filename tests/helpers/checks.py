"""Comparisons that several test files make."""

import numpy as np

# The published tolerances: the largest error, as a share of the largest value.
TOLERANCE = {"float64": 1e-11, "float32": 1e-4, "float16": 4e-3}


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


def assert_close(actual, expected, tolerance=None):
    """Same type and shape, NaN and infinities in the same places, and the rest within tolerance."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    tolerance = tolerance or TOLERANCE.get(expected.dtype.name, 0)  # integers are exact
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def results(run, inputs, **options):
    """Every array that a compiled layer gives: from a call, and from both halves of its vjp."""
    y, backward = run.vjp(*inputs, **options)
    rng = np.random.default_rng(2)
    gradients = backward(*(rng.normal(size=each.shape).astype(each.dtype) for each in outputs(y)))
    return outputs(run(*inputs, **options)) + outputs(y), [
        *gradients.inputs,
        *gradients.parameters.values(),
    ]


def assert_engines_agree(layer, inputs, device="cpu", **options):
    values, gradients = results(layer.compile(device), inputs, **options)
    expected_values, expected_gradients = results(layer.compile("reference"), inputs, **options)
    for actual, expected in zip(values, expected_values, strict=True):
        assert_close(actual, expected)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(actual, expected, TOLERANCE[values[0].dtype.name])
