"""A dotted path for each layer: that of its weights, of its module, or else its kind."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from layerbook.layers import (
    ActivationLayer,
    AttentionLayer,
    ConstantLayer,
    Layer,
    ParameterLayer,
    SumLayer,
)
from layerbook.layers.tree import join
from layerbook.ops.graph import Array
from layerbook.serialization.building.values import Variable, layer_of
from layerbook.tensor import Tensor

KeyOf = Callable[[Array], str | None]
_MOST_PARTS = 24  # of a path, which bounds how deep networks are nested
_SHORT_NAMES = {
    "Convolution": "conv",
    "TransposedConvolution": "deconv",
    "FullyConnected": "fc",
    "BatchNormalization": "bn",
    "LayerNormalization": "norm",
    "LocalResponseNormalization": "lrn",
    "RMSNormalization": "norm",
    "GroupNormalization": "norm",
    "InstanceNormalization": "norm",
    "PixelShuffle": "shuffle",
    "Pooling": "pool",
    "BandReducer": "global_pool",
}


def tidied(name: str) -> str:
    """Text from a file as a path."""
    parts = re.sub(r"[^\w.-]+", "_", str(name)[-400:]).split(".")
    return ".".join([part for part in parts if part.strip("_")][-_MOST_PARTS:])


def enclosing(*paths: str) -> str:
    """The longest path that all of these are, or lie within."""
    columns = zip(*(path.split(".") for path in paths))
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns))


def prefixes(path: str) -> Iterator[str]:
    """A path, and all that it lies within."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def named_weights(layer: Layer, key_of: KeyOf) -> dict[str, str]:
    """By field, the keys that the importer has asked for."""
    held = {field: getattr(layer, field) for field in layer.weight_fields()}
    keys = {field: isinstance(t, Tensor) and key_of(t.array) for field, t in held.items()}
    return {field: key for field, key in keys.items() if key}


def wanted_path(step: Variable, key_of: KeyOf) -> str:
    """The path that a layer's weights or its node call for, if any."""
    layer = layer_of(step)
    if isinstance(layer, ConstantLayer):
        return key_of(layer.value.array) or ""
    if inner := [child.name for _, child in layer.children() if child.name]:
        return enclosing(*map(tidied, inner), *([tidied(step.module)] if step.module else []))
    keys = named_weights(layer, key_of).values()
    if isinstance(layer, ParameterLayer) and keys:
        return next(iter(keys))
    if step.module and not layer.parameters():
        return ""
    owner = enclosing(*(key.rpartition(".")[0] for key in keys))
    # A weight that is tied to another module's does not take its layer along.
    is_own = not step.module or owner in prefixes(step.module)
    return owner if owner and is_own and owner == (step.module or owner) else tidied(step.name)


def with_own_children(layer: Layer, path: str) -> Layer:
    """Layers that have moved into this one are named by whole paths. It leaves what is theirs."""
    changes = {}
    for field, child in layer:
        if isinstance(child, Layer) and child.name:
            whole = tidied(child.name)
            own = whole.removeprefix(f"{path}.") if whole.startswith(f"{path}.") else field
            changes[field] = child.replace(name=None if own == field else own)
    names = [child.name or field for field, child in changes.items()]
    if len(set(names)) < len(names):  # one module made several of them
        changes = {field: child.replace(name=None) for field, child in changes.items()}
    return layer.replace(**changes) if changes else layer


def paths_of(steps: Sequence[Variable], taken: set[str], key_of: KeyOf) -> dict[Variable, str]:
    """A different path for each step. Those of the layers in its fields are kept free too."""
    modules = _modules(steps)
    wanted = {step: wanted_path(step, key_of) for step in steps}
    homes = {step: wanted[step] or modules[step] for step in steps}
    namesakes = Counter((homes[step], _kind(step)) for step in steps)
    # A module that is called again, such as a block's one ReLU, still counts as one layer.
    sizes = Counter(prefix for home, _ in namesakes for prefix in prefixes(home))
    weighted = {step for step in steps if layer_of(step).parameters()}
    holders = Counter(p for home in {homes[step] for step in weighted} for p in prefixes(home))
    counts: Counter[str] = Counter()

    def numbered(stem: str) -> Iterator[str]:
        while True:
            counts[stem] += 1
            yield f"{stem}{counts[stem]}"

    def is_main(step: Variable) -> bool:
        """Whether a layer does most of its module's work, and so goes by that module's name."""
        home = homes[step]
        if isinstance(layer_of(step), AttentionLayer):  # which may be one step of a whole block
            is_block = home.rpartition(".")[2].isdecimal() or holders[home] > 3
            return sizes[home] <= 8 and not is_block and step in weighted
        return bool(wanted[step]) or (step in weighted and holders[home] == 1 and sizes[home] <= 3)

    def candidates(step: Variable) -> Iterator[str]:
        home, kind = homes[step], _kind(step)
        if home and (sizes[home] == 1 or is_main(step)):
            yield home
            yield from numbered(f"{home}_")
        if home and namesakes[home, kind] == 1:
            yield join(home, kind)
        yield from numbered(join(home, kind))

    paths: dict[Variable, str] = {}
    # Layers with weights choose first, since their paths decide the weights' keys.
    for step in sorted(steps, key=lambda step: step not in weighted):
        for path in candidates(step):
            children = with_own_children(layer_of(step), path).children()
            own = {path, *(join(path, name) for name, _ in children)}
            if taken.isdisjoint(own):
                break
        paths[step] = path
        taken |= own
    return paths


def _modules(steps: Sequence[Variable]) -> dict[Variable, str]:
    """A step whose module is not known goes in the one that holds both its neighbours."""
    known = [tidied(step.module) if step.module is not None else None for step in steps]
    sides = []
    for order in known, known[::-1]:
        last = ""
        sides.append([last := last if module is None else module for module in order])
    return {step: enclosing(a, b) for step, a, b in zip(steps, sides[0], sides[1][::-1])}


def _kind(step: Variable) -> str:
    layer = layer_of(step)
    if isinstance(layer, ActivationLayer):
        return layer.mode.lower().replace("relu6", "relu")
    if isinstance(layer, SumLayer) and layer.mode == "Sum" and not layer.factors:
        return "add"
    kind = type(layer).__name__.removesuffix("Layer")
    return _SHORT_NAMES.get(kind, kind.lower())
