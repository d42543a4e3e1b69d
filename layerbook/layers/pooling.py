"""The pooling family beyond regular windows."""

from math import prod
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.cudnn.pooling import WindowedLayer
from layerbook.layers.fields import LARGEST, Axis, Factors, Size, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.ops import Value
from layerbook.ops.graph import INDEX
from layerbook.ops.movement import axis_of, with_length
from layerbook.ops.pooling import (
    DRAW_RANGE,
    ArgPool,
    ArgPoolInRegions,
    Pool,
    as_scale,
    chances,
    divisors,
    gather_spatial,
    scatter_spatial,
    spread,
    weighted,
)
from layerbook.ops.random import random_key, uniform
from layerbook.ops.windows import Bins, Sliding, transposed

_LONGEST_FRACTIONAL = 2**20  # so that float32 still finds the regions to a fraction of a cell


@register
class AdaptivePoolingLayer(Layer):
    """Pools to a given size m: bin j of n cells is [floor(j n / m), ceil((j + 1) n / m))."""

    mode: Literal["Max", "Avg"] = "Max"
    output_size: Size

    def lower(self, scope: Scope, x: Value) -> Value:
        plane = plane_of(x)
        sizes = per_axis(self.output_size, len(plane), "output_size")
        return Pool(self.mode, tuple(map(Bins, plane, sizes)))(x)


@register
class StochasticPoolingLayer(Layer):
    """Samples one cell of each window in training, and gives the expected value in inference.

    A cell's chance goes with max(x, 0) or with abs(x), and is even where all of those are 0
    (Zeiler and Fergus, 2013). Windows at the border are cut short.
    Draws are whole numbers below 65536, one for each window.
    """

    mode: Literal["Positive", "Abs"] = "Positive"
    window: Size = 2
    stride: Size | None = None
    """The window, by default."""
    depool: bool = False
    """Keeps the input's shape: the sampled cell stays and the rest of its window becomes 0."""

    @model_validator(mode="after")
    def _check_depool(self) -> Self:
        sizes = [(s, s, s) if isinstance(s, int) else s for s in (self.window, self.stride or ())]
        if self.depool and any(window != stride for window, stride in zip(*sizes)):
            raise ValueError("depool needs a stride equal to the window")
        return self

    def lower(self, scope: Scope, x: Value) -> Value:
        windows = sliding(plane_of(x), self.window, self.stride or self.window, ceil=True)
        expected = Pool(self.mode, windows)(x)
        if not scope.training:
            return x * self._probabilities(x, windows) if self.depool else expected
        draws = scope.given_draws(expected.shape, DRAW_RANGE)
        if draws is None:
            draws = scope.uniform(expected.shape) * DRAW_RANGE
        chosen = ArgPool(self.mode, windows)(x, ops.cast(ops.floor(draws), x.dtype))
        y = gather_spatial(x, chosen)
        return scatter_spatial(x.shape)(y, chosen) if self.depool else y

    def _probabilities(self, x: Value, windows: tuple[Sliding, ...]) -> Value:
        chance = chances(self.mode, x)
        chance = chance / spread(as_scale(Pool("Max", windows)(chance)), windows)
        total = Pool("Sum", windows)(chance)
        even = ops.broadcast(1 / divisors(windows, x.dtype), (1, 1, *total.shape[2:]))
        return weighted(chance, spread(total, windows), spread(even, windows))


@register
class FractionalMaxPoolingLayer(Layer):
    """Max pooling by a factor that need not be whole, in pseudo-random regions (Graham, 2014).

    Takes (N, C, H, W) or (C, H, W). Training draws regions for each sample and band; draws have
    shape (N, C, 2), in [0, 1), the first for the width and the second for the height.
    It also takes (N, C, D, H, W), and (C, D, H, W) if a field has three numbers. There are then
    three draws, for depth, height and width. Both orders are PyTorch's.
    An axis may have 1,048,576 cells at most.
    """

    mode: Literal["Max"] = "Max"
    window: Size = 2
    output_size: Size | None = None
    output_ratio: Factors | None = None
    """Below 1: a length n becomes floor(n * ratio)."""
    fixed_regions: bool = False
    """Uses the regions of inference in training too."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes each band's regions for inference."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if (self.output_size is None) == (self.output_ratio is None):
            raise ValueError("needs either output_size or output_ratio")
        if self._stated_ranks() not in (set(), {2}, {3}):
            raise ValueError(
                "window, output_size and output_ratio each need one number, or else all of them "
                "[height, width] or all [depth, height, width]"
            )
        if self.output_ratio and np.max(self.output_ratio) >= 1:
            raise ValueError(f"output_ratio must be below 1, got {self.output_ratio}")
        return self

    def _stated_ranks(self) -> set[int]:
        fields = self.window, self.output_size, self.output_ratio
        return {len(value) for value in fields if isinstance(value, tuple)}

    def lower(self, scope: Scope, x: Value) -> Value:
        (rank,) = self._stated_ranks() or {3 if x.ndim == 5 else 2}
        if x.ndim not in (rank + 1, rank + 2):
            axes = "C, D, H, W" if rank == 3 else "C, H, W"
            raise ShapeError(f"needs an (N, {axes}) or ({axes}) input, got {x.shape}")
        images = ops.reshape(x, (1, *x.shape)[-rank - 2 :])
        plane, window = plane_of(images), per_axis(self.window, rank, "window")
        if dims.known_at_least(prod(plane), LARGEST + 1):
            raise ShapeError(f"a band may have {LARGEST} cells at most, got {prod(plane)}")
        if self.output_size:
            sizes = per_axis(self.output_size, rank, "output_size")
        else:
            ratios = per_axis(self.output_ratio, rank, "output_ratio")
            sizes = tuple(dims.scaled(n, ratio) for n, ratio in zip(plane, ratios))
        samples = ops.cast(self._samples(scope, rank, *images.shape[:2]), x.dtype)
        for_axis = [ops.section(samples, 2, i, i + 1) for i in ((1, 0) if rank == 2 else range(3))]
        starts = map(_region_starts, for_axis, plane, window, sizes)
        y = gather_spatial(images, ArgPoolInRegions(window)(images, *starts))
        return ops.reshape(y, y.shape[-x.ndim :])

    def _samples(self, scope: Scope, rank: int, batch: int, bands: int) -> Value:
        given = scope.given_draws((batch, bands, rank), 1)
        if given is not None:
            return given
        if scope.training and not self.fixed_regions:
            return scope.uniform((batch, bands, rank))
        return uniform(ops.constant(random_key(self.seed, "regions")), (1, bands, rank))


def _region_starts(u: Value, length: int, size: int, count: int) -> Value:
    """Torch's rule. Each step rounds to the input's type, and the result depends on that."""
    if not (dims.expect_at_least(count, 1) and dims.expect_at_least(length - size + 1, count)):
        raise ShapeError(
            f"an axis of length {length} has room for 1 to {length - size + 1} windows of {size}, "
            f"and {count} are asked for"
        )
    if dims.known_at_least(length, _LONGEST_FRACTIONAL + 1):
        raise ShapeError(f"an axis may have {_LONGEST_FRACTIONAL} cells at most, got {length}")
    last, j = length - size, ops.count((count,), u.dtype)
    pitch = ops.full((), last, u.dtype) / dims.maximum(count - 1, 1)
    starts = ops.floor((j + u) * pitch) - ops.floor(u * pitch)
    # Also keeps the windows inside the plane for draws that are about to be refused.
    inside = ops.where(starts > 0, ops.where(starts < last, starts, last), 0)
    return ops.cast(ops.where(j < count - 1, inside, last), INDEX)


@register
class MeanPoolingLayer(Layer):
    """The mean along one axis, which is kept with length 1 and may differ from call to call.

    A second input gives each sample's true length; what lies beyond it is ignored, even NaN.
    """

    mode: Literal["Avg"] = "Avg"
    axis: Axis = 1

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, x: Value, lengths: Value | None = None) -> Value:
        axis = axis_of(x, self.axis)
        longest = x.shape[axis]
        if not dims.expect_at_least(longest, 1):
            raise ShapeError(f"cannot average axis {axis}, which is empty in shape {x.shape}")
        if lengths is None:
            return ops.reduce("Avg", x, axis)
        if axis == 0:
            raise ShapeError("lengths are for the samples on axis 0, so that axis cannot be pooled")
        if not dims.expect_same_shape(lengths.shape, (x.shape[0], 1)[: lengths.ndim or 1]):
            raise ShapeError(
                f"needs one length for each of {x.shape[0]} samples, got shape {lengths.shape}"
            )
        lengths = ops.detach(ops.along(scope.widened(lengths), 0, x.ndim))
        valid = ops.equal(ops.clip(ops.floor(lengths), 1, longest), lengths)
        scope.require(valid, f"lengths must be whole numbers from 1 to {longest}")
        positions = ops.count(with_length((1,) * x.ndim, axis, longest), lengths.dtype)
        kept = ops.where(ops.cast(positions < lengths, x.dtype), x, 0)
        return ops.reduce("Sum", kept, axis) / ops.cast(lengths, x.dtype)


@register
class UnpoolingLayer(WindowedLayer):
    """Puts values back where a pooling of the second input would take them from.

    Max writes each value at its window's maximum, the last winning where windows choose the same
    cell. Avg writes it to its whole window, averaging where windows overlap. Other cells are 0.
    """

    mode: Literal["Max", "Avg"] = "Max"

    def lower(self, scope: Scope, x: Value, pooled_from: Value) -> Value:
        windows = self.windows(pooled_from)
        chosen = ArgPool("Max", windows)(pooled_from)
        if not dims.expect_same_shape(x.shape, chosen.shape):
            raise ShapeError(
                f"pooling shape {pooled_from.shape} gives {chosen.shape}, but the values to put "
                f"back have shape {x.shape}"
            )
        if self.mode == "Avg":
            covers = divisors(tuple(map(transposed, windows)), x.dtype)
            return spread(x, windows) / ops.maximum(covers, 1)
        overlap = any(axis.stride < axis.span for axis in windows)
        return scatter_spatial(pooled_from.shape, overwrite=overlap)(x, chosen)


@register
class DropoutLayer(Layer):
    """In training, zeroes a share of the values and scales the rest up to keep the mean.

    There is a draw for each Element, for each Band of each sample, or for each element of one
    sample, Shared by the batch. A value is kept if its draw is at least `ratio`.
    """

    mode: Literal["Element", "Band", "Shared"] = "Element"
    ratio: Annotated[float, Field(ge=0, lt=1)] = 0.5

    def lower(self, scope: Scope, x: Value) -> Value:
        if self.mode == "Band":
            axis_of(x, 1)
        if not scope.training:
            return x
        shape = {"Element": x.shape, "Band": x.shape[:2], "Shared": x.shape[1:]}[self.mode]
        draws = scope.uniform(shape)
        if self.mode == "Band":
            draws = ops.reshape(draws, shape + (1,) * (x.ndim - 2))
        return x * (ops.cast(draws >= self.ratio, x.dtype) * (1 / (1 - self.ratio)))
