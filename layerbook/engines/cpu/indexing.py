"""Plans gather and scatter, as a loop nest over the selected elements."""

from math import prod

from layerbook.engines.buffers import Buffer, merged
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.engines.planning import IndexedTable
from layerbook.ops.indexing import Indexing, Scatter


def move(
    schedule: Schedule, op: Indexing, table: IndexedTable, selection: Buffer, indices: Buffer
) -> None:
    """Add the step that fills the selection (a gather) or the table, which is then in C order."""
    arrays = table.view, selection, indices.broadcast(selection.shape)
    loops = list(zip(selection.shape, zip(*(x.strides for x in arrays))))
    mode, split = "gather", 0
    if isinstance(op, Scatter):
        # Threads share only the leading axes along which the table moves. Each part of the table
        # then has one writer, which takes its updates in order, so the result is deterministic.
        mode = "overwrite" if op.overwrite else "add"
        loops[: op.leading] = sorted(loops[: op.leading], key=lambda loop: not loop[1][0])
        split = sum(strides[0] != 0 for _, strides in loops[: op.leading])
    *serial, (columns, strides) = merged(loops[split:]) or [(1, (0, 0, 0))]
    outer = merged(loops[:split]) + serial or [(1, (0, 0, 0))]
    rows = selection.size // columns
    units = rows if mode == "gather" else prod(length for length, _ in loops[:split])
    cleared = prod(op.shape) if isinstance(op, Scatter) else 0
    share = schedule.share(units, 2 * selection.size + cleared / 4)
    arguments = at.Move(
        *arrays,
        length=table.length,
        stride=table.stride,
        units=share,
        rows=rows // units,
        cleared=cleared // units,
        depth=len(outer),
        loops=outer[::-1],
        columns=columns,
        column=at.MoveOffsets(*strides),
    )
    kernel = "indexing.move", selection.dtype.name, indices.dtype.name, mode
    name = mode if mode == "gather" else f"scatter {mode}"
    schedule.add(name, share.work_items, KernelCall(kernel, arguments))
