"""Planning convolutions and matrix products: blocks that fit the cache, and pieces for threads."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Block, Buffer, bands_last, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.algorithms import Convolve
from layerbook.engines.cpu.schedule import WORD, Call, Schedule
from layerbook.engines.cpu.target import TILE_ROWS
from layerbook.ops.fusion import Formula
from layerbook.ops.graph import DType
from layerbook.ops.windows import Sliding

_PASS_BYTES = 128 << 10  # of weights, which every tile of a block reads
_BLOCK_BYTES = 256 << 10  # of a, which every panel of a chunk reads
_TILES_BYTES = 1 << 20  # of Winograd's transformed tiles, between one transform and the other


class Finish(NamedTuple):
    """The formula that a product ends with: see kernels.formulas.Finish."""

    formula: Formula
    kinds: tuple[str, ...] = ()
    operands: tuple[Any, ...] = ()

    def described(self, name: str) -> str:
        return " ".join([name, *dict.fromkeys(step.function for step in self.formula.steps)])


def plain(dtype: DType) -> Formula:
    return Formula((dtype.name,))


def as_images(x: Buffer) -> Buffer:
    """With a height of 1 if it has only a length."""
    if len(x.shape) == 4:
        return x
    return replace(
        x, shape=(*x.shape[:2], 1, x.shape[2]), strides=(*x.strides[:2], 0, x.strides[2])
    )


def pixels(x: Buffer) -> at.Pixels:
    return at.Pixels(x, x.strides[0], *x.strides[2:])


def _output(out: Buffer, beside: Buffer, finish: Finish, bands: int) -> at.Output:
    return at.Output(pixels(out), *out.shape[2:], bands, list(finish.operands), pixels(beside))


def convolve(
    schedule: Schedule, op: Convolve, inputs: Sequence[Buffer], out: Buffer, finish: Finish
) -> None:
    # Full operands are dense. This view of nothing gives a part's offset and strides in them.
    nowhere = replace(
        Buffer.new(out.shape, out.dtype, bands_last(len(out.shape))), block=Block(0, at.ABSOLUTE)
    )
    for part, x, weights in zip(op.parts, inputs[::2], inputs[1::2]):
        own, beside = out, nowhere
        for axis, positions in enumerate(part.positions, 2):
            own, beside = own.sliced(axis, positions), beside.sliced(axis, positions)
        output = _output(as_images(own), as_images(beside), finish, out.shape[1] // op.groups)
        windows = (Sliding(1, 1, 1), *part.windows)[-2:]
        if part.algorithm == "direct":
            _direct(schedule, as_images(x), windows, weights, output, finish)
        elif part.algorithm == "depthwise":
            output = output._replace(bands=op.groups)
            _depthwise(schedule, as_images(x), windows, weights, output, finish)
        else:
            _winograd(schedule, x, windows, weights, output, finish)


def _direct(
    schedule: Schedule,
    x: Buffer,
    windows: Sequence[Sliding],
    b: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    groups, (down, across) = b.shape[0], windows
    depth, (image, _, row, column) = x.shape[1] // groups, x.strides
    stretches: list[tuple[int, int]] = []
    for u, t in product(range(down.size), range(across.size)):
        offset = u * down.dilation * row + t * across.dilation * column
        if stretches and sum(stretches[-1]) == offset:
            stretches[-1] = stretches[-1][0], stretches[-1][1] + depth
        else:
            stretches.append((offset, depth))
    a = at.Pixels(x, image, row * down.stride, column * across.stride)
    count = x.shape[0] * out.height * out.width
    layout = _Groups(groups, depth, out.bands, out.bands)
    pieces, call = _multiply(schedule, a, 1, stretches, b, out, count, layout, finish)
    schedule.add(
        finish.described(f"convolution {down.size}x{across.size}"),
        pieces,
        call,
        flops=2 * count * groups * out.bands * depth * down.size * across.size,
    )


def multiply(schedule: Schedule, a: Buffer, b: Buffer, out: Buffer, finish: Finish) -> None:
    """(groups, rows, depth) times packed b, into dense (groups, rows, columns)."""
    (groups, rows, depth), columns = a.shape, out.shape[-1]
    source, target_ = at.Pixels(a, 0, 0, a.strides[1]), at.Pixels(out, 0, 0, columns)
    output = at.Output(target_, 1, rows, columns, list(finish.operands), target_._replace(data=0))
    layout = _Groups(groups, a.strides[0], rows * columns, 0)
    pieces, call = _multiply(
        schedule, source, a.strides[2], [(0, depth)], b, output, rows, layout, finish
    )
    schedule.add(finish.described("matrix product"), pieces, call)


class _Groups(NamedTuple):
    """How many independent products there are, and the strides from one to the next."""

    number: int
    a: int
    out: int
    band: int


def _multiply(
    schedule: Schedule,
    a: at.Pixels,
    a_depth: int,
    stretches: list[tuple[int, int]],
    b: Buffer,
    out: at.Output,
    count: int,
    groups: _Groups,
    finish: Finish,
    own_block: int = 0,
) -> tuple[int, Call]:
    """The pieces and the call for `count` pixels. `own_block` fixes the block and leaves it whole."""
    panels, width, itemsize = b.shape[1], b.shape[-1], b.dtype.itemsize
    depth = sum(length for _, length in stretches)
    longest = _PASS_BYTES // (target.TILE_VECTORS * target.VECTOR_BYTES)
    segments: list[int] = []
    for offset, length in stretches or [(0, 0)]:
        each = -(-length // -(-length // longest)) if length else 1
        for start in range(0, max(length, 1), each):
            segments += offset + start * a_depth, min(each, length - start)

    block, per_chunk = own_block, panels
    if not own_block:
        vectors = panels * width * itemsize // target.VECTOR_BYTES
        wanted = schedule.pieces(groups.number * (count + 8) * vectors * (depth + 8) / 2)
        block, per_chunk = _cut(count, panels, width, depth, itemsize, -(-wanted // groups.number))
    chunks = -(-panels // per_chunk)
    arguments = at.Multiply(
        a=a,
        a_depth=a_depth,
        segments=segments,
        segment_count=len(segments) // 2,
        segments_per_pass=max(longest // max(segments[1], 1), 1),
        b=b,
        depth=depth,
        out=out,
        pixels=count,
        block=block,
        own_block=bool(own_block),
        groups=groups.number,
        a_group=groups.a,
        b_group=panels * depth * width,
        out_group=groups.out,
        band_group=groups.band,
        panels_per_chunk=per_chunk,
        chunks=chunks,
        places=schedule.scratch(at.PLACES * block),
        partial=schedule.scratch(round_up(block, TILE_ROWS) * width, b.dtype),
    )
    kernel = "multiply.multiply", width, finish.formula, finish.kinds
    return -(-count // block) * groups.number * chunks, Call(kernel, arguments)


def _cut(
    count: int, panels: int, width: int, depth: int, itemsize: int, wanted: int
) -> tuple[int, int]:
    """Pixels in a block and panels in a chunk. Each block reads all of b and each chunk all of a."""
    row_bytes = (min(depth, 1024) + min(panels * width, 256)) * itemsize
    blocks = -(-count // max(_BLOCK_BYTES // row_bytes, 16 * TILE_ROWS))
    chunks = 1
    if count < 2 * panels * width:  # b is the larger, so share that out first
        chunks = min(-(-wanted // blocks), panels)
    blocks = max(blocks, -(-wanted // chunks))
    if chunks == 1:
        blocks = round_up(blocks, wanted)
    return round_up(-(-count // blocks), TILE_ROWS), -(-panels // chunks)


def _zeros(x: Buffer) -> Buffer:
    return Buffer.of(np.zeros(x.shape[1], x.dtype))


def _depthwise(
    schedule: Schedule,
    x: Buffer,
    windows: Sequence[Sliding],
    weights: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    (down, across), rows = windows, x.shape[0] * out.height
    work = rows * out.width * out.bands / target.lanes(x.dtype) * (down.size * across.size + 4)
    each, pieces = schedule.share(rows, work)
    vertical = down.size, down.stride, down.dilation, down.before
    arguments = at.Depthwise(
        pixels(x), *x.shape[2:], weights, _zeros(x), *vertical, across.before, out, rows, each
    )
    horizontal = across.size, across.stride, across.dilation
    kernel = "depthwise.depthwise", *horizontal, finish.formula, finish.kinds
    schedule.add(
        finish.described(f"depthwise {down.size}x{across.size}"), pieces, Call(kernel, arguments)
    )


def _winograd(
    schedule: Schedule,
    x: Buffer,
    windows: Sequence[Sliding],
    b: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    """With many tiles, each thread takes blocks of them through all three stages in its own cache.

    With few, that would have every thread read all the weights, so the stages are separate steps.
    """
    cells, depth, dtype = b.shape[0], x.shape[1], x.dtype
    size, lanes = int(cells**0.5) - 2, target.lanes(dtype)
    down, across = -(-out.height // size), -(-out.width // size)
    count = x.shape[0] * down * across
    # An odd number of cache lines, or the rows of a tile would compete for the same sets.
    pitches = [round_up(bands, 16) | 16 for bands in (depth, out.bands)]
    fitting = _TILES_BYTES // (cells * sum(pitches) * dtype.itemsize)
    block = max(fitting // TILE_ROWS, 4 if b.block.size < _TILES_BYTES else 8) * TILE_ROWS
    together = count >= schedule.threads * min(block, 4 * TILE_ROWS) and count >= depth // 2
    if together:
        blocks = round_up(-(-count // block), schedule.threads)
        each = round_up(-(-count // blocks), 2)
    else:
        each, _ = schedule.share(count, count * cells * depth / lanes * 3)

    def tiles(pitch: int) -> at.Tiles:
        cell = (each if together else count) * pitch | 16
        data = (
            schedule.scratch(cells * cell, dtype)
            if together
            else Buffer.new((cells * cell,), dtype)
        )
        return at.Tiles(data, cell, pitch, down, across, count, each, together)

    before, after = map(tiles, pitches)
    padding = (axis.before for axis in windows)
    to_tiles = at.ToTiles(pixels(x), *x.shape[2:], depth, *padding, _zeros(x), before)
    flag = Buffer(Block(0, at.NOT_FINITE), WORD, (1,), (1,))
    first = Call(("winograd.to_tiles", dtype.name, size), to_tiles)
    last = Call(
        ("winograd.from_tiles", size, finish.formula, finish.kinds), at.FromTiles(after, out, flag)
    )

    a, products = (at.Pixels(t.data, 0, 0, t.pitch) for t in (before, after))
    output = at.Output(products, 1, count, out.bands, [], products._replace(data=0))
    layout, bare = _Groups(cells, before.cell, after.cell, 0), Finish(plain(dtype))
    pieces, middle = _multiply(
        schedule, a, 1, [(0, depth)], b, output, count, layout, bare, each * together
    )
    name, blocks = f"winograd F({size}x{size})", -(-count // each)
    if together:
        schedule.add(finish.described(name), blocks, first, middle._replace(repeats=cells), last)
    else:
        schedule.add(f"{name} input", blocks, first)
        schedule.add(f"{name} products", pieces, middle)
        schedule.add(finish.described(f"{name} output"), blocks, last)
