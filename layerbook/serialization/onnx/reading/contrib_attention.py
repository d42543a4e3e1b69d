"""The attention that ONNX Runtime's optimiser writes, around ONNX's own Attention operator."""

from collections.abc import Sequence
from typing import Literal

import onnx

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.serialization.onnx.reading.contrib import contributed
from layerbook.serialization.onnx.reading.definitions import Body


@contributed("Attention")
def self_attention(
    op: Body,
    x: str,
    weight: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    score_bias: str = "",
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> list[str]:
    """With the three projections, whose weights lie side by side."""
    sizes = qkv_hidden_sizes or [op.inputs[weight].shape[1] // 3] * 3
    parts = zip(_columns(op, weight, sizes), _columns(op, bias, sizes))
    query, *own = (_heads(op, op.plus(op("MatMul", x, w), b), num_heads) for w, b in parts)
    key, value = (_after(op, past and op("Gather", past, i), each) for i, each in enumerate(own))
    biases = [score_bias, mask and _padding(op, x, key, mask, mask_filter_value)]
    y = _attended(op, x, [query, key, value], biases, scale, bool(unidirectional), bool(past))
    return [y, op("Concat", *(op("Unsqueeze", each, [0]) for each in (key, value)), axis=0)]


@contributed("MultiHeadAttention")
def multi_head_attention(
    op: Body,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    score_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[str]:
    if not value or op.inputs[query].ndim != 3:
        raise FormatError("queries, keys and values that are packed together are not supported")
    x, given = op.inputs[query], [query, key, value]
    if unidirectional and not dims.expect_equal(x.shape[1], op.inputs[key].shape[-2]):
        raise FormatError("it is supported in one direction only with a key for each query")
    biases = _columns(op, bias, [x.shape[2], x.shape[2], 2**31])
    heads = [
        each if op.inputs[each].ndim == 4 else _heads(op, op.plus(each, own), num_heads)
        for each, own in zip(given, biases)  # those that come in heads have had their bias
    ]
    heads[1:] = _after(op, past_key, heads[1]), _after(op, past_value, heads[2])
    biases = [score_bias, mask and _padding(op, query, heads[1], mask, mask_filter_value)]
    y = _attended(op, query, heads, biases, scale, bool(unidirectional), bool(past_key))
    return [y, *heads[1:]]


def _columns(op: Body, x: str, sizes: Sequence[int]) -> list[str]:
    """The parts of a last axis that belong to queries, keys and values."""
    ends = [sum(sizes[:count]) for count in range(4)]
    return [x and op("Slice", x, [ends[i]], [ends[i + 1]], [-1]) for i in range(3)]


def _heads(op: Body, x: str, heads: int) -> str:
    return op("Transpose", op("Reshape", x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _after(op: Body, past: str, x: str) -> str:
    return op("Concat", past, x, axis=2) if past else x


def _tokens(op: Body, heads: str) -> str:
    return op("Gather", op("Shape", heads), 2)


def _padding(op: Body, x: str, key: str, mask: str, penalty: float) -> str:
    """What is added to scores. It is finite, so a query with no key to attend to takes them all."""
    shape = op.inputs[mask].shape
    if len(shape) == 1:  # where each sample's keys end, and then perhaps where they start
        rows = 1 + dims.known_equal(shape[0], 2 * op.inputs[x].shape[0])
        bounds = op("Reshape", mask, op("Concat", [rows], op("Shape", x, end=1), [1, 1, 1], axis=0))
        bounds = op("Cast", bounds, to=onnx.TensorProto.INT64)
        positions = op("Range", 0, _tokens(op, key), 1)
        kept = op("Less", positions, op("Gather", bounds, 0))
        if rows == 2:
            kept = op("And", kept, op("GreaterOrEqual", positions, op("Gather", bounds, 1)))
    elif len(shape) in (2, 3):
        kept = op("Unsqueeze", op("Greater", mask, op.like(mask, 0)), [1, 2][: 4 - len(shape)])
    else:
        raise FormatError(f"a mask of rank {len(shape)} is not supported")
    return op("Where", kept, op.like(x, 0), op.like(x, penalty))


def _attended(
    op: Body,
    x: str,
    heads: Sequence[str],
    biases: list[str],
    scale: float,
    causal: bool,
    has_past: bool,
) -> str:
    if causal and has_past:  # the queries then line up with the last keys, and not the first
        queries, keys = (_tokens(op, each) for each in heads[:2])
        latest = op("Unsqueeze", op("Range", op("Sub", keys, queries), keys, 1), [1])
        is_seen = op("LessOrEqual", op("Range", 0, keys, 1), latest)
        biases = [*biases, op("Where", is_seen, op.like(x, 0), op.like(x, float("-inf")))]
    bias = op.plus(*filter(None, biases)) if any(biases) else ""
    y = op("Attention", *heads, bias, is_causal=int(causal and not has_past), scale=scale or None)
    return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
