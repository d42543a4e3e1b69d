"""The walk over a file's layers: their common fields, the limits, and every problem at once."""

from typing import Any

from pydantic import ValidationError

from layerbook.errors import FormatError
from layerbook.jsontext import json_path
from layerbook.layers.base import Layer
from layerbook.serialization.limits import DEEPEST, MOST_LAYERS
from layerbook.serialization.mindseye import names
from layerbook.serialization.mindseye.archive import Archive
from layerbook.serialization.mindseye.classes import CLASSES, Translation
from layerbook.serialization.mindseye.composing import IDENTITY
from layerbook.serialization.mindseye.source import PACKAGE, FieldError, Source
from layerbook.serialization.mindseye.tensors import Tensors


def read(data: Any, archive: Archive | None) -> Layer:
    if not isinstance(data, dict):
        raise FormatError(f"a MindsEye model is a JSON object with a class, got {data!r:.40}")
    reader = _Reader()
    source = Source(data, (), None, Tensors(archive), reader.translate)
    layer = reader.translate(source, None)
    if problems := reader.problems():
        raise FormatError(*problems)
    return layer


class _Reader:
    def __init__(self) -> None:
        self._mistakes: list[str] = []
        self._unknown: dict[str, None] = {}
        self._heights: dict[int, tuple[Layer, int]] = {}  # by id, which holding the layer reserves

    def translate(self, source: Source, name: str | None) -> Layer:
        """After a problem it gives a stand-in, so that the rest of the file is still checked."""
        name = name or names.given_name(source)
        try:
            layer = self._translated(source)
            frozen = layer.frozen or source.flag("isFrozen", False)
        except (FieldError, ValidationError) as error:
            self._note(source, name, error)
            layer, frozen = IDENTITY, False
        layer = layer.replace(name=name, frozen=True) if frozen else layer.replace(name=name)
        if self._height(layer) > DEEPEST:
            raise FormatError(f"once translated, layers are nested more than {DEEPEST} deep")
        if len(self._heights) > MOST_LAYERS:
            raise FormatError(f"once translated, a model may have {MOST_LAYERS} layers at most")
        return layer

    def _translated(self, source: Source) -> Layer:
        kind = source.get("class", "a class name", lambda value: isinstance(value, str))
        if translation := _translation(kind):
            return translation(source)
        stack: list[Any] = [source.fields]  # a class that is not covered may hold others
        while stack:
            item = stack.pop()
            kind = item.get("class") if isinstance(item, dict) else None
            if isinstance(kind, str) and not _translation(kind):
                self._unknown[names.without_controls(kind[:200])] = None
            parts = item.values() if isinstance(item, dict) else item
            stack += [part for part in parts if isinstance(part, dict | list)]
        return IDENTITY

    def _note(self, source: Source, name: str | None, error: FieldError | ValidationError) -> None:
        place, problem = source.place, str(error)
        if isinstance(error, FieldError):
            place = error.place
        else:
            first = error.errors()[0]
            problem = (
                f"is past what {error.title} can hold: {json_path(first['loc'])}: {first['msg']}"
            )
        layer = " ".join(filter(None, [names.short_class(source), name]))
        line = f"{json_path(place)}: {problem} ({layer})".removeprefix(": ")
        self._mistakes.append(names.without_controls(line))

    def _height(self, layer: Layer) -> int:
        if id(layer) not in self._heights:
            below = max((self._height(child) for _, child in layer.children()), default=0)
            self._heights[id(layer)] = layer, below + 1
        return self._heights[id(layer)][1]

    def problems(self) -> list[str]:
        unknown = [f"this MindsEye class is not supported: {kind}" for kind in self._unknown]
        return unknown + self._mistakes


def _translation(kind: str) -> Translation | None:
    return CLASSES.get(kind.removeprefix(PACKAGE)) if kind.startswith(PACKAGE) else None
