"""Plans gather and scatter, as a loop nest over the selected elements, and sorting."""

from math import prod

from layerbook.engines.buffers import Buffer, merged
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.engines.planning import IndexedTable
from layerbook.ops.indexing import Indexing, Scatter
from layerbook.ops.ordering import ArgSort


def move(
    schedule: Schedule,
    op: Indexing,
    table: IndexedTable,
    selection: Buffer,
    indices: Buffer,
    by_pixel: bool = False,
) -> None:
    """Add the step that fills the selection (a gather) or the table, which is then dense.

    That is in C order, or for a scatter `by_pixel` with the channels last.
    """
    arrays = table.view, selection, indices.broadcast(selection.shape)
    loops = list(zip(selection.shape, zip(*(x.strides for x in arrays))))
    mode, split = "gather", 0
    if isinstance(op, Scatter):
        # Threads share only the leading axes along which the table moves. Each part of the table
        # then has one writer, which takes its updates in order, so the result is deterministic.
        mode = "overwrite" if op.overwrite else "add"
        loops[: op.leading] = sorted(loops[: op.leading], key=lambda loop: not loop[1][0])
        split = sum(strides[0] != 0 for _, strides in loops[: op.leading])
    if by_pixel:
        loops, split = [loops[0], *loops[2:], loops[1]], 1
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


def argsort(schedule: Schedule, op: ArgSort, x: Buffer, positions: Buffer) -> None:
    """Add the step that fills `positions`. Both arrays are in C order."""
    length, rows = x.shape[-1], prod(x.shape[:-1])
    # Each sort frees as many entries as it keeps, so a row takes n log(count) at worst.
    capacity = min(length, 2 * op.count + 8)
    share = schedule.share(rows, rows * (2 * length + 16 * capacity * capacity.bit_length()))
    scratch = schedule.scratch(2 * capacity), schedule.scratch(2 * capacity)
    arguments = at.Sort(x, positions, share, length, op.count, capacity, *scratch)
    kernel = "sorting.argsort", x.dtype.name, op.descending
    schedule.add("argsort", share.work_items, KernelCall(kernel, arguments))
