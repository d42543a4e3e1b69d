"""What the tasks that give a picture have in common."""

import numpy as np

from layerbook.errors import FormatError, ShapeError
from layerbook.inference.rows import Layout
from layerbook.inference.tasks.decoder import Decoder, Outputs
from layerbook.layers import tasks
from layerbook.layers.ending import Meaning
from layerbook.ops.graph import Array


class MapDecoder(Decoder):
    def __init__(self, task: tasks.OnMap, outputs: Outputs, likely_bands: tuple[int, ...]) -> None:
        """Unless the layout is stated, an end that has a likely number of bands holds them."""
        super().__init__(task, outputs)
        y = self._first(outputs)
        if y.ndim not in (3, 4):
            raise ShapeError(
                f"{type(task).__name__} needs a map of (height, width), with or without bands, "
                f"but an output has shape {y.shape[1:]}"
            )
        ends = [name for name, axis in (("NCHW", 1), ("NHWC", -1)) if y.shape[axis] in likely_bands]
        layout = task.layout or (ends[0] if len(ends) == 1 else outputs.steps.layout)
        self._is_last = layout == "NHWC"
        self._bands: int = y.shape[-1 if self._is_last else 1] if y.ndim == 4 else 1
        self.scores = Meaning.of(outputs.trace, output=y).scores
        self.layout = Layout(("output",))

    def _planes(self, y: Array) -> Array:
        """Of shape (bands, height, width)."""
        planes = y[None] if y.ndim == 2 else np.moveaxis(y, -1, 0) if self._is_last else y
        if len(planes) != self._bands or not planes.size:
            raise ShapeError(f"needs a map of {self._bands} bands, but this gives {y.shape}")
        if np.isnan(planes.min()) or np.isposinf(planes.max()):
            raise FormatError("the model's output for this input has NaN or infinity")
        return planes
