"""Layers that give booleans or change a type."""

import functools
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from layerbook import ops
from layerbook.layers.base import Layer, register
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.types import BOOL, DType, TypeName, is_float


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


_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@register
class ComparisonLayer(Layer):
    """Compares the first input with the second, and gives booleans. NaN equals nothing."""

    mode: Literal["Equal", "NotEqual", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"] = "Equal"

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, a: Value, b: Value) -> Value:
        return ops.cast(_COMPARISONS[self.mode](a, b), BOOL)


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
