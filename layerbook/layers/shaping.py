"""Layers that rearrange values: joining, slicing, reshaping and transposing."""

from math import prod
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Count, Index, ShapeEntry, Whole
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axis_of
from layerbook.ops.shuffling import PixelShuffle


@register
class ConcatLayer(Layer):
    """Joins its inputs along one axis."""

    axis: Axis = 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, first: Value, *rest: Value) -> Value:
        return ops.concat([first, *rest], axis_of(first, self.axis))


@register
class SliceLayer(Layer):
    """x[start:stop:step] or x[index] along one axis, by Python's rules."""

    axis: Axis = 1
    start: Index | None = None
    stop: Index | None = None
    step: Whole = 1
    index: Whole | None = None
    """One entry, such as a class token's. The axis is dropped."""

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        if self.step == 0:
            raise ValueError("step cannot be 0")
        if self.index is not None and (self.start, self.stop, self.step) != (None, None, 1):
            raise ValueError("takes index, or start, stop and step, not both")
        return self

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        if self.index is not None:
            length = x.shape[axis := axis_of(x, self.axis)]
            if not dims.expect_at_least(length, max(self.index + 1, -self.index)):
                raise ShapeError(f"there is no index {self.index} on an axis of length {length}")
            entry = ops.section(x, axis, self.index, self.index + 1 or None)
            return ops.reshape(entry, (*x.shape[:axis], *x.shape[axis + 1 :]))
        start, stop = scope.lengths((self.start, self.stop))
        return ops.section(x, self.axis, start, stop, self.step)


@register
class FlattenLayer(Layer):
    """Merges `axis` and all later axes into one."""

    axis: Axis = 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        axis = x.ndim if self.axis == x.ndim else axis_of(x, self.axis)
        return ops.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))


@register
class ReshapeLayer(Layer):
    """The same values in another shape. A second input gives the lengths that 0 keeps."""

    shape: Annotated[tuple[ShapeEntry, ...], Field(max_length=32)]
    """With the batch. 0 keeps the input's length on that axis, and -1 takes what is left."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if sum(isinstance(n, int) and n < 0 for n in self.shape) > 1:
            raise ValueError("shape may have -1 only once")
        return self

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        source = x if like is None else like
        rest = [i for i, n in enumerate(self.shape) if isinstance(n, int) and n < 0]
        lengths = [
            source.shape[axis_of(source, i)] if isinstance(n, int) and not n else scope.lengths(n)
            for i, n in enumerate(self.shape)
        ]
        # Lengths on both sides cancel, so -1 works in an empty batch, and with free lengths.
        have, given = list(x.shape), []
        for i, n in enumerate(lengths):
            same = [j for j, m in enumerate(have) if dims.known_equal(n, m)]
            if same and (i == same[0] == 0 or isinstance(n, dims.Dim)):
                have[same[0]] = 1
            elif i not in rest:
                given.append(n)
        fits = all(dims.expect_at_least(n, 0) for n in given)
        if rest and fits:
            divisor = dims.maximum(prod(given), 1)
            lengths[rest[0]] = prod(have) // divisor
            given.append(lengths[rest[0]])
        if not (fits and dims.expect_equal(prod(have), prod(given))):
            raise ShapeError(f"cannot give shape {list(self.shape)} to an input of shape {x.shape}")
        return ops.reshape(x, lengths)


@register
class TransposeLayer(Layer):
    """Reorders the axes."""

    axes: tuple[Axis, ...]
    """For each axis of the output, batch included, the axis of the input that it is."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        return ops.transpose(x, self.axes)


@register
class ExpandLayer(Layer):
    """Gives an input a rank, or else the shape of a second input, keeping the batch first.

    Axes of length 1 come and go just after the batch, where NumPy would put them before it.
    For a second input, axes of length 1 are then stretched.
    """

    rank: Annotated[int, Field(ge=1, le=32)] | None = None
    """With the batch."""

    def input_counts(self) -> range:
        return range(1, 2) if self.rank else range(2, 3)

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        shape = x.shape if like is None else like.shape
        rank, batch = self.rank or len(shape), x.shape[axis_of(x, 0)]
        sample = (1,) * rank + x.shape[1:]
        split = len(sample) - rank + 1
        if not rank or not dims.expect_equal(prod(sample[:split]), 1):
            raise ShapeError(f"cannot give rank {rank} to an input of shape {x.shape}")
        y = ops.reshape(x, (batch, *sample[split:]))
        if like is None:
            return y
        if not all(dims.expect_equal((n - 1) * (n - m), 0) for n, m in zip(y.shape, shape)):
            raise ShapeError(f"cannot stretch an input of shape {x.shape} to {shape}")
        return ops.broadcast(y, shape)


@register
class PixelShuffleLayer(Layer):
    """(N, C * factor * factor, H, W) to (N, C, H * factor, W * factor). Unshuffle undoes it."""

    mode: Literal["Shuffle", "Unshuffle"] = "Shuffle"
    factor: Count
    order: Literal["BandsFirst", "PixelsFirst"] = "BandsFirst"
    """The many bands are (C, factor, factor) merged, as in PyTorch, or else (factor, factor, C),
    as in TensorFlow. ONNX calls these CRD and DCR."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        return PixelShuffle(self.factor, self.mode == "Unshuffle", self.order == "PixelsFirst")(x)
