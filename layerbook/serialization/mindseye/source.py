"""One layer object of a MindsEye file, with checked access to its fields."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

from layerbook.errors import FormatError
from layerbook.layers.base import Layer
from layerbook.layers.fields import LARGEST
from layerbook.ops.graph import Array, Shape
from layerbook.serialization.limits import tensor_values
from layerbook.serialization.mindseye.tensors import Tensors

PACKAGE = "com.simiacryptus.mindseye."

Place: TypeAlias = tuple[int | str, ...]
# The rank of each of a layer's inputs, batch included. A file does not say what a model takes, so
# a rank is None until some layer has settled it, and the whole is None if even the count is open.
Ranks: TypeAlias = tuple[int | None, ...] | None
T = TypeVar("T")


class FieldError(FormatError):
    """A mistake at a place inside the layer that is being read."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


@dataclass(frozen=True)
class Source:
    """A field is required unless it is read with a default."""

    fields: Mapping[str, Any]
    place: Place
    ranks: Ranks
    tensors: Tensors
    translate: Callable[["Source", str | None], Layer]
    """Gives our layer, with this name, for a layer object inside this one."""

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise FieldError((*self.place, key), problem)

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def get(self, key: str, needs: str, accepts: Callable[[Any], bool], default: Any = None) -> Any:
        value = self.fields[key] if self.has(key) else default
        if value is None:
            self.refuse(key, "this field is required")
        if not accepts(value):
            self.refuse(key, f"needs {needs}, got {value!r:.60}")
        return value

    def whole(self, key: str, least: int = -LARGEST, default: int | None = None) -> int:
        needs = "a whole number" + (f" from {least}" if least > -LARGEST else "")
        return int(self.get(key, needs, lambda value: _is_whole(value, least), default))

    def pair(self, stem: str, least: int = -LARGEST, default: int | None = None) -> tuple[int, int]:
        """The fields that end in Y and X, as (height, width)."""
        return self.whole(f"{stem}Y", least, default), self.whole(f"{stem}X", least, default)

    def wholes(self, key: str, least: int) -> tuple[int, ...]:
        def accepts(value: Any) -> bool:
            return _is_list(value) and all(_is_whole(item, least) for item in value)

        return tuple(map(int, self.get(key, f"a list of whole numbers from {least}", accepts)))

    def shape(self, key: str) -> Shape:
        """A list of dimensions, in NumPy's order."""
        shape = self.wholes(key, 1)[::-1]
        try:
            tensor_values("it", shape)
        except FormatError as error:
            self.refuse(key, str(error))
        return shape

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, "a finite number", is_finite, default))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self.get(key, "true or false", lambda value: type(value) is bool, default))

    def choice(self, key: str, meanings: Mapping[Any, T], default: Any = None) -> T:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float, str) and value in meanings

        return meanings[self.get(key, " or ".join(map(str, meanings)), accepts, default)]

    def tensor(self, key: str, count: int | None = None) -> Array:
        """The tensor in a field, which must hold `count` values if that is given."""
        return self._tensor(key, self.get(key, "a tensor", lambda value: True), count)

    def tensor_list(self, key: str) -> list[Array]:
        return [self._tensor(key, item) for item in self.get(key, "a list of tensors", _is_list)]

    def _tensor(self, key: str, value: Any, count: int | None = None) -> Array:
        try:
            return self.tensors.read(value, count)
        except (ValueError, FormatError) as error:
            self.refuse(key, str(error))

    def part(self, key: str, ranks: Ranks = None) -> "Source":
        """The object in a field."""
        return self._at((key,), self.get(key, "an object", _is_object), ranks)

    def parts(self, key: str) -> list["Source"]:
        items = self.get(
            key, "a list of objects", lambda v: _is_list(v) and all(map(_is_object, v))
        )
        return [self._at((key, i), item, None) for i, item in enumerate(items)]

    def _at(self, steps: Place, fields: Mapping[str, Any], ranks: Ranks) -> "Source":
        return Source(fields, (*self.place, *steps), ranks, self.tensors, self.translate)

    def layer(self, key: str, ranks: Ranks) -> Layer:
        """Our layer for the layer object in a field."""
        return self.translate(self.part(key, ranks), None)

    @property
    def rank(self) -> int | None:
        """The rank that all the inputs are known to have."""
        return common_rank(self.ranks)


def common_rank(ranks: Ranks) -> int | None:
    return ranks[0] if ranks and len(set(ranks)) == 1 else None


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_whole(value: Any, least: int) -> bool:
    return is_finite(value) and least <= value <= LARGEST and value == int(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict)
