"""Matrix products."""

from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import add, multiply, scaled
from layerbook.serialization.building.operators.movement import (
    squeezed,
    swapped,
    unsqueezed,
)
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Operand,
)


@operator("MatMul")
def matmul(builder: Builder, a: Operand, b: Operand) -> Operand:
    if not a.ndim or not b.ndim:
        raise FormatError("cannot multiply scalars as matrices")
    if b.ndim == 1:
        return squeezed(builder, matmul(builder, a, unsqueezed(builder, b, [1])), [-1])
    if a.ndim == 1:
        return squeezed(builder, matmul(builder, unsqueezed(builder, a, [0]), b), [-2])
    x = builder.variable(a)
    if not isinstance(b, np.ndarray) or b.ndim > 2 or not b.size:
        return builder.add(L.MatMulLayer(), x, builder.variable(b))
    if not builder.is_learnt(b):
        return builder.add(L.MatMulLayer(), x, builder.fixed_operand(b))
    if builder.holds(b) and not builder.holds(b.T):
        # An earlier layer has this weight the other way round. A product with 1 reads it as data.
        one = builder.variable(np.ones((), b.dtype))
        tied = builder.append(
            L.ScaleLayer(mode="Element", weight=builder.parameter(b)), (one,), b.dtype
        )
        return builder.add(L.MatMulLayer(), x, tied)
    mode: Any = "Flatten" if x.ndim == 2 else "LastAxis"
    weight = builder.parameter(b.T)
    return builder.add(
        L.FullyConnectedLayer(mode=mode, outputs=len(b.T), weight=weight, bias=False), x
    )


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
    y = scaled(
        builder, builder.variable(matmul(builder, a, swapped(builder, b) if transB else b)), alpha
    )
    if c is None or beta == 0:
        return y
    return add(builder, y, c if beta == 1 else multiply(builder, c, np.array(beta, c.dtype)))
