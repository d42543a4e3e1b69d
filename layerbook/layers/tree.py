"""Layers inside layers: their paths, their weights' keys, and the references between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from layerbook.errors import (
    FormatError,
    LayerbookError,
    UnknownNameError,
    WeightsError,
    listing,
    suggestion,
)
from layerbook.layers.fields import Shared
from layerbook.ops.graph import Value
from layerbook.tensor import Tensor

if TYPE_CHECKING:
    from layerbook.layers.base import Layer

AnyLayer = TypeVar("AnyLayer", bound="Layer")


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Tap(NamedTuple):
    """Outputs to take from inside a model: all those of a layer, or the one at `position`."""

    path: str
    name: str
    position: int | None = None

    def chosen(self, results: Mapping[str, tuple[Value, ...]]) -> dict[str, Value]:
        """By name, from the outputs of every layer that was run."""
        outputs = results.get(self.path, ())
        if self.position is not None:
            outputs = outputs[self.position : self.position + 1]
        if not outputs:
            raise LayerbookError(f"{self.name} is never run, so it has no output")
        return {f"{self.name}:{i}" if i else self.name: y for i, y in enumerate(outputs)}


class Tree:
    """Every layer in a model by its path, and every weight by its key."""

    def __init__(self, root: Layer) -> None:
        self.root, self._misses = root, 0
        self.layers: dict[str, Layer] = {}
        self.parents: dict[str, str | None] = {}
        self.children: dict[str, list[tuple[str, Layer]]] = {}
        self.weights: dict[str, Any] = {}
        self.holders: dict[str, str] = {}  # by key, the path of the layer that has the weight
        self._keys: dict[tuple[str, str], str] = {}
        self.frozen: set[str] = set()  # the paths of frozen layers, and of all inside them
        self._add(root, root.root_path, None, "")

    def _add(self, layer: Layer, name: str, parent: str | None, network: str) -> None:
        if (path := join(parent or "", name)) in self.layers:
            raise FormatError(f"two layers have the path {path}; rename one")
        self.layers[path], self.parents[path] = layer, parent
        if layer.frozen or parent in self.frozen:
            self.frozen.add(path)
        for field in layer.weight_fields():
            key = self._keys[path, field] = layer.weight_key(network, path, field)
            if key in self.weights:
                raise FormatError(f"two weights have the key {key}; rename one, or share it")
            self.weights[key], self.holders[key] = getattr(layer, field), path
        self.children[path] = list(layer.children())
        for step, child in self.children[path]:
            self._add(child, step, path, path if layer.is_container else network)

    def key(self, path: str, field: str) -> str:
        """The key of what a layer holds in a field."""
        return self._keys.get((path, field)) or join(path, field)

    def tensors(self) -> dict[str, Tensor]:
        return {key: held for key, held in self.weights.items() if isinstance(held, Tensor)}

    def missing(self) -> list[str]:
        return [key for key, held in self.weights.items() if not isinstance(held, (Tensor, Shared))]

    def path_of(self, name: str) -> str:
        """A layer's path from that path, or from a name that only one layer has."""
        if (name := str(name)) in self.layers:
            return name
        paths = [path for path, layer in self.layers.items() if layer.name == name]
        if len(paths) > 1:
            raise LayerbookError(f"{name} could be {listing(paths)}; give the whole path")
        if not paths:
            raise UnknownNameError(f"there is no layer {name}{suggestion(name, self.layers)}")
        return paths[0]

    def tap(self, name: str) -> Tap:
        """What a name gives outputs from: a layer, or else an output in a signature."""
        ports = [
            Tap(path, name, position)
            for path, layer in self.layers.items()
            for position, port in enumerate(layer.signature.outputs if layer.signature else ())
            if port.name == name
        ]
        if not ports or any(name in (path, layer.name) for path, layer in self.layers.items()):
            return Tap(path := self.path_of(name), path)
        if ports[1:] and ports[0].path != self.root.root_path:
            raise LayerbookError(
                f"{name} is an output of each of {listing([p.path for p in ports])}"
            )
        return ports[0]

    def lineage(self, path: str) -> Iterator[str]:
        """A layer's path, then those of the layers around it, innermost first."""
        at: str | None = path
        while at is not None:
            yield at
            at = self.parents[at]

    def find(self, path: str, reference: str, among: Mapping[str, Any], own: str) -> str:
        """What a reference in the layer at `path` names: the nearest match other than `own`."""
        for around in [*self.lineage(path)][1:]:
            if (found := join(around, reference)) in among and found != own:
                return found
        self._misses += 1  # looking through every key for each of many would take far too long
        hint = suggestion(reference, (k for k in among if k != own)) if self._misses <= 10 else ""
        raise FormatError(f"{own or 'the layer'}: there is no {reference} to share{hint}")

    def owner(self, path: str, field: str) -> str:
        """The key under which a layer's weight is stored: its own, unless it is shared."""
        key = self.key(path, field)
        held = self.weights[key]
        if not isinstance(held, Shared):
            return key
        owner = self.find(path, held.key, self.weights, key)
        if isinstance(further := self.weights[owner], Shared):
            raise FormatError(f"{key}: {owner} is itself shared; refer to {further.key} instead")
        return owner

    def scale_of(self, key: str) -> str | None:
        """The stored key of the `weight_scale` that a weight is multiplied by, if it has one."""
        path = self.holders[key]
        is_scaled = (path, "weight_scale") in self._keys and key == self.key(path, "weight")
        return self.owner(path, "weight_scale") if is_scaled else None

    def check_references(self) -> None:
        problems: list[str] = []
        for path, layer in self.layers.items():
            try:
                layer.check_references(self, path)
            except FormatError as error:
                problems += error.problems
        if problems:
            raise FormatError(*problems)


def transformed(root: AnyLayer, changes: Callable[[str, Layer], dict[str, Any]]) -> AnyLayer:
    """A model in which each layer has the fields that `changes(path, layer)` gives."""

    def visit(layer: Any, path: str) -> Any:
        fields = changes(path, layer) | layer.mapped_children(lambda n, c: visit(c, join(path, n)))
        return layer.rebuilt(fields) if fields else layer

    result: AnyLayer = visit(root, root.root_path)
    return result


def with_weights(root: AnyLayer, weights: Mapping[str, Any]) -> AnyLayer:
    tree = Tree(root)
    known = tree.weights
    if unused := [key for key in weights if key not in known or isinstance(known[key], Shared)]:
        hint = suggestion(unused[0], known) if len(unused) == 1 and unused[0] not in known else ""
        raise WeightsError(f"the model has no place for these weights: {listing(unused)}{hint}")

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        keys = {field: tree.key(path, field) for field in layer.weight_fields()}
        given = {field: weights[key] for field, key in keys.items() if key in weights}
        # An optional weight that is still awaited must not lapse when `weight` arrives.
        awaited = {f: True for f in layer.optional_fields() if f in keys and known[keys[f]] is None}
        return awaited | given if given else {}

    return transformed(root, changes)
