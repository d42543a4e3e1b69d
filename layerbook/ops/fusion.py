"""Fusion: elementwise ops gathered into formulas, and joined to the ops on either side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerbook.ops.elementwise import Cast, Function
from layerbook.ops.graph import Graph, Op, Value, made_by, ordered, readers, rebuilt
from layerbook.ops.reduction import Reduce

LONGEST = 64  # steps in a formula, which bounds the time to compile one


class Step(NamedTuple):
    function: str  # a primitive's name, or "cast"
    dtype: str
    arguments: tuple[int, ...]  # positions among the inputs, followed by the earlier steps


class Formula(NamedTuple):
    """Straight-line code on single elements. It holds no shapes and no numbers."""

    inputs: tuple[str, ...]  # their types
    steps: tuple[Step, ...] = ()

    @property
    def dtype(self) -> str:
        return self.steps[-1].dtype if self.steps else self.inputs[0]


@dataclass(frozen=True)
class Fused(Op):
    """A formula, applied to the result of `first` or followed by `last`, in one kernel.

    `first` takes the leading `arity` inputs, and its result is the formula's input 0.
    """

    formula: Formula
    first: Op | None = None
    arity: int = 0
    last: Reduce | None = None


def fused(graph: Graph, can_finish: Callable[[Value, Sequence[Value], Value], bool]) -> Graph:
    """The graph with a Fused op in place of all casts and functions of what varies.

    `can_finish(value, operands, result)` says whether the kernel that makes a value can also
    apply a formula with these other operands to it.
    """
    values = ordered(graph.results)
    users, results = readers(values), set(graph.results)
    # What can be worked out as a product is stored had better not wait for a reduction to read it.
    finishing: set[Value] = set()

    def only_in_formulas(x: Value) -> bool:
        return x not in results and all(isinstance(user.op, Function | Cast) for user in users[x])

    for value in values:
        if isinstance(value.op, Function | Cast) and any(
            (x in finishing or can_finish(x, [], value)) and only_in_formulas(x)
            for x in value.inputs
        ):
            finishing.add(value)
    groups, group_of = _groups(values, users, results, finishing)

    def read_only_by(x: Value, root: Value) -> bool:
        return x not in results and all(group_of.get(user) is root for user in users[x])

    new: dict[Value, Value] = {}
    for value in values:
        with made_by(value.origin):
            if value not in groups:
                new[value] = rebuilt(value, new)
                continue
            members = groups[value][::-1]
            inputs = [x for member in members for x in member.inputs]
            operands = list(dict.fromkeys(x for x in inputs if group_of.get(x) is not value))
            first, arguments = None, operands
            for x in operands:
                others = [other for other in operands if other is not x]
                if not x.constant and read_only_by(x, value) and can_finish(x, others, value):
                    first, operands, arguments = x, [x, *others], [*x.inputs, *others]
                    break
            last = value.op if isinstance(value.op, Reduce) else None
            op = Fused(_formula(operands, members), last=last)
            if first is not None:
                op = Fused(op.formula, first.op, len(first.inputs))
            new[value] = Value(op, tuple(new[x] for x in arguments), value.shape, value.dtype)
            new[value].origin = (value if first is None else first).origin
    return graph.replaced(new)


def _groups(
    values: list[Value], users: dict[Value, list[Value]], results: set[Value], finishing: set[Value]
) -> tuple[dict[Value, list[Value]], dict[Value, Value]]:
    """Each formula's members, last first, by its last member; and that for each member."""
    groups: dict[Value, list[Value]] = {}
    group_of: dict[Value, Value] = {}
    for value in reversed(values):
        if value.constant or not isinstance(value.op, Function | Cast | Reduce):
            continue
        root = value
        candidates = {group_of.get(user) for user in users[value]}
        if len(candidates) == 1 and value not in results and not isinstance(value.op, Reduce):
            (theirs,) = candidates
            # A smaller value would be worked out again for every cell that it is broadcast to.
            if (
                theirs is not None
                and _span(theirs) == value.shape
                and len(groups[theirs]) < LONGEST
                and not (value in finishing and isinstance(theirs.op, Reduce))
            ):
                root = theirs
        group_of[value] = root
        groups.setdefault(root, []).append(value)
    return groups, group_of


def _span(root: Value) -> tuple[int, ...]:
    return root.inputs[0].shape if isinstance(root.op, Reduce) else root.shape


def _formula(operands: list[Value], members: list[Value]) -> Formula:
    position = {value: i for i, value in enumerate([*operands, *members])}
    steps = (
        Step(getattr(m.op, "name", "cast"), m.dtype.name, tuple(position[x] for x in m.inputs))
        for m in members
        if not isinstance(m.op, Reduce)
    )
    return Formula(tuple(x.dtype.name for x in operands), tuple(steps))
