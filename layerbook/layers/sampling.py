"""Sampling an image at given coordinates, as spatial transformers and deformable attention do."""

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Extents, per_axis
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.movement import axis_of, narrow
from layerbook.ops.sampling import GridSample, Interpolation, Outside


@register
class GridSampleLayer(Layer):
    """Images (N, C, H, W) at the points of a grid (N, H2, W2, 2), which gives (N, C, H2, W2).

    A point is (x, y), each from -1 to 1 across the image, as in PyTorch's `grid_sample`. Volumes
    take points (x, y, z). A grid with a batch of 1 serves every sample. A coordinate that is NaN
    gives NaN, and so does an infinite one that is to be reflected.
    """

    mode: Interpolation = "Linear"
    outside: Outside = "Zeros"
    """What lies outside the image."""
    align_corners: bool = False
    """Whether -1 and 1 are the centres of the outermost pixels, and not their outer edges."""

    def lower(self, scope: Scope, x: Value, grid: Value) -> Value:
        rank = x.ndim - 2
        if rank not in (2, 3) or not all(dims.expect_at_least(n, 1) for n in x.shape[2:]):
            raise ShapeError(f"needs images or volumes that are not empty, got shape {x.shape}")
        if grid.ndim == x.ndim and dims.known_equal(grid.shape[0], 1):
            grid = ops.broadcast(grid, (x.shape[0], *grid.shape[1:]))
        ends = grid.shape[:1] + grid.shape[-1:]
        if grid.ndim != x.ndim or not dims.expect_same_shape(ends, (x.shape[0], rank)):
            needed = ", ".join(map(str, [x.shape[0], *["any"] * rank, rank]))
            raise ShapeError(f"needs a grid of shape ({needed}), got {grid.shape}")
        return GridSample(self.mode, self.outside, self.align_corners)(x, grid)


@register
class AffineGridLayer(Layer):
    """Matrices (N, 2, 3) to the grid (N, H, W, 2) with which a GridSampleLayer transforms images.

    Each point is the matrix times (x, y, 1). For volumes the matrices are (N, 3, 4).
    """

    size: Extents
    """[height, width], or [depth, height, width]."""
    align_corners: bool = False
    """As in the GridSampleLayer."""

    def lower(self, scope: Scope, matrices: Value) -> Value:
        batch, rank = matrices.shape[axis_of(matrices, 0)], matrices.shape[axis_of(matrices, 1)]
        rank = len(self.size) if isinstance(self.size, tuple) else rank
        if rank not in (2, 3) or not dims.expect_same_shape(matrices.shape[1:], (rank, rank + 1)):
            raise ShapeError(
                f"needs matrices (N, 2, 3) for images or (N, 3, 4) for volumes, "
                f"got shape {matrices.shape} for size {self.size}"
            )
        size = scope.lengths(per_axis(self.size, rank, "size"))
        if not all(dims.expect_at_least(n, 1) for n in size):
            raise ShapeError(f"cannot make a grid of size {size}")

        def column(index: int) -> Value:
            return ops.reshape(narrow(matrices, 2, index, 1), (batch, *[1] * rank, rank))

        grid = column(rank)
        for axis, length in enumerate(size):
            span = dims.maximum(length - 1, 1) if self.align_corners else length
            coordinates = (ops.count((length,), scope.dtype) * 2 - (length - 1)) / span
            grid = grid + ops.along(coordinates, axis + 1, rank + 2) * column(rank - 1 - axis)
        return grid
