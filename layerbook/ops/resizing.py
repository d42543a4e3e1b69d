"""Resizing by interpolation."""

from dataclasses import dataclass, replace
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
    as_pytorch: bool = False  # whether positions are worked out as PyTorch's kernels do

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
        windows = tuple(
            Interpolation(n, length, m, *rule, region, scale if self.in_float32 else None)
            for n, length, m, region, scale in zip(spatial, lengths, stretched, regions, scales)
        )
        return (
            tuple(self._in_pytorch(w, len(spatial)) for w in windows)
            if self.as_pytorch
            else windows
        )

    def _in_pytorch(self, axis: Interpolation, rank: int) -> Interpolation:
        """Some of its kernels ignore a scale that leaves a length as it is, or just doubles it."""
        is_linear = not (self.rounding or self.cubic or self.antialias)
        is_nearest_image = self.rounding == "Floor" and rank == 2
        if axis.count / axis.length in ((1, 2) if is_nearest_image else (1,) if is_linear else ()):
            axis = replace(axis, stretched=axis.count)
        return replace(axis, float32_step=axis.length / axis.stretched) if self.rounding else axis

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
