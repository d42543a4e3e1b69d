"""Matrix products and convolutions of quantised integers, on the kernels for floats.

Floats multiply and add whole numbers exactly until a sum outgrows their mantissa. So a layer works
in float32 where its weights prove that no sum does, and otherwise in float64.
"""

import functools
from collections.abc import Callable
from math import frexp
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import INDEX, Array
from layerbook.ops.types import DOUBLE, FLOAT, limits
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import multiply, subtract
from layerbook.serialization.building.operators.movement import unsqueezed
from layerbook.serialization.building.operators.products import matmul
from layerbook.serialization.building.operators.quantization import dequantize, quantize
from layerbook.serialization.building.operators.table import operator, with_attributes_of
from layerbook.serialization.building.operators.windows import convolution
from layerbook.serialization.building.values import Operand, Variable, number

_ONE = np.ones((), FLOAT)
_MOST_EXACT = 2**24  # float32 holds every whole number up to this


def _centred(builder: Builder, x: Operand, zero_point: Operand | None) -> Operand:
    """Integers less their zero point, which broadcasts with them, as float32."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 1:
        raise FormatError(f"needs int8 or uint8, got {x.dtype}")
    if zero_point is None or (isinstance(zero_point, np.ndarray) and zero_point.size == 1):
        return dequantize(builder, x, _ONE, zero_point)
    return subtract(builder, *(dequantize(builder, each, _ONE) for each in (x, zero_point)))


def _reach(x: Operand, zero_point: Operand | None) -> tuple[float, float]:
    """How far below and above its zero point an integer can be."""
    least, most = limits(x.dtype)
    if zero_point is not None and not isinstance(zero_point, np.ndarray):
        return most - least, most - least
    points = np.zeros(1) if zero_point is None else zero_point
    return int(points.max()) - least, most - int(points.min())


def _largest_sum(reach: tuple[float, float], weight: Array, axes: Any) -> float:
    """The most that any of a product's terms can add up to, in whatever order they are added."""
    plus, minus = (np.maximum(each, 0).sum(axes, DOUBLE) for each in (weight, -weight))
    return float(np.max([plus * a + minus * b for a, b in (reach, reach[::-1])], initial=0))


def _exactly(
    builder: Builder,
    product: Callable[..., Operand],
    operands: list[Operand],
    is_small: bool,
    multiplier: Array | None,
) -> Variable:
    """A product of centred integers, and of its bias if any: as int32, or times a multiplier."""
    dtype, unit = FLOAT if is_small else DOUBLE, 1.0
    if isinstance(operands[1], np.ndarray):
        # A power of 2 in the weights loses nothing, and keeps the sums in range if run in Half.
        unit = 2.0 ** (-12 if multiplier is None else max(frexp(abs(multiplier).max())[1], -64))
    x, *weights = (
        np.multiply(each, unit if i else 1, dtype=dtype)
        if isinstance(each, np.ndarray)
        else builder.cast(builder.variable(each), dtype)
        for i, each in enumerate(operands)
    )
    builder.learnt = [each for each in weights if isinstance(each, np.ndarray)]
    y = builder.variable(product(builder, builder.variable(x), *weights))
    if multiplier is None:  # a GPU's library may use a transform that rounds
        whole = L.QuantizationLayer(mode="Quantize", dtype="int32", scale=unit)
        return builder.add(whole, y, dtype=INDEX)
    y, rest = builder.cast(y, FLOAT), np.asarray(multiplier / unit, FLOAT)
    if rest.size == 1 and y.layer and y.inputs:
        return builder.append(y.layer.replace(alpha=number(rest)), y.inputs, FLOAT)
    builder.learnt = [rest]
    return builder.variable(multiply(builder, y, rest))


def _multiplier(a: Array, b: Array, output: Array) -> Array:
    return np.asarray(a.astype(FLOAT) * b.astype(FLOAT) / output.astype(FLOAT))


def _by_row(builder: Builder, x: Any) -> Any:
    """A vector with a number for each row of a matrix, as a column."""
    return unsqueezed(builder, x, [1]) if x is not None and x.ndim == 1 and x.shape != (1,) else x


def _matrix_product(
    builder: Builder,
    a: Operand,
    b: Operand,
    a_zero: Operand | None,
    b_zero: Operand | None,
    multiplier: Array | None = None,
) -> Variable:
    if not a.ndim or not b.ndim:
        raise FormatError("cannot multiply scalars as matrices")
    left, right = _centred(builder, a, _by_row(builder, a_zero)), _centred(builder, b, b_zero)
    reach = _reach(a, a_zero)
    if isinstance(right, np.ndarray):
        is_small = _largest_sum(reach, right, -min(b.ndim, 2)) <= _MOST_EXACT
    else:
        term = int(max(reach) * max(_reach(b, b_zero)))
        is_small = dims.known_at_least(_MOST_EXACT, term * a.shape[-1])
    return _exactly(builder, matmul, [left, right], is_small, multiplier)


@operator("MatMulInteger")
def integer_matmul(
    builder: Builder,
    a: Operand,
    b: Operand,
    a_zero: Operand | None = None,
    b_zero: Operand | None = None,
) -> Variable:
    return _matrix_product(builder, a, b, a_zero, b_zero)


@operator("QLinearMatMul")
def quantized_matmul(
    builder: Builder,
    a: Operand,
    a_scale: Array,
    a_zero: Operand,
    b: Operand,
    b_scale: Array,
    b_zero: Operand,
    scale: Array,
    zero_point: Array,
) -> Operand:
    multiplier = _multiplier(_by_row(builder, a_scale), b_scale, scale.reshape(()))
    y = _matrix_product(builder, a, b, a_zero, b_zero, multiplier)
    return quantize(builder, y, _ONE, zero_point.reshape(()))


def _convolution(
    builder: Builder,
    x: Operand,
    weight: Array,
    x_zero: Operand | None,
    weight_zero: Array | None,
    bias: Array | None,
    multiplier: Array | None,
    window: dict[str, Any],
) -> Variable:
    if weight_zero is not None:
        weight_zero = weight_zero.reshape(-1, *[1] * (weight.ndim - 1))
    filters = np.asarray(_centred(builder, weight, weight_zero))
    operands = [_centred(builder, x, x_zero), filters]
    largest = _largest_sum(_reach(x, x_zero), filters, tuple(range(1, weight.ndim)))
    if bias is not None:
        operands.append(bias)
        largest += abs(bias.astype(DOUBLE)).max(initial=0)
    product = functools.partial(convolution, **window)
    return _exactly(builder, product, operands, largest <= _MOST_EXACT, multiplier)


@operator("ConvInteger")
@with_attributes_of(convolution)
def integer_convolution(
    builder: Builder,
    x: Operand,
    weight: Array,
    x_zero: Operand | None = None,
    weight_zero: Array | None = None,
    **window: Any,
) -> Variable:
    return _convolution(builder, x, weight, x_zero, weight_zero, None, None, window)


@operator("QLinearConv")
@with_attributes_of(convolution)
def quantized_convolution(
    builder: Builder,
    x: Operand,
    x_scale: Array,
    x_zero: Operand,
    weight: Array,
    weight_scale: Array,
    weight_zero: Array,
    scale: Array,
    zero_point: Array,
    bias: Array | None = None,
    **window: Any,
) -> Operand:
    by_band = weight_scale.reshape(-1, *[1] * (weight.ndim - 2))
    multiplier = _multiplier(x_scale.reshape(()), by_band, scale.reshape(()))
    y = _convolution(builder, x, weight, x_zero, weight_zero, bias, multiplier, window)
    return quantize(builder, y, _ONE, zero_point.reshape(()))
