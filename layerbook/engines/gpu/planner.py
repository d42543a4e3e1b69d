"""From a graph of kernels to steps: where each value lies in memory, and what fills it."""

from collections.abc import Sequence
from math import prod

from layerbook.engines.buffers import ARENA, Block, Buffer, bands_last, dense
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu import products, sweeps, windows
from layerbook.engines.gpu.library import Library
from layerbook.engines.gpu.rewrites import MaxGradient, Unpick
from layerbook.engines.gpu.runtime import Step
from layerbook.engines.gpu.source import Operand
from layerbook.engines.gpu.sweeps import Finish
from layerbook.errors import DeviceError
from layerbook.ops.elementwise import Broadcast, broadcast_shapes
from layerbook.ops.fusion import Formula, Fused
from layerbook.ops.graph import INDEX, Graph, Op, Shape, Value, ordered
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.movement import Concat, Reshape, Slice, Transpose
from layerbook.ops.pooling import Pick, PickInRegions, Pool, Put, Take

PER_CALL = ARENA + 1  # the base of inputs and results, whose addresses differ on each call


class Planner:
    """`layouts` has the strides of the leading inputs."""

    def __init__(self, graph: Graph, layouts: Sequence[Shape], library: Library | None) -> None:
        self.library = library
        self.steps: list[Step] = []
        self.origins: list[str] = []
        self.buffers: dict[Value, Buffer] = {}
        for i, x in enumerate(graph.inputs):
            strides = layouts[i] if i < len(layouts) else dense(x.shape)
            block = Block(x.size * x.dtype.itemsize, PER_CALL)
            self.buffers[x] = Buffer(block, x.dtype, x.shape, strides)
        self.inputs = [self.buffers[x] for x in graph.inputs]
        for value in ordered(graph.results):
            if value.inputs and not value.constant:
                self.buffers[value] = self._emit(value)
                self._attribute(value)
        self.results = [
            self._result(value, any_layout=i >= len(graph.outputs))
            for i, value in enumerate(graph.results)
        ]

    def _attribute(self, value: Value) -> None:
        self.origins += [value.origin] * (len(self.steps) - len(self.origins))

    def _buffer(self, value: Value) -> Buffer:
        if value not in self.buffers:
            if isinstance(value.op, Broadcast):
                return self._buffer(value.inputs[0]).broadcast(value.shape)
            self.buffers[value] = Buffer.of(constant_array(value))
        return self.buffers[value]

    def _operand(self, value: Value) -> Operand:
        if value.constant and not value.shape:
            number: Operand = constant_array(value).flat[0]
            return number
        return self._buffer(value)

    def _copied(self, x: Buffer, order: Sequence[int] | None = None) -> Buffer:
        out = Buffer.new(x.shape, x.dtype, order)
        self.steps += sweeps.copy(x, out)
        return out

    def _reshaped(self, x: Buffer, shape: Shape) -> Buffer:
        return x.reshaped(shape) or sweeps.view(self._copied(x), shape)

    def _result(self, value: Value, any_layout: bool) -> Buffer:
        x = self._buffer(value)
        order = x.order if any_layout else None
        whole = x.block.size == x.size * x.dtype.itemsize and x.is_dense(order)
        if x.block.base != ARENA or not whole:
            x = self._copied(x, order)
            self._attribute(value)
        x.block.base = PER_CALL
        return x

    def _emit(self, value: Value) -> Buffer:
        op = value.op
        match op:
            case Reshape():
                return self._reshaped(self._buffer(value.inputs[0]), op.shape)
            case Transpose() | Slice() | Broadcast():
                return self._buffer(value.inputs[0]).viewed(value)
            case Concat():
                return self._concat(value, op.axis)
            case Fused(first=None):
                return self._formula(value, op)
            case Fused():
                return self._kernel(value, op)
        return self._kernel(value, Fused(Formula((value.dtype.name,)), op, len(value.inputs)))

    def _concat(self, value: Value, axis: int) -> Buffer:
        parts = [self._buffer(x) for x in value.inputs]
        out, start = Buffer.new(value.shape, value.dtype, max(parts, key=lambda x: x.size).order), 0
        for x in parts:
            self.steps += sweeps.copy(x, out.sliced(axis, range(start, start + x.shape[axis])))
            start += x.shape[axis]
        return out

    def _formula(self, value: Value, op: Fused) -> Buffer:
        operands = [self._operand(x) for x in value.inputs]
        shape = broadcast_shapes(*(x.shape for x in value.inputs))
        out = Buffer.new(value.shape, value.dtype, sweeps.order_of(operands, shape))
        if op.last:
            self.steps += sweeps.reduce(op.last.mode, op.formula, operands, shape, out)
        else:
            self.steps += sweeps.apply(op.formula, operands, out)
        return out

    def _kernel(self, value: Value, fused: Fused) -> Buffer:
        op, inputs = fused.first, value.inputs[: fused.arity]
        assert op is not None
        arrays = [self._buffer(x) for x in inputs]
        if isinstance(op, Convolution | TransposedConvolution):
            last = self.library is not None and self.library.wants_bands_last(inputs)
        else:  # windows are read fastest in the order in which they lie
            last = isinstance(op, Pool | Pick | Take | Unpick | MaxGradient)
            last = last and arrays[0].order[-1] == 1
        out = Buffer.new(value.shape, value.dtype, bands_last(value.ndim) if last else None)
        finish = Finish(fused.formula, [self._operand(x) for x in value.inputs[fused.arity :]], out)
        steps = self._ours(op, arrays, finish)
        if self.library:
            steps = self.library.best(op, inputs, arrays, finish, steps)
        self.steps += steps
        return out

    def _ours(self, op: Op, arrays: Sequence[Buffer], finish: Finish) -> list[Step]:
        x, out = arrays[0], finish.out
        match op:
            case MatMul():
                return products.multiply(x, arrays[1], finish)
            case Pool():
                return windows.pool(op, x, finish)
            case Pick():
                return windows.pick(op, x, arrays[1:], out)
            case PickInRegions():
                return windows.pick_in_regions(op.size, x, arrays[1], arrays[2], out)
            case Take():
                planes = self._reshaped(x, (*x.shape[:2], prod(x.shape[2:])))
                return windows.take(planes, arrays[1], finish)
            case Put():
                return windows.scatter(op.overwrite, x, arrays[1], out)
            case Unpick():
                return windows.unpick(op.windows, op.overwrite, x, arrays[1], finish)
            case MaxGradient():
                picked = Buffer.new(x.shape, INDEX, out.order)
                steps = windows.pick(Pick("Max", op.windows), arrays[1], [], picked)
                return steps + windows.unpick(op.windows, False, x, picked, finish)
        if isinstance(op, products.Convolving):
            return products.convolve(op, x, arrays[1], finish)
        raise DeviceError(f"the GPU engine has no kernel for {type(op).__name__}")
