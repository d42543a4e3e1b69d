"""Matrix products, reductions, softmax and the normalisations."""

from math import prod

import numpy as np

from layerbook.dims import known_equal
from layerbook.layers import BatchNormalizationLayer
from layerbook.ops.attention import Attention, Span
from layerbook.ops.elementwise import full
from layerbook.ops.graph import Value
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import Transpose, reshape, transpose
from layerbook.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    LocalResponseNormalization,
)
from layerbook.ops.reduction import Reduce, Softmax
from layerbook.ops.types import FLOAT
from layerbook.serialization.building.vocabulary import REDUCTIONS
from layerbook.serialization.onnx.writing.elementwise import in_type, working_type
from layerbook.serialization.onnx.writing.lengths import is_symbolic
from layerbook.serialization.onnx.writing.writer import Writer, writes


@writes(MatMul)
def matmul(w: Writer, op: MatMul, y: Value, a: Value, b: Value) -> str:
    if a.ndim == b.ndim == 2 and w.is_folded(b) and isinstance(b.op, Transpose):
        return w.node("Gemm", a, b.inputs[0], transB=1)
    return w.node("MatMul", a, b)


@writes(Attention)
def attention(w: Writer, op: Attention, y: Value, *inputs: Value) -> str:
    """Its own operator came after our opset. This is how PyTorch spells it out."""
    given = op.operands(*inputs)
    scores = op.scores(given, *(Span(0, x.shape[-2]) for x in inputs[:2]))
    shares = w.node("Softmax", scores, axis=-1)
    if op.masked or op.biased:  # a query with no key to attend to
        shares = w.node("Where", w.node("IsNaN", shares), w.constant(0, y.dtype), shares)
    return w.node("MatMul", shares, given.value)


@writes(Reduce)
def reduce(w: Writer, op: Reduce, y: Value, x: Value) -> str:
    if op.mode == "Avg" and x.dtype == FLOAT and (x.ndim, op.axes) in ((3, (2,)), (4, (2, 3))):
        return w.node("GlobalAveragePool", x)
    dtype = working_type(x.dtype, op.mode)
    handle = w.node(REDUCTIONS[op.mode], in_type(w, x, dtype), w.constant(op.axes))
    return handle if dtype == y.dtype else w.cast(handle, y.dtype)


@writes(Softmax)
def softmax(w: Writer, op: Softmax, y: Value, x: Value) -> str | None:
    if len(op.axes) != 1:
        return None
    return w.node("LogSoftmax" if op.log else "Softmax", x, axis=op.axes[0])


# The normalisations' attributes are float32, so in Double they are expanded.


@writes(BatchNormalization)
def batch_normalization(w: Writer, op: BatchNormalization, y: Value, *inputs: Value) -> str | None:
    if y.dtype != FLOAT:
        return None
    momentum = 1.0 - w.layer.momentum if isinstance(w.layer, BatchNormalizationLayer) else None
    return w.node("BatchNormalization", *inputs, epsilon=op.epsilon, momentum=momentum)


@writes(LayerNormalization)
def layer_normalization(
    w: Writer, op: LayerNormalization, y: Value, x: Value, *weights: Value
) -> str | None:
    shape = tuple(x.shape[axis] for axis in op.axes)
    if y.dtype != FLOAT or (not weights and is_symbolic(shape)):
        return None
    # The operator normalises the last axes.
    order = [*(axis for axis in range(x.ndim) if axis not in op.axes), *op.axes]
    inputs = transpose(x, order), *(weights or [full(shape, 1, x.dtype)])
    handle = w.node("LayerNormalization", *inputs, axis=-len(op.axes), epsilon=op.epsilon)
    if order == sorted(order):
        return handle
    return w.node("Transpose", handle, perm=np.argsort(order).tolist())


@writes(GroupNormalization)
def group_normalization(
    w: Writer, op: GroupNormalization, y: Value, x: Value, *weights: Value
) -> str | None:
    """Its own operator came after our opset, so groups are instances, as PyTorch writes them."""
    if y.dtype != FLOAT or is_symbolic(op.groups):
        return None
    neutral = [full((op.groups,), number, x.dtype) for number in (1, 0)]
    if x.ndim > 2 and known_equal(op.groups, x.shape[1]):
        affine = *weights, *neutral[len(weights) :]
        return w.node("InstanceNormalization", x, *affine, epsilon=op.epsilon)
    grouped = reshape(x, (x.shape[0], op.groups, x.shape[1] // op.groups * prod(x.shape[2:])))
    handle = w.node("InstanceNormalization", grouped, *neutral, epsilon=op.epsilon)
    handle = w.node("Reshape", handle, w.node("Shape", x))
    for kind, weight in zip(("Mul", "Add"), weights):
        handle = w.node(kind, handle, reshape(weight, (x.shape[1], *[1] * (x.ndim - 2))))
    return handle


@writes(LocalResponseNormalization)
def local_response_normalization(
    w: Writer, op: LocalResponseNormalization, y: Value, x: Value
) -> str | None:
    is_usual = x.ndim == 4 and op.window % 2 and min(op.scale, op.exponent) > 0
    if y.dtype != FLOAT or not is_usual:  # ONNX Runtime takes no other
        return None
    return w.node("LRN", x, size=op.window, alpha=op.scale, beta=op.exponent, bias=op.offset)
