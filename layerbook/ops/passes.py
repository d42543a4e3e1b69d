"""Graph passes that prepare a graph for an engine without changing its results."""

from collections.abc import Container, Sequence

from layerbook.ops.graph import Composite, Graph, Op, Rule, Value, ordered, rebuilt
from layerbook.ops.reduction import Detach
from layerbook.ops.verifier import verified


def expanded(graph: Graph, native: Container[Op] = ()) -> Graph:
    """The graph with only the composites that an engine has kernels for. It has no gradients."""

    def expands(value: Value) -> bool:
        op = value.op
        if not isinstance(op, Composite):
            return isinstance(op, Detach)
        return not op.has_kernels and (op not in native or value.constant)

    def expand(value: Value) -> Value | None:
        if not expands(value):
            return None
        if not isinstance(value.op, Composite):
            return value.inputs[0]
        definition = value.op.definition(*value.inputs)
        assert definition is not None
        return substituted(definition, value.inputs, expand)

    return verified("expansion", graph, graph.rewritten(expand), removes=expands)


def inlined(graph: Graph, kind: type[Composite]) -> Graph:
    """The graph with one kind of composite expanded, for an analysis that looks inside it."""

    def expand(value: Value) -> Value | None:
        definition = value.op.definition(*value.inputs) if isinstance(value.op, kind) else None
        return None if definition is None else substituted(definition, value.inputs, expand)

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
    merged = graph.rewritten(lambda value: seen.setdefault((value.op, value.inputs), value))
    return verified("deduplication", graph, merged)
