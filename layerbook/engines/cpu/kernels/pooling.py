"""Maximum, sum, average and weighted sum over any windows, in either layout."""

import functools
import operator
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import PoolPixels, PoolPlanes
from layerbook.engines.cpu.kernels.bridge import (
    Held,
    Kernel,
    inline,
    kernel,
    reader,
    span,
    store,
    store_some,
    traced,
)
from layerbook.engines.cpu.kernels.mathematics import REDUCTIONS
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, branch, splat, where


def lookup(
    row: Pointer, first: Vector, base: Vector, offset: Vector, real: Vector, near: Vector
) -> Any:
    """row[first + offset] in the real lanes. If `near`, they start within two vectors of `base`."""
    return branch(
        near,
        lambda: (row + (base + offset)).permute(first - base),
        lambda: row.gather(where(real, first + offset, 0)),
    )


def pool_pixels(dtype_name: str, mode: str, lanes: int) -> Kernel:
    dtype = np.dtype(dtype_name)
    read, (nothing, step) = reader(PoolPixels, dtype), REDUCTIONS.get(mode, REDUCTIONS["Sum"])
    empty = traced(lambda: splat(nothing, dtype, lanes))

    @traced
    def take_in(total: Vector, cell: Pointer, p: Any, at: Any) -> Vector:
        i, u, j, t = at
        x = cell.load(lanes)
        if mode == "Weighted":
            x *= (
                p.rows.factors[u * p.rows.windows + i]
                * p.columns.factors[t * p.columns.windows + j]
            )
        return step(total, x)

    @traced
    def finished(total: Vector, p: Any, i: Vector, j: Vector) -> Vector:
        return total / (p.rows.factors[i] * p.columns.factors[j]) if mode == "Avg" else total

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        p = read(words, bases)
        rows, columns = p.rows, p.columns
        first, stop = span(p.lines, piece)
        for line in range(first, stop):
            image, i = line // rows.windows, line % rows.windows
            top = p.x.data + (image * p.x.image + rows.first[i] * p.x.row)
            out = p.y.data + (image * p.y.image + i * p.y.row)
            for j in range(columns.windows):
                corner = top + columns.first[j] * p.x.column
                for start in range(0, p.bands, lanes):
                    band, total = min(start, p.bands - lanes), empty()  # the last vector overlaps
                    for u in range(rows.cells[i]):
                        cell = corner + (u * rows.step * p.x.row + band)
                        for t in range(columns.cells[j]):
                            total = take_in(total, cell, p, (i, u, j, t))
                            cell = cell + columns.step * p.x.column
                    store(out + (j * p.y.column + band), finished(total, p, i, j))

    return run


def pool_planes(dtype_name: str, mode: str, high: int, wide: int) -> Kernel:
    """In two passes over a strip that stays in the cache: down the columns, then along the rows.

    A window's cells are taken `high` rows and `wide` columns at a time, so that a small window
    needs no loop.
    """
    dtype = np.dtype(dtype_name)
    read, (nothing, step) = reader(PoolPlanes, dtype), REDUCTIONS.get(mode, REDUCTIONS["Sum"])
    lanes = target.lanes(dtype)
    empty = traced(lambda: splat(nothing, dtype, lanes))

    @traced
    def rows_at(p: Any, plane: Pointer, i: Vector, start: Vector) -> Any:
        """Pointers to some of a window's rows, their weights, and how far all may be read."""
        rows, width = p.rows, p.columns.length
        sources, weights, last = [], [], plane
        for u in (start + u for u in range(high)):
            past = u >= rows.cells[i]
            source = plane + (u * rows.step + rows.first[i]) * width
            sources.append(source.unless(past, p.blank))
            last = source.unless(past, last)
            if mode == "Weighted":
                weights.append(rows.factors[where(past, 0, u) * rows.windows + i])
        return tuple(sources), tuple(weights), (p.x + p.size) - last

    @traced
    def down(some: Any, column: Vector, out: Pointer, again: Vector) -> None:
        sources, weights, room = some
        cells = [(source + column).load(lanes, room - column) for source in sources]
        total = functools.reduce(step, map(operator.mul, cells, weights) if weights else cells)
        out += column
        out.store(branch(again.equals(0), lambda: total, lambda: step(out.load(lanes), total)))

    @traced
    def windows_at(columns: Any, j: Vector) -> tuple[Vector, ...]:
        return (columns.first + j).load(lanes), (columns.cells + j).load(lanes), columns.lowest[j]

    @traced
    def along(total: Vector, row: Pointer, windows: Any, p: Any, at: Any) -> Vector:
        (first, cells, base), (j, start, near) = windows, at
        for t in (start + t for t in range(wide)):
            real, offset = cells > t, t * p.columns.step
            x = lookup(row, first, base, offset, real, near)
            if mode == "Weighted":
                x *= (p.columns.factors + (t * p.columns.windows + j)).load(lanes)
            total = where(real, step(total, x), total)
        return total

    @traced
    def finished(total: Vector, p: Any, i: Vector, j: Vector) -> Vector:
        if mode != "Avg":
            return total
        divisors: Vector = (p.columns.factors + j).load(lanes) * p.rows.factors[i]
        return total / divisors

    @inline
    def along_rows(p: Held, line: int, top: int, strip: int, near: bool, most: int) -> None:
        count = p.columns.windows
        for j in range(0, count, lanes):
            windows, i = windows_at(p.columns, j), top
            for r in range(strip):
                total = empty()
                for t in range(0, most, wide):
                    total = along(total, p.scratch + r * p.pitch, windows, p, (j, t, near))
                store_some(p.y + ((line + r) * count + j), finished(total, p, i, j), count - j)
                i = i + 1 if i + 1 < p.rows.windows else 0

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        p = read(words, bases)
        rows, width = p.rows, p.columns.length
        line, stop = span(p.lines, piece)
        plane, i = p.x + line // rows.windows * rows.length * width, line % rows.windows
        while line < stop:
            strip, top = min(p.strip, stop - line), i
            for r in range(strip):
                for start in range(0, max(rows.cells[i], 1), high):
                    some = rows_at(p, plane, i, start)
                    for column in range(0, width, lanes):
                        down(some, column, p.scratch + r * p.pitch, start)
                i += 1
                if i == rows.windows:
                    plane, i = plane + rows.length * width, 0
            if p.near and p.columns.most <= wide:  # the usual case gets code of its own
                along_rows(p, line, top, strip, True, wide)
            else:
                along_rows(p, line, top, strip, p.near > 0, p.columns.most)
            line += strip

    return run
