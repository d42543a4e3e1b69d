"""Resizing by interpolation."""

from dataclasses import dataclass
from math import floor
from typing import Literal

import numpy as np

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.elementwise import cast, where
from layerbook.ops.graph import DOUBLE, FLOAT, Composite, DType, Shape, Value
from layerbook.ops.movement import along, count
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Alignment, Interpolation, Rounding


@dataclass(frozen=True)
class Resize(Composite):
    """The axes after batch and channel, to `sizes` or else by `scales`: see `Interpolation`.

    "Inside" and "Cover" keep the aspect ratio. `value` fills what a region has outside the input.
    """

    sizes: Shape | None
    scales: tuple[float, ...] | None
    fit: Literal["Stretch", "Inside", "Cover"]
    in_float32: bool  # whether lengths and positions are worked out as ONNX Runtime does
    alignment: Alignment
    rounding: Rounding | None
    cubic: float | None
    antialias: bool
    repeat_edges: bool
    regions: tuple[tuple[float, float], ...] | None
    value: float

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        lengths = self._lengths(x.shape[2:])
        if not all(dims.expect_at_least(n, 1) for n in lengths):
            raise ShapeError(f"resizing leaves nothing of a band of shape {x.shape[2:]}")
        return (*x.shape[:2], *lengths), x.dtype

    def definition(self, *inputs: Value) -> Value:
        (x,) = inputs
        windows = self.windows(x.shape[2:])
        y = Pool("Sum", windows)(x)
        for axis, window in enumerate(windows if self.regions else (), 2):
            position = window.position(count((window.count,), DOUBLE))
            inside = cast((position >= 0) * (position <= window.length - 1), y.dtype)
            y = where(along(inside, axis, y.ndim), y, self.value)
        return y

    def windows(self, spatial: Shape) -> tuple[Interpolation, ...]:
        """The elements that are read on each axis, for spatial axes of these lengths."""
        lengths = self._lengths(spatial)
        is_copied = self.in_float32 and lengths == spatial
        stretched, scales = self._stretched(spatial, spatial if is_copied else self.sizes)
        rule = self.alignment, self.rounding, self.cubic, self.antialias, self.repeat_edges
        regions = self.regions or [None] * len(spatial)
        return tuple(
            Interpolation(n, length, m, *rule, region, scale if self.in_float32 else None)
            for n, length, m, region, scale in zip(spatial, lengths, stretched, regions, scales)
        )

    def _lengths(self, spatial: Shape) -> Shape:
        if self.sizes is None:
            return tuple(
                dims.scaled(*pair, self.in_float32) for pair in zip(spatial, self.scales or ())
            )
        if self.fit == "Stretch":
            return self.sizes
        return tuple(floor(m + 0.5) for m in self._stretched(spatial, self.sizes)[0])

    def _stretched(self, spatial: Shape, sizes: Shape | None) -> tuple[list[float], list[float]]:
        """Each axis's new length before it is rounded, and its scale."""
        lengths = np.array([*map(int, spatial)], FLOAT if self.in_float32 else DOUBLE)
        if sizes is None:
            scales = np.array(self.scales, lengths.dtype)
            return (lengths * scales).tolist(), scales.tolist()
        sizes = tuple(map(int, sizes))
        scales = np.array(sizes, lengths.dtype) / lengths
        if self.fit == "Stretch":
            return list(sizes), scales.tolist()
        axis = scales.argmin() if self.fit == "Inside" else scales.argmax()
        exact = lengths * sizes[axis] / lengths[axis]
        stretched = lengths * scales[axis] if self.in_float32 else exact
        return stretched.tolist(), [float(scales[axis])] * len(spatial)
