"""Operators that find values which are not finite, and that mask matrices."""

from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.dims import Dim
from layerbook.errors import FormatError
from layerbook.layers.fields import LARGEST
from layerbook.ops.graph import DType
from layerbook.ops.types import BOOL
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Static, Variable, integers


@operator("IsNaN")
def is_nan(builder: Builder, x: Variable) -> Variable:
    return builder.add(L.ComparisonLayer(mode="IsNaN"), x, dtype=BOOL)


@operator("IsInf")
def is_inf(
    builder: Builder, x: Variable, *, detect_negative: int = 1, detect_positive: int = 1
) -> Operand:
    if detect_negative and detect_positive:
        return builder.add(L.ComparisonLayer(mode="IsInf"), x, dtype=BOOL)
    if not detect_negative and not detect_positive:
        return broadcast(builder, np.array(False), x.shape)
    infinity = builder.variable(np.array(np.inf if detect_positive else -np.inf, x.dtype))
    return builder.add(L.ComparisonLayer(), x, infinity, dtype=BOOL)


@operator("Trilu")
def triangle(builder: Builder, x: Variable, k: Static | None = None, *, upper: int = 1) -> Variable:
    (diagonal,) = [0] if k is None else integers(k)
    if not isinstance(diagonal, Dim):  # no matrix has a diagonal that far out
        diagonal = min(max(diagonal, -LARGEST), LARGEST)
    mode: Any = "Upper" if upper else "Lower"
    return builder.add(L.TriangleLayer(mode=mode, diagonal=builder.field(diagonal)), x)


@operator("EyeLike")
def eye_like(builder: Builder, x: Operand, *, dtype: DType | None = None, k: int = 0) -> Variable:
    if x.ndim != 2:
        raise FormatError(f"needs a matrix, got an input of rank {x.ndim}")
    ones = broadcast(builder, np.ones((), dtype or x.dtype), x.shape)
    upper = triangle(builder, builder.variable(ones), np.array(k))
    return triangle(builder, upper, np.array(k), upper=0)
