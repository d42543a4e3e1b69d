"""The inner loop of the integer GEMMs. `cpu.integers` explains the method and packs the weights.

A packed tile is a header, with each pixel's scale, zero point and flag, and then the pixels' words.
Words and sums are carried as floats, so that one kernel serves every variant.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import (
    CHUNK_WORDS,
    INPUT_NORM,
    PACKED_HEAD,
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
    llvm_type,
    splat,
    where,
)
from layerbook.engines.cpu.variants import Variant
from layerbook.ops.graph import BITS, FLOAT, INDEX

_LANES, _ROWS, _SLOTS = target.lanes(FLOAT), target.TILE_ROWS, 8
_SCALE, _ZERO, _IN_FLOATS, _INVERSE = range(0, PACKED_HEAD, _SLOTS)  # offsets in a tile's header
_MAGIC = 1.5 * 2**23  # adding it rounds to a whole number, which the low bits then hold


def _vnni(name: str) -> Callable[[Vector, Vector, Vector], Vector]:
    def apply(total: Vector, a: Vector, b: Vector) -> Vector:
        # As assembly, since LLVM's releases name these intrinsics differently.
        text, r = (name, "v") if target.AVX512 else (f"{{vex}} {name}", "x")
        signature = ir.FunctionType(total.value.type, [total.value.type] * 3)
        operands = [a.value, b.value, total.value]
        code = builder.get().asm(
            signature, f"{text} $2, $1, $0", f"={r},{r},{r},0", operands, False
        )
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
    return folded_to(_SLOTS, step, concatenated([*rows, *rows[: _SLOTS - _ROWS]]))


class _Norms:
    """Measures a pixel for int16."""

    first = FLOAT, FLOAT

    @staticmethod
    def added(sizes: Any, x: Vector) -> Any:
        return x * x + sizes[0], abs(x) + sizes[1]

    @staticmethod
    def grid(sizes: Any, least_spread: Vector, _: int) -> tuple[Vector, Vector, Vector]:
        """Each pixel's step and zero point, and whether it can be rounded to those."""
        squares, total = (_across(Vector.__add__, each) for each in zip(*sizes))
        norm = squares.llvm_call("sqrt")
        is_spread = total * SPREAD_UNIT >= norm * least_spread
        fits = (squares > 1e-30) & (squares < 1e37) & is_spread
        return norm * (1 / INPUT_NORM), norm.filled(0), fits | total.equals(0)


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


def tile(m: Any, a: Pointer, top: Vector) -> tuple[Pointer, ...]:
    """The words of each of a tile's pixels, and then its header."""
    head: Pointer = m.packing.packed + top * (m.packing.pitch + _SLOTS)
    return *(head + m.packing.pitch * r + PACKED_HEAD for r in range(_ROWS)), head


@cache
def packer(variant: Variant) -> Any:
    """Numba code that packs one pass of a block's pixels."""
    measure: Any = _Norms if variant.bits == 16 else _Ranges
    narrow, tile_at = np.dtype(f"i{variant.bits // 8}"), traced(tile)
    nothing = traced(lambda: (tuple(splat(0, dtype, _LANES) for dtype in measure.first),) * _ROWS)
    pixels_at = traced(
        lambda m, a, top: tuple(a + m.places[(top + r) * PLACES] for r in range(_ROWS))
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
            for r in range(_ROWS)
        )

    (measure_whole, measure_rest), (round_whole, round_rest) = (
        (make(True), make(False)) for make in (measuring, rounding)
    )

    @inline
    def pack(m: Any, a: Any, group: int, number: int, count: int) -> None:
        p = m.packing
        factors = p.factors + group * p.group
        for top in range(0, count, _ROWS):
            pixels, out, sizes = pixels_at(m, a, top), tile_at(m, a, top), nothing()
            for i in range(p.passes[number], p.passes[number + 1]):
                run, at = p.chunks + i * CHUNK_WORDS, 0
                while at + _LANES <= run[2]:
                    sizes, at = measure_whole(sizes, pixels, factors, run, at), at + _LANES
                if at < run[2]:
                    sizes = measure_rest(sizes, pixels, factors, run, at)
            grids = settle(sizes, p.least_spreads[group], out[_ROWS])
            for i in range(p.passes[number], p.passes[number + 1]):
                run, at = p.chunks + i * CHUNK_WORDS, 0
                while at + _LANES <= run[2]:
                    round_whole(grids, out, pixels, factors, run, at)
                    at += _LANES
                if at < run[2]:
                    round_rest(grids, out, pixels, factors, run, at)

    return pack


def settled(variant: Variant, sums: Any, packed: Any, trailer: Pointer) -> Any:
    """Finish a pass: take the zero points out of the sums, and undo the scaling."""
    width = len(sums[0]) * _LANES
    scales, totals = (
        [(trailer + (start + column)).load(_LANES) for column in range(0, width, _LANES)]
        for start in (0, width)
    )

    def real(y: Vector, total: Vector, head: Pointer) -> Vector:
        y = y.bits_as(INDEX).cast(FLOAT)
        return (y - total * head[_ZERO] if variant.bits == 8 else y) * head[_SCALE]

    return tuple(
        tuple(
            real(y, total, packed[_ROWS] + r) * scale
            for y, scale, total in zip(row, scales, totals)
        )
        for r, row in enumerate(sums)
    )


@traced
def all_rounded(packed: Any) -> Vector:
    """1 if no pixel of a tile is left to `in_floats`, else 0."""
    return every((packed[_ROWS] + _IN_FLOATS).load(_SLOTS).equals(0)).cast(INDEX)


@cache
def in_floats(variant: Variant, width: int) -> Any:
    """Numba code that multiplies the pixels of a tile that could not be rounded. Others get 0."""
    bits, terms = variant.bits, variant.terms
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
        p, scales = m.packing, b + (m.starts[number + 1] - m.starts[number]) * width
        for r in range(_ROWS):
            sums, x = zeros(), a + m.places[(top + r) * PLACES]
            for i in range(
                p.passes[number], p.passes[number + 1] if packed[_ROWS][_IN_FLOATS + r] else 0
            ):
                run = p.chunks + i * CHUNK_WORDS
                for at in range(run[2]):
                    value = x[run[0] + at] * p.factors[group * p.group + run[1] + at]
                    if value != 0:
                        sums = added(sums, value, b, run[3] + at)
            write(p.spare + r * width, sums, scales)

    return multiply
