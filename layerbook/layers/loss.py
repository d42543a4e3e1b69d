"""Losses."""

from math import inf
from typing import Literal

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axis_of, with_length
from layerbook.ops.probabilities import logits_of

_LEAST_PROBABILITY = 1e-12
CATEGORICAL = "CrossEntropy", "ProbabilityCrossEntropy"
BINARY = "BinaryCrossEntropy", "ProbabilityBinaryCrossEntropy"


@register
class LossLayer(Layer):
    """From a prediction and a target to one loss for each sample.

    MeanSquare averages (prediction - target) ** 2. CrossEntropy takes logits on axis 1, and
    ProbabilityCrossEntropy probabilities, of two classes or more. Their target is probabilities of
    the same shape, or class indices with no axis 1; any later axes, such as an image's, are
    averaged.

    BinaryCrossEntropy takes logits, and ProbabilityBinaryCrossEntropy probabilities, each of which
    answers a yes/no question of its own. They average over all of them, with targets from 0 to 1,
    or class indices. Where a sigmoid makes the prediction, both work from that sigmoid's input, so
    it is not applied twice and its gradient does not vanish.
    """

    mode: Literal[
        "MeanSquare",
        "CrossEntropy",
        "ProbabilityCrossEntropy",
        "BinaryCrossEntropy",
        "ProbabilityBinaryCrossEntropy",
    ] = "MeanSquare"

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, prediction: Value, target: Value) -> Value:
        axis_of(prediction, 1 if self.mode in CATEGORICAL else 0)
        if self.mode in CATEGORICAL and dims.known_equal(prediction.shape[1], 1):
            raise ShapeError(
                f"{self.mode} needs two classes or more on axis 1, got shape {prediction.shape}; "
                "for a yes/no output, use BinaryCrossEntropy",
                blocks_loading=False,
            )
        if self.mode != "MeanSquare" and 0 < target.ndim == prediction.ndim - 1:
            target = _with_class_axis(scope, scope.widened(target), prediction.shape[1])
        # Broadcasting (N, 1) with (N,) is never what is meant.
        if not dims.expect_same_shape(target.shape, prediction.shape):
            raise ShapeError(
                f"a prediction of shape {prediction.shape} needs a target to match, "
                f"got shape {target.shape}"
            )
        losses = self._losses(scope, prediction, scope.cast(target))
        return ops.reshape(ops.reduce("Avg", losses, range(1, losses.ndim)), losses.shape[:1])

    def _losses(self, scope: Scope, prediction: Value, target: Value) -> Value:
        if self.mode == "MeanSquare":
            return (prediction - target) ** 2
        if self.mode in BINARY:
            scope.require((target >= 0) * (target <= 1), "yes/no targets must lie from 0 to 1")
            yes, no = self._binary_logs(prediction)
            return _cost(target, yes) + _cost(1 - target, no)
        logs = ops.log_softmax(prediction, 1) if self.mode == "CrossEntropy" else _log(prediction)
        return ops.reduce("Sum", _cost(target, logs), 1)

    def _binary_logs(self, prediction: Value) -> tuple[Value, Value]:
        """The logarithms of the probabilities of yes and of no."""
        logits = logits_of(prediction)
        if logits is None and self.mode == "ProbabilityBinaryCrossEntropy":
            return _log(prediction), _log(1 - prediction)
        logits = prediction if logits is None else ops.cast(logits, prediction.dtype)
        return -ops.softplus(-logits), -ops.softplus(logits)


def _log(probabilities: Value) -> Value:
    return ops.log(ops.maximum(probabilities, _LEAST_PROBABILITY))


def _cost(target: Value, logs: Value) -> Value:
    # A class that is ruled out, with a logit of -inf, costs nothing unless it is the target.
    ruled_out = ops.equal(target, 0) * ops.equal(logs, -inf)
    return -target * ops.where(ruled_out, 0, logs)


def _with_class_axis(scope: Scope, target: Value, classes: int) -> Value:
    """Class indices as one-hot rows, or the targets of a lone yes/no output as a column."""
    column = ops.reshape(target, (target.shape[0], 1, *target.shape[1:]))
    if dims.known_equal(classes, 1):
        return column
    valid = ops.equal(ops.clip(ops.floor(target), 0, classes - 1), target)
    scope.require(valid, f"class indices must be whole numbers from 0 to {classes - 1}")
    return ops.equal(column, ops.count(with_length((1,) * column.ndim, 1, classes), column.dtype))
