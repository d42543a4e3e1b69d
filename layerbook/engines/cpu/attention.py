"""Attention one head at a time: a thread keeps a head's keys, values and scores in its cache."""

from functools import lru_cache
from math import prod

from layerbook.engines.cpu.slicing import EachSlice, Result
from layerbook.ops.attention import Attention
from layerbook.ops.graph import DType, Graph, Shape, Value, placeholder
from layerbook.ops.passes import deduplicated, expanded

_MOST_SCORES = 1 << 16  # in a block, which with its exponentials then takes half of a 1 MB cache
_LEAST_WORK = 1 << 14  # multiplications for one head; fewer are better done together


def by_head(value: Value, threads: int) -> Value | None:
    if not isinstance(op := value.op, Attention) or value.constant or not value.size:
        return None
    (*counts, queries, width), key = value.shape, value.inputs[1]
    heads, work = prod(counts), queries * key.shape[-2] * (key.shape[-1] + width)
    is_even = heads % threads == 0 or heads > threads
    if len(counts) > 3 or not counts or not is_even or work < _LEAST_WORK:
        return None
    kinds = tuple(((1,) * len(counts) + x.shape[-2:], x.dtype) for x in value.inputs)
    each = EachSlice(_one_head(op, kinds), tuple(counts), is_one_layer=True)
    return Result(0)(each(*value.inputs))


@lru_cache(64)  # so that the layers of a model share one plan
def _one_head(op: Attention, kinds: tuple[tuple[Shape, DType], ...]) -> Graph:
    inputs = tuple(placeholder(*kind) for kind in kinds)
    return deduplicated(expanded(Graph(inputs, (op.in_blocks(inputs, _MOST_SCORES),))))
