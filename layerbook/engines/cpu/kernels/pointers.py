"""Typed pointers for traced code: vector loads, stores, gathers and prefetches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.kernels.vectors import (
    I32,
    Operand,
    Vector,
    branch,
    builder,
    call,
    first_lanes,
    gathered,
    llvm_type,
    permuted,
    splat,
    where,
)
from layerbook.ops.graph import DType


@dataclass(frozen=True, eq=False)
class Pointer:
    value: Any
    dtype: DType

    @classmethod
    def at(cls, address: Vector, dtype: DType) -> Pointer:
        return cls(builder.get().inttoptr(address.value, llvm_type(dtype).as_pointer()), dtype)

    def address(self) -> Vector:
        return Vector(builder.get().ptrtoint(self.value, llvm_type(WORD)), WORD)

    def __add__(self, elements: Operand) -> Pointer:
        return Pointer(builder.get().gep(self.value, [splat(elements, WORD, 0).value]), self.dtype)

    def __sub__(self, other: Pointer) -> Vector:
        return (self.address() - other.address()) >> (self.dtype.itemsize.bit_length() - 1)

    def __getitem__(self, index: Operand) -> Vector:
        return Vector(builder.get().load((self + index).value, align=1), self.dtype)

    def __setitem__(self, index: Operand, number: Operand) -> None:
        builder.get().store(splat(number, self.dtype, 0).value, (self + index).value, align=1)

    def unless(self, condition: Vector, other: Pointer) -> Pointer:
        return Pointer(builder.get().select(condition.value, other.value, self.value), self.dtype)

    def _to(self, lanes: int) -> Any:
        return builder.get().bitcast(self.value, llvm_type(self.dtype, lanes).as_pointer())

    def load(self, lanes: int, count: Operand | None = None, short: bool = False) -> Vector:
        """A vector load. With `count`, a masked load of that many elements; other lanes are 0."""
        if count is None:
            return Vector(builder.get().load(self._to(lanes), align=1), self.dtype, lanes)
        zero = splat(0, self.dtype, lanes)

        def masked() -> Vector:
            arguments = self._to(lanes), I32(1), first_lanes(count, lanes).value, zero.value
            return zero.with_value(
                call(f"llvm.masked.load.{zero.suffix}.p0", zero.value.type, *arguments)
            )

        return _whole_or_masked(count, zero, short, lambda: self.load(lanes), masked)  # type: ignore[no-any-return]

    def load_pair(self, lanes: int, end: Pointer) -> tuple[Vector, Vector]:
        """Two vectors in a row, with zeros for whatever lies at or past `end`."""
        left, right = (x.load(lanes, where(end - x < 0, 0, end - x)) for x in (self, self + lanes))
        return left, right

    def store(self, vector: Vector, count: Operand | None = None, short: bool = False) -> None:
        if count is None:
            builder.get().store(vector.value, self._to(vector.lanes), align=1)
            return

        def masked() -> None:
            mask = first_lanes(count, vector.lanes).value
            arguments = vector.value, self._to(vector.lanes), I32(1), mask
            call(f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), *arguments)

        _whole_or_masked(count, vector, short, lambda: self.store(vector), masked)

    def stream(self, vector: Vector) -> None:
        """A non-temporal store. The address must be aligned to the vector's size."""
        emit, size = builder.get(), vector.lanes * vector.dtype.itemsize
        store = emit.store(vector.value, self._to(vector.lanes), align=size)
        store.set_metadata("nontemporal", emit.module.add_metadata([I32(1)]))

    def gather(self, offsets: Vector) -> Vector:
        # Lane by lane: no slower than the gather instructions, and the same on every processor.
        return gathered([self[offsets.lane(i)] for i in range(offsets.lanes)])

    def permute(self, offsets: Vector) -> Vector:
        """`gather` for offsets below twice the lanes. It may read all of that span."""
        lanes = offsets.lanes
        return permuted(self.load(lanes), (self + lanes).load(lanes), offsets)

    def prefetch(self, nearest: bool = False) -> None:
        """Prefetch into L2, or into L1 if `nearest`. The address need not be valid."""
        pointer = builder.get().bitcast(self.value, ir.IntType(8).as_pointer())
        call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2 + nearest), I32(1))


def _whole_or_masked(count: Operand, like: Vector, short: bool, whole: Any, masked: Any) -> Any:
    """Branch to a full or a masked access. `short` hints that the masked one is usual."""
    if short and target.AVX512:
        return masked()
    # Even where a mask is free, AMD's prefetcher ignores masked loads: 4 times slower from memory.
    return branch(splat(count, WORD, 0) >= like.lanes, whole, masked)
