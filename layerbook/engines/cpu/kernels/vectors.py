"""Explicit SIMD: Python objects whose arithmetic emits LLVM vector instructions.

Code that uses them runs while a kernel is compiled, so its loops unroll and its `if`s cost nothing
at run time. `bridge.traced` lets Numba code call it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.ops.graph import HALF, INDEX, DType
from layerbook.ops.types import BOOL

I32 = ir.IntType(32)
Operand: TypeAlias = "Vector | float"

builder: ContextVar[Any] = ContextVar("builder")


def llvm_type(dtype: DType, lanes: int = 0) -> Any:
    """Float16 is carried as its bits, since few processors can do more than convert it."""
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    element = floats.get(dtype.name) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.get().module, signature, name)
    return builder.get().call(function, arguments)


def _arithmetic(real: str, whole: str, swap: bool = False) -> Callable[[Vector, Any], Vector]:
    def apply(self: Vector, other: Operand) -> Vector:
        a, b = _matched(other, self) if swap else _matched(self, other)
        if a.dtype.kind == "f":  # "contract" lets a * b + c be one instruction, and nothing more
            return a.with_value(getattr(builder.get(), real)(a.value, b.value, flags=["contract"]))
        return a.with_value(getattr(builder.get(), whole)(a.value, b.value))

    return apply


def _comparison(symbol: str) -> Callable[[Vector, Any], Vector]:
    def apply(self: Vector, other: Operand) -> Vector:
        a, b = _matched(self, other)
        compare = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Vector(getattr(builder.get(), compare)(symbol, a.value, b.value), BOOL, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """`lanes` numbers, which LLVM spreads over as many registers as it takes; 0 is a scalar."""

    value: Any
    dtype: DType
    lanes: int = 0

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swap=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lshift__ = _arithmetic("", "shl")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ["<", "<=", ">", ">=", "=="])

    def __rshift__(self, other: Operand) -> Vector:
        return _arithmetic("", "ashr" if self.dtype.kind == "i" else "lshr")(self, other)

    def __neg__(self) -> Vector:
        return self.with_value(builder.get().fneg(self.value)) if self.is_float else 0 - self

    def __invert__(self) -> Vector:
        return self ^ 1

    def __abs__(self) -> Vector:
        return self.llvm_call("fabs") if self.is_float else where(self < 0, -self, self)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def is_nan(self) -> Vector:
        return Vector(builder.get().fcmp_unordered("uno", self.value, self.value), BOOL, self.lanes)

    def with_value(self, value: Any) -> Vector:
        return Vector(value, self.dtype, self.lanes)

    def filled(self, number: Operand) -> Vector:
        """A vector like this one, with a number in every lane."""
        return splat(number, self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How LLVM's intrinsics name this type."""
        return f"v{self.lanes}{llvm_type(self.dtype).intrinsic_name}"

    def llvm_call(self, intrinsic: str, *others: Vector) -> Vector:
        values = (each.value for each in (self, *others))
        return self.with_value(call(f"llvm.{intrinsic}.{self.suffix}", self.value.type, *values))

    def bits_as(self, dtype: DType) -> Vector:
        value = builder.get().bitcast(self.value, llvm_type(dtype, self.lanes))
        return Vector(value, dtype, self.lanes)

    def cast(self, dtype: DType) -> Vector:
        emit, old, wanted = builder.get(), self.dtype, llvm_type(dtype, self.lanes)
        if old == dtype:
            return self
        if HALF in (old, dtype):
            return self._cast_half(dtype)
        wider = dtype.itemsize > old.itemsize or old == BOOL
        if old.kind == "f":
            name = {"f": "fpext" if wider else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = ("sext" if old.kind == "i" else "zext") if wider else "trunc"
        return Vector(getattr(emit, name)(self.value, wanted), dtype, self.lanes)

    def _cast_half(self, dtype: DType) -> Vector:
        emit, single = builder.get(), np.dtype("float32")
        half = ir.VectorType(ir.HalfType(), self.lanes)
        if self.dtype == HALF:
            wide = emit.fpext(emit.bitcast(self.value, half), llvm_type(single, self.lanes))
            return Vector(wide, single, self.lanes).cast(dtype)
        narrow = emit.fptrunc(self.cast(single).value, half)
        return Vector(emit.bitcast(narrow, llvm_type(HALF, self.lanes)), HALF, self.lanes)

    def shuffled(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The given lanes of this vector followed by `other`."""
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        value = builder.get().shuffle_vector(self.value, (other or self).value, order)
        return Vector(value, self.dtype, len(lanes))

    def lane(self, i: int) -> Vector:
        return Vector(builder.get().extract_element(self.value, I32(i)), self.dtype)


def splat(number: Operand, dtype: DType, lanes: int) -> Vector:
    if not isinstance(number, Vector):
        element = llvm_type(dtype)(
            float(number) if dtype.kind == "f" and dtype != HALF else int(number)
        )
        return Vector(
            llvm_type(dtype, lanes)([element] * lanes) if lanes else element, dtype, lanes
        )
    number = number.cast(dtype)
    if number.lanes == lanes:
        return number
    one = builder.get().insert_element(llvm_type(dtype, 1)(ir.Undefined), number.value, I32(0))
    return Vector(one, dtype, 1).shuffled([0] * lanes)


def gathered(scalars: Sequence[Vector]) -> Vector:
    value = llvm_type(scalars[0].dtype, len(scalars))(ir.Undefined)
    for i, scalar in enumerate(scalars):
        value = builder.get().insert_element(value, scalar.value, I32(i))
    return Vector(value, scalars[0].dtype, len(scalars))


def concatenated(vectors: Sequence[Vector]) -> Vector:
    """Join vectors into one wide one, so that LLVM interleaves their instructions.

    A long expression needs that: the out-of-order window is too small to overlap separate copies.
    """
    while len(vectors) > 1:
        both = range(2 * vectors[0].lanes)  # LLVM is good only with powers of two
        vectors = [a.shuffled(both, b) for a, b in zip_longest(vectors[::2], vectors[1::2])]
    return vectors[0]


def split(vector: Vector, lanes: int) -> list[Vector]:
    return [vector.shuffled(range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


def lane_numbers(lanes: int) -> Vector:
    return Vector(llvm_type(INDEX, lanes)(list(range(lanes))), INDEX, lanes)


def first_lanes(count: Operand, lanes: int) -> Vector:
    """A mask of the first `count` lanes, or of all. `count` is not negative."""
    count = splat(count, WORD, 0)
    count = where(count < lanes, count, lanes)
    if not target.AVX512 or lanes > 32:
        return lane_numbers(lanes) < count
    emit = builder.get()  # build the mask on the otherwise idle scalar units
    bits = emit.trunc(((count.filled(1) << count) - 1).value, ir.IntType(lanes))
    return Vector(emit.bitcast(bits, llvm_type(BOOL, lanes)), BOOL, lanes)


def _matched(a: Operand, b: Operand) -> tuple[Vector, Vector]:
    """Convert both to the type and lane count of the one with more lanes, or else the first."""
    like = max((x for x in (a, b) if isinstance(x, Vector)), key=lambda x: x.lanes)
    return like.filled(a), like.filled(b)


def where(condition: Vector, a: Operand, b: Operand) -> Vector:
    a, b = _matched(a, b)
    if condition.lanes > a.lanes:
        a, b = (splat(x, a.dtype, condition.lanes) for x in (a, b))
    return a.with_value(builder.get().select(condition.value, a.value, b.value))


def permuted(low: Vector, high: Vector, order: Vector) -> Vector:
    """concat(low, high)[order], lane by lane. An index out of range gives an arbitrary lane."""
    emit, lanes, wide = builder.get(), low.lanes, low.dtype.itemsize == 8
    if target.AVX512:
        name = f"llvm.x86.avx512.vpermi2var.{'pd' if wide else 'ps'}.512"
        order = order.cast(WORD) if wide else order
        return low.with_value(call(name, low.value.type, low.value, order.value, high.value))
    if not target.AVX2:
        both, order = concatenated([low, high]).value, order & (2 * lanes - 1)
        picked = (emit.extract_element(both, order.lane(i).value) for i in range(lanes))
        return gathered([Vector(value, low.dtype) for value in picked])
    # AVX2 permutes only 32-bit lanes by a variable, so it moves doubles as pairs.
    parts = (order * 2).shuffled([0, 4, 1, 5, 2, 6, 3, 7], order * 2 + 1) if wide else order
    singles = ir.VectorType(ir.FloatType(), 8)

    def from_one(source: Vector) -> Vector:
        bits = emit.bitcast(source.value, singles)
        moved = call("llvm.x86.avx2.permps", singles, bits, parts.value)
        return source.with_value(emit.bitcast(moved, source.value.type))

    return where(order < lanes, from_one(low), from_one(high))


def folded(step: Callable[[Vector, Vector], Vector], vector: Vector) -> Vector:
    """Horizontal reduction of a vector to a scalar."""
    return folded_to(1, step, vector).lane(0)


def folded_to(count: int, step: Callable[[Vector, Vector], Vector], vector: Vector) -> Vector:
    """Horizontal reduction of `count` concatenated vectors, to one lane each."""
    while (each := vector.lanes // count) > 1:
        low = [i for i in range(vector.lanes) if i % each < each // 2]
        vector = step(vector.shuffled(low), vector.shuffled([i + each // 2 for i in low]))
    return vector


def every(mask: Vector) -> Vector:
    return Vector(call(f"llvm.vector.reduce.and.{mask.suffix}", ir.IntType(1), mask.value), BOOL)


def how_many(mask: Vector) -> Vector:
    emit = builder.get()
    bits = emit.ctpop(emit.bitcast(mask.value, ir.IntType(mask.lanes)))
    return Vector(emit.zext(bits, llvm_type(WORD)), WORD)


def branch(
    condition: Vector, then: Callable[[], Any], otherwise: Callable[[], Any], likely: bool = True
) -> Any:
    """A run-time `if`. Both arms return a vector, or both return None."""
    emit, arms = builder.get(), []
    with emit.if_else(condition.value, likely=likely) as blocks:
        for block, arm in zip(blocks, (then, otherwise)):
            with block:
                arms.append((arm(), emit.block))
    if arms[0][0] is None:
        return None
    merged = emit.phi(arms[0][0].value.type)
    for vector, block in arms:
        merged.add_incoming(vector.value, block)
    return arms[0][0].with_value(merged)


def when(condition: Vector, then: Callable[[], None], likely: bool = True) -> None:
    branch(condition, then, lambda: None, likely)
