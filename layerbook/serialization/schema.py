"""The JSON Schema with which an editor completes and checks a model file or a run config."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaWarningKind, models_json_schema

from layerbook.jsontext import INFINITIES
from layerbook.layers.base import FORMAT, REGISTRY
from layerbook.layers.networks import Network
from layerbook.ops.types import STORED_TYPES
from layerbook.serialization.named_files import NamedFile
from layerbook.serialization.weights import WeightsFile
from layerbook.tensor import Tensor

Schema = dict[str, Any]

_DIALECT = {"$schema": GenerateJsonSchema.schema_dialect}
_LINK = {"$schema": {"type": "string", "description": "Where an editor finds this schema."}}
_TOP_LEVEL = _LINK | {
    "format": {"const": FORMAT, "description": "The version of the file format."},
    "weights": {"anyOf": [{"$ref": "#/$defs/WeightsFile"}, {"type": "null"}]},
}
_STORED = {
    "type": "object",
    "description": "A tensor in the weights file, by its key.",
    "properties": {"stored": {"type": "string"}},
    "required": ["stored"],
    "additionalProperties": False,
}


def model_schema() -> Schema:
    """Of a model file, with every layer that is registered."""
    layers = dict(sorted(REGISTRY.items()))
    defined = _definitions(WeightsFile, NamedFile, *layers.values())
    settings = {k: v for k, v in defined["Tokenizer"]["properties"].items() if k != "definition"}
    defined["TokenizerFile"] = defined.pop("NamedFile")
    defined["TokenizerFile"]["properties"] |= settings
    for name, kind in layers.items():
        properties = defined[name]["properties"]
        for field, info in kind.model_fields.items():
            if info.annotation is Tensor:
                properties[field]["anyOf"].append(_STORED)
        if "labels" in properties:
            properties["labels"]["anyOf"].append({"type": "string", "pattern": r"\.[tT][xX][tT]$"})
        if issubclass(kind, Network):
            properties["tokenizer"]["anyOf"] += [{"type": "string"}, _ref("TokenizerFile")]
        properties["class"] = {"const": name}
        # A pattern allows these without having an editor offer them inside every layer.
        defined[name]["patternProperties"] = {r"^(\$schema|format|weights)$": True}
    # With if and then, and not oneOf, a mistake is reported for the named class alone.
    defined["AnyLayer"] = {
        "type": "object",
        "required": ["class"],
        "properties": {"class": {"enum": list(layers)}},
        "allOf": [
            {"if": {"properties": {"class": {"const": n}}, "required": ["class"]}, "then": _ref(n)}
            for n in layers
        ],
    }
    defined["Layer"] = {
        "allOf": [_ref("AnyLayer")],
        "properties": {"labels": {"type": ["array", "null"]}},
        "propertyNames": {"not": {"enum": list(_TOP_LEVEL)}},
    }
    defined["Model"] = {"allOf": [_ref("AnyLayer")], "properties": _TOP_LEVEL}
    return _DIALECT | {"title": "layerbook model", "allOf": [_ref("Model")], "$defs": defined}


def config_schema(config: type[BaseModel]) -> Schema:
    defined = _definitions(config)
    properties = defined[config.__name__]["properties"]
    properties |= _LINK
    if "inputs" in properties:
        properties["inputs"]["type"] = ["array", "string"]
    title = f"layerbook {config.__name__.removesuffix('Config').lower()}"
    return _DIALECT | {"title": title, "allOf": [_ref(config.__name__)], "$defs": defined}


def either_schema(config: type[BaseModel]) -> Schema:
    """Of a run config if the document has a "model", and of a model file if not."""
    return _DIALECT | {
        "title": "layerbook model or run",
        "if": {"required": ["model"]},
        "then": _ref(config.__name__),
        "else": _ref("Model"),
        "$defs": model_schema()["$defs"] | config_schema(config)["$defs"],
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds: ClassVar[set[JsonSchemaWarningKind]] = {  # type: ignore[misc]
        "skipped-choice",
        "non-serializable-default",
    }

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        described = super().model_schema(schema)
        for kind in reversed(schema["cls"].__mro__):
            for field, text in _field_docstrings(kind).items():
                if field in described.get("properties", ()):
                    described["properties"][field]["description"] = text
        return described


def _definitions(*records: type[BaseModel]) -> dict[str, Schema]:
    wanted = [(record, "validation") for record in records]
    _, schema = models_json_schema(wanted, schema_generator=_Generator)  # type: ignore[arg-type]
    defined: dict[str, Schema] = _in_any_case(schema["$defs"])
    return defined


def _in_any_case(schema: Any) -> Any:
    """A copy in which each choice among words also takes them in other letter cases."""
    if isinstance(schema, list):
        return [_in_any_case(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    words = schema.get("enum", [schema["const"]] if "const" in schema else None)
    exact = words in (list(STORED_TYPES), list(INFINITIES))
    if exact or not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        return {key: _in_any_case(part) for key, part in schema.items()}
    pattern = "|".join("".join(f"[{c.upper()}{c.lower()}]" for c in word) for word in words)
    rest = {key: part for key, part in schema.items() if key not in ("enum", "const")}
    return rest | {"anyOf": [{"enum": words}, {"type": "string", "pattern": f"^({pattern})$"}]}


@cache
def _field_docstrings(kind: type) -> dict[str, str]:
    """Pydantic can collect these too, but would read each class's source on every import."""
    if not issubclass(kind, BaseModel) or kind is BaseModel:
        return {}
    with suppress(OSError, TypeError):  # a class typed at a prompt has no source
        return dict(_documented(ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]))
    return {}


def _documented(definition: Any) -> Iterator[tuple[str, str]]:
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                yield field, " ".join(text.split())
