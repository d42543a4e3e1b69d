"""Linear quantisation: a float x is stood for by the integer round(x / scale) + zero_point."""

from dataclasses import dataclass

from layerbook.ops.activations import Activation
from layerbook.ops.elementwise import (
    CompositeFunction,
    cast,
    equal,
    maximum,
    minimum,
    rint,
    where,
)
from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.movement import reshape
from layerbook.ops.reduction import detach, reduce
from layerbook.ops.types import BYTE

# Rounding has a slope of 0, which nothing could be trained through. This has a slope of 1.
rint_straight_through = CompositeFunction("rint_straight_through", lambda dy, y, x: [dy], rint)


@dataclass(frozen=True)
class Quantization(Activation):
    """One of the three functions below, which an exporter can write as quantising operators."""


def _steps(x: Value, scale: Value, zero_point: Value, least: float, most: float) -> Value:
    """How many steps from 0 the nearest value is that the integers can stand for."""
    zero = cast(zero_point, x.dtype)
    return minimum(maximum(rint_straight_through(x / scale), least - zero), most - zero)


def quantize(x: Value, scale: Value, zero_point: Value, least: float, most: float) -> Value:
    """Gives the zero point's type."""
    return cast(_steps(x, scale, zero_point, least, most) + zero_point, zero_point.dtype)


def dequantize(x: Value, scale: Value, zero_point: Value) -> Value:
    return (cast(x, scale.dtype) - zero_point) * scale


def fake_quantize(
    x: Value, scale: Value, zero_point: Value, output_scale: Value, least: float, most: float
) -> Value:
    return _steps(x, scale, zero_point, least, most) * output_scale


def _extent(x: Value) -> Value:
    """How far above 0 the largest value of a whole array is, or 0."""
    return maximum(reshape(reduce("Max", detach(x), range(x.ndim)), ()), 0)


@dataclass(frozen=True)
class DynamicScale(Composite):
    """The scale at which uint8 just spans 0 and all of an array's values."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (), inputs[0].dtype

    def definition(self, *inputs: Value) -> Value:
        span = _extent(inputs[0]) + _extent(-inputs[0])
        return where(equal(span, 0), 1, span / 255)


@dataclass(frozen=True)
class DynamicZeroPoint(Composite):
    """The zero point that goes with it, from the array and that scale."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (), BYTE

    def definition(self, *inputs: Value) -> Value:
        x, scale = inputs
        return cast(rint(_extent(-x) / scale), BYTE)
