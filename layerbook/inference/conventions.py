"""What a model says, or shows by its layers, about its input and its output."""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from pydantic import ValidationError

from layerbook.errors import FormatError, ShapeError
from layerbook.inference.rows import Prediction, shortest
from layerbook.layers import Layer, Preprocessing
from layerbook.layers.ending import check_label_count, class_count, labels_of, scores_of
from layerbook.layers.fields import Scores
from layerbook.layers.networks import stated_preprocessing
from layerbook.layers.problems import problems
from layerbook.ops.graph import DOUBLE, Array, Shape

TOP_K = 5


def preprocessing_for(model: Layer, changes: Preprocessing | None = None) -> Preprocessing:
    """The model's preprocessing with these changes. What neither gives follows `input_shape`."""
    fields = dict(stated_preprocessing(model) or ())
    fields |= changes.model_dump(exclude_unset=True) if changes else {}
    if len(shapes := model.input_shapes()) == 1 and len(shapes[0]) == 3:
        bands, height, width = shapes[0]
        fields.setdefault("bands", "Grey" if bands == 1 else "RGB")
        if height and width and not fields.get("resize") and not fields.get("crop"):
            fields["resize"] = height, width
    try:
        return Preprocessing(**fields)
    except ValidationError as error:
        found = problems(error, fields, Preprocessing, {})
        raise FormatError(*(f"preprocessing, with the model's own: {p}" for p in found)) from None


@dataclass(frozen=True)
class Classes:
    """How to read a model's output as the scores of classes."""

    labels: tuple[str, ...] | None
    scores: Scores | None

    @classmethod
    def of(cls, model: Layer) -> Self:
        return cls(labels_of(model), scores_of(model))

    def suit(self, shape: Shape) -> bool:
        """Whether to give classes unasked. A lone number is more likely a regression's."""
        fewest = 1 if self.labels or self.scores else 2
        return self.scores != "Values" and class_count(shape) >= fewest

    def check(self, shape: Shape) -> None:
        if not class_count(shape):
            raise ShapeError(f"classes need one score each, but an output has shape {shape}")
        check_label_count(self.labels, prod(shape))

    def best(self, outputs: Array, top_k: int) -> list[tuple[Prediction, ...]]:
        """Each sample's likeliest classes, ties going to the lower index. Empty for NaN scores."""
        outputs = outputs.reshape(len(outputs), -1)
        order = np.argsort(-outputs, axis=1, kind="stable")[:, :top_k]
        chances = self._probabilities(outputs.astype(DOUBLE))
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
            if self.scores == "MultiLabelLogits" or outputs.shape[1] == 1:
                return np.asarray(1 / (1 + np.exp(-outputs)))
            powers = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
