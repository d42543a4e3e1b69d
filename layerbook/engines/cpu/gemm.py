"""Plans GEMMs: cache blocking, and the split into work items."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from itertools import accumulate
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer, dense, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.integers import Integers, Runs
from layerbook.engines.cpu.ops import Scaled
from layerbook.engines.cpu.pairing import Pairs, Terms
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.engines.cpu.variants import PLAIN, Variant
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import FLOAT, Array, DType, Shape

_PASS_BYTES = 128 << 10  # weights per pass (K block); every tile of a block rereads them
_BLOCK_BYTES = 256 << 10  # rows of A per block; every panel of a chunk rereads them
_LEAST_BLOCK = 96  # pixels per block, to amortise fetching the weights
_NO_PACKING = at.Packing(*[0] * len(at.Packing._fields))


class Epilogue(NamedTuple):
    """Elementwise ops applied to results before they are stored (oneDNN's post-ops).

    `kernels.expressions.EpilogueEmitter` generates their code, and explains `kinds`.
    """

    expression: FusedExpression
    kinds: tuple[str, ...] = ()
    operands: tuple[Any, ...] = ()
    row_sums: Buffer | None = None  # if set, a depthwise convolution also sums each row into it

    @property
    def key(self) -> Hashable:
        """With `buffers`, all that steps may take from it: see `Schedule.once`."""
        numbers = [None if isinstance(x, Buffer) else x for x in self.operands]
        return self.expression, self.kinds, self.row_sums is None, *numbers

    @property
    def buffers(self) -> list[Buffer]:
        return [x for x in (*self.operands, self.row_sums) if isinstance(x, Buffer)]

    def described(self, name: str) -> str:
        return " ".join(
            [name, *dict.fromkeys(step.function for step in self.expression.instructions)]
        )


@dataclass
class Weights:
    """A GEMM's B operand. `operand` is the packed panels, or the factors of scaled ones."""

    operand: Buffer
    scaled: Scaled | None
    unpacked: Buffer | None = None  # (out, in, 3, 3), for the fallback from Winograd's tiles

    def __post_init__(self) -> None:
        # Layers with equal keys share their steps, which must read weights only through `buffers`.
        self.key: Hashable = None
        self.panels, self.buffers = self.operand, [self.operand]
        if scaled := self.scaled:
            self.key = scaled.terms if isinstance(scaled, Pairs) else scaled.runs
            self.panels = Buffer.of(scaled.panels, scaled)
            self.least_spreads = Buffer.of(scaled.least_spreads)
            self.buffers += self.panels, self.least_spreads
        if self.unpacked:
            self.buffers.append(self.unpacked)

    @property
    def variant(self) -> Variant:
        return self.scaled.variant if self.scaled else PLAIN

    def passes(self, depth: int) -> int:
        if self.scaled:
            return self.scaled.passes
        return ceil(depth * target.TILE_VECTORS * target.VECTOR_BYTES / _PASS_BYTES) or 1

    def described(self, name: str) -> str:
        return f"{self.variant.name} {name}".lstrip()


@cache
def plain(dtype: DType) -> FusedExpression:
    return FusedExpression((dtype.name,))


def dense_output(out: at.Pixels, channels: int, epilogue: Epilogue) -> at.Destination:
    return at.Destination(out, channels, list(epilogue.operands), out._replace(data=0))


def element_offsets(a: Buffer, axis: int) -> Array:
    """The offset of every element along `axis` and the axes after it."""
    return grid_offsets(a.shape[axis:], a.strides[axis:])


def grid_offsets(shape: Shape, strides: Shape) -> Array:
    """The offsets of a strided array's elements, as a vector in C order."""
    steps = [np.arange(n) * stride for n, stride in zip(shape, strides) if n != 1]
    return reduce(np.add.outer, steps).ravel() if steps else np.zeros(1, WORD)


def matmul(
    schedule: Schedule, a: Buffer, row_axes: int, b: Weights, out: Buffer, epilogue: Epilogue
) -> None:
    """(groups, *rows, *depth) times b, into dense (groups, *rows, columns)."""
    split, groups, columns = 1 + row_axes, a.shape[0], out.shape[-1]
    lengths, strides = (1, 1, *a.shape[1:split])[-3:], (0, 0, *a.strides[1:split])[-3:]
    offsets, rows = element_offsets(a, split), prod(lengths)
    source, depth = at.Pixels(a, *lengths[1:], *strides), offsets.size
    results = at.Pixels(out, *lengths[1:], *dense((*lengths, columns))[:3])
    output = dense_output(results, columns, epilogue)
    layout, cut = (
        at.Groups(groups, a.strides[0], rows * columns, 0),
        blocked(schedule, rows, b, depth),
    )
    call = gemm_call(schedule, source, offsets, b, output, layout, cut, epilogue)
    name = epilogue.described(b.described("matrix product"))
    schedule.add(name, cut.work_items(groups), call, flops=2 * out.size * depth)


class Blocking(NamedTuple):
    pixels: at.Partition
    panels: at.Partition
    own_block: bool = False

    def work_items(self, groups: int) -> int:
        return self.pixels.work_items * groups * self.panels.work_items


def blocked(schedule: Schedule, count: int, b: Weights, depth: int) -> Blocking:
    """Split a GEMM into blocks of pixels (rows of A) by chunks of panels (columns of B)."""
    (groups, panels, *_, width), dtype = b.panels.shape, b.panels.dtype
    columns, tiles, passes = panels * width, ceil(count / b.variant.rows), b.passes(depth)
    work = groups * (count + 8) * columns / target.lanes(dtype) * (depth / b.variant.terms + 8) / 2
    wanted = ceil(schedule.work_items(work) / groups)
    row_bytes = (depth // passes // b.variant.terms + min(columns, 256)) * dtype.itemsize
    blocks = ceil(count / max(_BLOCK_BYTES // row_bytes, _LEAST_BLOCK))
    # The partial sums kept between passes must also fit in the cache.
    waiting = (passes > 1) * ceil(count / blocks) * columns * dtype.itemsize
    chunks = min(ceil(waiting / _BLOCK_BYTES) or 1, panels)
    if depth // b.variant.terms * columns > count * (
        min(depth, columns) + columns
    ):  # split the larger, b
        wanted = min(wanted, schedule.threads) if b.scaled else wanted  # each chunk packs a anew
        chunks = min(max(chunks, ceil(wanted / blocks)), panels)
    if groups * chunks % schedule.threads and wanted > 1:
        blocks = round_up(max(blocks, wanted // chunks), schedule.threads)
    return Blocking(
        at.Partition(count, min(blocks, tiles), b.variant.rows), at.Partition(panels, chunks)
    )


def gemm_call(
    schedule: Schedule,
    a: at.Pixels,
    offsets: Array,
    b: Weights,
    out: at.Destination,
    groups: at.Groups,
    cut: Blocking,
    epilogue: Epilogue,
) -> KernelCall:
    panels, block, offsets = b.panels, round_up(cut.pixels.largest, b.variant.rows), offsets.ravel()
    width, packing = panels.shape[-1], _NO_PACKING
    if isinstance(b.scaled, Pairs):
        passes, packing = _for_pairs(schedule, b.scaled, b, offsets, block)
    elif b.scaled:
        passes, packing = _for_integers(schedule, b.scaled, b, offsets, block)
    else:
        each, longer = divmod(offsets.size, count := b.passes(offsets.size))
        passes = _Passes(_words(offsets), [i * each + min(i, longer) for i in range(count + 1)])
    waiting = (len(passes.starts) > 2) * block * cut.panels.largest * width
    arguments = at.Gemm(
        a=a,
        offsets=passes.offsets,
        passes=len(passes.starts) - 1,
        starts=passes.starts,
        b=panels,
        panel_size=prod(panels.shape[2:]),
        out=out,
        groups=groups,
        pixels=cut.pixels,
        panels=cut.panels,
        own_block=cut.own_block,
        places=schedule.scratch(at.PLACES * block),
        partial=schedule.scratch(waiting, panels.dtype),
        packing=packing,
    )
    kernel = "gemm.gemm", width, b.variant, epilogue.expression, epilogue.kinds
    return KernelCall(kernel, arguments)


class _Passes(NamedTuple):
    """Where each term of a sum is, and where in that list each pass starts and the last ends."""

    offsets: Buffer | int
    starts: list[int]


class _Tables(NamedTuple):
    """What packing needs to know of the order of the terms. It is the same at every size."""

    passes: _Passes  # into the packed inputs
    chunks: Array  # as in `at.Packing`, but for the offset in a
    first_chunks: list[int]
    pitch: int

    @classmethod
    def of(cls, passes: _Passes, chunks: Array, counts: Iterable[int], pitch: int) -> "_Tables":
        return cls(passes, np.column_stack([chunks[:, 0], chunks]), [0, *accumulate(counts)], pitch)

    def chunks_in(self, offsets: Array) -> Buffer:
        chunks = self.chunks.copy()
        chunks[:, 0] = offsets[chunks[:, 0]]
        return _words(chunks)


@lru_cache(256)
def _pair_tables(terms: Terms) -> _Tables:
    tap, channel, count = terms.chunks
    chunks = np.stack([tap * terms.channels + channel, count, -(-count // 3)], 1)
    pitch = at.PACKED_HEAD // at.PAIRED_ROWS + len(terms.passes[0]) * at.CHUNK
    steps = map(terms.steps, terms.passes)
    passes = [chunk * at.PAIRED_ROWS * at.CHUNK + lane for chunk, lane, _ in steps]
    joined = _Passes(_words(np.concatenate(passes)), [0, *accumulate(map(len, passes))])
    return _Tables.of(joined, chunks, map(len, terms.passes), pitch)


@lru_cache(256)
def _integer_tables(runs: Runs) -> _Tables:
    words = [*map(runs.words, runs.passes)]
    # The last store of a run may reach a vector past its end. An odd number of cache lines keeps
    # the pixels of a tile in different cache sets.
    pitch = at.PAIRED_PITCH if runs.variant.is_paired else round_up(max(words) + 8, 16) | 16
    steps = _Passes(0, [0, *accumulate(n // runs.variant.words for n in words)])
    return _Tables.of(steps, np.concatenate(runs.passes), map(len, runs.passes), pitch)


def _for_pairs(
    schedule: Schedule, pairs: Pairs, b: Weights, offsets: Array, block: int
) -> tuple[_Passes, at.Packing]:
    """Each pass's offsets into a packed tile of A, and the arguments for packing one."""
    tables = _pair_tables(pairs.terms)
    return tables.passes, at.Packing(
        factors=b.operand,
        group=pairs.terms.taps * pairs.terms.channels,
        chunks=tables.chunks_in(offsets),
        passes=tables.first_chunks,
        packed=schedule.scratch(block * tables.pitch, FLOAT),
        pitch=tables.pitch,
        least_spreads=b.least_spreads,
        spare=0,
    )


def _for_integers(
    schedule: Schedule, integers: Integers, b: Weights, offsets: Array, block: int
) -> tuple[_Passes, at.Packing]:
    """Each pass's steps, and the arguments for packing one."""
    tables = _integer_tables(integers.runs)
    return tables.passes, at.Packing(
        factors=b.operand,
        group=offsets.size,
        chunks=tables.chunks_in(offsets),
        passes=tables.first_chunks,
        packed=schedule.scratch(block * (tables.pitch + at.PACKED_HEAD // 4), FLOAT),
        pitch=tables.pitch,
        least_spreads=b.least_spreads,
        spare=schedule.scratch(integers.variant.rows * integers.panels.shape[-1], FLOAT),
    )


def _words(table: Array) -> Buffer:
    return Buffer.of(np.ascontiguousarray(table, WORD))
