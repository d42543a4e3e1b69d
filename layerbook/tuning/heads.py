"""Taking a model's last layer off, and putting on a new one for other classes."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layerbook import layers as L
from layerbook.errors import LayerbookError, listing
from layerbook.layers import tasks
from layerbook.layers.batching import stated_batch
from layerbook.layers.ending import Meaning, class_count, labels_of, task_of
from layerbook.layers.fields import Precision
from layerbook.layers.lowering import Trace
from layerbook.layers.needs import at_its_source
from layerbook.layers.networks import Network
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, Array, Shape, Value, placeholder
from layerbook.tensor import Tensor

# What may stand between a classifier's last weights and its output.
_AFTER_A_HEAD = (
    Network, L.ActivationLayer, L.SoftmaxLayer, L.BiasLayer, L.DropoutLayer, L.CastLayer,
    L.FlattenLayer, L.ReshapeLayer, L.TransposeLayer, L.BandReducerLayer, L.PoolingLayer,
    L.AdaptivePoolingLayer, L.ReductionLayer,
)  # fmt: skip
_USUAL_FEATURES = 512  # the width for which the head's learning rate is stated


class Backbone(NamedTuple):
    model: Network
    """It gives a sample's features, in any shape."""
    head: str
    """The path for the new head, which is the old one's if there was one."""
    size: int
    """The number of a sample's features."""


def backbone_of(model: L.Layer, sample: Shape, features: str | None, is_nhwc: bool) -> Backbone:
    network = model if isinstance(model, Network) else L.PipelineNetwork(layers=(model,))
    task, trace = task_of(network), _lowered(network, sample)
    stated = features or (task.output if isinstance(task, tasks.OnOneOutput) else None)
    if stated:
        network = network.cut(at_its_source(trace.tree, trace.tree.tap(stated)).path)
        trace = _lowered(network, sample)
    is_classifier = not features and _classifies(model, trace)
    may_have_head = is_classifier or not (features or task or network.scores == "Values")
    head = _head_in(trace, is_classifier) if may_have_head else None
    if head is not None:
        old, network = network[head], network.cut(before=head)
        trace = _lowered(network, sample)
    elif is_classifier or trace.outputs[1:]:
        names = listing(network.output_names(len(trace.outputs)))
        why = f"has the outputs {names}" if trace.outputs[1:] else "has no plain last layer"
        raise LayerbookError(
            f"the model {why}, so name the layer whose output the new head is to take, as "
            "features; `layerbook show` lists the layers"
        )
    flattens = head is not None and old.mode == "Flatten"
    pooling = None if flattens else _pooling(trace.outputs[0], task, is_nhwc)
    network = appended(network, [pooling.replace(name=unused(network, "pool"))] if pooling else [])
    name = head if head and not head.isdecimal() else "classifier"
    size = prod(_lowered(network, sample).outputs[0].shape[1:])
    return Backbone(network, unused(network, name), size)


def _lowered(model: L.Layer, sample: Shape) -> Trace:
    trace = Trace(Tree(model))
    trace.lower([placeholder((stated_batch(model) or 1, *sample), FLOAT)], FLOAT)
    return trace


def _classifies(model: L.Layer, trace: Trace) -> bool:
    if task := task_of(model):
        return isinstance(task, tasks.Classify | tasks.MultiLabel)
    is_vector = class_count(trace.outputs[0].shape[1:]) > 0
    return is_vector and bool(labels_of(model) or Meaning.of(trace).scores_classes)


def _head_in(trace: Trace, is_classifier: bool) -> str | None:
    """The path of the layer whose weights make the first output's classes, if one plainly does."""
    y, layers = trace.outputs[0], trace.tree.layers
    classes, weights = class_count(y.shape[1:]), {slot.value for slot in trace.slots.values()}
    while classes and y.inputs:
        layer = layers.get(y.origin)
        if isinstance(layer, L.FullyConnectedLayer):
            return y.origin if layer.outputs == classes else None
        if isinstance(layer, L.ConvolutionLayer):
            # A backbone may also end in a convolution, but that is then followed by an activation.
            is_linear = layer.activation is None and layer.bias is not False
            return y.origin if layer.bands == classes and (is_classifier or is_linear) else None
        data = [x for x in y.inputs if not x.constant and x not in weights]
        is_squashed = isinstance(layer, L.ActivationLayer) and not is_classifier
        if not data or not isinstance(layer, _AFTER_A_HEAD) or is_squashed:
            break
        y = data[0]
    return None


def _pooling(y: Value, task: tasks.Task | None, is_nhwc: bool) -> L.Layer | None:
    """What makes one vector of a sample's tokens, or of its map."""
    if class_count(y.shape[1:]):
        return None
    if y.ndim == 3 and isinstance(task, tasks.Embed) and task.pooling == "First":
        return L.SliceLayer(index=0)
    first = 1 if y.ndim == 3 or is_nhwc else 2
    return L.ReductionLayer(mode="Avg", axis=tuple(range(first, first + y.ndim - 2)))


def unused(model: L.Layer, name: str) -> str:
    inputs = model.inputs if isinstance(model, L.DAGNetwork) else ()
    return unused(model, f"{name}_") if name in model or name in inputs else name


def appended(network: Network, layers: Sequence[L.Layer]) -> Network:
    """The network with more layers at its end, and nothing said of what it then gives."""
    fields: dict[str, Any] = dict.fromkeys(("task", "labels", "scores")) | {"alpha": 1.0}
    if network.signature:
        signature = network.signature.replace(outputs=())
        fields |= {"signature": signature, "input_shape": network.input_shape}
    if layers and isinstance(network, L.DAGNetwork):
        links = {**network.links, str(layers[0].name): network.output_sources()}
        network = network.replace(layers=(*network.layers, *layers), links=links, outputs=None)
        return network.replace(**fields)
    return network.replace(layers=(*network.layers, *layers), **fields)


class Scaling(NamedTuple):
    """Centres and scales features, so that one learning rate suits the head of any model.

    It is a layer only in training. The trained head then takes it into its own weights.
    """

    mean: Array
    spread: float

    @classmethod
    def none(cls, features: int) -> "Scaling":
        return cls(np.zeros(features), 1.0)

    @classmethod
    def of(cls, features: Iterable[Array]) -> "Scaling":
        rows = np.array([x.reshape(-1) for x in features], np.float64)
        if not np.isfinite(rows).all():
            raise LayerbookError("the model gives NaN or infinity for these photos")
        spread = np.sqrt(rows.var(axis=0).mean()) or 1.0
        # A step of Adam moves every weight alike, so a logit moves with the number of features.
        return cls(rows.mean(axis=0), float(spread * rows.shape[1] / _USUAL_FEATURES))

    def with_head(self, backbone: Backbone, classes: int) -> Network:
        """The backbone, this scaling, and a head that starts from even odds."""
        model, size = backbone.model, len(self.mean)
        scaling = L.BatchNormalizationLayer(
            name=unused(model, "scaling"),
            affine=False,
            frozen=True,
            epsilon=0,
            precision=_head_precision(model),
            running_mean=Tensor(self.mean.astype(FLOAT)),
            running_var=Tensor(np.full(size, self.spread**2, FLOAT)),
        )
        flatten = L.FlattenLayer(name=unused(model, "flat"))
        head = _head(backbone, np.zeros((classes, size)), np.zeros(classes))
        return appended(model, [flatten, scaling, head])

    def folded(self, backbone: Backbone, trained: L.Layer) -> Network:
        """The backbone with the trained weights, and one layer that does the scaling's work too."""
        weights, head = trained.parameters(), trained[backbone.head]
        weight = np.asarray(head.weight, np.float64) / self.spread
        model = backbone.model.with_parameters({k: weights[k] for k in backbone.model.parameters()})
        return appended(model, [_head(backbone, weight, head.bias - weight @ self.mean)])


def _head(backbone: Backbone, weight: Array, bias: Array) -> L.Layer:
    return L.FullyConnectedLayer(
        name=backbone.head,
        outputs=len(bias),
        precision=_head_precision(backbone.model),
        weight=Tensor(weight.astype(FLOAT)),
        bias=Tensor(bias.astype(FLOAT)),
    )


def _head_precision(model: L.Layer) -> Precision:
    return "Float" if model.precision in ("Half", "Int8") else "Auto"
