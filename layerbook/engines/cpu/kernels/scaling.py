"""Rescales a window so that its squares neither overflow nor underflow: see `safe_range`."""

from layerbook.engines.cpu.kernels.vectors import Vector, every, where
from layerbook.ops.pooling import safe_range


def rescaling(size: Vector) -> Vector:
    """The factor for the elements of windows whose magnitudes sum to `size`."""
    limit, down, up = safe_range(size.dtype)
    return where(size > limit, down, where((size < 1 / limit) & (size > 0), up, size.filled(1)))


def needs_no_rescaling(size: Vector) -> Vector:
    """Whether that factor is 1 for all these windows, as is usual."""
    limit = safe_range(size.dtype)[0]
    return every(~((size > limit) | (size < 1 / limit) & (size > 0)))
