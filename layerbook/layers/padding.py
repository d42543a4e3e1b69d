"""Padding and cropping."""

from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Amounts, Axes, Bound, Sizes, per_axis, per_side
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axes_of, with_length

# Where the input lies in the output. Of an odd change, Centre leaves the input half a cell nearer
# the start, and CentreUp half a cell nearer the end.
Placement: TypeAlias = Literal["Centre", "CentreUp", "Start", "End"]


def _sides(change: int, align: Placement) -> tuple[int, int]:
    before = {"Centre": change // 2, "CentreUp": -(-change // 2), "Start": 0, "End": change}[align]
    return before, change - before


def _axes(x: Value, axis: Axes | None) -> tuple[int, ...]:
    if axis is None and x.ndim < 3:
        raise ShapeError(f"an input of rank {x.ndim} has no axes after batch and band; give axis")
    return axes_of(x, range(2, x.ndim) if axis is None else axis)


@register
class PaddingLayer(Layer):
    """Pads as NumPy's `pad` does: by given amounts, or as far as a size or a multiple."""

    mode: Literal["Constant", "Reflect", "Symmetric", "Edge", "Wrap"] = "Constant"
    padding: Amounts | None = None
    """Cells to add at each end. A negative amount crops, after the padding has been added."""
    size: Sizes | None = None
    """The least length: a longer axis is left as it is."""
    multiple: Sizes | None = None
    """Pads to the next multiple of this."""
    align: Placement = "Centre"
    """Where the input lies in the output, for `size` and `multiple`."""
    axis: Axes | None = None
    """The axes to pad. By default those after batch and band."""
    value: Bound = 0.0
    """What Constant fills with."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if [self.padding, self.size, self.multiple].count(None) != 2:
            raise ValueError("needs exactly one of padding, size and multiple")
        if self.padding is not None and self.align != "Centre":
            raise ValueError("align is for size or multiple, not for padding")
        return self.only_in_modes(value=["Constant"])

    def lower(self, scope: Scope, x: Value) -> Value:
        axes = _axes(x, self.axis)
        for axis, (before, after) in zip(axes, self._amounts([x.shape[axis] for axis in axes])):
            if x.shape[axis] + before + after < 0:
                raise ShapeError(f"cannot crop {-before - after} cells from {x.shape[axis]}")
            if self.mode != "Constant":
                x = self._extended(x, axis, max(before, 0), max(after, 0))
                before, after = min(before, 0), min(after, 0)
            x = ops.pad(x, axis, before, after, self.value)
        return x

    def _amounts(self, lengths: list[int]) -> list[tuple[int, int]]:
        rank = len(lengths)
        if self.padding is not None:
            return [sides for sides in per_side(self.padding, rank) if not isinstance(sides, str)]
        if self.size is not None:
            changes = [max(m - n, 0) for n, m in zip(lengths, per_axis(self.size, rank, "size"))]
        else:
            changes = [-n % m for n, m in zip(lengths, per_axis(self.multiple, rank, "multiple"))]
        return [_sides(change, self.align) for change in changes]

    def _extended(self, x: Value, axis: int, before: int, after: int) -> Value:
        length = x.shape[axis]
        if not before and not after:
            return x
        if length == 0:
            raise ShapeError(f"{self.mode} padding needs something to repeat on axis {axis}")
        # What follows the end of x, and what precedes its start, until the pattern repeats.
        mirrored = ops.flip(x, axis)
        if self.mode == "Edge" or length == 1:
            head, tail = [ops.section(x, axis, 0, 1)], [ops.section(x, axis, -1, None)]
        elif self.mode == "Wrap":
            head = tail = [x]
        elif self.mode == "Symmetric":
            head, tail = [x, mirrored], [mirrored, x]
        else:
            head = [ops.section(part, axis, 0, -1) for part in (x, mirrored)]
            tail = [ops.section(part, axis, 1, None) for part in (mirrored, x)]
        start = [ops.section(_cycled(head[-1], head, axis, before), axis, -before, None)]
        stop = [ops.section(_cycled(tail[0], tail, axis, after), axis, 0, after)]
        return ops.concat([*start * bool(before), x, *stop * bool(after)], axis)


def _cycled(nearest: Value, parts: list[Value], axis: int, least: int) -> Value:
    """Whole repeats of the parts, at least `least` long, or just the nearest if that will do."""
    if nearest.shape[axis] >= least:
        return nearest
    cycle = ops.concat(parts, axis)
    shape, times = cycle.shape, -(-least // cycle.shape[axis])
    once = ops.reshape(cycle, (*shape[:axis], 1, *shape[axis:]))
    repeated = ops.broadcast(once, with_length(once.shape, axis, times))
    return ops.reshape(repeated, with_length(shape, axis, times * shape[axis]))


@register
class CropLayer(Layer):
    """Cuts axes down to a size: `size`, or else that of a second input."""

    size: Sizes | None = None
    align: Placement = "Centre"
    """Where the input lies in the output: Start keeps the first cells."""
    axis: Axes | None = None
    """The axes to crop. By default those after batch and band."""

    def input_counts(self) -> range:
        return range(1, 2) if self.size else range(2, 3)

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        axes = _axes(x, self.axis)
        size = self.size if like is None else tuple(like.shape[a] for a in axes_of(like, axes))
        for axis, length in zip(axes, per_axis(size, len(axes), "size")):
            if length > x.shape[axis]:
                raise ShapeError(
                    f"cannot crop an axis of {x.shape[axis]} to {length}; pad it first"
                )
            x = ops.pad(x, axis, *_sides(length - x.shape[axis], self.align))
        return x
