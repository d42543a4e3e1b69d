"""Batch slicing: runs the first layers of a graph on a few samples at a time.

Each thread then keeps its samples' activations in its own cache, and needs no barrier between those
layers.
"""

from dataclasses import dataclass, replace
from operator import mul

from layerbook.ops.elementwise import Broadcast, Elementwise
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
from layerbook.ops.indexing import Indexing, Scatter
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.movement import Concat, Reshape, Slice, Transpose, View
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.reduction import Reduce

_SLICE_BYTES = 256 << 10  # target size of a slice's largest value; a slice has one sample or more
_LEAST_TERMS = 16  # in a slice's part of a sum over the batch; fewer would save no memory traffic
_WORTHWHILE_BYTES = 1 << 20  # a smaller batch fits the cache as it is
_LIGHT = 1 << 16  # this many weights stay in the cache from one slice to the next


@dataclass(frozen=True, eq=False)
class EachSlice(Op):
    """Runs a graph on each slice of its inputs, cut `counts` times along their first axes.

    An input that is no longer than the graph's own along an axis goes to each slice whole.
    """

    graph: Graph
    counts: tuple[int, ...]
    is_one_layer: bool = False

    def whole(self, part: Shape) -> Shape:
        """The shape of a result, from that of one slice's."""
        return *map(mul, part, self.counts), *part[len(self.counts) :]

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return (), inputs[0].dtype  # no array: each Result has one of its outputs


@dataclass(frozen=True)
class Result(Op):
    """One of an EachSlice's results, for the whole batch."""

    position: int

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        each = inputs[0].op
        assert isinstance(each, EachSlice)
        y = each.graph.results[self.position]
        return each.whole(y.shape), y.dtype


def sliced(graph: Graph, threads: int) -> Graph:
    largest = max(graph.inputs, key=lambda x: x.size, default=None)
    if largest is None or largest.ndim < 2 or (batch := largest.shape[0]) < 2:
        return graph
    values = ordered(graph.results)
    inside = _leading_part(values, batch)
    peak = max((x.size * x.dtype.itemsize for x in inside), default=0)
    size = _slice_size(batch, peak // batch, threads)
    if peak < _WORTHWHILE_BYTES or not size:
        return graph
    sums = _sums_over_batch(values, inside, batch, size)
    if not _reads_again([*inside, *sums]):
        return graph

    read = {x for y in values if y not in inside and y not in sums for x in y.inputs}
    read.update(graph.saved)
    outputs = [x for x in inside if x in graph.outputs]
    saved = [*(x for x in inside if x in read and x not in graph.outputs), *sums]
    arguments: dict[tuple[Value, bool], Value] = {}
    new: dict[Value, Value] = {}

    def argument(x: Value, cut: bool) -> Value:
        shape = (size, *x.shape[1:]) if cut else x.shape
        if x in new or (x.constant and not cut):
            return new.get(x, x)
        if x.constant and isinstance(x.op, Broadcast) and not x.inputs[0].shape:
            return Broadcast(shape)(*x.inputs)
        return arguments.setdefault((x, cut), placeholder(shape, x.dtype))

    for value in inside:
        shape = (size, *value.shape[1:])
        op = (
            replace(value.op, shape=shape)
            if isinstance(value.op, Reshape | Broadcast | Scatter)
            else value.op
        )
        with made_by(value.origin):
            inputs = tuple(map(argument, value.inputs, _cuts(value, batch)))
            new[value] = Value(op, inputs, shape, value.dtype)
    for value in sums:
        with made_by(value.origin):
            new[value] = value.op(argument(value.inputs[0], True))
    inner = Graph(tuple(arguments.values()), tuple(outputs), tuple(saved)).replaced(new)
    op = EachSlice(inner, (batch // size,))
    with made_by(f"up to {list(inside)[-1].origin}"):
        each = op(*(x for x, _ in arguments))
    new = {x: Result(i)(each) for i, x in enumerate(outputs + saved)}
    for value in values:
        if value not in inside:
            with made_by(value.origin):
                new[value] = value.op(new[value]) if value in sums else rebuilt(value, new)
    return graph.replaced(new)


def _reads_again(values: list[Value]) -> bool:
    """Whether they make several passes over memory. One pass has nothing to keep in the cache."""
    passes = [x for x in values if not isinstance(x.op, Elementwise | View)]
    if len(passes) != 1:
        return bool(passes)
    (lone,) = passes
    if not isinstance(lone.op, Reduce):
        return len(values) > 1 or isinstance(lone.op, Convolution)
    later = {lone}
    for value in values:
        if not later.isdisjoint(value.inputs):
            later.add(value)
    return any(x.size > lone.size for x in later)


def _sums_over_batch(
    values: list[Value], inside: dict[Value, None], batch: int, size: int
) -> dict[Value, None]:
    """Sums, such as a bias's gradient, whose terms a slice has in the cache. Each adds its own."""
    sums = [
        y
        for y in values
        if isinstance(y.op, Reduce)
        and (y.op.mode, y.op.axes[:1], y.inputs[0].shape[:1]) == ("Sum", (0,), (batch,))
        and y.inputs[0].size // batch * size >= _LEAST_TERMS * y.size > 0
    ]
    if not sums:
        return {}
    at_hand = {x for value in inside for x in (value, *value.inputs) if not x.constant}
    earlier = set(ordered(inside))  # the slices need these whole
    return {y: None for y in sums if y.inputs[0] in at_hand and y not in earlier}


def _slice_size(batch: int, sample_bytes: int, threads: int) -> int:
    """Samples in a slice, such that the threads share the slices evenly; or 0."""
    most = min(max(_SLICE_BYTES // max(sample_bytes, 1), 1), batch // threads)
    for size in range(most, most // 8, -1):
        slices, rest = divmod(batch, size)
        if not rest and slices > 1 and (slices % threads == 0 or slices >= 4 * threads):
            return size
    return 0


def _leading_part(values: list[Value], batch: int) -> dict[Value, None]:
    """The values that can be computed per slice, up to the first op that needs the whole batch."""
    inside: dict[Value, None] = {}
    later: set[Value] = set()
    for value in values:
        if value.constant or not value.inputs:
            continue
        cuts = _cuts(value, batch)
        whole = [x for x, cut in zip(value.inputs, cuts) if not cut]
        if any(cuts) and later.isdisjoint(value.inputs) and not any(x in inside for x in whole):
            inside[value] = None
        elif value.shape[:1] == (batch,) or any(x in inside or x in later for x in value.inputs):
            later.add(value)
    # Do not end inside a chain of elementwise ops: splitting a fused expression needs extra
    # kernels.
    users = readers(values)
    for value in reversed(list(inside)):
        after = users[value]
        if after and all(isinstance(x.op, Elementwise) and x not in inside for x in after):
            del inside[value]
    return inside


def _cuts(value: Value, batch: int) -> list[bool]:
    """Which inputs to slice to compute a slice of this value. Empty if it is not to be sliced."""
    op, inputs = value.op, value.inputs
    if value.shape[:1] != (batch,) or not value.size:
        return []
    batched = [x.ndim == value.ndim and x.shape[0] == batch for x in inputs]
    match op:
        case Elementwise() | Pool() | ArgPool():
            return batched
        case Indexing(leading=0):
            return []
        case ArgPoolInRegions() | Indexing():
            return [x.shape[0] == batch for x in inputs]
        case Reshape():
            return [inputs[0].shape[:1] == (batch,)]
        case Transpose() if op.axes[0] == 0:
            return batched
        case Slice() | Concat() if op.axis != 0:
            return batched
        case Reduce() if 0 not in op.axes:
            return batched
        case MatMul() if value.ndim > 2 and batched[1]:
            return batched
        case MatMul() if batched[0] and inputs[1].constant and inputs[1].size <= _LIGHT:
            return [True, False]
        case Convolution() | TransposedConvolution() if _spreads_its_weights(value):
            return [True, False]
    return []


def _spreads_its_weights(convolution: Value) -> bool:
    """Whether one sample has enough pixels to amortise fetching the weights."""
    weight = convolution.inputs[1]
    pixels = convolution.size // (convolution.shape[0] * convolution.shape[1])
    # Winograd has 4 times the weights, and uses each once for 16 pixels.
    least = 28 * 28 if weight.shape[2:] == (3, 3) else 14 * 14
    return weight.constant and (weight.size <= _LIGHT or pixels >= least)
