"""Normalisation: batch, layer, RMS, instance, group, local response, and by a norm."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import activated, add, multiply
from layerbook.serialization.building.operators.constants import stretched
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Variable, axis_in, integers, is_fixed
from layerbook.serialization.shorthand import compact

_QUOTIENT = L.ProductLayer(mode="Quotient")


@operator("BatchNormalization")
def batch_normalization(
    builder: Builder,
    x: Variable,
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
) -> Variable:
    if training_mode or output_count > 1:  # which is how old opsets say so
        if not isinstance(x.layer, L.ConstantLayer):
            raise FormatError("training mode is not supported")
        # On a constant, this is how PyTorch writes weight standardisation.
        axes, values = (0, *range(2, x.ndim)), x.layer.value.array
        mean, variance = np.asarray(values.mean(axes, float)), np.asarray(values.var(axes, float))
    layer = L.BatchNormalizationLayer(
        epsilon=epsilon,
        momentum=round(1 - momentum, 7),  # ONNX's is the share that the running values keep
        running_mean=builder.parameter(mean),
        running_var=builder.parameter(variance),
        affine=False,
    )
    if builder.is_learnt(weight) and builder.is_learnt(bias):
        weights = {"weight": builder.parameter(weight), "bias": builder.parameter(bias)}
        return builder.add(layer.replace(affine=True, **weights), x)
    # Fixed values other than 1 and 0 were learnt with these very statistics, which must then stay.
    frozen = not builder.is_learnt(weight) and bool((weight != 1).any())
    return rescaled(builder, builder.add(layer.replace(frozen=frozen), x), weight, bias)


@operator("LayerNormalization")
def layer_normalization(
    builder: Builder,
    x: Variable,
    weight: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    axes = range(axis_in(x.ndim, axis), x.ndim)
    own = (*[1] * x.ndim, *weight.shape)[-len(axes) :]  # a free length can only be the weight's
    shape = [n if is_fixed(n) else m for n, m in zip(x.shape[axes.start :], own)]

    def fitted(values: Array) -> Array:
        return stretched(values.reshape(values.shape[-len(axes) :]), shape)

    layer = L.LayerNormalizationLayer(
        axis=-1 if len(axes) == 1 else tuple(axes), epsilon=epsilon, affine=False
    )
    if not builder.is_learnt(weight):
        return _affine(builder, builder.add(layer, x), weight, bias)
    learnt_bias = bias is not None and builder.is_learnt(bias) and builder.parameter(fitted(bias))
    layer = layer.replace(affine=True, weight=builder.parameter(fitted(weight)), bias=learnt_bias)
    return _affine(builder, builder.add(layer, x), None, None if learnt_bias else bias)


@operator("RMSNormalization")
def rms_normalization(
    builder: Builder,
    x: Variable,
    weight: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    root = _root_mean_square(builder, x, range(axis_in(x.ndim, axis), x.ndim), epsilon)
    return _affine(builder, builder.add(_QUOTIENT, x, root), weight, None)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    builder: Builder, x: Variable, *, axes: list[int] | None = None
) -> Variable:
    along = sorted({axis_in(x.ndim, axis) for axis in integers(axes or [0, 2, 3])})
    centred = _centred(builder, x, along)
    deviation = activated(
        builder, "Linear", _root_mean_square(builder, centred, along, 0), offset=1e-9
    )
    return builder.add(_QUOTIENT, centred, deviation)


@operator("LpNormalization")
def lp_normalization(
    builder: Builder, x: Variable, *, axis: int = -1, p: Literal[1, 2] = 2
) -> Variable:
    terms = activated(builder, "Abs" if p == 1 else "Square", x)
    total = builder.add(L.ReductionLayer(axis=axis_in(x.ndim, axis)), terms)
    divisor = builder.add(
        L.SelectLayer(), total, total, builder.variable(np.ones((), x.dtype))
    )  # not 0
    return builder.add(_QUOTIENT, x, divisor if p == 1 else activated(builder, "Sqrt", divisor))


def _centred(builder: Builder, x: Variable, axes: Sequence[int]) -> Variable:
    mean = builder.add(L.ReductionLayer(mode="Avg", axis=compact(axes)), x)
    return builder.add(L.SumLayer(factors=(1, -1)), x, mean)


def _root_mean_square(
    builder: Builder, x: Variable, axes: Sequence[int], epsilon: float
) -> Variable:
    average = L.ReductionLayer(mode="Avg", axis=compact(axes))
    mean = builder.add(average, activated(builder, "Square", x))
    shifted = activated(builder, "Linear", mean, offset=epsilon) if epsilon else mean
    return activated(builder, "Sqrt", shifted)


def _standardized(builder: Builder, x: Variable, epsilon: float) -> Variable:
    label, builder.label = (
        builder.label,
        "",
    )  # the module's name is kept for the layer with its weight
    centred = _centred(builder, x, axes := range(2, x.ndim))
    y = builder.add(_QUOTIENT, centred, _root_mean_square(builder, centred, axes, epsilon))
    builder.label = label
    return y


def _affine(builder: Builder, x: Variable, weight: Array | None, bias: Array | None) -> Variable:
    """x * weight + bias. A 1 or a 0 is left out only if it is no weight."""
    for step, operand, neutral in (multiply, weight, 1), (add, bias, 0):
        if operand is not None and (builder.is_learnt(operand) or (operand != neutral).any()):
            x = builder.variable(step(builder, x, operand))
    return x


def rescaled(builder: Builder, x: Variable, weight: Array | None, bias: Array | None) -> Variable:
    """x * weight + bias, where those have a value for each channel."""
    shape = -1, *[1] * (x.ndim - 2)
    weight, bias = (None if each is None else each.reshape(shape) for each in (weight, bias))
    return _affine(builder, x, weight, bias)


@operator("InstanceNormalization")
def instance_normalization(
    builder: Builder, x: Variable, weight: Array, bias: Array, *, epsilon: float = 1e-5
) -> Variable:
    return rescaled(builder, _standardized(builder, x, epsilon), weight, bias)


@operator("GroupNormalization")
def group_normalization(
    builder: Builder,
    x: Variable,
    weight: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    groups = builder.add(L.ReshapeLayer(shape=(0, num_groups, -1)), x)
    y = builder.add(L.ReshapeLayer(shape=(0,) * x.ndim), _standardized(builder, groups, epsilon), x)
    return rescaled(builder, y, weight, bias)


@operator("LRN")
def local_response_normalization(
    builder: Builder,
    x: Variable,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Variable:
    layer = L.LocalResponseNormalizationLayer(window=size, scale=alpha, exponent=beta, offset=bias)
    return builder.add(layer, x)
