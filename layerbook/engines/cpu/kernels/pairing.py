"""The steps of a product whose terms are paired: see cpu.pairing.

A pixel is packed as its sum of a0 a1, its scale, and its chunks. The pixels of a tile take turns,
so that one pointer reaches them all.
"""

from functools import reduce
from typing import Any

from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    CHUNK,
    CHUNK_WORDS,
    PACKED_HEAD,
    PAIRED_ROWS,
    PAIRED_WIDTH,
    PLACES,
)
from layerbook.engines.cpu.kernels.bridge import Held, inline, traced
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    branch,
    builder,
    folded,
    splat,
    when,
    where,
)
from layerbook.ops.graph import FLOAT, INDEX

_LANES = CHUNK // 3
_COLUMNS = range(0, PAIRED_WIDTH, _LANES)
_ONE = 1 << 23  # in the exponent of a float32
_HEADROOM = 2  # a pixel's largest value is scaled to between 2 ** this and twice that
_TOO_LARGE = (127 + 100) * _ONE  # so that nothing overflows before the columns' scales are applied


def _larger(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


def _thirds(chunk: Pointer) -> list[Pointer]:
    return [chunk + start for start in range(0, CHUNK, _LANES)]


@traced
def _copy(largest: Vector, x: Pointer, factors: Pointer, chunk: Pointer, out: Pointer) -> Vector:
    """Packs a chunk. Sizes are compared by their bits, in which a NaN is the largest of all."""
    x, factors, count, third = x + chunk[0], factors + chunk[1], chunk[2], chunk[3]

    def copy(whole: bool) -> Vector:
        sizes = [largest]
        for i, place in enumerate(_thirds(out)):
            left = count - third * i
            some = None if whole else where(left < third, _larger(left, left.filled(0)), third)
            start = i * _LANES if whole else third * i
            a = (x + start).load(_LANES, some) * (factors + start).load(_LANES, some)
            place.store(a)
            sizes.append(abs(a).bits_as(INDEX))
        return reduce(_larger, sizes)

    return branch(count.equals(CHUNK), lambda: copy(True), lambda: copy(False))  # type: ignore[no-any-return]


@traced
def _measure(largest: Vector, head: Pointer, spoilt: Pointer) -> Vector:
    """Notes the pixel's scale, and gives its inverse."""
    bits = folded(_larger, largest)
    when(bits >= _TOO_LARGE, lambda: spoilt.__setitem__(0, 1), likely=False)
    scale = _larger((bits & 255 * _ONE) - _HEADROOM * _ONE, bits.filled(_ONE))
    head[PAIRED_ROWS] = where(bits.equals(0), 0, scale).bits_as(FLOAT)
    return splat((254 * _ONE - scale).bits_as(FLOAT), FLOAT, _LANES)


@traced
def _rescale(total: Vector, chunk: Pointer, factor: Vector) -> Vector:
    a = [place.load(_LANES) * factor for place in _thirds(chunk)]
    for place, vector in zip(_thirds(chunk), a):
        place.store(vector)
    return a[0] * a[1] + total


_no_size, _no_total = (
    traced(lambda: splat(0, INDEX, _LANES)),
    traced(lambda: splat(0, FLOAT, _LANES)),
)
_added_up = traced(lambda total: folded(Vector.__add__, total))


@inline
def pack(m: Held, a: Held, group: int, number: int, count: int) -> None:
    """One pass of a block's pixels, times their factors and scaled."""
    p = m.pairing
    first, chunks = p.passes[number], p.passes[number + 1] - p.passes[number]
    factors, table = p.factors + group * p.group, p.chunks + first * CHUNK_WORDS
    for i in range(count + count % 2):  # rows are finished in twos, and neither may be stale
        tile, row = p.packed + (i - i % PAIRED_ROWS) * p.pitch, i % PAIRED_ROWS
        x, out, largest = a + m.places[PLACES * i], tile + (PACKED_HEAD + row * CHUNK), _no_size()
        for c in range(chunks):
            chunk = out + c * PAIRED_ROWS * CHUNK
            largest = _copy(largest, x, factors, table + c * CHUNK_WORDS, chunk)
        factor, total = _measure(largest, tile + row, p.spoilt), _no_total()
        for c in range(chunks):
            total = _rescale(total, out + c * PAIRED_ROWS * CHUNK, factor)
        tile[row] = _added_up(total)


def tile(m: Any, a: Pointer, top: Vector) -> Pointer:
    packed: Pointer = m.pairing.packed + top * m.pairing.pitch
    return packed


def _added_to(total: Vector, a: Vector, b: Vector) -> Vector:
    """total + a * b, in total's register. LLVM would reuse a's, and then have to move it back."""
    if not target.AVX512:
        return a * b + total
    kind, operands = total.value.type, [a.value, b.value, total.value]
    signature = ir.FunctionType(kind, [kind] * 3)
    code = builder.get().asm(signature, "vfmadd231ps $2, $1, $0", "=v,v,v,0", operands, True)
    return total.holding(code)


def step(sums: Any, packed: Pointer, k: Vector, b: Pointer) -> Any:
    """Each row's pair goes with another row's single, so that no sum has to wait for itself."""
    sums, a = [list(row) for row in sums], packed + k + PACKED_HEAD
    # A chunk's cache lines are all first needed at once, so ask for the next one's in good time.
    ahead: Pointer = a + (k & (_LANES - 1)) * (3 * PAIRED_ROWS - 1) + PAIRED_ROWS * CHUNK
    for each in ahead, ahead + _LANES:
        each.prefetch(nearest=True)
    weights = [[(b + (t * PAIRED_WIDTH + c)).load(_LANES) for t in range(3)] for c in _COLUMNS]
    for r, row in enumerate(sums):
        other = (r + len(sums) // 2) % len(sums)
        a0, a1, a2 = (
            splat(a[each * CHUNK + t * _LANES], FLOAT, _LANES)
            for t, each in enumerate((r, r, other))
        )
        for v, (b0, b1, b2) in enumerate(weights):
            row[v] = _added_to(row[v], a0 + b1, a1 + b0)
            sums[other][v] = _added_to(sums[other][v], a2, b2)
    return sums


def settled(sums: Any, packed: Pointer, trailer: Pointer) -> Any:
    """A pass's true sums: without the products that pairing added, and at their own scale."""
    own, scales = (
        [(trailer + (start + column)).load(_LANES) for column in _COLUMNS]
        for start in (0, PAIRED_WIDTH)
    )
    return tuple(
        tuple(
            (y - (extra + packed[r])) * packed[PAIRED_ROWS + r] * scale
            for y, extra, scale in zip(row, own, scales)
        )
        for r, row in enumerate(sums)
    )
