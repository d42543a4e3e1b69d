"""Running sums."""

from dataclasses import dataclass, replace

from layerbook.ops.graph import Composite, Gradients, Value
from layerbook.ops.movement import concat, flip, narrow, pad, reshape, with_length


@dataclass(frozen=True)
class CumulativeSum(Composite):
    """Each element plus all before it along an axis, or with `reverse` all after it.

    `exclusive` leaves out the element itself.
    """

    axis: int
    exclusive: bool
    reverse: bool

    def definition(self, *inputs: Value) -> Value:
        (x,), axis = inputs, self.axis
        sums = _running_sums(flip(x, axis) if self.reverse else x, axis)
        sums = pad(sums, axis, 1, -1) if self.exclusive else sums
        return flip(sums, axis) if self.reverse else sums

    def differentiable(self, *inputs: Value) -> None:
        return None

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [replace(self, reverse=not self.reverse)(dy)]


def _running_sums(x: Value, axis: int) -> Value:
    """From the running sums of neighbouring pairs, so in log(n) steps and 2n additions.

    Nothing is ever subtracted, which keeps a NaN or a large value away from earlier elements.
    """
    if (length := x.shape[axis]) < 2:
        return x
    even = pad(x, axis, 0, length % 2)
    pairs = reshape(even, (*x.shape[:axis], (length + 1) // 2, 2, *x.shape[axis + 1 :]))
    first, second = (narrow(pairs, axis + 1, start, 1) for start in (0, 1))
    halved = with_length(x.shape, axis, pairs.shape[axis])
    through_second = reshape(_running_sums(reshape(first + second, halved), axis), first.shape)
    through_first = pad(through_second, axis, 1, -1) + first
    both = concat([through_first, through_second], axis + 1)
    return narrow(reshape(both, even.shape), axis, 0, length)
