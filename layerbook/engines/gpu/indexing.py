"""Launches of gather, scatter and sorting."""

from layerbook.engines.buffers import Buffer
from layerbook.engines.gpu import loops
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.runtime import THREADS, Command
from layerbook.engines.gpu.source import TYPES, Kernel, code
from layerbook.engines.planning import IndexedTable
from layerbook.ops.ordering import ArgSort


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


def argsort(op: ArgSort, x: Buffer, out: Buffer) -> list[Command]:
    """A merge sort of x, which is in C order. Each launch doubles the width of the sorted runs."""
    length, steps = x.shape[-1], list[Command]()
    runs, merged = Buffer.new(x.shape, out.dtype), Buffer.new(x.shape, out.dtype)
    for level in range(max((length - 1).bit_length(), 1)):
        flags = ["DESCENDING"] * op.descending + ["FIRST_PASS"] * (not level)
        kernel = Kernel(*flags, T=TYPES[x.dtype.name])
        for name, array in {"x": x, "out": merged, **({"runs": runs} if level else {})}.items():
            kernel.array(name, array)
        kernel.numbers.update(size=x.size, length=length, count=op.count, width=2**level)
        steps.append(kernel.launch("merge", code("merge"), -(-x.size // THREADS)))
        runs, merged = merged, runs
    return steps + loops.copy(runs.sliced(len(x.shape) - 1, range(op.count)), out)
