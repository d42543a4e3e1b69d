"""The CPU engine's own ops, which `algorithms.choose` substitutes for portable ones."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from layerbook.engines.cpu.integers import Integers
from layerbook.engines.cpu.pairing import Pairs
from layerbook.ops.activations import gelu
from layerbook.ops.elementwise import CompositeFunction
from layerbook.ops.graph import DType, Op, Shape, Value
from layerbook.ops.movement import View
from layerbook.ops.windows import Sliding

Algorithm = Literal["direct", "depthwise", "winograd2", "winograd4"]

# Constant weights that are packed with their scales taken out. The kernel then scales its inputs.
Scaled = Pairs | Integers

multiply_add = CompositeFunction(
    "multiply_add", None, lambda a, b, c: a * b + c
)  # an FMA if there is one


native_gelu = CompositeFunction("gelu", None, gelu.__wrapped__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Reorder(View):
    """The same values in a required memory layout: `order` lists the axes, outermost first."""

    order: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype


@dataclass(frozen=True)
class Patches(View):
    """im2col as a strided view: (N, C, *spatial) as (N, C, *output, *kernel), unpadded."""

    windows: tuple[Sliding, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        counts, sizes = zip(*((axis.count, axis.size) for axis in self.windows))
        return (*inputs[0].shape[:2], *counts, *sizes), inputs[0].dtype


@dataclass(frozen=True)
class Tiles(Op):
    """Winograd's F(4x4) transform of a convolution's input, or of its output's gradient.

    An input gives (36, tiles, channels). A gradient gives (36, panels, 1, tiles + 1, `width`), a
    GEMM's packed B operand. Its last row is never used, and keeps the 36 matrices out of each
    other's cache sets.
    """

    windows: tuple[Sliding, ...]
    width: int | None = None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        batch, channels = inputs[0].shape[:2]
        tiles = batch * prod(-(-axis.count // 4) for axis in self.windows)
        if self.width:
            return (36, channels // self.width, 1, tiles + 1, self.width), inputs[0].dtype
        return (36, tiles, channels), inputs[0].dtype


class Part(NamedTuple):
    """One convolution that fills these output positions. A transposed one has several."""

    algorithm: Algorithm
    windows: tuple[Sliding, ...]
    positions: tuple[range, ...]
    has_alternatives: bool  # whether another image size could get another algorithm
    bits: int  # that the operands must keep
    scaled: Scaled | None


@dataclass(frozen=True)
class Convolve(Op):
    """A convolution with packed weights and a chosen algorithm.

    Each part's inputs are x and the packed weights (if they are scaled, their `factors`). A
    Winograd part has a third: the unpacked weights, for its fallback.
    """

    shape: Shape
    groups: int
    parts: tuple[Part, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[1].dtype  # x may be stored in float16


def is_direct(value: Value) -> bool:
    """Whether this is a convolution that the GEMM does directly at every size."""
    return isinstance(value.op, Convolve) and all(
        part.algorithm == "direct" and not part.has_alternatives for part in value.op.parts
    )


@dataclass(frozen=True)
class Product(Op):
    """A batched GEMM: a (groups, *rows, *depth) times b, which is packed for each group.

    a has up to three `row_axes`; with 0 it is (..., depth). The result's rows are dense.
    """

    shape: Shape
    row_axes: int
    scaled: Scaled | None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype
