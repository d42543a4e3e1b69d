"""The matrix product: the one microkernel behind every convolution and fully connected layer."""

from functools import cache
from itertools import chain
from typing import Any

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import PLACES, Multiply
from layerbook.engines.cpu.kernels.bridge import Held, Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.formulas import Finish
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, splat, when, where
from layerbook.engines.cpu.target import TILE_ROWS
from layerbook.ops.fusion import Formula

_LINE = 64  # bytes


@inline
def _locate(m: Held, start: int, count: int) -> None:
    """Work out the places of a block's pixels, so that tiles may run across rows and images."""
    line, x = start // m.out.pixels.width, start % m.out.pixels.width
    image, y = line // m.out.pixels.height, line % m.out.pixels.height
    a, out, beside = m.a, m.out.pixels, m.out.beside
    for i in range(count):
        m.places[PLACES * i] = image * a.image + y * a.row + x * a.column
        m.places[PLACES * i + 1] = image * out.image + y * out.row + x * out.column
        m.places[PLACES * i + 2] = image * beside.image + y * beside.row + x * beside.column
        x += 1
        if x == m.out.pixels.width:
            x, y = 0, y + 1
            if y == m.out.pixels.height:
                y, image = 0, image + 1


@traced
def _rows_of(a: Pointer, places: Pointer, rows: Vector) -> tuple[Pointer, ...]:
    """A short tile repeats its first row, and that row's extra results are never stored."""
    return tuple(a + places[where(rows > r, rows.filled(PLACES * r), 0)] for r in range(TILE_ROWS))


def _accumulator(width: int, lanes: int, rows: int) -> Any:
    @traced
    def step(sums: Any, a: Any, k: Vector, b: Pointer, ahead: Pointer) -> tuple[Any, ...]:
        ahead.prefetch()
        weights = [(b + column).load(lanes) for column in range(0, width, lanes)]

        def row(x: Vector, before: Any) -> tuple[Vector, ...]:
            return tuple(w * x + y for w, y in zip(weights, before))

        return (*(row(a[r][k], sums[r]) for r in range(rows)), *sums[rows:])

    @inline
    def accumulate(
        sums: Held, a: Held, offsets: Held, depth: int, b: Held, ahead: Held, pace: int
    ) -> Held:
        for k in range(depth):
            sums = step(sums, a, offsets[k], b, ahead)
            b, ahead = b + width, ahead + pace
        return sums

    return accumulate


@cache
def _accumulators(width: int, lanes: int) -> tuple[Any, ...]:
    return tuple(_accumulator(width, lanes, rows) for rows in (TILE_ROWS, 4, 2))


def multiply(width: int, formula: Formula, kinds: tuple[str, ...]) -> Kernel:
    """Tiles of TILE_ROWS pixels by `width` bands stay in registers until the formula is applied.

    A long sum is taken in passes, so that the part of b in use stays in the cache for every tile.
    """
    finish = Finish(formula, kinds)
    dtype, open_operands = finish.dtype, finish.open
    read, line = reader(Multiply, dtype), _LINE // dtype.itemsize
    lanes = target.lanes(dtype)
    full_tile, four_rows, two_rows = _accumulators(width, lanes)
    columns = range(0, width, lanes)
    zeros = traced(lambda: ((splat(0, dtype, lanes),) * len(columns),) * TILE_ROWS)

    @traced
    def resumed(sums: Any, partial: Pointer) -> tuple[Any, ...]:
        return tuple(
            tuple(y + (partial + (r * width + c)).load(lanes) for c, y in zip(columns, row))
            for r, row in enumerate(sums)
        )

    @traced
    def suspend(sums: Any, partial: Pointer) -> None:
        for i, y in enumerate(chain(*sums)):
            (partial + i * lanes).store(y)

    @traced
    def write(sums: Any, out: Pointer, operands: Any, places: Pointer, at: Any) -> None:
        rows, column, band, left = at

        def write_column(v: int) -> None:
            c = columns[v]
            shared = finish.shared(operands, band + c, lanes, left - c)

            def write_row(r: int) -> None:
                y = finish(sums[r][v], shared, places[PLACES * r + 2] + column + c, left - c)
                (out + places[PLACES * r + 1] + column + c).store(y, left - c)
                if r + 1 < TILE_ROWS:
                    when(rows > r + 1, lambda: write_row(r + 1))

            write_row(0)
            if v + 1 < len(columns):
                when(left > c + lanes, lambda: write_column(v + 1))

        write_column(0)

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        m = read(words, bases)
        operands = open_operands(m.out, bases)
        rest, chunk = piece // m.panels.pieces, piece % m.panels.pieces
        group, (start, stop) = rest % m.groups.number, span(m.pixels, rest // m.groups.number)
        (first, last), count = span(m.panels, chunk), stop - start
        _locate(m, 0 if m.own_block else start, count)
        a = m.a.data + group * m.groups.a
        b = m.b + (group * m.panels.units + first) * width * m.depth
        # Between them, the tiles of one pass fetch the weights of the next.
        pace = min(-(-width // ((count + TILE_ROWS - 1) // TILE_ROWS)), line)
        for left in range(first * width, last * width, width):
            done = 0
            while True:
                depth, offsets = min(m.pass_depth, m.depth - done), m.offsets + done
                ahead = b + depth * width
                for top in range(0, count, TILE_ROWS):
                    rows, places = count - top, m.places + PLACES * top
                    starts, partial = _rows_of(a, places, rows), m.partial + top * width
                    if rows > 4:
                        sums = full_tile(zeros(), starts, offsets, depth, b, ahead, pace)
                    elif rows > 2:
                        sums = four_rows(zeros(), starts, offsets, depth, b, ahead, pace)
                    else:
                        sums = two_rows(zeros(), starts, offsets, depth, b, ahead, pace)
                    ahead = ahead + depth * pace
                    if done:
                        sums = resumed(sums, partial)
                    if done + depth < m.depth:
                        suspend(sums, partial)
                        continue
                    column, band = group * m.groups.out + left, group * m.groups.band + left
                    at = rows, column, band, m.out.bands - left
                    write(sums, m.out.pixels.data, operands, places, at)
                done, b = done + depth, b + depth * width
                if done == m.depth:
                    break

    return run
