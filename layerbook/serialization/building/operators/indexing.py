"""Operators that read or write elements by index."""

from typing import Any

from layerbook import layers as L
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.values import Variable


def embedding(builder: Builder, table: Array, ids: Variable, **fields: Any) -> Variable:
    """The rows of a learnt matrix. `fields` are further ones of the layer."""
    (entries, outputs), weight = table.shape, builder.parameter(table)
    layer = L.EmbeddingLayer(entries=entries, outputs=outputs, weight=weight, **fields)
    return builder.add(layer, ids, dtype=table.dtype)
