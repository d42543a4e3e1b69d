"""Scan: a body graph that runs step by step along a sequence, and carries a state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from layerbook import dims
from layerbook.ops.elementwise import cast
from layerbook.ops.gradient import pulled_back
from layerbook.ops.graph import DType, Gradients, Graph, Op, Shape, Value, placeholder
from layerbook.ops.movement import flip, narrow, reshape
from layerbook.ops.types import accumulator

# Makes the next state from the state, one step of each sequence, and the weights. It must hash and
# compare by its settings, as an op does.
Step = Callable[..., Value]
Input = TypeVar("Input")  # a value, or what an engine holds for one


@dataclass(frozen=True)
class Scan(Op):
    """states[:, t + 1] = step(states[:, t], each sequence[:, t], each weight).

    Its inputs are the first state (groups, rows, width), then some `sequences` of shape (groups,
    steps, rows, any), then weights of shape (groups, ...). It gives every state, the first
    included: (groups, steps + 1, rows, width).

    The step must keep groups apart, and rows too. So it can be traced for any number of either:
    an engine shares them among threads, and the gradient takes all steps at once as rows.
    """

    step: Step
    sequences: int

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        groups, rows, width = inputs[0].shape
        return (groups, inputs[1].shape[1] + 1, rows, width), inputs[0].dtype

    def split(self, inputs: Sequence[Input]) -> tuple[Input, Sequence[Input], Sequence[Input]]:
        """The first state, the sequences and the weights."""
        return inputs[0], inputs[1 : 1 + self.sequences], inputs[1 + self.sequences :]

    def body(self, inputs: Sequence[Value], groups: int, rows: int) -> Graph:
        """One step for so many groups and rows. Only the inputs' shapes and types are used."""
        first, sequences, weights = self.split(inputs)
        state = placeholder((groups, rows, first.shape[2]), accumulator(first.dtype))
        others = [placeholder((groups, rows, x.shape[3]), x.dtype) for x in sequences]
        others += [placeholder((groups, *x.shape[1:]), x.dtype) for x in weights]
        after = self.step(state, *(cast(x, state.dtype) for x in others))
        return Graph((state, *others), (after,))

    def gradient(self, dy: Value, y: Value) -> Gradients:
        first, sequences, weights = self.split(y.inputs)
        steps = sequences[0].shape[1]
        before, last = narrow(y, 1, 0, steps), reshape(narrow(dy, 1, steps, 1), first.shape)
        backwards = [flip(x, 1) for x in (narrow(dy, 1, 0, steps), before, *sequences)]
        dstates = flip(scan(_Adjoint(self.step), last, backwards, weights), 1)

        # With every state's gradient known, the steps no longer wait for one another. Taken as one
        # batch, they give each weight's gradient as one large product.
        def as_rows(x: Value) -> Value:
            return reshape(x, (x.shape[0], steps * x.shape[2], x.shape[3]))

        arguments = [*map(as_rows, (before, *sequences)), *weights]
        _, *others = pulled_back(self.step, arguments, as_rows(narrow(dstates, 1, 1, steps)))
        found = narrow(dstates, 1, 0, 1), *others
        return [reshape(dx, x.shape) for dx, x in zip(found, y.inputs)]


@dataclass(frozen=True)
class _Adjoint:
    """A step backwards: a state's gradient, from the next state's and from its own readers'."""

    step: Step

    def __call__(self, later: Value, own: Value, *arguments: Value) -> Value:
        return own + pulled_back(self.step, arguments, later)[0]


def scan(step: Step, first: Value, sequences: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Every state of a Scan. There must be at least one sequence."""
    if dims.known_equal(sequences[0].shape[1], 0):
        return reshape(first, (first.shape[0], 1, *first.shape[1:]))
    return Scan(step, len(sequences))(first, *sequences, *weights)
