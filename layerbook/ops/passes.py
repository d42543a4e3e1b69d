"""Graph passes that prepare a graph for an engine without changing its results."""

from collections.abc import Container, Sequence

from layerbook.ops.graph import Composite, Graph, Op, Rule, Value, ordered, rebuilt
from layerbook.ops.reduction import Detach


def expanded(graph: Graph, native: Container[Op] = ()) -> Graph:
    """The graph with only the composites that an engine has kernels for. It has no gradients."""

    def expand(value: Value) -> Value | None:
        op = value.op
        if isinstance(op, Detach):
            return value.inputs[0]
        if not isinstance(op, Composite) or op.has_kernels or (op in native and not value.constant):
            return None
        definition = op.definition(*value.inputs)
        assert definition is not None
        return substituted(definition, value.inputs, expand)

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
    """Common subexpression elimination: each op on the same inputs is computed once."""
    seen: dict[tuple[Op, tuple[Value, ...]], Value] = {}
    return graph.rewritten(lambda value: seen.setdefault((value.op, value.inputs), value))
