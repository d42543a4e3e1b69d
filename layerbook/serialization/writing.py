"""Writing our own format: which tensors leave the JSON, and which old weights are removed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from layerbook import jsontext
from layerbook.errors import FormatError, LayerbookError, listing
from layerbook.layers.base import FORMAT, Layer, require_finite
from layerbook.layers.tree import Tree, transformed
from layerbook.serialization import disk, weights
from layerbook.serialization.limits import (
    MOST_FILE_BYTES,
    MOST_UNPACKED_BYTES,
    check_size,
    tensor_values,
)
from layerbook.serialization.weights import WeightsFile
from layerbook.tensor import Tensor

MOST_INLINE = 1024  # values: of all weights together, and of any one constant
_MOST_IN_DENSE_FILE = 16  # values of a constant, in a file that is written densely (see `render`)


def write(model: Layer, path: Path) -> None:
    tree = Tree(model.check(on_load=True))  # a file that would not load is worse than an error now
    require_finite(tree.tensors())
    _check_users_layers(tree)
    head: dict[str, Any] = {"format": FORMAT, "class": type(model).__name__}
    companions = {}
    if tensors := _large_tensors(tree):
        source, content = weights.pack(path.stem, tensors)
        check_size("the weights file", len(content), MOST_UNPACKED_BYTES)
        companions[source.file] = content
        head["weights"] = source.replace(absent=tree.missing()).model_dump(exclude_defaults=True)
        model = _emptied(model, tensors)
    document = head | model.document()
    jsontext.check_structure(document)
    text = jsontext.render(document).encode()
    check_size("the file", len(text), MOST_FILE_BYTES)
    with disk.saving_in(path.parent):
        outdated = _named_weights(path)
        disk.commit(path, text, companions)
        if outdated and outdated.file not in companions:
            _discard(outdated, path)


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


def _named_weights(path: Path) -> WeightsFile | None:
    """The weights file that the model at this path names, if there is such a model."""
    with suppress(LayerbookError, OSError, ValidationError):
        with disk.opened(path, "the file", MOST_FILE_BYTES) as file:
            data, _ = jsontext.parse(file.read())
        return WeightsFile.model_validate(data.get("weights") if isinstance(data, dict) else None)
    return None


def _discard(outdated: WeightsFile, path: Path) -> None:
    """Remove weights that a save to this path wrote, unless another file may need them."""
    if outdated.repository or outdated.file != weights.packed_name(path.stem, outdated.sha256):
        return
    with suppress(OSError):  # the save has succeeded, and when in doubt weights are kept
        if not any(_may_need(other, outdated) for other in path.parent.iterdir()):
            path.with_name(outdated.file).unlink()


def _may_need(path: Path, source: WeightsFile) -> bool:
    """Whether a file may be a model with these weights, whatever its name and encoding."""
    if path.name == source.file or not path.is_file():
        return False
    if path.is_symlink() and path.samefile(path.with_name(source.file)):
        return True  # a model may know the weights by this name
    with open(path, "rb") as file:
        if not file.read(4096).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
            return False
        # Searching spares us from parsing a large file of data. No editor escapes hex digits.
        # Without its zero bytes, UTF-16 or UTF-32 spells them as UTF-8 does.
        mark, text = source.sha256[:16].encode(), b""
        file.seek(0)
        while mark not in text:
            if not (block := file.read(1 << 20)):
                return False
            text = text[-len(mark) :] + block.replace(b"\0", b"")
    named = _named_weights(path)  # None for a model with a mistake, which may yet be mended
    if named is None:
        return True
    theirs = path.parent / named.file  # some file systems know one file by several spellings
    return theirs.exists() and theirs.samefile(path.with_name(source.file))
