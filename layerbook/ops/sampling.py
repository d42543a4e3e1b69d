"""Grid sampling: an image's values at coordinates that are known only at run time."""

from dataclasses import dataclass
from math import inf, nan, prod
from typing import Literal, TypeAlias

import numpy as np

from layerbook.ops.elementwise import cast, equal, floor, fmod, full, rint, where
from layerbook.ops.graph import INDEX, Composite, DType, Shape, Value, constant
from layerbook.ops.indexing import Gather
from layerbook.ops.movement import along, narrow, reshape, transpose
from layerbook.ops.reduction import reduce
from layerbook.ops.types import INT64

Interpolation: TypeAlias = Literal["Linear", "Nearest", "Cubic"]
Outside: TypeAlias = Literal["Zeros", "Border", "Reflection"]

_CUBIC = -0.75  # the free parameter of Keys's kernel, as PyTorch and ONNX set it
_REACH = 3  # a position this far outside the image has no tap inside it
_ROW = 8  # from this many channels on, a gather copies all of a pixel's at once


@dataclass(frozen=True)
class GridSample(Composite):
    """Inputs: x (N, C, *size), and a grid (N, *new size, rank) whose coordinates run from -1 to 1.

    The first coordinate is along x's last axis. Each output is a weighted sum of its *taps*, the
    1, 2 or 4 nearest elements along each axis.
    """

    mode: Interpolation
    outside: Outside
    align_corners: bool
    in_cells: bool = False  # whether coordinates count elements instead; with Zeros, and no corners

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, grid = inputs
        return (*x.shape[:2], *grid.shape[1:-1]), x.dtype

    def definition(self, *inputs: Value) -> Value:
        (x, grid), (shape, dtype) = inputs, self.result(*inputs)
        (batch, channels, *size), points = x.shape, prod(shape[2:])
        rank, pixels = len(size), prod(size)
        whole = INDEX if (rank + 1) * pixels < 2**31 else INT64
        # Each spatial axis's taps get an axis of their own, between the batch and the points.
        grid = reshape(grid, (batch, *[1] * rank, points, rank))
        places, weights, defined = full((), 0, whole), full((), 1, dtype), full((), 1, dtype)
        for axis, length in enumerate(size):
            coordinates = narrow(grid, rank + 2, rank - 1 - axis, 1)
            usable = (
                abs(coordinates) < inf
                if self.outside == "Reflection"
                else equal(coordinates, coordinates)
            )
            taps, shares = self._taps(
                self._position(where(usable, coordinates, 0), length), axis + 1, length
            )
            # A tap outside the image gets a place past the end, which the gather reads as 0.
            offsets = cast(taps, whole) * prod(size[axis + 1 :])
            places = places + where((taps >= 0) * (taps < length), offsets, pixels)
            weights, defined = weights * shares, defined * usable

        planes = reshape(x, (batch, channels, pixels))
        if by_pixel := channels >= _ROW:
            table = reshape(transpose(planes, (0, 2, 1)), (batch, 1, pixels, channels))
        else:
            table = reshape(planes, (batch, channels, pixels, 1))
        layout = batch, 1, prod(places.shape[1:-2]), points, 1
        y = Gather(2, 1)(table, reshape(places, layout))
        if self.mode != "Nearest":
            y = reduce("Sum", y * reshape(weights, layout), 2)
        y = where(reshape(defined, (batch, 1, 1, points, 1)), y, nan)
        return reshape(transpose(y, (0, 4, 2, 3, 1)) if by_pixel else y, shape)

    def _position(self, coordinates: Value, length: int) -> Value:
        """In elements, from the centre of the first. It is finite, and near the image."""
        if self.in_cells:
            return _clipped(coordinates, -_REACH, length + _REACH)
        if self.outside == "Reflection":  # whole periods would overflow below, or swamp the rest
            coordinates = fmod(coordinates, 4)
        else:
            coordinates = _clipped(coordinates, -1 - 2 * _REACH, 1 + 2 * _REACH)
        if self.align_corners:
            return (coordinates + 1) / 2 * (length - 1)
        return ((coordinates + 1) * length - 1) / 2

    def _taps(self, position: Value, axis: int, length: int) -> tuple[Value, Value]:
        """The positions and weights of the elements that are read, along this new axis."""

        def per_tap(*numbers: float) -> Value:
            return along(constant(np.array(numbers, position.dtype)), axis, position.ndim)

        if self.mode == "Nearest":
            return rint(self._inside(position, length)), full((), 1, position.dtype)
        if self.mode == "Linear":
            position = self._inside(position, length)
            fraction, offsets = position - floor(position), per_tap(0, 1)
            return floor(position) + offsets, where(offsets, fraction, 1 - fraction)
        offsets = per_tap(-1, 0, 1, 2)
        distance = (position - floor(position) - offsets) * per_tap(1, 1, -1, -1)
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
        return self._inside(floor(position) + offsets, length), where(
            per_tap(0, 1, 1, 0), near, far
        )

    def _inside(self, position: Value, length: int) -> Value:
        """The position in the image that stands for one outside it, unless zeros lie there."""
        if self.outside == "Zeros":
            return position
        mirror, span = (0, length - 1) if self.align_corners else (-0.5, length)
        if self.outside == "Reflection" and span:
            rest = fmod(abs(position - mirror), 2 * span)
            position = where(rest < span, rest, 2 * span - rest) + mirror
        return _clipped(position, 0, length - 1)


def _clipped(x: Value, low: int, high: int) -> Value:
    """As in PyTorch's grid sampling, a value at either bound gets no gradient."""
    return where(x <= low, low, where(x >= high, high, x))
