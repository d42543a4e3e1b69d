"""Batch, layer, instance, group and local response normalisation."""

from typing import Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.onnx.reading.arithmetic import activated
from layerbook.serialization.onnx.reading.constants import stretched
from layerbook.serialization.onnx.reading.draft import Draft, Flow, axis_in
from layerbook.serialization.onnx.reading.nodes import operator
from layerbook.serialization.shorthand import compact


@operator("BatchNormalization")
def batch_normalization(
    draft: Draft,
    x: Flow,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
    output_count: int,
) -> Flow:
    if training_mode or output_count > 1:  # which is how old opsets say so
        if not isinstance(x.layer, L.ConstantLayer):
            raise FormatError("training mode is not supported")
        # On a constant, this is how PyTorch writes weight standardisation.
        axes, values = (0, *range(2, x.ndim)), x.layer.value.array
        mean, variance = np.asarray(values.mean(axes)), np.asarray(values.var(axes))
    layer = L.BatchNormalizationLayer(
        epsilon=epsilon,
        momentum=round(1 - momentum, 7),  # ONNX's is the share that the running values keep
        weight=draft.parameter(weight),
        bias=draft.parameter(bias),
        running_mean=draft.parameter(mean),
        running_var=draft.parameter(variance),
    )
    return draft.add(layer, x)


@operator("LayerNormalization")
def layer_normalization(
    draft: Draft,
    x: Flow,
    weight: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Flow:
    axes = range(axis_in(x.ndim, axis), x.ndim)
    shape = draft.shapes(x)[0][axes.start :]

    def fitted(values: Array) -> Array:
        return stretched(values.reshape(values.shape[-len(axes) :]), shape)

    layer = L.LayerNormalizationLayer(
        axis=-1 if len(axes) == 1 else tuple(axes),
        epsilon=epsilon,
        weight=draft.parameter(fitted(weight)),
        bias=bias is not None and draft.parameter(fitted(bias)),
    )
    return draft.add(layer, x)


def _standardized(draft: Draft, x: Flow, epsilon: float) -> Flow:
    average = L.ReductionLayer(mode="Avg", axis=compact(range(2, x.ndim)))
    centred = draft.add(L.SumLayer(factors=(1, -1)), x, draft.add(average, x))
    variance = draft.add(average, activated(draft, "Square", centred))
    deviation = activated(draft, "Sqrt", activated(draft, "Linear", variance, offset=epsilon))
    return draft.add(L.ProductLayer(mode="Quotient"), centred, deviation)


def _rescaled(draft: Draft, x: Flow, weight: Array, bias: Array) -> Flow:
    y = draft.add(L.ScaleLayer(weight=draft.parameter(weight)), x)
    return draft.add(L.BiasLayer(bias=draft.parameter(bias)), y)


@operator("InstanceNormalization")
def instance_normalization(
    draft: Draft, x: Flow, weight: Array, bias: Array, *, epsilon: float = 1e-5
) -> Flow:
    y = _standardized(draft, x, epsilon)
    plain = (weight == 1).all() and not bias.any()  # as inside PyTorch's group normalisation
    return y if plain else _rescaled(draft, y, weight, bias)


@operator("GroupNormalization")
def group_normalization(
    draft: Draft,
    x: Flow,
    weight: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Flow:
    groups = draft.add(L.ReshapeLayer(shape=(0, num_groups, -1)), x)
    y = draft.add(L.ReshapeLayer(shape=(0,) * x.ndim), _standardized(draft, groups, epsilon), x)
    return _rescaled(draft, y, weight, bias)


@operator("LRN")
def local_response_normalization(
    draft: Draft, x: Flow, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Flow:
    layer = L.LocalResponseNormalizationLayer(window=size, scale=alpha, exponent=beta, offset=bias)
    return draft.add(layer, x)
