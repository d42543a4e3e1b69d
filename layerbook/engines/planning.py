"""Buffer assignment shared by the CPU and GPU planners. Views cost no copy where possible."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from layerbook.engines.buffers import ARENA, Block, Buffer, dense
from layerbook.engines.constants import constant_array
from layerbook.ops.elementwise import Broadcast
from layerbook.ops.graph import Graph, Shape, Value
from layerbook.ops.indexing import Indexing
from layerbook.ops.movement import Reshape, Slice, Transpose

_VIEWS = Reshape, Transpose, Slice, Broadcast


class IndexedTable(NamedTuple):
    """The table of a gather or a scatter, as a kernel addresses it."""

    view: Buffer  # in the selection's shape: the element that each would select with index 0
    length: int  # of the indexed axes, taken as one
    stride: int


class BasePlanner(ABC):
    """Each input, then each result, is a separate array, numbered as a base from `first_array`."""

    def plan(self, graph: Graph, layouts: Sequence[Shape], first_array: int) -> None:
        """`layouts` has the strides of the leading inputs. The others are in C order."""
        self.buffers: dict[Value, Buffer] = {}
        for i, x in enumerate(graph.inputs):
            block = Block(x.size * x.dtype.itemsize, first_array + i)
            strides = layouts[i] if i < len(layouts) else dense(x.shape)
            self.buffers[x] = Buffer(block, x.dtype, x.shape, strides)
        self.inputs = [self.buffers[x] for x in graph.inputs]
        self.compute(graph)
        self.results = [
            self._result(value, first_array + len(self.inputs) + i, i >= len(graph.outputs))
            for i, value in enumerate(graph.results)
        ]

    def compute(self, graph: Graph) -> None:
        """Add the steps for a graph whose inputs have their buffers."""
        for value in graph.computed:
            self.begin(value.origin)
            is_view = isinstance(value.op, _VIEWS)
            self.buffers[value] = self._view(value) if is_view else self.emit(value)

    @abstractmethod
    def begin(self, origin: str) -> None:
        """Attribute the steps added from now on to this layer, for profiles and errors."""

    @abstractmethod
    def emit(self, value: Value) -> Buffer:
        """Add the steps that compute a value that is not a view, and return its buffer."""

    @abstractmethod
    def copied(self, x: Buffer, out: Buffer) -> Buffer:
        """Add the steps that copy x into `out`, and return `out`."""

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

    def indexed(self, op: Indexing, table: Buffer, selection: Shape) -> IndexedTable:
        before, indexed, after = op.parts(table.shape)
        flat = self.reshaped(table, (*before, prod(indexed), *after))
        outer, _, inner = op.parts(flat.broadcast(flat.shape).strides)
        strides = (*outer, *[0] * len(op.parts(selection)[1]), *inner)
        view = replace(flat, shape=selection, strides=strides)
        return IndexedTable(view, prod(indexed), flat.strides[op.leading])

    def _view(self, value: Value) -> Buffer:
        match value.op:
            case Reshape():
                return self.reshaped(self.buffer(value.inputs[0]), value.shape)
            case Transpose(axes):
                return self.buffer(value.inputs[0]).transposed(axes)
            case Slice(axis, positions=positions):
                return self.buffer(value.inputs[0]).sliced(axis, positions)
        return self.buffer(value.inputs[0]).broadcast(value.shape)

    def _result(self, value: Value, base: int, any_layout: bool) -> Buffer:
        """Give a result its own array: by redirecting its producer there, or else by a copy."""
        x = self.buffer(value)
        order = batch_first(x) if any_layout else None
        whole = x.block.size == x.size * x.dtype.itemsize and x.is_dense(order)
        if x.block.base != ARENA or not whole:
            self.begin(value.origin)
            x = self.copied(x, Buffer.new(x.shape, x.dtype, order))
        x.block.base = base
        return x


def batch_first(x: Buffer, axes: int = 1) -> list[int]:
    """The buffer's axis order, with this many leading axes moved outermost."""
    return sorted(x.order, key=lambda axis: min(axis, axes))
