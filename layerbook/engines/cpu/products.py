"""Planning convolutions and matrix products: blocks that fit the cache, and pieces for threads."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil, isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Block, Buffer, bands_last, dense, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library, target
from layerbook.engines.cpu.algorithms import Convolve, is_worth_pairing, panel_width
from layerbook.engines.cpu.pairing import Pairs, Terms
from layerbook.engines.cpu.schedule import WORD, Call, Schedule
from layerbook.ops.fusion import Formula
from layerbook.ops.graph import FLOAT, Array, DType
from layerbook.ops.windows import Sliding, down_and_across

_PASS_BYTES = 128 << 10  # of weights, which every tile of a block reads
_BLOCK_BYTES = 256 << 10  # of a, which every panel of a chunk reads
_TILES_BYTES = 1 << 19  # of Winograd's transformed tiles, between one transform and the other
_LEAST_BLOCK = 96  # pixels, among which the cost of fetching the weights is spread
_SPOILT = Buffer(Block(0, at.SPOILT), WORD, (1,), (1,))


class Finish(NamedTuple):
    """The formula that a product ends with: see kernels.formulas.Finish."""

    formula: Formula
    kinds: tuple[str, ...] = ()
    operands: tuple[Any, ...] = ()
    row_sums: Buffer | None = None  # for a depthwise convolution to fill as well

    def described(self, name: str) -> str:
        return " ".join([name, *dict.fromkeys(step.function for step in self.formula.steps)])


class Weights(NamedTuple):
    """A product's second operand: packed panels, or else the factors of `pairs`."""

    operand: Buffer
    pairs: Pairs | None

    @property
    def panels(self) -> Buffer:
        return Buffer.of(self.pairs.panels, self.pairs) if self.pairs else self.operand

    @property
    def tile_rows(self) -> int:
        return at.PAIRED_ROWS if self.pairs else target.TILE_ROWS

    def passes(self, depth: int) -> int:
        if self.pairs:
            return len(self.pairs.terms.passes)
        return ceil(depth * target.TILE_VECTORS * target.VECTOR_BYTES / _PASS_BYTES) or 1

    def described(self, name: str) -> str:
        return f"paired {name}" if self.pairs else name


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
    whole = Buffer.new(out.shape, out.dtype, bands_last(len(out.shape)))
    nowhere = replace(whole, block=Block(0, at.ABSOLUTE))
    for part, x, weights in zip(op.parts, inputs[::2], inputs[1::2]):
        own, beside = out, nowhere
        for axis, positions in enumerate(part.positions, 2):
            own, beside = own.sliced(axis, positions), beside.sliced(axis, positions)
        output = at.Output(pixels(own), out.shape[1], list(finish.operands), pixels(beside))
        down, across = down_and_across(part.windows)
        plan = {"direct": _direct, "depthwise": _depthwise}.get(part.algorithm, _winograd)
        plan(schedule, x, down, across, Weights(weights, part.pairs), output, finish)
        flops = 2 * own.size * x.shape[1] // op.groups * down.size * across.size
        schedule.steps[-1] = schedule.steps[-1]._replace(flops=flops)
        if part.has_alternatives:
            _load_alternatives(x.shape[1], out.shape[1], finish, weights.block.base == at.ABSOLUTE)


def _load_alternatives(depth: int, bands: int, finish: Finish, fixed: bool) -> None:
    """The kernels of every algorithm for a 3x3 window, so that no image size has any to compile."""
    for taps, ending in (9, finish), (1, Finish(plain(FLOAT))):
        paired = fixed and is_worth_pairing(taps, depth, bands)
        width = at.PAIRED_WIDTH if paired else panel_width(bands, FLOAT)
        library.address("multiply.multiply", width, paired, ending.formula, ending.kinds)
    for size in 2, 4:
        library.address("winograd.to_tiles", FLOAT.name, size)
        library.address("winograd.from_tiles", size, finish.formula, finish.kinds)


def _direct(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Weights,
    out: at.Output,
    finish: Finish,
) -> None:
    groups, a = b.panels.shape[0], pixels(x)
    depth, bands = x.shape[1] // groups, out.bands // groups
    u, t, band = np.ogrid[: down.size, : across.size, :depth]
    offsets = u * down.dilation * a.row + t * across.dilation * a.column + band * x.strides[1]
    a = a._replace(row=a.row * down.stride, column=a.column * across.stride)
    count = x.shape[0] * out.pixels.height * out.pixels.width
    layout = at.Groups(groups, depth * x.strides[1], bands, bands)
    cut = _cut(schedule, count, b, offsets.size)
    call = _multiply(schedule, a, offsets, b, out._replace(bands=bands), layout, cut, finish)
    name = finish.described(b.described(f"convolution {down.size}x{across.size}"))
    schedule.add(name, cut.pixels.pieces * groups * cut.panels.pieces, call)


def multiply(
    schedule: Schedule, a: Buffer, row_axes: int, b: Weights, out: Buffer, finish: Finish
) -> None:
    """(groups, *rows, *depth) times b, into dense (groups, *rows, columns)."""
    split, groups, columns = 1 + row_axes, a.shape[0], out.shape[-1]
    lengths, strides = (1, 1, *a.shape[1:split])[-3:], (0, 0, *a.strides[1:split])[-3:]
    steps = (np.arange(n) * stride for n, stride in zip(a.shape[split:], a.strides[split:]))
    offsets, rows = np.asarray(sum(np.ix_(*steps))), prod(lengths)
    source, depth = at.Pixels(a, *lengths[1:], *strides), offsets.size
    results = at.Pixels(out, *lengths[1:], *dense((*lengths, columns))[:3])
    output = _dense_output(results, columns, finish)
    layout, cut = at.Groups(groups, a.strides[0], rows * columns, 0), _cut(schedule, rows, b, depth)
    call = _multiply(schedule, source, offsets, b, output, layout, cut, finish)
    name = finish.described(b.described("matrix product"))
    pieces = cut.pixels.pieces * groups * cut.panels.pieces
    schedule.add(name, pieces, call, flops=2 * out.size * depth)


class _Cut(NamedTuple):
    pixels: at.Share
    panels: at.Share
    own_block: bool = False


def _cut(schedule: Schedule, count: int, b: Weights, depth: int) -> _Cut:
    """Blocks of pixels, each of which reads all of b, by chunks of panels, which read all of a."""
    (groups, panels, *_, width), dtype = b.panels.shape, b.panels.dtype
    columns, tiles, passes = panels * width, ceil(count / b.tile_rows), b.passes(depth)
    work = groups * (count + 8) * columns / target.lanes(dtype) * (depth + 8) / 2
    wanted = ceil(schedule.pieces(work) / groups)
    row_bytes = (depth // passes + min(columns, 256)) * dtype.itemsize
    blocks = ceil(count / max(_BLOCK_BYTES // row_bytes, _LEAST_BLOCK))
    # The sums that wait between passes must stay in the cache too.
    waiting = (passes > 1) * ceil(count / blocks) * columns * dtype.itemsize
    chunks = min(ceil(waiting / _BLOCK_BYTES) or 1, panels)
    if depth * columns > count * (min(depth, columns) + columns):  # b is the larger: share it out
        wanted = min(wanted, schedule.threads) if b.pairs else wanted  # each chunk packs a anew
        chunks = min(max(chunks, ceil(wanted / blocks)), panels)
    if groups * chunks % schedule.threads and wanted > 1:
        blocks = round_up(max(blocks, wanted // chunks), schedule.threads)
    return _Cut(at.Share(count, min(blocks, tiles), b.tile_rows), at.Share(panels, chunks))


def _multiply(
    schedule: Schedule,
    a: at.Pixels,
    offsets: Array,
    b: Weights,
    out: at.Output,
    groups: at.Groups,
    cut: _Cut,
    finish: Finish,
) -> Call:
    panels, block, offsets = b.panels, round_up(cut.pixels.largest, b.tile_rows), offsets.ravel()
    width, pairing = panels.shape[-1], at.Pairing(*[0] * len(at.Pairing._fields))
    passes = np.array_split(offsets, b.passes(offsets.size))
    if b.pairs:
        passes, pairing = _pairing(schedule, b.pairs.terms, b.operand, offsets, block)
    waiting = (len(passes) > 1) * block * cut.panels.largest * width
    arguments = at.Multiply(
        a=a,
        offsets=_words(np.concatenate(passes)),
        passes=len(passes),
        starts=[0, *accumulate(map(len, passes))],
        b=panels,
        panel_size=prod(panels.shape[2:]),
        out=out,
        groups=groups,
        pixels=cut.pixels,
        panels=cut.panels,
        own_block=cut.own_block,
        places=schedule.scratch(at.PLACES * block),
        partial=schedule.scratch(waiting, panels.dtype),
        pairing=pairing,
    )
    kernel = "multiply.multiply", width, bool(b.pairs), finish.formula, finish.kinds
    return Call(kernel, arguments)


def _pairing(
    schedule: Schedule, terms: Terms, factors: Buffer, offsets: Array, block: int
) -> tuple[list[Array], at.Pairing]:
    """For each pass, the offsets of its steps in a packed tile; and how to pack one."""
    tap, band, count = terms.chunks
    first = tap * terms.bands + band
    pitch = at.PACKED_HEAD // at.PAIRED_ROWS + len(terms.passes[0]) * at.CHUNK
    pairing = at.Pairing(
        factors=factors,
        group=terms.taps * terms.bands,
        chunks=_words(np.stack([offsets[first], first, count, -(-count // 3)], 1)),
        passes=[0, *accumulate(map(len, terms.passes))],
        packed=schedule.scratch(block * pitch, FLOAT),
        pitch=pitch,
        spoilt=_SPOILT,
    )
    steps = map(terms.steps, terms.passes)
    return [chunk * at.PAIRED_ROWS * at.CHUNK + lane for chunk, lane, _ in steps], pairing


def _words(table: Array) -> Buffer:
    return Buffer.of(np.ascontiguousarray(table, WORD))


def _surroundings(x: Buffer, down: Sliding, across: Sliding) -> at.Padded:
    zeros = Buffer.of(np.zeros(x.shape[1], x.dtype))
    return at.Padded(pixels(x), down.before, across.before, zeros)


def _depthwise(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    weights: Weights,
    out: at.Output,
    finish: Finish,
) -> None:
    lanes, rows = target.lanes(x.dtype), x.shape[0] * out.pixels.height
    work = rows * out.pixels.width * out.bands / lanes * (down.size * across.size + 4)
    bands, lines = at.Share(out.bands, 1), schedule.share(rows, work)
    # If most rows would be read by two threads, they had better share out the bands.
    if rows < 2 * (down.size - 1) * schedule.threads and not out.bands % lanes:
        pieces = min(lines.pieces, ceil(out.bands / at.PAIRED_WIDTH))
        bands, lines = at.Share(out.bands, pieces, at.PAIRED_WIDTH), at.Share(rows, 1)
    arguments = at.Depthwise(
        x=_surroundings(x, down, across),
        weights=weights.operand,
        window_height=down.size,
        row_stride=down.stride,
        row_dilation=down.dilation,
        out=out,
        bands=bands,
        lines=lines,
        cells=schedule.scratch(down.size * (at.SIDE_BY_SIDE * across.size + 16)),
        totals=finish.row_sums or 0,
    )
    settings = across.size, across.stride, across.dilation, finish.formula, finish.kinds
    name = finish.described(f"depthwise {down.size}x{across.size}")
    schedule.add(
        name, bands.pieces * lines.pieces, Call(("depthwise.depthwise", *settings), arguments)
    )


def _winograd(
    schedule: Schedule,
    x: Buffer,
    down: Sliding,
    across: Sliding,
    b: Weights,
    out: at.Output,
    finish: Finish,
) -> None:
    """With many tiles, each thread takes blocks of them through all three stages in its own cache.

    With few, that would have every thread read all the weights, so the stages are separate steps.
    """
    cells, depth, dtype = b.panels.shape[0], x.shape[1], x.dtype
    size = isqrt(cells) - 2
    high, wide = ceil(out.pixels.height / size), ceil(out.pixels.width / size)
    count = x.shape[0] * high * wide
    # An odd number of cache lines, or the rows of a tile would compete for the same sets.
    pitches = [round_up(bands, 16) | 16 for bands in (depth, out.bands)]
    fitting = _TILES_BYTES // (cells * max(pitches) * dtype.itemsize)
    least = 24 if b.panels.block.size < 2 * _TILES_BYTES else 54
    block = round_up(max(fitting - fitting % b.tile_rows, least), b.tile_rows)
    together = count >= schedule.threads * 24 and (count >= depth // 2 or count <= block)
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

    to_tiles = at.ToTiles(_surroundings(x, down, across), depth, before)
    first = Call(("winograd.to_tiles", dtype.name, size), to_tiles)
    from_tiles = at.FromTiles(after, out, _SPOILT)
    last = Call(("winograd.from_tiles", size, finish.formula, finish.kinds), from_tiles)

    bare, layout = Finish(plain(dtype)), at.Groups(cells, before.cell, after.cell, 0)
    a, c = (_matrix(tiles.data, count, tiles.pitch) for tiles in (before, after))
    whole = at.Share(b.panels.shape[1], 1)
    cut = _Cut(share, whole, True) if together else _cut(schedule, count, b, depth)
    output = _dense_output(c, out.bands, bare)
    middle = _multiply(schedule, a, np.arange(depth), b, output, layout, cut, bare)
    name = b.described(f"winograd F({size}x{size})")
    if together:
        schedule.add(
            finish.described(name), share.pieces, first, middle._replace(repeats=cells), last
        )
    else:
        schedule.add(f"{name} input", share.pieces, first)
        schedule.add(f"{name} products", cut.pixels.pieces * cells * cut.panels.pieces, middle)
        schedule.add(finish.described(f"{name} output"), share.pieces, last)
