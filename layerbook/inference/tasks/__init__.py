"""From a model's outputs to rows, with a decoder for each task."""

from layerbook.errors import LayerbookError
from layerbook.inference.config import Settings
from layerbook.inference.tasks.classes import Classes, Ranker
from layerbook.inference.tasks.decoder import Decoder, Outputs
from layerbook.inference.tasks.detecting import Detector
from layerbook.inference.tasks.painting import Painter
from layerbook.inference.tasks.segmenting import Segmenter
from layerbook.inference.tasks.vectors import Copier, Embedder
from layerbook.layers import Layer, tasks
from layerbook.layers.ending import class_count, task_of

_DECODERS: dict[type[tasks.Task], type[Decoder]] = {
    tasks.Classify: Ranker,
    tasks.MultiLabel: Ranker,
    tasks.Embed: Embedder,
    tasks.Values: Copier,
    tasks.Detect: Detector,
    tasks.Segment: Segmenter,
    tasks.Image: Painter,
}


def chosen_task(model: Layer, settings: Settings) -> tasks.Task | None:
    """The model's own with the settings' changes, or None if it is left to the outputs."""
    if settings.raw or (settings.features and not settings.task):
        return tasks.Values()
    task = settings.over(task_of(model), settings.task)
    if settings.wants_values and isinstance(task, tasks.Classify | tasks.MultiLabel | None):
        return tasks.Values(outputs=(task.output,) if task and task.output else None)
    if task is None and (settings.top_k or settings.threshold is not None):
        task = tasks.Classify()
    if settings.top_k and isinstance(task, tasks.Detect):
        task = task.replace(most=settings.top_k)
    elif settings.top_k and not isinstance(task, tasks.Classify | tasks.MultiLabel):
        raise LayerbookError(f"top_k is for classes and boxes, not for {type(task).__name__}")
    if task is None or settings.threshold is None:
        return task
    if "threshold" not in type(task).model_fields:
        raise LayerbookError(f"the task {type(task).__name__} has no threshold")
    return task.replace(threshold=settings.threshold)


def tapped(task: tasks.Task | None, settings: Settings) -> tuple[str, ...]:
    """The outputs or layers to compute in place of all the model's outputs."""
    if settings.features:
        return (settings.features,)
    if isinstance(task, tasks.OnOneOutput) and task.output:
        return (task.output,)
    return task.outputs or () if isinstance(task, tasks.Values) else ()


def decoder_for(task: tasks.Task | None, outputs: Outputs, prefers_classes: bool) -> Decoder:
    """Without a task, a lone vector is taken for scores, unless the model shows otherwise."""
    if task is None:
        (y, *others), classes = outputs.values, Classes.of(outputs.trace, outputs.labels)
        fits = class_count(y.shape[1:]) if prefers_classes else classes.suit(y.shape[1:], y.dtype)
        task = tasks.Classify() if fits and not others else tasks.Values()
    return _DECODERS[type(task)](task, outputs)
