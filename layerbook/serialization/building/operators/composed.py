"""Rare operators that are a few of the others put together."""

from itertools import combinations, permutations
from typing import Literal

import numpy as np

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.ops.types import DOUBLE, INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import add, modulo, multiply
from layerbook.serialization.building.operators.constants import broadcast, steps
from layerbook.serialization.building.operators.indexing import scatter_elements
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.operators.padding import pad
from layerbook.serialization.building.operators.slicing import gather
from layerbook.serialization.building.operators.table import OPERATORS, operator
from layerbook.serialization.building.values import (
    FIX_SIZE,
    Operand,
    Variable,
    axis_in,
    is_fixed,
    static,
)

_MOST_ROWS = 5  # of a determinant, whose terms grow as the factorial of this


@operator("CumProd")
def cumulative_product(
    builder: Builder, x: Operand, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Operand:
    """Each step doubles how many factors an element holds."""
    along = axis_in(x.ndim, axis.item())
    if not is_fixed(length := x.shape[along]):
        raise FormatError(f"it is supported only along an axis of a fixed length; {FIX_SIZE}")

    def shifted(y: Operand, count: int) -> Operand:
        amounts = np.zeros((2, x.ndim), INT64)
        amounts[:, along] = (-count, count) if reverse else (count, -count)
        return pad(builder, builder.variable(y), amounts.reshape(-1), np.ones((), x.dtype))

    y = shifted(x, 1) if exclusive else x
    for step in range(max(length - 1, 0).bit_length()):
        y = multiply(builder, y, shifted(y, 2**step))
    return y


@operator("Compress")
def compress(builder: Builder, x: Operand, kept: Operand, *, axis: int | None = None) -> Operand:
    if not isinstance(kept, np.ndarray):
        raise FormatError(
            "the size of its output depends on the data, since its condition is not a constant; "
            "export a mask with torch.where in the place of x[mask]"
        )
    x = OPERATORS["Reshape"](builder, x, np.array([-1])) if axis is None else x
    return gather(builder, x, np.flatnonzero(kept), axis=axis or 0)


@operator("TensorScatter")
def write_to_cache(
    builder: Builder,
    cache: Operand,
    update: Operand,
    starts: Operand | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Operand:
    along = axis_in(cache.ndim, axis)
    count, room = (static([x.shape[along]], (), INT64) for x in (update, cache))
    places = steps(builder, np.zeros((), INT64), count, np.ones((), INT64))
    places = reshaped(builder, places, (update.shape[along], *[1] * (cache.ndim - 1 - along)))
    if starts is not None:
        by_sample = reshaped(builder, starts, (*starts.shape, *[1] * (cache.ndim - 1)))
        places = add(builder, places, by_sample)
    if mode == "circular":
        places = modulo(builder, places, room)
    places = broadcast(builder, places, update.shape)
    return scatter_elements(builder, cache, places, update, axis=along)


@operator("Det")
def determinant(builder: Builder, x: Variable) -> Operand:
    """By Leibniz's formula, in float64 since its terms cancel."""
    n = x.shape[-1]
    if not (is_fixed(n) and 1 <= n <= _MOST_ROWS and dims.expect_equal(x.shape[-2], n)):
        raise FormatError(f"it is supported for square matrices of up to {_MOST_ROWS} rows")
    orders = np.array([*permutations(range(n))])
    swaps = [sum(a > b for a, b in combinations(order, 2)) for order in orders]
    flat = reshaped(builder, builder.cast(x, DOUBLE), (*x.shape[:-2], n * n))
    factors = gather(builder, flat, np.arange(n) * n + orders, axis=-1)
    terms = OPERATORS["ReduceProd"](builder, factors, axes=[-1], keepdims=0)
    signed = multiply(builder, terms, (-1.0) ** np.array(swaps))
    y = OPERATORS["ReduceSum"](builder, signed, axes=[-1], keepdims=0)
    return builder.cast(builder.variable(y), x.dtype)
