"""The input and output transforms of Winograd's 3x3 convolution (Lavin and Gray, 2016).

F(2x2) needs 16 multiplications where direct convolution needs 36, and F(4x4) needs 36 for 144.

The transforms spread a tile's rounding error unevenly over all of its pixels. So they also record a
verdict on each tile's accuracy, and `fallback` recomputes the pixels that need it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, islice, product
from operator import add, or_
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import INACCURATE, POINTS, SUSPECT, FromTiles, ToTiles
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.expressions import EpilogueEmitter
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, every, how_many, splat, when, where
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import FLOAT, INDEX

Line = Sequence[Vector]

# A window with fewer nonzero inputs than this is sparse: an output may then meet only near-zero
# weights, and be lost in the rounding error of its neighbours. A one-hot window has 9.
_FEW_TERMS = 12
_LANES = target.lanes(FLOAT)


def _input_line(d: Line) -> Line:
    """The 1-D input transform, at 0, +-POINTS (which share subexpressions) and infinity."""
    if len(d) == 4:
        return d[2] - d[0], d[1] + d[2], d[2] - d[1], d[3] - d[1]
    near, far = POINTS
    first, last = (
        d[i + 4] - (near**2 + far**2) * d[i + 2] + (near * far) ** 2 * d[i] for i in (0, 1)
    )
    pairs: list[Vector] = []
    for point, other in POINTS, POINTS[::-1]:
        even, odd = d[4] - other**2 * d[2], d[3] - other**2 * d[1]
        pairs += even + point * odd, even + -point * odd
    return first, *pairs, last


def _output_line(m: Line) -> Line:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return m[0] + even, odd + m[3]
    (near, far), far_even, far_odd = POINTS, m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even + far_even,
        near * odd + far * far_odd,
        near**2 * even + far**2 * far_even,
        m[5] + near**3 * odd + far**3 * far_odd,
    )


def _gradient_line(y: Line) -> Line:
    """The transpose of `_output_line` for F(4x4): the gradients of its 6 inputs."""
    pairs: list[Vector] = []
    for point in POINTS:
        even, odd = y[0] + point**2 * y[2], y[1] + point**2 * y[3]
        pairs += even + point * odd, even + -point * odd
    return y[0], *pairs, y[3]


def _columns_transformed(
    transform: Callable[[Line], Line], element: Callable[[int, int], Vector], side: int
) -> list[Line]:
    """The rows of a tile, once its columns are transformed."""
    return list(zip(*(transform([element(i, j) for i in range(side)]) for j in range(side))))


@inline
def tile_at(tiles: Any, number: int, start: int, size: int) -> Any:
    """A tile's image, top row and left column, and a pointer to its Winograd-domain data."""
    line, across = number // tiles.across, number % tiles.across
    data = tiles.data + (number - start if tiles.own_block else number) * tiles.pitch
    return line // tiles.down, line % tiles.down * size, across * size, data


def padded_pixel(x: Any, image: Vector, row: Vector, column: Vector) -> Pointer:
    p, row, column = x.pixels, row - x.top, column - x.left
    outside = (row < 0) | (row >= p.height) | (column < 0) | (column >= p.width)
    pixel: Pointer = p.data + (image * p.image + row * p.row + column * p.column)
    return pixel.unless(outside, x.zeros)


@traced
def _nonzeros(pixels: Any, channel: Vector) -> Vector:
    return reduce(add, (how_many(~(pixel + channel).load(_LANES).equals(0)) for pixel in pixels))


@inline
def is_sparse(pixels: Any, channels: int) -> bool:
    """Whether these pixels have few nonzero values. Only whole vectors of channels count."""
    found, channel = 0, 0
    while found < _FEW_TERMS and channel + _LANES <= channels:
        found, channel = found + _nonzeros(pixels, channel), channel + _LANES
    return found < _FEW_TERMS


def to_tiles(dtype_name: str, size: int) -> Kernel:
    dtype, side = np.dtype(dtype_name), size + 2
    read, lanes = reader(ToTiles, dtype), target.lanes(dtype)

    @traced
    def locate(x: Any, image: Vector, top: Vector, left: Vector) -> tuple[Pointer, ...]:
        return tuple(
            padded_pixel(x, image, top + i, left + j) for i in range(side) for j in range(side)
        )

    @traced
    def may_be_flat(elements: Any) -> Vector:
        """A quick test, on the first channels alone, for a window that `fallback` would call flat.

        Every window crosses one of the two middle rows, and one of the two middle columns.
        """
        bits = [element.load(lanes).bits_as(INDEX) for element in elements]
        middle = size // 2, size // 2 + 1
        lines = [line for i in middle for line in (bits[i * side :][:side], bits[i::side])]
        threes = (line[j : j + 3] for line, j in product(lines, range(size)))
        return reduce(or_, (every(((a ^ b) | (b ^ c)).equals(0)) for a, b, c in threes)).cast(INDEX)

    @traced
    def blocks(elements: Any) -> tuple[Any, ...]:
        """Blocks of 2x2 pixels, one of which is in every window."""
        corners = (i * side + j for i, j in product(range(1, size, 2), repeat=2))
        return tuple(tuple(elements[i + step] for step in (0, 1, side, side + 1)) for i in corners)

    @traced
    def transform(elements: Any, channel: Vector, out: Pointer, stride: Vector) -> None:
        rows = _columns_transformed(
            _input_line, lambda i, j: (elements[i * side + j] + channel).load(lanes), side
        )
        out += channel
        for row in rows:
            for vector in _input_line(row):
                out.store(vector)
                out += stride

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        t = read(words, bases)
        start, stop = span(t.tiles.share, work_item)
        for number in range(start, stop):
            image, top, left, out = tile_at(t.tiles, number, start, size)
            elements = locate(t.x, image, top, left)
            suspect = may_be_flat(elements)
            for block in blocks(elements):
                suspect |= is_sparse(block, t.channels)
            t.tiles.verdicts[number] = SUSPECT * suspect
            for channel in range(0, t.channels, lanes):  # the last vector overlaps the one before
                transform(elements, min(channel, t.channels - lanes), out, t.tiles.element)

    return run


def gradient_tiles(width: int) -> Kernel:
    """Transforms an output's gradient by 4x4 tiles, into GEMM panels of `width` channels."""
    read, size = reader(ToTiles, FLOAT), 4

    @traced
    def locate(x: Any, image: Vector, top: Vector, left: Vector) -> tuple[Pointer, ...]:
        return tuple(padded_pixel(x, image, top + i, left + j) for i, j in np.ndindex(size, size))

    @traced
    def transform(pixels: Any, channel: Vector, out: Pointer, stride: Vector) -> None:
        rows = _columns_transformed(
            _gradient_line, lambda i, j: (pixels[i * size + j] + channel).load(_LANES), size
        )
        for vector in chain.from_iterable(map(_gradient_line, rows)):
            out.store(vector)
            out += stride

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        t = read(words, bases)
        start, stop = span(t.tiles.share, work_item)
        panel_size = t.tiles.element // (t.channels // width)
        for number in range(start, stop):
            image, top, left, out = tile_at(t.tiles, number, start, size)
            pixels = locate(t.x, image, top, left)
            for channel in range(0, t.channels, _LANES):
                place = channel // width * panel_size + channel % width
                transform(pixels, channel, out + place, t.tiles.element)

    return run


def from_tiles(
    size: int, caution: int, expression: FusedExpression, kinds: tuple[str, ...]
) -> Kernel:
    """The output transform and epilogue. It also marks the tiles that are inaccurate.

    A tile is inaccurate if it is not finite, or if one pixel is far smaller than the rest. Each
    result errs by up to about 1e-6 of its channel's mean magnitude in the tile. Single results fall
    far below that mean by cancellation, which direct convolution would get no better. But when a
    whole vector of channels is small, that pixel's inputs are small, and it deserves more accuracy.
    `caution` raises the threshold for that, where the products are coarser than float32's.
    """
    epilogue, side = EpilogueEmitter(expression, kinds), size + 2
    dtype, open_operands = epilogue.dtype, epilogue.open
    read, lanes = reader(FromTiles, dtype), target.lanes(dtype)

    # Fewer lanes are more often all small by chance, so their threshold is lower.
    dwarfed = caution * lanes / 128 / size**2  # relative to the sum of the tile's magnitudes

    def results(
        t: Any, tile: Any, channel: Vector
    ) -> Iterator[tuple[Vector, Vector, Vector, Vector]]:
        """Yield each pixel's values, row and column, and whether it lies inside the output."""
        _, top, left, data = tile

        def element(i: int, j: int) -> Vector:
            return (data + channel + t.tiles.element * (i * side + j)).load(lanes)  # type: ignore[no-any-return]

        for i, row in enumerate(_columns_transformed(_output_line, element, side)):
            for j, y in enumerate(_output_line(row)):
                inside = (top + i < t.out.pixels.height) & (left + j < t.out.pixels.width)
                yield y, top + i, left + j, inside

    @traced
    def transform(t: Any, operands: Any, tile: Any, channel: Vector) -> Vector:
        """Store a tile. Returns whether it passes a cheap accuracy test, as nearly all do."""
        out, pixels = t.out, results(t, tile, channel)
        total, least = splat(0, dtype, lanes), splat(math.inf, dtype, lanes)
        while some := list(islice(pixels, 4)):
            ys, rows, columns, inside = zip(*some)
            here, side_input = (
                [
                    tile[0] * p.image + where(real, row * p.row + column * p.column, 0) + channel
                    for row, column, real in zip(rows, columns, inside)
                ]
                for p in (out.pixels, out.side_input)
            )
            for y, result, place, real in zip(
                ys, epilogue(ys, operands, channel, side_input), here, inside
            ):
                total, own = total + abs(y), where(real, abs(y), math.inf)
                least = where(own < least, own, least)
                when(real, partial((out.pixels.data + place).store, result))
        return every(total < math.inf) & ~every(least <= total * dwarfed)

    @traced
    def is_accurate(t: Any, tile: Any, channel: Vector) -> Vector:
        pixels = [(abs(y), inside) for y, _, _, inside in results(t, tile, channel)]
        total = reduce(add, (y for y, _ in pixels))
        small = reduce(or_, (inside & every(y <= total * dwarfed) for y, inside in pixels))
        return every(total < math.inf) & (~small | every(total.equals(0)))

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        t = read(words, bases)
        operands, (start, stop) = open_operands(t.out, bases), span(t.tiles.share, work_item)
        for number in range(start, stop):
            tile = tile_at(t.tiles, number, start, size)
            for each in range(0, t.out.channels, lanes):
                channel = min(each, t.out.channels - lanes)
                if not transform(t, operands, tile, channel) and not is_accurate(t, tile, channel):
                    t.tiles.verdicts[number] = INACCURATE

    return run
