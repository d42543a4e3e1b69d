"""Tensor: the immutable array in which a layer holds its weights."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, Self

import numpy as np
import orjson
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from layerbook.arrays import numeric, to_host
from layerbook.errors import LayerbookError
from layerbook.ops.graph import Array, DType, Shape
from layerbook.ops.types import BOOL, STORED_TYPES, float_type, is_float, named

MOST_AXES = 32
MOST_AS_NUMBERS = 4096  # values; a larger tensor is unreadable anyway, and base64 is 10x faster
# What `data` may hold for each kind of type, and how a message says so.
_JSON_TYPES: dict[str, tuple[set[type], str]] = {
    "f": ({int, float}, "numbers"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "b": ({bool}, "true and false"),
}


class Tensor(NDArrayOperatorsMixin):
    """A read-only copy of an array, with its indexing, operators and methods, which give arrays.

    Two tensors are equal, as a whole, if type, shape and bytes are: layers are compared by that.
    An array keeps its type. Python's own numbers and lists, which state none, become floats.
    """

    __slots__ = ("_array",)
    _array: Array

    def __init__(self, values: ArrayLike) -> None:
        array = to_host(numeric(values, "a tensor"))
        dtype = _native(array.dtype) if hasattr(values, "dtype") else float_type(array.dtype)
        self._array = _frozen(array.astype(dtype, order="C"))

    @classmethod
    def adopt(cls, array: Array) -> Self:
        """Without the copy, for an array that nothing else refers to."""
        tensor = cls.__new__(cls)
        tensor._array = _frozen(np.asarray(array, _native(array.dtype), order="C"))
        return tensor

    @property
    def array(self) -> Array:
        return self._array

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" and inputs[0] is self:  # NumPy's own ignores that an array is read-only
            self[inputs[1]] = inputs[2:]
        if "out" in options:
            options["out"] = tuple(map(_unwrapped, options["out"]))
        return getattr(ufunc, method)(*map(_unwrapped, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"neither a Tensor nor a NumPy array has an attribute {name!r}")
        return getattr(self._array, name)

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        raise ValueError("a weight is read-only; change its copy(), and use with_parameters")

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._array)

    def __contains__(self, number: Any) -> bool:
        return number in self._array

    def __bool__(self) -> bool:
        """True whatever it holds, so that `if layer.bias` asks whether there is one."""
        return True

    def __float__(self) -> float:
        return float(self._array)

    def __int__(self) -> int:
        return int(self._array)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __eq__(self, other: object) -> Any:
        # True and False are what an optional weight is when it has no values.
        if isinstance(other, np.ndarray | np.number | list) or type(other) in (int, float):
            return self._array == other
        if not isinstance(other, Tensor):
            return NotImplemented
        bits = f"u{self.dtype.itemsize}"
        return self is other or (
            self.dtype == other.dtype
            and np.array_equal(self._array.view(bits), other._array.view(bits))
        )

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape, self._array.flat[:16].tobytes()))

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __reduce__(self) -> tuple[type[Self], tuple[Array]]:
        return type(self), (self._array,)

    def document(self) -> dict[str, Any]:
        """As JSON data: the shortest numbers that give the same bits back, or else base64."""
        head = {"dtype": self.dtype.name, "shape": self.shape}
        flat = self._array.reshape(-1)
        if flat.size <= MOST_AS_NUMBERS and np.isfinite(flat).all():
            numbers = flat.tolist()
            if flat.dtype.kind == "f":  # orjson knows the shortest digits of NumPy's own floats
                numbers = orjson.loads(orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY))
            # Reading rounds twice, to float64 and then narrower, which very rarely misses a bit.
            if np.array(numbers, self.dtype).tobytes() == flat.tobytes():
                return head | {"data": numbers}
        little = flat if np.little_endian else flat.byteswap()
        return head | {"base64": base64.b64encode(little.tobytes()).decode()}

    @classmethod
    def read(cls, value: Any) -> "Tensor":
        """From `document`'s form, nested lists or an array. Raises ValueError, for pydantic."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, dict):
            return cls.adopt(_from_document(value))
        if isinstance(value, list | tuple):
            return cls.adopt(_from_numbers(value, named("float64")))
        if isinstance(value, str | bool) or value is None:
            raise ValueError(f"needs an array of numbers, got {value!r:.40}")
        try:
            return cls(value)
        except LayerbookError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def read_weight(cls, value: Any) -> "Tensor":
        """As `read`, but a bare array of integers becomes floats, so that it can be trained."""
        tensor = cls.read(value)
        if isinstance(value, Tensor | dict) or is_float(tensor.dtype):
            return tensor
        return cls.adopt(tensor.array.astype(float_type(tensor.dtype)))


def check_booleans(array: Array) -> Array:
    """An array that was read as raw bytes. Raises ValueError for a bool that is not 0 or 1."""
    if array.dtype == BOOL and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("a bool must be stored as the byte 0 or 1")
    return array


def _unwrapped(operand: Any) -> Any:
    return operand.array if isinstance(operand, Tensor) else operand


def _native(dtype: DType) -> DType:
    return np.dtype(dtype.name)


def _frozen(array: Array) -> Array:
    """A view of a C-ordered array through a read-only buffer, so it cannot be made writeable."""
    raw = array.reshape(-1).view(np.uint8).data.toreadonly()
    return np.frombuffer(raw, array.dtype).reshape(array.shape)


def _from_numbers(numbers: Any, dtype: DType) -> Array:
    allowed, needs = _JSON_TYPES.get(dtype.kind, _JSON_TYPES["f"])
    elements = np.array(numbers, object)
    if not set(map(type, elements.reshape(-1))) <= allowed:
        odd = next(x for x in elements.reshape(-1) if type(x) not in allowed)
        raise ValueError(f"needs {needs} only, in lists of equal length, got {odd!r:.40}")
    with suppress(OverflowError), np.errstate(over="ignore"):
        wide = elements.astype(np.float64 if is_float(dtype) else dtype)
        array = wide.astype(dtype, copy=False)
        if np.array_equal(np.isinf(array), np.isinf(wide)):
            return array
    raise ValueError(f"holds a number too large for {dtype}")


def _from_document(document: dict[str, Any]) -> Array:
    if set(document) - {"dtype"} not in ({"shape", "data"}, {"shape", "base64"}):
        keys = ", ".join(map(str, document))
        raise ValueError(f"a tensor has dtype, shape, and data or base64; got {keys or 'nothing'}")
    dtype, shape = document.get("dtype", "float32"), document["shape"]
    if dtype not in STORED_TYPES:
        raise ValueError(f"dtype must be one of {', '.join(STORED_TYPES)}, got {dtype!r:.40}")
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"shape must be a list of lengths, got {shape!r:.40}")
    if "data" in document:
        flat = _from_numbers(document["data"], named(dtype))
    elif isinstance(document["base64"], str):
        raw = base64.b64decode(document["base64"], validate=True)
        flat = check_booleans(np.frombuffer(raw, named(dtype)))
        flat = flat if np.little_endian else flat.byteswap()
    else:
        raise ValueError("base64 must be a string")
    if len(shape) > MOST_AXES:
        raise ValueError(f"shape has {len(shape)} axes, and the limit is {MOST_AXES}")
    if flat.size != prod(shape):
        raise ValueError(f"shape {list(shape)!r:.60} does not hold the {flat.size} values given")
    return flat.reshape(shape).copy()
