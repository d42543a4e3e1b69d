"""Elementwise arithmetic on shape tensors, with the file's own rounding.

Exporters also compute lengths in floats, as in ceil(H / 2). Such a number is followed as an exact
ratio for as long as float rounding cannot change its floor. A comparison gives a length of 0 or 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite, prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook.dims import Dim, Length
from layerbook.dims.algebra import exact_quotient
from layerbook.dims.parsing import MOST_CHARACTERS
from layerbook.ops.graph import Array, DType
from layerbook.serialization.building.values import (
    MOST_SYMBOLIC,
    Static,
    elements_of,
    is_fixed,
    number,
    static,
)

_SYMBOLIC_TYPES = "bool", "int32", "int64", "float32", "float64"  # a length may overflow the others


class _Inexpressible(Exception):
    """No expression gives exactly what the file computes."""


def _require(condition: object) -> None:
    if not condition:
        raise _Inexpressible


@dataclass(eq=False)
class Ratio:
    """top / bottom * scale, where bottom is positive."""

    top: Length
    bottom: Length = 1
    scale: np.floating[Any] | None = None  # a factor such as 0.7, whose product is rounded

    @classmethod
    def of(cls, element: Any, dtype: DType) -> "Ratio":
        if not isinstance(element, float):
            return element if isinstance(element, Ratio) else cls(element + 0)
        if isfinite(element):
            top, bottom = element.as_integer_ratio()
            if abs(top) < 2**24 and bottom <= 256:
                return cls(top, bottom)
        return cls(-1 if element < 0 else 1, 1, dtype.type(abs(element)))

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it with no rounding."""
        return self.scale is None and is_fixed(self.bottom) and self.bottom.bit_count() == 1

    @property
    def is_power_of_two(self) -> bool:
        return self.is_exact and is_fixed(self.top) and self.top.bit_count() == 1

    def __neg__(self) -> "Ratio":
        return Ratio(-self.top, self.bottom, self.scale)

    def __add__(self, other: "Ratio") -> "Ratio":
        _require(self.scale is other.scale is None and (self.is_exact or other.is_exact))
        return Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __mul__(self, other: "Ratio") -> "Ratio":
        a, b = (self, other) if self.is_exact else (other, self)
        rounds_once = b.is_exact or (b.scale is not None and is_fixed(b.top))
        _require(a.is_power_of_two or (a.is_exact and rounds_once))
        return Ratio(a.top * b.top, a.bottom * b.bottom, b.scale)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        _require(other.is_power_of_two or (self.is_exact and other.is_exact))
        top, bottom = self.top * other.bottom, other.top * self.bottom
        _require(not dims.known_equal(bottom, 0))
        if (whole := exact_quotient(top, bottom)) is not None:
            return Ratio(whole, 1, self.scale)
        sign = 1 if dims.known_at_least(bottom, 0) else -1
        _require(dims.known_at_least(sign * bottom, 0))
        return Ratio(sign * top, sign * bottom, self.scale)

    def floor(self) -> Length:
        if self.scale is None:
            return self.top // self.bottom
        _require(0 < self.scale < 2**31)
        return dims.scaled(self.top, number(self.scale / self.bottom), self.scale.itemsize == 4)

    def truncated(self) -> Length:
        if self.scale is None and (whole := exact_quotient(self.top, self.bottom)) is not None:
            return whole
        above, below = (dims.maximum(top, 0) for top in (self.top, -self.top))
        return (
            Ratio(above, self.bottom, self.scale).floor()
            - Ratio(below, self.bottom, self.scale).floor()
        )


def _less(a: Ratio, b: Ratio) -> Length:
    _require(a.is_exact and b.is_exact)
    return dims.minimum(dims.maximum((b + -a).top, 0), 1)


def _differs(a: Ratio, b: Ratio) -> Length:
    _require(a.is_exact and b.is_exact)
    return dims.minimum(abs((a + -b).top), 1)


def _maximum(a: Ratio, b: Ratio) -> Ratio:
    _require(a.is_exact and b.is_exact)
    return Ratio(dims.maximum(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _remainder(a: Ratio, b: Ratio) -> Ratio:
    rest = a + -b * Ratio((a / b).floor())
    if is_fixed(b.top) or rest.bottom != 1 or not dims.known_at_least(b.top, 1):
        return rest
    # This changes no value. It states bounds that cannot be proved when the divisor is free.
    return Ratio(dims.minimum(dims.maximum(rest.top, 0), b.top - 1))


def _minimum(a: Ratio, b: Ratio) -> Ratio:
    _require(a.is_exact and b.is_exact)
    return Ratio(dims.minimum(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _power(base: Ratio, exponent: Ratio) -> Ratio:
    _require(exponent.is_exact and repr(exponent.top) in ("1", "2", "3") and exponent.bottom == 1)
    return prod([base] * exponent.top, start=Ratio(1))


def _rounded(x: Ratio) -> Length:
    """To the nearest whole number, and from a half to the even one."""
    up, down = (x + Ratio(1, 2)).floor(), -(-x + Ratio(1, 2)).floor()
    return up - (up - down) * (up % 2)


def quotient(a: Array, b: Array) -> Any:
    """ONNX's Div, which rounds integers towards 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def power(base: Array, exponent: Array) -> Any:
    """ONNX's Pow, which keeps the type of the base."""
    return (base**exponent).astype(base.dtype)


def converted(x: Array, like: Array) -> Any:
    """ONNX's CastLike."""
    return x.astype(like.dtype)


# What each function of arrays does to Ratios. The result is then converted to the output's type.
_RULES: dict[Callable[..., Any], Callable[..., Ratio | Length]] = {
    np.add: lambda a, b: a + b,
    np.subtract: lambda a, b: a + -b,
    np.multiply: lambda a, b: a * b,
    quotient: lambda a, b: a / b,
    np.mod: _remainder,
    np.fmod: lambda a, b: a + -b * Ratio((a / b).truncated()),
    power: _power,
    np.negative: lambda x: -x,
    np.reciprocal: lambda x: Ratio(1) / x,
    np.abs: lambda x: _maximum(x, -x),
    np.floor: lambda x: x.floor(),
    np.ceil: lambda x: -(-x).floor(),
    np.rint: _rounded,
    np.maximum: _maximum,
    np.minimum: _minimum,
    np.less: _less,
    np.greater: lambda a, b: _less(b, a),
    np.less_equal: lambda a, b: 1 - _less(b, a),
    np.greater_equal: lambda a, b: 1 - _less(a, b),
    np.equal: lambda a, b: 1 - _differs(a, b),
    np.logical_not: lambda x: 1 - x.top,
    np.logical_and: lambda a, b: dims.minimum(a.top, b.top),
    np.logical_or: _maximum,
    np.where: lambda chosen, a, b: chosen * a + Ratio(1 - chosen.top) * b,
    converted: lambda x, _: x,
}


def _as_element(value: Ratio | Length, dtype: DType) -> Any:
    x = value if isinstance(value, Ratio) else Ratio(value)
    _require(len(repr(x)) < MOST_CHARACTERS)
    if dtype.kind != "f":
        return x.truncated() if dtype.kind == "i" else _differs(x, Ratio(0))
    if x.scale is not None:
        _require(x.scale.itemsize <= dtype.itemsize)  # or it would be rounded a second time
        return x
    if is_fixed(x.top, x.bottom):
        return float(dtype.type(x.top / x.bottom))
    whole = exact_quotient(x.top, x.bottom)
    return x if whole is None else whole if isinstance(whole, Dim) else float(whole)


def symbolic(function: Callable[..., Any], *operands: Static) -> Static | None:
    """An elementwise function of shape tensors and constants. None if it has no expression."""
    shape, types = np.broadcast_shapes(*(x.shape for x in operands)), [x.dtype for x in operands]
    dtype = function(*(np.ones((), each) for each in types)).dtype
    is_small = all(prod(each) <= MOST_SYMBOLIC for each in (shape, *(x.shape for x in operands)))
    if function not in _RULES or dtype.name not in _SYMBOLIC_TYPES or not is_small:
        return None

    def element(*given: Any) -> Any:
        if all(isinstance(n, int | float) for n in given):
            return function(*map(np.array, given, types)).item()
        return _as_element(_RULES[function](*map(Ratio.of, given, types)), dtype)

    columns = (np.broadcast_to(elements_of(x), shape).flat for x in operands)
    try:
        return static(list(map(element, *columns)), shape, dtype)
    except (_Inexpressible, dims.UndecidedError):
        return None
