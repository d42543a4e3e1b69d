"""Where a photo lies in a model's input, so that answers can be taken back to its own pixels."""

from typing import NamedTuple, Self

import numpy as np

from layerbook.layers.preprocessing import Preprocessing
from layerbook.ops.graph import Array


class Geometry(NamedTuple):
    """Each is a pair for the height and the width."""

    original: tuple[int, ...]
    """Of the upright photo."""
    scaled: tuple[int, ...]
    size: tuple[int, ...]
    """Of the model's input."""
    offset: tuple[int, ...]
    """Where that input begins in the scaled photo. It is negative in a letterbox."""

    @classmethod
    def of(cls, steps: Preprocessing, height: int, width: int) -> Self:
        scaled = steps.resized(height, width)
        size = steps.size or scaled
        return cls(
            (height, width), scaled, size, tuple(steps.offset(a - b) for a, b in zip(scaled, size))
        )

    def to_original(self, axis: int, fractions: Array) -> Array:
        """From places on an axis of the input, as fractions of it, to the photo's pixels."""
        scale = self.original[axis] / self.scaled[axis]
        return np.asarray((fractions * self.size[axis] + self.offset[axis]) * scale)

    def to_input(self, axis: int, pixels: Array) -> Array:
        """The reverse of `to_original`."""
        scale = self.scaled[axis] / self.original[axis]
        return np.asarray((pixels * scale - self.offset[axis]) / self.size[axis])
