"""Matrix products."""

from typing import Any

from layerbook import layers as L
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS, products
from layerbook.serialization.building.operators.movement import squeezed, unsqueezed
from layerbook.serialization.building.values import Operand
from layerbook.serialization.pytorch.operators.elementwise import add, multiply
from layerbook.serialization.pytorch.operators.movement import transpose
from layerbook.serialization.pytorch.operators.table import aten, stored


@aten("linear")
def linear(
    builder: Builder, x: Operand, weight: Operand, bias: Operand | None, transposed: bool = False
) -> Operand:
    if (matrix := stored(builder, weight)) is weight or weight.ndim != 2:
        y = products.matmul(builder, x, weight if transposed else transpose(builder, weight))
    elif x.ndim == 1:
        rows = linear(builder, unsqueezed(builder, x, [0]), weight, bias, transposed)
        return squeezed(builder, rows, [0])
    else:
        outputs, offsets = matrix.shape[transposed], stored(builder, bias)
        holds_bias = offsets is not bias and offsets.shape == (outputs,)
        layer = L.FullyConnectedLayer(
            mode="Flatten" if x.ndim == 2 else "LastAxis",
            outputs=outputs,
            weight=builder.parameter(matrix),
            bias=holds_bias and builder.parameter(offsets),
            transposed=transposed,
        )
        y, bias = builder.add(layer, builder.variable(x)), None if holds_bias else bias
    return y if bias is None else add(builder, y, bias, out=y.dtype)


@aten("matmul mm.default bmm.default mv dot")
def matmul(builder: Builder, a: Operand, b: Operand) -> Operand:
    return linear(builder, a, b, None, transposed=True)


@aten("addmm.default baddbmm.default addmv")
def add_product(
    builder: Builder, term: Operand, a: Operand, b: Operand, *, beta: Any, alpha: Any
) -> Operand:
    if beta == alpha == 1:
        return linear(builder, a, b, term, transposed=True)
    y = multiply(builder, matmul(builder, a, b), alpha, out=a.dtype)
    return add(builder, y, term, beta, out=y.dtype) if beta else y


@aten("einsum")
def einsum(builder: Builder, equation: str, operands: list[Operand]) -> Any:
    return OPERATORS["Einsum"](builder, *operands, equation=equation)


@aten("bilinear")
def bilinear(builder: Builder, a: Operand, b: Operand, weight: Operand, bias: Any) -> Any:
    y = einsum(builder, "...i,oij,...j->...o", [a, weight, b])
    return y if bias is None else add(builder, y, bias, out=y.dtype)
