"""Ops that give positions by the order of values: argmax and sorting."""

from dataclasses import dataclass

import numpy as np

from layerbook.dims import known_at_least
from layerbook.ops.elementwise import cast, equal, where
from layerbook.ops.graph import Composite, DType, Op, Shape, Value
from layerbook.ops.integers import inverted
from layerbook.ops.movement import along, count, transpose, with_length
from layerbook.ops.reduction import reduce
from layerbook.ops.types import INT64, accumulator, is_float, limits


@dataclass(frozen=True)
class ArgMax(Composite):
    """The position of the largest value along an axis, which keeps length 1. NaN always wins."""

    axis: int
    smallest: bool
    last: bool  # which of equal values is chosen

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return with_length(inputs[0].shape, self.axis, 1), INT64

    def definition(self, *inputs: Value) -> Value:
        x = order_reversed(inputs[0]) if self.smallest else inputs[0]
        length = x.shape[self.axis]
        # Floats reduce fastest, and float32 counts exactly up to 2 ** 24.
        dtype = x.dtype if is_float(x.dtype) and known_at_least(2**24, length) else INT64
        positions = along(count((length,), dtype), self.axis, x.ndim)
        scores = positions if self.last else length - 1 - positions
        wins = equal(x, reduce("Max", x, self.axis)) + (1 - equal(x, x))
        best = cast(reduce("Max", where(wins, scores, 0), self.axis), INT64)
        return best if self.last else length - 1 - best

    def differentiable(self, *inputs: Value) -> None:
        return None


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions of the first `count` values in order, along the last axis of floats or int64.

    Equal values keep their order, and NaN is greater than any number.
    """

    count: int
    descending: bool

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:-1], self.count), INT64


def argsort(x: Value, axis: int, count: int, descending: bool = False) -> Value:
    """ArgSort along any axis, of any type."""
    order = [*(each for each in range(x.ndim) if each != axis), axis]
    positions = ArgSort(count, descending)(transpose(comparable(x), order))
    return transpose(positions, np.argsort(order).tolist())


def comparable(x: Value) -> Value:
    """Values in the same order, as float32, float64 or int64."""
    if x.dtype == np.uint64:
        return cast(x, INT64) + limits(INT64)[0]  # which wraps around
    return cast(x, accumulator(x.dtype) if is_float(x.dtype) else INT64)


def order_reversed(x: Value) -> Value:
    """For integers this flips every bit, since the least of them has no negative."""
    return -x if is_float(x.dtype) else inverted(x)
