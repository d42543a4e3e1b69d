"""LSTM, GRU and plain recurrence, as composites that are defined by a Scan.

Weights have PyTorch's gate order: input, forget, candidate and output for an LSTM, and reset,
update and candidate for a GRU.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from layerbook.ops.activations import clip
from layerbook.ops.elementwise import cast, full, where
from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.linear import matmul
from layerbook.ops.movement import concat, count, flip, narrow, reshape, swap_last, transpose
from layerbook.ops.scan import scan

Kind: TypeAlias = Literal["LSTM", "GRU", "RNN"]
Direction: TypeAlias = Literal["Forward", "Reverse", "Both"]
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_IN_STEP = "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole"


@dataclass(frozen=True)
class Nonlinearity:
    """An activation, under its name as a mode of ActivationLayer."""

    name: str
    settings: tuple[float, ...]
    function: Callable[..., Value] = field(compare=False, repr=False)

    def __call__(self, x: Value) -> Value:
        return self.function(x, *self.settings)


@dataclass(frozen=True)
class Cell:
    """The arithmetic of one step. An LSTM's state is its output and its cell, side by side."""

    kind: Kind
    units: int
    gate: Nonlinearity
    candidate: Nonlinearity
    output: Nonlinearity
    clip: float | None = None
    reset_after: bool = True
    coupled: bool = False

    def advanced(self, state: Value, x: Value, weights: Mapping[str, Value]) -> Value:
        """The next state. x is the step's input, already multiplied by `weight_ih`."""
        if self.kind == "LSTM":
            return self._lstm(state, x, weights)
        if self.kind == "GRU":
            return self._gru(state, x, weights)
        return self.candidate(self._clipped(_total(state, x, weights)))

    def _lstm(self, state: Value, x: Value, weights: Mapping[str, Value]) -> Value:
        width = state.shape[2] - self.units
        h, c = narrow(state, 2, 0, width), narrow(state, 2, width, self.units)
        i, f, g, o = self._parts(_total(h, x, weights))
        peepholes = self._parts(weights["peephole"]) if "peephole" in weights else []

        def gate(total: Value, cell: Value, which: int) -> Value:
            return self.gate(self._clipped(total + peepholes[which] * cell if peepholes else total))

        admitted = gate(i, c, 0)
        kept = 1 - admitted if self.coupled else gate(f, c, 1)
        c = kept * c + admitted * self.candidate(self._clipped(g))
        h = gate(o, c, 2) * self.output(c)
        if "weight_hr" in weights:
            h = matmul(h, swap_last(weights["weight_hr"]))
        return concat([h, c], 2)

    def _gru(self, h: Value, x: Value, weights: Mapping[str, Value]) -> Value:
        def affine(source: Value, start: int, gates: int) -> Value:
            """The part of source @ weight_hh.T + bias_hh that is for these gates."""
            span = start * self.units, gates * self.units
            y = matmul(source, swap_last(narrow(weights["weight_hh"], 1, *span)))
            return y + narrow(weights["bias_hh"], 2, *span) if "bias_hh" in weights else y

        given = self._parts(x)
        if "bias_ih" in weights:
            given = [part + bias for part, bias in zip(given, self._parts(weights["bias_ih"]))]
        own = self._parts(affine(h, 0, 3 if self.reset_after else 2))
        reset, update = (self.gate(self._clipped(a + b)) for a, b in zip(given[:2], own))
        recalled = reset * own[2] if self.reset_after else affine(reset * h, 2, 1)
        return (1 - update) * self.candidate(self._clipped(given[2] + recalled)) + update * h

    def _parts(self, x: Value) -> list[Value]:
        return [narrow(x, 2, start, self.units) for start in range(0, x.shape[2], self.units)]

    def _clipped(self, x: Value) -> Value:
        return x if self.clip is None else clip(x, -self.clip, self.clip)


def _total(h: Value, x: Value, weights: Mapping[str, Value]) -> Value:
    total = matmul(h, swap_last(weights["weight_hh"])) + x
    return total + (weights["bias_ih"] + weights["bias_hh"]) if "bias_ih" in weights else total


@dataclass(frozen=True)
class _Step:
    """A cell as a Scan calls it. If it is `masked`, a row whose mask is 0 keeps its state."""

    cell: Cell
    masked: bool
    weights: tuple[str, ...]

    def __call__(self, state: Value, x: Value, *rest: Value) -> Value:
        after = self.cell.advanced(state, x, dict(zip(self.weights, rest[self.masked :])))
        return where(rest[0], after, state) if self.masked else after


@dataclass(frozen=True)
class Recurrence(Composite):
    """A cell run along x, of shape (steps, batch, features). `Outcome` reads its result.

    `names` says what each input is. After x may come int32 `lengths` (batch), the first `hidden`
    and `cell` states (directions, batch, width), and weights under PyTorch's names, stacked by
    direction. The result is the Scan's, so each direction's states are in its own order of steps.
    """

    cell: Cell
    direction: Direction
    names: tuple[str, ...]

    def named(self, inputs: Sequence[Value]) -> dict[str, Value]:
        return dict(zip(self.names, inputs, strict=True))

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        x, (directions, _, width) = inputs[0], self.named(inputs)["weight_hh"].shape
        width += self.cell.units * (self.cell.kind == "LSTM")
        return (directions, x.shape[0] + 1, x.shape[1], width), x.dtype

    def multiply_adds(self, inputs: Sequence[Value]) -> int:
        matrices = (x for name, x in self.named(inputs).items() if name.startswith("weight"))
        return inputs[0].shape[0] * inputs[0].shape[1] * sum(x.size for x in matrices)

    def definition(self, *inputs: Value) -> Value:
        given, x, masks = self.named(inputs), inputs[0], []
        (directions, _, batch, width), dtype = self.result(*inputs)
        steps, _, features = x.shape
        if "lengths" in given:
            mask = _mask(given["lengths"], steps, dtype)
            x, masks = where(mask, x, 0), [self._by_direction(mask)]
        # The input's share of every step is one product, outside the loop.
        rows = reshape(self._by_direction(x), (directions, steps * batch, features))
        rows = matmul(rows, swap_last(given["weight_ih"]))
        x = reshape(rows, (directions, steps, batch, rows.shape[2]))
        states = [given[name] for name in ("hidden", "cell") if name in given]
        first = concat(states, 2) if states else full((directions, batch, width), 0, dtype)
        names = tuple(name for name in _IN_STEP if name in given)
        weights = [
            reshape(w, (directions, 1, w.shape[1])) if w.ndim == 2 else w
            for w in (given[name] for name in names)
        ]
        return scan(_Step(self.cell, bool(masks), names), first, [x, *masks], weights)

    def _by_direction(self, x: Value) -> Value:
        """A copy for each direction. In reverse, padding comes first and so changes no state."""
        x = reshape(x, (1, *x.shape))
        return concat([flip(x, 1) if back else x for back in _reversals(self.direction)], 0)


@dataclass(frozen=True)
class Outcome(Composite):
    """A part of a Recurrence's result, whose outputs are `width` wide.

    The "sequence" is (steps, batch, directions, width), with zeros past the lengths if those are a
    second input. The last "hidden" and "cell" states are (directions, batch, their width).
    """

    part: Literal["sequence", "hidden", "cell"]
    direction: Direction
    width: int

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        (directions, states, batch, both), dtype = inputs[0].shape, inputs[0].dtype
        if self.part == "sequence":
            return (states - 1, batch, directions, self.width), dtype
        return (directions, batch, both - self.width if self.part == "cell" else self.width), dtype

    def definition(self, *inputs: Value) -> Value:
        (states, *lengths), (shape, dtype) = inputs, self.result(*inputs)
        steps = states.shape[1] - 1
        states = narrow(states, 3, self.width if self.part == "cell" else 0, shape[-1])
        if self.part != "sequence":
            return reshape(narrow(states, 1, steps, 1), shape)
        parts = []
        for i, back in enumerate(_reversals(self.direction)):
            own = transpose(narrow(narrow(states, 0, i, 1), 1, 1, steps), (1, 2, 0, 3))
            parts.append(flip(own, 0) if back else own)
        if lengths:
            mask = reshape(_mask(lengths[0], steps, dtype), (*shape[:2], 1, 1))
            parts = [where(mask, part, 0) for part in parts]
        return concat(parts, 2)


def _reversals(direction: Direction) -> list[bool]:
    return [False, True] if direction == "Both" else [direction == "Reverse"]


def _mask(lengths: Value, steps: int, dtype: DType) -> Value:
    """(steps, batch, 1): 1 within a sample's length, and 0 in its padding."""
    positions = count((steps, 1, 1), lengths.dtype)
    return cast(positions < reshape(lengths, (lengths.size, 1)), dtype)
