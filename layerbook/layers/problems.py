"""Pydantic's findings as lines that a person can act on: where, what, and the nearest spelling."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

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
        hint = _hint(found, owner) if owner and len(lines) < _MOST_HINTS else ""
        if _names_file(place, given) and "class" in data:
            message = "this names another file, so read the model with lb.load(path)"
        elif found["type"] == "extra_forbidden":
            message = f"unknown field{hint}"
        elif found["type"] == "missing":
            message = "this field is required"
        elif found["type"] == "value_error":
            message = _translated(field, given, classes) or str(found["ctx"]["error"])
        else:
            plain = found.get("ctx", {}).get("plain", found["msg"])  # see `with_hints`
            message = f"{plain.replace('Input should', 'should')}, got {given!r:.60}{hint}"
            for python, json in _JSON_WORDS.items():
                message = message.replace(f"valid {python}", json, 1)
        layer = f" (layer {name})" if name else ""
        lines += (f"{json_path(place)}: {m}{layer}".removeprefix(": ") for m in message.split("\n"))
    return lines


def _hint(found: ErrorDetails, owner: type[BaseModel]) -> str:
    """The end of a message: the field or the word that was probably meant."""
    field = str(found["loc"][-1]) if found["loc"] else ""
    if found["type"] == "extra_forbidden":
        return other_names.field_hint(field, owner.model_fields)
    if found["type"] == "literal_error" and field in owner.model_fields:
        return other_names.word_hint(found["input"], choices(owner, field))
    return ""


def with_hints(
    error: ValidationError,
    data: Any,
    top: type[BaseModel],
    classes: Mapping[str, type[BaseModel]],
) -> ValidationError:
    """A constructor's error, still pydantic's, with the hints that `problems` gives for a file."""
    details: list[InitErrorDetails] = []
    for found in error.errors(include_url=False):
        place, given, context = found["loc"], found["input"], found.get("ctx", {})
        owner, message = _owner(data, place, top, classes)[0], found["msg"]
        if found["type"] == "value_error" and place:
            message = _translated(str(place[-1]), given, classes) or message
        elif owner and len(details) < _MOST_HINTS:
            message += _hint(found, owner)
        context = context | {"plain": found["msg"], "message": message}
        kind = PydanticCustomError(found["type"], "{message}", context)
        details.append({"type": kind, "loc": place, "input": given})
    return ValidationError.from_exception_data(error.title, details)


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
    if place[:1] == ("tokenizer",):
        return place[1:] == ("file",) or (not place[1:] and isinstance(given, str))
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
