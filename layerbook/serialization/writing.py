"""Writing our own format: which tensors leave the JSON, and which old weights are removed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerbook import jsontext
from layerbook.errors import FormatError, listing
from layerbook.layers.base import FORMAT, Layer, require_finite
from layerbook.layers.networks import Network
from layerbook.layers.tree import Tree, transformed
from layerbook.serialization import named_files, weights
from layerbook.serialization.limits import (
    MOST_FILE_BYTES,
    MOST_UNPACKED_BYTES,
    check_size,
    tensor_values,
)
from layerbook.serialization.replacing import replace_model
from layerbook.tensor import Tensor

MOST_INLINE = 1024  # values: of all weights together, and of any one constant
_MOST_IN_DENSE_FILE = 16  # values of a constant, in a file that is written densely (see `render`)


def write(model: Layer, path: Path) -> None:
    tree = Tree(model.check(on_load=True))  # a file that would not load is worse than an error now
    require_finite(tree.tensors())
    _check_users_layers(tree)
    head: dict[str, Any] = {"format": FORMAT, "class": type(model).__name__}
    companions, source = {}, None
    if tensors := _large_tensors(tree):
        source, content = weights.pack(path.stem, tensors)
        check_size("the weights file", len(content), MOST_UNPACKED_BYTES)
        companions[source.file] = content
        head["weights"] = source.replace(absent=tree.missing()).model_dump(exclude_defaults=True)
        model = _emptied(model, tensors)
    document = head | model.document()
    if isinstance(model, Network) and model.tokenizer:
        name = named_files.tokenizer_name(model.tokenizer)
        companions[name] = document["tokenizer"].pop("definition").encode()
        check_size("the tokenizer", len(companions[name]), named_files.MOST_TEXT_BYTES)
        document["tokenizer"] = {"file": name} | document["tokenizer"]
    jsontext.check_structure(document)
    text = jsontext.render(document).encode()
    check_size("the file", len(text), MOST_FILE_BYTES)
    replace_model(path, text, companions, source)


def _check_users_layers(tree: Tree) -> None:
    """Refuse a field of a user's layer that would not be read back, such as an enum."""
    if all(type(layer).__module__.startswith("layerbook.") for layer in tree.layers.values()):
        return
    document = _emptied(tree.root, tree.tensors()).document()
    if taken := [field for field in ("format", "weights") if field in document]:
        raise FormatError(
            f"a file has its own use for {listing(taken)} at the top level; rename that field, "
            "or put the layer in a PipelineNetwork"
        )
    try:
        Layer.from_document(*jsontext.parse(jsontext.render(document)))
    except FormatError as error:
        raise FormatError(*(f"could not be loaded again: {p}" for p in error.problems)) from None


def _large_tensors(tree: Tree) -> dict[str, Tensor]:
    """What goes in the weights file: every weight, unless they are few, and large constants."""
    parameters = tree.tensors()
    constants = {
        key: value
        for path, layer in tree.layers.items()
        for field, value in layer.__dict__.items()
        if isinstance(value, Tensor) and (key := tree.key(path, field)) not in parameters
    }
    together = sum(tensor.array.size for tensor in parameters.values())
    if max([together, *(tensor.array.size for tensor in constants.values())]) <= MOST_INLINE:
        return {}
    most = _MOST_IN_DENSE_FILE if tree.root.signature else MOST_INLINE
    tensors = {key: value for key, value in constants.items() if value.array.size > most}
    tensors |= parameters
    for key, tensor in tensors.items():
        tensor_values(key, tensor.shape)
    return tensors


class _Stored(Tensor):
    """A constant that is written as its key in the weights file."""

    __slots__ = ("_key",)

    def __init__(self, tensor: Tensor, key: str) -> None:
        self._array, self._key = tensor.array, key

    def document(self) -> dict[str, Any]:
        return {"stored": self._key}


def _emptied(model: Layer, tensors: Mapping[str, Tensor]) -> Layer:
    """The model without these tensors, but still saying which optional weights it has."""
    tree = Tree(model)

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for field, value in layer.__dict__.items():
            if isinstance(value, Tensor) and (key := tree.key(path, field)) in tensors:
                if field in layer.weight_fields():
                    fields[field] = True if field in layer.optional_fields() else None
                else:
                    fields[field] = _Stored(value, key)
        return fields

    return transformed(model, changes)
