"""Bitwise functions and powers of integers, from the few integer primitives that engines have."""

import numpy as np

from layerbook.errors import ShapeError
from layerbook.ops.elementwise import CompositeFunction, cast, equal, fmod, full, minimum, where
from layerbook.ops.graph import Value
from layerbook.ops.types import DType, limits


def require_integers(x: Value) -> None:
    if x.dtype.kind not in "iu":
        raise ShapeError(f"needs integers, got {x.dtype}; put a CastLayer before it")


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _and(a: Value, b: Value) -> Value:
    # x + y - (x ^ y) is the carries, 2 * (x & y). Halving first keeps the top bit from being lost.
    p, q = (cast(each, _unsigned(a.dtype)) for each in (a, b))
    x, y = p >> 1, q >> 1
    return cast(x + y - (x ^ y) + (p - x - x) * (q - y - y), a.dtype)


bitwise_and = CompositeFunction("bitwise_and", None, _and, takes_floats=False)
bitwise_or = CompositeFunction(
    "bitwise_or", None, lambda a, b: a + b - bitwise_and(a, b), takes_floats=False
)


def inverted(x: Value) -> Value:
    """Every bit flipped."""
    return cast(sum(limits(x.dtype)) - x, x.dtype)


def _shifted_down(bits: Value, count: Value) -> Value:
    """Of unsigned values. Processors disagree on a shift by the whole width, so none is run."""
    width = 8 * bits.dtype.itemsize
    return where(count < width, bits >> minimum(count, width - 1), 0)


def shifted_left(x: Value, count: Value) -> Value:
    """A count that is negative, or the type's width or more, shifts every bit out."""
    dtype, last = _unsigned(x.dtype), 8 * x.dtype.itemsize - 1
    top = full((), 2**last, dtype)
    return cast(cast(x, dtype) * _shifted_down(top, last - cast(count, dtype)), x.dtype)


def shifted_right(x: Value, count: Value) -> Value:
    """The same, and a signed type keeps its sign."""
    dtype = _unsigned(x.dtype)
    signs = cast(-(x < 0), dtype)
    return cast(_shifted_down(cast(x, dtype) ^ signs, cast(count, dtype)) ^ signs, x.dtype)


def whole_power(base: Value, exponent: Value) -> Value:
    """By squaring, which is exact. A negative exponent gives the result rounded towards 0."""
    # Only 0, 1 and -1 have higher powers that fit, and they need only the exponent's parity.
    rest = where(exponent < 0, 62, minimum(exponent - fmod(exponent, 2), 62))
    y, square = where(fmod(exponent, 2), base, 1), base
    for bit in 2, 4, 8, 16, 32:
        square = square * square
        y = where(fmod(rest, 2 * bit) >= bit, y * square, y)
    return where(exponent < 0, y * equal(abs(base), 1), y)
