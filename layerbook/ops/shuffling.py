"""Pixel shuffle: moving values between an image's channels and its pixels."""

from dataclasses import dataclass

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.movement import reshape, transpose


@dataclass(frozen=True)
class PixelShuffle(Composite):
    """(N, C * f * f, H, W) to (N, C, H * f, W * f), or with `inverse` the other way.

    The many channels are the axes (C, f, f) merged, or with `pixels_first` (f, f, C).
    """

    factor: int
    inverse: bool
    pixels_first: bool

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,), f = inputs, self.factor
        if x.ndim != 4:
            raise ShapeError(f"needs images (batch, bands, height, width), got shape {x.shape}")
        batch, channels, height, width = x.shape
        if self.inverse:
            if not (dims.expect_equal(height % f, 0) and dims.expect_equal(width % f, 0)):
                raise ShapeError(f"needs a height and a width that {f} divides, got {x.shape[2:]}")
            return (batch, channels * f * f, height // f, width // f), x.dtype
        if not dims.expect_equal(channels % (f * f), 0):
            raise ShapeError(f"needs a multiple of {f * f} bands, got {channels}")
        return (batch, channels // (f * f), height * f, width * f), x.dtype

    def definition(self, *inputs: Value) -> Value:
        (x,), (shape, _) = inputs, self.result(*inputs)
        deep, wide = (shape, x.shape) if self.inverse else (x.shape, shape)
        # i and j are a pixel's row and column within its block.
        lengths = dict(zip("nchwij", (*wide[:2], *deep[2:], self.factor, self.factor)))
        orders = "nijchw" if self.pixels_first else "ncijhw", "nchiwj"
        old, new = reversed(orders) if self.inverse else orders
        blocks = reshape(x, [lengths[axis] for axis in old])
        return reshape(transpose(blocks, [old.index(axis) for axis in new]), shape)
