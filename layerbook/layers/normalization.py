"""Batch, layer, RMS, group, instance and local response normalisation."""

from typing import Annotated, Self, TypeAlias

from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axes, Count, OptionalWeight, Weight
from layerbook.layers.lowering import Scope
from layerbook.ops import Value, normalization
from layerbook.ops.movement import axes_of, axis_of
from layerbook.tensor import Tensor

Epsilon: TypeAlias = Annotated[float, Field(ge=0)]
_AFFINE = "weight", "bias"


class _Normalizing(Layer):
    """A layer whose `affine` field says whether it has a weight and a bias."""

    @model_validator(mode="after")
    def _check_affine(self) -> Self:
        given = [field for field in _AFFINE if getattr(self, field, None) not in (None, False)]
        if given and not self.__dict__["affine"]:
            raise ValueError(f"{given[0]} needs affine to be true")
        return self

    def weight_fields(self) -> list[str]:
        fields = super().weight_fields()
        return [field for field in fields if self.__dict__["affine"] or field not in _AFFINE]

    def _weights(self, scope: Scope, x: Value, axes: tuple[int, ...]) -> list[Value]:
        """The weight and the bias that this layer has, with the lengths of these axes."""
        shape, first = tuple(x.shape[axis] for axis in axes), {"weight": 1.0, "bias": 0.0}
        return [scope.weight(field, shape, first[field]) for field in self.weight_fields()]


@register
class BatchNormalizationLayer(_Normalizing):
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, for each band.

    Training uses the batch's mean and variance, unless the layer is frozen, and `fit` moves the
    running ones towards them. Inference uses the running ones.
    """

    epsilon: Epsilon = 1e-5
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share that each batch has in the running mean and variance."""
    affine: bool = True
    """Whether there is a weight and a bias."""
    weight: Weight = None
    bias: Weight = None
    running_mean: Weight = None
    running_var: Weight = None

    def stated_shapes(self) -> dict[str, tuple[int | None, ...]]:
        held = {
            name: x for name in self.weight_fields() if isinstance(x := getattr(self, name), Tensor)
        }
        # All have one value for each band, so the odd one out is wrong.
        lengths = [x.shape[:1] for x in held.values()]
        return dict.fromkeys(held, max(lengths, key=lengths.count, default=()))

    def lower(self, scope: Scope, x: Value) -> Value:
        bands = (x.shape[axis_of(x, 1)],)
        weight, bias = ops.full(bands, 1, x.dtype), ops.full(bands, 0, x.dtype)
        if self.affine:
            weight, bias = scope.weight("weight", bands, 1.0), scope.weight("bias", bands)
        mean = scope.weight("running_mean", bands, trainable=False)
        variance = scope.weight("running_var", bands, 1.0, trainable=False)
        if scope.training and not scope.frozen and x.size:
            cells = x.size // bands[0]
            seen = normalization.moments(x, (0, *range(2, x.ndim)))
            seen_mean, seen_variance = (ops.reshape(moment, bands) for moment in seen)
            scope.update("running_mean", mean + self.momentum * (seen_mean - mean))
            if cells > 1:
                unbiased = seen_variance * (cells / (cells - 1))
                scope.update("running_var", variance + self.momentum * (unbiased - variance))
            mean, variance = seen_mean, seen_variance
        return normalization.BatchNormalization(self.epsilon)(x, weight, bias, mean, variance)


@register
class LayerNormalizationLayer(_Normalizing):
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, the moments taken along `axis`."""

    axis: Axes = -1
    """One axis or several. The weight and the bias have their lengths."""
    epsilon: Epsilon = 1e-5
    affine: bool = True
    """Whether there is a weight, and so may be a bias."""
    weight: Weight = None
    bias: OptionalWeight = None

    def lower(self, scope: Scope, x: Value) -> Value:
        axes = tuple(sorted(axes_of(x, self.axis)))
        weights = self._weights(scope, x, axes)
        return normalization.LayerNormalization(axes, self.epsilon)(x, *weights)


@register
class RMSNormalizationLayer(_Normalizing):
    """weight * x / sqrt(mean(x ** 2) + epsilon), the mean taken along `axis`."""

    axis: Axes = -1
    """One axis or several. The weight has their lengths."""
    epsilon: Epsilon = 1e-5
    affine: bool = True
    """Whether there is a weight."""
    weight: Weight = None

    def lower(self, scope: Scope, x: Value) -> Value:
        axes = tuple(sorted(axes_of(x, self.axis)))
        return normalization.RMSNormalization(axes, self.epsilon)(x, *self._weights(scope, x, axes))


class _NormalizingBands(_Normalizing):
    """A layer whose weight and bias have a value for each band."""

    epsilon: Epsilon = 1e-5
    affine: bool = True
    """Whether there is a weight, and so may be a bias."""
    weight: Weight = None
    bias: OptionalWeight = None

    def _in_groups(self, scope: Scope, x: Value, groups: int) -> Value:
        weights = self._weights(scope, x, (1,))
        return normalization.GroupNormalization(groups, self.epsilon)(x, *weights)


@register
class GroupNormalizationLayer(_NormalizingBands):
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, for each band.

    The moments are those of one sample's group of neighbouring bands (Wu and He, 2018).
    """

    groups: Count

    def lower(self, scope: Scope, x: Value) -> Value:
        if not dims.expect_equal((bands := x.shape[axis_of(x, 1)]) % self.groups, 0):
            raise ShapeError(f"cannot split {bands} bands into {self.groups} equal groups")
        return self._in_groups(scope, x, self.groups)


@register
class InstanceNormalizationLayer(_NormalizingBands):
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, for each band of each sample."""

    def lower(self, scope: Scope, x: Value) -> Value:
        if x.ndim < 3:
            raise ShapeError(f"needs an axis after the batch and the bands, got shape {x.shape}")
        return self._in_groups(scope, x, x.shape[1])


@register
class LocalResponseNormalizationLayer(Layer):
    """x / (offset + scale / window * S) ** exponent, where S sums x ** 2 over nearby bands.

    Those are the bands from (window - 1) // 2 before to window // 2 after, as in ONNX and cuDNN.
    """

    window: Count = 5
    scale: float = 1e-4
    exponent: float = 0.75
    offset: float = 1.0

    def lower(self, scope: Scope, x: Value) -> Value:
        if not all(dims.expect_at_least(n, 1) for n in x.shape[axis_of(x, 1) :]):
            raise ShapeError(f"needs at least one value in each sample, got shape {x.shape}")
        settings = self.window, self.scale, self.exponent, self.offset
        return normalization.LocalResponseNormalization(*settings)(x)
