"""Padding, with a number or with copies of the input."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.elementwise import broadcast
from layerbook.ops.graph import Composite, DType, Gradients, Shape, Value
from layerbook.ops.movement import concat, flip, pad, reshape, section, with_length
from layerbook.ops.reduction import reduce

PadMode: TypeAlias = Literal["Constant", "Reflect", "Symmetric", "Edge", "Wrap"]


@dataclass(frozen=True)
class Pad(Composite):
    """NumPy's `pad`. A negative amount crops, after the padding has been added.

    Without `repeat`, `value` follows the first copy of the input at each end.
    """

    mode: PadMode
    axes: tuple[int, ...]
    amounts: tuple[tuple[int, int], ...]  # before and after, for each of the axes
    value: float = 0.0
    repeat: bool = True

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        shape = inputs[0].shape
        for axis, (before, after) in zip(self.axes, self.amounts):
            length = shape[axis]
            if not dims.expect_at_least(length + before + after, 0):
                raise ShapeError(f"cannot crop {-before - after} cells from {length}")
            copies = self.mode != "Constant" and self.repeat
            if copies and dims.known_equal(length, 0) and max(before, after) > 0:
                raise ShapeError(f"{self.mode} padding needs something to repeat on axis {axis}")
            shape = with_length(shape, axis, length + before + after)
        return shape, inputs[0].dtype

    def definition(self, *inputs: Value) -> Value:
        (x,) = inputs
        for axis, (before, after) in zip(self.axes, self.amounts):
            if self.mode != "Constant":
                one_copy = x.shape[axis] - (self.mode == "Reflect")
                most = max(before, after) if self.repeat else one_copy
                head, tail = (max(min(amount, most), 0) for amount in (before, after))
                x = self._extended(x, axis, head, tail)
                before, after = before - head, after - tail
            x = pad(x, axis, before, after, self.value)
        return x

    def differentiable(self, *inputs: Value) -> Value | None:
        """The gradient has a rule of its own where the two ends copy different elements."""
        lengths = (inputs[0].shape[axis] - 2 * (self.mode == "Reflect") for axis in self.axes)
        apart = all(min(ends) >= 0 and sum(ends) <= n for ends, n in zip(self.amounts, lengths))
        copies = self.repeat and self.mode != "Constant"
        return None if apart and copies else self.definition(*inputs)

    def gradient(self, dy: Value, y: Value) -> Gradients:
        for axis, (before, after) in zip(self.axes, self.amounts):
            dy = self._folded(dy, axis, before, after) if before or after else dy
        return [dy]

    def _folded(self, dy: Value, axis: int, before: int, after: int) -> Value:
        """dy without its padding, which is added to the elements that it was copied from."""
        end = dy.shape[axis] - after
        head, middle, tail = (section(dy, axis, *at) for at in pairwise((0, before, end, None)))
        if self.mode == "Wrap":
            head, tail = tail, head
        elif self.mode == "Edge":
            head, tail = (reduce("Sum", x, axis) if x.shape[axis] else x for x in (head, tail))
        else:
            head, tail = flip(head, axis), flip(tail, axis)
        first = int(self.mode == "Reflect")
        last = end - before - first
        cuts = 0, first, first + head.shape[axis], last - tail.shape[axis], last, None
        parts = [section(middle, axis, *at) for at in pairwise(cuts)]
        parts[1], parts[3] = parts[1] + head, parts[3] + tail
        return concat([x for x in parts if x.shape[axis]], axis)

    def _extended(self, x: Value, axis: int, before: int, after: int) -> Value:
        if not before and not after:
            return x
        # What follows the end of x, and what precedes its start, until the pattern repeats.
        mirrored = flip(x, axis)
        if self.mode == "Edge" or x.shape[axis] == 1:
            head, tail = [section(x, axis, 0, 1)], [section(x, axis, -1, None)]
        elif self.mode == "Wrap":
            head = tail = [x]
        elif self.mode == "Symmetric":
            head, tail = [x, mirrored], [mirrored, x]
        else:
            head = [section(part, axis, 0, -1) for part in (x, mirrored)]
            tail = [section(part, axis, 1, None) for part in (mirrored, x)]
        start = [section(_cycled(head[-1], head, axis, before), axis, -before, None)]
        stop = [section(_cycled(tail[0], tail, axis, after), axis, 0, after)]
        return concat([*start * bool(before), x, *stop * bool(after)], axis)


def _cycled(nearest: Value, parts: list[Value], axis: int, least: int) -> Value:
    """The parts repeated to a length of `least` or more; or `nearest`, if that is long enough."""
    if nearest.shape[axis] >= least:
        return nearest
    cycle = concat(parts, axis)
    shape, times = cycle.shape, -(-least // cycle.shape[axis])
    once = reshape(cycle, (*shape[:axis], 1, *shape[axis:]))
    repeated = broadcast(once, with_length(once.shape, axis, times))
    return reshape(repeated, with_length(shape, axis, times * shape[axis]))
