"""Element types: which there are, which are floats, and the type in which several meet.

bfloat16 is only stored. It is widened to float32 as it enters a graph.
"""

from functools import cache
from importlib import import_module
from math import inf
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from layerbook.errors import ShapeError

DType: TypeAlias = np.dtype[Any]
# The types that a value in a graph can have.
TypeName: TypeAlias = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip
STORED_TYPES: tuple[str, ...] = (*get_args(TypeName), "bfloat16")

HALF, FLOAT, DOUBLE = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
BOOL, BYTE, INT64 = np.dtype("bool"), np.dtype("uint8"), np.dtype("int64")


def named(name: str) -> DType:
    """The type of one of the names in `STORED_TYPES`."""
    if name == "bfloat16":
        import_module("ml_dtypes")  # which teaches NumPy the name; few models need it
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    """True for bfloat16 too, whose `kind` is not "f"."""
    return dtype.kind == "f" or (dtype.kind not in "biu" and dtype.name == "bfloat16")


@cache
def float_type(dtype: DType) -> DType:
    """The native float type that an array of this type becomes where a float is needed."""
    return np.dtype(dtype.char) if dtype.kind == "f" else np.result_type(dtype, FLOAT)


@cache
def promoted(*dtypes: DType) -> DType:
    """The widest float among these, or else the narrowest type that holds all of their values."""
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    common = np.result_type(*floats or dtypes)
    if is_float(common) and not floats:
        raise ShapeError("no integer type holds both uint64 and signed values; cast one of them")
    return common


@cache
def accumulator(dtype: DType) -> DType:
    """The type in which values are summed or multiplied together."""
    if is_float(dtype):
        return np.result_type(dtype, FLOAT)
    return np.dtype("uint64") if dtype.kind == "u" else INT64


def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value. Those of an integer type are exact Python integers."""
    if is_float(dtype):
        return -inf, inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def holds(dtype: DType, number: float) -> bool:
    """Whether a type can stand for a number: a float for any, an integer only exactly."""
    least, most = limits(dtype)
    return is_float(dtype) or (least <= number <= most and number == int(number))
