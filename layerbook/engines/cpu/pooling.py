"""Plans pooling: turns windows into tables, and picks the kernel that suits the layout."""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.convolutions import pixels
from layerbook.engines.cpu.padding import Copies
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.ops.graph import INDEX, Array, DType
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.windows import Covering, Interpolation, Runs, Sliding, Windows, down_and_across

# How much input to pool at a time, so that it stays in L1. Input streamed from main memory gets
# less, because prefetched lines share the cache.
_CACHED_BYTES, _STREAMED_BYTES = 32 << 10, 8 << 10
_FARTHEST_AHEAD = 256 << 10  # bytes; data prefetched further ahead may be evicted before use
_UNCACHED_BYTES = 8 << 20  # a larger input is assumed uncached, and is prefetched
_LEAST_BLOCK = 8  # planes or rows that amortise the setup of one vector of windows
_MOST_UNROLLED, _MOST_PICKED = 8, 4  # window columns that pooling and argmax kernels unroll


def _table(values: Array, dtype: DType, fill: float = 0, room: int = 0) -> Buffer:
    """A constant table, padded so that a vector load at its last entry stays in bounds."""
    table = np.full(values.size + room + target.lanes(INDEX), fill, dtype)
    table[: values.size] = values.reshape(-1)
    return Buffer.of(table)


def _axis(
    windows: Windows, mode: str, dtype: DType, repeats: int = 1, shift: int = 0
) -> at.WindowTable:
    """One axis's window tables, repeated for `repeats` rows that are `shift` elements apart."""
    runs = windows.runs()
    most, first = int(runs.sizes.max()), (runs.first + shift * np.arange(repeats)[:, None]).ravel()
    factors: Buffer | int = 0
    if mode == "Avg":
        factors = _table(np.tile(windows.divisors(), repeats), dtype, 1)
    elif mode == "Weighted":
        weights = np.ones((windows.count, most)) if runs.weights is None else runs.weights
        factors = _table(weights.T, dtype, room=_MOST_UNROLLED * windows.count)
    tables = _table(first, INDEX, first[-1]), _table(_lowest(runs, dtype), INDEX)
    elements = _table(np.tile(runs.sizes, repeats), INDEX)
    return at.WindowTable(
        windows.length, windows.count, *tables, elements, runs.step, most, factors
    )


def _lowest(runs: Runs, dtype: DType) -> Array:
    lanes, count = target.lanes(dtype), len(runs.first)
    return np.minimum.reduceat(runs.first, range(0, count, lanes)).repeat(lanes)[:count]


def _kernel_mode(op: Pool) -> str:
    weighted = any(axis.runs().weights is not None for axis in op.windows)
    return "Weighted" if weighted else op.mode


def _usual_elements(windows: Windows) -> int:
    """The window size that the kernel is specialised for. It must not depend on input size."""
    match windows:
        case Sliding():
            return windows.size
        case Covering(windows=Sliding() as forward):
            return -(-forward.size // forward.stride)
        case Interpolation(rounding=str()) | Copies():
            return 1
        case Interpolation(cubic=None):
            return 2
    return 4


def _in_equal_parts(elements: int, most: int) -> int:
    return -(-elements // -(-elements // most))


def suits_pixels(x: Buffer) -> bool:
    return x.strides[1] == 1 and x.shape[1] >= target.lanes(x.dtype)


def _by_pixel(
    schedule: Schedule, op: Pool | ArgPool, mode: str, x: Buffer, y: Buffer
) -> at.PoolPixels:
    rows, columns = (_axis(axis, mode, x.dtype) for axis in down_and_across(op.windows))
    work = y.size / target.lanes(x.dtype) * (rows.most * columns.most + 2)
    lines = schedule.share(x.shape[0] * rows.windows, work)
    return at.PoolPixels(pixels(x), pixels(y), x.shape[1], rows, columns, lines)


def _pixel_lanes(x: Buffer) -> int:
    lanes = target.lanes(x.dtype)
    return 4 * lanes if x.shape[1] >= 4 * lanes else lanes


def pool_pixels(schedule: Schedule, op: Pool, x: Buffer, y: Buffer) -> None:
    mode = _kernel_mode(op)
    kernel = "pooling.pool_pixels", x.dtype.name, mode, _pixel_lanes(x)
    arguments = _by_pixel(schedule, op, mode, x, y)
    name = f"{op.mode.lower()} pooling, channels last"
    schedule.add(name, arguments.lines.work_items, KernelCall(kernel, arguments))


def argmax_pixels(schedule: Schedule, op: ArgPool, x: Buffer, y: Buffer, positions: Buffer) -> None:
    """`y` and `positions` are dense, with their channels last."""
    arguments = at.ArgPoolPixels(_by_pixel(schedule, op, "Max", x, y), positions)
    call = KernelCall(("pooling.argmax_pixels", _pixel_lanes(x)), arguments)
    schedule.add("max argpool, channels last", arguments.pool.lines.work_items, call)


class _Walk(NamedTuple):
    """The traversal order of channels-first pooling: see `arguments.PoolPlanes`."""

    places: at.Place
    run_on: int  # output rows that one vector may span
    shift: int  # the input stride between those rows
    block: int
    x_stride: int
    y_stride: int
    ahead: int
    strips: int = 0  # strips of rows per plane, if places repeat down the rows


def pool_planes(schedule: Schedule, op: Pool, x: Buffer, y: Buffer) -> None:
    if op.mode == "L2":  # shares the sums and the overflow rescaling of stochastic pooling
        return arg_pool(schedule, op, [x], y, None)
    (down, across), mode = down_and_across(op.windows), _kernel_mode(op)
    high, reach = (
        min(_usual_elements(down), _MOST_UNROLLED),
        target.lanes(x.dtype) // across.runs().step,
    )
    wide = _in_equal_parts(_usual_elements(across), min(_MOST_UNROLLED, reach + 1))
    arguments = _planes(schedule, op, mode, wide, x, y)
    call = KernelCall(("pooling.pool_planes", x.dtype.name, mode, high, wide), arguments)
    schedule.add(f"{op.mode.lower()} pooling", arguments.share.work_items, call)


def _planes(
    schedule: Schedule,
    op: Pool | ArgPool,
    mode: str,
    wide: int,
    x: Buffer,
    y: Buffer,
    cost: int = 2,
) -> at.PoolPlanes:
    """`cost` is in cycles for each row and column of a window."""
    down, across = down_and_across(op.windows)
    lanes, step, planes = target.lanes(x.dtype), across.runs().step, prod(x.shape[:2])
    walk = _walk(down, across, x, (wide - 1) * step, mode != "Weighted")
    rows = _axis(down, mode, x.dtype)
    columns = _axis(across, mode, x.dtype, walk.run_on, walk.shift)
    places = np.stack(walk.places, 1)
    cycles = cost * (rows.most + wide) * ceil(columns.most / wide) + 4
    vectors = int(np.sum(walk.places.rows))
    work = planes * vectors * cycles
    share = schedule.share(ceil(planes / walk.block) * len(places), work)
    staging: Buffer | int = 0
    if walk.strips and y.block.size > 2 * _UNCACHED_BYTES:
        share = share._replace(grain=len(places) // walk.strips)
        staging = schedule.scratch(np.max(walk.places.rows) * across.count + lanes, y.dtype)
    fetches = _exceeds_cache(x) and walk.ahead * x.dtype.itemsize <= _FARTHEST_AHEAD
    return at.PoolPlanes(
        x=x,
        y=y,
        planes=planes,
        block=walk.block,
        x_stride=walk.x_stride,
        y_stride=walk.y_stride,
        ahead=walk.ahead,
        pace=ceil(prod(x.shape[2:]) / vectors) if fetches else 0,
        blank=_table(np.empty(0), x.dtype, -np.inf if mode == "Max" else 0, room=lanes),
        staging=staging,
        rows=rows,
        columns=columns,
        places=_table(places, WORD),
        place_count=len(places),
        share=share,
    )


def _exceeds_cache(x: Buffer) -> bool:
    return x.size * x.dtype.itemsize > _UNCACHED_BYTES


def _walk(down: Windows, across: Windows, x: Buffer, extent: int, may_run_on: bool) -> _Walk:
    """Choose a traversal. `extent` is the input span of the unrolled window columns."""
    lanes, planes = target.lanes(x.dtype), prod(x.shape[:2])
    cached = (_STREAMED_BYTES if _exceeds_cache(x) else _CACHED_BYTES) // x.dtype.itemsize
    (lines, apart), size = _alike_rows(down), down.length * across.length
    shift = apart * across.length
    placed = partial(_places, down, across, shift, lanes, 2 * lanes - extent)
    if size > cached / 4 and 0 < shift <= cached and 4 * len(lines) <= down.count:
        # Large planes are read in order, a strip of rows at a time.
        high = max(cached // shift, _LEAST_BLOCK)
        strips = _cut(lines, down.count, high)
        return _Walk(placed(strips, 1), 1, shift, 1, shift, across.count, high * shift, len(strips))

    # Short rows leave lanes idle, unless a vector continues into the next output rows.
    choices = [1, lanes] if across.count < 4 * lanes and may_run_on else [1]
    options = {run_on: placed(_cut(lines, down.count, run_on), run_on) for run_on in choices}
    # A place whose input fits in one vector needs one load per row instead of two.
    run_on = min(options, key=lambda n: np.sum(2 + (options[n].span + extent >= lanes)))
    block = ceil(planes / ceil(planes / max(cached // size, _LEAST_BLOCK)))
    return _Walk(
        options[run_on], run_on, shift, block, size, down.count * across.count, block * size
    )


def _alike_rows(down: Windows) -> tuple[Array, int]:
    """Split output rows into runs with identical, evenly spaced windows.

    Returns each run's first row, and the spacing in input rows.
    """
    rows = down.runs()
    if down.count == 1 or rows.weights is not None:
        return np.arange(down.count), 0
    apart = np.diff(rows.first)
    usual = max(int(np.median(apart)), 0)  # reflected rows run backwards
    alike = (apart == usual) & (np.diff(rows.sizes) == 0) & (np.diff(down.divisors()) == 0)
    return np.flatnonzero(~np.r_[False, alike]), usual


def _cut(lines: Array, rows: int, most: int) -> Array:
    """Split runs of rows further, to at most `most` rows each, and return their starts."""
    since = np.arange(rows) - np.repeat(lines, np.diff(lines, append=rows))
    return np.flatnonzero(since % most == 0)


def _places(
    down: Windows, across: Windows, shift: int, lanes: int, reach: int, lines: Array, run_on: int
) -> at.Place:
    """Every `Place` of a plane, as a struct of arrays.

    Within each run of rows (`lines`), a vector either spans `run_on` rows or is repeated down them.
    The windows in one vector start less than `reach` elements apart.
    """
    first = (across.runs().first + shift * np.arange(run_on)[:, None]).ravel()
    for used in range(lanes, 0, -1):
        starts = np.arange(0, len(first), used)
        lowest = np.minimum.reduceat(first, starts)
        if (np.maximum.reduceat(first, starts) - lowest).max() < reach:
            break
    heights = np.diff(lines, append=down.count)
    left = np.minimum(heights, run_on)[:, None] * across.count - starts
    line, vector = np.nonzero(left > 0)
    row, column, lowest = lines[line], starts[vector], lowest[vector]
    source, place = down.runs().first[row] * across.length + lowest, row * across.count + column
    filled, repeats = np.minimum(left[line, vector], used), -(-heights[line] // run_on)
    span = np.maximum.accumulate(first)[column + filled - 1] - lowest
    return at.Place._make([source, place, row, column, lowest, filled, span, repeats])


def arg_pool(
    schedule: Schedule,
    op: Pool | ArgPool | ArgPoolInRegions,
    inputs: Sequence[Buffer],
    y: Buffer,
    positions: Buffer | None,
) -> None:
    """Plan argmax or stochastic pooling, which writes the values y and their `positions`.

    Without `positions`, y is the expected value of stochastic pooling, or the L2 norm.
    """
    x, *rest = inputs
    lanes, draws, tables = target.lanes(x.dtype), None, 1
    name = "argpool" if positions else "pooling"
    if not isinstance(op, ArgPoolInRegions) and (size := _small_size(op.windows, lanes)):
        pool = _planes(schedule, op, op.mode, size[1], x, y, cost=8)
        kernel = "arg_pooling.arg_pool_small", x.dtype.name, op.mode, positions is None, *size
        call = KernelCall(kernel, at.ArgPoolPlanes(pool, rest[0] if rest else 0, positions or 0))
        schedule.add(f"{op.mode.lower()} {name}", pool.share.work_items, call)
        return
    if isinstance(op, ArgPoolInRegions):
        rows, columns = map(_regions, x.shape[2:], y.shape[2:], rest, op.size)
        pitch = (columns.length - columns.most) / max(columns.windows - 1, 1)
        near = ceil((min(lanes, columns.windows) - 1) * pitch) + 1 < 2 * lanes  # 1 for rounding
        mode, wide, tables = (
            "Max",
            _in_equal_parts(op.size[1], _MOST_PICKED),
            prod(rest[0].shape[:2]),
        )
    else:
        rows, columns = (_axis(axis, op.mode, x.dtype) for axis in down_and_across(op.windows))
        mode, runs, draws = op.mode, op.windows[-1].runs(), next(iter(rest), None)
        near = bool((runs.first - _lowest(runs, x.dtype)).max() < 2 * lanes)
        wide = _in_equal_parts(_usual_elements(op.windows[-1]), _MOST_PICKED)
    count = prod(x.shape[:2]) * rows.windows
    work = count * ceil(columns.windows / lanes) * (rows.most * columns.most * 6 + 10)
    lines = schedule.share(count, work)
    arguments = at.ArgPoolRows(
        x, x.size, draws or 0, y, positions or 0, rows, columns, tables, near, lines
    )
    call = KernelCall(
        ("arg_pooling.arg_pool", x.dtype.name, mode, positions is None, wide), arguments
    )
    schedule.add(f"{mode.lower()} {name}", lines.work_items, call)


def _small_size(windows: Sequence[Windows], lanes: int) -> tuple[int, int] | None:
    """The height and width of regular windows, if all their elements fit in registers."""
    down, across = down_and_across(windows)
    if not (isinstance(down, Sliding) and isinstance(across, Sliding)):
        return None
    fits = max(down.size, across.size) <= _MOST_PICKED and across.span <= lanes + 1
    return (down.size, across.size) if fits else None


def _regions(length: int, count: int, starts: Buffer, size: int) -> at.WindowTable:
    return at.WindowTable(
        length, count, starts, starts, _table(np.full(count, size), INDEX), 1, size, 0
    )
