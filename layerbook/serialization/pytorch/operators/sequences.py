"""Attention and recurrence."""

from functools import partial
from typing import Any

import numpy as np

from layerbook.errors import FormatError
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.attention import attended
from layerbook.serialization.building.operators.movement import squeezed, unsqueezed
from layerbook.serialization.building.operators.recurrent import torch_recurrent
from layerbook.serialization.building.values import Operand
from layerbook.serialization.pytorch.operators.table import aten, stored


@aten("scaled_dot_product_attention")
def attention(
    builder: Builder, query: Operand, key: Operand, value: Operand, *rest: Any, scale: Any
) -> Operand:
    mask, dropout, causal = rest
    if dropout:
        raise FormatError("it drops values even in inference; pass dropout_p=0 unless training")
    rank = max(3, query.ndim, key.ndim, value.ndim)  # without heads, there is one
    q, k, v = (unsqueezed(builder, x, range(rank - x.ndim)) for x in (query, key, value))
    y = attended(builder, q, k, v, mask, causal=causal, scale=scale)
    return y if max(query.ndim, key.ndim, value.ndim) > 2 else squeezed(builder, y, [0])


def _recurrence(
    mode: Any, activation: str, builder: Builder, x: Operand, state: Any, given: Any, *rest: Any
) -> list[Operand]:
    has_biases, layers, dropout, training, bidirectional, batch_first = rest
    if training and dropout and layers > 1:
        raise FormatError("it drops values even in inference; export the module after eval()")
    weights = [stored(builder, each) for each in given]
    if not all(isinstance(each, np.ndarray) for each in weights):
        raise FormatError("its weights must be parameters, of which all or none are frozen")
    states = state if isinstance(state, list) else [state]
    settings = has_biases, layers, bidirectional, batch_first
    return torch_recurrent(builder, mode, x, states, weights, *settings, activation=activation)


def _cell(mode: Any, activation: str, builder: Builder, x: Operand, state: Any, *given: Any) -> Any:
    """A recurrence of one step."""

    def sequence(y: Operand) -> Operand:
        return unsqueezed(builder, y, [0])

    weights = [each for each in given if each is not None]
    states = [*map(sequence, state)] if isinstance(state, list) else sequence(state)
    settings = len(weights) > 2, 1, 0.0, False, False, False
    _, *last = _recurrence(mode, activation, builder, sequence(x), states, weights, *settings)
    return [squeezed(builder, y, [0]) for y in last]


for _name, _kind in {
    "lstm": ("LSTM", "Tanh"), "gru": ("GRU", "Tanh"), "rnn_tanh": ("RNN", "Tanh"),
    "rnn_relu": ("RNN", "ReLU"),
}.items():  # fmt: skip
    aten(f"{_name}.input")(partial(_recurrence, *_kind))
    aten(f"{_name}_cell")(partial(_cell, *_kind))
