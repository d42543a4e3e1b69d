"""Reductions along axes."""

import functools
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.arithmetic import (
    activated,
    activation,
    add,
    clip,
    extreme,
    multiply,
    subtract,
)
from layerbook.serialization.building.operators.movement import (
    reshaped,
    squeezed,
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
    if isinstance(x, np.ndarray) and x.dtype.kind != "f":
        builder.allow(x.shape)
        function = getattr(np, {"Avg": "mean", "Product": "prod"}.get(mode, mode.lower()))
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


def _composed_reduction(
    before: str | None,
    after: str | None,
    builder: Builder,
    x: Variable,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> Operand:
    """A sum, with an activation before it, after it, or both."""
    terms = activated(builder, before, x) if before else x
    summed = _reduction("Sum", builder, terms, chosen, axes=axes, keepdims=keepdims)
    return activation(after, builder, summed) if after else summed


for _name, _steps in {
    "ReduceL1": ("Abs", None),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceSumSquare": ("Square", None),
    "ReduceLogSum": (None, "Log"),
}.items():
    operator(_name)(functools.partial(_composed_reduction, *_steps))


@operator("ReduceLogSumExp")
def log_sum_exp(
    builder: Builder,
    x: Variable,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> Operand:
    # Subtracting the maximum keeps exp in range. It is clipped, since inf - inf would be NaN.
    limit = float(np.finfo(x.dtype).max)
    largest = clip(builder, _reduction("Max", builder, x, chosen, axes=axes), min=-limit, max=limit)
    shifted = builder.variable(subtract(builder, x, largest))
    y = add(
        builder, _composed_reduction("Exp", "Log", builder, shifted, chosen, axes=axes), largest
    )
    reduced = integers((axes or []) if chosen is None else chosen) or range(x.ndim)
    return y if keepdims else squeezed(builder, y, reduced)
