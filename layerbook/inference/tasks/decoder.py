"""What the decoders of all tasks have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layerbook.errors import FormatError, LayerbookError, ShapeError, listing, suggestion
from layerbook.inference.images import Geometry
from layerbook.inference.rows import Layout, Row
from layerbook.inference.samples import Sample
from layerbook.layers import Preprocessing
from layerbook.layers.lowering import Trace
from layerbook.ops.graph import Array, Value

NOT_FINITE = "the model's scores for this input are NaN or infinite"


class Outputs(NamedTuple):
    """What a model gives for one sample of the usual kind, and what else a decoder may go by."""

    names: tuple[str, ...]
    values: Sequence[Value]
    trace: Trace
    labels: tuple[str, ...] | None
    top_k: int | None
    steps: Preprocessing
    are_chosen: bool
    """Whether the task or the settings name these outputs."""

    def position(self, name: str) -> int:
        if name not in self.names:
            hint = suggestion(name, self.names) or f", only {listing(self.names)}"
            raise LayerbookError(f"the model has no output {name:.80}{hint}")
        return self.names.index(name)

    def described(self) -> str:
        return listing([f"{name} {y.shape[1:]}" for name, y in zip(self.names, self.values)])


class Decoder:
    """Making one checks the task against the outputs. It keeps no graph, so it can be pickled."""

    layout: Layout
    labels: tuple[str, ...] | None = None
    scores: str | None = None
    """What the outputs are taken for, as `Meaning` has it."""

    def __init__(self, task: Any, outputs: Outputs) -> None:
        self.notes: list[str] = []
        """The defaults that stand in for what the model neither states nor proves."""
        self._steps = outputs.steps

    def rows(self, samples: Sequence[Sample], outputs: Sequence[Array]) -> list[Row]:
        """From the outputs for a batch of these samples."""
        rows = []
        for i, sample in enumerate(samples):
            try:
                rows.append(self.row(sample, [y[i] for y in outputs]))
            except (FormatError, ShapeError) as error:
                rows.append(Row(sample.name, error=str(error)))
        return rows

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        raise NotImplementedError

    def _first(self, outputs: Outputs) -> Value:
        if outputs.names[1:]:
            self.notes.append(
                f"using {outputs.names[0]}, the first of the outputs {listing(outputs.names)}; "
                'the task\'s "output" names another'
            )
        return outputs.values[0]

    def _geometry(self, sample: Sample) -> Geometry:
        """An array is its own original."""
        lengths = dict(zip(self._steps.layout or "NCHW", sample.arrays[0].shape))
        if not sample.geometry and "W" not in lengths:
            raise ShapeError(f"this task needs an image, got shape {sample.arrays[0].shape[1:]}")
        return sample.geometry or Geometry.of(Preprocessing(), lengths["H"], lengths["W"])


def probabilities(scores: Array, activation: str, axis: int = -1) -> Array:
    """By a Softmax, a Sigmoid or an Exp. Anything else leaves them as they are."""
    with np.errstate(all="ignore"):
        if activation == "Softmax":
            powers = np.exp(scores - scores.max(axis=axis, keepdims=True))
            return np.asarray(powers / powers.sum(axis=axis, keepdims=True))
        if activation == "Sigmoid":
            return np.asarray(1 / (1 + np.exp(-scores)))
        return np.asarray(np.exp(scores)) if activation == "Exp" else scores
