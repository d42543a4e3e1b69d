"""Layers that rearrange values: joining, slicing, reshaping and transposing."""

from fractions import Fraction
from math import prod
from typing import Annotated, Self

from pydantic import Field, model_validator

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import LARGEST, Axis, Whole
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axis_of


@register
class ConcatLayer(Layer):
    """Joins its inputs along one axis."""

    axis: Axis = 1

    def lower(self, scope: Scope, first: Value, *rest: Value) -> Value:
        return ops.concat([first, *rest], axis_of(first, self.axis))


@register
class SliceLayer(Layer):
    """x[start:stop:step] along one axis, by Python's rules."""

    axis: Axis = 1
    start: Whole | None = None
    stop: Whole | None = None
    step: Whole = 1

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        if self.step == 0:
            raise ValueError("step cannot be 0")
        return self

    def lower(self, scope: Scope, x: Value) -> Value:
        return ops.section(x, self.axis, self.start, self.stop, self.step)


@register
class FlattenLayer(Layer):
    """Merges `axis` and all later axes into one."""

    axis: Axis = 1

    def lower(self, scope: Scope, x: Value) -> Value:
        axis = x.ndim if self.axis == x.ndim else axis_of(x, self.axis)
        return ops.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))


@register
class ReshapeLayer(Layer):
    """The same values in another shape. A second input gives the lengths that 0 keeps."""

    shape: Annotated[tuple[Annotated[int, Field(ge=-1, le=LARGEST)], ...], Field(max_length=32)]
    """With the batch. 0 keeps the input's length on that axis, and -1 takes what is left."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.shape.count(-1) > 1:
            raise ValueError("shape may have -1 only once")
        return self

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        source = x if like is None else like
        lengths = [n or source.shape[axis_of(source, i)] for i, n in enumerate(self.shape)]
        have, given = x.size, prod(n for n in lengths if n >= 0)
        if not have and lengths and lengths[0] == x.shape[0] == 0:  # -1 works in an empty batch too
            have, given = prod(x.shape[1:]), prod(n for n in lengths[1:] if n >= 0)
        rest, remainder = divmod(have, given or 1)
        if remainder or (have != given and -1 not in lengths):
            raise ShapeError(
                f"cannot give shape {list(self.shape)} to an input of shape {x.shape}",
                conflict=Fraction(have, given or 1),
            )
        return ops.reshape(x, [rest if n < 0 else n for n in lengths])


@register
class TransposeLayer(Layer):
    """Reorders the axes."""

    axes: tuple[Axis, ...]
    """For each axis of the output, batch included, the axis of the input that it is."""

    def lower(self, scope: Scope, x: Value) -> Value:
        return ops.transpose(x, self.axes)
