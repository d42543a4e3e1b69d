"""Normalisation: batch, layer, RMS, instance, group, local response, and by a norm."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.onnx.reading.arithmetic import activated, add, multiply
from layerbook.serialization.onnx.reading.constants import stretched, whole_numbers
from layerbook.serialization.onnx.reading.draft import Draft, Flow, axis_in
from layerbook.serialization.onnx.reading.nodes import operator
from layerbook.serialization.shorthand import compact

_QUOTIENT = L.ProductLayer(mode="Quotient")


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
        mean, variance = np.asarray(values.mean(axes, float)), np.asarray(values.var(axes, float))
    layer = L.BatchNormalizationLayer(
        epsilon=epsilon,
        momentum=round(1 - momentum, 7),  # ONNX's is the share that the running values keep
        running_mean=draft.parameter(mean),
        running_var=draft.parameter(variance),
        affine=False,
    )
    if draft.is_learnt(weight) and draft.is_learnt(bias):
        weights = {"weight": draft.parameter(weight), "bias": draft.parameter(bias)}
        return draft.add(layer.replace(affine=True, **weights), x)
    # Fixed values other than 1 and 0 were learnt with these very statistics, which must then stay.
    frozen = not draft.is_learnt(weight) and bool((weight != 1).any())
    return rescaled(draft, draft.add(layer.replace(frozen=frozen), x), weight, bias)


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
        axis=-1 if len(axes) == 1 else tuple(axes), epsilon=epsilon, affine=False
    )
    if not draft.is_learnt(weight):
        return _affine(draft, draft.add(layer, x), weight, bias)
    learnt_bias = bias is not None and draft.is_learnt(bias) and draft.parameter(fitted(bias))
    layer = layer.replace(affine=True, weight=draft.parameter(fitted(weight)), bias=learnt_bias)
    return _affine(draft, draft.add(layer, x), None, None if learnt_bias else bias)


@operator("RMSNormalization")
def rms_normalization(
    draft: Draft,
    x: Flow,
    weight: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Flow:
    root = _root_mean_square(draft, x, range(axis_in(x.ndim, axis), x.ndim), epsilon)
    return _affine(draft, draft.add(_QUOTIENT, x, root), weight, None)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(draft: Draft, x: Flow, *, axes: list[int] | None = None) -> Flow:
    along = sorted({axis_in(x.ndim, axis) for axis in whole_numbers(axes or [0, 2, 3])})
    centred = _centred(draft, x, along)
    deviation = activated(draft, "Linear", _root_mean_square(draft, centred, along, 0), offset=1e-9)
    return draft.add(_QUOTIENT, centred, deviation)


@operator("LpNormalization")
def lp_normalization(draft: Draft, x: Flow, *, axis: int = -1, p: Literal[1, 2] = 2) -> Flow:
    terms = activated(draft, "Abs" if p == 1 else "Square", x)
    total = draft.add(L.ReductionLayer(axis=axis_in(x.ndim, axis)), terms)
    divisor = draft.add(L.SelectLayer(), total, total, draft.flow(np.ones((), x.dtype)))  # not 0
    return draft.add(_QUOTIENT, x, divisor if p == 1 else activated(draft, "Sqrt", divisor))


def _centred(draft: Draft, x: Flow, axes: Sequence[int]) -> Flow:
    mean = draft.add(L.ReductionLayer(mode="Avg", axis=compact(axes)), x)
    return draft.add(L.SumLayer(factors=(1, -1)), x, mean)


def _root_mean_square(draft: Draft, x: Flow, axes: Sequence[int], epsilon: float) -> Flow:
    average = L.ReductionLayer(mode="Avg", axis=compact(axes))
    mean = draft.add(average, activated(draft, "Square", x))
    shifted = activated(draft, "Linear", mean, offset=epsilon) if epsilon else mean
    return activated(draft, "Sqrt", shifted)


def _standardized(draft: Draft, x: Flow, epsilon: float) -> Flow:
    label, draft.label = draft.label, ""  # the module's name is kept for the layer with its weight
    centred = _centred(draft, x, axes := range(2, x.ndim))
    y = draft.add(_QUOTIENT, centred, _root_mean_square(draft, centred, axes, epsilon))
    draft.label = label
    return y


def _affine(draft: Draft, x: Flow, weight: Array | None, bias: Array | None) -> Flow:
    """x * weight + bias. A 1 or a 0 is left out only if it is no weight."""
    for step, operand, neutral in (multiply, weight, 1), (add, bias, 0):
        if operand is not None and (draft.is_learnt(operand) or (operand != neutral).any()):
            x = draft.flow(step(draft, x, operand))
    return x


def rescaled(draft: Draft, x: Flow, weight: Array | None, bias: Array | None) -> Flow:
    """x * weight + bias, where those have a value for each band."""
    shape = -1, *[1] * (x.ndim - 2)
    weight, bias = (None if each is None else each.reshape(shape) for each in (weight, bias))
    return _affine(draft, x, weight, bias)


@operator("InstanceNormalization")
def instance_normalization(
    draft: Draft, x: Flow, weight: Array, bias: Array, *, epsilon: float = 1e-5
) -> Flow:
    return rescaled(draft, _standardized(draft, x, epsilon), weight, bias)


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
    return rescaled(draft, y, weight, bias)


@operator("LRN")
def local_response_normalization(
    draft: Draft, x: Flow, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Flow:
    layer = L.LocalResponseNormalizationLayer(window=size, scale=alpha, exponent=beta, offset=bias)
    return draft.add(layer, x)
