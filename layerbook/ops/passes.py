"""Rewrites that make a graph ready for an engine and leave its results as they are."""

from collections.abc import Container, Sequence

from layerbook.ops.elementwise import Function
from layerbook.ops.graph import Graph, Op, Rule, Value, ordered, rebuilt
from layerbook.ops.reduction import Detach
from layerbook.ops.unfolding import without_unfolding


def expanded(graph: Graph, native: Container[str] = ()) -> Graph:
    """The graph in primitives and an engine's `native` functions. It has no gradients."""

    def expand(value: Value) -> Value | None:
        op = value.op
        if isinstance(op, Detach):
            return value.inputs[0]
        if isinstance(op, Function) and op.definition and (value.constant or op.name not in native):
            return substituted(op.definition(*value.inputs), value.inputs, expand)
        return without_unfolding(value)

    return graph.rewritten(expand)


def substituted(result: Value, inputs: Sequence[Value], rule: Rule) -> Value:
    """`result`, with a rule applied to the values between it and `inputs`."""
    new = {x: x for x in inputs}
    for old in ordered([result], leaves=inputs):
        if old not in new:
            value = rebuilt(old, new)
            replacement = rule(value)
            new[old] = value if replacement is None else replacement
    return new[result]


def deduplicated(graph: Graph) -> Graph:
    """The graph with each op on the same inputs worked out once."""
    seen: dict[tuple[Op, tuple[Value, ...]], Value] = {}
    return graph.rewritten(lambda value: seen.setdefault((value.op, value.inputs), value))
