"""The reference engine and the layers' conventions, judged by an outside implementation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import integers

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.strategies import each_axis, pick, whole

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
seeds = given(integers(0, 2**32))


def check(layer, twin, shape=(2, 4, 5, 6), **options):
    """`twin` takes the input, then the layer's weights in order."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, shape)
    shapes = {k: v.shape for k, v in layer.initialized(0, shape[1:]).parameters().items()}
    weights = {key: rng.uniform(0.1, 1, size) for key, size in shapes.items()}
    y, backward = layer.with_parameters(weights).compile("reference").vjp(x, **options)
    dy = rng.normal(size=y.shape)
    gradients = backward(dy)
    ours = [gradients.inputs[0], *gradients.parameters.values()]
    tensors = [
        torch.tensor(a, requires_grad=i < len(ours)) for i, a in enumerate([x, *weights.values()])
    ]
    expected = twin(*tensors)
    expected.backward(torch.tensor(dy))
    assert_close(y, expected.detach().numpy(), 1e-8)  # its softplus turns linear at 20
    for gradient, tensor in zip(ours, tensors):
        assert_close(gradient, tensor.grad.numpy(), 1e-7)  # its hard sigmoid's 1/6 is a float32


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *[(m, m.lower()) for m in ("ReLU", "ReLU6", "ELU", "SELU", "Sigmoid", "Tanh", "Softplus")],
        *[(m, m.lower()) for m in ("Softsign", "SiLU", "Mish", "GELU", "PReLU")],
        *[(m, m.lower()) for m in ("HardSigmoid", "HardSwish", "HardTanh")],
        ("LeakyReLU", "leaky_relu"),
    ],
)
def test_activations(mode, name):
    check(L.ActivationLayer(mode=mode), getattr(F, name))


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (L.ActivationLayer(mode="GELUTanh"), lambda x: F.gelu(x, approximate="tanh")),
        (L.SoftmaxLayer(), lambda x: x.softmax(1)),
        (L.SoftmaxLayer(mode="Log", axis=-1), lambda x: x.log_softmax(-1)),
        (L.FullyConnectedLayer(outputs=3), lambda x, w, b: F.linear(x.flatten(1), w, b)),
        (L.BatchNormalizationLayer(), lambda x, w, b, m, v: F.batch_norm(x, m, v, w, b)),
        (L.LayerNormalizationLayer(axis=(2, 3)), lambda x, w, b: F.layer_norm(x, (5, 6), w, b)),
        (
            L.LocalResponseNormalizationLayer(window=3, scale=0.1),
            lambda x: F.local_response_norm(x, 3, 0.1),
        ),
        (L.PoolingLayer(mode="Lp"), lambda x: F.lp_pool2d(x, 2, 2)),
        (L.GramianLayer(mode="Sum"), lambda x: torch.einsum("nahw,nbhw->nab", x, x)),
        (L.ReductionLayer(mode="Product", axis=1), lambda x: x.prod(1, keepdim=True)),
        (L.ResizeLayer(scale=1.7), lambda x: F.interpolate(x, scale_factor=1.7)),
        (
            L.ResizeLayer(mode="Linear", size=(9, 4)),
            lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_other_layers(layer, twin):
    check(layer, twin)


def test_batch_normalisation_in_training():
    twin = lambda x, w, b, *_: F.batch_norm(x, None, None, w, b, training=True)  # noqa: E731
    check(L.BatchNormalizationLayer(), twin, training=True)


def check_or_both_refuse(layer, twin, shape, **options):
    try:
        layer.output_shape(shape)
    except lb.ShapeError as error:
        if "nothing but padding" not in str(error):  # PyTorch answers those with -inf
            with pytest.raises(RuntimeError):
                twin(torch.zeros(shape, dtype=torch.float64))
    else:
        check(layer, twin, shape, **options)


@settings(max_examples=200)
@seeds
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    shape, window, stride = (
        (2, 2, *each_axis(rng, 2, 1, 12)),
        each_axis(rng, 2, 1, 5),
        each_axis(rng, 2, 1, 4),
    )
    padding, dilation = [whole(rng, 0, size // 2) for size in window], each_axis(rng, 2, 1, 2)
    ceil, counted, size = pick(rng, True, False), pick(rng, True, False), each_axis(rng, 2, 1, 14)
    fields = {"window": window, "stride": stride, "padding": padding, "ceil": ceil}
    for layer, twin in [
        (
            L.PoolingLayer(dilation=dilation, **fields),
            lambda x: F.max_pool2d(x, window, stride, padding, dilation, ceil),
        ),
        (
            L.PoolingLayer(mode="Avg", count_padding=counted, **fields),
            lambda x: F.avg_pool2d(x, window, stride, padding, ceil, counted),
        ),
        (L.AdaptivePoolingLayer(output_size=size), lambda x: F.adaptive_max_pool2d(x, size)),
        (
            L.AdaptivePoolingLayer(mode="Avg", output_size=size),
            lambda x: F.adaptive_avg_pool2d(x, size),
        ),
    ]:
        check_or_both_refuse(layer, twin, shape)


@settings(max_examples=100)
@seeds
def test_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups = whole(rng, 1, 2), pick(rng, 1, 2, 4)
    shape, window = (2, 4, *each_axis(rng, rank, 9, 12)), each_axis(rng, rank, 1, 4)
    ranges = {"stride": (1, 3), "padding": (0, 3), "dilation": (1, 2)}
    fields = {name: each_axis(rng, rank, *span) for name, span in ranges.items()} | {
        "groups": groups
    }
    twin = getattr(F, f"conv{rank}d")
    check(
        L.ConvolutionLayer(bands=8, window=window, **fields), lambda *a: twin(*a, **fields), shape
    )
    fields["output_padding"] = [whole(rng, 0, stride - 1) for stride in fields["stride"]]
    layer = L.TransposedConvolutionLayer(bands=8, window=window, **fields)
    check(layer, lambda *a: getattr(F, f"conv_transpose{rank}d")(*a, **fields), shape)


@settings(max_examples=100)
@seeds
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_fractional_pooling_picks_the_same_regions(device, seed):
    rng = np.random.default_rng(seed)
    plane, window, dtype = each_axis(rng, 2, 3, 90), each_axis(rng, 2, 1, 3), pick(rng, "f4", "f8")
    size = [whole(rng, 1, length - cells + 1) for length, cells in zip(plane, window)]
    x, samples = rng.normal(size=(2, 3, *plane)).astype(dtype), rng.random((2, 3, 2), dtype)
    layer = L.FractionalMaxPoolingLayer(name="pool", window=window, output_size=size)
    y = layer.compile(device)(x, training=True, draws={"pool": samples})
    expected = F.fractional_max_pool2d(
        torch.tensor(x), window, size, _random_samples=torch.tensor(samples)
    )
    np.testing.assert_array_equal(y, expected.numpy())


def test_cross_entropy():
    rng = np.random.default_rng(0)
    logits, classes = rng.normal(size=(3, 5, 4)), rng.integers(5, size=(3, 4))
    expected = F.cross_entropy(torch.tensor(logits), torch.tensor(classes), reduction="none")
    losses = L.LossLayer(mode="CrossEntropy").compile("reference")(logits, classes)
    assert_close(losses, expected.mean(1).numpy())
