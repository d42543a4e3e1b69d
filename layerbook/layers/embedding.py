"""The lookup of learnt vectors by their ids."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Count, Weight
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.graph import Array, Shape
from layerbook.ops.indexing import Lookup


@register
class EmbeddingLayer(Layer):
    """Ids of any shape (...) to their rows of a table, (..., outputs).

    An id that is not a whole number from 0 to entries - 1 fails the call.
    """

    entries: Count
    outputs: Count
    padding_index: Annotated[int, Field(ge=0)] | None = None
    """The id whose row starts as zeros, and gets no gradient from this layer."""
    negative_ids: bool = False
    """Whether an id may be negative, and then counts from the end, as in ONNX."""
    weight: Weight = None
    """Of shape (entries, outputs)."""

    @model_validator(mode="after")
    def _check_padding_index(self) -> Self:
        if self.padding_index is not None and self.padding_index >= self.entries:
            raise ValueError(f"padding_index must be below entries, got {self.padding_index}")
        return self

    def stated_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"weight": (self.entries, self.outputs)}

    def takes_as_is(self, position: int) -> bool:
        return True

    def lower(self, scope: Scope, ids: Value) -> Value:
        if ids.dtype == np.bool_:
            raise ShapeError("needs whole numbers as ids, got booleans")
        ids = scope.indices(ids, self.entries, "ids", self.negative_ids)
        table = scope.weight("weight", (self.entries, self.outputs), self._initial)
        return Lookup(self.padding_index)(table, ids)

    def _initial(self, generator: np.random.Generator, shape: Shape) -> Array:
        table = generator.standard_normal(shape, np.float32)
        if self.padding_index is not None:
            table[self.padding_index] = 0
        return table
