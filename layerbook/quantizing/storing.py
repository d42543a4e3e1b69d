"""A model in Float to measure against, and the same with narrower precisions and weights."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from layerbook.errors import LayerbookError
from layerbook.layers import Layer
from layerbook.layers.tree import AnyLayer, Tree, transformed
from layerbook.ops.graph import FLOAT, HALF, Array
from layerbook.ops.types import is_float
from layerbook.tensor import Tensor

_WIDE = "Float", "Double"
_DEAD = 2.0**-16  # of a weight's largest element
_STATISTICS = "running_mean", "running_var"  # which Half does not round


def in_float(model: AnyLayer) -> AnyLayer:
    """With float32 weights, and in Float except where a layer inside states Float or Double."""
    tree = Tree(model)

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        if "weight_scale" in layer.weight_fields():  # nothing shows how near it is to the original
            raise LayerbookError("the model is already quantised; give the one it was made from")
        fields: dict[str, Any] = {}
        if tree.parents[path] is None:
            fields = {"precision": "Float", "output_precision": None}
        elif layer.precision != "Auto" and (layer.is_container or layer.precision not in _WIDE):
            fields = {"precision": "Auto"}
        for field, held in _tensors(layer).items():
            if is_float(held.dtype) and held.dtype != FLOAT and layer.precision != "Double":
                fields[field] = Tensor(held.array.astype(FLOAT))
        return fields

    return transformed(model, changes)


def halved(tree: Tree, out_of_range: Container[str]) -> tuple[dict[str, Tensor], set[str]]:
    """The weights to store as float16, by key, and the paths of the layers that cannot be Half."""
    narrow = {key: _in_half(held.array) for key, held in tree.tensors().items()}
    wide, users = set(), dict[str, list[str]]()
    for path, layer in tree.layers.items():
        fields = [field for field in layer.weight_fields() if field not in _STATISTICS]
        keys = [tree.owner(path, field) for field in fields]
        is_stated = any(tree.layers[at].precision in _WIDE for at in [*tree.lineage(path)][:-1])
        is_unfit = path in out_of_range or any(narrow[key] is None for key in keys)
        if is_stated or (is_unfit and not layer.is_container):
            wide.add(path)
        for key in keys:
            users.setdefault(key, []).append(path)
    # Vectors, such as biases, are too small to be worth any error.
    return {
        key: Tensor.adopt(array)
        for key, array in narrow.items()
        if array is not None and array.ndim > 1 and key in users and wide.isdisjoint(users[key])
    }, wide


def _in_half(array: Array) -> Array | None:
    """None if the weight is too large or too small for float16."""
    if not is_float(array.dtype):
        return array
    peak = max(array.max(initial=0), -array.min(initial=0))
    is_tiny = array.ndim > 1 and 0 < peak < 2.0**-12  # a tiny bias hardly matters
    if is_tiny or peak > np.finfo(HALF).max:
        return None
    narrow = array.astype(HALF)
    if array.ndim > 1 and array.size:
        # Of a channel that died in training, float16 keeps a few stray bits. The layer would then
        # look pruned, and lose its fast paths.
        narrow[np.abs(array).reshape(len(array), -1).max(1) < min(peak, 1) * _DEAD] = 0
    return narrow


def narrowed(
    model: AnyLayer,
    halves: Mapping[str, Tensor],
    wide: Container[str],
    integers: Mapping[str, tuple[Array, Array]],
    output_precision: str,
) -> AnyLayer:
    """The Float model in Half, but for the `wide` layers and those with `integers` and scales."""
    tree = Tree(model)

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        keys = {field: tree.key(path, field) for field in _tensors(layer)}
        fields: dict[str, Any] = {f: halves[key] for f, key in keys.items() if key in halves}
        parent = tree.parents[path]
        if path in integers:
            weight, scales = map(Tensor, integers[path])
            fields |= {"precision": "Int8", "weight": weight, "weight_scale": scales}
        elif path in wide:
            if layer.precision == "Auto" and parent not in wide:
                fields["precision"] = "Float"
        elif parent is None or parent in wide or parent in integers:
            fields["precision"] = "Half"
        return fields | ({"output_precision": output_precision} if parent is None else {})

    return transformed(model, changes)


def _tensors(layer: Layer) -> dict[str, Tensor]:
    held = {field: getattr(layer, field) for field in layer.weight_fields()}
    return {field: tensor for field, tensor in held.items() if isinstance(tensor, Tensor)}
