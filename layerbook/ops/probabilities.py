"""What a graph proves about a value: its bounds, and whether a sigmoid or a softmax made it.

This is interval arithmetic, with extra rules for where the operands of an op are related, as they
are in x / sum(x) or in a weighted mean. It takes graphs whose lengths are all numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan, prod
from typing import Any, TypeAlias

import numpy as np

from layerbook.ops.activations import Activation
from layerbook.ops.elementwise import Broadcast, Cast, Function, cast, subtract
from layerbook.ops.graph import (
    Array,
    Composite,
    Constant,
    Graph,
    Op,
    Scalar,
    Value,
    ordered,
    placeholder,
)
from layerbook.ops.indexing import Gather
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import Concat, Reshape, Slice, Transpose, View, reshape
from layerbook.ops.padding import Pad
from layerbook.ops.passes import inlined
from layerbook.ops.pooling import Pool
from layerbook.ops.reduction import Detach, Reduce, Softmax
from layerbook.ops.resizing import Resize
from layerbook.ops.types import BOOL, is_float
from layerbook.ops.windows import Sliding

Bounds: TypeAlias = tuple[float, float]
Axes: TypeAlias = frozenset[int]  # negative, so that broadcasting leaves them as they are

_ROUNDING = 1e-3  # by which shares may add up to more than 1, as float16 ones do
_LARGEST_READ = 2**20  # values in a constant whose bounds are worth finding


@dataclass(frozen=True)
class Range:
    """What holds of a value for all inputs."""

    low: float = -inf
    high: float = inf
    squashed: bool = False
    """It is made of the outputs of softmaxes, sigmoids and the like, and of constants."""
    classes: int = 0
    """Among how many classes the softmax that it comes from chooses, or 0."""
    is_log: bool = False
    """It is the logarithm of a probability."""
    shares: Axes = frozenset()
    """Axes over which it sums to at most 1, with no value below 0."""

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    @property
    def is_probability(self) -> bool:
        return self.low >= 0 and self.high <= 1 + _ROUNDING

    @property
    def is_scaled_probability(self) -> bool:
        """True of percentages, and of a sum of several softmaxes, too."""
        return self.is_probability or (self.squashed and self.low >= 0 and self.high < inf)


Ranges: TypeAlias = dict[Value, Range]


def range_of(value: Value, given: Mapping[Value, Range]) -> Range:
    """`given` has the ranges to take on trust, such as no limits for a weight in training."""
    stand_ins = {x: placeholder(x.shape, x.dtype) for x in given}
    found = {stand_ins[x]: known for x, known in given.items()}
    (value,) = inlined(Graph((), (_simplified(value, stand_ins),)), Activation).outputs
    for y in ordered([value]):
        found[y] = found.get(y) or _related(y, found) or _unrelated(y, found)
    return found[value]


def logits_of(value: Value) -> Value | None:
    """The logits whose sigmoid is this value, if the graph ends in a sigmoid."""
    op = value.op
    if _name(op) == "sigmoid":
        return value.inputs[0]
    if isinstance(op, Cast):
        return logits_of(value.inputs[0])
    if _selects(op):  # a sigmoid keeps the order of values, so it commutes with these ops
        parts = [cast(z, value.dtype) for z in map(logits_of, value.inputs) if z is not None]
        return op(*parts) if len(parts) == len(value.inputs) else None
    simpler = op.definition(*value.inputs) if isinstance(op, Composite) else None
    return None if simpler is None else logits_of(simpler)


def _simplified(value: Value, stand_ins: dict[Value, Value]) -> Value:
    """Without rounding and repeated work, so that values that are equal are the same node."""
    new: dict[Value, Value] = {}
    seen: dict[object, Value] = {}
    for old in ordered([value], leaves=stand_ins):
        op, inputs = old.op, tuple(new.get(x, x) for x in old.inputs)
        if old in stand_ins:
            y = stand_ins[old]
        elif isinstance(op, Detach) or (isinstance(op, Cast) and is_float(old.dtype)):
            y = inputs[0]
        elif isinstance(op, Reshape) and isinstance(inputs[0].op, Reshape):
            y = reshape(inputs[0].inputs[0], old.shape)
        else:
            y = _canonical(Value(op, inputs, old.shape, old.dtype))
        key = y.op.number if isinstance(y.op, Scalar) else (y.op, y.inputs)
        new[old] = seen.setdefault(key, y)
    return new[value]


def _canonical(y: Value) -> Value:
    """The spelling that the rules below look for. Layers write a - b as 1 * a + -1 * b."""
    name = _name(y.op)
    if name == "log" and _name(y.inputs[0].op) == "exp":
        return y.inputs[0].inputs[0]
    for x, other in _either_order(y) if name in ("add", "multiply") else ():
        if _number(other) == (name == "multiply") and x.shape == y.shape:  # x + 0, or x * 1
            return x
        if name == "add" and (negated := _negated(other)) is not None:
            return Value(subtract, (x, negated), y.shape, y.dtype)
    return y


def _negated(y: Value) -> Value | None:
    """x, if y is -x."""
    if _name(y.op) == "multiply":
        return next((x for x, factor in _either_order(y) if _number(factor) == -1), None)
    return y.inputs[0] if _name(y.op) == "negative" else None


def _number(x: Value) -> float | None:
    """The value of a constant that has only one element."""
    op = _unviewed(x).op
    if isinstance(op, Constant) and op.array.size == 1:
        return float(op.array.item())
    return op.number if isinstance(op, Scalar) else None


def _unviewed(x: Value) -> Value:
    """The value whose elements x holds in another shape or order."""
    return _unviewed(x.inputs[0]) if isinstance(x.op, Reshape | Transpose) else x


# Ops whose operands are related


def _related(y: Value, found: Ranges) -> Range | None:
    """The range of a normalisation or a weighted mean, however it is spelt. Otherwise None."""
    if isinstance(y.op, MatMul):
        a, b = y.inputs
        return _weighted_sum(a, b, {-1}, found) or _weighted_sum(b, a, {-2}, found)
    if _is_sum(y) and _name(y.inputs[0].op) == "multiply":
        (terms,), axes = y.inputs, _reduced_axes(y)
        for weights, x in _either_order(terms):
            spans = all(weights.shape[i:][:1] == terms.shape[i:][:1] for i in axes)
            if spans and (mean := _weighted_sum(weights, x, axes, found)):
                return mean
    match _name(y.op):
        case "divide":
            return _fraction(y.inputs[0], y.inputs[1], found)
        case "multiply":
            for x, factor in _either_order(y):
                if _name(factor.op) == "divide" and found[factor.inputs[0]].bounds == (1, 1):
                    return _fraction(x, factor.inputs[1], found)
        case "subtract":
            if (total := _log_sum_exp(*y.inputs)) is not None:
                classes = total.inputs[0].size // max(total.size, 1)
                return Range(-inf, 0, True, classes, is_log=True)
            x, other = y.inputs
            if _name(other.op) == "softplus" and other.inputs[0] is x:  # log(sigmoid(x))
                return Range(-inf, 0, True, is_log=True)
            if _name(x.op) == _name(other.op) == "log" and (
                share := _fraction(x.inputs[0], other.inputs[0], found)
            ):
                return Range(-inf, 0, True, share.classes, is_log=True)
        case "add":
            return _blend(y, found)
    return None


def _fraction(part: Value, total: Value, found: Ranges) -> Range | None:
    """The range of part / total, if the total includes the part and nothing in it is negative."""
    if found[part].low < 0 or (axes := _summed_axes(part, total, found, depth=4)) is None:
        return None
    return Range(0, 1, True, prod(part.shape[i] for i in axes) if axes else 0, shares=axes)


def _summed_axes(part: Value, total: Value, found: Ranges, depth: int) -> Axes | None:
    """Axes, perhaps none, over which the sum of `part` is at most `total`. None if not proved."""
    name = _name(total.op)
    if part in _and_magnitude(total):
        return frozenset()
    if _is_sum(total) and part in _and_magnitude(total.inputs[0]):
        return _reduced_axes(total)
    whole = _unviewed(total)
    if whole.size == 1 and _is_sum(whole) and _unviewed(whole.inputs[0]) is _unviewed(part):
        return frozenset(axis for axis in range(-part.ndim, 0) if part.shape[axis] > 1)
    if isinstance(total.op, MatMul) and total.inputs[0] is part and found[total.inputs[1]].low >= 1:
        return frozenset({-1})
    for mean, count in _either_order(total) if name == "multiply" else ():
        is_mean = isinstance(mean.op, Reduce) and mean.op.mode == "Avg" and mean.inputs[0] is part
        if is_mean and found[count].low * mean.size >= part.size:
            return _reduced_axes(mean)
    inner: Sequence[Value] = ()
    if name == "add":
        inner = [x for x, other in _either_order(total) if found[other].low >= 0]
    elif name in ("maximum", "at_least") or isinstance(total.op, Broadcast):
        inner = total.inputs
    elif name == "at_most" and found[total.inputs[1]].low == inf:  # a clip with no cap
        inner = total.inputs[:1]
    results = (_summed_axes(part, x, found, depth - 1) for x in inner if depth)
    return next((axes for axes in results if axes is not None), None)


def _and_magnitude(x: Value) -> set[Value]:
    """x, and the value that it is the magnitude of."""
    return {x, x.inputs[0]} if _name(x.op) == "absolute" else {x}


def _log_sum_exp(x: Value, y: Value) -> Value | None:
    """The sum inside y, if y is log(sum(exp(x))) or shift + log(sum(exp(x - shift)))."""
    for logarithm, shift in _either_order(y) if _name(y.op) == "add" else [(y, None)]:
        if _name(logarithm.op) == "log" and _is_sum(total := logarithm.inputs[0]):
            (powers,) = total.inputs
            z = powers.inputs[0] if _name(powers.op) == "exp" else None
            if z is x and shift is None:
                return total
            if z is not None and _name(z.op) == "subtract" and z.inputs == (x, shift):
                return total
    return None


def _weighted_sum(weights: Value, x: Value, axes: Axes | set[int], found: Ranges) -> Range | None:
    if not axes <= found[weights].shares:
        return None
    return _combined(_hull(found[x].bounds, (0, 0)), [x], found)


def _blend(y: Value, found: Ranges) -> Range | None:
    """The range of y, if it is gate * a + (1 - gate) * b with a gate from 0 to 1."""
    if not all(_name(x.op) == "multiply" for x in y.inputs):
        return None
    for gate, a in (pair for x in y.inputs for pair in _either_order(x)):
        for rest, b in (p for x in y.inputs if gate not in x.inputs for p in _either_order(x)):
            is_rest = _name(rest.op) == "subtract" and rest.inputs[1] is gate
            if is_rest and found[rest.inputs[0]].bounds == (1, 1) and found[gate].is_probability:
                return _combined(_hull(found[a].bounds, found[b].bounds), [a, b], found)
    return None


# Ops taken one at a time


def _unrelated(y: Value, found: Ranges) -> Range:
    op, inputs = y.op, y.inputs
    if isinstance(op, Scalar):
        return Range() if isnan(op.number) else Range(op.number, op.number)
    if isinstance(op, Constant):
        return _of_array(op.array)
    if isinstance(op, Softmax):
        classes = prod(y.shape[axis] for axis in op.axes)
        if op.log:
            return Range(-inf, 0, True, classes, is_log=True)
        return Range(0, 1, True, classes, shares=_reduced_axes(y))
    if y.dtype == BOOL:
        return Range(0, 1)
    if isinstance(op, Function):
        return _of_function(y, found)
    if _selects(op) or isinstance(op, Gather):
        sources = inputs[:1] if isinstance(op, Gather) else inputs
        outside = [(0.0, 0.0)] * isinstance(op, Gather)  # what an index out of range reads
        moved = _combined(_hull(*(found[x].bounds for x in sources), *outside), sources, found)
        is_log = all(found[x].is_log for x in sources)
        return replace(moved, is_log=is_log, shares=_moved_axes(y, found[inputs[0]].shares))
    bounds = _of_reduction(y, found[inputs[0]]) if inputs else None
    return Range() if bounds is None else _combined(bounds, inputs, found)


def _of_array(array: Array) -> Range:
    if not 0 < array.size <= _LARGEST_READ or isnan(low := float(array.min())):
        return Range()
    every = tuple(range(-array.ndim, 0))
    choices = [every, *((axis,) for axis in every)] if low >= 0 else []
    shares = (axes for axes in choices if array.sum(axes, float).max() <= 1 + _ROUNDING)
    return Range(low, float(array.max()), shares=frozenset(next(shares, ())))


def _of_function(y: Value, found: Ranges) -> Range:
    name, inputs, negated = _name(y.op), y.inputs, _negated(y)
    if name not in _INTERVAL_RULES:
        return Range()
    first = found[inputs[0]]
    bounds = _INTERVAL_RULES[name](*(found[x].bounds for x in inputs))
    if name == "multiply" and inputs[0] is inputs[1]:
        bounds = max(bounds[0], 0), bounds[1]
    if name in ("sigmoid", "tanh", "erf", "exp"):
        return Range(*bounds, True, first.classes if name == "exp" and first.is_log else 0)
    is_log = (
        (name == "log" and first.is_probability)
        or (negated is not None and _is_surprisal(negated, found))
        or (name in ("at_least", "at_most") and first.is_log)
    )
    return replace(_combined(bounds, inputs[name == "where" :], found), is_log=is_log)


def _is_surprisal(y: Value, found: Ranges) -> bool:
    """Whether y is -log(p) for a probability p, as softplus(x) and log(1 + exp(x)) are."""
    return _name(y.op) == "softplus" or (_name(y.op) == "log" and found[y.inputs[0]].low >= 1)


def _of_reduction(y: Value, x: Range) -> Bounds | None:
    """The bounds of an op that sums, averages or interpolates the elements of one input."""
    op = y.op
    if isinstance(op, Pad) or (isinstance(op, Resize) and op.cubic is None):
        return _hull(x.bounds, (op.value, op.value))
    if not isinstance(op, Reduce | Pool) or op.mode == "L2":
        return None
    if op.mode == "Product":
        return (0, 1) if x.is_probability else None
    if op.mode != "Sum":  # padding may count as zeros
        return x.bounds if isinstance(op, Reduce) else _hull(x.bounds, (0, 0))
    if isinstance(op, Pool):
        sizes = [axis.size if isinstance(axis, Sliding) else None for axis in op.windows]
        return None if None in sizes else _product(x.bounds, (0, prod(filter(None, sizes))))
    count = prod(y.inputs[0].shape[axis] for axis in op.axes)
    return (0, 1) if _reduced_axes(y) <= x.shares else _product(x.bounds, (count, count))


def _combined(bounds: Bounds, sources: Sequence[Value], found: Ranges) -> Range:
    """A range with these bounds, which comes from a softmax or a sigmoid if all its sources do."""
    varying = [found[x] for x in sources if not x.constant] or [Range()]
    low, high = (default if isnan(end) else end for end, default in zip(bounds, (-inf, inf)))
    return Range(low, high, all(x.squashed for x in varying), min(x.classes for x in varying))


def _moved_axes(y: Value, axes: Axes) -> Axes:
    """Where these axes of a view's input are in the view. Empty if they are split or merged."""
    op, x = y.op, y.inputs[0]
    if isinstance(op, Transpose):
        return frozenset(op.axes.index(axis + x.ndim) - y.ndim for axis in axes)
    if isinstance(op, Reshape):
        old, new = ([i for i in range(-v.ndim, 0) if v.shape[i] != 1] for v in (x, y))
        if [x.shape[i] for i in old] == [y.shape[i] for i in new]:
            return frozenset(j for i, j in zip(old, new) if i in axes)
    return axes if isinstance(op, Slice) else frozenset()


def _name(op: Op) -> str:
    return op.name if isinstance(op, Function) else ""


def _is_sum(y: Value) -> bool:
    return isinstance(y.op, Reduce) and y.op.mode == "Sum"


def _reduced_axes(y: Value) -> Axes:
    assert isinstance(y.op, Reduce | Softmax)
    return frozenset(axis - y.ndim for axis in y.op.axes)


def _either_order(y: Value) -> list[tuple[Value, Value]]:
    a, b = y.inputs
    return [(a, b), (b, a)]


def _selects(op: Op) -> bool:
    """Whether an op only moves its inputs' elements, or takes their maxima."""
    is_maximum = isinstance(op, Reduce | Pool) and op.mode == "Max"
    return is_maximum or isinstance(op, View | Concat | Broadcast)


# Interval arithmetic


def _hull(*intervals: Bounds) -> Bounds:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [0 if isnan(x * y) else x * y for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    return _product(a, (1 / b[1], 1 / b[0])) if b[0] > 0 else (-inf, inf)


def _power(a: Bounds, b: Bounds) -> Bounds:
    with np.errstate(all="ignore"):
        corners = np.power.outer(np.array(a, float), b)
    return (float(corners.min()), float(corners.max())) if a[0] >= 0 else (-inf, inf)


def _rising(function: Callable[[Array], Any], least: float = -inf) -> Callable[[Bounds], Bounds]:
    """The rule of an increasing function that is defined from `least` upwards."""

    def rule(x: Bounds) -> Bounds:
        with np.errstate(all="ignore"):
            low, high = function(np.maximum(np.array(x, float), least)).tolist()
        return low, high

    return rule


_INTERVAL_RULES: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "negative": lambda x: (-x[1], -x[0]),
    "absolute": lambda x: (0, max(-x[0], x[1])),
    "multiply": _product,
    "divide": _quotient,
    "power": _power,
    "where": lambda condition, a, b: _hull(a, b),
    **dict.fromkeys(["maximum", "at_least"], lambda a, b: tuple(map(max, a, b))),
    **dict.fromkeys(["minimum", "at_most"], lambda a, b: tuple(map(min, a, b))),
    **dict.fromkeys(["cos", "erf", "sin", "tanh"], lambda x: (-1, 1)),
    **dict.fromkeys(["less", "less_equal", "equal"], lambda a, b: (0, 1)),
    "sigmoid": lambda x: (0, 1),
    "softplus": lambda x: (0, inf),
    "exp": _rising(np.exp),
    "sqrt": _rising(np.sqrt, 0),
    "log": _rising(np.log, 0),
}
