"""Operator fusion: chains of elementwise ops become one expression, computed in one kernel.

An expression may also join the op before it as an epilogue, or the reduction after it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layerbook.ops.elementwise import Cast, Function, broadcast_shapes
from layerbook.ops.graph import (
    DType,
    Graph,
    Op,
    Shape,
    Value,
    made_by,
    ordered,
    placeholder,
    readers,
    rebuilt,
)
from layerbook.ops.reduction import Reduce

LONGEST = 64  # instructions in an expression, which bounds its compile time


class Instruction(NamedTuple):
    function: str  # a primitive's name, or "cast"
    dtype: str
    arguments: tuple[int, ...]  # indices into the inputs followed by the earlier instructions


class FusedExpression(NamedTuple):
    """Straight-line scalar code. It holds no shapes or constants, so its kernel is reusable."""

    inputs: tuple[str, ...]  # their types
    instructions: tuple[Instruction, ...] = ()

    @property
    def dtype(self) -> str:
        return self.instructions[-1].dtype if self.instructions else self.inputs[0]


@dataclass(frozen=True)
class Fused(Op):
    """One kernel: an expression, as the epilogue of `first` or reduced by `last`.

    `first` takes the leading `arity` inputs, and its result is the expression's input 0.
    """

    expression: FusedExpression
    first: Op | None = None
    arity: int = 0
    last: Reduce | None = None

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        operands = (
            (self.first(*inputs[: self.arity]), *inputs[self.arity :]) if self.first else inputs
        )
        if tuple(x.dtype.name for x in operands) != self.expression.inputs:
            raise TypeError(f"its expression takes {', '.join(self.expression.inputs)}")
        y = placeholder(
            broadcast_shapes(*(x.shape for x in operands)), np.dtype(self.expression.dtype)
        )
        return self.last.result(y) if self.last else (y.shape, y.dtype)


def is_fusible(value: Value) -> bool:
    return not value.constant and isinstance(value.op, Function | Cast | Reduce)


def fused(graph: Graph, takes_epilogue: Callable[[Value, Sequence[Value], Value], bool]) -> Graph:
    """Replace every non-constant cast, function and reduction by a Fused op.

    `takes_epilogue(value, operands, result)` says whether the kernel that computes a value can also
    apply an expression to it that has these other operands and this result.
    """
    values = ordered(graph.results)
    users, results = readers(values), set(graph.results)
    # Ops that could be an epilogue. They are kept out of a following reduction, because an epilogue
    # saves a pass over memory and they are nearly free there.
    in_epilogue: set[Value] = set()

    def only_in_expressions(x: Value) -> bool:
        return x not in results and all(isinstance(user.op, Function | Cast) for user in users[x])

    for value in values:
        if isinstance(value.op, Function | Cast) and any(
            (x in in_epilogue or takes_epilogue(x, [], value)) and only_in_expressions(x)
            for x in value.inputs
        ):
            in_epilogue.add(value)
    groups, group_of = _groups(values, users, results, in_epilogue)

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
                if not x.constant and read_only_by(x, value) and takes_epilogue(x, others, value):
                    first, operands, arguments = x, [x, *others], [*x.inputs, *others]
                    break
            last = value.op if isinstance(value.op, Reduce) else None
            op = Fused(_expression(operands, members), last=last)
            if first is not None:
                op = Fused(op.expression, first.op, len(first.inputs))
            new[value] = Value(op, tuple(new[x] for x in arguments), value.shape, value.dtype)
            new[value].origin = (value if first is None else first).origin
    return graph.replaced(new)


def _groups(
    values: list[Value],
    users: dict[Value, list[Value]],
    results: set[Value],
    in_epilogue: set[Value],
) -> tuple[dict[Value, list[Value]], dict[Value, Value]]:
    """Group the ops to fuse. A group is keyed by its root, which is its last op.

    Returns each root's members in reverse order, and each member's root.
    """
    groups: dict[Value, list[Value]] = {}
    group_of: dict[Value, Value] = {}
    for value in reversed(values):
        if not is_fusible(value):
            continue
        root = value
        candidates = {group_of.get(user) for user in users[value]}
        if len(candidates) == 1 and value not in results and not isinstance(value.op, Reduce):
            (theirs,) = candidates
            # Fuse only at the same shape: a broadcast value would be recomputed for each copy.
            if (
                theirs is not None
                and _span(theirs) == value.shape
                and len(groups[theirs]) < LONGEST
                and not (value in in_epilogue and isinstance(theirs.op, Reduce))
            ):
                root = theirs
        group_of[value] = root
        groups.setdefault(root, []).append(value)
    return groups, group_of


def _span(root: Value) -> tuple[int, ...]:
    return root.inputs[0].shape if isinstance(root.op, Reduce) else root.shape


def _expression(operands: list[Value], members: list[Value]) -> FusedExpression:
    position = {value: i for i, value in enumerate([*operands, *members])}
    instructions = (
        Instruction(
            getattr(m.op, "name", "cast"), m.dtype.name, tuple(position[x] for x in m.inputs)
        )
        for m in members
        if not isinstance(m.op, Reduce)
    )
    return FusedExpression(tuple(x.dtype.name for x in operands), tuple(instructions))
