"""The types of layers' fields, each with its check, its message and its JSON Schema."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.jsontext import INFINITIES
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, DType
from layerbook.ops.types import STORED_TYPES
from layerbook.ops.windows import AxisPadding
from layerbook.tensor import Tensor

Precision: TypeAlias = Literal["Auto", "Double", "Float", "Half", "Int8"]
Scores: TypeAlias = Literal["Logits", "MultiLabelLogits", "Probabilities", "Values"]
PRECISIONS: dict[str, DType] = {"Double": DOUBLE, "Float": FLOAT, "Half": HALF, "Int8": HALF}
LARGEST = 2**31 - 1  # of any whole number in a field


class Record(BaseModel):
    """A frozen, strictly typed JSON object. A choice among words may be in any letter case."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str):
            value.encode()  # half a surrogate pair could never be saved
            return _spellings(cls, info.field_name).get(value.lower(), value)
        if isinstance(value, list | tuple) and _is_declared_list(cls, info.field_name):
            return list(value)
        if isinstance(value, np.ndarray | np.generic) and _is_constant(cls, info.field_name):
            return value  # which keeps its type
        return _tuples(value)

    @model_validator(mode="after")
    def _freeze_lists(self) -> Self:
        self.__dict__.update({k: _tuples(v) for k, v in self.__dict__.items() if type(v) is list})
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new one."""
        return type(self)(**{**self.__dict__, **changes})

    def model_copy(self, *, update: Any = None, deep: bool = False) -> Self:
        return self.replace(**(update or {}))  # pydantic's own would skip the checks


def choices(record: type[BaseModel], field: str) -> tuple[str, ...]:
    """The words that a field allows, if it is a choice among words."""
    annotation = record.model_fields[field].annotation
    options = [annotation, *get_args(annotation)]
    return tuple(word for o in options if get_origin(o) is Literal for word in get_args(o))


@cache
def _spellings(record: type[BaseModel], field: str) -> dict[str, str]:
    return {word.lower(): word for word in choices(record, field) if isinstance(word, str)}


@cache
def _is_declared_list(record: type[BaseModel], field: str) -> bool:
    """Users' layers may say list, though what is held is always a tuple."""
    annotation = record.model_fields[field].annotation
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return any((get_origin(option) or option) is list for option in options)


def _is_constant(record: type[BaseModel], field: Any) -> bool:
    return record.model_fields[field].annotation is Tensor


def _tuples(value: Any, depth: int = 64) -> Any:
    if isinstance(value, list | tuple) and depth:
        return tuple(_tuples(item, depth - 1) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.size <= 32:
        return _tuples(value.tolist())
    return value.item() if isinstance(value, np.generic) else value


def _custom(read: Callable[[Any], Any], *forms: dict[str, Any]) -> tuple[Any, Any]:
    """Annotations for a field with several forms, whose mistakes get one message, not one each."""
    return PlainValidator(read), WithJsonSchema({"anyOf": list(forms)})


def _is_whole(value: Any, least: int, or_text: bool = False) -> bool:
    """A layer that makes another on the spot may give it one of its input's free lengths."""
    if or_text and isinstance(value, str):
        try:
            dims.evaluated(value)
        except ShapeError as error:
            raise ValueError(str(error)) from None
        return True
    return isinstance(value, dims.Dim) or (type(value) is int and least <= value <= LARGEST)


def _is_list(value: Any, least: int, lengths: range, or_text: bool = False) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) in lengths
        and all(_is_whole(item, least, or_text) for item in value)
    )


def _shown(value: Any) -> str:
    return f"{value!r:.60}".replace("(", "[").replace(",)", "]").replace(")", "]")


def _whole_schema(least: int, or_text: bool = False) -> dict[str, Any]:
    kind = ["integer", "string"] if or_text else "integer"
    return {"type": kind, "minimum": least, "maximum": LARGEST}


def _list_schema(item: dict[str, Any], lengths: range) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": lengths[0], "maxItems": lengths[-1]}


def _one_or_list(least: int, lengths: range, needs: str, or_text: bool = False) -> tuple[Any, Any]:
    """With `or_text`, a number may also be an expression in the signature's lengths."""

    def read(value: Any) -> Any:
        if not (_is_whole(value, least, or_text) or _is_list(value, least, lengths, or_text)):
            raise ValueError(f"needs {needs}, got {_shown(value)}")
        return value

    whole = _whole_schema(least, or_text)
    return _custom(read, whole, *([_list_schema(whole, lengths)] if lengths else []))


_PAIR, _SPATIAL, _ANY_RANK = range(2, 3), range(1, 4), range(1, 33)
_SAME = {"sameupper": "SameUpper", "samelower": "SameLower"}


def _amounts(least: int, lengths: range, words: dict[str, str]) -> tuple[Any, Any]:
    text = not words  # a window's padding has words, and no expressions

    def read(value: Any) -> Any:
        if isinstance(value, str) and value.lower() in words:
            return words[value.lower()]
        parts = value if isinstance(value, tuple) and len(value) in lengths else ()
        if _is_whole(value, least, text) or (
            parts
            and all(_is_whole(p, least, text) or _is_list(p, least, _PAIR, text) for p in parts)
        ):
            return value
        forms = ["a whole number", "one for each axis", "a [before, after] pair for each axis"]
        sign = " (none negative)" if least == 0 else ""
        raise ValueError(
            f"needs {', or '.join([*forms, *words.values()])}{sign}, got {_shown(value)}"
        )

    whole = _whole_schema(least, text)
    axis = {"anyOf": [whole, _list_schema(whole, _PAIR)]}
    named = [{"enum": list(words.values())}] if words else []
    return _custom(read, whole, _list_schema(axis, lengths), *named)


def _infinity(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("needs a number, got NaN")
    return INFINITIES.get(value, value) if isinstance(value, str) else value


Ints: TypeAlias = int | tuple[int, ...]
_Amounts: TypeAlias = int | tuple[int | tuple[int, int], ...]
_Same: TypeAlias = Literal["SameUpper", "SameLower"]

_EACH = "[height, width], or [depth, height, width]"
_SIZE = _one_or_list(1, _SPATIAL, f"a whole number from 1, or {_EACH}")
_IMAGE_SIZE = _one_or_list(1, range(1, 3), "a whole number from 1, or [height, width]")
_OFFSET = _one_or_list(0, _SPATIAL, f"a whole number from 0, or {_EACH}")
_SIZES = _one_or_list(1, _ANY_RANK, "a whole number from 1, or one for each axis")
_EXTENTS = _one_or_list(1, _ANY_RANK, "a whole number from 1, or one for each axis", True)
_SPATIAL_EXTENT = _one_or_list(1, _SPATIAL, f"a whole number from 1, or {_EACH}", True)
_INDEX = _one_or_list(-LARGEST, range(0), "a whole number", True)
_INDICES = _one_or_list(-LARGEST, range(1, 257), "a whole number, or a list of them", True)
_LENGTH = _one_or_list(0, range(0), "a whole number from 0", True)
_SHAPE_ENTRY = _one_or_list(-1, range(0), "a whole number from -1", True)
_AXES = _one_or_list(-32, _ANY_RANK, "an axis or a list of axes")
_PADDING = _amounts(0, _SPATIAL, _SAME)
_AMOUNTS = _amounts(-LARGEST, _ANY_RANK, {})

Count: TypeAlias = Annotated[int, Field(ge=1, le=LARGEST)]
Whole: TypeAlias = Annotated[int, Field(ge=-LARGEST, le=LARGEST)]
Axis: TypeAlias = Annotated[int, Field(ge=-32, lt=32)]
Size: TypeAlias = Annotated[Ints, _SIZE[0], _SIZE[1]]
ImageSize: TypeAlias = Annotated[Ints, _IMAGE_SIZE[0], _IMAGE_SIZE[1]]
Offset: TypeAlias = Annotated[Ints, _OFFSET[0], _OFFSET[1]]
Sizes: TypeAlias = Annotated[Ints, _SIZES[0], _SIZES[1]]
# In these six, and in Amounts, a number may be an expression: see `Scope.lengths`.
_Lengths: TypeAlias = int | str | tuple[int | str, ...]
Extents: TypeAlias = Annotated[_Lengths, _EXTENTS[0], _EXTENTS[1]]
SpatialExtent: TypeAlias = Annotated[_Lengths, _SPATIAL_EXTENT[0], _SPATIAL_EXTENT[1]]
Index: TypeAlias = Annotated[int | str, _INDEX[0], _INDEX[1]]
Indices: TypeAlias = Annotated[_Lengths, _INDICES[0], _INDICES[1]]
Length: TypeAlias = Annotated[int | str, _LENGTH[0], _LENGTH[1]]
ShapeEntry: TypeAlias = Annotated[int | str, _SHAPE_ENTRY[0], _SHAPE_ENTRY[1]]
Axes: TypeAlias = Annotated[Ints, _AXES[0], _AXES[1]]
Padding: TypeAlias = Annotated[_Amounts | _Same, _PADDING[0], _PADDING[1]]
Amounts: TypeAlias = Annotated[_Amounts, _AMOUNTS[0], _AMOUNTS[1]]
Bound: TypeAlias = Annotated[
    float,
    Field(allow_inf_nan=True),
    BeforeValidator(_infinity),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": list(INFINITIES)}]}),
]


def _read_factors(value: Any) -> Any:
    parts = value if isinstance(value, tuple) and len(value) in _SPATIAL else (value,)
    if not all(type(part) in (int, float) and 0 < part <= LARGEST for part in parts):
        raise ValueError(f"needs a number above 0, or {_EACH}, got {_shown(value)}")
    return tuple(map(float, value)) if isinstance(value, tuple) else float(value)


_POSITIVE = {"type": "number", "exclusiveMinimum": 0}
_FACTORS = _custom(_read_factors, _POSITIVE, _list_schema(_POSITIVE, _SPATIAL))
Factors: TypeAlias = Annotated[float | tuple[float, ...], _FACTORS[0], _FACTORS[1]]

SampleShape: TypeAlias = tuple[int | None, ...]


def _read_input_shape(value: Any) -> Any:
    def is_shape(shape: Any) -> bool:
        short = isinstance(shape, tuple) and len(shape) < 32
        return short and all(n is None or _is_whole(n, 1) for n in shape)

    if not (is_shape(value) or (isinstance(value, tuple) and all(map(is_shape, value)))):
        raise ValueError(
            "needs a list of lengths without the batch (null for any length), or such a list "
            f"for each input, got {_shown(value)}"
        )
    return value


_SHAPE_SCHEMA = _list_schema({"anyOf": [_whole_schema(1), {"type": "null"}]}, range(32))
_INPUT_SHAPE = _custom(_read_input_shape, _SHAPE_SCHEMA, {"type": "array", "items": _SHAPE_SCHEMA})
InputShape: TypeAlias = Annotated[
    SampleShape | tuple[SampleShape, ...], _INPUT_SHAPE[0], _INPUT_SHAPE[1]
]


def _read_port_shape(value: Any) -> Any:
    is_short = isinstance(value, tuple) and len(value) <= 32
    if not (is_short and all(n is None or _is_whole(n, 0, True) for n in value)):
        raise ValueError(f"needs a list of numbers, names and nulls, got {_shown(value)}")
    return value


_PORT_SHAPE = _custom(
    _read_port_shape, _list_schema({"anyOf": [_whole_schema(0, True), {"type": "null"}]}, range(33))
)
PortShape: TypeAlias = Annotated[tuple[int | str | None, ...], _PORT_SHAPE[0], _PORT_SHAPE[1]]


Item = TypeVar("Item")


class FrozenMap(Mapping[str, Item]):
    """A JSON object as the field of a frozen record."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Item:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._items))  # equal mappings are written alike

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _read_keys(value: Any) -> Mapping[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not all(type(k) is str and k for k in value.values()):
        raise ValueError(f'needs a key for a field, as in {{"weight": "gamma"}}, got {value!r:.60}')
    return FrozenMap(value) or None


_KEY_SCHEMA = {"type": "string", "minLength": 1}
_KEYS = _custom(_read_keys, {"type": ["object", "null"], "additionalProperties": _KEY_SCHEMA})
Keys: TypeAlias = Annotated[Mapping[str, str] | None, _KEYS[0], _KEYS[1]]


@dataclass(frozen=True)
class Shared:
    """Stands for another layer's weight, by its key: `Shared("encoder.weight")`.

    The key is looked up in the enclosing network first, then in the networks around that.
    """

    key: str


def _read_weight(value: Any) -> Tensor | Shared | None:
    if value is None or isinstance(value, Shared):
        return value
    if isinstance(value, dict) and set(value) == {"shared"} and isinstance(value["shared"], str):
        return Shared(value["shared"])
    return Tensor.read_weight(value)


def _read_optional_weight(value: Any) -> Tensor | Shared | bool | None:
    if isinstance(value, str | int) and not isinstance(value, bool):
        raise ValueError(f"needs true, false or an array of numbers, got {_shown(value)}")
    return value if isinstance(value, bool) else _read_weight(value)


def _object_schema(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


_HEAD = {"dtype": {"enum": list(STORED_TYPES)}, "shape": _list_schema(_whole_schema(0), range(33))}
_TENSOR_FORMS = [
    {"type": ["array", "number"]},
    _object_schema(["shape", "data"], **_HEAD, data={"type": "array"}),
    _object_schema(["shape", "base64"], **_HEAD, base64={"type": "string"}),
]
_WEIGHT_FORMS = [
    *_TENSOR_FORMS,
    _object_schema(["shared"], shared={"type": "string"}),
    {"type": "null"},
]
_TENSOR = _custom(Tensor.read, *_TENSOR_FORMS)
_WEIGHT = _custom(_read_weight, *_WEIGHT_FORMS)
_OPTIONAL = _custom(_read_optional_weight, *_WEIGHT_FORMS, {"type": "boolean"})
IS_WEIGHT = object()

# Values that are part of a layer's definition, and are never trained.
Values: TypeAlias = Annotated[Tensor, _TENSOR[0], _TENSOR[1]]
# A parameter. None until it is given, loaded or initialized.
Weight: TypeAlias = Annotated[Tensor | Shared | None, _WEIGHT[0], _WEIGHT[1], IS_WEIGHT]
# A parameter that a layer can do without. True asks for one and False for none. Left out, it goes
# with the layer's `weight`: a layer that is given only a weight has none, and one that is still to
# be initialized gets one.
OptionalWeight: TypeAlias = Annotated[
    Tensor | Shared | bool | None, _OPTIONAL[0], _OPTIONAL[1], IS_WEIGHT
]


def per_axis(value: Any, rank: int, field: str) -> tuple[Any, ...]:
    """A field's value for each of `rank` axes; one number stands for all."""
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ShapeError(f"{field} {_shown(value)} is for {len(value)} axes, the input has {rank}")
    return value


def per_side(padding: _Amounts | _Same, rank: int) -> list[AxisPadding]:
    sides: tuple[Any, ...] = per_axis(padding, rank, "padding")
    return [p if isinstance(p, tuple | str) else (p, p) for p in sides]  # type: ignore[misc]
