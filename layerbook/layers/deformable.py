"""Layers that read an image between its cells: deformable convolution and region pooling."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Annotated, Literal

from pydantic import Field

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.cudnn.convolution import ConvolvingLayer
from layerbook.layers.fields import Count, ImageSize, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.ops import Value
from layerbook.ops.indexing import Gather
from layerbook.ops.linear import Convolution
from layerbook.ops.movement import narrow
from layerbook.ops.sampling import GridSample
from layerbook.ops.types import INT64
from layerbook.ops.windows import Sliding


@register
class DeformableConvolutionLayer(ConvolvingLayer):
    """A convolution in which each tap of each window is moved by an offset (Dai et al., 2017).

    Its inputs are x, the weight if `weight_input` is set, the offsets, and optionally a mask that
    multiplies each tap (Zhu et al., 2019). The last two have the output's size. The mask has a band
    for each offset group and tap, and the offsets one for each of those and each axis, in cells.
    """

    mode: Literal["CrossCorrelation"] = "CrossCorrelation"
    offset_groups: Count = 1
    """Splits the input's bands into groups that have offsets of their own."""

    def input_counts(self) -> range:
        return range(2 + self.weight_input, 4 + self.weight_input)

    def lower(self, scope: Scope, x: Value, *inputs: Value) -> Value:
        given, (offsets, *mask) = (
            inputs[0] if self.weight_input else None,
            inputs[self.weight_input :],
        )
        windows = sliding(plane_of(x), self.window, self.stride, self.dilation, self.padding)
        weight = self.filters(scope, x, given, (self.bands, self.bands_per_group(x)), windows)
        columns = self._columns(x, windows, offsets, *mask)
        each_cell = tuple(Sliding(axis.count, axis.count, 1) for axis in windows)
        weight = ops.reshape(weight, (self.bands, prod(weight.shape[1:]), *[1] * len(windows)))
        y = Convolution(each_cell, self.groups)(columns, weight)
        return self.finish(scope, y, 1, self.activation)

    def _columns(
        self, x: Value, windows: Sequence[Sliding], offsets: Value, mask: Value | None = None
    ) -> Value:
        """What each tap reads, as (N, bands * taps, *output size)."""
        (batch, bands, *plane), groups = x.shape, self.offset_groups
        counts, taps = (
            [axis.count for axis in windows],
            [*product(*(range(a.size) for a in windows))],
        )
        if not dims.expect_equal(bands % groups, 0):
            raise ShapeError(f"{bands} input bands do not divide into {groups} offset groups")

        def by_group(given: Value, name: str, each: int) -> Value:
            if not dims.expect_same_shape(given.shape, needed := (batch, groups * each, *counts)):
                raise ShapeError(f"needs {name} of shape {needed}, got {given.shape}")
            return ops.reshape(given, (batch * groups, each, *counts))

        rank, sample = len(windows), GridSample("Linear", "Zeros", False, in_cells=True)
        offsets = by_group(offsets, "offsets", len(taps) * rank)
        mask = None if mask is None else by_group(mask, "a mask", len(taps))
        images, read = ops.reshape(x, (batch * groups, bands // groups, *plane)), []
        for i, tap in enumerate(taps):  # one at a time, so that memory holds one's neighbours
            positions = [
                ops.along(_reached(axis, t, x), a, rank) + narrow(offsets, 1, i * rank + a, 1)
                for a, (axis, t) in enumerate(zip(windows, tap))
            ]
            grid = ops.transpose(ops.concat(positions[::-1], 1), (0, *range(2, rank + 2), 1))
            values = sample(images, grid)
            values = values if mask is None else values * narrow(mask, 1, i, 1)
            read.append(ops.reshape(values, (batch, bands, 1, *counts)))
        return ops.reshape(ops.concat(read, 2), (batch, bands * len(taps), *counts))


def _reached(axis: Sliding, tap: int, x: Value) -> Value:
    """The cell that a tap of each window meets before it is moved."""
    return ops.count((axis.count,), x.dtype) * axis.stride + (tap * axis.dilation - axis.before)


@register
class RegionAlignLayer(Layer):
    """Pools boxes of (N, C, H, W) to one size, from evenly spaced samples (He et al., 2017).

    The other inputs are R boxes, each [left, top, right, bottom], and the index in the batch of
    each box's image. The output has shape (R, C, *output_size). It is ONNX's RoiAlign.
    """

    mode: Literal["Avg", "Max"] = "Avg"
    """Max is ONNX's: the largest of the weighted cells that the samples are interpolated from."""
    output_size: ImageSize
    samples: Count = 2
    """How many are taken along each axis of each bin."""
    scale: Annotated[float, Field(gt=0)] = 1.0
    """From the boxes' units to cells."""
    aligned: bool = True
    """Puts the middle of cell j at j + 0.5. Otherwise it is at j, and no box is under a cell."""

    def takes_as_is(self, position: int) -> bool:
        return position == 2

    def lower(self, scope: Scope, x: Value, boxes: Value, images: Value) -> Value:
        if (
            x.ndim != 4
            or images.ndim != 1
            or not dims.expect_same_shape(boxes.shape, (images.size, 4))
        ):
            raise ShapeError(
                "needs inputs of shapes (N, C, H, W), (R, 4) and (R,), "
                f"got {x.shape}, {boxes.shape} and {images.shape}"
            )
        (batch, bands), plane, regions = x.shape[:2], plane_of(x), images.size
        image = scope.indices(images, batch, "the images' indices", negative=False)
        sizes = per_axis(self.output_size, 2, "output_size")
        places, weights = ops.along(image, 1, 6), ops.full((), 1, x.dtype)
        for axis, (length, size) in enumerate(zip(plane, sizes)):
            cells, shares = _neighbours(self._samples(boxes, 1 - axis, size), length)
            shape = (1, regions, *[1, 1] * axis, size, 2 * self.samples, *[1, 1] * (1 - axis))
            places = places * length + ops.reshape(cells, shape)
            weights = weights * ops.reshape(shares, shape)
        table = ops.reshape(ops.transpose(x, (1, 0, 2, 3)), (bands, batch * prod(plane)))
        terms = ops.where(ops.equal(weights, 0), 0, Gather(1, 0)(table, places) * weights)
        y = ops.reduce("Sum" if self.mode == "Avg" else "Max", terms, (3, 5))
        y = y / self.samples**2 if self.mode == "Avg" else y
        return ops.transpose(ops.reshape(y, (bands, regions, *sizes)), (1, 0, 2, 3))

    def _samples(self, boxes: Value, coordinate: int, bins: int) -> Value:
        """The positions of all the samples of each box, along one axis."""
        start, stop = (
            narrow(boxes, 1, coordinate + end, 1) * self.scale - self.aligned / 2 for end in (0, 2)
        )
        extent = stop - start if self.aligned else ops.maximum(stop - start, 1)
        many = bins * self.samples
        return start + extent * ((ops.count((1, many), boxes.dtype) + 0.5) / many)


def _neighbours(positions: Value, length: int) -> tuple[Value, Value]:
    """On a new last axis, the two cells around each position and their weights.

    A position up to one cell outside the axis is moved to its end. One beyond that has no weight.
    """
    position = ops.reshape(positions, (*positions.shape, 1))
    inside, second = ops.clip(position, 0, length - 1), ops.count((2,), position.dtype)
    below = ops.detach(ops.floor(ops.where(inside > 0, inside, 0)))  # a cell even for NaN
    shares = ops.where(second, inside - below, 1 - (inside - below))
    is_far = (position < -1) + (position > length)
    return ops.cast(ops.minimum(below + second, length - 1), INT64), ops.where(is_far, 0, shares)
