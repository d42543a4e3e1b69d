"""The inner loop of the paired GEMM. `cpu.pairing` explains the method and packs the weights.

A packed pixel is its sum(a0 a1), its scale, a flag for whether it is paired, and its chunks. The
pixels of a tile are interleaved, so that one pointer addresses them all.
"""

from functools import partial, reduce
from typing import Any

from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    CHUNK,
    CHUNK_WORDS,
    LIFT,
    PACKED_HEAD,
    PAIRED_ROWS,
    PAIRED_WIDTH,
    PLACES,
)
from layerbook.engines.cpu.kernels.bridge import inline, traced
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    branch,
    builder,
    concatenated,
    every,
    folded,
    lane_numbers,
    splat,
    split,
    where,
)
from layerbook.ops.graph import FLOAT, INDEX

_LANES = CHUNK // 3
_COLUMNS = range(0, PAIRED_WIDTH, _LANES)
_LAG = 2  # rows between a pair and its single, which would otherwise wait for it; 2% of a product
_ONE = 1 << 23  # adding this to a float32's bits doubles it
_HEADROOM = 2  # a pixel's largest value is scaled to between 2 ** this and twice that
_TOO_LARGE = (127 + 100) * _ONE  # so that nothing overflows before the columns' scales are applied
_DROP = 2.0**-16  # in place of LIFT for a pixel that is too large, so that its sums cannot overflow
_TOTAL, _SCALE, _IS_PAIRED = range(0, 3 * PAIRED_ROWS, PAIRED_ROWS)  # offsets in a tile's header


def _larger(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


def _thirds(chunk: Pointer) -> list[Pointer]:
    return [chunk + start for start in range(0, CHUNK, _LANES)]


@traced
def _copy(
    sizes: Any, x: Pointer, factors: Pointer, lift: Vector, chunk: Pointer, out: Pointer
) -> Any:
    """Packs a chunk, and adds it to `sizes`: the largest magnitude so far, and the sum of all.

    Magnitudes are compared by their bits, in which a NaN is the largest of all.
    """
    x, factors, count, third = x + chunk[0], factors + chunk[1], chunk[2], chunk[3]

    def copy(whole: bool) -> Vector:
        thirds = []
        for i in range(3):
            left = count - third * i
            some = None if whole else where(left < third, _larger(left, left.filled(0)), third)
            start = i * _LANES if whole else third * i
            factor = (factors + start).load(_LANES, some) * lift
            thirds.append((x + start).load(_LANES, some) * factor)
        return concatenated(thirds)

    a = split(branch(count.equals(CHUNK), lambda: copy(True), lambda: copy(False)), _LANES)[:3]
    for place, vector in zip(_thirds(out), a):
        place.store(vector)
    largest = reduce(_larger, (abs(vector).bits_as(INDEX) for vector in a), sizes[0])
    return largest, abs(a[0]) + abs(a[1]) + abs(a[2]) + sizes[1]


@traced
def _measure(sizes: Any, least_spread: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Whether a pixel is too large to scale, whether it can be paired, its scale, and 1 / scale."""
    bits, total = folded(_larger, sizes[0]), folded(Vector.__add__, sizes[1])
    scale = _larger((bits & 255 * _ONE) - _HEADROOM * _ONE, bits.filled(_ONE))
    return (
        (bits >= _TOO_LARGE).cast(INDEX),
        (total >= bits.bits_as(FLOAT) * least_spread).cast(INDEX),
        where(bits.equals(0), 0, scale).bits_as(FLOAT),
        splat((254 * _ONE - scale).bits_as(FLOAT), FLOAT, _LANES),
    )


@traced
def _rescale(total: Vector, chunk: Pointer, factor: Vector) -> Vector:
    a = [place.load(_LANES) * factor for place in _thirds(chunk)]
    for place, vector in zip(_thirds(chunk), a):
        place.store(vector)
    return a[0] * a[1] + total


_no_sizes = traced(lambda: (splat(0, INDEX, _LANES), splat(0, FLOAT, _LANES)))
_no_total = traced(lambda: splat(0, FLOAT, _LANES))
_added_up = traced(lambda total: folded(Vector.__add__, total))


@inline
def _copy_pixel(x: Any, factors: Any, lift: float, table: Any, chunks: int, out: Any) -> Any:
    sizes = _no_sizes()
    for c in range(chunks):
        chunk = out + c * PAIRED_ROWS * CHUNK
        sizes = _copy(sizes, x, factors, lift, table + c * CHUNK_WORDS, chunk)
    return sizes


@inline
def pack(m: Any, a: Any, group: int, number: int, count: int) -> None:
    """Pack one pass of a block's pixels: multiply by the factors, then normalise each pixel."""
    p = m.packing
    first, chunks = p.passes[number], p.passes[number + 1] - p.passes[number]
    factors, table = p.factors + group * p.group, p.chunks + first * CHUNK_WORDS
    for i in range(count + count % 2):  # tiles run an even number of rows, so pack one extra
        tile, row = p.packed + (i - i % PAIRED_ROWS) * p.pitch, i % PAIRED_ROWS
        x, head, out = a + m.places[PLACES * i], tile + row, tile + (PACKED_HEAD + row * CHUNK)
        sizes = _copy_pixel(x, factors, LIFT, table, chunks, out)
        too_large, is_paired, scale, inverse = _measure(sizes, p.least_spreads[group])
        if too_large:  # infinities and NaN too
            _copy_pixel(x, factors, _DROP, table, chunks, out)
            head[_TOTAL], head[_SCALE], head[_IS_PAIRED] = 0, LIFT / _DROP, 0
            continue
        total = _no_total()
        for c in range(chunks):
            total = _rescale(total, out + c * PAIRED_ROWS * CHUNK, inverse)
        head[_TOTAL] = _added_up(total) if is_paired else 0
        head[_SCALE], head[_IS_PAIRED] = scale, is_paired


@traced
def all_paired(packed: Pointer, rows: Vector) -> Vector:
    """1 if the first `rows` pixels of a tile are all paired, else 0."""
    flags = (packed + _IS_PAIRED).load(PAIRED_ROWS)
    return every((flags > 0) | (lane_numbers(PAIRED_ROWS) >= rows)).cast(INDEX)


def tile(m: Any, a: Pointer, top: Vector) -> Pointer:
    packed: Pointer = m.packing.packed + top * m.packing.pitch
    return packed


def _added_to(total: Vector, a: Vector, b: Vector) -> Vector:
    """total + a * b, in total's register. LLVM would reuse a's, and then have to move it back."""
    if not target.AVX512:
        return a * b + total
    kind, operands = total.value.type, [a.value, b.value, total.value]
    signature = ir.FunctionType(kind, [kind] * 3)
    code = builder.get().asm(signature, "vfmadd231ps $2, $1, $0", "=v,v,v,0", operands, True)
    return total.with_value(code)


def _operands(packed: Pointer, k: Vector, b: Pointer) -> tuple[Pointer, list[list[Vector]]]:
    """Where a step's inputs are, and its three weights for each vector of columns."""
    a = packed + k + PACKED_HEAD
    # All of a chunk's cache lines are needed at its first step, so prefetch the next chunk.
    ahead: Pointer = a + (k & (_LANES - 1)) * (3 * PAIRED_ROWS - 1) + PAIRED_ROWS * CHUNK
    for each in ahead, ahead + _LANES:
        each.prefetch(nearest=True)
    return a, [[(b + (t * PAIRED_WIDTH + c)).load(_LANES) for t in range(3)] for c in _COLUMNS]


def _with_pair(row: Any, a: Pointer, weights: Any, paired: bool = True) -> list[Vector]:
    a0, a1 = (splat(third[0], FLOAT, _LANES) for third in _thirds(a)[:2])
    if paired:
        return [_added_to(y, a0 + b1, a1 + b0) for y, (b0, b1, _) in zip(row, weights)]
    return [_added_to(_added_to(y, a0, b0), a1, b1) for y, (b0, b1, _) in zip(row, weights)]


def _with_single(row: Any, a: Pointer, weights: Any) -> list[Vector]:
    a2 = splat(_thirds(a)[2][0], FLOAT, _LANES)
    return [_added_to(y, a2, b2) for y, (_, _, b2) in zip(row, weights)]


def step(sums: Any, packed: Pointer, k: Vector, b: Pointer) -> Any:
    """Every row adds its pair and then its single, so that equal pixels get equal bits."""
    (a, weights), sums = _operands(packed, k, b), list(sums)
    for r in range(len(sums) + _LAG):
        if r < len(sums):
            sums[r] = _with_pair(sums[r], a + r * CHUNK, weights)
        if r >= _LAG:
            sums[r - _LAG] = _with_single(sums[r - _LAG], a + (r - _LAG) * CHUNK, weights)
    return sums


def mixed_step(sums: Any, packed: Pointer, k: Vector, b: Pointer) -> Any:
    """For a tile in which some pixels are not paired. The others get the bits that `step` gives."""
    a, weights = _operands(packed, k, b)

    def row_step(r: int, paired: bool) -> Vector:
        row = _with_pair(sums[r], a + r * CHUNK, weights, paired)
        return concatenated(_with_single(row, a + r * CHUNK, weights))

    flags = (packed[_IS_PAIRED + r].bits_as(INDEX) > 0 for r in range(len(sums)))
    return [
        split(branch(flag, partial(row_step, r, True), partial(row_step, r, False)), _LANES)
        for r, flag in enumerate(flags)
    ]


def settled(sums: Any, packed: Pointer, trailer: Pointer) -> Any:
    """Finish a pass: subtract the extra products that pairing added, and undo the scaling."""
    own, scales = (
        [(trailer + (start + column)).load(_LANES) for column in _COLUMNS]
        for start in (0, PAIRED_WIDTH)
    )
    return tuple(
        tuple(
            (y - (extra * head[_IS_PAIRED] + head[_TOTAL])) * scale * head[_SCALE]
            for y, extra, scale in zip(row, own, scales)
        )
        for row, head in zip(sums, (packed + r for r in range(len(sums))))
    )
