"""Layers that between them reach every kernel and every branch of one, on small inputs."""

import numpy as np

from layerbook import Layer, Trainer, ops
from layerbook import layers as L
from layerbook.engines.gpu.scan import Repeat
from layerbook.ops.graph import constant
from layerbook.ops.indexing import Gather
from layerbook.ops.types import BOOL, INT64
from layerbook.program import Call
from tests.cases.case import Case, Fixed
from tests.cases.indexing import top_k
from tests.helpers.checks import TOLERANCE, assert_close, assert_engines_agree

DTYPES = {"Double": np.float64, "Float": np.float32, "Half": np.float16}
IMAGES = (2, 3, 5, 6)


class Gathering(Layer):
    """No window bounds its positions, so its gradient needs the general scatter."""

    def lower(self, scope, x):
        indices = constant(np.int32([[[3, -1, 3, 5, -6, 2**31 - 1]]]))  # some are out of range
        return Gather(2, 0)(x, indices)  # unchecked, so that the kernels meet them


class InIntegers(Layer):
    """Casts, divides and reduces in integers of each width."""

    def lower(self, scope, x):
        total = ops.cast(ops.cast(x, BOOL), INT64)
        for name in "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64":
            n = ops.cast(x * 20, np.dtype(name))
            total += ops.cast(ops.truncate_divide(n * n, ops.fmod(n, 5)), INT64)
        return ops.reduce("Sum", ops.reduce("Max", total, 2), 1)


SAMPLES = {
    "integers": Case(InIntegers(), (2, 3, 5)),
    "max": Case(L.PoolingLayer(window=3, stride=2, padding=1), IMAGES),
    "full windows": Case(L.PoolingLayer(mode="Sum"), IMAGES),
    "max abs": Case(L.PoolingLayer(mode="MaxAbs", window=4, stride=3), (2, 2, 11)),
    "average": Case(L.PoolingLayer(mode="Avg", window=(2, 4), stride=1, padding=1), IMAGES),
    "weighted": Case(L.ResizeLayer(mode="Linear", size=(7, 4)), IMAGES),
    "stochastic": Case(L.StochasticPoolingLayer(depool=True), IMAGES, training=True),
    "regions": Case(L.FractionalMaxPoolingLayer(output_size=(3, 4)), IMAGES, training=True),
    "anywhere": Case(Gathering(), (2, 3, 5)),
    "sorting": Case(top_k(k=3), (2, 11)),
    "overwrite": Case(L.UnpoolingLayer(window=3, stride=1), (2, 3, 3, 4), IMAGES),
    "long rows": Case(L.BandReducerLayer(mode="Avg"), (1, 2, 300)),
    "long columns": Case(L.MeanPoolingLayer(axis=0), (70, 3)),
    "tiles": Case(L.ConvolutionLayer(bands=9, window=2, stride=2, padding=1), (1, 8, 4, 5)),
    "thin": Case(L.ConvolutionLayer(bands=4, groups=2, window=3, dilation=2, padding=3), (2, 2, 9)),
    "parts": Case(L.FullyConnectedLayer(outputs=3, activation="Tanh"), (2, 300)),
    "attention": Case(
        L.AttentionLayer(mode="Separate", heads=None, mask="Keys", bias=True, causal=True, cap=3.0),
        (1, 1, 5, 4),
        (1, 1, 19, 4),
        (1, 1, 19, 3),
        Fixed([[0] + [1] * 18]),
        (1, 1, 5, 19),
    ),
}


def channels_last(layer, shape, **options):
    layers = [L.TransposeLayer(axes=(0, 3, 1, 2)), layer]
    return Case(L.PipelineNetwork(layers=layers), shape, **options)


# With the `small_vectors` fixture, these reach each way in which a kernel takes lanes.
PADDED_MAX = L.PoolingLayer(window=3, stride=2, padding=1)
VECTOR_SAMPLES = {
    "elementwise": Case(L.SumLayer(), (2, 3, 8), (2, 3, 1), (1, 1, 8)),
    "along rows": Case(PADDED_MAX, (1, 2, 3, 16)),
    "across channels": channels_last(PADDED_MAX, (1, 3, 4, 8)),
    "drawn": channels_last(L.StochasticPoolingLayer(), (1, 2, 3, 8), training=True),
    "own windows": Case(L.ResizeLayer(mode="Linear", size=(2, 8)), (1, 2, 3, 5)),
    "reduced lanes": Case(L.BandReducerLayer(mode="Avg"), (1, 3, 4, 8)),
    "kept lanes": channels_last(L.BandReducerLayer(mode="Avg"), (2, 3, 3, 8)),
}


def check(case, precision, device):
    layer = case.layer.replace(precision=precision, alpha=-1.5)
    assert_engines_agree(layer, case.inputs(DTYPES[precision]), device, **case.options)


def plans(run, *inputs, training=False, gradients=False):
    kinds = tuple((x.shape, x.dtype) for x in inputs)
    prepared = run.prepared(Call(kinds, training, gradients=gradients))
    return [prepared.forward, *[prepared.backward] * gradients]


def launches(steps):
    """Our kernels among these steps, with those inside loops."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from launches(step.body)
        elif hasattr(step, "source"):
            yield step


def step_names(run, *inputs, **options):
    return [step.name for plan in plans(run, *inputs, **options) for step in plan.steps]


def small_network():
    """Long enough to have a stretch of steps to replay."""
    convolution = L.ConvolutionLayer(bands=4, window=3, padding=1, activation="ReLU")
    layers = [
        convolution,
        L.PoolingLayer(),
        convolution,
        convolution,
        L.BandReducerLayer(mode="Avg"),
    ]
    return Case(L.PipelineNetwork(layers=layers), (2, 3, 6, 8)).layer


BATCH = np.random.default_rng(0).normal(size=(4, 2, 4, 4)).astype(np.float32), np.arange(4) % 3


def trainer(device, precision="Float"):
    """With every part of an update: Adam's moments, clipping, decay and running statistics."""
    layers = [
        L.ConvolutionLayer(bands=2, window=3, padding=1, bias=False),
        L.BatchNormalizationLayer(),
        L.PoolingLayer(),
        L.DropoutLayer(),
        L.FullyConnectedLayer(outputs=3),
    ]
    model = Case(L.PipelineNetwork(layers=layers, precision=precision), BATCH[0].shape).layer
    return Trainer(model, learning_rate=0.02, weight_decay=0.1, clip_norm=0.5, device=device)


def assert_trains_alike(device, precision="Float"):
    ours, expected = trainer(device, precision), trainer("reference", precision)
    tolerance = TOLERANCE[np.dtype(DTYPES[precision]).name]
    for _ in range(2):
        np.testing.assert_allclose(ours.step(*BATCH), expected.step(*BATCH), tolerance)
    weights = ours.weights()
    for key, values in expected.weights().items():
        assert_close(weights[key], values, tolerance)
    return ours
