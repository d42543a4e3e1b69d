"""Graph passes that prepare a graph for an engine without changing its results."""

from collections.abc import Container, Hashable, Sequence

from layerbook.ops.graph import (
    Composite,
    Constant,
    Graph,
    Op,
    Rule,
    Value,
    ordered,
    placeholder,
    rebuilt,
)
from layerbook.ops.reduction import Detach
from layerbook.ops.verifier import verified


def expanded(graph: Graph, native: Container[Op] = (), only_computed: bool = False) -> Graph:
    """The graph with only the composites that an engine has kernels for. It has no gradients."""

    def expands(value: Value) -> bool:
        op = value.op
        if not isinstance(op, Composite):
            return isinstance(op, Detach)
        return not op.has_kernels and (op not in native or value.constant)

    # Composites that are alike, as in the blocks of a network, share one definition.
    definitions: dict[Hashable, _Definition] = {}

    def expand(value: Value) -> Value | None:
        if not expands(value):
            return None
        op, inputs = value.op, value.inputs
        if not isinstance(op, Composite):
            return inputs[0]
        if op.looks_back:
            return _defined(op, inputs, expand)
        key = op, *[(x.shape, x.dtype, x.constant) for x in inputs]
        if (definition := definitions.get(key)) is None:
            definition = definitions[key] = _Definition(op, inputs, expand)
        return definition(inputs)

    after = graph.rewritten(expand, (Composite, Detach), only_computed)
    definitions.clear()  # `expand` refers to itself, so they would wait for the garbage collector
    return verified(
        "expansion",
        graph,
        after,
        removes=lambda x: expands(x) and not (only_computed and x.constant),
    )


def _defined(op: Composite, inputs: Sequence[Value], expand: Rule) -> Value:
    definition = op.definition(*inputs)
    assert definition is not None
    return substituted(definition, inputs, expand)


class _Definition:
    """A composite's definition, worked out once and copied for any inputs of the same kinds."""

    def __init__(self, op: Composite, like: Sequence[Value], expand: Rule) -> None:
        self.inputs = tuple(
            Value(Op(), (), x.shape, x.dtype) if x.constant else placeholder(x.shape, x.dtype)
            for x in like
        )
        graph = Graph(self.inputs, (_defined(op, self.inputs, expand),))
        graph = _merged(graph, graph.values)
        self.result, self.steps = graph.outputs[0], [x for x in graph.values if x.inputs]

    def __call__(self, inputs: Sequence[Value]) -> Value:
        new = dict(zip(self.inputs, inputs))
        for x in self.steps:
            new[x] = Value(x.op, tuple([new.get(y, y) for y in x.inputs]), x.shape, x.dtype)
        return new.get(self.result, self.result)


def inlined(graph: Graph, kind: type[Composite]) -> Graph:
    """The graph with one kind of composite expanded, for an analysis that looks inside it."""

    def expand(value: Value) -> Value | None:
        definition = value.op.definition(*value.inputs) if isinstance(value.op, kind) else None
        return None if definition is None else substituted(definition, value.inputs, expand)

    return graph.rewritten(expand, kind)


def substituted(result: Value, inputs: Sequence[Value], rule: Rule) -> Value:
    """`result`, with a rule applied to the values between it and `inputs`."""
    new = {x: x for x in inputs}
    for old in ordered([result], leaves=inputs):
        if old not in new:
            value = rebuilt(old, new)
            replacement = rule(value)
            new[old] = value if replacement is None else replacement
    return new[result]


def deduplicated(graph: Graph, only_computed: bool = False) -> Graph:
    """Common subexpression elimination: each op on the same inputs is computed once."""
    return verified(
        "deduplication", graph, _merged(graph, graph.computed if only_computed else graph.values)
    )


def _merged(graph: Graph, values: list[Value]) -> Graph:
    # Ops are slow to hash and compare, so values are first told apart by their inputs.
    firsts: dict[Hashable, Value] = {}
    others: dict[Hashable, Value] = {}
    new: dict[Value, Value] = {}
    for old in values:
        value = rebuilt(old, new) if new and old.inputs else old
        op = value.op
        key = value.inputs or (id(op.array) if isinstance(op, Constant) else op)
        first = firsts.setdefault(key, value)
        if first is not value:
            value = first if first.op == op else others.setdefault((op, key), value)
        if value is not old:
            new[old] = value
    return graph.replaced(new)
