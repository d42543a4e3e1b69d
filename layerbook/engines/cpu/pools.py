"""Planning pooling and picking: the windows as tables, and the kernel that suits the layout."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.products import pixels
from layerbook.engines.cpu.schedule import Call, Schedule
from layerbook.ops.graph import INDEX, Array, DType
from layerbook.ops.pooling import Pick, PickInRegions, Pool
from layerbook.ops.windows import Covering, Interpolation, Runs, Sliding, Windows, down_and_across

_MOST_UNROLLED = 4
_STRIP_BYTES = 12 << 10  # with the input rows that fill it, within the first-level cache


def _table(values: Array, dtype: DType, fill: float = 0, room: int = 0) -> Buffer:
    """With room for a vector that starts at the last entry."""
    table = np.full(values.size + room + target.lanes(INDEX), fill, dtype)
    table[: values.size] = values.reshape(-1)
    return Buffer.of(table)


def _axis(windows: Windows, runs: Runs, mode: str, dtype: DType) -> at.Axis:
    most = int(runs.cells.max())
    factors: Buffer | int = 0
    if mode == "Avg":
        factors = _table(windows.divisors(), dtype, 1)
    elif mode == "Weighted":
        weights = np.ones((windows.count, most)) if runs.weights is None else runs.weights
        factors = _table(weights.T, dtype, room=_MOST_UNROLLED * windows.count)
    first, cells = _table(runs.first, INDEX, runs.first[-1]), _table(runs.cells, INDEX)
    lowest = _table(_lowest(runs, dtype), INDEX)
    return at.Axis(windows.length, windows.count, first, lowest, cells, runs.step, most, factors)


def _lowest(runs: Runs, dtype: DType) -> Array:
    lanes, count = target.lanes(dtype), len(runs.first)
    return np.minimum.reduceat(runs.first, range(0, count, lanes)).repeat(lanes)[:count]


def _axes(
    windows: Sequence[Windows], mode: str, dtype: DType
) -> tuple[at.Axis, at.Axis, bool, str]:
    """The rows, the columns, whether those are near, and the kernel's mode."""
    down, across = down_and_across(windows)
    rows, columns, lanes = down.runs(), across.runs(), target.lanes(dtype)
    if rows.weights is not None or columns.weights is not None:
        mode = "Weighted"
    near = bool((columns.first - _lowest(columns, dtype)).max() < 2 * lanes)
    return _axis(down, rows, mode, dtype), _axis(across, columns, mode, dtype), near, mode


def _unrolled(windows: Windows) -> int:
    """How many of a window's cells a kernel takes at once. It must not depend on the input."""
    match windows:
        case Sliding():
            cells = windows.size
        case Covering(windows=Sliding() as forward):
            cells = -(-forward.size // forward.stride)
        case Interpolation(rounding=str()):
            cells = 1
        case _:
            cells = 2
    return _in_equal_parts(cells)


def _in_equal_parts(cells: int) -> int:
    return -(-cells // -(-cells // _MOST_UNROLLED))


def suits_pixels(x: Buffer) -> bool:
    return x.strides[1] == 1 and x.shape[1] >= target.lanes(x.dtype)


def pool_pixels(schedule: Schedule, op: Pool, x: Buffer, y: Buffer) -> None:
    rows, columns, _, mode = _axes(op.windows, op.mode, x.dtype)
    bands, lanes = x.shape[1], target.lanes(x.dtype)
    work = y.size / lanes * (rows.most * columns.most + 2)
    lines = schedule.share(x.shape[0] * rows.windows, work)
    kernel = "pooling.pool_pixels", x.dtype.name, mode, 4 * lanes if bands >= 4 * lanes else lanes
    call = Call(kernel, at.PoolPixels(pixels(x), pixels(y), bands, rows, columns, lines))
    schedule.add(f"{op.mode.lower()} pooling, bands last", lines.pieces, call)


def pool_planes(schedule: Schedule, op: Pool, x: Buffer, y: Buffer) -> None:
    rows, columns, near, mode = _axes(op.windows, op.mode, x.dtype)
    lanes, count = target.lanes(x.dtype), prod(x.shape[:2]) * rows.windows
    pitch = round_up(columns.length, lanes)
    vectors = pitch // lanes * rows.most + ceil(columns.windows / lanes) * columns.most
    lines = schedule.share(count, count * (3 * vectors + 6))
    strip = max(_STRIP_BYTES // (pitch * x.dtype.itemsize), 1)
    high, wide = map(_unrolled, down_and_across(op.windows))
    blank = _table(np.empty(0), x.dtype, -np.inf if mode == "Max" else 0, room=pitch)
    beyond = (columns.most + wide) * columns.step + 2 * lanes  # read by lanes that are then ignored
    scratch = schedule.scratch(strip * pitch + beyond, x.dtype)
    arguments = at.PoolPlanes(
        x, x.size, blank, y, rows, columns, near, lines, strip, pitch, scratch
    )
    call = Call(("pooling.pool_planes", x.dtype.name, mode, high, wide), arguments)
    schedule.add(f"{op.mode.lower()} pooling", lines.pieces, call)


def pick(
    schedule: Schedule,
    op: Pool | Pick | PickInRegions,
    inputs: Sequence[Buffer],
    y: Buffer,
    positions: Buffer | None,
) -> None:
    """Without `positions`, y is the expectation of the values picked."""
    x, *rest = inputs
    lanes, draws, tables = target.lanes(x.dtype), None, 1
    if isinstance(op, PickInRegions):
        rows, columns = map(_regions, x.shape[2:], y.shape[2:], rest, op.size)
        pitch = (columns.length - columns.most) / max(columns.windows - 1, 1)
        near = ceil((min(lanes, columns.windows) - 1) * pitch) + 1 < 2 * lanes  # 1 for rounding
        mode, wide, tables = "Max", _in_equal_parts(op.size[1]), prod(rest[0].shape[:2])
    else:
        rows, columns, near, mode = _axes(op.windows, op.mode, x.dtype)
        wide, draws = _unrolled(op.windows[-1]), next(iter(rest), None)
    count = prod(x.shape[:2]) * rows.windows
    work = count * ceil(columns.windows / lanes) * (rows.most * columns.most * 6 + 10)
    lines = schedule.share(count, work)
    arguments = at.PickCells(
        x, x.size, draws or 0, y, positions or 0, rows, columns, tables, near, lines
    )
    call = Call(("picking.pick", x.dtype.name, mode, positions is None, wide), arguments)
    schedule.add(f"{mode.lower()} {'pick' if positions else 'expectation'}", lines.pieces, call)


def _regions(length: int, count: int, starts: Buffer, size: int) -> at.Axis:
    return at.Axis(length, count, starts, starts, _table(np.full(count, size), INDEX), 1, size, 0)


def move(schedule: Schedule, way: str, whole: Buffer, chosen: Buffer, positions: Buffer) -> None:
    planes = schedule.share(prod(whole.shape[:2]), 2 * chosen.size + whole.size / 4)
    whole_size, chosen_size = prod(whole.shape[2:]), prod(chosen.shape[2:])
    arguments = at.MoveCells(whole, whole_size, chosen, positions, chosen_size, planes)
    call = Call(("picking.move", whole.dtype.name, way), arguments)
    schedule.add(f"{way} cells", planes.pieces, call)
