"""Attention and rotary positions."""

from math import isclose
from typing import Any

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.types import BOOL
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped, transpose, unsqueezed
from layerbook.serialization.building.operators.slicing import gather
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable, is_fixed


def attended(
    builder: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    bias: Operand | None = None,
    scale: float | None = None,
    **fields: Any,
) -> Variable:
    """Attention on inputs of shape (..., heads, tokens, width), with AttentionLayer's fields.

    A mask is true for what is attended to. One of floats is a bias, as in PyTorch and ONNX.
    """
    if mask is not None and mask.dtype != BOOL and bias is None:
        mask, bias = None, mask
    layer = L.AttentionLayer(
        mode="Separate",
        heads=None,
        mask=None if mask is None else "Pairs",
        bias=bias is not None,
        scale=stated_scale(scale, query.shape[-1]),
        **fields,
    )
    inputs = (builder.variable(x) for x in (query, key, value, mask, bias) if x is not None)
    return builder.append(layer, tuple(inputs), value.dtype)


def stated_scale(scale: float | None, width: dims.Length) -> float | None:
    """None for the usual scale, which exporters round to float32 or split into two roots."""
    is_usual = scale and is_fixed(width) and width and isclose(scale, width**-0.5, rel_tol=3e-7)
    return None if is_usual else scale


def split_heads(builder: Builder, x: Operand, heads: int) -> Operand:
    """(..., tokens, heads * width) as (..., heads, tokens, width)."""
    return _swapped(builder, reshaped(builder, x, (*x.shape[:-1], heads, x.shape[-1] // heads)))


def joined_heads(builder: Builder, x: Operand) -> Operand:
    y = _swapped(builder, x)
    return reshaped(builder, y, (*y.shape[:-2], y.shape[-2] * y.shape[-1]))


def _swapped(builder: Builder, x: Operand) -> Operand:
    return transpose(builder, x, perm=[*range(x.ndim - 3), x.ndim - 2, x.ndim - 3, x.ndim - 1])


@operator("Attention")
def attention(
    builder: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    lengths: Operand | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    output_count: int,
) -> Operand:
    has_cache = any(x is not None for x in (past_key, past_value, lengths))
    is_short = mask is not None and not dims.known_equal(mask.shape[-1], key.shape[-2])
    if has_cache or is_short or output_count > 1 or max(left_window_size, right_window_size) >= 0:
        raise FormatError("a cache, a window and further outputs are not supported")
    if is_joined := query.ndim == 3:
        if not q_num_heads or not kv_num_heads:
            raise FormatError("inputs of rank 3 need q_num_heads and kv_num_heads")
        query = split_heads(builder, query, q_num_heads)
        key, value = (split_heads(builder, x, kv_num_heads) for x in (key, value))
    cap = softcap if softcap > 0 else None
    y = attended(builder, query, key, value, mask, causal=bool(is_causal), scale=scale, cap=cap)
    y = builder.cast(y, query.dtype)
    return joined_heads(builder, y) if is_joined else y


@operator("RotaryEmbedding")
def rotary_embedding(
    builder: Builder,
    x: Variable,
    cos: Operand,
    sin: Operand,
    positions: Operand | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Operand:
    if x.ndim == 3 and not num_heads:
        raise FormatError("an input of rank 3 needs num_heads")
    heads = split_heads(builder, x, num_heads) if x.ndim == 3 else x
    if not dims.expect_equal(2 * cos.shape[-1], rotary_embedding_dim or heads.shape[-1]):
        raise FormatError(f"it has {cos.shape[-1]} cosines, and needs one for each rotated pair")
    tables = [t if positions is None else gather(builder, t, positions) for t in (cos, sin)]
    inputs = heads, *(unsqueezed(builder, table, [-3]) for table in tables)
    layer = L.RotaryLayer(mode="Interleaved" if interleaved else "Halves")
    y = builder.add(layer, *map(builder.variable, inputs))
    return joined_heads(builder, y) if x.ndim == 3 else y
