"""Segment: from a map of scores to the class of each pixel of the original photo."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from layerbook.errors import FormatError, ShapeError
from layerbook.inference.images import Geometry
from layerbook.inference.images.drawing import PALETTE
from layerbook.inference.rows import Row
from layerbook.inference.samples import Sample
from layerbook.inference.tasks.decoder import Outputs
from layerbook.inference.tasks.maps import MapDecoder
from layerbook.layers import tasks
from layerbook.layers.ending import check_label_count
from layerbook.ops.graph import FLOAT, Array
from layerbook.ops.types import is_float

_STRIP_VALUES = 2**22  # of scores, that are worked on at once


class Segmenter(MapDecoder):
    def __init__(self, task: tasks.Segment, outputs: Outputs) -> None:
        super().__init__(task, outputs, (len(outputs.labels),) if outputs.labels else ())
        self.labels, self._has_indices = outputs.labels, not is_float(outputs.values[0].dtype)
        if self._bands > 1:
            check_label_count(self.labels, self._bands)
        elif not self._has_indices and len(self.labels or ()) > 2:
            raise ShapeError(
                f"Segment needs a score for each label at each pixel, got {outputs.described()}; "
                "a detector's masks for each object are not decoded"
            )
        self._level = task.threshold
        if self._bands == 1 and self.scores not in ("Probabilities", "Values"):
            with np.errstate(divide="ignore"):
                self._level = np.log(task.threshold) - np.log1p(-task.threshold)
            if not (self.scores or self._has_indices):
                self.notes.append('the model states no "scores", so its map is taken as logits')

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        planes, geometry = self._planes(outputs[0]), self._geometry(sample)
        down, across = (_Taps.of(geometry, axis, planes.shape[1 + axis]) for axis in (0, 1))
        if self._has_indices and self._bands == 1:
            classes = max(int(planes.max()) + 1, len(self.labels or ()))
            if planes.min() < 0 or classes >= 2**16:
                raise FormatError("a class index is negative, or too large for a PNG")
            mask = planes[0].astype(_index_type(classes))[down.nearest][:, across.nearest]
        else:
            planes = np.maximum(planes, -1e30, dtype=np.result_type(planes.dtype, FLOAT))
            if self._bands == 1:
                level = np.clip(self._level, -1e30, 1e30)
                planes = np.concatenate([np.full_like(planes, level), planes])
            mask = _best_classes(planes, down, across)
        mask[down.outside] = mask[:, across.outside] = np.iinfo(mask.dtype).max
        picture = Image.fromarray(np.ascontiguousarray(mask))
        if mask.dtype == np.uint8:
            picture.putpalette(PALETTE)
        return Row(sample.name, picture=picture)


def _index_type(classes: int) -> type:
    """The type's greatest value is kept for pixels that a crop left out."""
    return np.uint8 if classes < 256 else np.uint16


class _Taps(NamedTuple):
    """For each pixel along one axis of the original, the two of the map that it lies between."""

    before: Array
    after: Array
    weight: Array
    """Of the one after."""
    nearest: Array
    outside: Array

    @classmethod
    def of(cls, geometry: Geometry, axis: int, length: int) -> Self:
        fractions = geometry.to_input(axis, np.arange(geometry.original[axis]) + 0.5)
        # A letterbox's margin is no part of the photo, so it has no say at the photo's edge.
        start, stop = geometry.to_input(axis, np.array([0, geometry.original[axis]])) * length
        first = min(max(int(start + 1e-6), 0), length - 1)
        last = min(max(int(np.ceil(stop - 1e-6)) - 1, first), length - 1)
        places = np.clip(fractions * length - 0.5, first, last)
        before = places.astype(np.intp)
        nearest, outside = (places + 0.5).astype(np.intp), (fractions < 0) | (fractions > 1)
        return cls(before, np.minimum(before + 1, length - 1), places - before, nearest, outside)


def _best_classes(planes: Array, down: _Taps, across: _Taps) -> Array:
    """The best class once the scores are resized bilinearly, as with PyTorch's `interpolate`.

    Where one class is the best at all four neighbours it is the best between them too, so scores
    are worked out only along the borders between classes.
    """
    best = planes.argmax(axis=0).astype(_index_type(len(planes)))
    padded = np.pad(best, ((0, 1), (0, 1)), "edge")
    on_border = (best != padded[1:, :-1]) | (best != padded[:-1, 1:]) | (best != padded[1:, 1:])
    mask: Array = best[:, across.before][down.before]
    if not (down.weight.any() or across.weight.any()):
        return mask
    on_border, scores = on_border[:, across.before], np.moveaxis(planes, 0, -1)
    step = max(_STRIP_VALUES // (len(planes) * mask.shape[1]), 1)
    for start in range(0, len(mask), step):
        y, x = np.nonzero(on_border[down.before[start : start + step]])
        y += start
        right, lower = (w[:, None].astype(planes.dtype) for w in (across.weight[x], down.weight[y]))
        above, below = (
            scores[line, across.before[x]] * (1 - right) + scores[line, across.after[x]] * right
            for line in (down.before[y], down.after[y])
        )
        mask[y, x] = (above * (1 - lower) + below * lower).argmax(axis=1)
    return mask
