"""Detect: from candidates' scores and boxes to the objects in a photo."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerbook.errors import FormatError, ShapeError
from layerbook.inference.images import Geometry
from layerbook.inference.rows import Detection, Layout, Row, shortest
from layerbook.inference.samples import Sample
from layerbook.inference.tasks.decoder import NOT_FINITE, Decoder, Outputs, probabilities
from layerbook.layers import tasks
from layerbook.layers.ending import Meaning
from layerbook.ops.graph import DOUBLE, FLOAT, Array

_FIELDS = "activation", "background", "box", "units", "threshold", "overlap", "clip"
# As each family's own code has them. Separate takes its background from the graph.
_DEFAULTS: dict[str | None, tuple[Any, ...]] = {
    "DETR": ("Softmax", "Last", "Centre", "Fractions", 0.5, 1.0, False),
    "Separate": ("Identity", "Absent", "Corners", "Fractions", 0.5, 0.5, True),
    "YOLO": ("Identity", "Absent", "Centre", "Pixels", 0.25, 0.7, True),
    "YOLOv5": ("Identity", "Absent", "Centre", "Pixels", 0.25, 0.45, True),
    "Rows": ("Identity", "Absent", "Corners", "Pixels", 0.25, 1.0, True),
}
_MOST_CANDIDATES = 30_000  # the best of which are looked at for overlaps
_FAR = 4  # No box in fractions of an image reaches so far, and any in pixels does.


class Detector(Decoder):
    def __init__(self, task: tasks.Detect, outputs: Outputs) -> None:
        super().__init__(task, outputs)
        self._stated, self.labels = task, outputs.labels
        self._scores, self._boxes = _positions(task, outputs)
        scores = outputs.values[self._scores]
        meaning = Meaning.of(outputs.trace, output=scores)
        is_probability = meaning.scores == "Probabilities"
        if self._boxes is None:
            mode = task.mode or _mode_of_one(scores.shape[1:], self.labels)
        else:
            mode = task.mode or ("Separate" if is_probability else "DETR")
        fields = dict(zip(_FIELDS, _DEFAULTS[mode]))
        if mode == "Separate" and (meaning.range.classes or task.activation == "Softmax"):
            fields["background"] = "First"
        elif mode == "DETR" and task.activation == "Sigmoid":
            fields["background"] = "Absent"
        elif mode == "DETR" and is_probability:
            fields["activation"] = "Identity"
        unstated = {name: value for name, value in fields.items() if getattr(task, name) is None}
        self._task = task.replace(mode=mode, **unstated)
        if not task.mode:
            taken = ", ".join(f"{name} {value}" for name, value in unstated.items())
            self.notes.append(
                f'the task states no "mode", so the outputs are read as {mode}: {taken}'
            )
        empty = [np.zeros(y.shape[1:], FLOAT) for y in outputs.values]
        self._first_label = self._checked_labels(self._candidates(empty)[0].shape[1])
        self.layout = Layout(("detections",))

    def row(self, sample: Sample, outputs: Sequence[Array]) -> Row:
        task, (scores, boxes, classes) = self._task, self._candidates(outputs)
        if np.isnan(scores).any() or np.isinf(scores).any():
            raise FormatError(NOT_FINITE)
        if scores.size and not -0.01 <= scores.min() <= scores.max() <= 1.01:
            raise FormatError('the scores are not probabilities; state the task\'s "activation"')
        skipped = int(task.background == "First")
        scores = scores[:, skipped : -1 if task.background == "Last" else None]
        if task.mode == "Separate" or (task.mode, task.activation) == ("DETR", "Sigmoid"):
            places, indices = np.nonzero(
                scores >= task.threshold
            )  # A box may have several classes.
        else:
            places = np.flatnonzero(scores.max(axis=1) >= task.threshold)
            indices = scores[places].argmax(axis=1)
        found = scores[places, indices]
        order = np.argsort(-found, kind="stable")[:_MOST_CANDIDATES]
        places, found = places[order], found[order]
        indices = indices[order] + skipped if classes is None else classes[places]
        geometry = self._geometry(sample)
        corners = self._corners(boxes[places].astype(DOUBLE), geometry)
        kept = _suppressed(corners, indices, task.overlap or 0.0, task.most)
        if task.clip:
            corners = corners.clip(0, geometry.original[::-1] * 2)
            # What is left of a box that lay in a letterbox's margin has no area.
            kept = [i for i in kept if (corners[i, 2:] > corners[i, :2]).all()]
        detections = (
            Detection(index, self._label(index), score, tuple(box))
            for index, score, box in zip(
                indices[kept].tolist(), shortest(found[kept]), (corners[kept].round(2) + 0).tolist()
            )
        )
        return Row(sample.name, detections=tuple(detections))

    def _candidates(self, outputs: Sequence[Array]) -> tuple[Array, Array, Array | None]:
        """Each one's probabilities and box, and its class if the model has already chosen it."""
        mode, y = self._task.mode, outputs[self._scores]
        y = (y.T if mode == "YOLO" else y).astype(np.result_type(y.dtype, FLOAT))
        activation = self._task.activation or ""
        if self._boxes is not None:
            boxes = outputs[self._boxes]
            if y.ndim not in (1, 2) or boxes.shape != (len(y), 4):
                raise ShapeError(
                    f"{mode} needs scores of (boxes, classes) and boxes of (boxes, 4), "
                    f"got {y.shape} and {boxes.shape}"
                )
            return probabilities(y[:, None] if y.ndim == 1 else y, activation), boxes, None
        if (
            y.ndim != 2
            or y.shape[1] < (5 if mode == "YOLO" else 6)
            or (mode == "Rows" and y.shape[1] > 6)
        ):
            raise ShapeError(
                f"{mode} does not fit an output of shape {outputs[self._scores].shape}"
            )
        if mode == "Rows":
            return (
                probabilities(y[:, 4:5], activation),
                y[:, :4],
                np.nan_to_num(y[:, 5]).astype(int),
            )
        scores = probabilities(y[:, 4:], activation)
        return scores[:, 1:] * scores[:, :1] if mode == "YOLOv5" else scores, y[:, :4], None

    def _corners(self, boxes: Array, geometry: Geometry) -> Array:
        """Left, top, right and bottom, in the original's pixels."""
        task, stated = self._task, self._stated
        if not np.isfinite(boxes).all():
            raise FormatError("the model's boxes for this input are NaN or infinite")
        # A default that the numbers belie would put every box in the wrong place.
        reach = np.abs(boxes).max(axis=1)
        if len(boxes) and not stated.units and ((reach > _FAR) != (task.units == "Pixels")).all():
            raise FormatError(f'the boxes are not in {task.units}; state the task\'s "units"')
        if task.box == "Centre":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        elif task.box == "CornersYX":
            boxes = boxes[:, [1, 0, 3, 2]]
        if not stated.box and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).sum() > len(boxes) / 4:
            raise FormatError(f'the boxes are not {task.box}; state the task\'s "box"')
        if task.units == "Pixels":
            boxes = boxes / (geometry.size[::-1] * 2)
        return np.stack([geometry.to_original(1 - i % 2, boxes[:, i]) for i in range(4)], axis=1)

    def _checked_labels(self, classes: int) -> int:
        """The class of the first label. The background may have a label or not."""
        has_background = self._task.background != "Absent"
        if classes <= has_background:
            raise ShapeError("the only class is the background")
        if self.labels and self._task.mode != "Rows":
            if classes - len(self.labels) not in (0, has_background):
                raise ShapeError(f"the model has {len(self.labels)} labels for {classes} classes")
            return classes - len(self.labels) if self._task.background == "First" else 0
        return 0

    def _label(self, index: int) -> str | None:
        position = index - self._first_label
        return self.labels[position] if self.labels and 0 <= position < len(self.labels) else None


def _positions(task: tasks.Detect, outputs: Outputs) -> tuple[int, int | None]:
    """Of the outputs that have the scores and, if they are separate, the boxes."""
    every = range(len(outputs.names))
    if task.mode in ("YOLO", "YOLOv5", "Rows") or not (task.mode or every[1:]):
        return outputs.position(task.scores) if task.scores else 0, None
    scores = [outputs.position(task.scores)] if task.scores else [*every]
    if task.boxes:
        boxes = [outputs.position(task.boxes)]
    else:
        boxes = [i for i in every if outputs.values[i].shape[2:] == (4,) and [i] != scores]
        boxes = [i for i in boxes if "box" in outputs.names[i].lower()] or boxes
    scores = [i for i in scores if i not in boxes]
    if len(scores) > 1:
        scores = [i for i in scores if outputs.names[i] in ("logits", "scores")]
    if len(scores) != 1 or len(boxes) != 1:
        raise ShapeError(
            "Detect needs one output of scores and one of boxes, (boxes, 4), but the model gives "
            f'{outputs.described()}; name them with the task\'s "scores" and "boxes"'
        )
    return scores[0], boxes[0]


def _mode_of_one(shape: tuple[int, ...], labels: tuple[str, ...] | None) -> str:
    """A detector has more candidates than classes."""
    if len(shape) == 2:
        if shape[0] == 4 + len(labels) if labels else shape[0] < shape[1]:
            return "YOLO"
        if labels and shape[1] == 5 + len(labels) != 6:
            return "YOLOv5"
    classes = f" with {len(labels)} labels" if labels else ""
    raise ShapeError(
        f"an output of shape {shape}{classes} is not YOLO's (4 + classes, boxes); "
        'state the task\'s "mode"'
    )


def _suppressed(corners: Array, classes: Array, overlap: float, most: int) -> list[int]:
    """Of boxes that come best first, those that overlap no better one of their class."""
    left, kept = np.arange(len(corners)), list[int]()
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    while len(left) and len(kept) < most:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        if overlap < 1:
            ends = np.minimum(corners[left, 2:], corners[best, 2:])
            shared = (ends - np.maximum(corners[left, :2], corners[best, :2])).clip(0).prod(axis=1)
            union = areas[left] + areas[best] - shared
            left = left[(classes[left] != classes[best]) | (shared <= overlap * union)]
    return kept
