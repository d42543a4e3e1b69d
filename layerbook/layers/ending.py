"""What a model's output means: its `scores`, stated or proved, and its `labels`."""

from collections.abc import Container, Iterator
from itertools import takewhile
from math import prod
from typing import Any, Literal, NamedTuple, Self

from layerbook.errors import ShapeError
from layerbook.layers.activation import ActivationLayer, SoftmaxLayer
from layerbook.layers.base import Layer
from layerbook.layers.fields import Scores, choices
from layerbook.layers.lowering import Trace
from layerbook.layers.networks import DAGNetwork, Network
from layerbook.layers.pooling import DropoutLayer
from layerbook.layers.shapes import inferred_signature
from layerbook.layers.shaping import FlattenLayer, ReshapeLayer
from layerbook.layers.tasks import Task
from layerbook.layers.tree import AnyLayer, transformed
from layerbook.ops.elementwise import Cast, multiply
from layerbook.ops.graph import Scalar, Shape, Value
from layerbook.ops.movement import View
from layerbook.ops.probabilities import Range, range_of

# Layers that leave each class in its place, so that the labels of a network before them still hold.
_KEEP_CLASSES = Network, FlattenLayer, ReshapeLayer, DropoutLayer, SoftmaxLayer, ActivationLayer


class Meaning(NamedTuple):
    """What a lowered model's output is, by default its first. Jobs and `fit` go by this."""

    scores: Scores | Literal["LogProbabilities"] | None
    """None if nothing is stated or proved."""
    stated: dict[str, Scores]
    """The `scores` of each layer that gives this output, by path. The first has the say."""
    range: Range

    @classmethod
    def of(cls, trace: Trace, training: bool = False, output: Value | None = None) -> Self:
        """For `training`, only what holds whatever values the trainable weights take."""
        y, layers = trace.outputs[0] if output is None else output, trace.tree.layers
        statements = [
            (path, _unrounded(result), scores)
            for path, outputs in reversed(trace.results.items())
            if (scores := own_scores(layers[path]))
            for result in outputs
        ]
        forms = set(_earlier_forms(y))
        stated = {path: scores for path, result, scores in statements if result in forms}
        first = next(iter(stated.values()), None)
        if training or first:  # `fit` states `scores`, so its models are read as it read them
            given = {slot.value: Range() for slot in trace.slots.values() if slot.trainable}
        else:  # such as the members of an ensemble
            given = {x: Range(0, 1, True) for _, x, says in statements if says == "Probabilities"}
        found = range_of(y, given)
        if first is None and found.is_log:
            return cls("LogProbabilities", stated, found)
        # A final softmax or sigmoid outweighs a statement of logits, which is often older than it.
        outweighs = first != "Values" and found.squashed and found.is_probability
        is_proved = outweighs or (first is None and found.is_scaled_probability)
        return cls("Probabilities" if is_proved else first, stated, found)

    @property
    def scores_classes(self) -> bool:
        return self.scores not in (None, "Values")


def _unrounded(y: Value) -> Value:
    return _unrounded(y.inputs[0]) if isinstance(y.op, Cast) else y


def _earlier_forms(y: Value) -> Iterator[Value]:
    """A value, and those that it was made from by casts, views and `alpha` alone."""
    yield y
    while isinstance(y.op, Cast | View) or (
        y.op is multiply and isinstance(y.inputs[1].op, Scalar)
    ):
        yield (y := y.inputs[0])


def with_scores(model: AnyLayer, scores: Scores | None, outdated: Container[str]) -> AnyLayer:
    """The model with these `scores`, and with none in the layers at the `outdated` paths."""

    def forget(path: str, layer: Layer) -> dict[str, Any]:
        return {"scores": None} if path in outdated else {}

    model = transformed(model, forget) if outdated else model
    return model.replace(scores=scores) if _has_scores(model) else model


def own_scores(layer: Layer) -> Scores | None:
    return layer.scores if _has_scores(layer) else None


def _has_scores(layer: Layer) -> bool:
    """False for a user's layer that has a field of this name for a purpose of its own."""
    return choices(type(layer), "scores") == choices(Layer, "scores")


def _from_the_end(layer: Layer) -> Iterator[Layer]:
    """A layer, then those inside it that its output has come through, latest first."""
    yield layer
    if isinstance(layer, DAGNetwork):
        inside, sources = dict(layer.children()), layer.sources()
        names = layer.output_sources()
        while names and names[0] in inside:
            yield from _from_the_end(inside[names[0]])
            names = sources[names[0]]
    elif isinstance(layer, Network):
        for inner in reversed(layer.layers):
            yield from _from_the_end(inner)


def labels_of(model: Layer) -> tuple[str, ...] | None:
    """The names of the classes, which an activation after a network, such as a sigmoid, keeps."""
    return next((each.labels for each in _last_networks(model) if each.labels), None)


def task_of(model: Layer) -> Task | None:
    return next((each.task for each in _last_networks(model) if each.task), None)


def _last_networks(model: Layer) -> Iterator[Network]:
    """Those whose statements about their output hold for the model's, outermost first."""
    for layer in takewhile(lambda each: isinstance(each, _KEEP_CLASSES), _from_the_end(model)):
        if isinstance(layer, Network):
            yield layer


def class_count(shape: Shape) -> int:
    """How many classes one sample's output could score: K for (K,) or (K, 1, 1), or else 0."""
    return prod(shape) if prod(shape) == max(shape, default=1) else 0


def check_label_count(labels: tuple[str, ...] | None, outputs: int) -> None:
    if labels and len(labels) != outputs:
        raise ShapeError(f"the model has {len(labels)} labels for {outputs} outputs")


def check_labels(model: Layer) -> None:
    """Raise if `input_shape` fixes the number of classes, and there is another number of labels.

    Not a check on load, where it would stand in the way of giving a network a new last layer.
    """
    labels = labels_of(model)
    outputs = inferred_signature(model).outputs if labels else ()
    shape: Any = outputs[0].shape if len(outputs) == 1 else None
    if shape and all(isinstance(n, int) for n in shape[1:]) and (classes := class_count(shape[1:])):
        check_label_count(labels, classes)
