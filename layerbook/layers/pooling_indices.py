"""Max pooling's indices as values of their own."""

from math import prod
from typing import Literal, TypeAlias

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.cudnn.pooling import WindowedLayer
from layerbook.layers.fields import Extents, per_axis
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of
from layerbook.ops import Value
from layerbook.ops.indexing import Scatter
from layerbook.ops.pooling import ArgPool, gather_spatial
from layerbook.ops.types import INT64

Numbering: TypeAlias = Literal["Band", "Batch"]


@register
class ArgMaxPoolingLayer(WindowedLayer):
    """Where max pooling finds each maximum, as int64: the first of equal values, or the first NaN.

    >>> ArgMaxPoolingLayer()([[[1.0, 2.0, 5.0, 3.0]]]).tolist()
    [[[1, 2]]]
    """

    mode: Numbering = "Band"
    """Cells are numbered within each Band, as in PyTorch, or across the whole Batch, as in ONNX."""
    column_major: bool = False
    """Numbers the cells of a band with its first axis running fastest."""

    def keeps_integers(self) -> bool:
        return True

    def lower(self, scope: Scope, x: Value) -> Value:
        found, plane = ArgPool("Max", self.windows(x))(scope.widened(x)), plane_of(x)
        y = ops.cast(found, INT64)
        if self.column_major:
            numbers = ops.transpose(ops.count(plane[::-1], INT64), range(len(plane))[::-1])
            y = gather_spatial(ops.reshape(numbers, (1, 1, *plane)), found)
        if self.mode == "Band":
            return y
        return y + ops.count((*x.shape[:2], *[1] * len(plane)), INT64) * prod(plane)


@register
class MaxUnpoolingLayer(Layer):
    """Writes values at the indices in a second input, which an ArgMaxPoolingLayer may have found.

    Of several values for one cell, the last wins. Other cells are 0.

    >>> MaxUnpoolingLayer(size=4)([[[2.0, 5.0]]], [[[1, 2]]]).tolist()
    [[[0.0, 2.0, 5.0, 0.0]]]
    """

    mode: Numbering = "Band"
    """Cells are numbered within each Band, as in PyTorch, or across the whole Batch, as in ONNX."""
    size: Extents
    """The output's lengths after batch and band."""

    def takes_as_is(self, position: int) -> bool:
        return position == 1

    def lower(self, scope: Scope, x: Value, indices: Value) -> Value:
        if x.ndim < 3:
            raise ShapeError(f"needs an input with axes after batch and band, got shape {x.shape}")
        size = per_axis(scope.lengths(self.size), x.ndim - 2, "size")
        if not dims.expect_same_shape(indices.shape, x.shape):
            raise ShapeError(f"needs indices of the values' shape {x.shape}, got {indices.shape}")
        kept = x.shape[:2] if self.mode == "Band" else ()
        cells = prod(size) if kept else prod((*x.shape[:2], *size))
        flat = *kept, prod(x.shape[len(kept) :])
        positions = scope.indices(indices, cells, "indices", negative=False)
        scatter = Scatter(len(kept), 0, (*kept, cells), overwrite=True)
        y = scatter(ops.reshape(x, flat), ops.reshape(positions, flat))
        return ops.reshape(y, (*x.shape[:2], *size))
