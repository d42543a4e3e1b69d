"""Convolution with one window for each band, which has no sum over bands to multiply out."""

from typing import Any

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import Depthwise
from layerbook.engines.cpu.kernels.bridge import Held, Kernel, kernel, reader, traced
from layerbook.engines.cpu.kernels.formulas import Finish
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, splat, when
from layerbook.ops.fusion import Formula

_PIXELS = 7  # side by side, sharing their loads; it divides the usual widths, from 7 to 112


def depthwise(
    size: int, stride: int, dilation: int, formula: Formula, kinds: tuple[str, ...]
) -> Kernel:
    """For windows of this size, stride and dilation along a row."""
    finish = Finish(formula, kinds)
    dtype, open_operands = finish.dtype, finish.open
    read, lanes = reader(Depthwise, dtype), target.lanes(dtype)
    zeros = traced(lambda: (splat(0, dtype, lanes),) * _PIXELS)
    meetings = sorted(
        (p * stride + t * dilation, p, t) for p in range(_PIXELS) for t in range(size)
    )

    @traced
    def add_row(sums: Any, d: Any, row: Pointer, left: Vector, weights: Pointer) -> Any:
        taps = [(weights + d.out.bands * t).load(lanes) for t in range(size)]
        sums, cells = list(sums), {}
        for offset, pixel, tap in meetings:
            if offset not in cells:
                x = left + offset
                cell = (row + x * d.x.column).unless((x < 0) | (x >= d.width), d.zeros)
                cells[offset] = cell.load(lanes)
            sums[pixel] = cells[offset] * taps[tap] + sums[pixel]
        return tuple(sums)

    @traced
    def write(sums: Any, out: Any, operands: Any, at: Any) -> None:
        image, y, x, band = at
        shared = finish.shared(operands, band, lanes)

        def write_pixel(i: int) -> None:
            here, beside = (
                image * p.image + y * p.row + (x + i) * p.column + band
                for p in (out.pixels, out.beside)
            )
            (out.pixels.data + here).store(finish(sums[i], shared, beside))
            if i + 1 < _PIXELS:
                when(x + i + 1 < out.width, lambda: write_pixel(i + 1))

        write_pixel(0)

    @kernel
    def run(words: Held, bases: int, piece: int) -> None:
        d = read(words, bases)
        operands, bands = open_operands(d.out, bases), d.out.bands
        for line in range(piece * d.rows_per_piece, min((piece + 1) * d.rows_per_piece, d.rows)):
            image, y = line // d.out.height, line % d.out.height
            for x in range(0, d.out.width, _PIXELS):
                for start in range(0, bands, lanes):
                    band, sums = min(start, bands - lanes), zeros()  # the last vector overlaps
                    for tap in range(d.window_height):
                        source = y * d.row_stride + tap * d.row_dilation - d.top
                        if 0 <= source < d.height:
                            row = d.x.data + (image * d.x.image + source * d.x.row + band)
                            weights = d.weights + (tap * size * bands + band)
                            sums = add_row(sums, d, row, x * stride - d.left, weights)
                    write(sums, d.out, operands, (image, y, x, band))

    return run
