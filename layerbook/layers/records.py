"""A record's fields: which are weights, their defaults, and their values as JSON data."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from layerbook.layers.fields import IS_WEIGHT, Record, Shared, choices
from layerbook.tensor import Tensor

_WRITTEN_LAST = {"weight_keys": 1, "scores": 1, "layers": 2, "links": 3, "labels": 4}


@cache
def weight_fields(kind: type[Record]) -> dict[str, bool]:
    """Each field of type Weight or OptionalWeight, and whether it is the second."""
    return {
        name: bool in getattr(field.annotation, "__args__", ())
        for name, field in kind.model_fields.items()
        if IS_WEIGHT in field.metadata
    }


@cache
def default_values(kind: type[Record]) -> dict[str, Any]:
    fields = kind.model_fields.items()
    return {name: field.get_default(call_default_factory=True) for name, field in fields}


def written(record: Record, defaults: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields that a file has, in its order. `defaults` adds those left at theirs."""
    kind = type(record)
    for name in sorted(kind.model_fields, key=lambda name: _WRITTEN_LAST.get(name, 0)):
        value = getattr(record, name)
        always = defaults or (
            name == "mode" and value != "Standard" and len(choices(kind, name)) > 1
        )
        if always or value != default_values(kind)[name]:
            yield name, value


def as_data(record: Record, defaults: bool) -> dict[str, Any]:
    return {name: _plain(value, defaults) for name, value in written(record, defaults)}


def _plain(value: Any, defaults: bool) -> Any:
    match value:
        case Record():
            document = getattr(value, "document", None)  # a layer's also names its class
            return document(defaults) if callable(document) else as_data(value, defaults)
        case Tensor():
            return value.document()
        case Shared():
            return {"shared": value.key}
        case tuple() | list():
            return [_plain(item, defaults) for item in value]
        case Mapping():
            return {key: _plain(item, defaults) for key, item in value.items()}
    return value
