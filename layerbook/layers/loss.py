"""Losses."""

from typing import Literal

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axis_of, with_length

_LEAST_PROBABILITY = 1e-12


@register
class LossLayer(Layer):
    """From a prediction and a target to one loss for each sample.

    MeanSquare averages (prediction - target) ** 2. CrossEntropy takes logits on axis 1, and
    ProbabilityCrossEntropy probabilities. Their target is probabilities of the same shape, or
    class indices with no axis 1; any later axes, such as an image's, are averaged.
    """

    mode: Literal["MeanSquare", "CrossEntropy", "ProbabilityCrossEntropy"] = "MeanSquare"

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, prediction: Value, target: Value) -> Value:
        axis_of(prediction, 0 if self.mode == "MeanSquare" else 1)
        if self.mode != "MeanSquare" and target.ndim == prediction.ndim - 1:
            target = _one_hot(scope, scope.widened(target), prediction.shape[1])
        if target.shape != prediction.shape:  # broadcasting (N, 1) with (N,) is never what is meant
            raise ShapeError(
                f"a prediction of shape {prediction.shape} needs a target to match, "
                f"got shape {target.shape}",
                conflict=[(a, b) for a, b in zip(prediction.shape, target.shape) if a != b],
            )
        losses = self._losses(prediction, scope.cast(target))
        return ops.reshape(ops.reduce("Avg", losses, range(1, losses.ndim)), losses.shape[:1])

    def _losses(self, prediction: Value, target: Value) -> Value:
        if self.mode == "MeanSquare":
            return (prediction - target) ** 2
        if self.mode == "CrossEntropy":
            logs = ops.log_softmax(prediction, 1)
        else:
            logs = ops.log(ops.maximum(prediction, _LEAST_PROBABILITY))
        # A class that is ruled out, with a logit of -inf, costs nothing unless it is the target.
        ruled_out = ops.equal(target, 0) * ops.equal(logs, float("-inf"))
        return ops.reduce("Sum", -target * ops.where(ruled_out, 0, logs), 1)


def _one_hot(scope: Scope, indices: Value, classes: int) -> Value:
    valid = ops.equal(ops.clip(ops.floor(indices), 0, classes - 1), indices)
    scope.require(valid, f"class indices must be whole numbers from 0 to {classes - 1}")
    indices = ops.reshape(indices, (indices.shape[0], 1, *indices.shape[1:]))
    each = ops.count(with_length((1,) * indices.ndim, 1, classes), indices.dtype)
    return ops.equal(indices, each)
