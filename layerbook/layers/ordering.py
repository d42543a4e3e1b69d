"""Layers that go along an axis in order: argmax, top-k and running sums."""

from typing import Literal

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Length
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.cumulative import CumulativeSum
from layerbook.ops.indexing import Gather
from layerbook.ops.movement import axis_of
from layerbook.ops.ordering import ArgMax, argsort, comparable
from layerbook.ops.types import accumulator


@register
class ArgMaxLayer(Layer):
    """The position of the largest or smallest value along an axis, as int64.

    In both modes a NaN wins, as in NumPy.
    """

    mode: Literal["Max", "Min"] = "Max"
    axis: Axis = 1
    ties: Literal["First", "Last"] = "First"
    """Which of equal values is chosen."""
    keep_axis: bool = False
    """Whether the axis stays, with length 1."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        axis = axis_of(x, self.axis)
        if not dims.expect_at_least(x.shape[axis], 1):
            raise ShapeError(f"there is no {self.mode} of an empty axis, as in shape {x.shape}")
        y = ArgMax(axis, self.mode == "Min", self.ties == "Last")(comparable(x))
        return y if self.keep_axis else ops.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])


@register
class TopKLayer(Layer):
    """The k largest or smallest values along an axis, in order, and then their int64 indices.

    Of equal values, that with the lower index comes first. NaN is greater than any number.
    """

    mode: Literal["Max", "Min"] = "Max"
    k: Length | None = None
    """By default the axis's length, which sorts it."""
    axis: Axis = -1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> tuple[Value, Value]:
        length = x.shape[axis := axis_of(x, self.axis)]
        k = length if self.k is None else scope.lengths(self.k)
        if not (dims.expect_at_least(k, 0) and dims.expect_at_least(length, k)):
            raise ShapeError(f"cannot take {k} values from an axis of length {length}")
        indices = argsort(x, axis, k, descending=self.mode == "Max")
        return Gather(axis, x.ndim - 1 - axis)(x, indices), indices


@register
class CumulativeSumLayer(Layer):
    """Each value plus all those before it along an axis. Integers are summed in 64 bits."""

    axis: Axis = 1
    exclusive: bool = False
    """Whether each sum leaves out its own value."""
    reverse: bool = False
    """Whether the sums run from the end."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        summed = CumulativeSum(axis_of(x, self.axis), self.exclusive, self.reverse)
        return summed(ops.cast(x, accumulator(x.dtype)))
