"""Reductions along axes."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any, TypeAlias

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.ops.graph import Array
from layerbook.ops.types import DOUBLE, accumulator, limits
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import (
    activation,
    add,
    clip,
    divide,
    extreme,
    multiply,
    subtract,
)
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.movement import (
    reshaped,
)
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Operand,
    ShapeTensor,
    Variable,
    axis_in,
    integers,
    static,
)
from layerbook.serialization.building.vocabulary import REDUCTIONS
from layerbook.serialization.shorthand import compact

Reducer: TypeAlias = Callable[..., Operand]  # from a mode and a tensor, along a node's axes


def _reduction(
    mode: Any,
    builder: Builder,
    x: Operand,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    given = integers((axes or []) if chosen is None else chosen)
    if (not given and noop_with_empty_axes) or not x.ndim:
        return x
    along = sorted({axis_in(x.ndim, axis) for axis in given} or range(x.ndim))
    if mode in ("Max", "Min") and any(dims.known_equal(x.shape[axis], 0) for axis in along):
        kept = [1 if a in along else n for a, n in enumerate(x.shape) if keepdims or a not in along]
        return broadcast(builder, np.array(limits(x.dtype)[mode == "Min"], x.dtype), kept)
    if mode == "Avg" and x.dtype.kind != "f":
        wide = builder.cast(builder.variable(x), accumulator(x.dtype))
        total = _reduction("Sum", builder, wide, axes=along, keepdims=keepdims)
        count = static([prod(x.shape[axis] for axis in along)], (), wide.dtype)
        return builder.cast(builder.variable(divide(builder, total, count)), x.dtype)
    if isinstance(x, np.ndarray) and x.dtype.kind != "f":
        builder.allow(x.shape)
        function = getattr(np, "prod" if mode == "Product" else mode.lower())
        return np.asarray(function(x, axis=tuple(along), keepdims=bool(keepdims)), x.dtype)
    if isinstance(x, ShapeTensor) and len(along) == x.ndim and mode != "Avg":
        step = {"Sum": add, "Product": multiply}.get(mode, functools.partial(extreme, mode))
        terms: list[Any] = [static([element], (), x.dtype) for element in x.elements.flat]
        y = functools.reduce(functools.partial(step, builder), terms)
        return reshaped(builder, y, [1] * x.ndim if keepdims else [])
    layer = L.ReductionLayer(mode=mode, axis=compact(along), keep_axes=bool(keepdims))
    return builder.add(layer, builder.variable(x))


for _mode, _name in REDUCTIONS.items():
    operator(_name)(functools.partial(_reduction, _mode))


def _sum_of_sizes(builder: Builder, x: Variable, reduce: Reducer) -> Operand:
    return reduce("Sum", activation("Abs", builder, x))


def _sum_of_squares(builder: Builder, x: Variable, reduce: Reducer) -> Operand:
    return reduce("Sum", multiply(builder, x, x))


def _norm(builder: Builder, x: Variable, reduce: Reducer) -> Operand:
    return activation("Sqrt", builder, _sum_of_squares(builder, x, reduce))


def _log_sum(builder: Builder, x: Variable, reduce: Reducer) -> Operand:
    return activation("Log", builder, reduce("Sum", x))


def _log_sum_exp(builder: Builder, x: Variable, reduce: Reducer) -> Operand:
    # Subtracting the maximum keeps exp in range. It is clipped, since inf - inf would be NaN.
    limit = float(np.finfo(x.dtype).max)
    largest = clip(builder, reduce("Max", x, keepdims=1), min=-limit, max=limit)
    terms = activation("Exp", builder, subtract(builder, x, largest))
    y = activation("Log", builder, reduce("Sum", terms))
    # The largest has one element along each reduced axis, so its own maximum only drops those.
    return add(builder, y, largest if y.ndim == x.ndim else reduce("Max", largest))


def _composed_reduction(
    formula: Callable[[Builder, Variable, Reducer], Operand],
    builder: Builder,
    x: Variable,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    def reduce(mode: str, terms: Operand, keepdims: int = keepdims) -> Operand:
        settings = {"keepdims": keepdims, "noop_with_empty_axes": noop_with_empty_axes}
        return _reduction(mode, builder, terms, chosen, axes=axes, **settings)

    if x.dtype.kind == "f" or formula in (_sum_of_sizes, _sum_of_squares):
        return formula(builder, x, reduce)
    y = formula(builder, builder.cast(x, DOUBLE), reduce)
    return builder.cast(builder.variable(y), x.dtype)


for _name, _formula in {
    "ReduceL1": _sum_of_sizes,
    "ReduceL2": _norm,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}.items():
    operator(_name)(functools.partial(_composed_reduction, _formula))
