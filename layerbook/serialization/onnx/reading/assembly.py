"""From the draft's layers to a network that reads as if it had been written by hand."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from layerbook.errors import FormatError, ShapeError
from layerbook.layers import (
    ActivationLayer,
    BiasLayer,
    ConvolutionLayer,
    DAGNetwork,
    FullyConnectedLayer,
    Layer,
    PipelineNetwork,
    ReshapeLayer,
    Shared,
    TransposedConvolutionLayer,
)
from layerbook.serialization import limits
from layerbook.serialization.onnx.reading.draft import PRECISION_NAMES, Draft, Flow
from layerbook.serialization.shorthand import needed_links

_AFFINE = ConvolutionLayer, TransposedConvolutionLayer, FullyConnectedLayer
_SHORT_NAMES = {
    "Convolution": "conv",
    "TransposedConvolution": "deconv",
    "FullyConnected": "fc",
    "BatchNormalization": "bn",
    "LayerNormalization": "norm",
    "LocalResponseNormalization": "lrn",
    "Pooling": "pool",
    "BandReducer": "global_pool",
}


def assembled(draft: Draft, outputs: Sequence[Flow], metadata: dict[str, Any]) -> Layer:
    guards = {x: _batch_guard(draft, x) for x in draft.inputs if draft.needs_own_batch and x.ndim}
    steps, outputs = _merged(draft.flows, outputs, guards)
    if len(steps) > limits.MOST_LAYERS:
        raise FormatError(f"a model may have {limits.MOST_LAYERS:,} layers at most")
    names = _names(draft.inputs, steps)
    layers = _sharing([_layer(step).replace(name=names[step]) for step in steps])
    fields = metadata | {"precision": PRECISION_NAMES[draft.dtype], "layers": layers}
    inputs = [names[x] for x in draft.inputs]
    sources = {names[step]: tuple(names[x] for x in step.inputs) for step in steps}
    links = needed_links(inputs, layers, sources)
    ends = None if outputs == (steps[-1:] or draft.inputs) else [names[y] for y in outputs]
    if draft.inputs and not links and not ends and all(step.inputs for step in steps) and steps:
        network: Layer = PipelineNetwork.from_document(fields)
    else:
        wiring = {"inputs": inputs, "links": links, "outputs": ends}
        network = DAGNetwork.from_document(fields | wiring)
    return _with_input_shape(network, draft)


def _with_input_shape(network: Layer, draft: Draft) -> Layer:
    shapes = [[draft.fixed(x, axis) for axis in range(1, x.ndim)] for x in draft.inputs]
    if not shapes or not all(x.ndim for x in draft.inputs) or any(0 in shape for shape in shapes):
        return network  # input_shape cannot describe a scalar, or an empty axis
    declared = network.replace(input_shape=shapes if shapes[1:] else shapes[0])
    try:
        return declared.check()
    except ShapeError:  # the inputs' first axes are no common batch
        return network


def _layer(step: Flow) -> Layer:
    assert step.layer is not None
    return step.layer


def _batch_guard(draft: Draft, x: Flow) -> Flow:
    """A step that changes nothing, but refuses a batch for which the answer would be wrong."""
    layer = ReshapeLayer(shape=(draft.lengths(x, 0)[0], *[0] * (x.ndim - 1)))
    return Flow(x.shapes, x.dtype, "fixed_batch", layer, (x,))


def _merged(
    flows: Sequence[Flow], outputs: Sequence[Flow], guards: dict[Flow, Flow]
) -> tuple[list[Flow], list[Flow]]:
    """The steps that the outputs need, with each bias and activation in the layer before it."""
    uses = Counter(outputs)
    for step in reversed(flows):
        uses.update(step.inputs if uses[step] else ())
    steps, absorbed = list(guards.values()), dict(guards)
    for step in filter(uses.get, flows):
        alone = len(step.inputs) == 1 and uses[step.inputs[0]] == 1
        step.inputs = tuple(absorbed.get(x, x) for x in step.inputs)
        if alone and (both := _joined(step.inputs[0], _layer(step))):
            step.inputs[0].layer, absorbed[step] = both, step.inputs[0]
        else:
            steps.append(step)
    return steps, [absorbed.get(y, y) for y in outputs]


def _joined(x: Flow, then: Layer) -> Layer | None:
    first = x.layer
    if not isinstance(first, _AFFINE) or first.activation or first.precision != then.precision:
        return None
    if first.alpha != 1 or then.alpha != 1:
        return None
    if isinstance(then, ActivationLayer) and then.mode not in ("PReLU", "Linear"):
        plain = then == ActivationLayer(mode=then.mode)
        return first.replace(activation=then.mode if plain else then)
    if isinstance(then, BiasLayer) and first.bias is False:
        if isinstance(first, FullyConnectedLayer) and x.ndim > 2:
            fits = then.mode == "Element" and then.parameters()["bias"].shape == (first.outputs,)
        else:
            fits = then.mode == "Band"
        return first.replace(bias=then.bias) if fits else None
    return None


def _names(inputs: Sequence[Flow], steps: Sequence[Flow]) -> dict[Flow, str]:
    """A name for each: the file's where it has a telling one, or else a numbered kind."""
    names: dict[Flow, str] = {}
    taken: set[str] = set()
    counts: Counter[str] = Counter()
    # Keras starts every name with the model's.
    scopes = {step.name.partition("/")[0] for step in steps if "/" in step.name}
    model = f"{scopes.pop()}/" if len(scopes) == 1 else "/"
    for x in *inputs, *steps:
        given = re.sub(f"^{re.escape(model)}", "/", str(x.name))
        stem = "input" if x.layer is None and len(inputs) == 1 else _tidied(given, x.layer)
        name = stem
        while not name or name in taken:
            counts[prefix := f"{stem}_" if stem else _kind(x.layer)] += 1
            name = f"{prefix}{counts[prefix]}"
        taken.add(name)
        names[x] = name
    return names


def _kind(layer: Layer | None) -> str:
    if layer is None or isinstance(layer, ActivationLayer):
        return "input" if layer is None else layer.mode.lower().replace("relu6", "relu")
    kind = type(layer).__name__.removesuffix("Layer")
    return _SHORT_NAMES.get(kind, kind.lower())


def _tidied(name: str, layer: Layer | None) -> str:
    """The node /layer1/layer1.0/conv1/Conv becomes layer1.0.conv1, as in PyTorch."""
    parts = name[-200:].strip("/").split("/")
    parts = [
        part for part, after in zip(parts, [*parts[1:], ""]) if not after.startswith(f"{part}.")
    ]
    if name.startswith("/") and layer is not None:  # the last part is the operator's name
        parts = parts[:-1] if _is_module(layer) or len(parts) == 1 else [*parts[:-1], _kind(layer)]
    name = re.sub(r"[^\w.-]+", "_", ".".join(parts)).strip("._")
    return re.sub(r"\.activation$", "_activation", name)  # that path is a layer's own activation's


def _is_module(layer: Layer) -> bool:
    """Whether a layer is likely to be all that a module does, and not one step of it."""
    if isinstance(layer, ActivationLayer):
        return layer.mode not in ("Linear", "Negative", "Power", "Square", "Sqrt")
    return type(layer).__name__.removesuffix("Layer") in _SHORT_NAMES


def _sharing(layers: Sequence[Layer]) -> list[Layer]:
    """The layers, with each use of a tensor but the first as a reference to that."""
    owners: dict[tuple[int, bool], str] = {}
    result = []
    for layer in layers:
        shared = {}
        for field in layer.weight_fields():
            key = f"{layer.name}.{field}"
            # A running statistic is never one with a weight that is trained.
            owner = owners.setdefault((id(getattr(layer, field)), field.startswith("running")), key)
            if owner != key:
                shared[field] = Shared(owner)
        result.append(layer.replace(**shared) if shared else layer)
    return result
