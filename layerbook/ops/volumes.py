"""3-D windows as 2-D ones, for the engines whose kernels know only rows and columns.

A volume (N, C, D, H, W) is folded into a batch of planes (D * N, C, H, W). Depth goes outermost,
so that the planes which one depth tap of a window meets are a slice of that batch, with no copy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import TypeAlias

import numpy as np

from layerbook.ops.elementwise import Broadcast, Elementwise, broadcast, full
from layerbook.ops.graph import INDEX, Array, Graph, Op, Placeholder, Shape, Value, constant
from layerbook.ops.indexing import Gather
from layerbook.ops.linear import Convolution, ConvolutionWeightGradient, TransposedConvolution
from layerbook.ops.movement import (
    Concat,
    Reshape,
    concat,
    count,
    pad,
    reshape,
    section,
    transpose,
)
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool, gather_spatial
from layerbook.ops.verifier import verified
from layerbook.ops.windows import Runs, Sliding, Windows

Layout: TypeAlias = Callable[[Value], Value]
_MOST_STACKED = 32  # channels; a product over fewer is too short to pay for a pass over its result


def without_volumes(
    graph: Graph,
    laid_out: Layout = lambda planes: planes,
    stays: Callable[[Value], bool] = lambda value: False,
) -> Graph:
    """The graph with every 3-D window decomposed, but for global pooling, which is a reduction.

    `laid_out` gives planes in the layout that the engine's convolutions read, once for all taps.
    `stays` is true of the values that a library can compute whole.
    """
    if not any(len(value.shape) == 5 for value in graph.computed):
        return graph
    rule = _Folding(laid_out).rule
    planes = graph.rewritten(lambda y: None if stays(y) else rule(y))
    return verified(
        "folding volumes", graph, planes, removes=lambda y: _has_3d_windows(y) and not stays(y)
    )


def _has_3d_windows(value: Value) -> bool:
    op = getattr(value.op, "forward", value.op)
    if value.ndim != 5 or value.constant or (isinstance(op, Pool) and op.whole):
        return False
    return isinstance(op, Convolution | Pool | ArgPool | ArgPoolInRegions)


class _Folding:
    """Remembers the planes behind each volume, so that a run of layers stays folded."""

    def __init__(self, laid_out: Layout) -> None:
        self._laid_out = laid_out
        self._planes: dict[Value, Value] = {}

    def rule(self, y: Value) -> Value | None:
        if not _has_3d_windows(y):
            return self._kept_folded(y)
        op, (x, *rest) = y.op, y.inputs
        if not (y.size and x.size):
            return full(y.shape, 0, y.dtype)
        match op:
            case Convolution():
                planes = _convolution(op, self._laid_out(self._folded(x)), *rest)
            case TransposedConvolution():
                planes = _transposed(op.forward, self._laid_out(self._folded(x)), *rest)
            case ConvolutionWeightGradient():
                return _weight_gradient(
                    op.forward, *(self._laid_out(self._folded(v)) for v in y.inputs)
                )
            case Pool("Positive" | "Abs") | ArgPool("Positive" | "Abs"):
                return _stochastic(op, y.shape, x, *rest)
            case Pool():
                return self._pool(op, x)
            case _:
                return _arg_max(op, y.shape, x, *rest)
        return self._unfolded(planes, x.shape[0])

    def _folded(self, x: Value) -> Value:
        if x in self._planes:
            return self._planes[x]
        batch, channels, depth, *plane = x.shape
        return reshape(transpose(x, (2, 0, 1, 3, 4)), (depth * batch, channels, *plane))

    def _unfolded(self, planes: Value, batch: int) -> Value:
        y = transpose(_by_depth(planes, planes.shape[0] // batch), (1, 2, 0, 3, 4))
        self._planes[y] = planes
        return y

    def _kept_folded(self, y: Value) -> Value | None:
        """The same op on planes. A bias or an activation can then fuse with its convolution."""
        op, folded = y.op, [self._planes.get(x) for x in y.inputs]
        if isinstance(op, Broadcast) or all(planes is None for planes in folded):
            return None
        if op == Concat(1) and y.size:
            return self._unfolded(op(*map(self._folded, y.inputs)), y.shape[0])
        if not isinstance(op, Elementwise):
            return None
        operands = []
        for x, planes in zip(y.inputs, folded):
            if planes is not None and x.shape == y.shape:
                operands.append(planes)
            elif x.constant and not x.ndim:
                operands.append(x)
            elif x.constant and x.ndim in (4, 5) and x.size == x.shape[-4]:  # one for each channel
                operands.append(reshape(x, (1, x.size, 1, 1)))
            else:
                return None
        return self._unfolded(op(*operands), y.shape[0])

    def _pool(self, op: Pool, x: Value) -> Value:
        """Pools each plane and then the depth, so that the first of equal values still wins."""
        depth, is_in_c_order = op.windows[0], isinstance(x.op, Placeholder)

        def in_planes(x: Value) -> Value:
            pool = Pool(op.mode, op.windows[1:])
            if not is_in_c_order:
                return self._unfolded(pool(self._folded(x)), x.shape[0])
            # In C order, depth joins the channels with no copy.
            y = pool(reshape(x, (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])))
            return reshape(y, (*x.shape[:3], *y.shape[2:]))

        def in_depth(x: Value) -> Value:
            columns = _each_alone(prod(x.shape[3:]))
            y = Pool(op.mode, (depth, columns))(reshape(x, (*x.shape[:3], columns.length)))
            return reshape(y, (*y.shape[:3], *x.shape[3:]))

        if depth == _each_alone(depth.length):
            return in_planes(x)
        enlarges = op.mode == "Sum" and depth.count > depth.length  # so less lies in between
        return in_planes(in_depth(x)) if enlarges else in_depth(in_planes(x))


def _each_alone(length: int) -> Sliding:
    return Sliding(length, length, 1)


def _by_depth(planes: Value, depth: int) -> Value:
    return reshape(planes, (depth, planes.shape[0] // depth, *planes.shape[1:]))


def _taps(planes: Value, depth: Sliding) -> list[Value]:
    """For each depth tap, the planes that it meets in all the windows."""
    batch, reach = planes.shape[0] // depth.length, (depth.count - 1) * depth.stride + 1
    length = reach + depth.span - 1
    after = length - depth.before - depth.length
    padded = _by_depth(pad(planes, 0, depth.before * batch, after * batch), length)
    shape, starts = (depth.count * batch, *planes.shape[1:]), range(0, depth.span, depth.dilation)
    return [reshape(section(padded, 0, n, n + reach, depth.stride), shape) for n in starts]


def _filter(weight: Value, tap: int) -> Value:
    return reshape(section(weight, 2, tap, tap + 1), (*weight.shape[:2], *weight.shape[3:]))


def _total(terms: list[Value]) -> Value:
    """Their sum. A view ends each fused expression, or all terms would be in memory at once."""
    return reduce(lambda total, term: Reshape(total.shape)(total) + term, terms)


def _in_plane(op: Convolution) -> Convolution:
    return replace(op, windows=op.windows[1:])


def _padded_taps(op: Convolution, planes: Value) -> tuple[Convolution, list[Value]]:
    """The 2-D convolution and the taps' planes. These are padded together, and not one by one."""
    depth, *windows = op.windows
    if depth.size > 1:
        for axis, each in enumerate(windows):
            planes = pad(planes, 2 + axis, each.before, each.after)
            windows[axis] = replace(each, length=planes.shape[2 + axis], before=0, after=0)
    return replace(op, windows=tuple(windows)), _taps(planes, depth)


def _convolution(op: Convolution, planes: Value, weight: Value) -> Value:
    """A 2-D convolution for each depth tap; or one, with the taps stacked as channels.

    Stacking copies the input once for each tap, so it is for narrow inputs and disjoint windows.
    """
    depth, (outputs, channels, size, *window) = op.windows[0], weight.shape
    if op.groups == 1 and (size * channels <= _MOST_STACKED or size <= depth.stride):
        filters = reshape(transpose(weight, (0, 2, 1, 3, 4)), (outputs, size * channels, *window))
        return _in_plane(op)(concat(_taps(planes, depth), 1), filters)
    op, taps = _padded_taps(op, planes)
    return _total([op(x, _filter(weight, tap)) for tap, x in enumerate(taps)])


def _transposed(forward: Convolution, planes: Value, weight: Value) -> Value:
    """Output planes that are a whole stride apart use the same taps. These sets are interleaved."""
    depth, op = forward.windows[0], TransposedConvolution(_in_plane(forward))
    shape = op.result(planes, weight)[0][1:]
    batch, longest = planes.shape[0] // depth.count, -(-depth.length // depth.stride)
    phases = []
    for used, windows, _ in depth.phases():
        met = _taps(planes, replace(windows, count=longest)) if used else []
        terms = [op(x, _filter(weight, tap)) for tap, x in zip(reversed(used), met)]
        phases.append(_total(terms) if terms else full((longest * batch, *shape), 0, planes.dtype))
    if len(phases) == 1:
        return phases[0]
    interleaved = concat([_by_depth(phase, longest) for phase in phases], 1)
    y = reshape(interleaved, (prod(interleaved.shape[:2]), *shape))
    return section(y, 0, 0, depth.length * batch)


def _weight_gradient(forward: Convolution, planes: Value, dy: Value) -> Value:
    op, taps = _padded_taps(forward, planes)
    filters = [ConvolutionWeightGradient(op)(x, dy) for x in taps]
    return concat([reshape(f, (*f.shape[:2], 1, *f.shape[2:])) for f in filters], 2)


def _arg_max(op: Op, shape: Shape, x: Value, *starts: Value) -> Value:
    """The winner in each plane of a window, and then the first winner among those."""
    (batch, channels, depth, height, width), columns = x.shape, prod(shape[3:])
    planes = reshape(x, (batch, channels * depth, height, width))
    by_depth = batch, channels, depth, columns

    def for_each_plane(start: Value) -> Value:
        samples, _, windows = start.shape
        once = reshape(start, (samples, channels, 1, windows))
        copies = broadcast(once, (samples, channels, depth, windows))
        return reshape(copies, (samples, channels * depth, windows))

    in_depth: Op
    if isinstance(op, ArgPool):
        found = ArgPool(op.mode, op.windows[1:])(planes)
        in_depth = ArgPool(op.mode, (op.windows[0], _each_alone(columns)))
    else:
        assert isinstance(op, ArgPoolInRegions)
        found = ArgPoolInRegions(op.size[1:])(planes, *map(for_each_plane, starts[1:]))
        in_depth = ArgPoolInRegions((op.size[0], 1))
        starts = starts[0], broadcast(count((columns,), INDEX), (*starts[0].shape[:2], columns))
    chosen = in_depth(reshape(gather_spatial(planes, found), by_depth), *starts)
    in_volume = reshape(found, by_depth) + count((depth, 1), INDEX) * (height * width)
    return reshape(gather_spatial(in_volume, chosen), shape)


@dataclass(frozen=True)
class _Stacked(Windows):
    """Windows over a copy of a volume in which the rows of each 3-D window follow one another."""

    depth: Windows
    down: Windows

    def runs(self) -> Runs:
        sizes = np.outer(self.depth.runs().sizes, self.down.runs().sizes).ravel()
        return Runs(sizes.cumsum() - sizes, sizes)


def _stacked_rows(depth: Windows, down: Windows) -> Array:
    """Which of the volume's D * H rows each row of that copy is."""
    (z, has_z), (y, has_y) = depth.runs().elements(), down.runs().elements()
    rows = z[:, None, :, None] * down.length + y[:, None]
    return np.asarray(rows[has_z[:, None, :, None] & has_y[:, None]], INDEX)


def _stochastic(op: Pool | ArgPool, shape: Shape, x: Value, *draws: Value) -> Value:
    """A draw depends on a running sum over the whole window, which cannot be taken axis by axis."""
    depth, down, across = op.windows
    rows = _stacked_rows(depth, down)
    stacked = _Stacked(len(rows), depth.count * down.count, depth, down)
    table = reshape(x, (*x.shape[:2], depth.length * down.length, across.length))
    copy = Gather(2, 1)(table, constant(rows.reshape(1, 1, -1, 1)))
    draws = tuple(reshape(each, (*shape[:2], stacked.count, across.count)) for each in draws)
    y = reshape(replace(op, windows=(stacked, across))(copy, *draws), shape)
    if isinstance(op, Pool):
        return y
    places = rows[:, None] * across.length + np.arange(across.length, dtype=INDEX)
    return gather_spatial(constant(places[None, None]), y)
