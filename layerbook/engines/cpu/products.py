"""Planning convolutions and matrix products: blocks that fit the cache, and pieces for threads."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, isqrt
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Block, Buffer, bands_last, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library, target
from layerbook.engines.cpu.algorithms import Convolve
from layerbook.engines.cpu.schedule import WORD, Call, Schedule
from layerbook.engines.cpu.target import TILE_ROWS
from layerbook.ops.fusion import Formula
from layerbook.ops.graph import Array, DType
from layerbook.ops.windows import Sliding, down_and_across

_PASS_BYTES = 128 << 10  # of weights, which every tile of a block reads
_BLOCK_BYTES = 256 << 10  # of a, which every panel of a chunk reads
_TILES_BYTES = 1 << 19  # of Winograd's transformed tiles, between one transform and the other


class Finish(NamedTuple):
    """The formula that a product ends with: see kernels.formulas.Finish."""

    formula: Formula
    kinds: tuple[str, ...] = ()
    operands: tuple[Any, ...] = ()

    def described(self, name: str) -> str:
        return " ".join([name, *dict.fromkeys(step.function for step in self.formula.steps)])


def plain(dtype: DType) -> Formula:
    return Formula((dtype.name,))


def pixels(x: Buffer) -> at.Pixels:
    """Of (N, C, H, W), or of (N, C, L) as one row."""
    (height, width), (row, column) = (1, *x.shape[2:])[-2:], (0, *x.strides[2:])[-2:]
    return at.Pixels(x, height, width, x.strides[0], row, column)


def _matrix(data: Buffer, rows: int, pitch: int) -> at.Pixels:
    return at.Pixels(data, 1, rows, 0, 0, pitch)


def _dense_output(out: at.Pixels, bands: int, finish: Finish) -> at.Output:
    return at.Output(out, bands, list(finish.operands), out._replace(data=0))


def convolve(
    schedule: Schedule, op: Convolve, inputs: Sequence[Buffer], out: Buffer, finish: Finish
) -> None:
    # Full operands are dense. This view of nothing gives a part's offset and strides in them.
    dense = Buffer.new(out.shape, out.dtype, bands_last(len(out.shape)))
    nowhere = replace(dense, block=Block(0, at.ABSOLUTE))
    for part, x, weights in zip(op.parts, inputs[::2], inputs[1::2]):
        own, beside = out, nowhere
        for axis, positions in enumerate(part.positions, 2):
            own, beside = own.sliced(axis, positions), beside.sliced(axis, positions)
        output = at.Output(pixels(own), out.shape[1], list(finish.operands), pixels(beside))
        down, across = down_and_across(part.windows)
        plan = {"direct": _direct, "depthwise": _depthwise}.get(part.algorithm, _winograd)
        plan(schedule, x, down, across, weights, output, finish)
        flops = 2 * own.size * x.shape[1] // op.groups * down.size * across.size
        schedule.steps[-1] = schedule.steps[-1]._replace(flops=flops)
        if part.has_alternatives:  # so that another image size has nothing to compile
            width, tail = weights.shape[-1], (finish.formula, finish.kinds)
            library.address("multiply.multiply", width, *tail)
            library.address("multiply.multiply", width, plain(x.dtype), ())
            for size in 2, 4:
                library.address("winograd.to_tiles", x.dtype.name, size)
                library.address("winograd.from_tiles", size, *tail)


def _direct(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    groups, a = b.shape[0], pixels(x)
    depth, bands = x.shape[1] // groups, out.bands // groups
    u, t, band = np.ogrid[: down.size, : across.size, :depth]
    offsets = u * down.dilation * a.row + t * across.dilation * a.column + band * x.strides[1]
    a = a._replace(row=a.row * down.stride, column=a.column * across.stride)
    count = x.shape[0] * out.pixels.height * out.pixels.width
    layout = at.Groups(groups, depth * x.strides[1], bands, bands)
    cut = _cut(schedule, count, b, offsets.size)
    call = _multiply(schedule, a, offsets, b, out._replace(bands=bands), layout, cut, finish)
    name = finish.described(f"convolution {down.size}x{across.size}")
    schedule.add(name, cut.pixels.pieces * groups * cut.panels.pieces, call)


def multiply(schedule: Schedule, a: Buffer, b: Buffer, out: Buffer, finish: Finish) -> None:
    """(groups, rows, depth) times packed b, into dense (groups, rows, columns)."""
    (groups, rows, depth), columns = a.shape, out.shape[-1]
    source, offsets = _matrix(a, rows, a.strides[1]), np.arange(depth) * a.strides[2]
    output = _dense_output(_matrix(out, rows, columns), columns, finish)
    layout, cut = at.Groups(groups, a.strides[0], rows * columns, 0), _cut(schedule, rows, b, depth)
    call = _multiply(schedule, source, offsets, b, output, layout, cut, finish)
    pieces = cut.pixels.pieces * groups * cut.panels.pieces
    schedule.add(finish.described("matrix product"), pieces, call, flops=2 * out.size * depth)


class _Cut(NamedTuple):
    pixels: at.Share
    panels: at.Share
    own_block: bool = False


def _cut(schedule: Schedule, count: int, b: Buffer, depth: int) -> _Cut:
    """Blocks of pixels, each of which reads all of b, by chunks of panels, which read all of a."""
    groups, panels, width, itemsize = b.shape[0], b.shape[1], b.shape[-1], b.dtype.itemsize
    columns, tiles = panels * width, ceil(count / TILE_ROWS)
    work = groups * (count + 8) * columns / target.lanes(b.dtype) * (depth + 8) / 2
    wanted = ceil(schedule.pieces(work) / groups)
    row_bytes = (min(depth, 1024) + min(columns, 256)) * itemsize
    blocks, chunks = ceil(count / max(_BLOCK_BYTES // row_bytes, 16 * TILE_ROWS)), 1
    if depth * columns > count * (min(depth, columns) + columns):  # b is the larger: share it out
        chunks = min(ceil(wanted / blocks), panels)
    if groups * chunks % schedule.threads and wanted > 1:
        blocks = round_up(max(blocks, wanted // chunks), schedule.threads)
    return _Cut(at.Share(count, min(blocks, tiles), TILE_ROWS), at.Share(panels, chunks))


def _multiply(
    schedule: Schedule,
    a: at.Pixels,
    offsets: Array,
    b: Buffer,
    out: at.Output,
    groups: at.Groups,
    cut: _Cut,
    finish: Finish,
) -> Call:
    width, depth, block = b.shape[-1], offsets.size, cut.pixels.largest
    passes = ceil(depth * target.TILE_VECTORS * target.VECTOR_BYTES / _PASS_BYTES) or 1
    arguments = at.Multiply(
        a=a,
        offsets=Buffer.of(np.ascontiguousarray(offsets, WORD).reshape(-1)),
        depth=depth,
        pass_depth=ceil(depth / passes),
        b=b,
        out=out,
        groups=groups,
        pixels=cut.pixels,
        panels=cut.panels,
        own_block=cut.own_block,
        places=schedule.scratch(at.PLACES * block),
        partial=schedule.scratch(round_up(block, TILE_ROWS) * width * (passes > 1), b.dtype),
    )
    return Call(("multiply.multiply", width, finish.formula, finish.kinds), arguments)


def _surroundings(x: Buffer, down: Sliding, across: Sliding) -> at.Padded:
    zeros = Buffer.of(np.zeros(x.shape[1], x.dtype))
    return at.Padded(pixels(x), down.before, across.before, zeros)


def _depthwise(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    weights: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    rows, vectors = x.shape[0] * out.pixels.height, out.bands / target.lanes(x.dtype)
    lines = schedule.share(rows, rows * out.pixels.width * vectors * (down.size * across.size + 4))
    cells = schedule.scratch(down.size * (at.SIDE_BY_SIDE * across.size + 16))
    padded = _surroundings(x, down, across)
    arguments = at.Depthwise(
        padded, weights, down.size, down.stride, down.dilation, out, lines, cells
    )
    settings = across.size, across.stride, across.dilation, finish.formula, finish.kinds
    name = finish.described(f"depthwise {down.size}x{across.size}")
    schedule.add(name, lines.pieces, Call(("depthwise.depthwise", *settings), arguments))


def _winograd(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Buffer,
    out: at.Output,
    finish: Finish,
) -> None:
    """With many tiles, each thread takes blocks of them through all three stages in its own cache.

    With few, that would have every thread read all the weights, so the stages are separate steps.
    """
    cells, depth, dtype = b.shape[0], x.shape[1], x.dtype
    size = isqrt(cells) - 2
    high, wide = ceil(out.pixels.height / size), ceil(out.pixels.width / size)
    count = x.shape[0] * high * wide
    # An odd number of cache lines, or the rows of a tile would compete for the same sets.
    pitches = [round_up(bands, 16) | 16 for bands in (depth, out.bands)]
    fitting = _TILES_BYTES // (cells * max(pitches) * dtype.itemsize)
    block = max(fitting // TILE_ROWS, 4 if b.block.size < 2 * _TILES_BYTES else 9) * TILE_ROWS
    together = count >= schedule.threads * 4 * TILE_ROWS and (count >= depth // 2 or count <= block)
    if together:
        share = at.Share(count, round_up(ceil(count / block), schedule.threads), 2)
        # Each cell's products go where the cell before it was, which halves what the cache holds.
        strides = [share.largest * max(pitches) | 16] * 2
        products = schedule.scratch((cells + 1) * strides[0], dtype)
        data = [replace(products, start=strides[0]), products]
    else:
        share = schedule.share(count, count * cells * depth / target.lanes(dtype) * 3)
        strides = [count * pitch | 16 for pitch in pitches]
        data = [Buffer.new((cells * stride,), dtype) for stride in strides]
    before, after = (
        at.Tiles(*where, high, wide, share, together) for where in zip(data, strides, pitches)
    )

    flag = Buffer(Block(0, at.SPOILT), WORD, (1,), (1,))
    to_tiles = at.ToTiles(_surroundings(x, down, across), depth, before)
    first = Call(("winograd.to_tiles", dtype.name, size), to_tiles)
    from_tiles = at.FromTiles(after, out, flag)
    last = Call(("winograd.from_tiles", size, finish.formula, finish.kinds), from_tiles)

    bare, layout = Finish(plain(dtype)), at.Groups(cells, before.cell, after.cell, 0)
    a, c = (_matrix(tiles.data, count, tiles.pitch) for tiles in (before, after))
    cut = (
        _Cut(share, at.Share(b.shape[1], 1), True) if together else _cut(schedule, count, b, depth)
    )
    output = _dense_output(c, out.bands, bare)
    middle = _multiply(schedule, a, np.arange(depth), b, output, layout, cut, bare)
    name = f"winograd F({size}x{size})"
    if together:
        schedule.add(
            finish.described(name), share.pieces, first, middle._replace(repeats=cells), last
        )
    else:
        schedule.add(f"{name} input", share.pieces, first)
        schedule.add(f"{name} products", cut.pixels.pieces * cells * cut.panels.pieces, middle)
        schedule.add(finish.described(f"{name} output"), share.pieces, last)
