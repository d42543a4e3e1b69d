"""A record's fields: which are weights, their defaults, and their values as JSON data."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from layerbook.layers.fields import IS_WEIGHT, Record, Shared, choices
from layerbook.tensor import Tensor

_WRITTEN_LAST = {
    "weight_keys": 1,
    "scores": 1,
    "tokenizer": 1,
    "layers": 2,
    "links": 3,
    "labels": 4,
}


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


def misshapen_weights(layer: Any) -> dict[str, str]:
    """By field, what is wrong with each weight that a layer's `stated_shapes` rule out."""
    faults = {}
    for field, needed in layer.stated_shapes().items():
        if isinstance(held := getattr(layer, field), Tensor):
            fits = all(n in (None, m) for n, m in zip(needed, held.shape))
            if not fits or len(held.shape) < len(needed):
                shown = ", ".join(str(n or "any") for n in needed)
                faults[field] = f"has shape {held.shape}, but it must begin with ({shown})"
    return faults


def differs(a: Any, b: Any) -> bool:
    """Of two fields' values. A tensor would compare its elements with a number."""
    return isinstance(a, Tensor) != isinstance(b, Tensor) or bool(a != b)


def written(record: Record, defaults: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields that a file has, in its order. `defaults` adds those left at theirs."""
    kind = type(record)
    for name in sorted(kind.model_fields, key=lambda name: _WRITTEN_LAST.get(name, 0)):
        value = getattr(record, name)
        always = defaults or (
            name == "mode" and value != "Standard" and len(choices(kind, name)) > 1
        )
        if always or differs(value, default_values(kind)[name]):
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
