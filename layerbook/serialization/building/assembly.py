"""From the builder's layers to a network that reads as if it had been written by hand."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from layerbook.errors import FormatError
from layerbook.layers import (
    ActivationLayer,
    BiasLayer,
    ConvolutionLayer,
    DAGNetwork,
    FullyConnectedLayer,
    Layer,
    PipelineNetwork,
    Shared,
    TransposedConvolutionLayer,
)
from layerbook.serialization import limits
from layerbook.serialization.building.builder import PRECISION_NAMES, Builder
from layerbook.serialization.building.values import Variable
from layerbook.serialization.shorthand import needed_links

_AFFINE = ConvolutionLayer, TransposedConvolutionLayer, FullyConnectedLayer
_SHORT_NAMES = {
    "Convolution": "conv",
    "TransposedConvolution": "deconv",
    "FullyConnected": "fc",
    "BatchNormalization": "bn",
    "LayerNormalization": "norm",
    "RMSNormalization": "norm",
    "GroupNormalization": "norm",
    "InstanceNormalization": "norm",
    "Embedding": "embedding",
    "PixelShuffle": "shuffle",
    "LocalResponseNormalization": "lrn",
    "Pooling": "pool",
    "BandReducer": "global_pool",
}


def assembled(builder: Builder, outputs: Sequence[Variable], own_fields: dict[str, Any]) -> Layer:
    steps, outputs = _merged(builder.variables, outputs)
    if len(steps) > limits.MOST_LAYERS:
        raise FormatError(f"a model may have {limits.MOST_LAYERS:,} layers at most")
    names = _names(builder.inputs, steps)
    layers = _sharing([_layer(step).replace(name=names[step]) for step in steps])
    fields = own_fields | {"precision": PRECISION_NAMES[builder.dtype], "layers": layers}
    inputs = [names[x] for x in builder.inputs]
    sources = {names[step]: tuple(names[x] for x in step.inputs) for step in steps}
    links = needed_links(inputs, layers, sources)
    ends = None if outputs == (steps[-1:] or builder.inputs) else [names[y] for y in outputs]
    if builder.inputs and not links and not ends and all(step.inputs for step in steps) and steps:
        return PipelineNetwork.from_document(fields)
    return DAGNetwork.from_document(fields | {"inputs": inputs, "links": links, "outputs": ends})


def _layer(step: Variable) -> Layer:
    assert step.layer is not None
    return step.layer


def _merged(
    variables: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """The steps that the outputs need, with each bias and activation in the layer before it."""
    uses = Counter(outputs)
    for step in reversed(variables):
        uses.update(step.inputs if uses[step] else ())
    steps: list[Variable] = []
    absorbed: dict[Variable, Variable] = {}
    for step in filter(uses.get, variables):
        alone = len(step.inputs) == 1 and uses[step.inputs[0]] == 1
        step.inputs = tuple(absorbed.get(x, x) for x in step.inputs)
        if alone and (both := _joined(step.inputs[0], _layer(step))):
            step.inputs[0].layer, absorbed[step] = both, step.inputs[0]
        else:
            steps.append(step)
    return steps, [absorbed.get(y, y) for y in outputs]


def _joined(x: Variable, then: Layer) -> Layer | None:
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


def _names(inputs: Sequence[Variable], steps: Sequence[Variable]) -> dict[Variable, str]:
    """A name for each: the file's where it has a telling one, or else a numbered kind."""
    names: dict[Variable, str] = {}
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
