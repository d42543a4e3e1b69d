"""Quantised files as ONNX Runtime's tools write them: its own operators, and its spelt-out ones."""

from typing import Any

import numpy as np

from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.building.operators import OPERATORS
from layerbook.serialization.building.operators.table import with_attributes_of
from layerbook.serialization.onnx.reading.contrib import contributed
from layerbook.serialization.onnx.reading.definitions import Body
from layerbook.serialization.onnx.reading.graphs import shown

# Operators that dequantise, do what a standard operator does, and quantise


@contributed("QuantizeLinear")
def quantize(op: Body, x: str, scale: str, zero_point: str = "", *, axis: int = 1) -> str:
    return op("QuantizeLinear", x, scale, zero_point, axis=axis)


@contributed("DequantizeLinear")
def dequantize(op: Body, x: str, scale: str, zero_point: str = "", *, axis: int = 1) -> str:
    return op("DequantizeLinear", x, scale, zero_point, axis=axis)


def _quantized_like(op: Body, like: str, y: str, scale: str, zero_point: str = "") -> str:
    """Without a zero point, the output has the type of an input."""
    return op("QuantizeLinear", y, scale, zero_point or op.like(like, 0))


def _binary(operator: str) -> Any:
    def definition(
        op: Body, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, *grid: str
    ) -> str:
        terms = dequantize(op, a, a_scale, a_zero), dequantize(op, b, b_scale, b_zero)
        return _quantized_like(op, a, op(operator, *terms), *grid)

    return definition


for _name in "Add", "Mul":
    contributed(f"QLinear{_name}")(_binary(_name))


def _unary(op: Body, operator: str, inputs: tuple[str, ...], **attributes: Any) -> str:
    """The inputs are the integers, their scale and zero point, and those of the output."""
    y = op(operator, dequantize(op, *inputs[:3]), **attributes)
    return _quantized_like(op, inputs[0], y, *inputs[3:])


@contributed("QLinearSigmoid")
def sigmoid(op: Body, *inputs: str) -> str:
    return _unary(op, "Sigmoid", inputs)


@contributed("QLinearLeakyRelu")
def leaky_relu(op: Body, *inputs: str, alpha: float = 0.01) -> str:
    return _unary(op, "LeakyRelu", inputs, alpha=alpha)


@contributed("QLinearSoftmax")
def softmax(op: Body, *inputs: str, opset: int, axis: int = -1) -> str:
    if opset < 13 and axis not in (-1, op.inputs[inputs[0]].ndim - 1):
        raise FormatError("before opset 13, it is supported only along the last axis")
    return _unary(op, "Softmax", inputs, axis=axis)


def _pooled(op: Body, operator: str, inputs: tuple[str, ...], last: int, **window: Any) -> str:
    if not last:
        return _unary(op, operator, inputs, **window)
    rank = op.inputs[inputs[0]].ndim
    x = op("Transpose", dequantize(op, *inputs[:3]), perm=[0, rank - 1, *range(1, rank - 1)])
    y = op("Transpose", op(operator, x, **window), perm=[0, *range(2, rank), 1])
    return _quantized_like(op, inputs[0], y, *inputs[3:])


@contributed("QLinearGlobalAveragePool")
def global_average_pool(op: Body, *inputs: str, channels_last: int = 0) -> str:
    return _pooled(op, "GlobalAveragePool", inputs, channels_last)


@contributed("QLinearAveragePool")
@with_attributes_of(OPERATORS["AveragePool"])
def average_pool(op: Body, *inputs: str, channels_last: int = 0, **window: Any) -> str:
    return _pooled(op, "AveragePool", inputs, channels_last, **window)


@contributed("QLinearConcat")
def concat(op: Body, scale: str, zero_point: str, *inputs: str, axis: int) -> str:
    parts = (dequantize(op, *inputs[i : i + 3]) for i in range(0, len(inputs), 3))
    return _quantized_like(op, inputs[0], op("Concat", *parts, axis=axis), scale, zero_point)


@contributed("QLinearWhere")
def where(op: Body, condition: str, *inputs: str) -> str:
    y = op("Where", condition, dequantize(op, *inputs[:3]), dequantize(op, *inputs[3:6]))
    return _quantized_like(op, inputs[0], y, *inputs[6:])


# Matrix products


@contributed("QGemm")
def gemm(
    op: Body,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    bias: str = "",
    scale: str = "",
    zero_point: str = "",
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    left, right = (op("Transpose", x) if turn else x for x, turn in ((a, transA), (b, transB)))
    sums = op.plus(op("MatMulInteger", left, right, a_zero, b_zero), bias)
    step = op("Mul", op("Mul", np.float32(alpha), a_scale), b_scale)
    if not scale:
        return op("DequantizeLinear", sums, step)
    steps = dequantize(op, sums, op("Div", step, scale))
    return op("QuantizeLinear", steps, np.float32(1), zero_point or op.like(a, 0))


def _as_floats(op: Body, x: str, scale: str, zero_point: str, axis: int) -> str:
    """With a scale and a zero point for all of x, for each position on an axis, or broadcasting."""
    if all(op.inputs[name].ndim < 2 for name in (scale, zero_point) if name):
        return op("DequantizeLinear", x, scale, zero_point, axis=axis)
    centred = op("CastLike", x, scale)
    if zero_point:
        centred = op("Sub", centred, op("CastLike", zero_point, scale))
    return op("Mul", centred, scale)


@contributed("MatMulIntegerToFloat")
def matmul_to_float(
    op: Body,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    operands = _as_floats(op, a, a_scale, a_zero, -2), _as_floats(op, b, b_scale, b_zero, -1)
    return op.plus(op("MatMul", *operands), bias)


@contributed("DynamicQuantizeMatMul")
def dynamic_matmul(
    op: Body, a: str, b: str, scale: str, zero_point: str = "", bias: str = ""
) -> str:
    rounded = dequantize(op, *op.several(3, "DynamicQuantizeLinear", a))
    return op.plus(op("MatMul", rounded, _as_floats(op, b, scale, zero_point, -1)), bias)


# Weights of a few bits, with a scale for each block


def _constant(op: Body, name: str) -> Array:
    if not isinstance(x := op.inputs[name], np.ndarray):
        raise FormatError(f"its input {shown(name)} must be a constant")
    return x


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """The first `count` values along the last axis. A byte's lowest bits come first."""
    if bits not in (2, 4, 8) or packed.dtype != np.uint8:
        raise FormatError(f"needs values of 2, 4 or 8 bits in uint8, got {bits} in {packed.dtype}")
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return np.asarray(parts.reshape(*packed.shape[:-1], -1)[..., :count])


@contributed("MatMulNBits")
def matmul_with_few_bits(
    op: Body,
    a: str,
    b: str,
    scales: str,
    zero_points: str = "",
    groups: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it only allows a runtime to be less exact
) -> str:
    if groups:
        raise FormatError(f"its input {shown(groups)} is not supported")
    weight = _unpacked(_constant(op, b).reshape(N, -1), bits, K)
    steps = _constant(op, scales).reshape(N, -1)
    zeros = _constant(op, zero_points).reshape(N, -1) if zero_points else np.uint8(2 ** (bits - 1))
    if zero_points and zeros.dtype.kind != "f":
        zeros = _unpacked(np.asarray(zeros), bits, steps.shape[1])
    matrix = op("DequantizeLinear", weight.T, steps.T, zeros.T, axis=0, block_size=block_size)
    return op.plus(op("MatMul", a, matrix), bias)


@contributed("GatherBlockQuantized")
def gather_with_few_bits(
    op: Body,
    table: str,
    indices: str,
    scales: str,
    zero_points: str = "",
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> str:
    values: Any = table
    zeros: Any = zero_points
    if op.inputs[table].dtype == np.uint8:  # then several values share a byte
        packed, blocks = _constant(op, table), op.inputs[scales].shape[-1]
        values, zeros = _unpacked(packed, bits, 8 * packed.shape[-1]), np.uint8(2 ** (bits - 1))
        if zero_points:
            zeros = _unpacked(_constant(op, zero_points), bits, blocks)
    floats = op(
        "DequantizeLinear", values, scales, zeros, axis=quantize_axis, block_size=block_size
    )
    return op("Gather", floats, indices, axis=gather_axis)
