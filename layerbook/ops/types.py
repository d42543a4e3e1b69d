"""Element types: which there are, which are floats, and the type in which several meet.

bfloat16 is only stored. It is widened to float32 as it enters a graph.
"""

from importlib import import_module
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

DType: TypeAlias = np.dtype[Any]
# The types that a value in a graph can have.
TypeName: TypeAlias = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip
STORED_TYPES: tuple[str, ...] = (*get_args(TypeName), "bfloat16")

HALF, FLOAT, DOUBLE = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
BOOL, INT64 = np.dtype("bool"), np.dtype("int64")


def named(name: str) -> DType:
    """The type of one of the names in `STORED_TYPES`."""
    if name == "bfloat16":
        import_module("ml_dtypes")  # which teaches NumPy the name; few models need it
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    """True for bfloat16 too, whose `kind` is not "f"."""
    return dtype.kind == "f" or (dtype.kind not in "biu" and dtype.name == "bfloat16")


def float_type(dtype: DType) -> DType:
    """The native float type that an array of this type becomes where a float is needed."""
    return np.dtype(dtype.char) if dtype.kind == "f" else np.result_type(dtype, FLOAT)
