"""On sparse, flat, pruned and badly scaled data, Float is as right as PyTorch's float32."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

from layerbook import layers as L
from tests.helpers.cpu import case, convolution

torch = pytest.importorskip("torch")
F = torch.nn.functional
seeds = given(integers(0, 2**32))


def convolve(x, weight):
    return F.conv2d(x, weight, padding=weight.shape[-1] // 2)


def doubles(*arrays):
    return [torch.tensor(array, dtype=torch.float64) for array in arrays]


@settings(max_examples=120)
@seeds
def test_each_result_is_accurate_to_the_size_of_its_own_terms(seed):
    """So a window of zeros gives 0, forward and backward."""
    _, x, weight = case(seed)
    layer, turned = convolution(weight), weight.swapaxes(0, 1)[..., ::-1, ::-1].copy()
    for y, w in (layer(x), weight), (layer.vjp(x)[1](x).inputs[0], turned):
        exact, size = convolve(*doubles(x, w)), convolve(*doubles(abs(x), abs(w)))
        assert (abs(y - exact.numpy()) <= 2e-5 * size.numpy()).all()


def unpooled(y):
    return F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2, output_size=y.shape)


def after(*layers, **links):
    return lambda first: L.DAGNetwork(layers=[first, *layers], links=links)


# Each makes a network from its first layer, and has the same function in PyTorch.
ENDINGS = {
    "ReLU": (after(L.ActivationLayer(mode="ReLU")), F.relu),
    "root": (after(L.ActivationLayer(mode="Sqrt")), torch.sqrt),
    "quotient": (
        after(
            L.ActivationLayer(name="under", mode="Linear", offset=1e-9),
            L.ProductLayer(name="ratio", mode="Quotient"),
            ratio=["0", "under"],
        ),
        lambda y: y / (y + 1e-9),
    ),
    "maximum": (after(L.PoolingLayer(window=3, stride=2)), lambda y: F.max_pool2d(y, 3, 2)),
    "band maximum": (after(L.BandReducerLayer()), lambda y: F.adaptive_max_pool2d(y, 1)),
    "unpooling": (
        after(L.PoolingLayer(name="pool"), L.UnpoolingLayer(name="up"), up=["pool", "0"]),
        unpooled,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
@settings(max_examples=25)
@seeds
def test_what_follows_a_convolution_is_as_right_as_in_pytorch(ending, seed):
    rng, x, weight = case(seed)
    network, function = ENDINGS[ending]
    weight = abs(weight) if ending in ("root", "quotient") else weight
    model = network(convolution(weight))
    y, backward = model.vjp(x)
    dy = rng.normal(size=y.shape).astype("f")

    def in_pytorch(dtype):
        inputs = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in (x, weight)]
        output = function(convolve(*inputs))
        gradients = torch.autograd.grad(output, inputs, torch.tensor(dy, dtype=dtype))
        return [each.detach().numpy() for each in (output, output, *gradients)]

    gradients = backward(dy)
    ours = model(x), y, *gradients.inputs, *gradients.parameters.values()
    # A root's gradient is infinite at 0, and the quotient's is all rounding error in float32.
    for actual, single, exact in zip(
        ours[: 2 if ending in ("root", "quotient") else 4],
        *map(in_pytorch, (torch.float32, torch.float64)),
    ):
        allowed = 2e-5 * abs(exact).max() + 2 * abs(single - exact).max()
        assert abs(actual - exact).max() <= allowed


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(("bands", "side"), [(32, 3), (130, 1)])
def test_a_flat_image_gives_flat_results_and_gradients(device, bands, side):
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(bands, 1, 1)).astype("f"), (2, 1, 21, 23))
    layer = convolution(rng.normal(size=(bands, bands, side, side)).astype("f")).compile(device)
    for y in layer(x), layer.vjp(x)[1](x).inputs[0]:
        assert (y[..., 1:-1, 1:-1] == y[:1, :, 1:2, 1:2]).all()


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_equal_rows_and_equal_units_tie(device):
    x, unit = np.random.default_rng(0).normal(size=(2, 300)).astype("f")
    layer = L.FullyConnectedLayer(outputs=37, weight=np.tile(unit, (37, 1)))
    assert len(np.unique(layer.compile(device)(np.tile(x, (23, 1))))) == 1
