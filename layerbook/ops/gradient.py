"""Reverse-mode differentiation: from a graph to a forward graph and a backward graph."""

from collections.abc import Callable, Sequence

from layerbook.ops.elementwise import Elementwise, cast, full
from layerbook.ops.graph import (
    Graph,
    Value,
    made_by,
    ordered,
    placeholder,
    readers,
    rebuilt,
    replayed,
)
from layerbook.ops.movement import View
from layerbook.ops.passes import substituted
from layerbook.ops.reduction import sum_to
from layerbook.ops.types import accumulator, is_float
from layerbook.ops.verifier import verified


def differentiate(graph: Graph, outputs: int, variables: Sequence[Value]) -> tuple[Graph, Graph]:
    """Differentiate a graph's first `outputs` outputs with respect to any of its values.

    The backward graph takes what the forward graph saved, then the outputs' gradients.
    """
    ruled = _with_rules(graph, variables)
    graph = verified("choosing what to differentiate", graph, graph.replaced(ruled))
    variables = [ruled.get(x, x) for x in variables]
    ends = graph.outputs[:outputs]
    seeds = tuple(placeholder(y.shape, y.dtype) for y in ends)
    gradients = _gradients(ends, seeds, variables)

    values = ordered(graph.outputs)
    worth_saving = _worth_saving(values, graph.outputs)
    needed = ordered(gradients, leaves=worth_saving)
    saved = tuple(value for value in needed if value in worth_saving)
    new = {value: placeholder(value.shape, value.dtype) for value in saved}
    for value in needed:
        if value not in worth_saving:
            with made_by(value.origin):
                new[value] = rebuilt(value, new)
    backward = Graph((*(new[x] for x in saved), *seeds), tuple(new[x] for x in gradients))
    # Each gradient must have its variable's shape and type.
    verified("differentiation", Graph(backward.inputs, tuple(variables)), backward)
    return Graph(graph.inputs, graph.outputs, saved), backward


def pulled_back(
    function: Callable[..., Value], inputs: Sequence[Value], dy: Value
) -> Sequence[Value]:
    """The gradients of a function's inputs from that of its result, which is worked out anew."""
    stand_ins = [placeholder(x.shape, x.dtype) for x in (*inputs, dy)]
    *variables, seed = stand_ins
    y = substituted(function(*variables), variables, _differentiable)
    return replayed(_gradients([y], [seed], variables), dict(zip(stand_ins, (*inputs, dy))))


def _with_rules(graph: Graph, variables: Sequence[Value]) -> dict[Value, Value]:
    """Replacements in ops that have gradient rules.

    What depends on no variable, such as a frozen backbone, stays as it is in inference.
    """
    varying, new = set(variables), dict[Value, Value]()
    for old in graph.values:
        if not varying.isdisjoint(old.inputs):
            varying.add(old)
            value = rebuilt(old, new)
            with made_by(old.origin):
                other = _differentiable(value)
            new[old] = value if other is None else other
    return new


def _differentiable(value: Value) -> Value | None:
    """The value in ops that all have gradient rules, or None if it has one itself."""
    other = value.op.differentiable(*value.inputs)
    return None if other is None else substituted(other, value.inputs, _differentiable)


def _gradients(
    ends: Sequence[Value], seeds: Sequence[Value], variables: Sequence[Value]
) -> list[Value]:
    values, varying = ordered(ends), {x for x in variables if is_float(x.dtype)}
    for value in values:
        if is_float(value.dtype) and not varying.isdisjoint(value.inputs):
            varying.add(value)
    sums: dict[Value, Value] = {}

    def accumulate(x: Value, dx: Value | None) -> None:
        if dx is not None and x in varying:
            dx = sum_to(cast(dx, accumulator(x.dtype)), x.shape)
            sums[x] = sums[x] + dx if x in sums else dx

    for y, seed in zip(ends, seeds):
        accumulate(y, seed)
    for y in reversed(values):
        if y in sums and y.inputs:
            with made_by(y.origin):
                for x, dx in zip(y.inputs, y.op.gradient(sums[y], y), strict=True):
                    accumulate(x, dx)
    return [cast(sums[x], x.dtype) if x in sums else full(x.shape, 0, x.dtype) for x in variables]


def _worth_saving(values: list[Value], outputs: Sequence[Value]) -> set[Value]:
    """The values that the forward pass stores anyway. The backward pass recomputes the rest."""
    written = set(outputs)
    for value, users in readers(values).items():
        fusable = isinstance(value.op, Elementwise)
        if not fusable or not all(isinstance(user.op, Elementwise) for user in users):
            written.add(value)
    return {x for x in written if not x.constant and not isinstance(x.op, View)}
