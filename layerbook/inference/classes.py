"""Reading a model's output as the scores of classes."""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from layerbook.errors import ShapeError
from layerbook.inference.rows import Prediction, shortest
from layerbook.layers.ending import Meaning, check_label_count, class_count, labels_of
from layerbook.layers.lowering import Trace
from layerbook.ops.graph import DOUBLE, Array, DType, Shape
from layerbook.ops.types import is_float

TOP_K = 5
NOT_FINITE = "the model's scores for this input are NaN or infinite"


@dataclass(frozen=True)
class Classes:
    labels: tuple[str, ...] | None
    scores: str | None
    """As `Meaning` has them. None stands for the default, logits."""
    is_classifier: bool
    """Whether the model says or shows that it is one, even if it gives a lone number."""

    @classmethod
    def of(cls, trace: Trace) -> Self:
        labels, (scores, stated, found) = labels_of(trace.tree.root), Meaning.of(trace)
        return cls(labels, scores, bool(labels or stated or (scores and found.squashed)))

    def suit(self, shape: Shape, dtype: DType) -> bool:
        """Whether to give classes unasked. Integers or a lone number are more likely values."""
        could_score = class_count(shape) > 1 and is_float(dtype)
        return (
            self.scores != "Values"
            and class_count(shape) > 0
            and (self.is_classifier or could_score)
        )

    def check(self, shape: Shape) -> None:
        if not class_count(shape):
            raise ShapeError(f"classes need one score each, but an output has shape {shape}")
        check_label_count(self.labels, prod(shape))

    def best(self, outputs: Array, top_k: int) -> list[tuple[Prediction, ...]]:
        """Each sample's likeliest classes, ties going to the lower index. Empty for NaN scores."""
        wide = outputs.reshape(len(outputs), -1).astype(DOUBLE)
        order = np.argsort(-wide, axis=1, kind="stable")[:, :top_k]
        chances = self._probabilities(wide)
        top = np.take_along_axis(chances, order, axis=1)
        scores = shortest(top.astype(np.result_type(outputs.dtype, np.float32)))
        labels, usable = self.labels, np.isfinite(chances.sum(axis=1)).tolist()
        return [
            tuple(Prediction(i, labels[i] if labels else None, s) for i, s in zip(indices, row))
            if finite
            else ()
            for indices, row, finite in zip(order.tolist(), scores, usable)
        ]

    def _probabilities(self, outputs: Array) -> Array:
        if self.scores in ("Probabilities", "Values"):
            return outputs
        with np.errstate(all="ignore"):
            if self.scores == "LogProbabilities":
                return np.asarray(np.exp(outputs))
            if self.scores == "MultiLabelLogits" or outputs.shape[1] == 1:
                return np.asarray(1 / (1 + np.exp(-outputs)))
            powers = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
