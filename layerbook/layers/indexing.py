"""Layers that read or write elements by index."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Values
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.graph import Op, Shape
from layerbook.ops.indexing import Gather, take
from layerbook.ops.movement import axis_of, narrow
from layerbook.ops.types import BOOL, BYTE, INT64, accumulator, is_float
from layerbook.ops.updating import GatherPoints, ScatterElements, ScatterPoints, Update


@register
class GatherLayer(Layer):
    """The first input's values at the second's indices.

    A negative index counts from the end, and one that is out of range fails the call.
    """

    mode: Literal["Standard", "Elements", "Points"] = "Standard"
    """For axis 1, Standard gives x[i, indices[...], k], as NumPy's `take`, and Elements gives
    x[i, indices[i, j, k], k], as PyTorch's `gather`. In Points, the indices' last axis has
    coordinates on the first axes of x, as in ONNX's GatherND."""
    axis: Axis = 1
    batch_axes: Annotated[int, Field(ge=0, lt=32)] = 0
    """For Points: x and the indices share this many first axes, which the coordinates skip."""
    indices: Values | None = None
    """Fixed indices, in place of the second input."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        fixed = np.zeros(0) if self.indices is None else self.indices.array
        if fixed.dtype == BOOL or not (np.abs(fixed) <= 2**53).all() or (fixed % 1).any():
            raise ValueError("indices must be whole numbers")
        return self.only_in_modes(axis=["Standard", "Elements"], batch_axes=["Points"])

    def input_counts(self) -> range:
        return range(2, 3) if self.indices is None else range(1, 2)

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value, indices: Value | None = None) -> Value:
        if indices is None:
            assert self.indices is not None
            indices = ops.constant(self.indices.array)
        if self.mode == "Points":
            first, shape = self.batch_axes, indices.shape
            if len(shape) <= first or not dims.expect_same_shape(shape[:first], x.shape[:first]):
                raise ShapeError(f"shapes {x.shape} and {shape} must share {first} first axes")
            return GatherPoints(first)(x, _coordinates(scope, indices, x.shape[first:]))
        axis = axis_of(x, self.axis)
        if self.mode == "Standard" and self.indices is None:
            return take(x, ops.cast(indices, INT64), axis, checked=True)
        indices = self._in_range(scope, indices, x.shape[axis])
        if self.mode == "Standard":
            return take(x, indices, axis)
        for other in _longer_axes(x, indices, axis):
            x = narrow(x, other, 0, indices.shape[other])
        return Gather(axis, x.ndim - 1 - axis)(x, indices)

    def _in_range(self, scope: Scope, indices: Value, length: int) -> Value:
        """Fixed indices are checked with the shapes, and others in each call."""
        if self.indices is None:
            return scope.indices(indices, length, "indices")
        fixed = self.indices.array
        needed = max(int(fixed.max()) + 1, -int(fixed.min())) if fixed.size else 0
        if not dims.expect_at_least(length, needed):
            raise ShapeError(f"its indices need an axis of length {needed} or more, got {length}")
        return ops.cast(indices, INT64)


@register
class ScatterLayer(Layer):
    """The first input, updated at the second's indices with the third's values.

    The indices are as in a GatherLayer of this mode, and the updates broadcast to the shape that it
    would give.
    """

    mode: Literal["Elements", "Points"] = "Elements"
    axis: Axis = 1
    reduction: Literal["Replace", "Sum", "Avg", "Product", "Max", "Min"] = "Replace"
    """How an element and its updates combine. In Replace the last update wins. Avg rounds
    integers down. In Max and Min, one of equal values gets the gradient."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        return self.only_in_modes(axis=["Elements"])

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value, indices: Value, updates: Value) -> Value:
        if self.mode == "Points":
            indices = _coordinates(scope, indices, x.shape)
            updates = _stretched(updates, GatherPoints(0)(x, indices).shape)
            return self._updated(ScatterPoints, x, indices, updates)
        axis = axis_of(x, self.axis)
        indices, untouched = scope.indices(indices, x.shape[axis], "indices"), {}
        for other in _longer_axes(x, indices, axis):
            reach = indices.shape[other]
            untouched[other] = narrow(x, other, reach, x.shape[other] - reach)
            x = narrow(x, other, 0, reach)
        scatter = partial(ScatterElements, axis=axis)
        y = self._updated(scatter, x, indices, _stretched(updates, indices.shape))
        for other, rest in reversed(untouched.items()):
            y = ops.concat([y, rest], other)
        return y

    def _updated(
        self, scatter: Callable[[Update], Op], x: Value, indices: Value, updates: Value
    ) -> Value:
        adds = self.reduction in ("Sum", "Avg")
        dtype = accumulator(x.dtype) if adds else BYTE if x.dtype == BOOL else x.dtype
        op = scatter("Sum" if self.reduction == "Avg" else self.reduction)
        y = op(ops.cast(x, dtype), indices, ops.cast(updates, dtype))
        if self.reduction == "Avg":
            terms = op(ops.full(x.shape, 1, dtype), indices, ops.full(updates.shape, 1, dtype))
            whole = ops.truncate_divide(y, terms)
            y = y / terms if is_float(dtype) else whole - (whole * terms > y)
        return ops.cast(y, x.dtype)


def _longer_axes(x: Value, indices: Value, axis: int) -> list[int]:
    """The axes, other than the indexed one, of which the indices may cover only the start."""
    others = [other for other in range(x.ndim) if other != axis]
    if indices.ndim != x.ndim or not all(
        dims.expect_at_least(x.shape[other], indices.shape[other]) for other in others
    ):
        raise ShapeError(
            f"needs indices of the input's rank, and longer than it only on axis {axis}; "
            f"got shape {indices.shape} for {x.shape}"
        )
    return [other for other in others if not dims.known_equal(x.shape[other], indices.shape[other])]


def _coordinates(scope: Scope, indices: Value, lengths: Shape) -> Value:
    """Indices as int64. Calls fail unless each lies within its own axis."""
    if not indices.ndim or not 1 <= indices.shape[-1] <= len(lengths):
        raise ShapeError(
            f"needs indices whose last axis has 1 to {len(lengths)} coordinates, "
            f"got shape {indices.shape}"
        )
    for axis in range(indices.shape[-1]):
        coordinate = narrow(indices, indices.ndim - 1, axis, 1)
        scope.indices(coordinate, lengths[axis], f"the indices' coordinates {axis}")
    scope.trace.index_inputs.add(indices)
    return ops.cast(indices, INT64)


def _stretched(updates: Value, shape: Shape) -> Value:
    if not dims.expect_same_shape(broadcast_shapes(updates.shape, shape), shape):
        raise ShapeError(f"needs updates of shape {shape}, got {updates.shape}")
    return ops.broadcast(updates, shape)
