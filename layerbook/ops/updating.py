"""ONNX's GatherND, ScatterND and ScatterElements, written in gather, scatter and sorting.

Their indices must be int64 and in range. A negative one counts from the end.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal, TypeAlias

from layerbook.ops.elementwise import broadcast, equal, full, maximum, where
from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.indexing import Gather, Scatter
from layerbook.ops.movement import narrow, pad, reshape
from layerbook.ops.ordering import argsort, order_reversed
from layerbook.ops.types import INT64

Update: TypeAlias = Literal["Replace", "Sum", "Product", "Max", "Min"]


@dataclass(frozen=True)
class GatherPoints(Composite):
    """Inputs: x, and indices whose last axis has coordinates on x's axes after the `batch_axes`."""

    batch_axes: int

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, indices = inputs
        return (*indices.shape[:-1], *x.shape[self.batch_axes + indices.shape[-1] :]), x.dtype

    def definition(self, *inputs: Value) -> Value:
        (x, indices), first = inputs, self.batch_axes
        trailing = x.ndim - first - indices.shape[-1]
        places = _flat_places(indices, x.shape[first : x.ndim - trailing])
        return Gather(first, trailing)(x, reshape(places, indices.shape[:-1] + (1,) * trailing))


@dataclass(frozen=True)
class ScatterPoints(Composite):
    """Inputs: x, indices as GatherPoints takes them, and updates in the shape that it gives."""

    mode: Update

    def definition(self, *inputs: Value) -> Value:
        x, indices, updates = inputs
        indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
        points = prod(indices.shape[:-1])
        places = reshape(_flat_places(indices, indexed), (points, 1))
        table, rows = (
            reshape(x, (prod(indexed), prod(rest))),
            reshape(updates, (points, prod(rest))),
        )
        return reshape(ScatterElements(self.mode, 0)(table, places, rows), x.shape)


def _flat_places(coordinates: Value, lengths: Shape) -> Value:
    """Each point's position in C order, among axes of these lengths."""
    places = full((), 0, INT64)
    for axis, length in enumerate(lengths):
        index = _from_start(narrow(coordinates, coordinates.ndim - 1, axis, 1), length)
        places = places * length + index if axis else index
    return places


def _from_start(indices: Value, length: int) -> Value:
    return where(indices < 0, indices + length, indices)


@dataclass(frozen=True)
class ScatterElements(Composite):
    """x, with x[i, indices[i, j, k], k] combined with updates[i, j, k], for axis 1.

    Inputs: x, indices and updates. Of several that replace one element, the last wins.
    """

    mode: Update
    axis: int

    def definition(self, *inputs: Value) -> Value:
        x, indices, updates = inputs
        around = self.axis, x.ndim - 1 - self.axis
        if not updates.size:
            return x
        if self.mode == "Sum":
            return x + Scatter(*around, x.shape)(updates, indices)
        if self.mode == "Min":
            largest = ScatterElements("Max", self.axis)
            return order_reversed(largest(order_reversed(x), indices, order_reversed(updates)))
        if self.mode != "Replace":
            indices, updates = self._last_is_combined(x.shape[self.axis], indices, updates)
        overwrite = Scatter(*around, x.shape, overwrite=True)
        new = overwrite(updates, indices)
        if self.mode != "Replace":
            new = maximum(x, new) if self.mode == "Max" else x * new
        return where(overwrite(full(updates.shape, 1, x.dtype), indices), new, x)

    def _last_is_combined(self, length: int, indices: Value, updates: Value) -> tuple[Value, Value]:
        """Indices and updates in which the last update to each element stands for all of them."""
        axis, count = self.axis, updates.shape[self.axis]
        indices = _from_start(broadcast(indices, updates.shape), length)
        order = argsort(updates if self.mode == "Max" else indices, axis, count)
        reorder = Gather(axis, updates.ndim - 1 - axis)
        indices, updates = reorder(indices, order), reorder(updates, order)
        if self.mode == "Product":  # running products within each run of equal indices
            for shift in (2**i for i in range((count - 1).bit_length())):
                same_run = equal(indices, pad(indices, axis, shift, -shift, -1))
                updates = updates * where(same_run, pad(updates, axis, shift, -shift), 1)
        return indices, updates
