"""Recurrence: LSTM, GRU and RNN in ONNX's form and in PyTorch's, and reversing sequences."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.ops.recurrence import GATES, Kind
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.movement import concat, reshaped, transpose
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable, elements_of, number
from layerbook.serialization.building.vocabulary import (
    CELL_ACTIVATIONS,
    DIRECTIONS,
    GATE_ORDERS,
    PEEPHOLE_ORDER,
    ours,
)

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
_SWAP = 1, 0, 2
_MOVING = L.BroadcastLayer, L.ReshapeLayer, L.SliceLayer, L.TransposeLayer, L.CastLayer
_ACTIVATION_FIELDS = {
    "LSTM": ("gate_activation", "activation", "output_activation"),
    "GRU": ("gate_activation", "activation"),
    "RNN": ("activation",),
}


def recurrent(
    builder: Builder,
    fields: Mapping[str, Any],
    x: Operand,
    states: Sequence[Operand | None] = (),
    lengths: Operand | None = None,
) -> list[Operand]:
    """The sequence and last states of a RecurrentLayer with these fields, weights as arrays.

    All operands and results have the batch second. Where x has been transposed to that order, the
    layer takes its batch first, so that the transposes around it cancel.
    """
    x = builder.variable(x)
    if x.ndim != 3:
        raise FormatError(f"needs a sequence of rank 3, got one of rank {x.ndim}")
    weights = {key: value for key, value in fields.items() if isinstance(value, np.ndarray)}
    layer = L.RecurrentLayer(
        **{**fields, **{key: builder.parameter(array) for key, array in weights.items()}},
        bias="bias_ih" in weights,
        returns="All",
        initial_state=not all(map(_is_zero, states)),
        batch_first=_had_batch_first(builder, x),
    )

    def swapped(y: Operand) -> Variable:
        return builder.variable(transpose(builder, y, perm=_SWAP) if layer.batch_first else y)

    inputs = [swapped(x)]
    if layer.initial_state:
        batch, directions = x.shape[1], 1 + (layer.direction == "Both")
        for state, width in zip(states, (layer.projection or layer.units, layer.units)):
            state = np.zeros((directions, 1, width), x.dtype) if state is None else state
            if not isinstance(state, Variable) and state.shape[1:2] == (1,):
                state = broadcast(builder, state, (batch, 1))
            inputs.append(swapped(state))
    if lengths is not None and not _is_whole(lengths, x.shape[0]):
        inputs.append(builder.variable(lengths))
    dtypes = [x.dtype] * (2 + (layer.mode == "LSTM"))
    return [*map(swapped, builder.add_several(layer, *inputs, dtypes=dtypes))]


def _had_batch_first(builder: Builder, x: Variable) -> bool:
    """An exporter merges a module's own transpose with one before it, under the module's name."""
    axes = x.layer.axes if isinstance(x.layer, L.TransposeLayer) else ()
    return axes == _SWAP or (axes == (2, 0, 1) and x.module == builder.module)


def _constant_behind(x: Operand) -> Operand:
    """The constant whose elements x repeats or selects, if it has one."""
    while isinstance(x, Variable) and isinstance(x.layer, _MOVING):
        x = x.inputs[0]
    return (
        x.layer.value.array
        if isinstance(x, Variable) and isinstance(x.layer, L.ConstantLayer)
        else x
    )


def _is_zero(state: Operand | None) -> bool:
    source = None if state is None else _constant_behind(state)
    return source is None or (isinstance(source, np.ndarray) and not source.any())


def _is_whole(lengths: Operand, steps: dims.Length) -> bool:
    source = _constant_behind(lengths)
    if isinstance(source, Variable):
        return False
    return all(dims.known_equal(n, steps) for n in elements_of(source).flat)


def torch_recurrent(
    builder: Builder,
    mode: Kind,
    x: Operand,
    states: Sequence[Operand],
    weights: Sequence[Array],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
    *,
    activation: str = "Tanh",
    lengths: Operand | None = None,
) -> list[Operand]:
    """PyTorch's `torch.lstm`, `gru`, `rnn_tanh` and `rnn_relu`: the output, h_n and any c_n.

    `weights` is their flat list. Each array becomes a weight as it is, so it can keep its key.
    """
    suffixes, each = ["", "_reverse"][: 1 + bidirectional], len(weights) // layers
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_biases, "weight_hr"]
    keys = [name + suffix for suffix in suffixes for name in names[: each // len(suffixes)]]
    y, ends = transpose(builder, x, perm=_SWAP) if batch_first else x, []
    for i in range(layers):
        fields: dict[str, Any] = dict(zip(keys, weights[i * each :]))
        fields |= {
            "mode": mode,
            "units": len(fields["weight_ih"]) // GATES[mode],
            "direction": "Both" if bidirectional else "Forward",
            "activation": activation,
            "projection": len(fields.get("weight_hr", ())) or None,
        }
        own = L.SliceLayer(axis=0, start=i * len(suffixes), stop=(i + 1) * len(suffixes))
        first = [builder.add(own, builder.variable(h)) if layers > 1 else h for h in states]
        y, *last = recurrent(builder, fields, y, first, lengths)
        ends.append(last)
    y = transpose(builder, y, perm=_SWAP) if batch_first else y
    return [y, *(concat(builder, *parts, axis=0) for parts in zip(*ends))]


# ONNX's operators


@operator("LSTM")
def lstm(
    builder: Builder,
    x: Operand,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Operand | None = None,
    hidden: Operand | None = None,
    cell: Operand | None = None,
    peepholes: Array | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: Literal[0, 1] = 0,
) -> list[Operand]:
    own = {"clip": clip, "coupled": bool(input_forget), "peepholes": peepholes is not None}
    weights = _weights(builder, "LSTM", hidden_size, direction, w, r, b, peepholes)
    functions = _activations("LSTM", activations, activation_alpha, activation_beta)
    return _node(builder, own, weights, functions, layout, x, [hidden, cell], lengths)


@operator("GRU")
def gru(
    builder: Builder,
    x: Operand,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Operand | None = None,
    hidden: Operand | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
) -> list[Operand]:
    own = {"clip": clip, "reset_after": bool(linear_before_reset)}
    weights = _weights(builder, "GRU", hidden_size, direction, w, r, b)
    functions = _activations("GRU", activations, activation_alpha, activation_beta)
    return _node(builder, own, weights, functions, layout, x, [hidden], lengths)


@operator("RNN")
def rnn(
    builder: Builder,
    x: Operand,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Operand | None = None,
    hidden: Operand | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    layout: Literal[0, 1] = 0,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> list[Operand]:
    weights = _weights(builder, "RNN", hidden_size, direction, w, r, b)
    functions = _activations("RNN", activations, activation_alpha, activation_beta)
    return _node(builder, {"clip": clip}, weights, functions, layout, x, [hidden], lengths)


def _node(
    builder: Builder,
    settings: dict[str, Any],
    weights: list[dict[str, Any]],
    activations: list[dict[str, Any]],
    layout: int,
    x: Operand,
    states: Sequence[Operand | None],
    lengths: Operand | None,
) -> list[Operand]:
    """Y and the last states. `weights` and `activations` have the fields of each direction."""

    def swapped(y: Operand) -> Operand:
        return transpose(builder, y, perm=_SWAP) if layout else y

    x, states = swapped(x), [None if state is None else swapped(state) for state in states]
    if 0 < len(activations) < len(weights):
        raise FormatError("needs activations for both directions")
    functions = activations[: len(weights)] or [{}]
    if functions[0] == functions[-1]:
        y, *last = recurrent(builder, settings | _both(weights) | functions[0], x, states, lengths)
    else:  # a layer has the same activations in both directions, so it takes two
        halves = []
        for i, (own, more) in enumerate(zip(weights, functions)):
            half = L.SliceLayer(axis=0, start=i, stop=i + 1)
            first = [None if h is None else builder.add(half, builder.variable(h)) for h in states]
            halves.append(recurrent(builder, settings | own | more, x, first, lengths))
        y, *last = (
            concat(builder, *pair, axis=0 if i else 2) for i, pair in enumerate(zip(*halves))
        )
    y = reshaped(builder, y, (*y.shape[:2], len(weights), weights[0]["units"]))
    return [
        transpose(builder, y, perm=(1, 0, 2, 3) if layout else (0, 2, 1, 3)),
        *map(swapped, last),
    ]


def _both(directions: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields of one layer that has these directions."""
    if not directions[1:]:
        return directions[0]
    reverse = {f"{k}_reverse": w for k, w in directions[1].items() if isinstance(w, np.ndarray)}
    return directions[0] | reverse | {"direction": "Both"}


def _weights(
    builder: Builder,
    mode: Kind,
    units: int | None,
    direction: Direction,
    w: Array,
    r: Array,
    b: Array | None,
    peepholes: Array | None = None,
) -> list[dict[str, Any]]:
    """For each direction, the fields of a layer with its weights in our order of gates."""
    way = ours(DIRECTIONS)[direction]
    ways, units = ["Forward", "Reverse"] if way == "Both" else [way], units or r.shape[-1]
    rows = GATES[mode] * units
    shapes = (rows, w.shape[-1]), (rows, units), (2 * rows,), (3 * units,)
    for name, array, shape in zip("WRBP", (w, r, b, peepholes), shapes):
        if array is not None and array.shape != (needed := (len(ways), *shape)):
            raise FormatError(f"needs {name} of shape {list(needed)}, got {list(array.shape)}")
    given = {"weight_ih": w, "weight_hh": r}
    given |= {} if b is None else {"bias_ih": b[:, :rows], "bias_hh": b[:, rows:]}
    given |= {} if peepholes is None else {"peephole": peepholes}
    frozen = not (builder.is_learnt(w) or builder.is_learnt(r))
    return [
        {"mode": mode, "units": units, "direction": way, "frozen": frozen}
        | {
            name: builder.reordered(
                array[i],
                np.argsort(PEEPHOLE_ORDER if name == "peephole" else GATE_ORDERS[mode]).tolist(),
            )
            for name, array in given.items()
        }
        for i, way in enumerate(ways)
    ]


def _activations(
    mode: Kind, names: Sequence[bytes], alphas: Sequence[float], betas: Sequence[float]
) -> list[dict[str, Any]]:
    """Each direction's activation fields. Each function takes the next numbers that it needs."""
    known = {name.lower(): (own, settings) for own, (name, settings) in CELL_ACTIVATIONS.items()}
    numbers, fields, found = (
        {"alpha": iter(alphas), "beta": iter(betas)},
        _ACTIVATION_FIELDS[mode],
        [],
    )
    if len(names) % len(fields):
        raise FormatError(f"needs {len(fields)} activations for each direction, got {len(names)}")
    for name in (each.decode(errors="replace") for each in names):
        if name.lower() not in known:
            raise FormatError(f"the activation {name!r:.40} is not supported")
        own, settings = known[name.lower()]
        given = {}
        for field, (attribute, default) in settings.items():
            if (value := next(numbers[attribute], None)) is None and own == "Linear":
                raise FormatError(f"the activation Affine needs an activation_{attribute}")
            given[field] = default if value is None else number(np.float32(value))
        found.append(L.ActivationLayer.model_validate({"mode": own, **given}) if given else own)
    return [dict(zip(fields, found[i:])) for i in range(0, len(found), len(fields))]
