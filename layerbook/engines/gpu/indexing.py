"""Launches of gather and scatter."""

from layerbook.engines.buffers import Buffer
from layerbook.engines.gpu import loops
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.runtime import THREADS, Command
from layerbook.engines.gpu.source import Kernel, code
from layerbook.engines.planning import IndexedTable


def _kernel(name: str, table: IndexedTable, *flags: str) -> Kernel:
    kernel = Kernel(*flags)
    kernel.array(name, table.view)
    kernel.numbers.update(table_length=table.length, table_stride=table.stride)
    return kernel


def gather(table: IndexedTable, indices: Buffer, epilogue: GpuEpilogue) -> list[Command]:
    kernel = _kernel("x", table)
    strides = kernel.operands({"indices": indices}, table.view.shape) | {"x": table.view.strides}
    return loops.for_each("gather", code("gather"), kernel, strides, epilogue)


def scatter(overwrite: bool, table: IndexedTable, x: Buffer, indices: Buffer) -> list[Command]:
    """Updates a table that already holds zeros."""
    kernel, moves = _kernel("out", table, *["OVERWRITE"] * overwrite), table.view.strides
    strides = kernel.operands({"x": x, "indices": indices}, x.shape)
    kernel.walk("item", x.shape, strides, [axis for axis, step in enumerate(moves) if not step])
    parallel = [axis for axis, step in enumerate(moves) if step]
    threads = kernel.walk("own", x.shape, strides | {"out": moves}, parallel)
    return [kernel.launch("scatter", code("scatter"), -(-threads // THREADS))]
