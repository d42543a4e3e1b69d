"""The inner loop of the integer GEMMs. `cpu.integers` explains the method and packs the weights.

A packed tile is a header, with each pixel's scale, zero point and flag, and then the pixels' words.
In the paired variant, the sum of the products of a pixel's pairs takes the zero point's place.
Words and sums are carried as floats, so that one kernel serves every variant.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    CHUNK_WORDS,
    INPUT_NORM,
    MOST_PAIRED_INPUT,
    PACKED_HEAD,
    PAIRED_PITCH,
    PAIRED_SLACK,
    PLACES,
    SPREAD_UNIT,
)
from layerbook.engines.cpu.kernels.bridge import inline, traced
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    builder,
    call,
    concatenated,
    every,
    folded_to,
    lane_numbers,
    llvm_type,
    splat,
    where,
)
from layerbook.engines.cpu.variants import Variant
from layerbook.ops.graph import BITS, FLOAT, INDEX

_LANES, _SLOTS = target.lanes(FLOAT), 8
_LAG = 2  # rows between a pair and its single, which would otherwise wait for it
_SCALE, _ZERO, _IN_FLOATS, _INVERSE = range(0, PACKED_HEAD, _SLOTS)  # offsets in a tile's header
_MAGIC = 1.5 * 2**23  # adding it rounds to a whole number, which the low bits then hold


def _vnni(name: str) -> Callable[[Vector, Vector, Vector], Vector]:
    def apply(total: Vector, a: Vector, b: Vector) -> Vector:
        # As assembly, since LLVM's releases name these intrinsics differently. It claims side
        # effects, or LLVM would reorder a paired step until its operands spill.
        text, r = (name, "v") if target.AVX512 else (f"{{vex}} {name}", "x")
        signature = ir.FunctionType(total.value.type, [total.value.type] * 3)
        operands = [a.value, b.value, total.value]
        code = builder.get().asm(signature, f"{text} $2, $1, $0", f"={r},{r},{r},0", operands, True)
        return total.with_value(code)

    return apply


def _parts(x: Vector, dtype: str) -> Any:
    terms = 4 // np.dtype(dtype).itemsize
    return builder.get().bitcast(x.value, llvm_type(np.dtype(dtype), terms * x.lanes))


def _vpmaddwd(total: Vector, a: Vector, b: Vector) -> Vector:
    sums = total.bits_as(INDEX)
    pairs = call("llvm.x86.avx2.pmadd.wd", sums.value.type, _parts(a, "i2"), _parts(b, "i2"))
    return (sums + sums.with_value(pairs)).bits_as(FLOAT)


def _sdot(total: Vector, a: Vector, b: Vector) -> Vector:
    sums, name = total.bits_as(INDEX), "llvm.aarch64.neon.sdot.v4i32.v16i8"
    code = call(name, sums.value.type, sums.value, _parts(a, "i1"), _parts(b, "i1"))
    return sums.with_value(code).bits_as(FLOAT)


# What adds the products of a word's inputs and weights to a sum, and the least 8-bit input for it.
INSTRUCTIONS = {
    "vpdpwssd": (_vnni("vpdpwssd"), 0),
    "vpdpbusd": (_vnni("vpdpbusd"), 0),
    "vpmaddwd": (_vpmaddwd, 0),
    "sdot": (_sdot, -128),
}


def _larger(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


def _across(step: Callable[[Vector, Vector], Vector], rows: Any) -> Vector:
    """Each row's reduction, in one vector of _SLOTS lanes."""
    return folded_to(_SLOTS, step, concatenated([*rows, *rows[: _SLOTS - len(rows)]]))


class _Norms:
    """Measures a pixel for int16."""

    first = FLOAT, FLOAT

    @staticmethod
    def added(sizes: Any, x: Vector) -> Any:
        return x * x + sizes[0], abs(x) + sizes[1]

    @staticmethod
    def grid(sizes: Any, least_spread: Vector, _: int) -> tuple[Vector, Vector, Vector]:
        """Each pixel's step and zero point, and whether it can be rounded to those."""
        squares, total = (_across(Vector.__add__, each) for each in [*zip(*sizes)][:2])
        norm = squares.llvm_call("sqrt")
        is_spread = total * SPREAD_UNIT >= norm * least_spread
        fits = (squares > 1e-30) & (squares < 1e37) & is_spread
        return norm * (1 / INPUT_NORM), norm.filled(0), fits | total.equals(0)


class _NormsAndPeaks:
    """Measures a pixel for paired int16, whose largest value must leave room for a weight."""

    first = FLOAT, FLOAT, FLOAT

    @staticmethod
    def added(sizes: Any, x: Vector) -> Any:
        return *_Norms.added(sizes, x), _larger(abs(x), sizes[2])

    @staticmethod
    def grid(sizes: Any, least_spread: Vector, _: int) -> tuple[Vector, Vector, Vector]:
        step, zero, fits = _Norms.grid(sizes, least_spread, 0)
        peak = _across(_larger, [each[2] for each in sizes])
        return _larger(peak * (1 / MOST_PAIRED_INPUT), step), zero, fits


class _Ranges:
    """Measures a pixel for int8. Its bits are compared, in which a NaN is the most extreme."""

    first = INDEX, BITS

    @staticmethod
    def added(sizes: Any, x: Vector) -> Any:
        return _larger(x.bits_as(INDEX), sizes[0]), _larger(x.bits_as(BITS), sizes[1])

    @staticmethod
    def grid(sizes: Any, _: Vector, least: int) -> tuple[Vector, Vector, Vector]:
        high, low = (_across(_larger, each) for each in zip(*sizes))
        low = _larger(low, low.filled(1 << 31)).bits_as(FLOAT)
        span = high.bits_as(FLOAT) - low
        # With negative values the zero point is rounded, which takes up to one more step.
        step = span * where(low < 0, span.filled(1 / 254), 1 / 255)
        fits = (span > 1e-30) & (span < 1e37)
        zero = where(fits, (-low / step).llvm_call("ceil"), 0) + least
        return step, zero, fits | span.equals(0)


def tile(variant: Variant, m: Any, a: Pointer, top: Vector) -> tuple[Pointer, ...]:
    """The words of each of a tile's pixels, and then its header."""
    pitch = PAIRED_PITCH if variant.is_paired else m.packing.pitch
    head: Pointer = m.packing.packed + top * (pitch + _SLOTS)
    return *(head + (pitch * r + PACKED_HEAD) for r in range(variant.rows)), head


@cache
def packer(variant: Variant) -> Any:
    """Numba code that packs one pass of a block's pixels."""
    measure: Any = (
        _NormsAndPeaks if variant.is_paired else _Norms if variant.bits == 16 else _Ranges
    )
    narrow, rows, is_paired = np.dtype(f"i{variant.bits // 8}"), variant.rows, variant.is_paired
    tile_at, total_pairs = (
        traced(lambda m, a, top: tile(variant, m, a, top)),
        _pair_totaller(variant),
    )
    nothing = traced(lambda: (tuple(splat(0, dtype, _LANES) for dtype in measure.first),) * rows)
    pixels_at = traced(
        lambda m, a, top: tuple(a + m.places[(top + r) * PLACES] for r in range(rows))
    )

    def inputs(
        pixels: Any, factors: Pointer, run: Pointer, at: Vector, whole: bool
    ) -> list[Vector]:
        count = None if whole else run[2] - at
        factor, offset = (factors + run[1] + at).load(_LANES, count, True), run[0] + at
        return [(x + offset).load(_LANES, count, True) * factor for x in pixels]

    def measuring(whole: bool) -> Any:
        return traced(
            lambda sizes, pixels, factors, run, at: tuple(
                map(measure.added, sizes, inputs(pixels, factors, run, at, whole))
            )
        )

    def rounding(whole: bool) -> Any:
        @traced
        def write(grids: Any, out: Any, pixels: Any, factors: Any, run: Any, at: Vector) -> None:
            place = run[3] + at
            for x, (inverse, zero), words in zip(
                inputs(pixels, factors, run, at, whole), grids, out
            ):
                values = (x * inverse + zero).bits_as(INDEX).cast(narrow)
                (Pointer.at(words.address(), narrow) + place).store(values)

        return write

    @traced
    def settle(sizes: Any, least_spread: Vector, head: Pointer) -> Any:
        step, zero, fits = measure.grid(sizes, least_spread, INSTRUCTIONS[variant.instruction][1])
        is_used = fits & (step > 0)
        (head + _SCALE).store(where(is_used, step, 0))
        (head + _ZERO).store(zero)
        (head + _IN_FLOATS).store(where(fits, step.filled(0), 1))
        (head + _INVERSE).store(where(is_used, 1 / step, 0))
        return tuple(
            (
                splat(head[_INVERSE + r], FLOAT, _LANES),
                splat(head[_ZERO + r] + _MAGIC if variant.bits == 8 else _MAGIC, FLOAT, _LANES),
            )
            for r in range(rows)
        )

    (measure_whole, measure_rest), (round_whole, round_rest) = (
        (make(True), make(False)) for make in (measuring, rounding)
    )

    @inline
    def pack(m: Any, a: Any, group: int, number: int, count: int) -> None:
        p = m.packing
        factors = p.factors + group * p.group
        for top in range(0, count, rows):
            pixels, out, sizes = pixels_at(m, a, top), tile_at(m, a, top), nothing()
            for i in range(p.passes[number], p.passes[number + 1]):
                run, at = p.chunks + i * CHUNK_WORDS, 0
                while at + _LANES <= run[2]:
                    sizes, at = measure_whole(sizes, pixels, factors, run, at), at + _LANES
                if at < run[2]:
                    sizes = measure_rest(sizes, pixels, factors, run, at)
            grids = settle(sizes, p.least_spreads[group], out[-1])
            for i in range(p.passes[number], p.passes[number + 1]):
                run, at = p.chunks + i * CHUNK_WORDS, 0
                while at + _LANES <= run[2]:
                    round_whole(grids, out, pixels, factors, run, at)
                    at += _LANES
                if at < run[2]:
                    round_rest(grids, out, pixels, factors, run, at)
            if is_paired:
                last = p.chunks + (p.passes[number + 1] - 1) * CHUNK_WORDS
                _pad(out, (last[2] + last[3] + 1) // 2)
        if is_paired:  # later, since a load would wait for the narrower stores that it spans
            for top in range(0, count, rows):
                total_pairs(tile_at(m, a, top), 3 * (m.starts[number + 1] - m.starts[number]))

    return pack


@traced
def _pad(packed: Any, words: Vector) -> None:
    for pixel in packed[:-1]:
        (pixel + words).store(splat(0, FLOAT, PAIRED_SLACK))


def _pair_totaller(variant: Variant) -> Any:
    """Numba code that sums the products of each step's first two words, for a tile's pixels."""
    add, stride = INSTRUCTIONS[variant.instruction][0], _LANES - _LANES % 3
    zeros = traced(lambda: (splat(0, FLOAT, _LANES),) * variant.rows)

    @traced
    def added(totals: Any, packed: Any, at: Vector) -> Any:
        pairs = ([(pixel + at + i).load(_LANES) for i in (0, 1)] for pixel in packed)
        return tuple(add(total, *pair) for total, pair in zip(totals, pairs))

    @traced
    def store(totals: Any, packed: Any) -> None:
        lanes = lane_numbers(_LANES)
        is_first = reduce(or_, (lanes.equals(i) for i in range(0, stride, 3)))
        own = [where(is_first, total.bits_as(INDEX), 0) for total in totals]
        (packed[-1] + _ZERO).store(_across(Vector.__add__, own).bits_as(FLOAT))

    @inline
    def total_pairs(packed: Any, words: int) -> None:
        totals = zeros()
        for at in range(0, words, stride):
            totals = added(totals, packed, at)
        store(totals, packed)

    return total_pairs


def paired_step(add: Callable[..., Vector], sums: Any, packed: Any, k: Vector, b: Pointer) -> Any:
    """Three words in two multiplications: (a0 + b1)(a1 + b0) + a2 b2."""
    sums, width = list(sums), len(sums[0]) * _LANES
    weights = [
        [(b + (t * width + c)).load(_LANES) for t in range(3)] for c in range(0, width, _LANES)
    ]

    def word(r: int, t: int) -> Vector:
        return splat((packed[r] + k)[t], FLOAT, _LANES)

    def plus(x: Vector, y: Vector) -> Vector:
        halves = builder.get().add(_parts(x, "i2"), _parts(y, "i2"))
        return x.with_value(builder.get().bitcast(halves, x.value.type))

    for r in range(len(sums) + _LAG):
        if r < len(sums):
            a0, a1 = word(r, 0), word(r, 1)
            sums[r] = [add(y, plus(a0, w[1]), plus(a1, w[0])) for y, w in zip(sums[r], weights)]
        if r >= _LAG:
            a2 = word(r - _LAG, 2)
            sums[r - _LAG] = [add(y, a2, w[2]) for y, w in zip(sums[r - _LAG], weights)]
    return sums


def settled(variant: Variant, sums: Any, packed: Any, trailer: Pointer) -> Any:
    """Finish a pass: take out what zero points or pairs added to the sums, and undo the scaling."""
    width = len(sums[0]) * _LANES
    scales, totals = (
        [(trailer + (start + column)).load(_LANES) for column in range(0, width, _LANES)]
        for start in (0, width)
    )

    def real(y: Vector, total: Vector, head: Pointer) -> Vector:
        y = y.bits_as(INDEX)
        if variant.is_paired:
            y = y - total.bits_as(INDEX) - head[_ZERO].bits_as(INDEX)
        y = y.cast(FLOAT)
        return (y - total * head[_ZERO] if variant.bits == 8 else y) * head[_SCALE]

    return tuple(
        tuple(
            real(y, total, packed[-1] + r) * scale for y, scale, total in zip(row, scales, totals)
        )
        for r, row in enumerate(sums)
    )


@traced
def all_rounded(packed: Any) -> Vector:
    """1 if no pixel of a tile is left to `in_floats`, else 0."""
    return every((packed[-1] + _IN_FLOATS).load(_SLOTS).equals(0)).cast(INDEX)


@cache
def in_floats(variant: Variant, width: int) -> Any:
    """Numba code that multiplies the pixels of a tile that could not be rounded. Others get 0."""
    bits, terms, rows, step_words = variant.bits, variant.terms, variant.rows, variant.words
    columns = range(0, width, _LANES)
    zeros = traced(lambda: (splat(0, FLOAT, _LANES),) * len(columns))

    @traced
    def added(sums: Any, x: Vector, b: Pointer, term: Vector) -> Any:
        b += (term >> (terms.bit_length() - 1)) * width
        shift = 32 - bits - (term & (terms - 1)) * bits
        words = ((b + column).load(_LANES).bits_as(INDEX) for column in columns)
        return tuple((w << shift >> (32 - bits)).cast(FLOAT) * x + y for w, y in zip(words, sums))

    @traced
    def write(out: Pointer, sums: Any, scales: Pointer) -> None:
        for column, y in zip(columns, sums):
            (out + column).store(y * (scales + column).load(_LANES))

    @inline
    def multiply(m: Any, a: Any, group: int, number: int, top: int, packed: Any, b: Any) -> None:
        p, scales = m.packing, b + (m.starts[number + 1] - m.starts[number]) * step_words * width
        for r in range(rows):
            sums, x = zeros(), a + m.places[(top + r) * PLACES]
            for i in range(
                p.passes[number], p.passes[number + 1] if packed[-1][_IN_FLOATS + r] else 0
            ):
                run = p.chunks + i * CHUNK_WORDS
                for at in range(run[2]):
                    value = x[run[0] + at] * p.factors[group * p.group + run[1] + at]
                    if value != 0:
                        sums = added(sums, value, b, run[3] + at)
            write(p.spare + r * width, sums, scales)

    return multiply
