"""Depthwise convolution, vectorised over channels. With no sum over channels, it is no GEMM."""

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import DEPTHWISE_PIXELS, WORD, Depthwise
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.expressions import EpilogueEmitter
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    lane_numbers,
    llvm_type,
    splat,
    when,
    where,
)
from layerbook.ops.fusion import FusedExpression

_STRIP, _BLOCK = 8, 12  # rows, and vectors of channels


def depthwise(
    source: str,
    size: int,
    stride: int,
    dilation: int,
    expression: FusedExpression,
    kinds: tuple[str, ...],
) -> Kernel:
    """A kernel specialised for this filter width and horizontal stride and dilation."""
    epilogue = EpilogueEmitter(expression, kinds)
    dtype, open_operands = epilogue.dtype, epilogue.open
    read, lanes = reader(Depthwise, dtype), target.lanes(dtype)
    stored = np.dtype(source)
    zeros = traced(lambda: (splat(0, dtype, lanes),) * DEPTHWISE_PIXELS)
    meetings = sorted(
        (p * stride + t * dilation, p, t) for p in range(DEPTHWISE_PIXELS) for t in range(size)
    )
    columns = sorted({column for column, _, _ in meetings})
    row_words, at_once = len(columns), target.lanes(WORD)

    @traced
    def locate(x: Any, image: Vector, row: Vector, left: Vector, elements: Pointer) -> None:
        """Store the addresses of one row of a tile's input pixels, once for all channels."""
        p = x.pixels
        start = p.data.address() + (image * p.image + row * p.row) * stored.itemsize
        for i in range(0, len(columns), at_once):
            some = (columns[i:] + columns[-1:] * at_once)[:at_once]
            column = Vector(llvm_type(WORD, at_once)(some), WORD, at_once) + (left - x.left)
            outside = (column < 0) | (column >= p.width)
            address = column * (p.column * stored.itemsize) + start
            (elements + i).store(where(outside, x.zeros.address(), address))

    @traced
    def add_row(
        sums: Any, elements: Pointer, channel: Vector, weights: Pointer, channels: Vector
    ) -> Any:
        taps = [(weights + channels * t).load(lanes) for t in range(size)]
        sums, loaded = list(sums), {}
        for column, pixel, tap in meetings:
            if column not in loaded:
                pixel_at = Pointer.at(elements[columns.index(column)], stored)
                loaded[column] = (pixel_at + channel).load(lanes).cast(dtype)
            sums[pixel] = loaded[column] * taps[tap] + sums[pixel]
        return tuple(sums)

    @traced
    def write(sums: Any, d: Any, operands: Any, at: Any) -> None:
        image, y, x, channel, repeated = at
        out, last = d.out, d.out.pixels.width - 1
        across = [where(x + i < last, x + i, last) for i in range(DEPTHWISE_PIXELS)]
        here, side_input = (
            [image * p.image + y * p.row + column * p.column + channel for column in across]
            for p in (out.pixels, out.side_input)
        )
        results = epilogue(sums, operands, channel, side_input)
        # Pixels past the end of the row are stored at the last pixel, which is written last and so
        # overwrites them.
        for result, place in reversed([*zip(results, here)]):
            (out.pixels.data + place).store(result)

        def add_up() -> None:
            total = d.totals + ((image * out.pixels.height + y) * out.channels + channel)
            more = reduce(add, (where(x + i <= last, each, 0) for i, each in enumerate(results)))
            before = total.load(lanes)
            after = where(x.equals(0), more, before + more)
            total.store(where(lane_numbers(lanes) < repeated, before, after))

        when(d.totals.address() > 0, add_up)

    @inline
    def convolve(d: Any, operands: Any, image: int, y: int, x: int, start: int, stop: int) -> None:
        channels, top = d.out.channels, y * d.row_stride - d.x.top
        first, last = 0, d.window_height  # filter rows first..last are not in the padding
        while top + first * d.row_dilation < 0:
            first += 1
        while top + (last - 1) * d.row_dilation >= d.x.pixels.height:
            last -= 1
        for u in range(first, last):
            locate(d.x, image, top + u * d.row_dilation, x * stride, d.elements + u * row_words)
        for each in range(start, stop, lanes):
            channel, sums = min(each, channels - lanes), zeros()  # the last vector overlaps
            for u in range(first, last):
                weights = d.weights + (u * size * channels + channel)
                sums = add_row(sums, d.elements + u * row_words, channel, weights, channels)
            write(sums, d, operands, (image, y, x, channel, each - channel))

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        d = read(words, bases)
        operands, out = open_operands(d.out, bases), d.out.pixels
        low, high = span(d.channels, work_item // d.lines.work_items)
        line, stop = span(d.lines, work_item % d.lines.work_items)
        while line < stop:
            # Going down a strip of tiles finds most of a tile's inputs still in the nearest cache.
            image, top = line // out.height, line % out.height
            rows = min(stop - line, out.height - top, _STRIP)
            for x in range(0, out.width, DEPTHWISE_PIXELS):
                for left in range(low, high, _BLOCK * lanes):
                    for y in range(top, top + rows):
                        convolve(d, operands, image, y, x, left, min(left + _BLOCK * lanes, high))
            line += rows

    return run
