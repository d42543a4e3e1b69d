"""Classify and MultiLabel: a model's output as the scores of classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from layerbook.errors import ShapeError
from layerbook.inference.rows import Layout, Prediction, Row, shortest
from layerbook.inference.samples import Sample
from layerbook.inference.tasks.decoder import NOT_FINITE, Decoder, Outputs, probabilities
from layerbook.layers import tasks
from layerbook.layers.ending import Meaning, check_label_count, class_count
from layerbook.layers.lowering import Trace
from layerbook.ops.graph import DOUBLE, Array, DType, Shape
from layerbook.ops.types import is_float

TOP_K = 5
_ACTIVATIONS: dict[str | None, str] = {
    "Probabilities": "Identity",
    "Values": "Identity",
    "LogProbabilities": "Exp",
    "MultiLabelLogits": "Sigmoid",
}


@dataclass(frozen=True)
class Classes:
    """What a model shows of whether it is a classifier, where it states no task."""

    scores: str | None
    """As `Meaning` has them. None stands for the default, logits."""
    is_classifier: bool
    """Whether the model says or shows that it is one, even if it gives a lone number."""

    @classmethod
    def of(cls, trace: Trace, labels: tuple[str, ...] | None) -> Self:
        scores, stated, found = Meaning.of(trace)
        return cls(scores, bool(labels or stated or (scores and found.squashed)))

    def suit(self, shape: Shape, dtype: DType) -> bool:
        """Whether to give classes unasked. Integers or a lone number are more likely values."""
        could_score = class_count(shape) > 1 and is_float(dtype)
        return (
            self.scores != "Values"
            and class_count(shape) > 0
            and (self.is_classifier or could_score)
        )


class Ranker(Decoder):
    def __init__(self, task: tasks.Classify | tasks.MultiLabel, outputs: Outputs) -> None:
        super().__init__(task, outputs)
        y = self._first(outputs)
        self.labels, self.scores = outputs.labels, Meaning.of(outputs.trace, output=y).scores
        if not (count := class_count(y.shape[1:])):
            raise ShapeError(f"classes need one score each, but an output has shape {y.shape[1:]}")
        check_label_count(self.labels, count)
        is_many = isinstance(task, tasks.MultiLabel)
        self._activation = _ACTIVATIONS.get(
            self.scores, "Sigmoid" if is_many or count == 1 else "Softmax"
        )
        self._threshold = task.threshold
        top_k = min(outputs.top_k or (count if is_many else TOP_K), count)
        self.layout = Layout(("predictions",), top_k, y.shape[1:], y.dtype)
        if self.scores is None:
            self.notes.append('the model states no "scores", so its outputs are taken as logits')

    def rows(self, samples: Sequence[Sample], outputs: Sequence[Array]) -> list[Row]:
        """Each sample's likeliest classes, ties going to the lower index."""
        y, labels, least = outputs[0][: len(samples)], self.labels, self._threshold or -np.inf
        if y.shape[1:] != self.layout.shape:
            error = f"needs scores of shape {self.layout.shape}, but this gives {y.shape[1:]}"
            return [Row(sample.name, error=error) for sample in samples]
        wide = y.reshape(len(y), -1).astype(DOUBLE)
        order = np.argsort(-wide, axis=1, kind="stable")[:, : self.layout.top_k]
        chances = probabilities(wide, self._activation)
        top = np.take_along_axis(chances, order, axis=1)
        scores = shortest(top.astype(np.result_type(y.dtype, np.float32)))
        usable = np.isfinite(chances.sum(axis=1)).tolist()

        def best(indices: list[int], row: list[float]) -> tuple[Prediction, ...]:
            pairs = zip(indices, row)
            return tuple(
                Prediction(i, labels[i] if labels else None, s) for i, s in pairs if s >= least
            )

        return [
            Row(sample.name, best(indices, row)) if finite else Row(sample.name, error=NOT_FINITE)
            for sample, indices, row, finite in zip(samples, order.tolist(), scores, usable)
        ]
