"""Finds how much of an epilogue cuDNN can absorb: relu(scale * y + bias + residual), or less."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu.loops import GpuEpilogue, expression_for
from layerbook.ops.elementwise import Cast, broadcast_shapes
from layerbook.ops.graph import FLOAT, FUNCTIONS, HALF, Value, placeholder

# What activations are made of. With `log` or `sin`, say, a rounding before it could matter more.
_IN_ACTIVATIONS = {
    "absolute", "add", "divide", "erf", "exp", "expm1", "less", "less_equal", "log1p", "multiply",
    "negative", "subtract", "tanh", "where",
}  # fmt: skip


class Absorbed(NamedTuple):
    """The start of an epilogue, up to its value `y`. Each term is None if there is none."""

    y: Value
    scale: Value | None = None  # a constant: one number, or one for each channel
    bias: Value | None = None  # likewise, but need not be a constant
    residual: Value | None = None  # of y's shape
    relu: bool = False
    centre: Value | None = None  # what was subtracted before the scale: a normalisation's mean

    @property
    def terms(self) -> list[str]:
        present = self.scale is not None, self.bias is not None, self.residual is not None
        names = "scale", "bias", "residual", "ReLU"
        return [name for name, has in zip(names, (*present, self.relu)) if has]


class Chain:
    """An epilogue as values again, so that it can be cut in two. `first` is what it is given."""

    def __init__(self, epilogue: GpuEpilogue, operands: Sequence[Value]) -> None:
        self.out, self.first = epilogue.out, placeholder(epilogue.out.shape, epilogue.dtype)
        self.operands = dict(zip(operands, epilogue.operands, strict=True))
        values, made = [self.first, *operands], dict[tuple[object, ...], Value]()
        for function, name, arguments in epilogue.expression.instructions:
            inputs, dtype = tuple(values[i] for i in arguments), np.dtype(name)
            op: Any = Cast(dtype) if function == "cast" else FUNCTIONS[function]
            value = Value(op, inputs, broadcast_shapes(*(x.shape for x in inputs)), dtype)
            values.append(made.setdefault((op, *inputs), value))  # each reader had its own cast
        self.result = values[-1] if made else self.first
        self._readers = {x: [step for step in made.values() if x in step.inputs] for x in values}

    def before(self, y: Value, out: Buffer) -> GpuEpilogue:
        """The epilogue that stops at y, and stores it in `out`."""
        return GpuEpilogue(*expression_for(y, self.operands, self.first), out)

    def after(self, y: Value) -> GpuEpilogue:
        return GpuEpilogue(*expression_for(self.result, self.operands, y), self.out)

    def cuts(self, channel: int | None, scales_channels: bool, in_half: bool) -> list[Absorbed]:
        """Where a call that has a bias along the axis `channel` could stop, earliest first.

        A call `in_half` may skip roundings, as Half allows, but stops only where one is harmless.
        """
        found = self._prefixes(channel, scales_channels, in_half)
        return [each for each in found if not in_half or self._may_round(each.y)]

    def _prefixes(
        self, channel: int | None, scales_channels: bool, in_half: bool
    ) -> Iterator[Absorbed]:
        state: Absorbed | None = Absorbed(self.first)
        while state is not None:
            yield state
            steps = self._readers[state.y]
            if len(steps) == 1 and isinstance(steps[0].op, Cast):
                skips = in_half and steps[0].dtype in (HALF, FLOAT)
                state = state._replace(y=steps[0]) if skips else None
            elif state.relu:
                return
            elif len(steps) == 1:
                state = self._with_term(state, steps[0], channel, scales_channels, in_half)
            else:
                state = self._with_relu(state, steps)

    def _with_term(
        self,
        state: Absorbed,
        step: Value,
        channel: int | None,
        scales_channels: bool,
        in_half: bool,
    ) -> Absorbed | None:
        others = [x for x in step.inputs if x is not state.y]
        if len(others) != 1 or len(step.inputs) != 2:
            return None
        (x,), name, bias = others, _name(step), state.bias
        if isinstance(x.op, Cast) and x not in self.operands and x.inputs[0].dtype == HALF:
            x = x.inputs[0]
        if x not in self.operands:
            return None
        lengths = (1,) * (step.ndim - x.ndim) + x.shape
        by_channel = all(n == 1 or axis == channel for axis, n in enumerate(lengths))
        state = state._replace(y=step)
        if name == "add" and not x.constant:
            if x.shape == step.shape and state.residual is None:
                return None if in_half and x.dtype != HALF else state._replace(residual=x)
            return state._replace(bias=x) if by_channel and bias is None else None
        if not (x.constant and by_channel and (bias is None or bias.constant)):
            return None
        if name == "add" or (name == "subtract" and step.inputs[0] is not others[0]):
            x = x if name == "add" else -x
            return state._replace(bias=x if bias is None else bias + x)
        if name == "multiply" and state.residual is None and (scales_channels or x.size == 1):
            if state.scale is None and bias is not None:
                state = state._replace(centre=-bias)
            scale = x if state.scale is None else state.scale * x
            return state._replace(scale=scale, bias=None if bias is None else bias * x)
        return None

    def _with_relu(self, state: Absorbed, steps: Sequence[Value]) -> Absorbed | None:
        """ReLU is where(y < 0, 0, y)."""
        if [_name(step) for step in steps] != ["less", "where"]:
            return None
        test, choice = steps
        (y, limit), (condition, floor, otherwise) = test.inputs, choice.inputs
        is_relu = y is state.y is otherwise and condition is test and len(self._readers[test]) == 1
        zeros = all(x.constant and not x.shape and constant_array(x) == 0 for x in (limit, floor))
        return state._replace(y=choice, relu=True) if is_relu and zeros else None

    def _may_round(self, y: Value) -> bool:
        """Whether y is rounded to half anyway, or only an activation comes before it is.

        The rounding of a product's operands has already moved y about as far as its own would. But
        a bias before the activation, or `alpha` after it, may bring back what half cannot hold.
        """
        if y.dtype == HALF:
            return True
        if [_name(step) for step in self._readers[y]] in (["add"], ["subtract"], ["multiply"]):
            return False
        steps, reached = [], [y]
        for x in reached:
            steps += (later := [step for step in self._readers[x] if step not in steps])
            reached += [step for step in later if step.dtype != HALF]
        ends = [step.inputs[0] for step in steps if step.dtype == HALF]
        scaled = any(
            x is not y and _name(x) == "multiply" and any(each.constant for each in x.inputs)
            for x in ends
        )
        is_activation = {_name(x) for x in reached[1:]} <= _IN_ACTIVATIONS
        return self.result not in reached and is_activation and not scaled


def _name(step: Value) -> str:
    return getattr(step.op, "name", "cast")
