"""QuantizationLayer against PyTorch's fake quantisation, and what it refuses."""

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook.layers import QuantizationLayer

torch = pytest.importorskip("torch", reason="needs PyTorch to compare with")


@pytest.mark.parametrize(("dtype", "least", "most"), [("int8", -128, 127), ("uint4", 0, 15)])
def test_values_and_gradients_are_those_of_pytorch(dtype, least, most):
    scale, zero_point = np.float32([0.5, 2**-6, 2]), np.int32([3, 0, 15])
    x = np.repeat(np.arange(-80, 80, 0.25, dtype=np.float32)[:, None], 3, 1)  # with many ties
    dy = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    layer = QuantizationLayer(dtype=dtype, scale=scale, zero_point=zero_point)
    y, backward = layer.compile("reference").vjp(x)
    given, *grid = map(torch.from_numpy, (x, scale, zero_point))
    expected = torch.fake_quantize_per_channel_affine(given.requires_grad_(), *grid, 1, least, most)
    expected.backward(torch.from_numpy(dy))
    np.testing.assert_array_equal(y, expected.detach().numpy(), strict=True)
    np.testing.assert_array_equal(backward(dy).inputs[0], given.grad.numpy(), strict=True)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_dynamic_range_may_be_empty_or_all_zero(device):
    run = QuantizationLayer(mode="DynamicFake").compile(device)
    for x in np.zeros((2, 3), np.float32), np.zeros((0, 3), np.float32):
        np.testing.assert_array_equal(run(x), x, strict=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"zero_point": -1}, "whole numbers that uint8 holds"),
        ({"zero_point": 0.5}, "whole numbers that uint8 holds"),
        ({"zero_point": [0, 8], "dtype": "int4"}, "whole numbers that int4 holds"),
        ({"scale": float("nan")}, "finite"),
        ({"scale": 0.5, "mode": "DynamicFake"}, "scale is for mode"),
    ],
)
def test_fields_that_make_no_sense_are_refused(fields, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        QuantizationLayer(**fields)


def test_scales_must_fit_the_input():
    with pytest.raises(lb.ShapeError, match=r"scale has shape \(2,\), but .* needs \(3,\)"):
        QuantizationLayer(scale=[1, 2]).output_shape((1, 3))
