"""Direct 3x3 convolution for the pixels where Winograd is not accurate enough.

Those are every pixel of an inaccurate tile, and every sparse or flat window. A flat window is
constant along its rows or its columns, so it may equal its neighbour, and equal windows must give
equal bits. Equal windows mostly come in runs, as in the bars of a letterboxed photo, so each run is
computed once.
"""

from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    ACCURATE,
    FALLBACK_VECTORS,
    INACCURATE,
    PLACES,
    QUEUE,
    Fallback,
)
from layerbook.engines.cpu.kernels.bridge import (
    Kernel,
    inline,
    invoke,
    kernel,
    reader,
    span,
    traced,
)
from layerbook.engines.cpu.kernels.expressions import EpilogueEmitter
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, every, lane_numbers
from layerbook.engines.cpu.kernels.winograd import is_sparse, padded_pixel, tile_at
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import FLOAT, INDEX

_LANES = target.lanes(FLOAT)
_WIDTH = FALLBACK_VECTORS * _LANES
_RECENT = 5  # windows that a new one is compared with: a row of a tile, and one more
_ROWS = [(i, i + 1) for i in range(9) if i % 3 < 2]
_COLUMNS = [(i, i + 3) for i in range(6)]


@traced
def _locate(x: Any, image: Vector, row: Vector, column: Vector, window: Pointer) -> None:
    for i, j in np.ndindex(3, 3):
        window[3 * i + j] = padded_pixel(x, image, row + i, column + j).address()


def _comparison(pairs: list[tuple[int, int]]) -> Any:
    """A test of whether these pairs of pixels, one from each of two windows, have the same bits."""

    @traced
    def agree(first: Pointer, second: Pointer, channel: Vector) -> Vector:
        def bits(address: Vector) -> Vector:
            return (Pointer.at(address, INDEX) + channel).load(_LANES)

        differences = [bits(first[i]) ^ bits(second[j]) for i, j in pairs]
        while len(differences) > 1:
            differences.append(differences.pop() | differences.pop())
        return every(differences[0].equals(0)).cast(INDEX)

    @inline
    def compare(first: Any, second: Any, channels: int) -> bool:
        channel = 0
        while channel < channels and agree(first, second, min(channel, channels - _LANES)):
            channel += _LANES
        return channel >= channels

    return compare


_flat_along_rows, _flat_along_columns = _comparison(_ROWS), _comparison(_COLUMNS)
_same = _comparison([(i, i) for i in range(9)])
_pixels = traced(lambda window: tuple(Pointer.at(window[i], FLOAT) for i in range(9)))
_read_pixel = traced(lambda address, channel: Pointer.at(address, FLOAT)[channel])


@inline
def _lane_of(f: Any, used: int) -> int:
    """The lane of a recent window equal to the newest one, or else a new lane for it."""
    for lane in range(used - 1, max(used - _RECENT, 0) - 1, -1):
        if _same(f.windows + 9 * lane, f.windows + 9 * used, f.channels):
            return lane
    return used


@inline
def _fill_panel(f: Any, used: int) -> None:
    """Pack the windows as a GEMM panel, in weight order. Unused lanes repeat the last window."""
    for channel in range(f.channels):
        for tap in range(9):
            row = f.panel + (9 * channel + tap) * _WIDTH
            for lane in range(_WIDTH):
                row[lane] = _read_pixel(f.windows[9 * min(lane, used - 1) + tap], channel)


def fallback(expression: FusedExpression, kinds: tuple[str, ...]) -> Kernel:
    epilogue, read = EpilogueEmitter(expression, kinds), reader(Fallback, FLOAT)
    open_operands = epilogue.open

    @traced
    def write(f: Any, operands: Any, entry: Pointer, channel: Vector) -> None:
        sums = (f.sums + (channel * _WIDTH + entry[0])).gather(lane_numbers(_LANES) * _WIDTH)
        (y,) = epilogue([sums], operands, channel, [entry[2] + channel])
        (f.out.pixels.data + (entry[1] + channel)).store(y)

    @inline
    def gather(f: Any, position: int, stop: int) -> tuple[int, int, int]:
        """Queue pixels that need recomputing, from `position` until the queue or lanes are full.

        Positions number the pixels tile by tile. Returns the next position, the number of pixels
        queued and the number of lanes used.
        """
        out, side_input, area, queued, used = f.out.pixels, f.out.side_input, f.size * f.size, 0, 0
        for number in range(position // area, stop):
            verdict = f.tiles.verdicts[number]
            if verdict == ACCURATE:
                continue
            image, top, left, _ = tile_at(f.tiles, number, 0, f.size)
            for row in range(top, min(top + f.size, out.height)):
                for column in range(left, min(left + f.size, out.width)):
                    here = number * area + (row - top) * f.size + column - left
                    if here < position:
                        continue
                    window = f.windows + 9 * used
                    _locate(f.x, image, row, column, window)
                    if not (
                        verdict == INACCURATE
                        or _flat_along_rows(window, window, f.channels)
                        or _flat_along_columns(window, window, f.channels)
                        or is_sparse(_pixels(window), f.channels)
                    ):
                        continue
                    lane, entry = _lane_of(f, used), f.queue + PLACES * queued
                    if lane == _WIDTH or queued == QUEUE:
                        return here, queued, used
                    entry[0] = lane
                    entry[1] = image * out.image + row * out.row + column * out.column
                    entry[2] = (
                        image * side_input.image + row * side_input.row + column * side_input.column
                    )
                    queued, used = queued + 1, max(used, lane + 1)
        return stop * area, queued, used

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        f = read(words, bases)
        operands, (start, stop) = open_operands(f.out, bases), span(f.tiles.share, work_item)
        position, queued, used = gather(f, start * f.size * f.size, stop)
        while queued:
            _fill_panel(f, used)
            invoke(f.gemm, f.gemm_arguments, bases, 0)
            for i in range(queued):
                for channel in range(0, f.out.channels, _LANES):  # the last vector overlaps
                    write(f, operands, f.queue + PLACES * i, min(channel, f.out.channels - _LANES))
            position, queued, used = gather(f, position, stop)

    return run
