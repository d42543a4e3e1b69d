"""Layers that make values from the lengths in a model's signature."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Index, Indices, Length, Whole
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.types import INT64


@register
class LengthLayer(Layer):
    """Takes no input, and gives lengths as int64: a scalar, or for a list a vector."""

    value: Indices
    """An expression in the signature's lengths, such as "H*W", or a list of them."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope) -> Value:
        lengths = scope.lengths(self.value)
        if isinstance(lengths, tuple):
            return ops.concat([ops.full((1,), n, INT64) for n in lengths], 0)
        return ops.full((), lengths, INT64)


@register
class RangeLayer(Layer):
    """Takes no input, and gives Python's range(start, stop, step) as a vector of int64."""

    start: Index = 0
    stop: Index
    step: Whole = 1

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        if self.step == 0:
            raise ValueError("step cannot be 0")
        return self

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope) -> Value:
        start, stop = scope.lengths((self.start, self.stop))
        positions = ops.count((dims.maximum(-((start - stop) // self.step), 0),), INT64)
        steps = positions if self.step == 1 else positions * self.step
        return steps if self.start == 0 else steps + start


@register
class BroadcastLayer(Layer):
    """Broadcasts its input together with `shape`, or else a second input's shape, as NumPy does."""

    shape: Annotated[tuple[Length, ...], Field(max_length=32)] | None = None
    """It lines up with the input's last axes. A length of 1 keeps the input's."""

    def input_counts(self) -> range:
        return range(2, 3) if self.shape is None else range(1, 2)

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        shape: Any = scope.lengths(self.shape) if like is None else like.shape
        if not all(dims.expect_at_least(n, 0) for n in shape):
            raise ShapeError(f"cannot broadcast to shape {shape}")
        return ops.broadcast(x, broadcast_shapes(x.shape, shape))
