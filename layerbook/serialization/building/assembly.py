"""From the builder's layers to a network that reads as if it had been written by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerbook.errors import FormatError
from layerbook.layers import (
    Layer,
    Shared,
)
from layerbook.layers.tree import join
from layerbook.serialization import limits
from layerbook.serialization.building.builder import PRECISION_NAMES, Builder
from layerbook.serialization.building.nesting import Block, Wiring, grouped
from layerbook.serialization.building.paths import (
    KeyOf,
    enclosing,
    named_weights,
    paths_of,
    tidied,
    with_own_children,
)
from layerbook.serialization.building.patterns import simplified
from layerbook.serialization.building.values import Variable, layer_of
from layerbook.tensor import Tensor


def assembled(
    builder: Builder, outputs: Sequence[Variable], own_fields: dict[str, Any], is_part: bool = False
) -> Layer:
    """The weights of a network that `is_part` of a model get their keys with all the others."""
    steps, outputs = simplified(builder, outputs)
    if len(steps) > limits.MOST_LAYERS:
        raise FormatError(f"a model may have {limits.MOST_LAYERS:,} layers at most")
    inputs = _input_names(builder.inputs)
    taken = set(inputs.values())
    found = paths_of(steps, taken, builder.key_of)
    paths = {step: found[step] for step in steps}
    root = grouped(paths, taken)
    _keep_projections_keys(builder, paths, taken)
    layers = (
        {x: layer_of(x) for x in steps} if is_part else _Keys(paths, builder.key_of).settled(root)
    )
    fields = own_fields | {"precision": PRECISION_NAMES[builder.dtype]}
    return Wiring(paths, layers, inputs, outputs).network(root, inputs, outputs, fields)


def _keep_projections_keys(
    builder: Builder, paths: Mapping[Variable, str], taken: set[str]
) -> None:
    """A layer that has moved into another keeps the keys that its own path would have given it."""
    for step, path in paths.items():
        for _, child in layer_of(step):
            own = tidied(child.name) if isinstance(child, Layer) and child.name else ""
            if own and enclosing(path, own) != path:
                keys = {join(own, field): getattr(child, field) for field in child.weight_fields()}
                if taken.isdisjoint([own, *keys]):
                    taken |= {own, *keys}
                    for key, weight in keys.items():
                        if isinstance(weight, Tensor):
                            builder.name_weight(weight.array, key)


def _input_names(inputs: Sequence[Variable]) -> dict[Variable, str]:
    names: dict[str, Variable] = {}
    for position, x in enumerate(inputs):
        name = (tidied(x.name) if inputs[1:] else "") or "input"
        while name in names:
            name = f"{name}_{position}"
        names[name] = x
    return {x: name for name, x in names.items()}


class _Keys:
    """Gives weights the keys that were asked for, and makes each further use a reference."""

    def __init__(self, paths: Mapping[Variable, str], key_of: KeyOf) -> None:
        self._paths, self._key_of = paths, key_of
        self._owners: dict[tuple[int, bool], str] = {}
        self._taken: set[str] = set()

    def settled(self, root: Block) -> dict[Variable, Layer]:
        parents = _parents(root)
        layers = {step: with_own_children(layer_of(step), self._paths[step]) for step in parents}
        # A weight goes first to a layer whose own path gives it its key, then to one that can
        # state that key, and last to any.
        for claim in range(3):
            for step, parent in parents.items():
                layers[step] = self._claimed(layers[step], parent, self._paths[step], claim)
        return layers

    def _claimed(self, layer: Layer, parent: str, path: str, claim: int) -> Layer:
        wanted, stated = named_weights(layer, self._key_of), dict(layer.weight_keys or {})
        changes = layer.mapped_children(
            lambda step, child: self._claimed(child, parent, join(path, step), claim)
        )
        for field in layer.weight_fields():
            # A running statistic is never one with a weight that is trained.
            tensor = id(getattr(layer, field)), field.startswith("running")
            key, goal = layer.weight_key(parent, path, field), wanted.get(field)
            if tensor not in self._owners:
                if goal in self._taken:  # by another part of a parameter that the exporter cut up
                    goal = None
                if claim and goal and enclosing(parent, goal) == parent != goal:
                    key, stated[field] = goal, goal[len(parent) + 1 :] if parent else goal
                    changes["weight_keys"] = stated
                if key == goal or claim == 2:
                    self._owners[tensor] = key
                    self._taken.add(key)
            elif claim == 2 and self._owners[tensor] != key:
                changes[field] = Shared(self._owners[tensor])
        return layer.replace(**changes) if changes else layer


def _parents(block: Block) -> dict[Variable, str]:
    """The path of the network that each step is in."""
    found: dict[Variable, str] = {}
    for item in block.items:
        found |= _parents(item) if isinstance(item, Block) else {item: block.path}
    return found
