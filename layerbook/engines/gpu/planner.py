"""Turns a graph into GPU commands: a buffer for each value, and the launches that fill it."""

from collections.abc import Sequence
from copy import copy

from layerbook.engines.buffers import ARENA, Buffer, channels_last
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu import attention, gemm, indexing, loops, vectors, windows
from layerbook.engines.gpu.candidates import Task
from layerbook.engines.gpu.library import Library
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.rewrites import MaxGradient, Unpool, kernels_only
from layerbook.engines.gpu.runtime import Command
from layerbook.engines.gpu.scan import Repeat
from layerbook.engines.gpu.source import Operand
from layerbook.engines.planning import BasePlanner
from layerbook.errors import DeviceError
from layerbook.ops.attention import Attention
from layerbook.ops.elementwise import broadcast_shapes, cast
from layerbook.ops.fusion import LONGEST, Fused, FusedExpression
from layerbook.ops.graph import INDEX, Graph, Op, Shape, Value, placeholder
from layerbook.ops.indexing import Gather, Scatter
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.movement import Concat
from layerbook.ops.ordering import ArgSort
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool, gather_spatial, scatter_spatial
from layerbook.ops.scan import Scan

PER_CALL = ARENA + 1  # bases from this one on are inputs and results, which differ on each call


class Planner(BasePlanner):
    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Shape],
        library: Library | None,
        longest: int = LONGEST,
    ) -> None:
        """`longest` bounds the fused expressions of the graphs inside this one."""
        self.library, self._longest, self._origin = library, longest, ""
        self.steps: list[Command] = []
        self.origins: list[str] = []
        self.notes: dict[int, list[str]] = {}  # by step: why cuDNN's candidates were skipped
        self.plan(graph, layouts, PER_CALL)
        self.begin("")

    def begin(self, origin: str) -> None:
        self.origins += [self._origin] * (len(self.steps) - len(self.origins))
        self._origin = origin

    def _operand(self, value: Value) -> Operand:
        if value.constant and not value.shape:
            number: Operand = constant_array(value).flat[0]
            return number
        return self.buffer(value)

    def copied(self, x: Buffer, out: Buffer) -> Buffer:
        self.steps += loops.copy(x, out)
        return out

    def emit(self, value: Value) -> Buffer:
        op = value.op
        match op:
            case Concat():
                return self._concat(value, op.axis)
            case Scan():
                return self._scan(value, op)
            case Fused(first=None):
                return self._expression(value, op)
            case Fused():
                return self._kernel(value, op)
        return self._kernel(
            value, Fused(FusedExpression((value.dtype.name,)), op, len(value.inputs))
        )

    def _concat(self, value: Value, axis: int) -> Buffer:
        parts = [self.buffer(x) for x in value.inputs]
        out, start = Buffer.new(value.shape, value.dtype, max(parts, key=lambda x: x.size).order), 0
        for x in parts:
            self.steps += loops.copy(x, out.sliced(axis, range(start, start + x.shape[axis])))
            start += x.shape[axis]
        return out

    def _scan(self, value: Value, op: Scan) -> Buffer:
        first, sequences, weights = op.split([self.buffer(x) for x in value.inputs])
        # With the steps outermost each state is dense, as the body's result must be.
        states, steps = Buffer.new(value.shape, value.dtype, (1, 0, 2, 3)), value.shape[1] - 1
        self.steps += loops.copy(first, states.at(1, 0))
        graph = kernels_only(op.body(value.inputs, *first.shape[:2]), longest=self._longest)
        layouts = [x.at(1, 0).strides for x in (states, *sequences)] + [x.strides for x in weights]
        moving = (vectors.is_aligned(x, x.strides[1]) for x in (states, *sequences))
        with vectors.aligned(all(moving) and all(map(vectors.is_aligned, weights))):
            body = Planner(graph, layouts, None, self._longest)
        state, slices, own = op.split(body.inputs)
        after = body.results[0], states.sliced(1, range(1, steps + 1))
        windows = [(state, states), *zip(slices, sequences), after]
        self.steps.append(Repeat(body.steps, steps, windows, [*zip(own, weights)]))
        return states

    def _expression(self, value: Value, op: Fused) -> Buffer:
        operands = [self._operand(x) for x in value.inputs]
        shape = broadcast_shapes(*(x.shape for x in value.inputs))
        out = Buffer.new(value.shape, value.dtype, loops.order_of(operands, shape))
        if op.last:
            self.steps += loops.reduce(op.last.mode, op.expression, operands, shape, out)
        else:
            self.steps += loops.apply(op.expression, operands, out)
        return out

    def _kernel(self, value: Value, fused: Fused) -> Buffer:
        op, inputs = fused.first, value.inputs[: fused.arity]
        assert op is not None
        arrays = [self.buffer(x) for x in inputs]
        out = Buffer.new(value.shape, value.dtype, self._order(op, inputs, arrays, value.ndim))
        operands = value.inputs[fused.arity :]
        epilogue = GpuEpilogue(fused.expression, [self._operand(x) for x in operands], out)
        task = Task(op, inputs, arrays, operands, epilogue, self._own_kernels)
        steps, notes = self.library.best(task) if self.library else (task.ours(epilogue), [])
        self.steps += steps
        if notes:
            self.notes[len(self.steps) - 1] = notes
        return out

    def _order(
        self, op: Op, inputs: Sequence[Value], arrays: Sequence[Buffer], rank: int
    ) -> list[int] | None:
        """The order of the axes of an op's result in memory, or None for C order."""
        order = arrays[0].order
        if isinstance(op, Attention):  # the queries', so that merging the heads again is a view
            return order if order[-1] == len(order) - 1 else None
        if isinstance(op, Convolution | TransposedConvolution):
            last = self.library is not None and self.library.wants_channels_last(inputs)
        else:  # pooling keeps its input's layout, so that reads are coalesced
            last = isinstance(op, Pool | ArgPool | Unpool | MaxGradient) or op == gather_spatial
            last = last and order[-1] == 1
        return channels_last(rank) if last else None

    def _in_planes(
        self, op: Op, inputs: Sequence[Value], arrays: Sequence[Buffer], epilogue: GpuEpilogue
    ) -> list[Command]:
        """Our 2-D kernels for an op with 3-D windows, which was kept whole for cuDNN."""
        given = [x if x.constant else placeholder(x.shape, x.dtype) for x in inputs]
        x, *others = (cast(each, epilogue.dtype) for each in given)
        if isinstance(op, MaxGradient):
            y = scatter_spatial(others[0].shape)(x, ArgPool("Max", op.windows)(others[0]))
        else:
            y = op(x, *others)
        inner = copy(self)
        inner.library, inner.steps, inner.origins = None, [], []
        inner.buffers = {x: array for x, array in zip(given, arrays) if not x.constant}
        inner.compute(graph := kernels_only(Graph(tuple(inner.buffers), (y,))))
        values = inner.buffer(graph.outputs[0])
        return inner.steps + epilogue.applied(values)

    def _own_kernels(
        self, op: Op, inputs: Sequence[Value], arrays: Sequence[Buffer], epilogue: GpuEpilogue
    ) -> list[Command]:
        windowed = getattr(getattr(op, "forward", op), "windows", ())
        if len(windowed) == 3 and not (isinstance(op, Pool) and op.whole):
            return self._in_planes(op, inputs, arrays, epilogue)
        x, out = arrays[0], epilogue.out
        match op:
            case MatMul():
                return gemm.matmul(x, arrays[1], epilogue)
            case Attention():
                return attention.attend(op, arrays, epilogue)
            case Pool():
                return windows.pool(op, x, epilogue)
            case ArgPool():
                return windows.arg_pool(op, x, arrays[1:], out)
            case ArgPoolInRegions():
                return windows.arg_pool_in_regions(op.size, x, arrays[1], arrays[2], out)
            case Gather():
                return indexing.gather(self.indexed(op, x, out.shape), arrays[1], epilogue)
            case Scatter():
                table, zeros = self.indexed(op, out, x.shape), loops.copy(out.dtype.type(0), out)
                return zeros + indexing.scatter(op.overwrite, table, x, arrays[1])
            case ArgSort():
                x = x if x.is_dense() else self.copied(x, Buffer.new(x.shape, x.dtype))
                return indexing.argsort(op, x, out)
            case Unpool():
                return windows.unpool(op.windows, op.overwrite, x, arrays[1], epilogue)
            case MaxGradient():
                picked = Buffer.new(x.shape, INDEX, out.order)
                steps = windows.arg_pool(ArgPool("Max", op.windows), arrays[1], [], picked)
                return steps + windows.unpool(op.windows, False, x, picked, epilogue)
        if isinstance(op, gemm.Convolving):
            return gemm.convolve(op, x, arrays[1], epilogue)
        raise DeviceError(f"the GPU engine has no kernel for {type(op).__name__}")
