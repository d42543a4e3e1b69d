"""Turns a graph into a schedule: a buffer for each value, and the steps that fill them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from layerbook.engines.buffers import Buffer, channels_last
from layerbook.engines.constants import constant_bits
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import (
    convolutions,
    gemm,
    indexing,
    library,
    loops,
    pooling,
    scan,
    target,
)
from layerbook.engines.cpu.algorithms import choose, for_convolution
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.attention import by_head
from layerbook.engines.cpu.ops import (
    Convolve,
    Patches,
    Product,
    Reorder,
    Tiles,
    is_direct,
    multiply_add,
    native_gelu,
)
from layerbook.engines.cpu.padding import in_one_pass
from layerbook.engines.cpu.relaxing import narrowed, relaxed
from layerbook.engines.cpu.rows import EachRow, by_row, each_row
from layerbook.engines.cpu.schedule import KernelCall, PlanTable, Schedule
from layerbook.engines.cpu.slicing import EachSlice, Result, sliced
from layerbook.engines.planning import BasePlanner, batch_first
from layerbook.errors import DeviceError
from layerbook.ops.activations import Activation, sigmoid
from layerbook.ops.attention import Attention
from layerbook.ops.elementwise import Broadcast, broadcast_shapes
from layerbook.ops.fusion import Fused, fused, is_fusible
from layerbook.ops.graph import FLOAT, HALF, Constant, Graph, Shape, Value
from layerbook.ops.indexing import Gather, Indexing, Scatter
from layerbook.ops.movement import Concat
from layerbook.ops.ordering import ArgSort
from layerbook.ops.padding import Pad
from layerbook.ops.passes import deduplicated, expanded
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.reduction import Reduce, RowGradient
from layerbook.ops.scan import Scan
from layerbook.ops.verifier import verified
from layerbook.ops.volumes import without_volumes

_LONGEST_ROW = 2048  # the longest row summed in one run, to bound rounding error
_GLOBAL_AVERAGE = Reduce("Avg", (2, 3))
# Functions that are not expanded into primitives, because `kernels.mathematics` has faster code.
_NATIVE = sigmoid, multiply_add, native_gelu


def plan_graph(
    graph: Graph, threads: int, layouts: Sequence[Shape], fast_paths: bool, whole: bool = True
) -> tuple[Schedule, list[Buffer]]:
    """Return the schedule and result buffers. `layouts` has the leading inputs' strides.

    `whole` is False for the inner graph that runs on one slice of a batch, or one step of a Scan.
    """
    chooser = partial(choose, fast_paths=fast_paths, learns=graph.learns)
    if whole:
        own = graph.rewritten(partial(_whole, threads), (Attention, Activation, RowGradient, Pad))
        graph = expanded(verified("composite selection", graph, own), _NATIVE)
        if not graph.saved and not layouts:  # a gradient is that of the roundings as they are
            graph = verified("relaxing", graph, relaxed(graph))
        graph = deduplicated(graph)
        graph = verified("batch slicing", graph, sliced(graph, threads))
        looped = graph.rewritten(partial(scan.as_loop, threads=threads), Scan)
        graph = verified("loop selection", graph, looped)
    chosen = without_volumes(graph, for_convolution).rewritten(chooser, only_computed=True)
    graph = expanded(verified("algorithm selection", graph, chosen), _NATIVE, only_computed=True)
    graph = deduplicated(graph, only_computed=True)
    graph = verified("narrow storage", graph, narrowed(graph))
    graph = verified("fusion", graph, fused(graph, _takes_epilogue), removes=is_fusible)
    planner = _Planner(graph, Schedule(threads), fast_paths)
    planner.plan(graph, layouts, at.FIRST_ARRAY)
    steps = planner.schedule.steps
    if len(steps) > 1 or any(step.flops for step in steps):
        library.address("thread_pool.repeat")  # compile now what a larger batch needs
    return planner.schedule, planner.results


def _whole(threads: int, value: Value) -> Value | None:
    """The CPU's own form of a composite op, if it has one."""
    if isinstance(value.op, RowGradient):
        return by_row(value)
    if isinstance(value.op, Pad):
        return in_one_pass(value)
    if isinstance(value.op, Activation) and value.op.name == "gelu" and value.dtype == FLOAT:
        return native_gelu(*value.inputs)
    return by_head(value, threads)


def _kind(operand: Value, product: Value) -> str | None:
    """How an epilogue reads this operand: as "number", "channel" or "full"; None if it cannot."""
    axis = 1 if isinstance(product.op, Convolve) else -1
    shape = (1,) * (len(product.shape) - len(operand.shape)) + operand.shape
    if operand.dtype != product.dtype:
        return None
    if operand.constant and not operand.shape:
        return "number"
    per_channel = operand.size == shape[axis] == product.shape[axis]
    # With one pixel, a per-channel operand also has the full shape. Treat constants as per-channel,
    # as they are for larger inputs, so that the same kernel is reused.
    if shape == product.shape and not (per_channel and operand.constant):
        return "full"
    return "channel" if per_channel else None


def _takes_epilogue(value: Value, operands: Sequence[Value], result: Value) -> bool:
    if not isinstance(value.op, (Convolve, Product)) or isinstance(result.op, Reduce):
        return False
    narrows = result.dtype == HALF and value.dtype == FLOAT and is_direct(value)
    alike = value.shape == result.shape and (value.dtype == result.dtype or narrows)
    return alike and all(_kind(operand, value) for operand in operands)


def _is_global_average(value: Value) -> bool:
    op = value.op
    return isinstance(op, Fused) and not op.expression.instructions and op.last == _GLOBAL_AVERAGE


class _Planner(BasePlanner):
    def __init__(self, graph: Graph, schedule: Schedule, fast_paths: bool) -> None:
        self.schedule, self.fast_paths, values = schedule, fast_paths, graph.computed
        if not target.CONVERTS_HALF and any(value.dtype == HALF for value in graph.values):
            raise DeviceError(
                "Half needs a processor with F16C; use Float, or the reference device"
            )
        self.slices: dict[Value, list[Buffer]] = {}  # the results of an EachSlice
        self.inner_plans: dict[Any, tuple[Schedule, list[Buffer], PlanTable]] = {}
        self.copies: dict[Value, list[Buffer]] = {}  # each value's copies in other layouts
        self.picked: dict[Value, Buffer] = {}  # the pooled values, which argmax pooling also writes
        # In-place concatenation: maps a value to the Concat or Reorder that will contain it, and
        # its offset there, so that it is computed directly in that memory.
        self.containers: dict[Value, tuple[Value, int]] = {}
        # Inputs of a global average pool. A depthwise convolution that produces one also writes its
        # row sums, which saves reading the output again.
        self.averaged = {value.inputs[0] for value in values if _is_global_average(value)}
        self.row_sums: dict[Value, Buffer] = {}
        self.reserved: dict[Value, Buffer] = {}
        for value in values:
            if isinstance(value.op, Concat):
                start = 0
                for x in value.inputs:
                    self.containers.setdefault(x, (value, start))
                    start += x.shape[value.op.axis]
        for value in values:
            if isinstance(value.op, Reorder) and value in self.containers:
                self.containers.setdefault(value.inputs[0], (value, 0))

    def begin(self, origin: str) -> None:
        self.schedule.origin = origin

    def operand(self, value: Value) -> loops.Operand:
        source = value.inputs[0] if isinstance(value.op, Broadcast) else value
        if not source.constant or source.shape:
            return self.buffer(value)
        return loops.Number(constant_bits(source), source.dtype)

    def dense(self, value: Value, order: Sequence[int] | None = None) -> Buffer:
        if (x := self.buffer(value)).is_dense(order):
            return x
        for each in (copies := self.copies.setdefault(value, [])):
            if each.is_dense(order):
                return each
        copies.append(self.copied(x, Buffer.new(x.shape, x.dtype, order)))
        return copies[-1]

    def in_place(self, value: Value) -> Buffer:
        """Like `buffer`, but a constant's array is not copied into C order."""
        if not isinstance(value.op, Constant):
            return self.buffer(value)
        array = value.op.array
        return replace(Buffer.of(array), strides=tuple(s // array.itemsize for s in array.strides))

    def adjacent(self, x: Buffer, order: Sequence[int]) -> Buffer:
        """x if `order[-1]` has stride 1 in it, else a copy laid out in `order`."""
        if x.is_adjacent(order[-1]):
            return x
        return self.copied(x, Buffer.new(x.shape, x.dtype, order))

    def copied(self, x: Buffer, out: Buffer) -> Buffer:
        self.copy(x, out)
        return out

    def copy(self, x: loops.Operand, out: Buffer) -> None:
        number, buffers = (None, [x, out]) if isinstance(x, Buffer) else (x, [out])
        self.schedule.once(("copy", number), buffers, partial(loops.copy, self.schedule, x, out))

    def allocate(self, value: Value, order: Sequence[int]) -> Buffer:
        """A buffer for a value, inside the Concat that contains it where possible.

        Only the innermost axis of `order` is sure to have stride 1; the others may have any stride.
        """
        chain = [value]  # its containers, out to the outermost or an allocated one
        while chain[-1] not in self.reserved and chain[-1] in self.containers:
            container = self.containers[chain[-1]][0]
            if isinstance(container.op, Reorder) and order[-1] != container.op.order[-1]:
                break
            chain.append(container)
        outer = chain.pop()
        place = self.reserved.get(outer) or Buffer.new(outer.shape, outer.dtype, order)
        self.reserved[outer] = place
        for inner in reversed(chain):
            container, start = self.containers[inner]
            if isinstance(container.op, Concat):
                place = place.sliced(
                    container.op.axis, range(start, start + inner.shape[container.op.axis])
                )
            self.reserved[inner] = place
        if order and not place.is_adjacent(order[-1]) and not isinstance(value.op, Concat):
            return Buffer.new(value.shape, value.dtype, order)
        return place

    def emit(self, value: Value) -> Buffer:
        op, inputs = value.op, value.inputs
        match op:
            case Fused(first=None):
                return self.expression(value, op)
            case Fused():
                return self.product(value, op)
            case Convolve() | Product():
                return self.product(value, Fused(gemm.plain(value.dtype), op, len(inputs)))
            case EachRow():
                self.slices[value] = each_row(self.schedule, op, [*map(self.dense, inputs)])
                return self.slices[value][0]
            case EachSlice():
                return self.each_slice(value, op)
            case scan.Loop():
                return self.loop(value, op)
            case Result():
                return self.slices[inputs[0]][op.position]
            case Concat():
                return self.concat(value, op.axis)
            case Pool() | ArgPool() | ArgPoolInRegions():
                return self.pooling(value)
            case Indexing():
                return self.indexing(value, op)
            case ArgSort():
                positions = Buffer.new(value.shape, value.dtype)
                indexing.argsort(self.schedule, op, self.dense(inputs[0]), positions)
                return positions
        x = self.buffer(inputs[0])
        match op:
            case Reorder(order):
                if not x.is_adjacent(order[-1]):
                    x = self.copied(x, self.allocate(value, order))
                    self.copies.setdefault(inputs[0], []).append(x)
                return x
            case Tiles():
                x = self.adjacent(x, channels_last(len(x.shape)))
                return convolutions.tiles(self.schedule, op, x, value.shape)
            case Patches():
                plane = list(zip(x.strides[2:], op.windows))
                places = [stride * axis.stride for stride, axis in plane]
                elements = [stride * axis.dilation for stride, axis in plane]
                return replace(x, shape=value.shape, strides=(*x.strides[:2], *places, *elements))
        raise DeviceError(f"{value.origin}: the CPU engine has no kernel for {type(op).__name__}")

    def each_slice(self, value: Value, op: EachSlice) -> Buffer:
        inputs = [self.buffer(x) for x in value.inputs]
        # Layers of one kind, such as a model's attentions, share one inner graph and so one plan.
        layouts = tuple(x.strides for x in inputs)
        if (key := (op.graph.inputs, layouts)) not in self.inner_plans:
            inner, parts = plan_graph(op.graph, 1, layouts, self.fast_paths, whole=False)
            self.inner_plans[key] = inner, parts, inner.plan_table(len(inputs) + len(parts))
        inner, parts, layout = self.inner_plans[key]
        self.slices[value] = [
            Buffer.new(op.whole(y.shape), y.dtype, batch_first(y, len(op.counts))) for y in parts
        ]
        arrays: list[Any] = []
        shapes = [x.shape for x in op.graph.inputs] + [y.shape for y in parts]
        for x, own in zip([*inputs, *self.slices[value]], shapes):
            steps = [
                n * stride * x.dtype.itemsize * (n < m)
                for n, m, stride in zip(own, x.shape, x.strides)
            ]
            arrays += x, *[0] * (at.SLICED_AXES - len(op.counts)), *[*steps, 0][: len(op.counts)]
        counts, slices = [1] * (at.SLICED_AXES - len(op.counts)) + [*op.counts], prod(op.counts)
        table = Buffer.of(layout.table, (layout, inner))  # the owner keeps its constants alive
        memory = self.schedule.scratch(layout.size // WORD.itemsize)
        ticks = np.zeros(len(inner.steps) + 1, WORD)
        call = KernelCall(
            ("thread_pool.repeat",), at.Repeat(table, counts, arrays, memory, Buffer.of(ticks))
        )
        inside = tuple(
            step._replace(
                flops=slices * step.flops, origin=value.origin if op.is_one_layer else step.origin
            )
            for step in inner.steps
        )
        self.schedule.add(f"{len(inside)} steps on each slice", slices, call)
        self.schedule.amend(flops=sum(step.flops for step in inside), inner=inside, ticks=ticks)
        return table

    def loop(self, value: Value, op: scan.Loop) -> Buffer:
        first, sequences, weights = op.scan.split(value.inputs)
        inputs = [self.buffer(first), *map(self.buffer, sequences), *map(self.dense, weights)]
        body, _ = plan_graph(op.body, op.team, scan.layouts(op, inputs), False, whole=False)
        states = Buffer.new(value.shape, value.dtype)
        scan.repeat(self.schedule, op, body, inputs, states)
        return states

    def expression(self, value: Value, op: Fused) -> Buffer:
        operands = [self.operand(x) for x in value.inputs]
        if _is_global_average(value) and (sums := self.row_sums.get(value.inputs[0])):
            elements = prod(value.inputs[0].shape[2:])
            return loops.reduce(
                self.schedule, op.expression, [sums], (2,), "Sum", sums.shape, elements
            )
        key = op.expression, op.last, *[type(x) is loops.Number and x for x in operands]
        buffers = [x for x in operands if isinstance(x, Buffer)]
        plan = partial(self.loop_nests, value, op, operands)
        # A value in a container has a place that its operands do not decide.
        return plan() if value in self.containers else self.schedule.once(key, buffers, plan)

    def loop_nests(self, value: Value, op: Fused, operands: Sequence[loops.Operand]) -> Buffer:
        if op.last:
            shape = broadcast_shapes(*(x.shape for x in value.inputs))
            mode, axes, divisor = op.last.mode, op.last.axes, 1
            if mode == "Avg":
                mode, divisor = "Sum", prod(shape[axis] for axis in axes)
            return loops.reduce(self.schedule, op.expression, operands, axes, mode, shape, divisor)
        order = loops.leading_order(operands, value.shape)
        out = self.allocate(value, order)
        loops.apply(self.schedule, op.expression, operands, out)
        return out

    def product(self, value: Value, op: Fused) -> Buffer:
        assert isinstance(op.first, (Convolve, Product))
        arguments, operands = value.inputs[: op.arity], value.inputs[op.arity :]
        bare = op.first(*arguments)
        order = channels_last(value.ndim) if isinstance(op.first, Convolve) else None
        kinds = tuple(_kind(x, bare) or "" for x in operands)
        words: list[Buffer | int] = []
        for x, kind in zip(operands, kinds):
            if kind == "number":
                words.append(self.operand(x).bits)  # type: ignore[union-attr]
            else:
                words.append(self.dense(x, order if x.ndim == value.ndim else None))
        epilogue = gemm.Epilogue(op.expression, kinds, tuple(words))
        if isinstance(op.first, Convolve):
            return self.convolution(value, op.first, arguments, epilogue)
        a, b = self.buffer(arguments[0]), self.dense(arguments[1])
        a = a if op.first.row_axes else self.reshaped(a, (1, prod(a.shape[:-1]), a.shape[-1]))
        a = self.adjacent(a, range(3)) if op.first.scaled else a
        out = Buffer.new(value.shape, value.dtype)
        weights = gemm.Weights(b, op.first.scaled)
        rows = op.first.row_axes or 1
        plan = partial(gemm.matmul, self.schedule, a, rows, weights, out, epilogue)
        self.schedule.once(
            (rows, weights.key, epilogue.key), [a, out, *weights.buffers, *epilogue.buffers], plan
        )
        return out

    def convolution(
        self, value: Value, op: Convolve, inputs: Sequence[Value], epilogue: gemm.Epilogue
    ) -> Buffer:
        order = channels_last(value.ndim)
        buffers, remaining = [], iter(inputs)
        for part in op.parts:
            x, packed = self.buffer(next(remaining)), self.dense(next(remaining))
            unpacked = self.in_place(next(remaining)) if "winograd" in part.algorithm else None
            x = self.adjacent(x, order) if part.scaled else x
            spans_pixels = part.scaled and part.scaled.factors.shape[2] > x.shape[1]
            if spans_pixels and x.strides[-1] != x.shape[1]:  # they must lie side by side
                x = self.copied(x, Buffer.new(x.shape, x.dtype, order))
            buffers.append((x, gemm.Weights(packed, part.scaled, unpacked)))
        depthwise = [part.algorithm for part in op.parts] == ["depthwise"]
        if depthwise and value in self.averaged and value.shape[3] <= _LONGEST_ROW:
            self.row_sums[value] = Buffer.new((*value.shape[:3], 1), value.dtype, order)
            epilogue = epilogue._replace(row_sums=self.row_sums[value])
        out = self.allocate(value, order)
        parts = [(part._replace(scaled=None), b.key) for part, (_, b) in zip(op.parts, buffers)]
        used = [each for x, b in buffers for each in (x, *b.buffers)]
        plan = partial(convolutions.convolve, self.schedule, op, buffers, out, epilogue)
        self.schedule.once((op.groups, epilogue.key, *parts), [out, *used, *epilogue.buffers], plan)
        return out

    def concat(self, value: Value, axis: int) -> Buffer:
        parts = [self.operand(x) for x in value.inputs]
        views = [part for part in parts if isinstance(part, Buffer)]
        order = max(views, key=lambda x: x.size).order
        for x in value.inputs:
            if isinstance(x.op, Reorder):
                order = list(x.op.order)  # strides cannot show this if an axis has length 1
        out, start = self.allocate(value, order), 0
        for x, part in zip(value.inputs, parts):
            place = out.sliced(axis, range(start, start + x.shape[axis]))
            if part != place:
                self.copy(part, place)
            start += x.shape[axis]
        return out

    def indexable(self, value: Value) -> Buffer:
        """An operand of a gather or a scatter. A stored table is read where it lies."""
        flags = value.op.array.flags if isinstance(value.op, Constant) else None
        if flags is not None and flags.c_contiguous and flags.aligned:
            return self.in_place(value)
        return self.buffer(value) if isinstance(value.op, Broadcast) else self.dense(value)

    def indexing(self, value: Value, op: Indexing) -> Buffer:
        source, indices = value.inputs
        if isinstance(op, Gather) and indices in self.picked and indices.inputs[0] is source:
            return self.picked[indices]
        order = channels_last(value.ndim)
        is_pooling = isinstance(op, Scatter) and (op.leading, op.trailing) == (2, 0)
        is_alike = indices.shape == source.shape and value.shape[:2] == source.shape[:2]
        if is_pooling and is_alike and self._has_channels_last(indices):
            x, positions = (self.dense(each, order) for each in value.inputs)
            y = Buffer.new(value.shape, value.dtype, order)
            indexing.move(self.schedule, op, self.indexed(op, y, x.shape), x, positions, True)
            return y
        x, positions = map(self.indexable, value.inputs)
        y = Buffer.new(value.shape, value.dtype)
        table, selection = (x, y) if isinstance(op, Gather) else (y, x)
        indexed = self.indexed(op, table, selection.shape)
        indexing.move(self.schedule, op, indexed, selection, positions)
        return y

    def _has_channels_last(self, value: Value) -> bool:
        """And enough samples for the threads, each of which would take whole ones."""
        if value.constant or value.ndim < 3 or value.shape[0] < self.schedule.threads:
            return False
        return pooling.suits_pixels(x := self.buffer(value)) and not x.is_dense()

    def pooling(self, value: Value) -> Buffer:
        op, schedule, (source, *others) = value.op, self.schedule, value.inputs
        plain = isinstance(op, Pool) and op.mode not in ("Positive", "Abs")
        if isinstance(op, Pool) and plain and pooling.suits_pixels(self.buffer(source)):
            y = self.allocate(value, channels_last(value.ndim))
            pooling.pool_pixels(schedule, op, self.buffer(source), y)
            return y
        is_argmax = isinstance(op, ArgPool) and op.mode == "Max" and source.dtype == FLOAT
        if isinstance(op, ArgPool) and is_argmax and pooling.suits_pixels(self.buffer(source)):
            order = channels_last(value.ndim)
            y, positions = (Buffer.new(value.shape, t, order) for t in (FLOAT, value.dtype))
            pooling.argmax_pixels(schedule, op, self.buffer(source), y, positions)
            self.picked[value] = y
            return positions
        x, rest = self.dense(source), [self.dense(other) for other in others]
        y = Buffer.new(value.shape, source.dtype)
        match op:
            case Pool() if plain:
                pooling.pool_planes(schedule, op, x, y)
            case Pool():
                pooling.arg_pool(schedule, op, [x], y, None)
            case ArgPool() | ArgPoolInRegions():
                self.picked[value], positions = y, Buffer.new(value.shape, value.dtype)
                pooling.arg_pool(schedule, op, [x, *rest], y, positions)
                return positions
        return y
