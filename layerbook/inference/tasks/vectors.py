"""The tasks whose rows hold numbers: Values and Embed."""

from collections.abc import Sequence

import numpy as np

from layerbook.errors import FormatError, LayerbookError, ShapeError
from layerbook.inference.rows import Layout, Row
from layerbook.inference.samples import Sample
from layerbook.inference.tasks.decoder import Decoder, Outputs
from layerbook.layers import tasks
from layerbook.layers.ending import Meaning
from layerbook.ops.graph import DOUBLE, FLOAT, Array


class Copier(Decoder):
    """A lone output as an array, and several by name."""

    def __init__(self, task: tasks.Values, outputs: Outputs) -> None:
        super().__init__(task, outputs)
        shapes = [y.shape[1:] if y.shape[:1] == (1,) else y.shape for y in outputs.values]
        parts = tuple(zip(outputs.names, shapes)) if shapes[1:] else ()
        self.layout = Layout(("values",), 0, shapes[0], outputs.values[0].dtype, parts)

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        if not self.layout.parts:
            return Row(sample.name, values=outputs[0])
        return Row(
            sample.name, values={name: y for (name, _), y in zip(self.layout.parts, outputs)}
        )


class Embedder(Decoder):
    def __init__(self, task: tasks.Embed, outputs: Outputs) -> None:
        super().__init__(task, outputs)
        self._task, y = task, self._first(outputs)
        meaning = Meaning.of(outputs.trace)
        is_head = outputs.labels or meaning.scores_classes or "logits" in outputs.names[0]
        if is_head and not outputs.are_chosen:
            raise LayerbookError(
                "this model's output scores classes or words, and is no embedding; name an earlier "
                "layer with --features, which `layerbook show` helps to choose"
            )
        features = self._places(np.broadcast_to(0, y.shape[1:])).shape[1]
        self.layout = Layout(("values",), 0, (features,), np.result_type(y.dtype, FLOAT))
        if y.ndim > 2 and "pooling" not in task.model_fields_set:
            self.notes.append('the task states no "pooling", so the embedding is the mean')

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        places, mask = self._places(outputs[0]), sample.mask
        if mask is not None and outputs[0].ndim == 2 and len(places) >= len(mask):
            places = places[: len(mask)][mask]
        if not len(places):
            raise FormatError("every token is masked, so there is nothing to pool")
        with np.errstate(all="ignore"):
            if self._task.pooling == "Mean":
                vector = places.mean(axis=0, dtype=DOUBLE)
            elif self._task.pooling == "Max":
                vector = places.max(axis=0).astype(DOUBLE)
            else:
                vector = places[0 if self._task.pooling == "First" else -1].astype(DOUBLE)
            length = np.linalg.norm(vector)
        if not np.isfinite(length):
            raise FormatError("the model's embedding of this input has NaN or infinity")
        if self._task.unit_length and length:
            vector /= length
        return Row(sample.name, values=vector.astype(self.layout.dtype))

    def _places(self, y: Array) -> Array:
        """The features of each token or pixel, one to a row."""
        if y.ndim not in (1, 2, 3):
            raise ShapeError(
                f"Embed needs a vector, (tokens, features) or a map, got shape {y.shape}"
            )
        if y.ndim == 3 and self._steps.layout != "NHWC":
            y = np.moveaxis(y, 0, -1)
        return y.reshape(-1, y.shape[-1])
