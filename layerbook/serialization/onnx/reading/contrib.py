"""The operators that ONNX Runtime's optimiser writes, each as the standard nodes that it fused."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx

from layerbook.errors import FormatError
from layerbook.serialization.onnx.reading.definitions import Body, definition
from layerbook.serialization.onnx.reading.graphs import shown

contributed = partial(definition, domain="com.microsoft")

# Products with an activation

_ACTIVATIONS = {
    "Relu": (), "Tanh": (), "Sigmoid": (), "Softplus": (), "Softsign": (), "HardSwish": (),
    "LeakyRelu": ("alpha",), "Elu": ("alpha",), "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"),
}  # fmt: skip


def _settings_of(activation: bytes) -> Sequence[str]:
    if (name := activation.decode(errors="replace")) not in _ACTIVATIONS:
        raise FormatError(f"activation {shown(name)} is not supported")
    return _ACTIVATIONS[name]


@contributed("FusedConv")
def fused_convolution(
    op: Body,
    x: str,
    weight: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: bytes = b"",
    activation_params: Sequence[float] = (),
    auto_pad: bytes | None = None,
    dilations: Sequence[int] | None = None,
    group: int | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> str:
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    y = op.plus(op("Conv", x, weight, bias, auto_pad=auto_pad, group=group, **window), residual)
    if activation == b"Clip":
        low, high = activation_params
        return op("Clip", y, op.like(x, low), op.like(x, high))
    if not activation:
        return y
    settings = dict(zip(_settings_of(activation), activation_params))
    return op(activation.decode(), y, **settings)


@contributed("FusedGemm")
def fused_gemm(
    op: Body,
    a: str,
    b: str,
    c: str = "",
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: bytes = b"",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> str:
    y = op("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if not activation:
        return y
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return op(
        activation.decode(errors="replace"), y, **{n: given[n] for n in _settings_of(activation)}
    )


@contributed("FusedMatMul")
def fused_matmul(
    op: Body,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def arranged(x: str, transposed: int, rows_first: int) -> str:
        if (rank := op.inputs[x].ndim) < 2 or not (transposed or rows_first):
            return x
        *batch, rows, columns = [*range(1, rank - 1), 0, rank - 1] if rows_first else range(rank)
        matrix = (columns, rows) if transposed else (rows, columns)
        return op("Transpose", x, perm=[*batch, *matrix])

    y = op("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else op("Mul", y, op.like(a, alpha))


# Activations


@contributed("Gelu")
def gelu(op: Body, x: str) -> str:
    return op("Gelu", x)


@contributed("BiasGelu")
def bias_gelu(op: Body, x: str, bias: str) -> str:
    return op("Gelu", op.plus(x, bias))


@contributed("FastGelu")
def fast_gelu(op: Body, x: str, bias: str = "") -> str:
    return op("Gelu", op.plus(x, bias), approximate="tanh")


@contributed("QuickGelu")
def quick_gelu(op: Body, x: str, *, alpha: float = 1.702) -> str:
    return op("Mul", x, op("Sigmoid", op("Mul", x, op.like(x, alpha))))


# Normalisation


@contributed("SimplifiedLayerNormalization", domain="")  # although ONNX has no such operator
def simplified_normalization(
    op: Body, x: str, weight: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    return op("RMSNormalization", x, weight, axis=axis, epsilon=epsilon)


@contributed("LayerNormalization", domain="")  # in the opsets from before ONNX had it
def normalization(
    op: Body,
    x: str,
    weight: str,
    shift: str = "",
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> str:
    return op("LayerNormalization", x, weight, shift, axis=axis, epsilon=epsilon)


@contributed("SkipLayerNormalization")
def skip_normalization(
    op: Body,
    x: str,
    skip: str,
    weight: str,
    shift: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> list[str]:
    total = op.plus(x, bias, skip)
    return [op("LayerNormalization", total, weight, shift, epsilon=epsilon), "", "", total]


@contributed("SkipSimplifiedLayerNormalization")
def skip_simplified_normalization(
    op: Body, x: str, skip: str, weight: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = op.plus(x, bias, skip)
    return [op("RMSNormalization", total, weight, epsilon=epsilon), "", "", total]


@contributed("EmbedLayerNormalization")
def embedding_normalization(
    op: Body,
    ids: str,
    segment_ids: str,
    words: str,
    positions: str,
    segments: str,
    weight: str,
    shift: str,
    mask: str = "",
    position_ids: str = "",
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[str]:
    position_ids = position_ids or op("Range", 0, op("Gather", op("Shape", ids), 1), 1)
    total = op.plus(
        op("Gather", words, ids),
        op("Gather", positions, position_ids),
        segment_ids and op("Gather", segments, segment_ids),
    )
    lengths = op("Expand", np.int32(0), op("Shape", ids, end=1))
    if mask:
        kept = op("Cast", op("Equal", mask, op.like(mask, 1)), to=onnx.TensorProto.INT32)
        lengths = op("ReduceSum", kept, [1], keepdims=0)
    return [op("LayerNormalization", total, weight, shift, epsilon=epsilon), lengths, total]
