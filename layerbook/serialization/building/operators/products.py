"""Matrix products."""

from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.types import DOUBLE
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import add, multiply, scaled
from layerbook.serialization.building.operators.constants import cast
from layerbook.serialization.building.operators.movement import (
    squeezed,
    swapped,
    unsqueezed,
)
from layerbook.serialization.building.operators.table import OPERATORS, operator
from layerbook.serialization.building.values import Operand, Variable


@operator("MatMul")
def matmul(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not a.ndim or not b.ndim:
        raise FormatError("cannot multiply scalars as matrices")
    if b.ndim == 1:
        return squeezed(builder, matmul(builder, a, unsqueezed(builder, b, [1])), [-1])
    if a.ndim == 1:
        return squeezed(builder, matmul(builder, unsqueezed(builder, a, [0]), b), [-2])
    if a.dtype.kind != "f":
        return _whole_product(builder, a, b)
    x = _as_data(builder, a)
    if not (isinstance(b, np.ndarray) and b.ndim == 2 and b.size and builder.is_learnt(b)):
        return builder.add(L.MatMulLayer(), x, _as_data(builder, b))
    mode: Any = "Flatten" if x.ndim == 2 else "LastAxis"
    transposed = builder.holds(b) and not builder.holds(b.T)  # as an earlier layer has it
    weight = builder.parameter(b if transposed else b.T)
    layer = L.FullyConnectedLayer(
        mode=mode, outputs=len(b.T), weight=weight, bias=False, transposed=transposed
    )
    return builder.add(layer, x)


def _as_data(builder: Builder, x: Operand) -> Variable:
    if not isinstance(x, np.ndarray) or not x.size:
        return builder.variable(x)
    return builder.weight_as_data(x) if builder.is_learnt(x) else builder.fixed_operand(x)


def _whole_product(builder: Builder, a: Operand, b: Operand) -> Operand:
    """Exact, as the kernels for floats would not be. Engines sum the terms as they make them."""
    if not dims.expect_equal(a.shape[-1], b.shape[-2]):
        raise ValueError(f"cannot multiply {a.shape[-1]} columns by {b.shape[-2]} rows")
    terms = multiply(builder, unsqueezed(builder, a, [-1]), unsqueezed(builder, b, [-3]))
    return summed(builder, terms, [-2])


def summed(builder: Builder, x: Operand, axes: list[int]) -> Operand:
    y: Operand = OPERATORS["ReduceSum"](builder, x, axes=axes, keepdims=0)
    return y


@operator("Gemm")
def gemm(
    builder: Builder,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    a = swapped(builder, a) if transA and a.ndim > 1 else a
    y = matmul(builder, a, swapped(builder, b) if transB else b)
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):  # then only the result is rounded
        y, c = cast(builder, y, to=DOUBLE), None if c is None else cast(builder, c, to=DOUBLE)
    y = _times(builder, y, alpha)
    y = y if c is None or beta == 0 else add(builder, y, _times(builder, c, beta))
    return cast(builder, y, to=a.dtype)


def _times(builder: Builder, x: Operand, factor: float) -> Operand:
    if isinstance(x, Variable) and x.dtype.kind == "f":
        return scaled(builder, x, factor)
    return x if factor == 1 else multiply(builder, x, np.array(factor).astype(x.dtype))
