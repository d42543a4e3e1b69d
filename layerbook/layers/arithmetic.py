"""Arithmetic between inputs, with weights, and along axes. Shapes broadcast as in NumPy."""

import functools
import operator
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axes, Count, Values, Weight
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.graph import INDEX
from layerbook.ops.integers import require_integers, whole_power
from layerbook.ops.movement import axes_of, axis_of
from layerbook.ops.ordering import order_reversed
from layerbook.ops.trigonometry import arctan2
from layerbook.ops.types import BOOL, accumulator, holds, is_float


def _term(x: Value, factor: float) -> Value:
    if x.dtype == BOOL:  # so that a sum counts
        x = ops.cast(x, accumulator(BOOL))
    if is_float(x.dtype):
        return x if factor == 1 else x * factor
    size = x if abs(factor) == 1 else x * int(abs(factor))  # an unsigned type holds no -1
    return -size if factor < 0 else size


@register
class SumLayer(Layer):
    """The sum, or the mean, of its inputs."""

    mode: Literal["Sum", "Avg"] = "Sum"
    factors: tuple[float, ...] | None = None
    """One for each input: [1, -1] subtracts."""

    def keeps_integers(self) -> bool:
        return self.mode == "Sum" and all(holds(INDEX, abs(f)) for f in self.factors or ())

    def lower(self, scope: Scope, first: Value, *rest: Value) -> Value:
        inputs = first, *rest
        factors = (1.0,) * len(inputs) if self.factors is None else self.factors
        if len(factors) != len(inputs):
            raise ShapeError(f"has {len(factors)} factors for {len(inputs)} inputs")
        total: Value = functools.reduce(operator.add, map(_term, inputs, factors))
        return total if self.mode == "Sum" else total / len(inputs)


@register
class ProductLayer(Layer):
    """The product of its inputs, or the first divided by the others."""

    mode: Literal["Product", "Quotient"] = "Product"

    def keeps_integers(self) -> bool:
        return self.mode == "Product"

    def lower(self, scope: Scope, first: Value, *rest: Value) -> Value:
        step = operator.mul if self.mode == "Product" else operator.truediv
        return functools.reduce(step, rest, first)


@register
class DivisionLayer(Layer):
    """The whole quotient of two inputs, or what is left over. An integer divided by 0 gives 0.

    Truncate rounds towards 0, and Fmod is its remainder, with the sign of the first input. Floor
    rounds down, and Remainder goes with it, as Python's // and % do.
    """

    mode: Literal["Truncate", "Fmod", "Floor", "Remainder"] = "Truncate"

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, a: Value, b: Value) -> Value:
        rest = ops.fmod(a, b)
        if self.mode in ("Truncate", "Fmod"):
            return rest if self.mode == "Fmod" else ops.truncate_divide(a, b)
        rounded_up = ops.where(b < 0, rest > 0, rest < 0)
        if self.mode == "Floor":
            return ops.truncate_divide(a, b) - rounded_up
        return ops.where(rounded_up, rest + b, rest)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Power": operator.pow,
    "Greater": operator.gt,
    "Less": operator.lt,
    "Equal": ops.equal,
    "Atan2": arctan2,
    "WholePower": whole_power,
}


@register
class BinaryLayer(Layer):
    """A function of two inputs. Comparisons give 1 or 0; on a tie, Max and Min take the first.

    Atan2 is the angle of the point (second, first). WholePower is for integers, and is exact.
    """

    mode: Literal["Max", "Min", "Power", "Greater", "Less", "Equal", "Atan2", "WholePower"] = "Max"

    def keeps_integers(self) -> bool:
        return self.mode not in ("Power", "Atan2")

    def lower(self, scope: Scope, a: Value, b: Value) -> Value:
        if self.mode == "WholePower":
            require_integers(a)
        return _BINARY[self.mode](a, b)


@register
class SelectLayer(Layer):
    """The second input where the first is not 0, and the third elsewhere."""

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return position == 0

    def lower(self, scope: Scope, condition: Value, chosen: Value, otherwise: Value) -> Value:
        condition = scope.operand(condition) if is_float(condition.dtype) else condition
        return ops.where(condition, chosen, otherwise)


class _WithOperand(Layer):
    mode: Literal["Band", "Element"] = "Band"
    """Band has one value for each band. Element has one for each element of a sample, or any
    shape that broadcasts."""

    def _operand(self, scope: Scope, field: str, x: Value, initial: float) -> Value:
        if self.mode == "Band":
            bands = scope.weight(field, (x.shape[axis_of(x, 1)],), initial)
            return ops.along(bands, 1, x.ndim)
        held = scope.held_shape(field)
        return scope.weight(field, x.shape[1:] if held is None else held, initial)


@register
class BiasLayer(_WithOperand):
    """x + bias."""

    bias: Weight = None

    def lower(self, scope: Scope, x: Value) -> Value:
        return x + self._operand(scope, "bias", x, 0.0)


@register
class ScaleLayer(_WithOperand):
    """x * weight."""

    weight: Weight = None

    def lower(self, scope: Scope, x: Value) -> Value:
        return x * self._operand(scope, "weight", x, 1.0)


@register
class ConstantLayer(Layer):
    """Takes no input, and gives an array that is never trained."""

    value: Values

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope) -> Value:
        value = ops.constant(self.value.array)
        return ops.cast(value, scope.dtype) if is_float(value.dtype) else value


@register
class ParameterLayer(Layer):
    """Takes no input, and gives a weight, such as a class token. Its key is the layer's path."""

    shape: Annotated[tuple[Count, ...], Field(max_length=32)]
    weight: Weight = None

    def weight_key(self, network: str, path: str, field: str) -> str:
        return path if path and not self.weight_keys else super().weight_key(network, path, field)

    def lower(self, scope: Scope) -> Value:
        return scope.weight("weight", self.shape)


@register
class ReductionLayer(Layer):
    """Reduces along any axes. The gradient of Max and Min goes to the first of equal values."""

    mode: Literal["Sum", "Avg", "Max", "Min", "Product"] = "Sum"
    axis: Axes | None = None
    """One axis or several. By default all but the batch."""
    keep_axes: bool = True
    """Whether the reduced axes stay, with length 1."""

    def keeps_integers(self) -> bool:
        return self.mode != "Avg"

    def lower(self, scope: Scope, x: Value) -> Value:
        axes = axes_of(x, range(1, x.ndim) if self.axis is None else self.axis)
        needs_values = axes if self.mode in ("Avg", "Max", "Min") else ()
        if not all(dims.expect_at_least(x.shape[axis], 1) for axis in needs_values):
            raise ShapeError(f"there is no {self.mode} of an empty axis, as in shape {x.shape}")
        if self.mode == "Min":
            y = order_reversed(ops.reduce("Max", order_reversed(x), axes))
        else:
            y = ops.reduce(self.mode, x, axes)
        kept = [n for axis, n in enumerate(y.shape) if self.keep_axes or axis not in axes]
        return ops.reshape(y, kept)
