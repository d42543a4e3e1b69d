"""Unfold (im2col): each window's elements on an axis of their own.

Lp and stochastic pooling use it to scale each window separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.movement import concat, pad, reshape, section
from layerbook.ops.windows import Sliding, Windows


@dataclass(frozen=True)
class Unfold(Composite):
    """Replaces an axis by two: its windows, and the elements of each. Padding is 0."""

    axis: int
    windows: Sliding

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (x,) = inputs
        return self._with_lengths(x, self.windows.count, self.windows.size), x.dtype

    def definition(self, *inputs: Value) -> Value:
        (x,), axis, windows = inputs, self.axis, self.windows
        # The axis is cut into blocks of one stride, so that each window is a run of blocks.
        reach = -(-windows.span // windows.stride)
        blocks = windows.count + reach - 1
        after = blocks * windows.stride - windows.before - windows.length
        cut = reshape(
            pad(x, axis, windows.before, after), self._with_lengths(x, blocks, windows.stride)
        )
        runs = concat([section(cut, axis, i, i + windows.count) for i in range(reach)], axis + 1)
        return section(runs, axis + 1, 0, windows.span, windows.dilation)

    def _with_lengths(self, x: Value, *lengths: int) -> Shape:
        return (*x.shape[: self.axis], *lengths, *x.shape[self.axis + 1 :])


def unfolded(x: Value, windows: Sequence[Windows]) -> tuple[Value, tuple[int, ...]]:
    """x with each spatial axis unfolded, and the axes that hold each window's elements."""
    if all(axis.whole for axis in windows):
        return x, tuple(range(2, x.ndim))
    for axis, each in reversed(list(enumerate(windows, 2))):
        assert isinstance(each, Sliding)
        x = Unfold(axis, each)(x)
    return x, tuple(range(3, x.ndim, 2))
