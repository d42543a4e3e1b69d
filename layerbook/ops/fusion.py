"""Operator fusion: chains of elementwise ops become one expression, computed in one kernel.

An expression may also join the op before it as an epilogue, or the reduction after it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from layerbook.ops.elementwise import Cast, Function, broadcast_shapes
from layerbook.ops.graph import (
    DType,
    Graph,
    Op,
    Shape,
    Value,
    placeholder,
    rebuilt,
)
from layerbook.ops.reduction import Reduce

LONGEST = 64  # instructions in an expression, which bounds its compile time
_ELEMENTWISE = Function, Cast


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


def fused(
    graph: Graph,
    takes_epilogue: Callable[[Value, Sequence[Value], Value], bool],
    longest: int = LONGEST,
) -> Graph:
    """Replace every non-constant cast, function and reduction by a Fused op.

    `takes_epilogue(value, operands, result)` says whether the kernel that computes a value can also
    apply an expression to it that has these other operands and this result. If it can
    for any, it must for no operands and a result like the value itself.
    """
    values, results = graph.computed, set(graph.results)
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for x in value.inputs:
            users[x].append(value)
    elementwise = {value: None for value in values if isinstance(value.op, _ELEMENTWISE)}
    hosts = {x for x in values if x not in elementwise and takes_epilogue(x, (), x)}
    # Ops that could be an epilogue. They are kept out of a following reduction, because an epilogue
    # saves a pass over memory and they are nearly free there.
    in_epilogue: set[Value] = set()
    for x in values:
        if (x in in_epilogue or x in hosts) and x not in results:
            after = users[x]
            if all(map(elementwise.__contains__, after)):
                in_epilogue.update(
                    after if x in in_epilogue else [y for y in after if takes_epilogue(x, (), y)]
                )
    groups, group_of = _groups(values, users, results, in_epilogue, longest)

    def read_only_by(x: Value, root: Value) -> bool:
        return x not in results and all(group_of.get(user) is root for user in users[x])

    new: dict[Value, Value] = {}
    for value in values:
        if value not in group_of:
            new[value] = rebuilt(value, new)
        elif value in groups:
            members = groups[value][::-1]
            inside = set(members)
            operands = [*{x: None for m in members for x in m.inputs if x not in inside}]
            first, arguments = None, operands
            for x in operands:
                if x in hosts and read_only_by(x, value):
                    others = [other for other in operands if other is not x]
                    if takes_epilogue(x, others, value):
                        first, operands, arguments = x, [x, *others], [*x.inputs, *others]
                        break
            expression = expression_of(operands, members)
            if first is None:
                last = value.op if isinstance(value.op, Reduce) else None
                op, origin = Fused(expression, last=last), value.origin
            else:
                op, origin = Fused(expression, first.op, len(first.inputs)), first.origin
            inputs = tuple(map(new.get, arguments, arguments))
            new[value] = Value(op, inputs, value.shape, value.dtype, origin)
    return graph.replaced(new)


def _groups(
    values: list[Value],
    users: dict[Value, list[Value]],
    results: set[Value],
    in_epilogue: set[Value],
    longest: int,
) -> tuple[dict[Value, list[Value]], dict[Value, Value]]:
    """Group the ops to fuse. A group is keyed by its root, which is its last op.

    Returns each root's members in reverse order, and each member's root.
    """
    groups: dict[Value, list[Value]] = {}
    group_of: dict[Value, Value] = {}
    for value in reversed(values):
        if isinstance(value.op, _ELEMENTWISE):
            after = users[value]
            root = None if value in results else group_of.get(after[0])
            if root is not None and (len(after) == 1 or len({*map(group_of.get, after)}) == 1):
                reduces = isinstance(root.op, Reduce)
                # Fuse only at the same shape: a broadcast value would be recomputed for each copy.
                if (
                    (root.inputs[0] if reduces else root).shape == value.shape
                    and len(groups[root]) < longest
                    and not (reduces and value in in_epilogue)
                ):
                    group_of[value] = root
                    groups[root].append(value)
                    continue
        elif not isinstance(value.op, Reduce):
            continue
        group_of[value], groups[value] = value, [value]
    return groups, group_of


def expression_of(operands: list[Value], members: list[Value]) -> FusedExpression:
    position = dict(zip(operands + members, count())).__getitem__
    steps = [
        (getattr(m.op, "name", "cast"), m.dtype, *map(position, m.inputs))
        for m in members
        if not isinstance(m.op, Reduce)
    ]
    return _spelt_out(tuple([x.dtype for x in operands]), *steps)


@lru_cache(1024)  # a network has the same few expressions over and over
def _spelt_out(inputs: tuple[DType, ...], *steps: tuple[Any, ...]) -> FusedExpression:
    instructions = (Instruction(name, dtype.name, tuple(rest)) for name, dtype, *rest in steps)
    return FusedExpression(tuple(dtype.name for dtype in inputs), tuple(instructions))
