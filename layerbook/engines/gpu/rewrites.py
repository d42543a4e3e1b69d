"""Rewrites a graph until each op is a GPU kernel, a cuDNN call or a view."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from layerbook.engines.gpu.gemm import Convolving
from layerbook.engines.gpu.loops import only_rounds
from layerbook.engines.gpu.windows import Regions
from layerbook.ops.attention import Attention
from layerbook.ops.elementwise import Broadcast, Cast, Function, cast, full
from layerbook.ops.fusion import LONGEST, Fused, FusedExpression, Instruction, fused, is_fusible
from layerbook.ops.graph import (
    FLOAT,
    HALF,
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
from layerbook.ops.indexing import Gather, Indexing, Scatter
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import Concat, Reshape, Transpose, View
from layerbook.ops.passes import deduplicated, expanded, substituted
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.reduction import Reduce
from layerbook.ops.verifier import verified
from layerbook.ops.volumes import without_volumes
from layerbook.ops.windows import Bins, Windows, transposed

Accepts: TypeAlias = Callable[[Op, Value], bool]  # whether cuDNN can run an op on this input


@dataclass(frozen=True)
class Unpool(Op):
    """A Scatter to indices that pooling chose in these windows, so it can run as a gather."""

    windows: tuple[Windows, ...]
    overwrite: bool

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:2], *(axis.length for axis in self.windows)), inputs[0].dtype


@dataclass(frozen=True)
class MaxGradient(Op):
    """The gradient of max pooling as cuDNN takes it: from dy, x and y, with no positions."""

    windows: tuple[Windows, ...]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[1].shape, inputs[0].dtype


_TAKES_EPILOGUE = Convolving | MatMul | Attention | Pool | Gather | Unpool | MaxGradient


class _Native:
    """The composites that have a kernel here."""

    def __contains__(self, op: object) -> bool:
        return isinstance(op, Attention)


def kernels_only(
    graph: Graph,
    accepts: Accepts = lambda op, x: False,
    saved: Sequence[Value] = (),
    stored: Sequence[DType] = (),
    longest: int = LONGEST,
) -> Graph:
    """Run all the GPU's passes.

    For a backward graph, `saved` are the forward values that its first inputs stand for, and
    `stored` are the dtypes in which the forward plan really saves them. `longest` bounds the
    instructions of a fused expression.
    """
    graph = deduplicated(expanded(graph, _Native()))
    adapted = _reading_maxima(_saving_maxima(graph, accepts), accepts, saved)
    graph = verified("cuDNN's max gradients", graph, adapted, keeps=["outputs"])
    graph = without_volumes(graph, stays=lambda y: bool(y.inputs) and accepts(y.op, y.inputs[0]))
    chosen = graph.rewritten(partial(_choose, accepts, dict(zip(graph.inputs, saved))))
    graph = deduplicated(expanded(verified("kernel selection", graph, chosen), _Native()))
    checked = partial(verified, reads_half=True)
    graph = checked("reading half", graph, _in_half(graph, stored), keeps=["outputs"])
    graph = checked("parting epilogues", graph, _epilogues_apart(graph))
    graph = checked("fusion", graph, fused(graph, _takes_epilogue, longest), removes=is_fusible)
    return checked("storing half", graph, _rounded_at_once(graph))


def _takes_epilogue(value: Value, operands: Sequence[Value], result: Value) -> bool:
    elementwise = not isinstance(result.op, Reduce) and value.shape == result.shape
    return elementwise and isinstance(value.op, _TAKES_EPILOGUE)


def _choose(accepts: Accepts, sources: Mapping[Value, Value], value: Value) -> Value | None:
    op, inputs = value.op, value.inputs
    if value.constant or not inputs:
        return None
    if not value.size or (isinstance(op, Indexing) and not all(x.size for x in inputs)):
        return full(value.shape, 0, value.dtype)
    x = inputs[0]
    match op:
        case Attention() if not all(each.size for each in inputs):
            return substituted(op.definition(*inputs), inputs, partial(_choose, accepts, sources))
        case Pool() if op.whole and not accepts(op, x):
            simpler = op.definition(x)
            assert simpler is not None
            return substituted(simpler, inputs, partial(_choose, accepts, sources))
        case ArgPool():
            return op.definition(*inputs)
        case Reduce(mode, axes) if mode != "Product" and axes == tuple(range(2, x.ndim)):
            # Global pooling that differentiation turned into a reduction: give it back to cuDNN,
            # unless it can fuse with an elementwise op before it.
            pool = Pool(mode, tuple(Bins(length, 1) for length in x.shape[2:]))
            if not isinstance(x.op, Function) and accepts(pool, x):
                return Value(pool, inputs, value.shape, value.dtype)
        case Broadcast() if x.shape == value.shape[:2] + (1,) * (value.ndim - 2):
            # The gradient of global sum pooling.
            pool = Pool("Sum", tuple(transposed(Bins(length, 1)) for length in value.shape[2:]))
            if accepts(pool, x):
                return pool(x)
        case Scatter() if value.ndim < 5:
            arg_pool = sources.get(inputs[1], inputs[1]).op
            if isinstance(arg_pool, ArgPool):
                windows = arg_pool.windows
            elif isinstance(arg_pool, ArgPoolInRegions):
                windows = tuple(map(Regions, value.shape[2:], x.shape[2:], arg_pool.size))
            else:
                return None
            return Value(Unpool(windows, op.overwrite), inputs, value.shape, value.dtype)
    return None


def _maxima(saved: Sequence[Value], accepts: Accepts) -> dict[int, Pool]:
    """The max poolings whose argmax is saved and whose gradient cuDNN can compute, by index."""
    return {
        i: Pool("Max", value.op.windows)
        for i, value in enumerate(saved)
        if isinstance(value.op, ArgPool)
        and value.op.mode == "Max"
        and accepts(MaxGradient(value.op.windows), value.inputs[0])
    }


def _saving_maxima(graph: Graph, accepts: Accepts) -> Graph:
    """For cuDNN's max-pool gradient, save x instead of each argmax, and append y to `saved`."""
    saved, pooled = list(graph.saved), {}
    for i, pool in _maxima(graph.saved, accepts).items():
        (saved[i],) = saved[i].inputs
        saved.append(pool(saved[i]))
        pooled[ArgPool("Max", pool.windows)] = pool

    def rule(value: Value) -> Value | None:
        if isinstance(value.op, Gather):
            x, picked = value.inputs
            if picked.op in pooled and picked.inputs[0] is x:
                return pooled[picked.op](x)
        return None

    return replace(graph, saved=tuple(saved)).rewritten(rule)


def _reading_maxima(graph: Graph, accepts: Accepts, saved: Sequence[Value]) -> Graph:
    """Adapt the backward graph to `_saving_maxima`. Other users of an argmax recompute it."""
    first, rest = list(graph.inputs[: len(saved)]), graph.inputs[len(saved) :]
    picks, pooled = {}, {}
    for i, pool in _maxima(saved, accepts).items():
        (source,) = saved[i].inputs
        x, y = placeholder(source.shape, source.dtype), placeholder(saved[i].shape, source.dtype)
        picks[first[i]] = picked = saved[i].op(x)
        pooled[picked] = MaxGradient(pool.windows), x, y
        first[i] = x
        first.append(y)

    def rule(value: Value) -> Value | None:
        if isinstance(value.op, Scatter) and not value.op.overwrite and value.inputs[1] in pooled:
            op, x, y = pooled[value.inputs[1]]
            return Value(op, (value.inputs[0], x, y), value.shape, value.dtype)
        return picks.get(value)

    return replace(graph, inputs=(*first, *rest)).rewritten(rule)


def _in_half(graph: Graph, stored: Sequence[DType]) -> Graph:
    """Drop half-to-float32 casts: kernels widen as they load, so no copy is needed."""
    halves = {x: placeholder(x.shape, t) for x, t in zip(graph.inputs, stored) if t != x.dtype}
    graph = graph.rewritten(lambda x: cast(halves[x], x.dtype) if x in halves else _reading_half(x))
    inputs = tuple(halves.get(x, x) for x in graph.inputs)
    return Graph(inputs, graph.outputs, tuple(map(_narrow, graph.saved)))


def _reading_half(value: Value) -> Value | None:
    op = value.op
    narrow = tuple(map(_narrow, value.inputs))
    if narrow == value.inputs:
        return _rounded_before_views(value.inputs[0]) if op == Cast(HALF) else None
    if isinstance(op, Cast) and op.dtype == HALF:
        return narrow[0]
    if isinstance(op, View | Broadcast | Concat) and all(x.dtype == HALF for x in narrow):
        return cast(Value(op, narrow, value.shape, HALF), FLOAT)
    if isinstance(op, Function | Cast | Reduce):  # each reader gets its own cast, to fuse
        narrow = tuple(cast(x, old.dtype) for x, old in zip(narrow, value.inputs))
    # Constants are folded by the reference, which computes in the inputs' dtype.
    elif value.constant:
        return None
    return Value(op, narrow, value.shape, value.dtype)


def _rounded_before_views(x: Value) -> Value | None:
    """Attention's heads are merged before they are rounded. Let its kernel round them."""
    if isinstance(x.op, Attention) and x.dtype == FLOAT:
        return cast(x, HALF)
    if (
        isinstance(x.op, Reshape | Transpose)
        and (y := _rounded_before_views(x.inputs[0])) is not None
    ):
        return Value(x.op, (y,), x.shape, HALF)
    return None


def _epilogues_apart(graph: Graph) -> Graph:
    """Where the epilogues of two kernels meet, as in a residual sum, end all of them but one.

    Otherwise one kernel would store its bare result, and the other apply both normalisations, which
    cuDNN cannot. A view ends a fused expression.
    """
    users, results = readers(graph.values), set(graph.results)
    open_ends: set[Value] = set()  # kernels' results, and the elementwise ops that alone follow
    new: dict[Value, Value] = {}
    for old in graph.computed:
        met = [x for x in dict.fromkeys(old.inputs) if x in open_ends and x.shape == old.shape]
        met = met if isinstance(old.op, Function | Cast) else []
        for x in met[1:]:
            if isinstance(x.op, Function | Cast):
                with made_by(x.origin):
                    new[x] = cast(Reshape(x.shape)(_narrow(new[x])), x.dtype)
        new[old] = rebuilt(old, new)
        is_open = len(users[old]) == 1 and old not in results
        if is_open and (met or isinstance(old.op, _TAKES_EPILOGUE)):
            open_ends.add(old)
    return graph.replaced(new)


def _rounded_at_once(graph: Graph) -> Graph:
    """Make a kernel store half if all its readers only round its result to half.

    Fusion misses this when an expression reads two kernels, since it can be the epilogue of only
    one.
    """
    users = readers(ordered(graph.results))
    rounding = FusedExpression((FLOAT.name,), (Instruction("cast", HALF.name, (0,)),))
    new: dict[Value, Value] = {}
    for old, others in users.items():
        with made_by(old.origin):
            new[old] = value = rebuilt(old, new)
            bare = (
                isinstance(old.op, _TAKES_EPILOGUE)
                and not old.constant
                and old not in graph.results
            )
            if bare and old.dtype == FLOAT and all(_only_rounds(other, old) for other in others):
                op = Fused(rounding, old.op, len(old.inputs))
                new[old] = Value(op, value.inputs, old.shape, HALF)
    return graph.replaced(new)


def _only_rounds(reader: Value, x: Value) -> bool:
    op = reader.op
    if not isinstance(op, Fused) or x in reader.inputs[: op.arity]:
        return False
    return only_rounds(op.expression, reader.inputs.index(x) - op.arity + bool(op.first))


def _narrow(value: Value) -> Value:
    widens = isinstance(value.op, Cast) and value.dtype == FLOAT and value.inputs[0].dtype == HALF
    return value.inputs[0] if widens else value
