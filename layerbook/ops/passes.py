"""Rewrites that make a graph ready for an engine and leave its results as they are."""

from layerbook.ops.elementwise import Function
from layerbook.ops.graph import Graph, Op, Value, ordered, rebuilt
from layerbook.ops.reduction import Detach


def expanded(graph: Graph) -> Graph:
    """The graph in primitives only, once gradients no longer matter."""
    return graph.rewritten(_expand)


def _expand(value: Value) -> Value:
    op = value.op
    if isinstance(op, Detach):
        return value.inputs[0]
    if not isinstance(op, Function) or op.definition is None:
        return value
    definition = op.definition(*value.inputs)
    new = {x: x for x in value.inputs}
    for part in ordered([definition], leaves=value.inputs):
        if part not in new:
            new[part] = _expand(rebuilt(part, new))
    return new[definition]


def deduplicated(graph: Graph) -> Graph:
    """The graph with each op on the same inputs worked out once."""
    seen: dict[tuple[Op, tuple[Value, ...]], Value] = {}
    return graph.rewritten(lambda value: seen.setdefault((value.op, value.inputs), value))
