"""Half and Int8 on the CPU: what they allow is spent on faster products, not on rounding.

A Half layer takes its inputs and weights through float16, with a cast that says so. Here those
roundings go. The mark stays on weights, and lets their products use integers (`integers.py`).
"""

from layerbook.ops.elementwise import Broadcast, Cast, cast
from layerbook.ops.graph import FLOAT, HALF, Value
from layerbook.ops.movement import Reshape, View, reshape


def unrounded(value: Value) -> Value | None:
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
