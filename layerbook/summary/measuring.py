"""What one lowering tells of each layer: the shapes it takes and gives, and the work it does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from layerbook.errors import FormatError
from layerbook.layers.lowering import Initial, Scope, Trace
from layerbook.layers.tree import Tree
from layerbook.ops.attention import Attention
from layerbook.ops.graph import FLOAT, Shape, Value, ordered, placeholder
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.recurrence import Recurrence


def multiply_adds(y: Value) -> int:
    """Of the one op that makes a value: the terms of its direct sums, if it is a product."""
    match y.op:
        case MatMul():
            return y.size * y.inputs[0].shape[-1]
        case Convolution():
            return y.size * prod(y.inputs[1].shape[1:])
        case TransposedConvolution():
            return y.inputs[0].size * prod(y.inputs[1].shape[1:])
        case Attention():  # every query with every key, whatever a mask hides
            query, key, value = y.inputs[:3]
            return prod(y.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        case Recurrence():
            return y.op.multiply_adds(y.inputs)
    return 0


@dataclass
class Run:
    """One use of a layer. Its multiply-adds include those of the runs inside it."""

    path: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...] = ()
    multiply_adds: int = 0
    inside: list["Run"] = field(default_factory=list)


@dataclass
class Measures:
    """Empty for a model that could not be lowered."""

    runs: dict[str, list[Run]] = field(default_factory=dict)  # by path
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the weights, by key
    statistics: set[str] = field(default_factory=set)  # keys of weights that no gradient trains


def measure(tree: Tree, shapes: Sequence[Shape], most_runs: int) -> Measures:
    """Lower a model for inference on inputs of these shapes, batch included."""
    inputs = [placeholder(shape, FLOAT) for shape in shapes]
    trace = _Trace(tree, most_runs=most_runs)
    trace.lower(inputs, FLOAT, _Scope)
    weights = {key: slot.value.shape for key, slot in trace.slots.items()}
    measures = Measures({}, weights, trace.statistics)

    def note(run: Run, is_own: bool) -> None:
        if is_own:
            measures.runs.setdefault(run.path, []).append(run)
        for inner in run.inside:
            # A layer made on the spot has its maker's path. One that is shared from elsewhere is
            # not a child, and its work stays with the layer that shares it.
            if inner.path == run.path or tree.parents[inner.path] == run.path:
                note(inner, inner.path != run.path)

    note(trace.whole, True)
    return measures


@dataclass
class _Trace(Trace):
    most_runs: int = 0
    whole: Run = field(init=False)
    counted: set[Value] = field(default_factory=set)
    statistics: set[str] = field(default_factory=set)


class _Scope(Scope):
    trace: _Trace
    outer: "_Scope | None"

    def run(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        trace, outer = self.trace, self.outer
        if trace.layers_run >= trace.most_runs:
            raise FormatError(f"the model runs more than {trace.most_runs:,} layers")
        if outer:
            outer._count(inputs)
        self.record, shape_errors = (
            Run(self.path, tuple(x.shape for x in inputs)),
            len(trace.shape_errors),
        )
        outputs = super().run(inputs)
        self.record.outputs = tuple(y.shape for y in outputs)
        self._count(outputs)
        if outer is None:
            trace.whole = self.record
        elif len(trace.shape_errors) == shape_errors:  # or else a switch will try another layer
            outer.record.inside.append(self.record)
            outer.record.multiply_adds += self.record.multiply_adds
        return outputs

    def weight(
        self, field: str, shape: Shape, initial: Initial = 0.0, trainable: bool = True
    ) -> Value:
        value = super().weight(field, shape, initial, trainable)
        if not trainable:
            self.trace.statistics.add(self.trace.tree.owner(self.path, field))
        return value

    def _count(self, values: Sequence[Value]) -> None:
        """Charge this layer for the ops behind these values that no other has been charged for."""
        new = [x for x in ordered(values, self.trace.counted) if x not in self.trace.counted]
        self.trace.counted.update(new)
        self.record.multiply_adds += sum(map(multiply_adds, new))
