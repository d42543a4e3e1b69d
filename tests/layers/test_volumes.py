"""3-D windows: against PyTorch, and what folding them into planes must keep."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.ops.windows import Sliding, down_and_across
from tests.helpers.checks import assert_close
from tests.helpers.cpu import steps
from tests.layers.test_against_pytorch import F, check, torch

VOLUMES = 2, 4, 5, 6, 7
PLACED = {"stride": (2, 1, 3), "padding": (1, 0, 1)}


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (
            L.ConvolutionLayer(bands=6, window=(2, 3, 2), dilation=2, groups=2, **PLACED),
            lambda *given: F.conv3d(*given, dilation=2, groups=2, **PLACED),
        ),
        (
            L.TransposedConvolutionLayer(bands=3, window=3, output_padding=(1, 0, 2), **PLACED),
            lambda *given: F.conv_transpose3d(*given, output_padding=(1, 0, 2), **PLACED),
        ),
        (
            L.PoolingLayer(window=3, ceil=True, **PLACED),
            lambda x: F.max_pool3d(x, 3, ceil_mode=True, **PLACED),
        ),
        (
            L.PoolingLayer(mode="Avg", window=3, ceil=True, count_padding=True, **PLACED),
            lambda x: F.avg_pool3d(x, 3, ceil_mode=True, **PLACED),
        ),
        (L.PoolingLayer(mode="Lp"), lambda x: F.lp_pool3d(x, 2, 2)),
        (L.BandReducerLayer(mode="Avg"), lambda x: F.adaptive_avg_pool3d(x, 1)),
        (L.AdaptivePoolingLayer(output_size=3), lambda x: F.adaptive_max_pool3d(x, 3)),
        (
            L.ResizeLayer(mode="Linear", size=(9, 4, 8)),
            lambda x: F.interpolate(x, (9, 4, 8), mode="trilinear"),
        ),
        (L.ResizeLayer(scale=2), lambda x: F.interpolate(x, scale_factor=2)),
        (L.PaddingLayer(mode="Reflect", padding=2), lambda x: F.pad(x, [2] * 6, "reflect")),
        (L.CropLayer(size=(3, 2, 5)), lambda x: x[..., 1:4, 2:4, 1:6]),
    ],
)
def test_agrees_with_pytorch(layer, twin):
    check(layer, twin, VOLUMES)


def test_fractional_pooling_takes_pytorchs_draws():
    x, draws = noise(*VOLUMES), np.random.default_rng(1).random((2, 4, 3), np.float32)
    layer = L.FractionalMaxPoolingLayer(name="pool", output_size=(3, 4, 5))
    expected = F.fractional_max_pool3d(
        torch.tensor(x), 2, (3, 4, 5), _random_samples=torch.tensor(draws)
    )
    y = layer.compile("cpu")(x, training=True, draws={"pool": draws})
    assert_close(y, expected.numpy())
    assert layer.output_shape(VOLUMES[1:]) == (4, 3, 4, 5)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_first_of_equal_maxima_wins_and_so_does_nan(device):
    x = noise(*VOLUMES).round()
    x[0, 0], x[1, :, 2, 3, 4] = -np.inf, np.nan
    values, indices = F.max_pool3d(torch.tensor(x), 3, return_indices=True, **PLACED)
    assert_close(L.PoolingLayer(window=3, **PLACED).compile(device)(x), values.numpy())
    found = L.ArgMaxPoolingLayer(window=3, **PLACED).compile(device)(x)
    np.testing.assert_array_equal(found, indices.numpy(), strict=True)


@pytest.mark.parametrize(("groups", "kernel"), [(1, "winograd"), (32, "depthwise")])
def test_wide_convolutions_take_the_fast_kernels_with_their_epilogue(groups, kernel):
    layer = L.ConvolutionLayer(bands=32, window=3, padding=1, groups=groups, activation="ReLU")
    x = noise(2, 32, 3, 12, 12)
    layer = layer.initialized(0, x.shape[1:])
    assert_close(layer.compile("cpu")(x), layer.compile("reference")(x))
    products = [step for step in steps(layer, x) if kernel in step]
    assert len(products) == 3 and products[-1].endswith("where")


def test_kernels_are_never_given_a_third_axis():
    with pytest.raises(TypeError, match="not 3-D"):
        down_and_across([Sliding(4, 2, 2, 2)] * 3)


def test_a_window_must_be_for_the_inputs_axes():
    with pytest.raises(lb.ShapeError, match=r"window \[2, 2\] is for 2 axes, the input has 3"):
        L.PoolingLayer(window=(2, 2)).output_shape(VOLUMES)
