"""Image: from a map of one band or three to a picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from layerbook.errors import FormatError, ShapeError
from layerbook.inference.images import Geometry
from layerbook.inference.rows import Row
from layerbook.inference.samples import Sample
from layerbook.inference.tasks.decoder import Outputs
from layerbook.inference.tasks.maps import MapDecoder
from layerbook.layers import tasks
from layerbook.ops.graph import FLOAT, Array


class Painter(MapDecoder):
    def __init__(self, task: tasks.Image, outputs: Outputs) -> None:
        super().__init__(task, outputs, (1, 3))
        if self._bands not in ((1,) if task.bits == 16 else (1, 3)):
            raise ShapeError(
                f"a picture has 1 band, or 3 of 8 bits, but the output has {self._bands}"
            )
        is_like_input = self._bands == outputs.steps.band_count
        if task.levels == "Input" and not is_like_input:
            raise ShapeError("the levels of the input are for an output with the same bands")
        self._task, self._levels = task, task.levels
        if task.levels is None and self.scores == "Probabilities":
            self._levels = 0.0, 1.0
        elif task.levels is None:
            self._levels = "Input" if is_like_input else "Stretch"
            taken = "those of the input" if is_like_input else "each picture's least and greatest"
            self.notes.append(f'the task states no "levels", so black and white are {taken}')

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        planes, geometry = self._planes(outputs[0]).astype(FLOAT), self._geometry(sample)
        if not np.isfinite(planes.min()):
            raise FormatError("the model's output for this input has NaN or infinity")
        planes = self._from_0_to_1(_without_margins(planes, geometry))
        if self._task.size == "Original":
            lengths = zip(geometry.original, geometry.scaled, geometry.size)
            height, width = (
                max(round(own * min(size / scaled, 1)), 1) for own, scaled, size in lengths
            )
            bands = (
                Image.fromarray(p).resize((width, height), Image.Resampling.BICUBIC) for p in planes
            )
            planes = np.stack([np.asarray(band) for band in bands])
        dtype = np.uint8 if self._task.bits == 8 else np.uint16
        pixels = np.rint(planes.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
        pixels = pixels[::-1] if self._steps.bands == "BGR" else pixels
        picture = Image.fromarray(np.dstack(list(pixels)) if self._bands == 3 else pixels[0])
        return Row(sample.name, picture=picture)

    def _from_0_to_1(self, planes: Array) -> Array:
        levels, steps = self._levels, self._steps
        if isinstance(levels, tuple) or levels == "Stretch":
            black, white = levels if isinstance(levels, tuple) else (planes.min(), planes.max())
            return np.asarray((planes - black) / (white - black or 1), FLOAT)
        std, mean = (np.array(values, FLOAT)[:, None, None] for values in (steps.std, steps.mean))
        planes = (planes * std + mean) * (steps.divisor / 255)
        if self._task.levels is None and (np.abs(planes - 0.5) > 1).mean() > 0.25:
            raise FormatError(
                'the output is far outside the levels of the input; state the task\'s "levels", '
                "as in [0, 255]"
            )
        return planes


def _without_margins(planes: Array, geometry: Geometry) -> Array:
    """The part that shows the photo, and not a letterbox."""
    cuts = []
    for axis, length in enumerate(planes.shape[1:]):
        ends = geometry.to_input(axis, np.array([0, geometry.original[axis]])).clip(0, 1) * length
        start = min(round(ends[0]), length - 1)
        cuts.append(slice(start, max(round(ends[1]), start + 1)))
    return planes[:, cuts[0], cuts[1]]
