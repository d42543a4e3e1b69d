"""If. Its condition is a constant, a comparison of free lengths, or a value that calls compute."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.ops.types import BOOL
from layerbook.serialization.building.branching import (
    Branch,
    Condition,
    masked,
    only_if,
    required,
    switched,
)
from layerbook.serialization.building.operators.arithmetic import negation, where
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.values import (
    Operand,
    ShapeTensor,
    Variable,
)
from layerbook.serialization.onnx.reading.graphs import Graph, Node

if TYPE_CHECKING:
    from layerbook.serialization.onnx.reading.walk import Walk

_STATIC = ShapeTensor | np.ndarray


class Fork(Exception):
    """An If whose branches cannot be joined: the rest of the graph must be read for each."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


def chosen(walk: "Walk", node: Node) -> list[Any] | None:
    """The outputs of an If, or None after a problem."""
    proto, graphs = node.proto, [node.graphs.get(f"{side}_branch") for side in ("then", "else")]
    then, otherwise = graphs
    counts = {len(proto.output), *(len(graph.outputs) for graph in graphs if graph)}
    if not then or not otherwise or len(proto.input) != 1 or len(counts) > 1:
        raise FormatError("it needs a condition, and two branches that each give all its outputs")
    if not walk.has_inputs(proto):
        walk.run([*then.nodes, *otherwise.nodes])  # to find their own problems
        return None
    truth = reshaped(walk.builder, walk.tensor(proto.input[0]), ())
    if truth.dtype != BOOL:
        raise FormatError(f"its condition must be a boolean, got {truth.dtype}")
    if isinstance(truth, Variable):
        return _by_value(walk, truth, then, otherwise)
    if isinstance(truth, np.ndarray):
        return walk.through(then if truth else otherwise)
    condition = Condition.of(truth.elements.item())
    if (holds := condition.proved(walk.builder)) is not None:
        return walk.through(then if holds else otherwise)
    return _by_lengths(walk, condition, truth, then, otherwise)


def _by_lengths(
    walk: "Walk", condition: Condition, truth: ShapeTensor, then: Graph, otherwise: Graph
) -> list[Any] | None:
    """A layer that runs one branch or the other, if what comes after can take either's outputs."""
    if any(walk.values.get(name, True) is None for name in (*then.takes, *otherwise.takes)):
        walk.run([*then.nodes, *otherwise.nodes])
        return None
    first, a = _tried(walk, condition, lambda fork: fork.through(then))
    second, b = _tried(walk, ~condition, lambda fork: fork.through(otherwise))
    if first.problems or second.problems or not all(map(_can_join, a, b)):
        raise Fork(condition)
    builder = walk.builder
    results: list[Any] = [
        x if x is y else where(builder, truth, x, y) if _are_lengths(x, y) else None
        for x, y in zip(a, b)
    ]
    if data := [i for i, y in enumerate(results) if y is None]:
        branches = _branch(first, [a[i] for i in data]), _branch(second, [b[i] for i in data])
        for i, y in zip(data, switched(builder, condition, *branches)):
            results[i] = y
    return results


def _are_lengths(a: Operand, b: Operand) -> bool:
    """Whether two outputs are such that a later node may need one as a shape."""
    return isinstance(a, _STATIC) and isinstance(b, _STATIC) and a.dtype.kind != "f"


def _can_join(a: Any, b: Any) -> bool:
    if not (isinstance(a, Variable | _STATIC) and isinstance(b, Variable | _STATIC)):
        return a is b
    if isinstance(a, _STATIC) and isinstance(b, _STATIC) and a.ndim:
        # Later nodes may need these as constants, such as a weight or a list of axes.
        return a is b or (_are_lengths(a, b) and a.shape == b.shape)
    return a.ndim == b.ndim


def each_way(
    walk: "Walk", condition: Condition, rest: Callable[["Walk"], list[Variable]]
) -> list[Variable]:
    """The outputs of the rest of a graph, read where a condition holds and where it does not.

    Exporters write a branch for every squeeze of a free length. Mostly the nodes that follow fit
    only one of the two, and then its condition is a requirement on calls.
    """
    sides = [(side, *_tried(walk, side, rest)) for side in (condition, ~condition)]
    possible = [(side, Branch(fork.builder, y)) for side, fork, y in sides if not fork.problems]
    for _, fork, _ in sides:
        if not possible or _may_be_ours(fork):
            walk.problems.update(fork.problems)
    if walk.problems:
        return []
    if len(possible) == 1:
        return required(walk.builder, *possible[0])
    return switched(walk.builder, condition, *(branch for _, branch in possible))


def _may_be_ours(fork: "Walk") -> bool:
    """Whether a branch failed that the file may well be able to run, if only at its own batch."""
    return fork.problems.are_of_support() or bool(fork.problems and fork.builder.batch)


def _tried(
    walk: "Walk", condition: Condition, run: Callable[["Walk"], list[Any]]
) -> tuple["Walk", list[Any]]:
    fork = walk.forked(condition.assumed(walk.builder))
    with fork.builder.facts.active():
        return fork, run(fork)


def _branch(fork: "Walk", outputs: list[Operand]) -> Branch:
    with fork.builder.facts.active():
        return Branch(fork.builder, [*map(fork.builder.variable, outputs)])


def _by_value(walk: "Walk", truth: Variable, then: Graph, otherwise: Graph) -> list[Any] | None:
    """Both branches are computed, and one's outputs are selected."""
    builder = walk.builder
    possible: list[tuple[Variable, list[Any]]] = []
    forks = []
    for holds, graph in (truth, then), (builder.variable(negation(builder, truth)), otherwise):
        forks.append(fork := walk.forked(builder.forked()))
        with fork.builder.facts.active():
            for name in graph.takes:
                if isinstance(x := fork.values.get(name), Variable) and name not in graph.outputs:
                    fork.values[name] = masked(fork.builder, holds, x)
            fork.run(graph.nodes)
        if not fork.problems:
            builder.adopt(fork.builder)
            possible.append((holds, [*map(fork.tensor, graph.outputs)]))
    if not possible or any(map(_may_be_ours, forks)):
        for fork in forks:
            walk.problems.update(fork.problems)
        return None
    if any(y is None for _, outputs in possible for y in outputs):
        return None
    if len(possible) == 1:
        ((holds, outputs),) = possible
        return [only_if(builder, holds, builder.variable(y)) for y in outputs]
    pairs = list(zip(*(outputs for _, outputs in possible)))
    for a, b in pairs:
        if not dims.same_shape(a.shape, b.shape):
            raise FormatError(
                f"its branches give shapes {a.shape} and {b.shape}, and a size that depends on the "
                "data is not supported; export each branch as a model, or fix the condition's value"
            )
    return [where(builder, truth, a, b) for a, b in pairs]
