"""Plans GEMMs: cache blocking, and the split into work items."""

from itertools import accumulate
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer, dense, round_up
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.integers import Integers
from layerbook.engines.cpu.ops import Scaled
from layerbook.engines.cpu.pairing import Pairs
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.engines.cpu.variants import PLAIN, Variant
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import FLOAT, Array, DType

_PASS_BYTES = 128 << 10  # weights per pass (K block); every tile of a block rereads them
_BLOCK_BYTES = 256 << 10  # rows of A per block; every panel of a chunk rereads them
_LEAST_BLOCK = 96  # pixels per block, to amortise fetching the weights


class Epilogue(NamedTuple):
    """Elementwise ops applied to results before they are stored (oneDNN's post-ops).

    `kernels.expressions.EpilogueEmitter` generates their code, and explains `kinds`.
    """

    expression: FusedExpression
    kinds: tuple[str, ...] = ()
    operands: tuple[Any, ...] = ()
    row_sums: Buffer | None = None  # if set, a depthwise convolution also sums each row into it

    def described(self, name: str) -> str:
        return " ".join(
            [name, *dict.fromkeys(step.function for step in self.expression.instructions)]
        )


class Weights(NamedTuple):
    """A GEMM's B operand. `operand` is the packed panels, or the factors of scaled ones."""

    operand: Buffer
    scaled: Scaled | None
    unpacked: Buffer | None = None  # (out, in, 3, 3), for the fallback from Winograd's tiles

    @property
    def panels(self) -> Buffer:
        return Buffer.of(self.scaled.panels, self.scaled) if self.scaled else self.operand

    @property
    def variant(self) -> Variant:
        return self.scaled.variant if self.scaled else PLAIN

    def passes(self, depth: int) -> int:
        if self.scaled:
            return self.scaled.passes
        return ceil(depth * target.TILE_VECTORS * target.VECTOR_BYTES / _PASS_BYTES) or 1

    def described(self, name: str) -> str:
        return f"{self.variant.name} {name}".lstrip()


def plain(dtype: DType) -> FusedExpression:
    return FusedExpression((dtype.name,))


def dense_output(out: at.Pixels, channels: int, epilogue: Epilogue) -> at.Destination:
    return at.Destination(out, channels, list(epilogue.operands), out._replace(data=0))


def element_offsets(a: Buffer, axis: int) -> Array:
    """The offset of every element along `axis` and the axes after it."""
    steps = (np.arange(n) * stride for n, stride in zip(a.shape[axis:], a.strides[axis:]))
    return np.asarray(sum(np.ix_(*steps)))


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
    width, packing = panels.shape[-1], at.Packing(*[0] * len(at.Packing._fields))
    if isinstance(b.scaled, Pairs):
        passes, packing = _for_pairs(schedule, b.scaled, b.operand, offsets, block)
    elif b.scaled:
        passes, packing = _for_integers(schedule, b.scaled, b.operand, offsets, block)
    else:
        passes = np.array_split(offsets, b.passes(offsets.size))
    waiting = (len(passes) > 1) * block * cut.panels.largest * width
    arguments = at.Gemm(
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
        packing=packing,
    )
    kernel = "gemm.gemm", width, b.variant, epilogue.expression, epilogue.kinds
    return KernelCall(kernel, arguments)


def _for_pairs(
    schedule: Schedule, pairs: Pairs, factors: Buffer, offsets: Array, block: int
) -> tuple[list[Array], at.Packing]:
    """Each pass's offsets into a packed tile of A, and the arguments for packing one."""
    terms = pairs.terms
    tap, channel, count = terms.chunks
    first = tap * terms.channels + channel
    pitch = at.PACKED_HEAD // at.PAIRED_ROWS + len(terms.passes[0]) * at.CHUNK
    packing = at.Packing(
        factors=factors,
        group=terms.taps * terms.channels,
        chunks=_words(np.stack([offsets[first], first, count, -(-count // 3)], 1)),
        passes=[0, *accumulate(map(len, terms.passes))],
        packed=schedule.scratch(block * pitch, FLOAT),
        pitch=pitch,
        least_spreads=pairs.least_spreads,
        spare=0,
    )
    steps = map(terms.steps, terms.passes)
    return [chunk * at.PAIRED_ROWS * at.CHUNK + lane for chunk, lane, _ in steps], packing


def _for_integers(
    schedule: Schedule, integers: Integers, factors: Buffer, offsets: Array, block: int
) -> tuple[list[Array], at.Packing]:
    """Each pass's offsets into a packed pixel, and the arguments for packing one."""
    passes, variant = integers.runs.passes, integers.variant
    runs, words = np.concatenate(passes), [*map(integers.runs.words, passes)]
    # The last store of a run may reach a vector past its end. An odd number of cache lines keeps
    # the pixels of a tile in different cache sets.
    pitch = round_up(max(words) + 8, 16) | 16
    packing = at.Packing(
        factors=factors,
        group=offsets.size,
        chunks=_words(np.column_stack([offsets[runs[:, 0]], runs])),
        passes=[0, *accumulate(map(len, passes))],
        packed=schedule.scratch(block * (pitch + at.PACKED_HEAD // 4), FLOAT),
        pitch=pitch,
        least_spreads=integers.least_spreads,
        spare=schedule.scratch(variant.rows * integers.panels.shape[-1], FLOAT),
    )
    return [*map(np.arange, words)], packing


def _words(table: Array) -> Buffer:
    return Buffer.of(np.ascontiguousarray(table, WORD))
