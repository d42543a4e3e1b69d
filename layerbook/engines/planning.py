"""What every engine's planner does alike: it finds each value a buffer, copying only if it must."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from layerbook.engines.buffers import ARENA, Block, Buffer, dense
from layerbook.engines.constants import constant_array
from layerbook.ops.elementwise import Broadcast
from layerbook.ops.graph import Graph, Shape, Value, ordered
from layerbook.ops.movement import Reshape, Slice, Transpose


class BasePlanner(ABC):
    """Inputs and then results are arrays of their own, with bases counted from `first_array`."""

    def plan(self, graph: Graph, layouts: Sequence[Shape], first_array: int) -> None:
        """`layouts` has the strides of the leading inputs. The others are in C order."""
        self.buffers: dict[Value, Buffer] = {}
        for i, x in enumerate(graph.inputs):
            block = Block(x.size * x.dtype.itemsize, first_array + i)
            strides = layouts[i] if i < len(layouts) else dense(x.shape)
            self.buffers[x] = Buffer(block, x.dtype, x.shape, strides)
        self.inputs = [self.buffers[x] for x in graph.inputs]
        for value in ordered(graph.results):
            if value.inputs and not value.constant:
                self.begin(value.origin)
                self.buffers[value] = self._made(value)
        self.results = [
            self._result(value, first_array + len(self.inputs) + i, i >= len(graph.outputs))
            for i, value in enumerate(graph.results)
        ]

    @abstractmethod
    def begin(self, origin: str) -> None:
        """The next steps are for this layer."""

    @abstractmethod
    def emit(self, value: Value) -> Buffer:
        """Add the steps that make a value which is no mere view."""

    @abstractmethod
    def copied(self, x: Buffer, out: Buffer) -> Buffer:
        """Add the steps that fill `out` from x, and give `out`."""

    def buffer(self, value: Value) -> Buffer:
        if value not in self.buffers:
            if isinstance(value.op, Broadcast):
                return self.buffer(value.inputs[0]).broadcast(value.shape)
            self.buffers[value] = Buffer.of(constant_array(value))
        return self.buffers[value]

    def reshaped(self, x: Buffer, shape: Shape) -> Buffer:
        view = x.reshaped(shape) or self.copied(x, Buffer.new(x.shape, x.dtype)).reshaped(shape)
        assert view is not None
        return view

    def _made(self, value: Value) -> Buffer:
        match value.op:
            case Reshape():
                return self.reshaped(self.buffer(value.inputs[0]), value.shape)
            case Transpose(axes):
                return self.buffer(value.inputs[0]).transposed(axes)
            case Slice(axis, positions):
                return self.buffer(value.inputs[0]).sliced(axis, positions)
            case Broadcast():
                return self.buffer(value.inputs[0]).broadcast(value.shape)
        return self.emit(value)

    def _result(self, value: Value, base: int, any_layout: bool) -> Buffer:
        """Make a value end up in an array of its own: where it can, by having it made there."""
        x = self.buffer(value)
        order = batch_first(x) if any_layout else None
        whole = x.block.size == x.size * x.dtype.itemsize and x.is_dense(order)
        if x.block.base != ARENA or not whole:
            self.begin(value.origin)
            x = self.copied(x, Buffer.new(x.shape, x.dtype, order))
        x.block.base = base
        return x


def batch_first(x: Buffer) -> list[int]:
    """Its order of axes, but with whole samples one after another."""
    return sorted(x.order, key=bool)
