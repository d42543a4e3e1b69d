"""Pydantic's findings as lines that a person can act on: where, what, and the nearest spelling."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from layerbook.errors import LayerbookError
from layerbook.jsontext import json_path
from layerbook.layers import other_names
from layerbook.layers.fields import choices

AnyRecord = TypeVar("AnyRecord", bound=BaseModel)

_MOST_HINTS = 100  # looking for near spellings is slow, and nobody reads past this many
_JSON_WORDS = {"tuple": "list", "dictionary or instance of": "JSON object for a"}


def problems(
    error: ValidationError,
    data: Any,
    top: type[BaseModel],
    classes: Mapping[str, type[BaseModel]],
) -> list[str]:
    """A line for each mistake in `data`. An object that names its class is one of `classes`."""
    lines: list[str] = []
    for found in error.errors(include_url=False):
        place, given = found["loc"], found["input"]
        owner, name = _owner(data, place, top, classes)
        field = str(place[-1]) if place else ""
        hints = owner is not None and len(lines) < _MOST_HINTS
        if _names_file(place, given) and "class" in data:
            message = "this names another file, so read the model with lb.load(path)"
        elif found["type"] == "extra_forbidden":
            known = owner.model_fields if hints and owner else ()
            message = f"unknown field{other_names.field_hint(field, known)}"
        elif found["type"] == "missing":
            message = "this field is required"
        elif found["type"] == "value_error":
            message = _translated(field, given, classes) or str(found["ctx"]["error"])
        else:
            message = f"{found['msg'].replace('Input should', 'should')}, got {given!r:.60}"
            for python, json in _JSON_WORDS.items():
                message = message.replace(f"valid {python}", json, 1)
            if found["type"] == "literal_error" and hints and owner:
                message += other_names.word_hint(given, choices(owner, field))
        layer = f" (layer {name})" if name else ""
        lines += (f"{json_path(place)}: {m}{layer}".removeprefix(": ") for m in message.split("\n"))
    return lines


def validated(kind: type[AnyRecord], given: Mapping[str, Any]) -> AnyRecord:
    """A record of settings from a function's arguments, or an error that lists their mistakes."""
    try:
        return kind(**given)
    except ValidationError as error:
        raise LayerbookError("\n".join(problems(error, given, kind, {}))) from None


def _translated(field: str, given: Any, classes: Mapping[str, type[BaseModel]]) -> str | None:
    """The message for another library's name for a layer or an activation."""
    name = given.get("class") if isinstance(given, dict) else None
    if isinstance(name, str) and classes and name not in classes:
        ours = other_names.layer_for(name, choices(classes["ActivationLayer"], "mode"))
        return ours and f"unknown layer class {name:.80}; here that is {ours}"
    if field == "activation" and (ours := other_names.activation_for(given)):
        return f"unknown activation {given!s:.60}; here that is {ours}"
    return None


def _names_file(place: tuple[Any, ...], given: Any) -> bool:
    if place == ("weights",):
        return isinstance(given, dict) and "file" in given
    return place == ("labels",) and isinstance(given, str)


def _owner(
    data: Any, place: tuple[Any, ...], top: type[BaseModel], classes: Mapping[str, type[BaseModel]]
) -> tuple[type[BaseModel] | None, str | None]:
    """The class that has the field at `place`, and the name of the nearest layer."""
    owner: type[BaseModel] | None = top
    name = None
    for depth, step in enumerate((*place, None)):
        if isinstance(data, dict) and isinstance(data.get("class"), str):
            name = data["name"] if isinstance(data.get("name"), str) else None
            if depth < len(place):
                owner = classes.get(data["class"])
        if depth < len(place) - 1 and owner and step in owner.model_fields:
            owner = _record_in(owner.model_fields[step].annotation)
        try:
            data = data[step]
        except (LookupError, TypeError):
            break
    return owner, name


def _record_in(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *getattr(annotation, "__args__", ()))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)
