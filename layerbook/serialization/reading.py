"""Reading our own format: a layer's document, and the other files that it names."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from layerbook.errors import FormatError, LayerbookError, ShapeError, WeightsError, listing
from layerbook.layers.base import FORMAT, Layer
from layerbook.layers.fields import Record
from layerbook.layers.problems import problems
from layerbook.layers.tree import Tree, with_weights
from layerbook.serialization import named_files
from layerbook.serialization.weights import WeightsFile
from layerbook.tensor import Tensor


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
            data["labels"] = named_files.labels_beside(folder, name)
        except FormatError as error:
            mistakes.append(f"labels: {error}")
            del data["labels"]
    stated = data.get("tokenizer")
    if isinstance(stated, str) or (isinstance(stated, dict) and "definition" not in stated):
        try:
            data["tokenizer"] = named_files.tokenizer_beside(folder, stated)
        except FormatError as error:
            mistakes += (f"tokenizer: {problem}" for problem in error.problems)
            del data["tokenizer"]
    if source is None:
        return Layer.from_document(data, mistakes).check(on_load=True)
    if stored := list(_stored_fields(data)):
        tensors = source.read(folder)
        _restore(stored, tensors)
        return _filled(Layer.from_document(data, mistakes), source, tensors)
    with ThreadPoolExecutor(1) as pool:
        # Reading and hashing release the GIL, and take about as long as checking the document.
        # A download, though, waits until the document is known to be good.
        early = pool.submit(source.read, folder) if source.is_at_hand() else None
        try:
            model = Layer.from_document(data, mistakes)
        except FormatError as error:
            if early and isinstance(fault := early.exception(), LayerbookError):
                raise FormatError(*error.problems, str(fault)) from None
            raise
        return _filled(model, source, early.result() if early else source.read(folder))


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
    model = with_weights(model, {key: tensors[key] for key in awaited if key in tensors})
    try:
        model.check(on_load=True)
    except ShapeError as error:
        if not faults:
            raise
        faults.append(str(error))
    if faults:
        raise WeightsError("\n".join(faults))
    return model
