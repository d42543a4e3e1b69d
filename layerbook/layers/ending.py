"""How a network ends, which tells what its outputs mean: their `scores` and their `labels`."""

from collections.abc import Iterator
from math import prod
from typing import Any

from layerbook.errors import ShapeError
from layerbook.layers.activation import ActivationLayer, SoftmaxLayer
from layerbook.layers.base import Layer
from layerbook.layers.fields import Scores, choices
from layerbook.layers.networks import DAGNetwork, Network
from layerbook.layers.pooling import DropoutLayer
from layerbook.layers.shapes import inferred_signature
from layerbook.layers.shaping import FlattenLayer, ReshapeLayer
from layerbook.layers.tree import AnyLayer, transformed
from layerbook.ops.graph import Shape

_KEEP_VALUES = (Network, FlattenLayer, ReshapeLayer, DropoutLayer)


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


def _ending(model: Layer) -> Iterator[Layer]:
    """The layers that may describe the output, back to the one that makes each class's value."""
    for layer in _from_the_end(model):
        yield layer
        if isinstance(activation := getattr(layer, "activation", None), Layer):
            yield from _ending(activation)
        if not isinstance(layer, (*_KEEP_VALUES, SoftmaxLayer)):
            return


def final_softmax(model: Layer) -> SoftmaxLayer | None:
    return next((layer for layer in _ending(model) if isinstance(layer, SoftmaxLayer)), None)


def scores_of(model: Layer) -> Scores | None:
    """What the output is, if the model says so or ends in a softmax or a sigmoid.

    Such an end outweighs a statement of logits, which is often older than the last layer.
    """
    stated = None
    for layer in _ending(model):
        stated = stated or own_scores(layer)
        if stated == "Values" or (stated and layer.alpha != 1):
            break
        if isinstance(layer, SoftmaxLayer):
            return "Probabilities" if layer.mode == "Softmax" else stated or "Logits"
        if "Sigmoid" in (layer.mode, getattr(layer, "activation", None)):
            return "Probabilities"
    return stated


def with_scores(model: AnyLayer, scores: Scores | None) -> AnyLayer:
    """The model with this meaning for its output, and no other in the layers that it ends with."""
    stating = {id(layer) for layer in _ending(model) if own_scores(layer)}

    def forget(path: str, layer: Layer) -> dict[str, Any]:
        return {"scores": None} if id(layer) in stating else {}

    model = transformed(model, forget) if stating else model
    return model.replace(scores=scores) if _has_scores(model) else model


def own_scores(layer: Layer) -> Scores | None:
    return layer.scores if _has_scores(layer) else None


def _has_scores(layer: Layer) -> bool:
    """False for a user's layer that has a field of this name for a purpose of its own."""
    return choices(type(layer), "scores") == choices(Layer, "scores")


def labels_of(model: Layer) -> tuple[str, ...] | None:
    """The names of the classes, which an activation after a network, such as a sigmoid, keeps."""
    for layer in _from_the_end(model):
        if isinstance(layer, Network) and layer.labels:
            return layer.labels
        if not isinstance(layer, (*_KEEP_VALUES, SoftmaxLayer, ActivationLayer)):
            break
    return None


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
