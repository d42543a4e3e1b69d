"""Tensor: the immutable array in which a layer holds its weights."""

import base64
from math import prod
from typing import Any, Self

import numpy as np
import orjson
from numpy.typing import ArrayLike

from layerbook.arrays import float_type, numeric, to_host
from layerbook.errors import LayerbookError
from layerbook.ops.graph import Array, DType, Shape

DTYPES = ("float16", "float32", "float64")
MOST_AXES = 32
MOST_AS_NUMBERS = 4096  # values; a larger tensor is unreadable anyway, and base64 is 10x faster


class Tensor:
    """A read-only copy of an array of floats. Tensors are equal if type, shape and bytes are."""

    __slots__ = ("_array",)
    _array: Array

    def __init__(self, values: ArrayLike) -> None:
        array = to_host(numeric(values, "a tensor"))
        self._array = _frozen(array.astype(float_type(array.dtype), order="C"))

    @classmethod
    def adopt(cls, array: Array) -> Self:
        """Without the copy, for an array of floats that nothing else refers to."""
        tensor = cls.__new__(cls)
        tensor._array = _frozen(np.asarray(array, float_type(array.dtype), order="C"))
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

    def __eq__(self, other: object) -> bool:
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
            numbers = orjson.loads(orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY))
            # Reading rounds twice, to float64 and then narrower, which very rarely misses a bit.
            if np.array(numbers, self.dtype).tobytes() == flat.tobytes():
                return head | {"data": numbers}
        little = flat.astype(self.dtype.newbyteorder("<"), copy=False)
        return head | {"base64": base64.b64encode(little.tobytes()).decode()}

    @classmethod
    def read(cls, value: Any) -> "Tensor":
        """From `document`'s form, nested lists or an array. Raises ValueError, for pydantic."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, dict):
            return cls.adopt(_from_document(value))
        if isinstance(value, list | tuple):
            return cls.adopt(_from_numbers(value, "float64"))
        if isinstance(value, str | bool) or value is None:
            raise ValueError(f"needs an array of numbers, got {value!r:.40}")
        try:
            return cls(value)
        except LayerbookError as error:
            raise ValueError(str(error)) from None


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array.view()  # a view's flag cannot be set back


def _from_numbers(numbers: Any, dtype: str) -> Array:
    cells = np.array(numbers, object)
    if not {type(cell) for cell in cells.reshape(-1)} <= {int, float}:
        odd = next(cell for cell in cells.reshape(-1) if type(cell) not in (int, float))
        raise ValueError(f"needs numbers only, in lists of equal length, got {odd!r:.40}")
    try:
        with np.errstate(over="raise"):
            return cells.astype(np.float64).astype(dtype)
    except ArithmeticError:
        raise ValueError(f"holds a number too large for {dtype}") from None


def _from_document(document: dict[str, Any]) -> Array:
    if set(document) - {"dtype"} not in ({"shape", "data"}, {"shape", "base64"}):
        keys = ", ".join(map(str, document))
        raise ValueError(f"a tensor has dtype, shape, and data or base64; got {keys or 'nothing'}")
    dtype, shape = document.get("dtype", "float32"), document["shape"]
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r:.40}")
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"shape must be a list of lengths, got {shape!r:.40}")
    if "data" in document:
        flat = _from_numbers(document["data"], dtype)
    elif isinstance(document["base64"], str):
        raw = base64.b64decode(document["base64"], validate=True)
        flat = np.frombuffer(raw, np.dtype(dtype).newbyteorder("<"))
    else:
        raise ValueError("base64 must be a string")
    if len(shape) > MOST_AXES:
        raise ValueError(f"shape has {len(shape)} axes, and the limit is {MOST_AXES}")
    if flat.size != prod(shape):
        raise ValueError(f"shape {list(shape)!r:.60} does not hold the {flat.size} values given")
    return flat.reshape(shape).copy()
