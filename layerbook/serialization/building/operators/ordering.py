"""ArgMax, TopK and CumSum, and the operators that turn positions into ones and zeros."""

import functools
from math import prod
from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import where
from layerbook.serialization.building.operators.constants import broadcast, cast, steps, unbroadcast
from layerbook.serialization.building.operators.movement import reshaped, unsqueezed
from layerbook.serialization.building.operators.table import OPERATORS, operator
from layerbook.serialization.building.values import (
    Operand,
    ShapeTensor,
    Static,
    Variable,
    axis_in,
    integers,
    is_fixed,
    static,
)


def argmax(
    mode: Any,
    builder: Builder,
    x: Variable,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Variable:
    ties: Any = "Last" if select_last_index else "First"
    layer = L.ArgMaxLayer(mode=mode, axis=axis, ties=ties, keep_axis=bool(keepdims))
    return builder.add(layer, x, dtype=INT64)


operator("ArgMax")(functools.partial(argmax, "Max"))
operator("ArgMin")(functools.partial(argmax, "Min"))


@operator("TopK")
def top_k(
    builder: Builder,
    x: Variable,
    count: Static | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Variable]:
    """The results are always sorted, since `sorted` = 0 allows any order."""
    (length,) = [k] if count is None else integers(count)
    layer = L.TopKLayer(mode="Max" if largest else "Min", k=builder.field(length), axis=axis)
    return builder.add_several(layer, x, dtypes=(x.dtype, INT64))


@operator("CumSum")
def cumulative_sum(
    builder: Builder, x: Operand, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Operand:
    along = axis_in(x.ndim, axis.item())
    if isinstance(x, ShapeTensor) and x.dtype.kind == "i" and not (exclusive or reverse):
        return builder.folded(lambda lengths: np.cumsum(lengths, along), x)
    layer = L.CumulativeSumLayer(axis=along, exclusive=bool(exclusive), reverse=bool(reverse))
    if not (isinstance(values := unbroadcast(x), np.ndarray) and is_fixed(x.shape[along])):
        return builder.add(layer, builder.variable(x))
    # A constant that is repeated for each sample, such as a mask of ones, is summed only once.
    once = broadcast(builder, values, [n if is_fixed(n) else 1 for n in x.shape])
    return broadcast(builder, builder.add(layer, builder.variable(once)), x.shape)


def _matches(builder: Builder, indices: Operand, axis: int, first: Length, count: Length) -> Any:
    """Whether indices, with length 1 on this axis, equal first, first + 1 and so on along it."""
    start, stop = (static([n], (), INT64) for n in (first, first + count))
    positions = steps(builder, start, stop, np.ones((), INT64))
    spread = reshaped(builder, positions, (count, *[1] * (indices.ndim - 1 - axis)))
    return OPERATORS["Equal"](builder, indices, spread)


@operator("Hardmax")
def hardmax(builder: Builder, x: Variable, *, axis: int | None = None) -> Operand:
    is_old = builder.opset < 13  # then the later axes are taken together with it
    axis = axis_in(x.ndim, (1 if is_old else -1) if axis is None else axis)
    rows = reshaped(builder, x, (*x.shape[:axis], prod(x.shape[axis:]))) if is_old else x
    winners = argmax("Max", builder, builder.variable(rows), axis=axis)
    ones = cast(builder, _matches(builder, winners, axis, 0, rows.shape[axis]), to=x.dtype)
    return reshaped(builder, ones, x.shape)


@operator("OneHot")
def one_hot(
    builder: Builder, indices: Operand, depth: Static, values: Array, *, axis: int = -1
) -> Operand:
    """An index out of range gives the first of the values throughout."""
    whole: Any = cast(builder, depth, to=INT64)
    if isinstance(whole, Variable) or prod(depth.shape) != 1 or values.size != 2:
        raise FormatError("needs one whole number as its depth, and two values")
    (count,), axis = integers(whole), axis_in(indices.ndim + 1, axis)
    column = unsqueezed(builder, cast(builder, indices, to=INT64), [axis])
    hot = _matches(builder, column, axis, 0, count)
    if builder.opset >= 11:  # a negative index counts from the end
        hot = OPERATORS["Or"](builder, hot, _matches(builder, column, axis, -count, count))
    off, on = (np.asarray(value) for value in values.flat)
    return (
        cast(builder, hot, to=values.dtype)
        if off == 0 and on == 1
        else where(builder, hot, on, off)
    )
