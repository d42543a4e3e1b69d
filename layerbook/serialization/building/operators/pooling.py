"""Pooling and unpooling."""

import functools
from typing import Any

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.layers.pooling_indices import Numbering
from layerbook.ops.types import FLOAT, INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import unsqueezed
from layerbook.serialization.building.operators.padding import pairs
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.operators.windows import AutoPad, Ints, window_fields
from layerbook.serialization.building.values import Operand, Static, Variable, integers
from layerbook.serialization.shorthand import compact

_PLACEMENT = "window", "stride", "padding", "dilation", "ceil"


def pooling(
    mode: Any,
    builder: Builder,
    x: Variable,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    p: int = 2,
    output_count: int = 1,
    numbering: Numbering = "Batch",
) -> list[Variable]:
    fields = window_fields(x, kernel_shape, strides, dilations, pads, auto_pad)
    fields["ceil"] = bool(ceil_mode) and auto_pad == "NOTSET"
    if fields["stride"] == fields["window"]:
        del fields["stride"]
    counted = bool(count_include_pad and fields["padding"])
    is_byte = mode == "Max" and x.dtype.itemsize == 1
    data = builder.cast(x, FLOAT) if is_byte else x  # which holds every byte exactly
    layer = L.PoolingLayer(mode=mode, count_padding=counted, p=p, **fields)
    y = builder.cast(builder.add(layer, data), x.dtype)
    if output_count == 1:
        return [y]
    search = L.ArgMaxPoolingLayer(mode=numbering, column_major=bool(storage_order), **fields)
    return [y, builder.add(search, x, dtype=INT64)]


def _global_pooling(mode: Any, builder: Builder, x: Variable, *, p: int = 2) -> Operand:
    layer = L.BandReducerLayer(mode=mode, p=p)
    if x.ndim <= 5:
        return builder.add(layer, x)
    pooled = builder.add(layer, builder.add(L.FlattenLayer(axis=2), x))
    return unsqueezed(builder, pooled, range(3, x.ndim))


for _mode, _name in {"Max": "MaxPool", "Avg": "AveragePool", "Lp": "LpPool"}.items():
    operator(_name)(functools.partial(pooling, _mode))
    operator(f"Global{_name}")(functools.partial(_global_pooling, _mode))


@operator("MaxUnpool")
def unpooling(
    builder: Builder,
    x: Variable,
    indices: Variable,
    shape: Static | None = None,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Variable:
    if shape is None:
        rank = x.ndim - 2
        steps, margins = strides or [1] * rank, pairs(pads or [0] * 2 * rank, rank)
        axes = zip(x.shape[2:], kernel_shape, steps, margins, strict=True)
        lengths = [*x.shape[:2], *((n - 1) * s + size - sum(pair) for n, size, s, pair in axes)]
    else:
        lengths = integers(shape)
        lengths[0] = builder.for_any_batch(lengths[0], x.shape[0])
    if not dims.same_shape(lengths[:2], x.shape[:2]):
        raise FormatError(f"its output_shape {lengths} must begin with {list(x.shape[:2])}")
    return unpooled(builder, x, indices, lengths[2:], "Batch")


def unpooled(
    builder: Builder, x: Variable, indices: Variable, size: list[Length], numbering: Numbering
) -> Variable:
    search = indices.layer
    if isinstance(search, L.ArgMaxPoolingLayer) and not search.column_major:
        (source,) = indices.inputs
        if search.mode == numbering and dims.same_shape((*x.shape[:2], *size), source.shape):
            # Unlike indices across the batch, this is proved to keep samples apart.
            placement = {field: getattr(search, field) for field in _PLACEMENT}
            return builder.add(L.UnpoolingLayer(**placement), x, source)
    layer = L.MaxUnpoolingLayer(mode=numbering, size=compact(builder.field(size)))
    return builder.add(layer, x, indices, dtype=x.dtype)
