"""Normalisation and softmax."""

from functools import partial
from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.ops.graph import DType
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import arithmetic, normalization
from layerbook.serialization.building.operators.movement import reshaped, unsqueezed
from layerbook.serialization.building.operators.normalization import rescaled
from layerbook.serialization.building.operators.table import Unsupported
from layerbook.serialization.building.values import Operand, Variable, axis_in
from layerbook.serialization.pytorch.operators.table import aten, stored, typed
from layerbook.serialization.shorthand import compact

_STATISTICS = [Unsupported("the statistics of a normalisation")] * 2


@aten("batch_norm")
def batch_norm(
    builder: Builder,
    x: Variable,
    weight: Operand | None,
    bias: Operand | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Operand:
    if training:  # without running statistics, or to standardise a weight
        axes = compact([0, *range(2, x.ndim)])
        layer: L.Layer = L.LayerNormalizationLayer(axis=axes, epsilon=epsilon, affine=False)
        return rescaled(builder, builder.add(layer, x), weight, bias)
    if not (isinstance(mean, np.ndarray) and isinstance(variance, np.ndarray)):
        widened = arithmetic.add(builder, variance, np.array(epsilon, variance.dtype))
        scale = arithmetic.power(builder, widened, np.array(-0.5, variance.dtype))
        centred = rescaled(builder, x, None, arithmetic.activation("Negative", builder, mean))
        return rescaled(builder, rescaled(builder, centred, scale, None), weight, bias)
    weight = np.ones_like(mean) if weight is None else stored(builder, weight)
    bias = np.zeros_like(mean) if bias is None else stored(builder, bias)
    operands: Any = weight, bias, mean, variance
    settings: Any = {"epsilon": epsilon, "momentum": 1 - momentum, "output_count": 1}
    return normalization.batch_normalization(builder, x, *operands, **settings)


@aten("_native_batch_norm_legit_no_training")
def native_batch_norm(builder: Builder, x: Variable, *rest: Any) -> list[Any]:
    return [batch_norm(builder, x, *rest[:4], False, *rest[4:]), *_STATISTICS]


@aten("instance_norm")
def instance_norm(builder: Builder, x: Variable, *rest: Any) -> Operand:
    weight, bias, _, _, uses_own_statistics, _, epsilon, _ = rest
    if not uses_own_statistics:
        return batch_norm(builder, x, *rest)
    affine = (stored(builder, each) for each in (weight, bias))
    return normalization.instance_normalization(builder, x, *affine, epsilon=epsilon)


@aten("layer_norm")
def layer_norm(
    builder: Builder, x: Variable, shape: list[int], weight: Any, bias: Any, epsilon: float, *_: Any
) -> Operand:
    affine = (stored(builder, each) for each in (weight, bias))
    settings: Any = {"axis": -len(shape), "epsilon": epsilon}
    return builder.variable(normalization.layer_normalization(builder, x, *affine, **settings))


@aten("native_layer_norm")
def native_layer_norm(builder: Builder, x: Variable, *rest: Any) -> list[Any]:
    return [layer_norm(builder, x, *rest), *_STATISTICS]


@aten("rms_norm")
def rms_norm(
    builder: Builder, x: Variable, shape: list[int], weight: Any, epsilon: float | None
) -> Operand:
    if epsilon is None:
        epsilon = float(np.finfo(np.promote_types(x.dtype, np.float32)).eps)
    weight = stored(builder, weight)
    return normalization.rms_normalization(builder, x, weight, axis=-len(shape), epsilon=epsilon)


@aten("group_norm")
def group_norm(
    builder: Builder, x: Variable, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any
) -> Operand:
    affine = (stored(builder, each) for each in (weight, bias))
    return normalization.group_normalization(
        builder, x, *affine, num_groups=groups, epsilon=epsilon
    )


@aten("native_group_norm")
def native_group_norm(builder: Builder, x: Variable, *rest: Any) -> list[Any]:
    weight, bias, *_, groups, epsilon = rest
    return [group_norm(builder, x, groups, weight, bias, epsilon), *_STATISTICS]


def _softmax(mode: Any, builder: Builder, x: Operand, axis: int, *_: Any, out: DType) -> Operand:
    data = builder.variable(typed(builder, x if x.ndim else unsqueezed(builder, x, [0]), out))
    y = builder.add(L.SoftmaxLayer(mode=mode, axis=axis_in(data.ndim, axis)), data)
    return reshaped(builder, y, x.shape)


aten("softmax.int _softmax")(partial(_softmax, "Softmax"))
aten("log_softmax.int _log_softmax")(partial(_softmax, "Log"))
