"""The loss that suits a model and its targets, and what the trained outputs then mean."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple, Self

import numpy as np

from layerbook.errors import FormatError, LayerbookError
from layerbook.layers import Layer, LossLayer
from layerbook.layers.ending import Meaning, class_count
from layerbook.layers.fields import Scores
from layerbook.layers.loss import BINARY, CATEGORICAL
from layerbook.layers.lowering import Trace
from layerbook.ops.graph import Array, Shape
from layerbook.ops.probabilities import logits_of

# Each of the default losses takes all the targets that those before it take.
_BY_GENERALITY = "CrossEntropy", "BinaryCrossEntropy", "MeanSquare"


class Objective(NamedTuple):
    loss: Layer
    prepare: Callable[[Array], Array]
    """Gives a batch's targets the shape that the loss takes. Raises if they do not suit it."""
    scores: Scores | None
    outdated: Collection[str]
    """The paths of the layers whose `scores` training makes out of date."""


def own_objective(trace: Trace, targets: Sequence[Array], loss: Layer) -> Objective:
    """For a user's layer, which takes all of a lowered model's outputs and then the targets."""
    head, is_single = _Head.of(trace, 0), len(trace.outputs) == len(targets) == 1

    def prepare(y: Array) -> Array:
        return y[:, None] if y.ndim == 1 and is_single and head.shape == (1,) else y

    if not targets:
        return Objective(loss, prepare, head.scores, ())
    first = prepare(targets[0])
    shown = _shown_scores(head, first) if is_single else None
    return Objective(loss, prepare, _kept_scores(head, first) or shown, head.stated_at)


def objective_for(trace: Trace, output: int, targets: Array, loss: Any) -> Objective:
    """For one output of a lowered model. `loss` is a LossLayer, one of its modes, or None."""
    head = _Head.of(trace, output)
    targets = _shaped(targets, head)
    chosen = loss if isinstance(loss, LossLayer) else _named(loss, head, targets)
    default = chosen.mode if loss is None else None
    chosen = chosen.replace(mode=_mode_for_head(chosen.mode, head))
    prepare = partial(_prepared, head, chosen.mode, default)
    prepare(targets)
    return Objective(chosen, prepare, _scores(chosen.mode, head, targets), head.stated_at)


def _prepared(head: "_Head", mode: str, default: str | None, targets: Array) -> Array:
    targets = _shaped(targets, head)
    if mode != "MeanSquare" and _are_indices(targets, head):
        _check_indices(targets, head.classes)
        return targets
    if default in _BY_GENERALITY[:-1]:
        needed = _default(head, targets)
        if _BY_GENERALITY.index(needed) > _BY_GENERALITY.index(default):
            raise LayerbookError(
                f"the first targets suited {default}, and these suit {needed}; name the loss"
            )
    if mode in BINARY:
        rule = "BinaryCrossEntropy needs targets from 0 to 1"
        _require((targets >= 0) & (targets <= 1), targets, rule)
    return targets


@dataclass(frozen=True)
class _Head:
    """What is known of a model's output before training."""

    shape: Shape
    """Of one sample."""
    low: float
    high: float
    softmax: int
    """The number of classes of a final softmax or log-softmax, or 0."""
    is_probability: bool
    is_sigmoid: bool
    scores: Scores | None
    stated_at: Collection[str]

    @classmethod
    def of(cls, trace: Trace, output: int) -> Self:
        trace = replace(trace, outputs=trace.outputs[output:])
        y, (scores, stated, found) = trace.outputs[0], Meaning.of(trace, training=True)
        kinds = found.is_probability, logits_of(y) is not None
        scores = "Logits" if scores == "LogProbabilities" else scores
        return cls(y.shape[1:], *found.bounds, found.classes, *kinds, scores, stated)

    @property
    def classes(self) -> int:
        return prod(self.shape[:1])


def _shaped(targets: Array, head: _Head) -> Array:
    """The targets in the output's shape, or as class indices, where only axes of 1 differ."""

    def squeezed(shape: Shape) -> list[int]:
        return [n for n in shape if n != 1]

    for shape in head.shape, head.shape[1:]:
        if squeezed(shape) == squeezed(targets.shape[1:]):
            return targets.reshape(len(targets), *shape)
    return targets


def _are_indices(targets: Array, head: _Head) -> bool:
    return head.classes > 1 and targets.ndim == len(head.shape)


def _are_yes_no(targets: Array) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def _named(mode: str | None, head: _Head, targets: Array) -> LossLayer:
    try:
        return LossLayer.from_document({"mode": _default(head, targets) if mode is None else mode})
    except FormatError as error:
        raise LayerbookError(f"loss{str(error).removeprefix('mode')}") from None


def _default(head: _Head, targets: Array) -> str:
    independent = head.is_probability and not head.softmax
    if _are_indices(targets, head):
        return "BinaryCrossEntropy" if independent else "CrossEntropy"
    if targets.shape[1:] != head.shape:
        return "MeanSquare"
    if not _are_yes_no(targets):
        if head.is_probability and ((targets == targets.min()) | (targets == targets.max())).all():
            # Yes and no in another code, such as -1 and 1 or a mask's 0 and 255, are out of reach.
            rule = "the model gives probabilities, so yes/no targets must be 0 and 1"
            _require(~((targets < 0) | (targets > 1)), targets, rule)
        return "MeanSquare"
    one_hot = head.classes > 1 and (targets.sum(axis=1) == 1).all()
    if one_hot and not independent and head.scores != "MultiLabelLogits":
        return "CrossEntropy"
    if 1 < head.softmax <= class_count(head.shape):  # and none of its classes is sliced off
        counts = targets.reshape(len(targets), -1).sum(axis=1)
        rule = (
            "the model ends in a softmax, which gives each sample one class. For several or "
            "none, take the softmax out; otherwise each sample's targets must sum to 1"
        )
        _require(counts == 1, counts, rule)
        return "CrossEntropy" if one_hot else "BinaryCrossEntropy"
    # An output with other limits, as after a ReLU or a tanh, is neither a probability nor a logit.
    is_logit = (head.low, head.high) == (-inf, inf)
    return "BinaryCrossEntropy" if head.is_probability or is_logit else "MeanSquare"


def _mode_for_head(mode: str, head: _Head) -> str:
    """The form of a loss that takes this output. Raises where training could learn nothing."""
    if head.softmax == 1:
        raise LayerbookError(
            "the model ends in a softmax over one class, whose output never changes; "
            "take it out, or put a Sigmoid in its place"
        )
    if mode in CATEGORICAL and head.classes == 1:
        raise LayerbookError(
            f"{mode} needs two classes or more, and the model has one output; "
            'for yes/no targets, use loss="BinaryCrossEntropy"'
        )
    if mode == "ProbabilityCrossEntropy" and head.is_sigmoid:
        raise LayerbookError(
            f"{mode} needs probabilities that sum to 1, and the model ends in a sigmoid; "
            'use loss="BinaryCrossEntropy"'
        )
    if mode == "CrossEntropy" and head.softmax and head.low >= 0:
        return "ProbabilityCrossEntropy"
    if mode == "BinaryCrossEntropy" and head.is_probability:
        return "ProbabilityBinaryCrossEntropy"
    if mode == "BinaryCrossEntropy" and (head.low >= 0 or head.high <= 0):
        raise LayerbookError(
            f"{mode} needs probabilities, or logits of either sign, and the model's outputs lie "
            f"from {head.low:g} to {head.high:g}; take out its last activation"
        )
    return mode


def _check_indices(targets: Array, classes: int) -> None:
    rule = (
        f"the model has {classes} outputs, so class indices must be whole numbers from 0 to "
        f"{classes - 1}"
    )
    _require((targets >= 0) & (targets < classes) & (targets == np.floor(targets)), targets, rule)


def _require(valid: Array, targets: Array, rule: str) -> None:
    """The loss would notice too, but only at the batch that has the sample, and not say which."""
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise LayerbookError(f"{rule}; sample {place[0]} has {targets[place]}")


def _scores(mode: str, head: _Head, targets: Array) -> Scores:
    if mode == "MeanSquare":
        classifies = head.is_probability and (head.softmax or _are_yes_no(targets))
        return "Probabilities" if classifies else "Values"
    if mode.startswith("Probability") or head.is_probability:
        return "Probabilities"
    return "MultiLabelLogits" if mode in BINARY and prod(head.shape) > 1 else "Logits"


def _kept_scores(head: _Head, targets: Array) -> Scores | None:
    """For a user's loss, which tells nothing: the model's `scores`, if the targets agree."""
    stated = head.scores
    is_column = prod(targets.shape[1:]) == 1
    are_classes = _are_yes_no(targets) or (is_column and targets.dtype.kind in "iu")
    if stated == "Probabilities" or are_classes == (stated != "Values"):
        return stated
    return None


def _shown_scores(head: _Head, targets: Array) -> Scores | None:
    """For a user's loss: the meaning that targets show, where they rule out a softmax's logits."""
    if head.shape != targets.shape[1:] or targets[0].size < 2:
        return None
    in_range = ((targets >= 0) & (targets <= 1)).all()
    if in_range and np.allclose(targets.sum(axis=1), 1, atol=0.01):  # one-hot or soft classes
        return None
    if not _are_yes_no(targets):
        return "Values"
    return "MultiLabelLogits" if (head.low, head.high) == (-inf, inf) else None
