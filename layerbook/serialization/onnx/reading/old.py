"""The operators that broadcast by other rules before opset 7.

The version converter takes no free lengths for these, and mishandles `axis`. So their nodes are
put in a domain of their own, which it leaves alone.
"""

from collections.abc import Sequence
from functools import partial

from layerbook.serialization.building.values import axis_in
from layerbook.serialization.onnx.reading.definitions import Body, definition

DOMAIN = "before opset 7"
_BINARY = "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"
OPERATORS = *_BINARY, "Gemm", "PRelu"


def _binary(
    operator: str,
    op: Body,
    a: str,
    b: str,
    *,
    broadcast: int = 0,
    axis: int | None = None,
    consumed_inputs: Sequence[int] = (),
) -> str:
    """b's axes line up with those of a from `axis` on, or else with its last."""
    rank, own = op.inputs[a].ndim, op.inputs[b].ndim
    if broadcast and axis is not None and (after := range(own, rank - axis_in(rank, axis))):
        b = op("Unsqueeze", b, list(after))
    return op(operator, a, b)


for _name in _BINARY:
    definition(_name, DOMAIN)(partial(_binary, _name))


@definition("PRelu", DOMAIN)
def prelu(op: Body, x: str, slope: str, *, consumed_inputs: Sequence[int] = ()) -> str:
    is_per_channel = op.inputs[slope].ndim == 1 < op.inputs[x].ndim
    return _binary("PRelu", op, x, slope, broadcast=is_per_channel, axis=1)


@definition("Gemm", DOMAIN)
def gemm(
    op: Body,
    a: str,
    b: str,
    c: str,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> str:
    rows = op("Flatten", a) if op.inputs[a].ndim > 2 else a  # as Caffe2 wrote it
    return op("Gemm", rows, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
