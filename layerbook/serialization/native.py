"""Our own format: a layer's document, and the weights file and labels file that it may name."""

import json
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from layerbook import jsontext
from layerbook.errors import FormatError, LayerbookError, ShapeError, WeightsError, listing
from layerbook.layers.base import FORMAT, Layer, require_finite
from layerbook.layers.fields import Record
from layerbook.layers.problems import problems
from layerbook.layers.tree import Tree, join, transformed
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
MOST_LABELS_BYTES = 2**26


class _Extras(Record):
    """What a file has, and a layer does not."""

    weights: WeightsFile | None = None


def read(data: Any, found: Sequence[str], folder: Path) -> Layer:
    """The model in a parsed file from `folder`. `found` has the problems met in its text."""
    if not isinstance(data, dict) or data.get("format", FORMAT) != FORMAT:
        return Layer.from_document(data, found)  # which says what is wrong
    mistakes, source = list(found), None
    extras = {"weights": data.pop("weights", None)}
    try:
        source = _Extras.model_validate(extras).weights
    except ValidationError as error:
        mistakes += problems(error, extras, _Extras, {})
    if isinstance(name := data.get("labels"), str):
        try:
            data["labels"] = _labels(folder, name)
        except FormatError as error:
            mistakes.append(f"labels: {error}")
            del data["labels"]
    stored = list(_stored_fields(data)) if source else []
    if source and stored:
        tensors = source.read(folder)
        _restore(stored, tensors)
    model = Layer.from_document(data, mistakes)
    if source is None:
        return model.check()
    return _filled(model, source, tensors if stored else source.read(folder))


def _labels(folder: Path, name: str) -> list[str]:
    if not weights.is_plain_name(name) or not name.isprintable() or name[-4:].lower() != ".txt":
        raise FormatError(
            f"needs a list, or the name of a .txt file in the model's own folder, got {name!r:.80}"
        )
    with disk.opened(disk.beside(folder, name), name, MOST_LABELS_BYTES) as file:
        raw = file.read()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise FormatError(f"{name} is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    labels = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    if "" in labels:  # to skip it or to count it would shift every later label, one way or another
        raise FormatError(f"line {labels.index('') + 1} of {name} is blank, and needs a label")
    return labels


def _stored_fields(data: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each layer and field whose value is {"stored": key}."""
    if isinstance(data, dict):
        for field, value in data.items():
            match value:
                case {"stored": str()} if len(value) == 1 and field != "links":
                    yield data, field
                case {"class": _}:
                    yield from _stored_fields(value)
                case [{"class": _}, *_]:
                    for layer in value:
                        yield from _stored_fields(layer)


def _restore(fields: list[tuple[dict[str, Any], str]], tensors: dict[str, Tensor]) -> None:
    """Move the tensors that these fields name into them."""
    keys = [layer[field]["stored"] for layer, field in fields]
    if missing := [key for key in keys if key not in tensors]:
        raise WeightsError(f"the weights file lacks these constants: {listing(missing)}")
    taken = {key: tensors.pop(key) for key in set(keys)}
    for (layer, field), key in zip(fields, keys):
        layer[field] = taken[key]


def _filled(model: Layer, source: WeightsFile, tensors: Mapping[str, Tensor]) -> Layer:
    """The model with its weights. All that are missing, unused or misshapen make one error."""
    awaited, absent = dict.fromkeys(Tree(model).missing()), set(source.absent)
    faults = []
    if missing := [key for key in awaited if key not in tensors and key not in absent]:
        faults.append(f"{source.file} lacks these weights: {listing(missing)}")
    if unused := [key for key in tensors if key not in awaited]:
        faults.append(f"the model has no place for these in {source.file}: {listing(unused)}")
    model = model.with_parameters({key: tensors[key] for key in awaited if key in tensors})
    try:
        model.check()
    except ShapeError as error:
        if not faults:
            raise
        faults.append(str(error))
    if faults:
        raise WeightsError("\n".join(faults))
    return model


def write(model: Layer, path: Path) -> None:
    tree = Tree(model.check())  # a file that would not load is worse than an error now
    require_finite(tree.tensors())
    head: dict[str, Any] = {"format": FORMAT}
    companions = {}
    if tensors := _large_tensors(tree):
        source, content = weights.pack(path.stem, tensors)
        check_size("the weights file", len(content), MOST_UNPACKED_BYTES)
        companions[source.file] = content
        described = source.replace(absent=tree.missing()).model_dump(exclude_defaults=True)
        head["weights"] = described
        model = _emptied(model, tensors)
    document = model.document()
    jsontext.check_structure(document)
    text = jsontext.render(
        {"format": FORMAT, "class": document["class"]} | head | document
    ).encode()
    check_size("the file", len(text), MOST_FILE_BYTES)
    with disk.saving_in(path.parent):
        outdated = _own_weights(path)
        disk.commit(path, text, companions)
        if outdated and outdated.file not in companions:
            with suppress(OSError):  # the save has succeeded, and when in doubt weights are kept
                if not any(_mentions(other, outdated) for other in path.parent.iterdir()):
                    (path.parent / outdated.file).unlink()


def _large_tensors(tree: Tree) -> dict[str, Tensor]:
    """What goes in the weights file: every weight, unless they are few, and large constants."""
    parameters = tree.tensors()
    tensors = {
        key: value
        for path, layer in tree.layers.items()
        for field, value in layer.__dict__.items()
        if isinstance(value, Tensor) and value.array.size > MOST_INLINE
        if (key := join(path, field)) not in parameters
    }
    if tensors or sum(tensor.array.size for tensor in parameters.values()) > MOST_INLINE:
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

    def changes(path: str, layer: Layer) -> dict[str, Any]:
        needed = layer.weight_fields()
        fields: dict[str, Any] = {
            field: None if field in needed else _Stored(tensors[key], key)
            for field in layer.__dict__
            if (key := join(path, field)) in tensors and isinstance(getattr(layer, field), Tensor)
        }
        optional = [
            field for field in layer.optional_fields() if field in fields or field not in needed
        ]
        return fields | {field: field in needed for field in optional} if fields else {}

    return transformed(model, changes)


def _own_weights(path: Path) -> WeightsFile | None:
    """The weights file that an earlier save to this path wrote, if the model there names one."""
    with suppress(LayerbookError, OSError, ValidationError):
        with disk.opened(path, "the file", MOST_FILE_BYTES) as file:
            data, _ = jsontext.parse(file.read())
        source = WeightsFile.model_validate(data.get("weights") if isinstance(data, dict) else None)
        if not source.repository and source.file == weights.packed_name(path.stem, source.sha256):
            return source
    return None


def _mentions(path: Path, source: WeightsFile) -> bool:
    """Whether a file may be a model that needs these weights, whatever its name or encoding."""
    if path.name == source.file or not path.is_file():
        return False
    if path.is_symlink() and path.samefile(path.with_name(source.file)):
        return True
    with open(path, "rb") as file:
        if not file.read(4096).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
            return False
        mark = source.sha256[:16]  # part of the name, and one that JSON never escapes
        spellings = (mark.encode(code).rstrip(b"\0") for code in ("utf-8", "utf-16le", "utf-32le"))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(spelling) >= 0 for spelling in spellings)
