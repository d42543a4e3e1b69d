"""Recurrent layers: LSTM, GRU and plain recurrence."""

from math import sqrt
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers import records
from layerbook.layers.activation import Activation, ActivationLayer
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Count, Weight
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.graph import INDEX, Array, Shape
from layerbook.ops.recurrence import GATES, Cell, Nonlinearity, Outcome, Recurrence
from layerbook.ops.types import is_float

_SWAP = 1, 0, 2
_ACTIVATIONS = "gate_activation", "activation", "output_activation"


@register
class RecurrentLayer(Layer):
    """An LSTM, a GRU or a plain RNN, from (batch, steps, features) to (batch, steps, units).

    After the sequence come the first states, if `initial_state` is set, and then optionally each
    sample's length. Steps past a length are not read, give zeros and leave the state as it is.
    Weights have PyTorch's layout and order of gates.
    """

    mode: Literal["LSTM", "GRU", "RNN"] = "LSTM"
    units: Count
    """The size of the state, in each direction."""
    direction: Literal["Forward", "Reverse", "Both"] = "Forward"
    """Reverse starts at each sample's own end. Both gives the two outputs side by side."""
    returns: Literal["Sequence", "Last", "All"] = "Sequence"
    """Every step's output; the last hidden state; or both, and then an LSTM's last cell state."""
    initial_state: bool = False
    """Whether the first hidden state, and an LSTM's first cell state, are inputs and not zeros."""
    batch_first: bool = True
    """States are (batch, directions, units). If false, they and sequences have the batch second."""
    bias: bool = True
    """Whether there are `bias_ih` and `bias_hh`."""
    activation: Activation = "Tanh"
    """Of an RNN's state, and of the candidate state of an LSTM or a GRU."""
    gate_activation: Activation = "Sigmoid"
    output_activation: Activation = "Tanh"
    """Of an LSTM's cell state, on its way to the output."""
    clip: Annotated[float, Field(gt=0)] | None = None
    """A bound on the magnitude of what enters `activation` and `gate_activation`."""
    projection: Count | None = None
    """The size to which `weight_hr` takes an LSTM's hidden state, as PyTorch's proj_size."""
    peepholes: bool = False
    """Whether an LSTM's gates see its cell state."""
    coupled: bool = False
    """Whether an LSTM's forget gate is 1 minus its input gate."""
    reset_after: bool = True
    """Whether a GRU's reset gate applies after `weight_hh`, as in PyTorch, or before it."""
    weight_ih: Weight = None
    """Of shape (gates * units, features). An LSTM's gates are input, forget, candidate and output;
    a GRU's are reset, update and candidate."""
    weight_hh: Weight = None
    """Of shape (gates * units, units), or (4 * units, projection)."""
    bias_ih: Weight = None
    bias_hh: Weight = None
    weight_hr: Weight = None
    """Of shape (projection, units)."""
    peephole: Weight = None
    """Of shape (3 * units), for the input, forget and output gates."""
    weight_ih_reverse: Weight = None
    """This and the next five are for the second direction of Both."""
    weight_hh_reverse: Weight = None
    bias_ih_reverse: Weight = None
    bias_hh_reverse: Weight = None
    weight_hr_reverse: Weight = None
    peephole_reverse: Weight = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for field in records.weight_fields(type(self)).keys() - self.weight_fields():
            if getattr(self, field) is not None:
                raise ValueError(
                    f"{field} is given, but with these settings the layer has only "
                    f"{', '.join(self.weight_fields())}"
                )
        for field in _ACTIVATIONS:
            self._nonlinearity(field)
        of_lstm = dict.fromkeys(
            ("output_activation", "projection", "peepholes", "coupled"), ("LSTM",)
        )
        return self.only_in_modes(**of_lstm, gate_activation=["LSTM", "GRU"], reset_after=["GRU"])

    def weight_fields(self) -> list[str]:
        return [name + suffix for suffix in self._suffixes for name in self._shapes(0)]

    def input_counts(self) -> range:
        return range(1 + len(self._first_states), 3 + len(self._first_states))

    def takes_as_is(self, position: int) -> bool:
        return position > len(self._first_states)

    def lower(self, scope: Scope, x: Value, *others: Value) -> tuple[Value, ...]:
        if x.ndim != 3:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ShapeError(f"needs an input of shape ({axes}, features), got {x.shape}")
        given = {"x": self._swapped(x)}
        steps, batch, features = given["x"].shape
        for (name, width), state in zip(self._first_states.items(), others):
            given[name] = self._checked_state(name, state, batch, width)
        lengths = [_lengths(scope, n, steps, batch) for n in others[len(self._first_states) :]]
        given |= zip(["lengths"], lengths)
        for field, shape in self._shapes(features).items():
            each = (scope.weight(field + s, shape, self._uniform) for s in self._suffixes)
            given[field] = ops.concat([ops.reshape(w, (1, *shape)) for w in each], 0)

        gate, candidate, output = map(self._nonlinearity, _ACTIVATIONS)
        cell = Cell(
            self.mode,
            self.units,
            gate,
            candidate,
            output,
            self.clip,
            self.reset_after,
            self.coupled,
        )
        states = Recurrence(cell, self.direction, tuple(given))(*given.values())
        sequence = Outcome("sequence", self.direction, self._width)(states, *lengths)
        outputs = [
            ops.reshape(sequence, (steps, batch, len(self._suffixes) * self._width)),
            *(Outcome(name, self.direction, self._width)(states) for name in self._states),
        ]
        wanted = {"Sequence": outputs[:1], "Last": outputs[1:2], "All": outputs}[self.returns]
        return tuple(map(self._swapped, wanted))

    @property
    def _width(self) -> int:
        return self.projection or self.units

    @property
    def _suffixes(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.direction == "Both" else ("",)

    @property
    def _states(self) -> dict[Literal["hidden", "cell"], int]:
        """Each state's width."""
        return {"hidden": self._width, **({"cell": self.units} if self.mode == "LSTM" else {})}

    @property
    def _first_states(self) -> dict[Literal["hidden", "cell"], int]:
        return self._states if self.initial_state else {}

    def _shapes(self, features: int) -> dict[str, Shape]:
        """Of one direction's weights."""
        rows = GATES[self.mode] * self.units
        shapes: dict[str, Shape] = {"weight_ih": (rows, features), "weight_hh": (rows, self._width)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.projection:
            shapes["weight_hr"] = self.projection, self.units
        if self.peepholes:
            shapes["peephole"] = (3 * self.units,)
        return shapes

    def _uniform(self, generator: np.random.Generator, shape: Shape) -> Array:
        """PyTorch's first weights."""
        return generator.uniform(-1, 1, shape) / sqrt(self.units)

    def _swapped(self, x: Value) -> Value:
        """Between this layer's order of axes and the ops', which have the batch second."""
        return ops.transpose(x, _SWAP) if self.batch_first else x

    def _checked_state(self, name: str, state: Value, batch: int, width: int) -> Value:
        directions = len(self._suffixes)
        needed = (batch, directions, width) if self.batch_first else (directions, batch, width)
        if not dims.expect_same_shape(state.shape, needed):
            raise ShapeError(f"needs a first {name} state of shape {needed}, got {state.shape}")
        return self._swapped(state)

    def _nonlinearity(self, field: str) -> Nonlinearity:
        given = getattr(self, field) or "Identity"
        layer = ActivationLayer(mode=given) if isinstance(given, str) else given  # type: ignore[arg-type]
        if not isinstance(layer, ActivationLayer) or layer.mode == "PReLU" or layer.alpha != 1:
            raise ValueError(f"{field} must be an ActivationLayer without weights or alpha")
        return Nonlinearity(layer.mode, tuple(layer.settings().values()), layer.function)


def _lengths(scope: Scope, lengths: Value, steps: int, batch: int) -> Value:
    if not dims.expect_same_shape(lengths.shape, (batch,)):
        raise ShapeError(f"needs lengths of shape ({batch},), got {lengths.shape}")
    given = scope.widened(lengths) if is_float(lengths.dtype) else lengths
    whole = ops.cast(given, INDEX)
    valid = ops.equal(given, ops.cast(whole, given.dtype)) * (given >= 0) * (given <= steps)
    scope.require(valid, f"lengths must be whole numbers from 0 to {steps}")
    return whole
