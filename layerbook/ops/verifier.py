"""The graph verifier. Every pass hands it its output; it checks only if `enabled`, as in tests."""

from collections.abc import Callable, Iterator, Sequence

from layerbook import dims
from layerbook.errors import LayerbookError
from layerbook.ops.fusion import Fused
from layerbook.ops.graph import (
    FLOAT,
    HALF,
    Constant,
    DType,
    Graph,
    Placeholder,
    Scalar,
    Shape,
    Value,
    ordered,
    placeholder,
)

enabled = False


class BrokenGraphError(AssertionError):
    """A pass broke an invariant of the graph. That is our mistake, never a user's."""


def verified(
    name: str,
    before: Graph,
    after: Graph,
    *,
    keeps: Sequence[str] = ("inputs", "outputs", "saved"),
    removes: Callable[[Value], bool] = lambda value: False,
    reads_half: bool = False,
) -> Graph:
    """`after`, which the pass `name` made from `before`, once it is checked.

    `keeps` are the parts of the graph's interface that the pass may not change. `removes` is true
    of values that it must not leave. With `reads_half`, a float32 op may have float16 inputs.
    """
    if enabled:
        problems = [*_changes(before, after, keeps), *_faults(after, removes, reads_half)]
        if problems:
            raise BrokenGraphError(f"after {name}: {'; '.join(problems[:5])}")
    return after


def _changes(before: Graph, after: Graph, keeps: Sequence[str]) -> Iterator[str]:
    for part in keeps:
        old, new = getattr(before, part), getattr(after, part)
        kept = (a is b if part == "inputs" else _has(b, a.shape, a.dtype) for a, b in zip(old, new))
        if len(old) != len(new) or not all(kept):
            yield f"the {part} changed from {list(old)} to {list(new)}"


def _faults(graph: Graph, removes: Callable[[Value], bool], reads_half: bool) -> Iterator[str]:
    declared = set(graph.inputs)
    if len(declared) < len(graph.inputs) or any(type(x.op) is not Placeholder for x in declared):
        yield f"the inputs {list(graph.inputs)} are not distinct placeholders"
    for value in ordered(graph.results):
        if isinstance(value.op, Placeholder):
            fault = None if value in declared else "is not among the graph's inputs"
        else:
            fault = "should be gone" if removes(value) else _against_rule(value, reads_half)
        if fault:
            yield f"{value!r}{value.origin and f' of {value.origin}'} {fault}"


def _against_rule(value: Value, reads_half: bool) -> str | None:
    """How a value disagrees with its op's rule for shape and type, if it does."""
    if any(isinstance(n, dims.Dim) for x in (value, *value.inputs) for n in x.shape):
        return None  # applying a rule to free lengths would add constraints to the model
    if any(n < 0 for n in value.shape):
        return "has a negative length"
    try:
        shape, dtype = _rule(value, _as_read(value) if reads_half else value.inputs)
    except (LayerbookError, TypeError, ValueError, IndexError) as error:
        return f"cannot be made from {list(value.inputs)}: {error}"
    return None if _has(value, shape, dtype) else f"should be {dtype}{list(shape)}"


def _rule(value: Value, inputs: Sequence[Value]) -> tuple[Shape, DType]:
    if isinstance(value.op, Scalar):
        return (), value.dtype
    if isinstance(value.op, Constant):
        return value.op.array.shape, value.op.array.dtype
    return value.op.result(*inputs)


def _as_read(value: Value) -> list[Value]:
    """The inputs, with float16 ones widened where the op works in float32."""
    op, widens = value.op, [value.dtype != HALF] * len(value.inputs)
    if isinstance(op, Fused):
        types = op.expression.inputs
        types = types[:1] * op.arity + types[1:] if op.first else types
        widens = [name != HALF.name for name in types]
    return [
        placeholder(x.shape, FLOAT) if widen and x.dtype == HALF else x
        for x, widen in zip(value.inputs, widens, strict=True)
    ]


def _has(value: Value, shape: Shape, dtype: DType) -> bool:
    return value.dtype == dtype and dims.same_shape(value.shape, shape)
