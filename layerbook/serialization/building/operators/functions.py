"""The rarer elementwise operators: thresholds, and functions of an integer's bits."""

import functools
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import DType
from layerbook.ops.types import BOOL, DOUBLE
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import (
    activated,
    add,
    comparison,
    scaled,
    where,
)
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable


@operator("Celu")
def celu(builder: Builder, x: Variable, *, alpha: float = 1.0) -> Operand:
    if alpha > 0:
        return activated(builder, "ELU", scaled(builder, x, 1 / alpha), alpha=alpha)
    curve = activated(
        builder, "Exp", scaled(builder, activated(builder, "Clip", x, cap=0), 1 / alpha)
    )
    below = activated(builder, "Linear", curve, slope=alpha, offset=-alpha)
    return add(builder, activated(builder, "ReLU", x), below)


@operator("Expm1")
def expm1(builder: Builder, x: Variable) -> Variable:
    return activated(builder, "Expm1", x)


@operator("Log1p")
def log1p(builder: Builder, x: Variable) -> Variable:
    return activated(builder, "Log1p", x)


@operator("ThresholdedRelu")
def thresholded_relu(builder: Builder, x: Variable, *, alpha: float = 1.0) -> Operand:
    is_above = comparison("Greater", builder, x, np.array(alpha, x.dtype))
    return where(builder, is_above, x, np.zeros((), x.dtype))


@operator("Shrink")
def shrink(builder: Builder, x: Variable, *, bias: float = 0.0, lambd: float = 0.5) -> Operand:
    if x.dtype.kind != "f":
        y = shrink(builder, builder.cast(x, DOUBLE), bias=bias, lambd=lambd)
        return builder.cast(builder.variable(y), x.dtype)
    y = np.zeros((), x.dtype)
    for mode, side in ("Greater", 1), ("Less", -1):
        is_outside = comparison(mode, builder, x, np.array(side * lambd, x.dtype))
        y = where(builder, is_outside, add(builder, x, np.array(-side * bias, x.dtype)), y)
    return y


def bitwise(mode: Any, builder: Builder, *operands: Variable) -> Variable:
    return builder.add(L.BitwiseLayer(mode=mode), *operands)


for _mode in "And", "Or", "Xor", "Not":
    operator(f"Bitwise{_mode}")(functools.partial(bitwise, _mode))


@operator("BitShift")
def bit_shift(
    builder: Builder, x: Variable, count: Variable, *, direction: Literal["LEFT", "RIGHT"]
) -> Variable:
    return bitwise(f"Shift{direction.title()}", builder, x, count)


@operator("BitCast")
def bit_cast(builder: Builder, x: Operand, *, to: DType) -> Operand:
    if x.dtype.itemsize != to.itemsize:
        raise FormatError(f"{x.dtype} and {to} do not have the same number of bits")
    if isinstance(x, np.ndarray) and to != BOOL:
        return x.view(to)
    if x.dtype != to and "f" in (x.dtype.kind, to.kind):
        raise FormatError("the bits of floats are supported only for a constant")
    return builder.cast(builder.variable(x), to)
