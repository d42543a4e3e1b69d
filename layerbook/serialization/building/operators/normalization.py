"""Normalisation: batch, layer, RMS, instance, group, local response, and by a norm."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.ops.types import FLOAT, accumulator, promoted
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import activated, add, multiply
from layerbook.serialization.building.operators.constants import broadcast, stretched
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable, axis_in, integers, is_fixed
from layerbook.serialization.shorthand import compact
from layerbook.tensor import Tensor

_QUOTIENT = L.ProductLayer(mode="Quotient")


@operator("BatchNormalization")
def batch_normalization(
    builder: Builder,
    x: Variable,
    weight: Operand,
    bias: Operand,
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
    learnt = [a for a in (weight, bias) if isinstance(a, np.ndarray) and builder.is_learnt(a)]
    if len(learnt) == 2:
        weights = dict(zip(("weight", "bias"), map(builder.parameter, learnt)))
        return builder.add(layer.replace(affine=True, **weights), x)
    # Fixed values other than 1 and 0 were learnt with these very statistics, which must then stay.
    is_fixed_scale = isinstance(weight, np.ndarray) and not builder.is_learnt(weight)
    frozen = is_fixed_scale and bool(np.any(weight != 1))
    return rescaled(builder, builder.add(layer.replace(frozen=frozen), x), weight, bias)


@operator("LayerNormalization")
def layer_normalization(
    builder: Builder,
    x: Variable,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Any:
    """The result; or with a larger `output_count`, a list of it, the mean and 1 / the deviation."""
    axes = range(axis_in(x.ndim, axis), x.ndim)
    layer = L.LayerNormalizationLayer(axis=_from_end(axes), epsilon=epsilon, affine=False)
    y = _normalized(builder, layer, x, axes, weight, bias)
    if output_count == 1:
        return y
    x = builder.cast(x, accumulator(x.dtype))
    mean = builder.add(L.ReductionLayer(mode="Avg", axis=compact(axes)), x)
    deviation = _root_mean_square(builder, _centred(builder, x, axes), axes, epsilon)
    statistics = mean, activated(builder, "Reciprocal", deviation)
    return [y, *(builder.cast(each, FLOAT) for each in statistics)]


@operator("RMSNormalization")
def rms_normalization(
    builder: Builder,
    x: Variable,
    weight: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    axes = range(axis_in(x.ndim, axis), x.ndim)
    layer = L.RMSNormalizationLayer(axis=_from_end(axes), epsilon=epsilon, affine=False)
    x = x if weight is None else builder.cast(x, promoted(x.dtype, weight.dtype))
    y = _normalized(builder, layer, x, axes, weight, None)
    return y if weight is None else builder.cast(y, weight.dtype)


def _from_end(axes: range) -> int | tuple[int, ...]:
    return -1 if len(axes) == 1 else tuple(axes)


def _normalized(
    builder: Builder,
    layer: L.Layer,
    x: Variable,
    axes: range,
    weight: Operand | None,
    bias: Operand | None,
) -> Variable:
    """layer(x) * weight + bias, where those two end with `axes`. Learnt ones join the layer."""

    def as_parameter(values: Operand | None) -> Tensor | None:
        if not (isinstance(values, np.ndarray) and builder.is_learnt(values)):
            return None
        own = (*[1] * x.ndim, *values.shape)[-len(axes) :]
        # A free length can only be the weight's.
        shape = [x.shape[a] if is_fixed(x.shape[a]) else n for a, n in zip(axes, own)]
        fits = prod(own) == values.size and all(
            n > 1 or is_fixed(x.shape[a]) for a, n in zip(axes, own)
        )
        return builder.parameter(stretched(values.reshape(own), shape)) if fits else None

    if (scale := as_parameter(weight)) is not None:
        layer, weight = layer.replace(affine=True, weight=scale), None
        if (shift := as_parameter(bias)) is not None:
            layer, bias = layer.replace(bias=shift), None
    y = builder.add(layer, x)
    return (
        rescaled(builder, y, weight, bias)
        if axes.stop < x.ndim
        else _affine(builder, y, weight, bias)
    )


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


def _affine(
    builder: Builder, x: Variable, weight: Operand | None, bias: Operand | None
) -> Variable:
    """x * weight + bias. A 1 or a 0 is left out only if it is no weight."""
    for step, operand, neutral in (multiply, weight, 1), (add, bias, 0):
        is_constant = isinstance(operand, np.ndarray) and not builder.is_learnt(operand)
        if operand is not None and not (is_constant and np.all(operand == neutral)):
            x = builder.variable(step(builder, x, operand))
    return x


def rescaled(
    builder: Builder, x: Variable, weight: Operand | None, bias: Operand | None
) -> Variable:
    """x * weight + bias, where those have a value for each channel."""
    ones = [1] * (x.ndim - 2)
    weight, bias = (
        None if each is None else reshaped(builder, each, (prod(each.shape), *ones))
        for each in (weight, bias)
    )
    return _affine(builder, x, weight, bias)


@operator("InstanceNormalization")
def instance_normalization(
    builder: Builder,
    x: Variable,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    epsilon: float = 1e-5,
) -> Variable:
    layer = L.InstanceNormalizationLayer(epsilon=epsilon, affine=False)
    return _normalized(builder, layer, x, range(1, 2), weight, bias)


@operator("GroupNormalization")
def group_normalization(
    builder: Builder,
    x: Variable,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    def per_channel(values: Operand | None) -> Operand | None:
        """Before opset 21, there is one value for each group."""
        if values is None or values.shape != (num_groups,) or x.shape[1] == num_groups:
            return values
        column = reshaped(builder, values, (num_groups, 1))
        spread = broadcast(builder, column, (num_groups, x.shape[1] // num_groups))
        return reshaped(builder, spread, x.shape[1:2])

    layer = L.GroupNormalizationLayer(groups=num_groups, epsilon=epsilon, affine=False)
    return _normalized(builder, layer, x, range(1, 2), per_channel(weight), per_channel(bias))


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
