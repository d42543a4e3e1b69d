"""Layers that give booleans, work on bits, mask values or change a type."""

import functools
import operator
from collections.abc import Callable
from math import inf
from typing import Literal

import numpy as np

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Index
from layerbook.layers.lowering import Scope
from layerbook.ops import Value, integers
from layerbook.ops.types import BOOL, INT64, DType, TypeName, is_float


@register
class CastLayer(Layer):
    """The input in another type.

    A float becomes an integer by rounding towards 0. Past the type's range it gives the nearest
    end, and NaN gives 0. An integer that does not fit wraps around. All but 0 is true.
    """

    dtype: TypeName
    """A float type is this layer's precision."""

    def stated_precision(self) -> DType | None:
        dtype = np.dtype(self.dtype)
        return dtype if is_float(dtype) else super().stated_precision()

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        dtype = np.dtype(self.dtype)
        return scope.cast(x) if is_float(dtype) else ops.cast(x, dtype)


@register
class DetachLayer(Layer):
    """Gives its input, and lets no gradient flow back to it."""

    def lower(self, scope: Scope, x: Value) -> Value:
        return ops.detach(x)


_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_PREDICATES: dict[str, Callable[[Value], Value]] = {
    "IsNaN": lambda x: x != x,
    "IsInf": lambda x: abs(x) == inf,
}


@register
class ComparisonLayer(Layer):
    """Compares the first input with the second, and gives booleans. NaN equals nothing.

    IsNaN and IsInf take one input.
    """

    mode: Literal[
        "Equal", "NotEqual", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"
    ] = "Equal"

    def input_counts(self) -> range:
        return range(1, 2) if self.mode in _PREDICATES else range(2, 3)

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, a: Value, b: Value | None = None) -> Value:
        truth = _PREDICATES[self.mode](a) if b is None else _COMPARISONS[self.mode](a, b)
        return ops.cast(truth, BOOL)


_CONNECTIVES: dict[str, Callable[[Value, Value], Value]] = {
    "And": ops.minimum,
    "Or": ops.maximum,
    "Xor": operator.ne,
}


@register
class LogicLayer(Layer):
    """Combines inputs in which all but 0 is true, and gives booleans. Not takes one input."""

    mode: Literal["And", "Or", "Xor", "Not"] = "And"

    def input_counts(self) -> range:
        return range(1, 2) if self.mode == "Not" else super().input_counts()

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return True

    def lower(self, scope: Scope, first: Value, *rest: Value) -> Value:
        truths = [ops.cast(x, BOOL) for x in (first, *rest)]
        if self.mode == "Not":
            return ops.equal(truths[0], False)
        return functools.reduce(_CONNECTIVES[self.mode], truths)


_BITWISE: dict[str, Callable[..., Value]] = {
    "And": integers.bitwise_and,
    "Or": integers.bitwise_or,
    "Xor": operator.xor,
    "Not": integers.inverted,
    "ShiftLeft": integers.shifted_left,
    "ShiftRight": integers.shifted_right,
}


@register
class BitwiseLayer(Layer):
    """A function of the bits of two integers, or for Not of one.

    A shift by a negative count, or by the type's width or more, shifts every bit out. ShiftRight
    keeps the sign.
    """

    mode: Literal["And", "Or", "Xor", "Not", "ShiftLeft", "ShiftRight"] = "And"

    def input_counts(self) -> range:
        return range(1, 2) if self.mode == "Not" else range(2, 3)

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, *inputs: Value) -> Value:
        integers.require_integers(inputs[0])
        return _BITWISE[self.mode](*inputs)


@register
class TriangleLayer(Layer):
    """Keeps a triangle of each matrix in the last two axes, and sets the rest to 0."""

    mode: Literal["Upper", "Lower"] = "Upper"
    diagonal: Index = 0
    """The last one that is kept: 0 is the main diagonal, 1 the one above it and -1 that below."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        if x.ndim < 2:
            raise ShapeError(f"needs matrices, got an input of rank {x.ndim}")
        rows, columns = ops.count((x.shape[-2], 1), INT64), ops.count((x.shape[-1],), INT64)
        edge = rows + scope.lengths(self.diagonal)
        kept = columns >= edge if self.mode == "Upper" else columns <= edge
        return ops.where(kept, x, ops.full((), 0, x.dtype))
