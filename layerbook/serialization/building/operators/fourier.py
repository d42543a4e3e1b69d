"""Fourier transforms of a fixed length, as products with tables of sines and cosines.

A complex number is a last axis of two values, and a real one a last axis of one.
"""

import numpy as np

from layerbook.dims import Length, known_equal
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped, swapped, transpose
from layerbook.serialization.building.operators.products import matmul
from layerbook.serialization.building.operators.table import OPERATORS, operator
from layerbook.serialization.building.values import FIX_SIZE, Operand, Variable, axis_in, is_fixed


def _parts(x: Variable) -> int:
    if x.ndim < 2 or not any(known_equal(x.shape[-1], n) for n in (1, 2)):
        raise FormatError(f"needs signals with a last axis of 1 or 2, got shape {x.shape}")
    return int(x.shape[-1])


def _table(builder: Builder, length: Length, inputs: Length, outputs: Length, sign: int) -> Array:
    """What each part of each input adds to each part of each output: (inputs, 2, outputs, 2)."""
    if not is_fixed(length, inputs, outputs):
        raise FormatError(f"it is supported only for a fixed length; {FIX_SIZE}")
    if length < 1:
        raise FormatError(f"needs a length from 1, got {length}")
    builder.allow((inputs, 2, outputs, 2))
    angles = np.outer(np.arange(inputs), np.arange(outputs)) % length * (2 * np.pi / length)
    cos, sin = np.cos(angles), sign * np.sin(angles)
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)


@operator("DFT")
def fourier_transform(
    builder: Builder,
    x: Variable,
    size: Array | None = None,
    chosen: Array | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Operand:
    if axis is None:
        axis = chosen.item() if chosen is not None else -2 if builder.opset >= 20 else 1
    parts, along = _parts(x), axis_in(x.ndim, axis)
    if along == x.ndim - 1:
        raise FormatError("the last axis holds the parts of a number, so cannot be transformed")
    given, from_half = x.shape[along], inverse and onesided
    length = size.item() if size is not None else 2 * (given - 1) if from_half else given
    half = length // 2 + 1
    outputs = half if onesided and not inverse else length
    table = _table(builder, length, given, outputs, 1 if inverse else -1)[:, :parts]
    table[half if from_half else length :] = 0
    if from_half:  # every frequency but the first and the middle also stands for its mirror image
        table[1 : (length + 1) // 2] *= 2
        table = table[..., :1]
    matrix = (table / length if inverse else table).reshape(given * parts, -1).astype(x.dtype)
    order = [*(a for a in range(x.ndim - 1) if a != along), along, x.ndim - 1]
    signals = transpose(builder, x, perm=order)
    rows = signals.shape[:-2]
    y = matmul(builder, reshaped(builder, signals, (*rows, len(matrix))), matrix)
    y = reshaped(builder, y, (*rows, *table.shape[2:]))
    return transpose(builder, y, perm=np.argsort(order).tolist())


@operator("STFT")
def short_time_transform(
    builder: Builder,
    x: Variable,
    step: Array,
    window: Array | None = None,
    size: Array | None = None,
    *,
    onesided: int = 1,
) -> Operand:
    if x.ndim == 2:  # as PyTorch's exporters write real signals
        x = builder.variable(reshaped(builder, x, (*x.shape, 1)))
    length = size.item() if size is not None else x.shape[1] if window is None else len(window)
    outputs = length // 2 + 1 if onesided else length
    table = _table(builder, length, length, outputs, -1)[:, : _parts(x)]
    if window is not None:
        table = table * window.reshape(length, 1, 1, 1)
    filters = table.reshape(length, -1, 2 * outputs).T.astype(x.dtype)
    y = OPERATORS["Conv"](builder, swapped(builder, x), filters, strides=[step.item()])
    return reshaped(builder, swapped(builder, y), (x.shape[0], y.shape[2], outputs, 2))
