"""Padding and cropping."""

from collections.abc import Iterator
from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import (
    Amounts,
    Axes,
    Bound,
    Extents,
    Ints,
    Offset,
    Sizes,
    per_axis,
    per_side,
)
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axes_of, narrow
from layerbook.ops.padding import Pad, PadMode

# Where the input lies in the output. Of an odd change, Centre leaves the input half a cell nearer
# the start, and CentreUp half a cell nearer the end.
Placement: TypeAlias = Literal["Centre", "CentreUp", "Start", "End"]


def sides(change: int, align: Placement) -> tuple[int, int]:
    """How much of a change in length falls before the input, and how much after."""
    before = {"Centre": change // 2, "CentreUp": -(-change // 2), "Start": 0, "End": change}[align]
    return before, change - before


def border_axes(x: Value, axis: Axes | None) -> tuple[int, ...]:
    """The axes that a padding or a crop changes."""
    if axis is None and x.ndim < 3:
        raise ShapeError(f"an input of rank {x.ndim} has no axes after batch and band; give axis")
    return axes_of(x, range(2, x.ndim) if axis is None else axis)


def _beside(lengths: list[int], layer: Layer, *fields: str) -> Iterator[tuple[int, ...]]:
    """Each axis's length, with its value of each of these fields."""
    return zip(lengths, *(per_axis(getattr(layer, name), len(lengths), name) for name in fields))


def _check_remainder(multiple: Ints | None, remainder: Ints) -> None:
    if multiple is None and remainder != 0:
        raise ValueError("remainder needs a multiple")


@register
class PaddingLayer(Layer):
    """Pads as NumPy's `pad` does: by given amounts, to a size or a multiple, or for windows."""

    mode: PadMode = "Constant"
    padding: Amounts | None = None
    """Cells to add at each end. A negative amount crops, after the padding has been added."""
    size: Extents | None = None
    """The least length: a longer axis is left as it is."""
    multiple: Sizes | None = None
    """Pads to the next length that leaves `remainder` when divided by this."""
    remainder: Offset = 0
    window: Sizes | None = None
    """Pads a length n until ceil(n / stride) windows of this size fit: "same" padding."""
    stride: Sizes = 1
    align: Placement = "Centre"
    """Where the input lies in the output, for `size`, `multiple` and `window`."""
    axis: Axes | None = None
    """The axes to pad. By default those after batch and band."""
    repeat: bool = True
    """Whether Reflect, Symmetric and Wrap go on past one copy of the input at each end."""
    value: Bound = 0.0
    """What Constant fills with, and what lies past that one copy."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if sum(x is not None for x in (self.padding, self.size, self.multiple, self.window)) != 1:
            raise ValueError("needs exactly one of padding, size, multiple and window")
        if self.padding is not None and self.align != "Centre":
            raise ValueError("align is for size, multiple or window, not for padding")
        if self.window is None and self.stride != 1:
            raise ValueError("stride needs a window")
        _check_remainder(self.multiple, self.remainder)
        self.only_in_modes(repeat=["Reflect", "Symmetric", "Wrap"])
        return self.only_in_modes(value=["Constant"]) if self.repeat else self

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        axes = border_axes(x, self.axis)
        amounts = self._amounts(scope, [x.shape[axis] for axis in axes])
        return Pad(self.mode, axes, tuple(amounts), self.value, self.repeat)(x)

    def _amounts(self, scope: Scope, lengths: list[int]) -> list[tuple[int, int]]:
        if self.padding is not None:
            pairs = per_side(scope.lengths(self.padding), len(lengths))
            return [pair for pair in pairs if not isinstance(pair, str)]
        if self.size is not None:
            changes = [scope.lengths(m) - n for n, m in _beside(lengths, self, "size")]
        elif self.window is not None:
            changes = [-n % s + w - s for n, w, s in _beside(lengths, self, "window", "stride")]
        else:
            changes = [(r - n) % m for n, m, r in _beside(lengths, self, "multiple", "remainder")]
        return [sides(dims.maximum(change, 0), self.align) for change in changes]


@register
class CropLayer(Layer):
    """Cuts axes down to a size, to a multiple, or else to the size of a second input."""

    size: Extents | None = None
    multiple: Sizes | None = None
    """Crops to the greatest length that leaves `remainder` when divided by this."""
    remainder: Offset = 0
    align: Placement = "Centre"
    """Where the input lies in the output: Start keeps the first cells."""
    axis: Axes | None = None
    """The axes to crop. By default those after batch and band."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.size and self.multiple:
            raise ValueError("takes size or multiple, not both")
        _check_remainder(self.multiple, self.remainder)
        return self

    def input_counts(self) -> range:
        return range(1, 2) if self.size or self.multiple else range(2, 3)

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        axes = border_axes(x, self.axis)
        lengths = [x.shape[axis] for axis in axes]
        if like is not None:
            sizes = [like.shape[axis] for axis in axes_of(like, axes)]
        elif self.size:
            sizes = list(per_axis(scope.lengths(self.size), len(axes), "size"))
        else:
            rules = _beside(lengths, self, "multiple", "remainder")
            sizes = [
                n - (n - r) % m if dims.expect_at_least(n, least := r % m or m) else least
                for n, m, r in rules
            ]
        for axis, length, size in zip(axes, lengths, sizes):
            if not dims.expect_at_least(size, 0):
                raise ShapeError(f"cannot crop to a size of {size}")
            if not dims.expect_at_least(length, size):
                raise ShapeError(f"cannot crop an axis of {length} to {size}; pad it first")
            x = narrow(x, axis, -sides(size - length, self.align)[0], size)
        return x
