"""Operators that read or write elements by index."""

from math import prod
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import concat, reshaped
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, ShapeTensor, Variable, axis_in
from layerbook.serialization.building.vocabulary import UPDATES, ours
from layerbook.tensor import Tensor


def embedding(builder: Builder, table: Array, ids: Variable, **fields: Any) -> Variable:
    """The rows of a learnt matrix. `fields` are further ones of the layer."""
    (entries, outputs), weight = table.shape, builder.parameter(table)
    layer = L.EmbeddingLayer(entries=entries, outputs=outputs, weight=weight, **fields)
    return builder.add(layer, ids, dtype=table.dtype)


def gathered(builder: Builder, layer: L.GatherLayer, x: Operand, indices: Operand) -> Operand:
    """A gather in any mode. Constant indices go in the layer's field."""
    if indices.dtype.kind not in "iu":
        raise FormatError(f"its indices must be whole numbers, got {indices.dtype}")
    if not isinstance(indices, np.ndarray):
        if isinstance(x, np.ndarray) and builder.is_learnt(x):
            x = builder.weight_as_data(x)
        return builder.add(layer, builder.variable(x), builder.variable(indices), dtype=x.dtype)
    builder.allow(indices.shape)
    layer = layer.replace(indices=Tensor(indices))
    if isinstance(x, ShapeTensor):  # which stays one, so that it can still be used as a shape
        places = layer.compile("reference")(np.arange(x.elements.size).reshape(x.shape))
        return builder.folded(lambda lengths: lengths.ravel()[places.astype(int)], x)
    return builder.add(layer, builder.variable(x))


@operator("GatherElements")
def gather_elements(builder: Builder, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    return gathered(builder, L.GatherLayer(mode="Elements", axis=axis_in(x.ndim, axis)), x, indices)


@operator("GatherND")
def gather_points(
    builder: Builder, x: Operand, indices: Operand, *, batch_dims: int = 0
) -> Operand:
    return gathered(builder, L.GatherLayer(mode="Points", batch_axes=batch_dims), x, indices)


Reduction = Literal["none", "add", "mean", "mul", "max", "min"]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    builder: Builder,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Operand:
    layer = L.ScatterLayer(axis=axis_in(x.ndim, axis))
    return _scattered(builder, layer, x, indices, updates, reduction)


@operator("ScatterND")
def scatter_points(
    builder: Builder,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    reduction: Reduction = "none",
) -> Operand:
    return _scattered(builder, L.ScatterLayer(mode="Points"), x, indices, updates, reduction)


def _scattered(
    builder: Builder,
    layer: L.ScatterLayer,
    x: Operand,
    indices: Operand,
    updates: Operand,
    reduction: Reduction,
) -> Operand:
    kinds = {type(x), type(updates)}
    is_shape = ShapeTensor in kinds and Variable not in kinds and isinstance(indices, np.ndarray)
    if is_shape and reduction == "none":  # scatter the elements' places, and then gather those
        old, new = (np.arange(prod(each.shape)).reshape(each.shape) for each in (x, updates))
        places = layer.compile("reference")(old, indices, old.size + new).astype(int)
        both = concat(
            builder, *(reshaped(builder, each, [prod(each.shape)]) for each in (x, updates)), axis=0
        )
        return gathered(builder, L.GatherLayer(axis=0), both, places)
    layer = layer.replace(reduction=ours(UPDATES)[reduction])
    return builder.add(layer, *map(builder.variable, (x, indices, updates)))
