"""Pooling that selects one element of each window: argmax and stochastic pooling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    PLACE_WORDS,
    ArgPoolPlanes,
    ArgPoolRows,
    Place,
)
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.scaling import needs_no_rescaling, rescaling
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    branch,
    permuted,
    splat,
    where,
)
from layerbook.ops.graph import DType
from layerbook.ops.pooling import DRAW_RANGE
from layerbook.ops.types import BOOL


class _Windows(NamedTuple):
    """One SIMD vector of neighbouring windows in a plane, one per lane."""

    plane: Any
    top: Any  # the offset of their first row in the plane
    rows: Any
    first: Any  # each window's first column
    sizes: Any  # each window's width
    base: Any
    most: Any
    near: Any


def _elements_at(windows: Any, offset: Vector, real: Vector) -> Any:
    """Load plane[first + offset] in the `real` (non-padding) lanes.

    If `near`, all lanes lie within two vectors, so two loads and a permute replace a gather.
    """
    plane, first, base = windows.plane, windows.first, windows.base
    return branch(
        windows.near,
        lambda: (plane + (base + offset)).permute(first - base),
        lambda: plane.gather(where(real, first + offset, 0)),
    )


def _scanner(visit: Callable[[Any, Vector, Vector, Vector], Any], wide: int) -> Any:
    """Numba code that folds `visit(state, x, position, real)` over a vector of windows."""

    @traced
    def step(state: Any, window: Any, line: Vector, start: Vector, stride: Vector) -> Any:
        for t in (start + t for t in range(wide)):
            real, offset = window.sizes > t, line + t * stride
            x = _elements_at(window, offset, real)
            state = visit(state, x, window.first + offset, real)
        return state

    @inline
    def scan(state: Any, window: Any, p: Any) -> Any:
        for u in range(window.rows):
            line = window.top + u * p.rows.step * p.columns.length
            for t in range(0, window.most, wide):
                state = step(state, window, line, t, p.columns.step)
        return state

    return scan


def _chance(mode: str, x: Vector, real: Vector) -> Vector:
    return where(real, where(x < 0, 0, x) if mode == "Positive" else abs(x), 0)


def _largest(mode: str, dtype: DType, lanes: int, scanner: Any) -> Any:
    def visit(state: Any, x: Vector, position: Vector, real: Vector) -> Any:
        best, at = state
        a, b = (x, best) if mode == "Max" else (abs(x), abs(best))
        wins = real & ~(a <= b) & ~best.is_nan()
        return where(wins, x, best), where(wins, position, at)

    identity = -math.inf if mode == "Max" else 0
    start = traced(lambda window: (splat(identity, dtype, lanes), window.first + window.top))
    scan = scanner(visit)
    return inline(lambda window, p, draws, count: scan(start(window), window, p))


def _sampled(mode: str, dtype: DType, lanes: int, scanner: Any) -> Any:
    def visit(state: Any, x: Vector, position: Vector, real: Vector) -> Any:
        value, at, running, threshold, scale, even, waiting = state
        chance = where(even & real, 1, _chance(mode, x, real))
        running += chance * scale
        wins = waiting & real & ((chance > 0) & (running >= threshold) | x.is_nan())
        chosen = where(wins, x, value), where(wins, position, at)
        return *chosen, running, threshold, scale, even, waiting & ~wins

    @traced
    def start(window: Any, sums: Any, draws: Pointer, count: Vector) -> Any:
        total, scale = sums
        share = draws.load(lanes, count, short=True) * (1 / DRAW_RANGE)
        share = where(share > 0, share, float(np.finfo(dtype).tiny))
        even, elements = total.equals(0), (window.sizes * window.rows).cast(dtype)
        threshold = where(even, (share * elements).llvm_call("floor") + 1, share * total)
        first, waiting = window.first + window.top, splat(1, BOOL, lanes)
        return total, first, total.filled(0), threshold, scale, even, waiting

    def add(sums: Any, x: Vector, position: Vector, real: Vector) -> Any:
        return sums[0] + _chance(mode, x, real) * sums[1], sums[1]

    unscaled = traced(lambda: (splat(0, dtype, lanes), splat(1, dtype, lanes)))
    rescaled = traced(lambda sums: (splat(0, dtype, lanes), rescaling(sums[0])))
    in_range = traced(lambda sums: needs_no_rescaling(sums[0]))
    add_up, scan = scanner(add), scanner(visit)

    @inline
    def choose(window: Any, p: Any, draws: Any, count: int) -> Any:
        sums = add_up(unscaled(), window, p)
        if not in_range(sums):
            sums = add_up(rescaled(sums), window, p)
        state = scan(start(window, sums, draws, count), window, p)
        return state[0], state[1]

    return choose


def _expected(mode: str, dtype: DType, lanes: int, scanner: Any) -> Any:
    """The expected value of stochastic pooling. Also L2 norms, which need the same sums."""

    def visit(state: Any, x: Vector, position: Vector, real: Vector) -> Any:
        weighted, total, plain, scale = state
        x = where(real, x, 0) * scale
        chance = where(x < 0, 0, x) if mode == "Positive" else abs(x)
        weighted += chance * (x if mode == "Abs" else chance)
        return weighted, total + chance, plain + x, scale

    def size(state: Any) -> Vector:
        _, total, plain, _ = state
        return where(total.equals(0), abs(plain), total) if mode == "Positive" else total

    def result(state: Any, window: Any) -> Any:
        weighted, total, plain, _ = state
        if mode == "L2":
            return weighted.llvm_call("sqrt")
        even, elements = total.equals(0), (window.sizes * window.rows).cast(dtype)
        return where(even, plain, weighted) / where(even, elements, total)

    def sums(scale: Vector) -> Any:
        return *[scale.filled(0)] * 3, scale

    unscaled = traced(lambda: sums(splat(1, dtype, lanes)))
    rescaled = traced(lambda state: sums(rescaling(size(state))))
    in_range = traced(lambda state: needs_no_rescaling(size(state)))
    usual = traced(lambda state, window: (result(state, window),))
    scaled_back = traced(lambda state, window: (result(state, window) / state[3],))
    scan = scanner(visit)

    @inline
    def expect(window: Any, p: Any, draws: Any, count: int) -> Any:
        state = scan(unscaled(), window, p)
        if in_range(state):
            return usual(state, window)
        return scaled_back(scan(rescaled(state), window, p), window)

    return expect


def _rule(mode: str, expectation: bool) -> Any:
    return _expected if expectation else _largest if mode in ("Max", "MaxAbs") else _sampled


class _Loaded(NamedTuple):
    """Like _Windows, but loaded: `contents` has each tap's values, positions and validity mask."""

    top: Any
    rows: Any
    first: Any
    sizes: Any
    contents: Any


def _unrolled(visit: Callable[[Any, Vector, Vector, Vector], Any]) -> Any:
    @traced
    def scan(state: Any, window: Any, p: Any) -> Any:
        for element in window.contents:
            state = visit(state, *element)
        return state

    return scan


def arg_pool_small(dtype_name: str, mode: str, expectation: bool, high: int, wide: int) -> Kernel:
    """`arg_pool`, unrolled for regular windows of at most `high` by `wide` elements."""
    dtype = np.dtype(dtype_name)
    read, lanes, place_at = reader(ArgPoolPlanes, dtype), target.lanes(dtype), reader(Place)
    choose = _rule(mode, expectation)(mode, dtype, lanes, _unrolled)

    @traced
    def columns_at(c: Any, at: Any) -> tuple[Vector, ...]:
        first, elements = ((table + at.column).load(lanes) for table in (c.first, c.sizes))
        return first - at.lowest, elements

    @traced
    def loaded(p: Any, at: Any, columns: Any, x: Pointer, top: Vector, end: Pointer) -> _Loaded:
        (first, elements), rows, contents = columns, p.rows.sizes[at.row], []
        for u in range(high):
            down = where(rows > u, p.rows.step * p.columns.length * u, 0)
            for half in 0, lanes:
                (x + down + p.ahead + half).prefetch()
            left, right = (x + down).load_pair(lanes, end)
            for t in range(wide):
                order = first + p.columns.step * t
                real = where(rows > u, elements, 0) > t
                contents.append((permuted(left, right, order), order + (top + down), real))
        return _Loaded(top, rows, first, elements, tuple(contents))

    @traced
    def write(q: Any, place: Vector, results: Any, count: Vector) -> None:
        for out, result in zip((q.pool.y, q.positions), results):
            (out + place).store(result, count, short=True)

    @kernel
    def run(arguments: Any, bases: int, work_item: int) -> None:
        q = read(arguments, bases)
        p = q.pool
        size, results = p.rows.length * p.columns.length, p.rows.windows * p.columns.windows
        (start, stop), end = span(p.share, work_item), p.x + p.planes * size
        within = p.x_stride if p.x_stride < size else 0  # the part of the stride within one plane
        for number in range(start, stop):
            plane = number // p.place_count * p.block
            at = place_at(p.places + number % p.place_count * PLACE_WORDS, bases)
            columns = columns_at(p.columns, at)
            for k in range(at.rows * min(p.block, p.planes - plane)):
                x = p.x + (plane * size + at.source + k * p.x_stride)
                place = plane * results + at.target + k * p.y_stride
                windows = loaded(p, at, columns, x, at.source + k * within, end)
                write(q, place, choose(windows, p, q.draws + place, at.lanes), at.lanes)

    return run


def arg_pool(dtype_name: str, mode: str, expectation: bool, wide: int) -> Kernel:
    """The chosen values and their positions, or just the values' expectation."""
    dtype = np.dtype(dtype_name)
    read, lanes = reader(ArgPoolRows, dtype), target.lanes(dtype)
    choose = _rule(mode, expectation)(mode, dtype, lanes, partial(_scanner, wide=wide))

    @traced
    def columns_at(columns: Any, table: Vector, j: Vector) -> tuple[Vector, ...]:
        first = (columns.first + (table + j)).load(lanes, columns.windows - j)
        return first, (columns.sizes + j).load(lanes), columns.lowest[table + j]

    @traced
    def write(p: Any, place: Vector, results: Any, count: Vector) -> None:
        for out, result in zip((p.y, p.positions), results):
            (out + place).store(result, count)

    @inline
    def arg_pool_row(p: Any, at: Any, most: int, near: bool) -> None:
        plane, top, rows, table, line = at
        for j in range(0, p.columns.windows, lanes):
            count, place = p.columns.windows - j, line * p.columns.windows + j
            first, elements, base = columns_at(p.columns, table, j)
            windows = _Windows(plane, top, rows, first, elements, base, most, near)
            write(p, place, choose(windows, p, p.draws + place, count), count)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        p = read(words, bases)
        rows, columns, width = p.rows, p.columns, p.columns.length
        start, stop = span(p.lines, work_item)
        plane, i = start // rows.windows, start % rows.windows
        table = plane % p.tables
        for line in range(start, stop):
            origin, top = plane * rows.length * width, rows.first[table * rows.windows + i] * width
            # The permute path reads slightly past a row, so the array's last rows must gather.
            reach = rows.sizes[i] * rows.step * width + (columns.most + wide) * columns.step
            near = p.near > 0 and origin + top + reach + 2 * lanes <= p.size
            at = p.x + origin, top, rows.sizes[i], table * columns.windows, line
            if near and columns.most <= wide:  # specialise the common case
                arg_pool_row(p, at, wide, True)
            else:
                arg_pool_row(p, at, columns.most, near)
            i += 1
            if i == rows.windows:
                plane, i, table = plane + 1, 0, table + 1 if table + 1 < p.tables else 0

    return run
