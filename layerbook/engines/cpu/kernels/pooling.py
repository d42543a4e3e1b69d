"""Maximum, sum, average and weighted sum over any windows, and channels-last L2 norms."""

from functools import partial, reduce
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    PLACE_WORDS,
    WORD,
    ArgPoolPixels,
    Place,
    PoolPixels,
    PoolPlanes,
)
from layerbook.engines.cpu.kernels.bridge import (
    Kernel,
    address_of,
    inline,
    kernel,
    reader,
    span,
    store,
    traced,
)
from layerbook.engines.cpu.kernels.mathematics import REDUCTIONS
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.scaling import needs_no_rescaling, rescaling
from layerbook.engines.cpu.kernels.vectors import (
    Operand,
    Vector,
    branch,
    permuted,
    splat,
    where,
)
from layerbook.ops.graph import FLOAT, INDEX, DType


def _pixel_scanner(accumulate: Any) -> Any:
    """Numba code that folds `take_in(state, element, p, place)` over window (i, j), at `corner`."""

    @inline
    def scan(state: Any, p: Any, corner: Any, i: int, j: int) -> Any:
        for u in range(p.rows.sizes[i]):
            element = corner + u * p.rows.step * p.x.row
            for t in range(p.columns.sizes[j]):
                state = accumulate(state, element, p, (i, u, j, t))
                element = element + p.columns.step * p.x.column
        return state

    return scan


def _pixel_norms(dtype: DType, lanes: int) -> Any:
    @traced
    def accumulate(state: Any, element: Pointer, p: Any, at: Any) -> Any:
        squares, size, scale = state
        x = element.load(lanes) * scale
        return squares + x * x, size + abs(x), scale

    zero, scan = partial(splat, 0, dtype, lanes), _pixel_scanner(accumulate)
    unscaled = traced(lambda: (zero(), zero(), splat(1, dtype, lanes)))
    rescaled = traced(lambda state: (zero(), zero(), rescaling(state[1])))
    in_range = traced(lambda state: needs_no_rescaling(state[1]))
    root = traced(lambda state: state[0].llvm_call("sqrt"))

    @inline
    def norms(p: Any, corner: Any, i: int, j: int) -> Any:
        state = scan(unscaled(), p, corner, i, j)
        if in_range(state):
            return root(state)
        state = scan(rescaled(state), p, corner, i, j)
        return root(state) / state[2]

    return norms


def _pixel_reductions(dtype: DType, mode: str, lanes: int) -> Any:
    identity, step = REDUCTIONS.get(mode, REDUCTIONS["Sum"])
    empty = traced(lambda: splat(identity, dtype, lanes))

    @traced
    def accumulate(total: Vector, element: Pointer, p: Any, at: Any) -> Vector:
        i, u, j, t = at
        x = element.load(lanes)
        if mode == "Weighted":
            x *= (
                p.rows.factors[u * p.rows.windows + i]
                * p.columns.factors[t * p.columns.windows + j]
            )
        return step(total, x)

    @traced
    def finished(total: Vector, p: Any, i: Vector, j: Vector) -> Vector:
        return total / (p.rows.factors[i] * p.columns.factors[j]) if mode == "Avg" else total

    scan = _pixel_scanner(accumulate)
    return inline(lambda p, corner, i, j: finished(scan(empty(), p, corner, i, j), p, i, j))


def pool_pixels(dtype_name: str, mode: str, lanes: int) -> Kernel:
    dtype = np.dtype(dtype_name)
    read = reader(PoolPixels, dtype)
    pooled = _pixel_norms(dtype, lanes) if mode == "L2" else _pixel_reductions(dtype, mode, lanes)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        p = read(words, bases)
        rows, columns = p.rows, p.columns
        first, stop = span(p.lines, work_item)
        for line in range(first, stop):
            image, i = line // rows.windows, line % rows.windows
            top = p.x.data + (image * p.x.image + rows.first[i] * p.x.row)
            out = p.y.data + (image * p.y.image + i * p.y.row)
            for j in range(columns.windows):
                corner = top + columns.first[j] * p.x.column
                for start in range(0, p.channels, lanes):
                    channel = min(start, p.channels - lanes)  # the last vector overlaps
                    store(out + (j * p.y.column + channel), pooled(p, corner + channel, i, j))

    return run


def argmax_pixels(lanes: int) -> Kernel:
    """Channels-last max pooling in float32 that also gives each first maximum's position."""
    read = reader(ArgPoolPixels, FLOAT)

    def position(p: Any, i: Vector, u: Operand, j: Vector, t: Operand) -> Vector:
        row, column = (
            axis.first[n].cast(WORD) + axis.step * k
            for axis, n, k in ((p.rows, i, u), (p.columns, j, t))
        )
        return splat(row * p.columns.length + column, INDEX, lanes)

    @traced
    def accumulate(state: Any, element: Pointer, p: Any, at: Any) -> Any:
        (best, place), x = state, element.load(lanes)
        stays = (x <= best) | best.is_nan()
        return where(stays, best, x), where(stays, place, position(p, *at))

    scan = _pixel_scanner(accumulate)
    first = traced(lambda p, corner, i, j: (corner.load(lanes), position(p, i, 0, j, 0)))

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        a = read(words, bases)
        p = a.pool
        start, stop = span(p.lines, work_item)
        for pixel in range(start * p.columns.windows, stop * p.columns.windows):
            line, j = pixel // p.columns.windows, pixel % p.columns.windows
            image, i = line // p.rows.windows, line % p.rows.windows
            top = p.x.data + (image * p.x.image + p.rows.first[i] * p.x.row)
            for each in range(0, p.channels, lanes):
                channel = min(each, p.channels - lanes)  # the last vector overlaps
                corner = top + (p.columns.first[j] * p.x.column + channel)
                best, place = scan(first(p, corner, i, j), p, corner, i, j)
                store(p.y.data + (pixel * p.channels + channel), best)
                store(a.positions + (pixel * p.channels + channel), place)

    return run


def _streamer(lanes: int, itemsize: int) -> Any:
    """Numba code that copies with non-temporal stores, which avoid reading the destination."""
    move = traced(lambda x, y, count: y.store(x.load(lanes), count, short=True))
    move_past_caches = traced(lambda x, y: y.stream(x.load(lanes)))

    @inline
    def stream(x: Any, y: Any, count: int) -> None:
        done = min(-address_of(y) // itemsize % lanes, count)
        move(x, y, done)
        while done + lanes <= count:
            move_past_caches(x + done, y + done)
            done += lanes
        move(x + done, y + done, count - done)

    return stream


def pool_planes(dtype_name: str, mode: str, high: int, wide: int) -> Kernel:
    """Channels-first pooling: reduce two input vectors down the rows, then across by permutes.

    Window columns are processed `wide` at a time. Windows of up to `high` rows are unrolled.
    """
    dtype = np.dtype(dtype_name)
    read, (identity, step) = reader(PoolPlanes, dtype), REDUCTIONS.get(mode, REDUCTIONS["Sum"])
    lanes, place_at = target.lanes(dtype), reader(Place)
    stream = _streamer(lanes, dtype.itemsize)
    empty = traced(lambda: splat(identity, dtype, lanes))

    def row_weight(p: Any, at: Any, u: Operand) -> Any:
        return p.rows.factors[p.rows.windows * u + at.row] if mode == "Weighted" else 1

    def weighted(x: Vector, weight: Operand) -> Vector:
        return x * weight if mode == "Weighted" else x

    @traced
    def rows_at(p: Any, at: Any, x: Pointer) -> tuple[Any, ...]:
        """Each row's start, its stride from one repeat to the next, and its weight."""
        rows = []
        for u in range(high):
            past, row = p.rows.sizes[at.row] <= u, x + p.rows.step * p.columns.length * u
            weight = splat(row_weight(p, at, where(past, 0, at.row.filled(u))), dtype, 0)
            rows.append((row.unless(past, p.blank), where(past, 0, p.x_stride), weight))
        return tuple(rows)

    @traced
    def fetch(soon: Pointer, pace: Vector) -> None:
        """Prefetch the input in address order: memory is fastest so, but places jump about."""
        lines = 2 if high == 1 else 4
        for i in range(lines):
            (soon + (pace * i >> (lines.bit_length() - 1))).prefetch(nearest=True)

    @traced
    def all_rows(rows: Any, repeat: Vector, narrow: Vector) -> tuple[Vector, ...]:
        starts = [row + stride * repeat for row, stride, _ in rows]

        def down(half: int) -> Vector:
            elements = ((x + half).load(lanes) for x in starts)
            return reduce(step, (weighted(x, row[2]) for x, row in zip(elements, rows)))

        left = down(0)
        return left, branch(narrow, lambda: left, lambda: down(lanes), likely=False)

    @traced
    def with_row(halves: Any, p: Any, at: Any, x: Pointer, u: Vector, end: Pointer) -> Any:
        x, weight = x + p.rows.step * p.columns.length * u, row_weight(p, at, u)
        rows = x.load_pair(lanes, end)
        return tuple(step(half, weighted(row, weight)) for half, row in zip(halves, rows))

    @traced
    def columns_at(p: Any, at: Any, start: Vector) -> tuple[Any, ...]:
        """For the next `wide` window columns: the permutation, validity mask and weights."""
        c, columns = p.columns, []
        first, elements = ((table + at.column).load(lanes) for table in (c.first, c.sizes))
        for t in range(wide):
            weight = splat(1, dtype, lanes)
            if mode == "Weighted":
                weight = (c.factors + (c.windows * (start + t) + at.column)).load(lanes)
            columns.append((first - at.lowest + c.step * t, elements > start + t, weight))
        return tuple(columns)

    @traced
    def along(halves: Any, columns: Any) -> Vector:
        left, right = halves
        if mode == "Max":  # padding repeats the window's first element, which saves a mask
            orders = (where(real, order, columns[0][0]) for order, real, _ in columns)
            return reduce(step, (permuted(left, right, order) for order in orders))
        elements = (
            where(real, weighted(permuted(left, right, order), w), 0) for order, real, w in columns
        )
        return reduce(step, elements)

    write = traced(lambda y, result, count: y.store(result, count, short=True))
    distance = traced(lambda start, stop: stop - start)
    combined = traced(lambda total, more, columns: where(columns[0][1], step(total, more), total))

    @traced
    def divisors_at(p: Any, at: Any) -> Any:
        if mode != "Avg":
            return splat(1, dtype, lanes)
        return (p.columns.factors + at.column).load(lanes) * p.rows.factors[at.row]

    @inline
    def pool_place(p: Any, at: Any, x: Any, y: Any, count: int, end: Any, soon: Any) -> None:
        divisors, usual = divisors_at(p, at), 0
        if p.rows.sizes[at.row] <= high and p.columns.most <= wide:
            usual, reach = count, (high - 1) * p.rows.step * p.columns.length + 2 * lanes
            while usual and (usual - 1) * p.x_stride + reach > distance(x, end):
                usual -= 1  # it would read past the end of the input
            rows, columns = rows_at(p, at, x), columns_at(p, at, 0)
            narrow = at.span + (wide - 1) * p.columns.step < lanes
            for k in range(usual):
                if p.pace:
                    fetch(soon + k * p.pace, p.pace)
                total = along(all_rows(rows, k, narrow), columns)
                write(y + k * p.y_stride, total / divisors, at.lanes)
        for k in range(usual, count):
            total = empty()
            for t in range(0, p.columns.most, wide):
                halves, element = (empty(), empty()), x + (k * p.x_stride + t * p.columns.step)
                for u in range(p.rows.sizes[at.row]):
                    halves = with_row(halves, p, at, element, u, end)
                columns = columns_at(p, at, t)
                total = combined(total, along(halves, columns), columns)
            write(y + k * p.y_stride, total / divisors, at.lanes)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        p = read(words, bases)
        size, results = p.rows.length * p.columns.length, p.rows.windows * p.columns.windows
        (start, stop), end = span(p.share, work_item), p.x + p.planes * size
        plane, i = start // p.place_count * p.block, start % p.place_count
        soon = p.x + (plane * size + p.ahead + i * p.block * size // p.place_count)
        for _ in range(start, stop):
            at = place_at(p.places + i * PLACE_WORDS, bases)
            x, y = p.x + (plane * size + at.source), p.y + (plane * results + at.target)
            staged, count = address_of(p.staging) > 0, at.rows * min(p.block, p.planes - plane)
            pool_place(p, at, x, p.staging + at.column if staged else y, count, end, soon)
            if staged and at.column + at.lanes == p.columns.windows:
                stream(p.staging, y + -at.column, count * p.columns.windows)
            i, soon = i + 1, soon + count * p.pace
            if i == p.place_count:
                plane, i = plane + p.block, 0
                soon = p.x + (plane * size + p.ahead)

    return run
