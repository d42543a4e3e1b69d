"""Pooling and unpooling: as ONNX's operators where those fit, and else one tap at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np

from layerbook.dims import UndecidedError, known_equal
from layerbook.ops.graph import Array, Value
from layerbook.ops.pooling import SCALED_MODES, ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.types import BOOL, DOUBLE, FLOAT, DType
from layerbook.ops.windows import Sliding, Windows
from layerbook.serialization.onnx.writing.elementwise import require_float
from layerbook.serialization.onnx.writing.lengths import is_symbolic
from layerbook.serialization.onnx.writing.padding import flat, padded
from layerbook.serialization.onnx.writing.windows import (
    geometry,
    is_ceil,
    margins,
    padding_attribute,
    taps,
)
from layerbook.serialization.onnx.writing.writer import Writer, computed, writes


@writes(Pool)
def pool(w: Writer, op: Pool, y: Value, x: Value) -> str | None:
    if op.whole and op.mode == "Max" and y.dtype == FLOAT:
        return w.node("GlobalMaxPool", x)
    if op.whole or op.mode in SCALED_MODES:
        return None
    if handle := _operator(w, op.mode, op.windows, x):
        return handle
    pooled = _by_taps(w, op.mode, op.windows, x, w.handle(x))
    return w.node("Div", pooled, _divisors(w, op.windows, x)) if op.mode == "Avg" else pooled


def _operator(w: Writer, mode: str, windows: Sequence[Any], x: Value) -> str | None:
    is_regular = all(isinstance(axis, Sliding) for axis in windows)
    if not is_regular or mode == "MaxAbs" or (x.dtype == DOUBLE and mode != "Max"):
        return None
    if (padding := padding_attribute(windows)) is None:
        return None
    counted = windows[0].count_padding
    if any(map(is_ceil, windows)) and mode != "Sum":
        if all(map(_suits_ceil_mode, windows)):
            pads = flat([(int(axis.before), int(axis.after)) for axis in windows])
            padding = {"pads": pads, "ceil_mode": 1}
        elif counted:
            return None
    if any(n >= axis.size for n, axis in zip(padding.get("pads", ()), [*windows] * 2)):
        return None  # ONNX Runtime refuses that
    if mode == "Max":
        return w.node("MaxPool", x, **geometry(windows), **padding)
    counting = int(counted or mode == "Sum")
    mean = w.node("AveragePool", x, count_include_pad=counting, **geometry(windows), **padding)
    size = prod(axis.size for axis in windows)
    return mean if mode == "Avg" else w.node("Mul", mean, w.constant(size, x.dtype))


def _suits_ceil_mode(axis: Sliding) -> bool:
    """Runtimes differ on whether a window may start past the data, so none must be able to."""
    slack = axis.length + axis.before + axis.after - axis.span
    rounds_up = known_equal(axis.count, -(-slack // axis.stride) + 1)
    return rounds_up and not is_symbolic(axis.after) and axis.after + axis.stride <= axis.span


def _by_taps(w: Writer, mode: str, windows: Sequence[Windows], x: Value, handle: str) -> str:
    """Pool one axis at a time, from the last, so that of equal values the first in a row wins.

    `handle` is a tensor of x's rank and type.
    """
    fill = w.constant(-inf if mode == "Max" else 0, x.dtype)
    combine = partial(w.node, "Max" if mode == "Max" else "Add")
    for axis, each in reversed(list(enumerate(windows, 2))):
        if isinstance(each, Sliding):
            parts = taps(w, padded(w, handle, x.ndim, {axis: margins(each)}, fill), axis, each)
        else:
            parts = list(_gathered(w, handle, axis, each, x, fill))
        handle = reduce(partial(_larger, w) if mode == "MaxAbs" else combine, parts)
    return handle


def _larger(w: Writer, a: str, b: str) -> str:
    return w.node("Where", w.node("Greater", w.node("Abs", b), w.node("Abs", a)), b, a)


def _gathered(
    w: Writer, handle: str, axis: int, windows: Windows, x: Value, fill: str
) -> Iterator[str]:
    """For each t, element t of every window, weighted."""

    def table(values: Array, dtype: DType) -> str:
        return w.constant(values.reshape(-1, *[1] * (x.ndim - 1 - axis)), dtype)

    if is_symbolic(windows):
        raise UndecidedError("its windows depend on a free length")
    first, sizes, step, weights = windows.runs()
    for t in range(max(sizes.max(), 1)):
        real = t < sizes
        tap = w.node("Gather", handle, w.constant(np.where(real, first + t * step, 0)), axis=axis)
        if weights is not None:
            tap = w.node("Mul", tap, table(weights[:, t], x.dtype))
        yield tap if real.all() else w.node("Where", table(real, BOOL), tap, fill)


def _divisors(w: Writer, windows: Sequence[Any], x: Value) -> str:
    """What an average divides each window's sum by."""
    if all(map(_is_never_cut, windows)):
        return w.constant(prod(axis.size for axis in windows), x.dtype)
    if not is_symbolic(windows):
        return w.constant(reduce(np.multiply.outer, (a.divisors() for a in windows)), x.dtype)
    ones = w.node("Pow", x, w.constant(0, x.dtype))
    if windows[0].count_padding:
        amounts = {i: (axis.before, axis.after) for i, axis in enumerate(windows, 2)}
        ones = padded(w, ones, x.ndim, amounts, w.constant(1, x.dtype))
        windows = [
            replace(a, length=a.length + a.before + a.after, before=0, after=0) for a in windows
        ]
    return _by_taps(w, "Sum", windows, x, ones)


def _is_never_cut(axis: Windows) -> bool:
    if not isinstance(axis, Sliding) or is_ceil(axis):
        return False
    return axis.count_padding or known_equal(axis.before + axis.after, 0)


@writes(ArgPool)
def arg_pool(w: Writer, op: ArgPool, y: Value, x: Value, *draws: Value) -> str | None:
    if op.mode != "Max" or all(axis.whole for axis in op.windows):
        return None
    if (pooled := _operator(w, "Max", op.windows, x)) is None:
        return None
    # ONNX numbers elements across the whole tensor.
    in_band = w.node("Mod", w.nodes.output(pooled, 1), w.vector([prod(x.shape[2:])]))
    return w.cast(in_band, y.dtype)


# These two write the search for maxima together with the op that uses its indices.


def max_unpool(w: Writer, op: ArgPool, source: Value, values: Value, overwrite: bool) -> str:
    require_float(w, values, "MaxUnpool")
    windows: Sequence[Any] = op.windows
    pooled = _operator(w, "Max", windows, source) if op.mode == "Max" else None
    if pooled is None or any(axis.stride < axis.span for axis in windows) > overwrite:
        raise w.refusal("it has no operator that puts values back from such windows")
    inputs = values, w.nodes.output(pooled, 1), w.node("Shape", source)
    return w.node("MaxUnpool", *inputs, **geometry(windows) | {"dilations": None})


def fractional(w: Writer, op: ArgPoolInRegions, x: Value, *starts: Value) -> str:
    channels, *spatial = map(int, x.shape[1:])
    corners, offsets = op.places(tuple(spatial), [computed(each) for each in starts])
    corners = (corners[0].T + np.arange(channels) * prod(spatial)).T
    flattened = w.node("Flatten", x)
    parts = [w.node("Gather", flattened, w.constant(corners + n), axis=1) for n in offsets]
    return w.node("Max", *parts)
