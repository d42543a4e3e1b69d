"""Padding with copies in one pass, as pooling over windows that each hold one element."""

from dataclasses import dataclass
from math import prod

import numpy as np

from layerbook.ops.graph import DOUBLE, FLOAT, Placeholder, Value
from layerbook.ops.padding import Pad
from layerbook.ops.pooling import LARGEST_PLANE, Pool
from layerbook.ops.windows import Runs, Windows

_NUMPY_MODES = {"Reflect": "reflect", "Symmetric": "symmetric", "Edge": "edge"}


@dataclass(frozen=True)
class Copies(Windows):
    """For each element of a padded axis, the one that it copies."""

    mode: str
    before: int

    def runs(self) -> Runs:
        amounts = self.before, self.count - self.length - self.before
        first = np.pad(np.arange(self.length), amounts, self.mode)  # type: ignore[call-overload]
        return Runs(first, np.ones_like(first))


def in_one_pass(value: Value) -> Value | None:
    """Only for a graph's input. Any other value is made in its padded place, and never copied."""
    op, (x,) = value.op, value.inputs
    assert isinstance(op, Pad)
    if not isinstance(x.op, Placeholder) or x.ndim not in (3, 4) or x.dtype not in (FLOAT, DOUBLE):
        return None
    amounts = dict(zip(op.axes, op.amounts))
    only_grows = all(min(ends) >= 0 for ends in op.amounts) and value.size > x.size > 0
    fits = value.shape[:2] == x.shape[:2] and prod(value.shape[2:]) <= LARGEST_PLANE
    if op.mode not in _NUMPY_MODES or not (op.repeat and only_grows and fits):
        return None
    windows = (
        Copies(x.shape[axis], value.shape[axis], _NUMPY_MODES[op.mode], amounts.get(axis, [0])[0])
        for axis in range(2, x.ndim)
    )
    return Pool("Max", tuple(windows))(x)  # a sum would turn -0 into 0
