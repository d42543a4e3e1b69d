"""The GEMM microkernel, behind every non-depthwise convolution and matrix product."""

from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import PLACES, Gemm
from layerbook.engines.cpu.kernels import integers, pairing
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.expressions import EpilogueEmitter
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, splat, when
from layerbook.engines.cpu.target import TILE_ROWS
from layerbook.engines.cpu.variants import PAIRED, Variant
from layerbook.ops.fusion import FusedExpression

_LINE = 64  # bytes


@inline
def _locate(m: Any, start: int, count: int, room: int) -> None:
    """Tabulate the offsets of a block's pixels, so that a tile may span rows and images.

    The last tile is padded with repeats of the last pixel.
    """
    line, x = start // m.out.pixels.width, start % m.out.pixels.width
    image, y = line // m.out.pixels.height, line % m.out.pixels.height
    a, out, side_input = m.a, m.out.pixels, m.out.side_input
    places, left = m.places, count
    while left:
        run = min(left, out.width - x)  # along one row, where each offset grows evenly
        source = image * a.image + y * a.row + x * a.column
        result = image * out.image + y * out.row + x * out.column
        side = image * side_input.image + y * side_input.row + x * side_input.column
        for _ in range(run):
            places[0], places[1], places[2] = source, result, side
            source, result, side = source + a.column, result + out.column, side + side_input.column
            places = places + PLACES
        left, x, y = left - run, 0, y + 1
        if y == out.height:
            y, image = 0, image + 1
    for i in range(PLACES * count, PLACES * room):
        m.places[i] = m.places[i - PLACES]


class _Method(NamedTuple):
    """The code of one of the variants in `cpu.variants`."""

    prepare: Any  # Numba code that packs a block of A before each pass
    tile: Callable[..., Any]  # returns pointers to a tile's rows of A
    step: Callable[..., Any]
    settled: Callable[..., Any]  # turns a pass's sums into its results


def _rows_of(m: Any, a: Pointer, top: Vector) -> tuple[Pointer, ...]:
    return tuple(a + m.places[(top + r) * PLACES] for r in range(TILE_ROWS))


def _step(add: Callable[..., Vector], sums: Any, a: Any, k: Vector, b: Pointer) -> list[Any]:
    like = sums[0][0]
    weights = [(b + v * like.lanes).load(like.lanes) for v in range(len(sums[0]))]
    inputs = (like.filled(x[k]) for x in a)
    return [[add(y, x, w) for w, y in zip(weights, row)] for row, x in zip(sums, inputs)]


@cache
def _method(variant: Variant) -> _Method:
    if variant == PAIRED:
        return _Method(pairing.pack, pairing.tile, pairing.step, pairing.settled)
    if variant.instruction:
        add = integers.INSTRUCTIONS[variant.instruction][0]
        step = partial(integers.paired_step if variant.is_paired else _step, add)
        tile, settled = partial(integers.tile, variant), partial(integers.settled, variant)
        return _Method(integers.packer(variant), tile, step, settled)
    nothing, step = inline(lambda m, a, group, number, count: None), partial(_step, _fma)
    return _Method(nothing, _rows_of, step, lambda sums, tile, trailer: sums)


def _fma(total: Vector, a: Vector, b: Vector) -> Vector:
    return b * a + total


@cache
def _accumulator(method: Callable[..., Any], variant: Variant, width: int, rows: int) -> Any:
    terms, lines, in_order = variant.words, variant.prefetches, bool(variant.instruction)

    @traced
    def step(sums: Any, tile: Any, k: Vector, b: Pointer, ahead: Pointer, pace: Vector) -> Any:
        for line in range(lines):
            (ahead + pace * line).prefetch()
        return (*map(tuple, method(sums[:rows], tile, k, b)), *sums[rows:])

    @inline
    def accumulate(
        sums: Any, tile: Any, offsets: Any, steps: int, b: Any, ahead: Any, pace: int
    ) -> Any:
        for k in range(steps):
            sums = step(sums, tile, k * terms if in_order else offsets[k], b, ahead, pace)
            b, ahead = b + terms * width, ahead + lines * pace
        return sums

    return accumulate


def gemm(
    width: int, variant: Variant, expression: FusedExpression, kinds: tuple[str, ...]
) -> Kernel:
    """A GEMM whose tiles of a few pixels by `width` channels stay in registers.

    The epilogue is applied as they are stored. A long reduction is split into passes (K blocking),
    so that the parts of A and B in use stay in the cache.
    """
    epilogue, method, paired = (
        EpilogueEmitter(expression, kinds),
        _method(variant),
        variant == PAIRED,
    )
    dtype, stored, open_operands = epilogue.dtype, np.dtype(expression.dtype), epilogue.open
    read, line = reader(Gemm, dtype), _LINE // dtype.itemsize
    lanes = _LINE // dtype.itemsize if paired else target.lanes(dtype)
    height, terms, trailer, prepare = variant.rows, variant.words, variant.trailer, method.prepare
    tile_at, lines = traced(lambda m, a, top: method.tile(m, a, top)), variant.prefetches
    settled = traced(lambda sums, tile, trailer: method.settled(sums, tile, trailer))
    full_tile, four_rows, two_rows = (
        _accumulator(method.step, variant, width, n) for n in (height, 4, 2)
    )
    mixed_tile = _accumulator(pairing.mixed_step, variant, width, height)
    all_paired, columns = pairing.all_paired, range(0, width, lanes)
    is_rounded, all_rounded = bool(variant.instruction), integers.all_rounded
    in_floats = integers.in_floats(variant, width)
    zeros = traced(lambda: ((splat(0, dtype, lanes),) * len(columns),) * height)

    @traced
    def resumed(sums: Any, waiting: Pointer) -> tuple[Any, ...]:
        return tuple(
            tuple(y + (waiting + (r * width + c)).load(lanes) for c, y in zip(columns, row))
            for r, row in enumerate(sums)
        )

    @traced
    def suspend(sums: Any, waiting: Pointer) -> None:
        for i, y in enumerate(chain(*sums)):
            (waiting + i * lanes).store(y)

    @traced
    def write(sums: Any, out: Pointer, operands: Any, places: Pointer, at: Any) -> None:
        (column, channel, left), out = at, Pointer.at(out.address(), stored)
        here, side_input = (
            [places[PLACES * r + which] + column for r in range(height)] for which in (1, 2)
        )

        def write_column(v: int) -> None:
            c = columns[v]
            ys = epilogue(
                [row[v] for row in sums],
                operands,
                channel + c,
                [p + c for p in side_input],
                left - c,
            )
            for y, place in reversed([*zip(ys, here)]):  # a real pixel overwrites its repeats
                (out + place + c).store(y, left - c)
            if v + 1 < len(columns):
                when(left > c + lanes, lambda: write_column(v + 1))

        write_column(0)

    @traced
    def expect(out: Pointer, operands: Any, places: Pointer, column: Vector) -> None:
        """Prefetch the output and the epilogue operands that `write` will touch."""
        out = Pointer.at(out.address(), stored)
        for r in range(height):
            for c in range(0, width, _LINE // stored.itemsize):
                (out + places[PLACES * r + 1] + column + c).prefetch()
            for c in range(0, width, line):
                epilogue.prefetch(operands, places[PLACES * r + 2] + column + c)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        m = read(words, bases)
        operands = open_operands(m.out, bases)
        rest, chunk = work_item // m.panels.work_items, work_item % m.panels.work_items
        group, (start, stop) = rest % m.groups.number, span(m.pixels, rest // m.groups.number)
        (first, last), count = span(m.panels, chunk), stop - start
        room = -(-count // height) * height
        _locate(m, 0 if m.own_block else start, count, room)
        a = m.a.data + group * m.groups.a
        panels = m.b + group * m.panels.units * m.panel_size
        # While the tiles of one panel run, each prefetches a part of the next panel.
        pace = min(-(-width * terms * height // (room * lines)), line)
        for number in range(m.passes):
            done, steps = m.starts[number], m.starts[number + 1] - m.starts[number]
            offsets, more = m.offsets + done, number + 1 < m.passes
            prepare(m, a, group, number, count)
            for panel in range(first, last):
                b = panels + (panel * m.panel_size + (done * terms + number * trailer) * width)
                end, left = b + steps * terms * width, panel * width
                ahead = b + m.panel_size
                if more and panel + 1 == last:
                    ahead = end + (first - panel) * m.panel_size
                for top in range(0, count, height):
                    rows = count - top
                    tile, places = tile_at(m, a, top), m.places + PLACES * top
                    column, channel = group * m.groups.out + left, group * m.groups.channel + left
                    if not more and not m.own_block:
                        expect(m.out.pixels.data, operands, places, column)
                    has_floats = is_rounded and not all_rounded(tile)
                    if has_floats:  # first, while the registers are free
                        in_floats(m, a, group, number, top, tile, b)
                    if paired and not all_paired(tile, rows):
                        sums = mixed_tile(zeros(), tile, offsets, steps, b, ahead, pace)
                    elif rows > 4:
                        sums = full_tile(zeros(), tile, offsets, steps, b, ahead, pace)
                    elif rows > 2:
                        sums = four_rows(zeros(), tile, offsets, steps, b, ahead, pace)
                    else:
                        sums = two_rows(zeros(), tile, offsets, steps, b, ahead, pace)
                    sums, ahead = settled(sums, tile, end), ahead + steps * lines * pace
                    if has_floats:
                        sums = resumed(sums, m.packing.spare)
                    waiting = m.partial + ((panel - first) * room + top) * width
                    if number:
                        sums = resumed(sums, waiting)
                    if more:
                        suspend(sums, waiting)
                        continue
                    at = column, channel, m.out.channels - left
                    write(sums, m.out.pixels.data, operands, places, at)

    return run
