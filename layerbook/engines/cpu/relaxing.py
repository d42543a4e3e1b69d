"""Half and Int8 on the CPU: what they allow is spent on faster products, not on rounding.

A Half layer takes its inputs and weights through float16, with a cast that says so. Here those
roundings go. The mark stays on weights, and lets their products use integers (`integers.py`).
"""

from collections import Counter

from layerbook.engines.cpu import target
from layerbook.engines.cpu.ops import Convolve, is_direct
from layerbook.ops.elementwise import Broadcast, Cast, Function, cast
from layerbook.ops.graph import FLOAT, HALF, Graph, Value, made_by, rebuilt
from layerbook.ops.linear import Convolution
from layerbook.ops.movement import Reshape, View, reshape


def relaxed(graph: Graph) -> Graph:
    if not any(type(x.op) is Cast for x in graph.values):
        return graph
    return graph.rewritten(_unmarked, Convolution).rewritten(_unrounded, Cast)


def _unmarked(y: Value) -> Value | None:
    """A depthwise convolution that autocast spares, as one of squares, must not be `narrowed`."""
    x, weight = y.inputs
    is_rounded = isinstance(x.op, Cast) and x.op.bits < 32
    if is_rounded or weight.shape[1] > 1 or needed_bits(weight) == 32:
        return None
    return y.op(x, Cast(FLOAT)(weight))


def _unrounded(value: Value) -> Value | None:
    if not isinstance(op := value.op, Cast) or op.bits == 32:
        return None
    x = value.inputs[0]
    source = x.inputs[0] if isinstance(x.op, Reshape) else x
    if source.op != Cast(HALF) or source.inputs[0].dtype.kind != "f":
        return None
    x = reshape(cast(source.inputs[0], FLOAT), x.shape)
    return op(x) if value.constant and value.shape else x


def needed_bits(weight: Value) -> int:
    """How many bits the operands of a product with this weight need to keep."""
    while weight.constant and isinstance(weight.op, View | Broadcast):
        weight = weight.inputs[0]
    return weight.op.bits if weight.constant and isinstance(weight.op, Cast) else 32


def narrowed(graph: Graph) -> Graph:
    """What a GEMM makes only for a depthwise convolution in Half is stored in float16.

    Such a value is the widest in its block, and the depthwise convolution waits for memory.
    """
    found = [y for y in graph.computed if _is_depthwise_in_half(y)]
    if not found or not target.CONVERTS_HALF:
        return graph
    reads = Counter([*graph.results, *(x for y in graph.computed for x in y.inputs)])
    chosen = {
        y.inputs[0]
        for y in found
        if _follows_gemm(x := y.inputs[0].inputs[0]) and reads[x] == reads[y.inputs[0]] == 1
    }
    new: dict[Value, Value] = {}
    for value in graph.computed:
        new[value] = y = rebuilt(value, new)
        if value in chosen:
            with made_by(value.origin):
                new[value] = y.op(cast(y.inputs[0], HALF))
    return graph.replaced(new)


def _is_depthwise_in_half(y: Value) -> bool:
    parts = y.op.parts if isinstance(y.op, Convolve) else ()
    return len(parts) == 1 and parts[0].algorithm == "depthwise" and parts[0].bits < 32


def _follows_gemm(x: Value) -> bool:
    """Whether only elementwise functions, which its epilogue may take, lie between."""
    while isinstance(x.op, Function) and not x.constant:
        x = next(each for each in x.inputs if not each.constant)
    return is_direct(x)
