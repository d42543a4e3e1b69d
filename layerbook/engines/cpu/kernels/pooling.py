"""Maximum, sum, average and weighted sum over any windows, in either layout."""

from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import PoolPixels, PoolPlanes
from layerbook.engines.cpu.kernels.bridge import (
    Held,
    Kernel,
    kernel,
    reader,
    store,
    store_some,
    traced,
)
from layerbook.engines.cpu.kernels.mathematics import REDUCTIONS
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, branch, splat, where


def lookup(row: Pointer, first: Vector, base: Vector, real: Vector, near: Vector) -> Vector:
    """row[first] in the real lanes. `near` promises that they lie within two vectors of `base`."""
    return branch(  # type: ignore[no-any-return]
        near,
        lambda: (row + base).permute(first - base),
        lambda: row.gather(where(real, first, base)),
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
            x *= p.rows.factors[u * p.rows.count + i] * p.columns.factors[t * p.columns.count + j]
        return step(total, x)

    @traced
    def finished(total: Vector, p: Any, i: Vector, j: Vector) -> Vector:
        return total / (p.rows.factors[i] * p.columns.factors[j]) if mode == "Avg" else total

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        p = read(words, bases)
        rows, columns = p.rows, p.columns
        for line in range(piece * p.lines_per_piece, min((piece + 1) * p.lines_per_piece, p.lines)):
            image, i = line // rows.count, line % rows.count
            top = p.x.data + (image * p.x.image + rows.first[i] * p.x.row)
            out = p.y.data + (image * p.y.image + i * p.y.row)
            for j in range(columns.count):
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


def pool_planes(dtype_name: str, mode: str) -> Kernel:
    """In two passes over a strip that stays in the cache: down the columns, then along the rows."""
    dtype = np.dtype(dtype_name)
    read, (nothing, step) = reader(PoolPlanes, dtype), REDUCTIONS.get(mode, REDUCTIONS["Sum"])
    lanes = target.lanes(dtype)
    empty = traced(lambda: splat(nothing, dtype, lanes))

    @traced
    def down(total: Vector, cells: Pointer, count: Vector, rows: Any, i: Vector, u: Vector) -> Any:
        x = cells.load(lanes, count)
        return step(total, x * rows.factors[u * rows.count + i] if mode == "Weighted" else x)

    @traced
    def windows_at(columns: Any, j: Vector) -> tuple[Vector, ...]:
        return (columns.first + j).load(lanes), (columns.cells + j).load(lanes), columns.first[j]

    @traced
    def along(total: Vector, row: Pointer, windows: Any, p: Any, j: Vector, t: Vector) -> Vector:
        (first, cells, base), offset = windows, t * p.columns.step
        real = cells > t
        x = lookup(row, first + offset, base + offset, real, p.near > 0)
        if mode == "Weighted":
            x *= (p.columns.factors + (t * p.columns.count + j)).load(lanes)
        return where(real, step(total, x), total)

    @traced
    def finished(total: Vector, p: Any, i: Vector, j: Vector) -> Vector:
        if mode != "Avg":
            return total
        return total / ((p.columns.factors + j).load(lanes) * p.rows.factors[i])  # type: ignore[no-any-return]

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        p = read(words, bases)
        rows, columns, width = p.rows, p.columns, p.columns.length
        line, stop = piece * p.lines_per_piece, min((piece + 1) * p.lines_per_piece, p.lines)
        plane, i = p.x + line // rows.count * rows.length * width, line % rows.count
        while line < stop:
            strip, top = min(p.strip, stop - line), i
            for r in range(strip):
                first, cells = plane + rows.first[i] * width, rows.cells[i]
                for column in range(0, width, lanes):
                    total = empty()
                    for u in range(cells):
                        source = first + (u * rows.step * width + column)
                        total = down(total, source, width - column, rows, i, u)
                    store(p.scratch + (r * p.pitch + column), total)
                i += 1
                if i == rows.count:
                    plane, i = plane + rows.length * width, 0
            for j in range(0, columns.count, lanes):
                windows, at = windows_at(columns, j), top
                for r in range(strip):
                    total = empty()
                    for t in range(columns.most):
                        total = along(total, p.scratch + r * p.pitch, windows, p, j, t)
                    out = p.y + ((line + r) * columns.count + j)
                    store_some(out, finished(total, p, at, j), columns.count - j)
                    at = at + 1 if at + 1 < rows.count else 0
            line += strip

    return run
