"""Convolution and transposed convolution."""

import numpy as np

from layerbook.ops.graph import Array, Value
from layerbook.ops.linear import Convolution, TransposedConvolution
from layerbook.ops.types import DOUBLE, FLOAT
from layerbook.serialization.onnx.writing.elementwise import require_float
from layerbook.serialization.onnx.writing.padding import flat, padded
from layerbook.serialization.onnx.writing.windows import geometry, margins, padding_attribute, taps
from layerbook.serialization.onnx.writing.writer import Writer, computed, writes


@writes(Convolution)
def convolution(w: Writer, op: Convolution, y: Value, x: Value, weight: Value) -> str:
    padding = padding_attribute(op.windows) if y.dtype == FLOAT else None
    amounts = {} if padding else dict(enumerate(map(margins, op.windows), 2))
    data = padded(w, w.handle(x), x.ndim, amounts)
    if y.dtype == DOUBLE and w.is_folded(weight):
        return _as_products(w, op, data, computed(weight))
    require_float(w, y, "Conv")
    return w.node("Conv", data, weight, group=op.groups, **geometry(op.windows), **padding or {})


def _as_products(w: Writer, op: Convolution, data: str, weight: Array) -> str:
    """Im2col. ONNX Runtime has no Conv in double precision, but it has MatMul."""
    rank, channels, results = weight.ndim, weight.shape[1], []
    last = w.node("Transpose", data, perm=[0, *range(2, rank), 1])
    for group, filters in enumerate(np.split(weight, op.groups)):
        own = group * channels, (group + 1) * channels, 1
        parts = [w.sliced(last, {-1: own}) if op.groups > 1 else last]
        for axis, windows in enumerate(op.windows, 1):
            parts = [tap for part in parts for tap in taps(w, part, axis, windows)]
        matrix = np.moveaxis(filters, (0, 1), (-1, -2)).reshape(-1, len(filters))
        patches = w.node("Concat", *parts, axis=-1)
        results.append(w.node("MatMul", patches, w.constant(matrix, DOUBLE)))
    joined = w.node("Concat", *results, axis=-1) if op.groups > 1 else results[0]
    return w.node("Transpose", joined, perm=[0, rank - 1, *range(1, rank - 1)])


@writes(TransposedConvolution)
def transposed_convolution(
    w: Writer, op: TransposedConvolution, y: Value, x: Value, weight: Value
) -> str:
    require_float(w, y, "ConvTranspose")
    pads, extras = [], []
    for axis in op.forward.windows:
        after = int((axis.count - 1) * axis.stride + axis.span - axis.before - axis.length)
        if -after >= axis.stride:
            raise w.refusal("its output_padding must be less than its stride")
        pads.append((int(axis.before), max(after, 0)))
        extras.append(max(-after, 0))
    placement = {"pads": flat(pads), "output_padding": extras, **geometry(op.forward.windows)}
    return w.node("ConvTranspose", x, weight, group=op.forward.groups, **placement)
