"""What a graph proves about a value: its bounds, and whether a sigmoid or a softmax made it."""

from collections.abc import Callable
from math import inf, isnan, prod
from typing import TypeAlias

from layerbook.ops.activations import Activation
from layerbook.ops.elementwise import Broadcast, Cast, Function, cast
from layerbook.ops.graph import Composite, Graph, Op, Scalar, Value, ordered
from layerbook.ops.movement import Concat, View
from layerbook.ops.padding import Pad
from layerbook.ops.passes import inlined
from layerbook.ops.pooling import Pool
from layerbook.ops.reduction import Reduce, Softmax
from layerbook.ops.resizing import Resize
from layerbook.ops.windows import Interpolation

Bounds: TypeAlias = tuple[float, float]


def logits_of(value: Value) -> Value | None:
    """The logits whose sigmoid is this value, if the graph ends in a sigmoid."""
    op = value.op
    if _function_name(op) == "sigmoid":
        return value.inputs[0]
    if isinstance(op, Cast):
        return logits_of(value.inputs[0])
    if _selects(op):  # a sigmoid keeps the order of values, so it commutes with these ops
        parts = [cast(z, value.dtype) for z in map(logits_of, value.inputs) if z is not None]
        return op(*parts) if len(parts) == len(value.inputs) else None
    simpler = op.definition(*value.inputs) if isinstance(op, Composite) else None
    return None if simpler is None else logits_of(simpler)


def softmax_size(value: Value) -> int:
    """The number of classes that a final softmax normalises over, or 0 if there is none."""
    while isinstance(value.op, Cast | View):
        (value,) = value.inputs
    if isinstance(value.op, Softmax) and not value.op.log:
        return prod(value.shape[axis] for axis in value.op.axes)
    if _function_name(value.op) != "divide":
        return 0
    parts, total = value.inputs
    is_sum = isinstance(total.op, Reduce) and total.op.mode == "Sum" and total.inputs[0] is parts
    is_softmax = is_sum and _function_name(parts.op) == "exp"
    return parts.size // max(total.size, 1) if is_softmax else 0


def bounds(value: Value) -> Bounds:
    """Numbers that a value lies between, whatever the inputs and weights. They may be infinite."""
    found: dict[Value, Bounds] = {}
    (value,) = inlined(Graph((), (value,)), Activation).outputs
    for x in ordered([value]):
        found[x] = _bounds(x, [found[each] for each in x.inputs])
    return found[value]


def _bounds(value: Value, inputs: list[Bounds]) -> Bounds:
    op = value.op
    if isinstance(op, Scalar):
        return op.number, op.number
    if softmax_size(value):
        return 0, 1
    if rule := _INTERVAL_RULES.get(_function_name(op)):
        return rule(*inputs)
    if _selects(op) or isinstance(op, Cast):
        return _hull(*inputs)
    if _averages(op):
        return _hull(*inputs, (0, 0))  # padding may count as zeros
    if isinstance(op, Pad) or (isinstance(op, Resize) and op.cubic is None):
        return _hull(*inputs, (op.value, op.value))
    return -inf, inf


def _function_name(op: Op) -> str:
    return op.name if isinstance(op, Function) else ""


def _selects(op: Op) -> bool:
    """Whether an op only moves its inputs' elements, or takes their maxima."""
    is_maximum = isinstance(op, Reduce | Pool) and op.mode == "Max"
    return is_maximum or isinstance(op, View | Concat | Broadcast)


def _averages(op: Op) -> bool:
    if isinstance(op, Pool) and op.mode == "Sum":  # resizing, which only overshoots if it is cubic
        return all(isinstance(axis, Interpolation) and axis.cubic is None for axis in op.windows)
    return isinstance(op, Reduce | Pool) and op.mode == "Avg"


def _hull(*intervals: Bounds) -> Bounds:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [0 if isnan(x * y) else x * y for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    return _product(a, (1 / b[1], 1 / b[0])) if b[0] > 0 else (-inf, inf)


def _larger(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), max(a[1], b[1])


def _smaller(a: Bounds, b: Bounds) -> Bounds:
    return min(a[0], b[0]), min(a[1], b[1])


_INTERVAL_RULES: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _product,
    "divide": _quotient,
    "where": lambda condition, a, b: _hull(a, b),
    **dict.fromkeys(["maximum", "at_least"], _larger),
    **dict.fromkeys(["minimum", "at_most"], _smaller),
    **dict.fromkeys(["absolute", "exp", "softplus", "sqrt"], lambda x: (0, inf)),
    **dict.fromkeys(["cos", "erf", "sin", "tanh"], lambda x: (-1, 1)),
    "sigmoid": lambda x: (0, 1),
}
