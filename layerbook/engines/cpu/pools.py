"""Planning pooling and picking: the windows as tables, and the kernel that suits the layout."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.products import as_images, pixels
from layerbook.engines.cpu.schedule import Call, Schedule
from layerbook.ops.graph import INDEX, Array, DType
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Covering, Interpolation, Runs, Sliding, Windows

_MOST_UNROLLED = 4
_STRIP_BYTES = 12 << 10  # with the input rows that fill it, within the first-level cache


def _both(windows: Sequence[Windows]) -> Sequence[Windows]:
    return (Sliding(1, 1, 1), *windows)[-2:]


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
    down, across = _both(windows)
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
    lines = x.shape[0] * rows.count
    each, pieces = schedule.share(lines, y.size / lanes * (rows.most * columns.most + 2))
    arguments = at.PoolPixels(
        pixels(as_images(x)), pixels(as_images(y)), bands, rows, columns, lines, each
    )
    width = 4 * lanes if bands >= 4 * lanes else lanes
    call = Call(("pooling.pool_pixels", x.dtype.name, mode, width), arguments)
    schedule.add(f"{op.mode.lower()} pooling, bands last", pieces, call)


def pool_planes(schedule: Schedule, op: Pool, x: Buffer, y: Buffer) -> None:
    rows, columns, near, mode = _axes(op.windows, op.mode, x.dtype)
    lanes, lines = target.lanes(x.dtype), prod(x.shape[:2]) * rows.count
    vectors = ceil(columns.length / lanes) * rows.most + ceil(columns.count / lanes) * columns.most
    each, pieces = schedule.share(lines, lines * (3 * vectors + 6))
    pitch = round_up(columns.length, lanes)
    strip = max(_STRIP_BYTES // (pitch * x.dtype.itemsize), 1)
    high, wide = map(_unrolled, _both(op.windows))
    blank = _table(np.empty(0), x.dtype, -np.inf if mode == "Max" else 0, room=pitch)
    beyond = (columns.most + wide) * columns.step + 2 * lanes  # read by lanes that are then ignored
    scratch = schedule.scratch(strip * pitch + beyond, x.dtype)
    arguments = at.PoolPlanes(
        x, x.size, blank, y, rows, columns, near, lines, each, strip, pitch, scratch
    )
    call = Call(("pooling.pool_planes", x.dtype.name, mode, high, wide), arguments)
    schedule.add(f"{op.mode.lower()} pooling", pieces, call)


def pick(
    schedule: Schedule,
    mode: str,
    windows: Sequence[Windows],
    x: Buffer,
    draws: Buffer | None,
    y: Buffer,
    positions: Buffer | None,
) -> None:
    """Without `positions`, y is the expectation of the values picked."""
    rows, columns, near, _ = _axes(windows, mode, x.dtype)
    _pick(schedule, mode, _unrolled(windows[-1]), rows, columns, near, 1, x, draws, y, positions)


def pick_in_regions(
    schedule: Schedule,
    size: Sequence[int],
    x: Buffer,
    starts: Sequence[Buffer],
    y: Buffer,
    positions: Buffer,
) -> None:
    rows, columns = (
        at.Axis(length, count, first, first, _table(np.full(count, cells), INDEX), 1, cells, 0)
        for length, count, first, cells in zip(x.shape[2:], y.shape[2:], starts, size)
    )
    lanes, pitch = (
        target.lanes(x.dtype),
        (columns.length - columns.most) / max(columns.count - 1, 1),
    )
    near = ceil((min(lanes, columns.count) - 1) * pitch) + 1 < 2 * lanes  # 1 more for rounding
    _pick(
        schedule,
        "Max",
        _in_equal_parts(size[1]),
        rows,
        columns,
        near,
        prod(starts[0].shape[:2]),
        x,
        None,
        y,
        positions,
    )


def _pick(
    schedule: Schedule,
    mode: str,
    wide: int,
    rows: at.Axis,
    columns: at.Axis,
    near: bool,
    tables: int,
    x: Buffer,
    draws: Buffer | None,
    y: Buffer,
    positions: Buffer | None,
) -> None:
    lines = prod(x.shape[:2]) * rows.count
    vectors = lines * ceil(columns.count / target.lanes(x.dtype))
    each, pieces = schedule.share(lines, vectors * (rows.most * columns.most * 6 + 10))
    arguments = at.PickCells(
        x, x.size, draws or 0, y, positions or 0, rows, columns, tables, near, lines, each
    )
    call = Call(("picking.pick", x.dtype.name, mode, positions is None, wide), arguments)
    schedule.add(f"{mode.lower()} {'pick' if positions else 'expectation'}", pieces, call)


def move(
    schedule: Schedule, direction: str, whole: Buffer, chosen: Buffer, positions: Buffer
) -> None:
    planes = prod(whole.shape[:2])
    each, pieces = schedule.share(planes, 2 * chosen.size + whole.size / 4)
    sizes = prod(whole.shape[2:]), prod(chosen.shape[2:])
    arguments = at.MoveCells(whole, sizes[0], chosen, positions, sizes[1], planes, each)
    schedule.add(
        f"{direction} cells", pieces, Call(("picking.move", whole.dtype.name, direction), arguments)
    )
