"""The ops that only the CPU engine has, which `algorithms` puts in the place of others."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from layerbook.engines.cpu.pairing import Pairs
from layerbook.ops.elementwise import Function
from layerbook.ops.graph import DType, Op, Shape, Value
from layerbook.ops.movement import View
from layerbook.ops.windows import Sliding

Algorithm = Literal["direct", "depthwise", "winograd2", "winograd4"]

multiply_add = Function("multiply_add", None, lambda a, b, c: a * b + c)  # fused, where it can be


@dataclass(frozen=True)
class Reorder(View):
    """Its input, with its axes in memory in this order, from the outermost."""

    order: tuple[int, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype


@dataclass(frozen=True)
class Patches(View):
    """(N, C, *plane) as (N, C, *windows, *cells), for windows with no padding."""

    windows: tuple[Sliding, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        counts, sizes = zip(*((axis.count, axis.size) for axis in self.windows))
        return (*inputs[0].shape[:2], *counts, *sizes), inputs[0].dtype


class Part(NamedTuple):
    """A convolution that gives these positions of the output's axes."""

    algorithm: Algorithm
    windows: tuple[Sliding, ...]
    positions: tuple[range, ...]
    has_alternatives: bool  # whether another image size could get another algorithm
    pairs: Pairs | None


@dataclass(frozen=True)
class Convolve(Op):
    """Inputs: for each part, x and the packed weights, or the factors of those that are paired.

    A part that takes Winograd's tiles has a third: the weights as they are.
    """

    shape: Shape
    groups: int
    parts: tuple[Part, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype


@dataclass(frozen=True)
class Product(Op):
    """a (groups, *rows, *depth) times packed b, which has a panel for each group.

    a has up to three `row_axes`, or with none is (..., depth). Rows of the result are dense.
    """

    shape: Shape
    row_axes: int
    pairs: Pairs | None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype
