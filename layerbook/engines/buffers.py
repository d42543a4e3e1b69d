"""Memory planning: allocations (blocks), strided views of them, and their offsets in an arena."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from layerbook.ops.graph import Array, DType, Shape
from layerbook.ops.movement import with_length

ALIGNMENT = 64
# The base address that a block's offset is relative to: address 0, or the arena (the working memory
# of one call). Engines number their other bases from 2.
ABSOLUTE, ARENA = 0, 1
_FIRST = attrgetter("first")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def address(array: Array) -> int:
    try:  # several times quicker than `array.ctypes`, and a plan takes hundreds
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, strided or empty
        return array.ctypes.data


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    size = prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -address(raw) % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass(eq=False, slots=True)
class Block:
    """An allocation, with the first and last steps of the plan that use it."""

    size: int
    base: int = ARENA
    offset: int = 0
    first: int = -1
    last: int = -1
    owner: Any = None  # keeps a constant alive


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slow to make
class Buffer:
    """A strided view of a block. `start` and the strides count elements, not bytes."""

    block: Block
    dtype: DType
    shape: Shape
    strides: Shape
    start: int = 0

    @classmethod
    def new(cls, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Buffer:
        """A dense buffer in the arena. `order` lists its axes from outermost to innermost."""
        return cls(Block(prod(shape) * dtype.itemsize), dtype, shape, dense(shape, order))

    @classmethod
    def of(cls, array: Array, owner: object = None) -> Buffer:
        """A view of a NumPy array's memory. `owner`, if given, is kept alive instead of it."""
        block = Block(array.nbytes, ABSOLUTE, address(array), -1, -1, owner or array)
        return cls(block, array.dtype, array.shape, dense(array.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def offset(self) -> int:
        """In bytes from the block's base."""
        return self.block.offset + self.start * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Size-1 and broadcast axes keep their position."""
        real = [i for i, n in enumerate(self.shape) if n > 1 and self.strides[i]]
        ranked = iter(sorted(real, key=lambda i: -abs(self.strides[i])))
        return [next(ranked) if i in real else i for i in range(len(self.shape))]

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = 1
        for axis in reversed(range(len(self.shape)) if order is None else order):
            if self.shape[axis] != 1:
                if self.strides[axis] != wanted:
                    return False
                wanted *= self.shape[axis] or 1
        return True

    def is_adjacent(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def transposed(self, axes: Sequence[int]) -> Buffer:
        shape = tuple(map(self.shape.__getitem__, axes))
        strides = tuple(map(self.strides.__getitem__, axes))
        return Buffer(self.block, self.dtype, shape, strides, self.start)

    def sliced(self, axis: int, positions: range) -> Buffer:
        shape = with_length(self.shape, axis, len(positions))
        strides = with_length(self.strides, axis, self.strides[axis] * positions.step)
        start = self.start + self.strides[axis] * positions.start
        return Buffer(self.block, self.dtype, shape, strides, start)

    def at(self, axis: int, position: int) -> Buffer:
        """One position of an axis, without that axis."""
        shape, strides = ((*each[:axis], *each[axis + 1 :]) for each in (self.shape, self.strides))
        return Buffer(
            self.block, self.dtype, shape, strides, self.start + self.strides[axis] * position
        )

    def broadcast(self, shape: Shape) -> Buffer:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        strides = (*[0] * (len(shape) - len(own)), *own)
        return Buffer(self.block, self.dtype, shape, strides, self.start)

    def reshaped(self, shape: Shape) -> Buffer | None:
        """The same elements in another shape, or None if these strides would need a copy."""
        if not self.size:
            return replace(self, shape=shape, strides=dense(shape))
        runs = merged([(n, (stride,)) for n, stride in zip(self.shape, self.strides)])
        strides, left, stride = [], 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, (stride,) = runs.pop()
            if left % n:
                return None
            strides.append(stride)
            left, stride = left // n, stride * n
        return Buffer(self.block, self.dtype, shape, tuple(reversed(strides)), self.start)


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    return _dense(shape, None if order is None else tuple(order))


@lru_cache(1024)
def _dense(shape: Shape, order: Shape | None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * (shape[axis] or 1)
    return tuple(strides)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


Loop = tuple[int, Shape]  # a trip count, and each array's stride along the loop


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """Coalesce loops: the fewest nested loops that visit the same elements in the same order."""
    result: list[Loop] = []
    for length, strides in loops:
        if length == 1:
            continue
        if result and result[-1][1] == tuple(length * stride for stride in strides):
            length *= result.pop()[0]
        result.append((length, strides))
    return result


def arrange(blocks: Iterable[Block], alignment: int = ALIGNMENT) -> int:
    """Assign offsets so that blocks that are live together never overlap. Returns the size."""
    live: list[tuple[int, int, int]] = []  # (start, stop, last step), sorted by start
    total = 0
    for block in sorted(blocks, key=lambda block: (block.first, -block.size)):
        live = [entry for entry in live if entry[2] >= block.first]
        size, block.offset = round_up(block.size, alignment), 0
        for start, stop, _ in live:  # first fit: low addresses are likeliest to be cached
            if start - block.offset >= size:
                break
            block.offset = stop
        bisect.insort(live, (block.offset, block.offset + size, block.last))
        total = max(total, block.offset + size)
    return total


def arrange_centred(blocks: Iterable[Block]) -> int:
    """Like `arrange`, but blocks that reuse the same memory are aligned at their midpoints.

    Two threads each write half of a block. With a common midpoint, each thread keeps writing to the
    cache lines that it already owns.
    """
    slots: list[list[Block]] = []  # the blocks that share each region, in order of use
    for block in sorted(blocks, key=lambda block: -block.size):
        for slot in slots:
            i = bisect.bisect(slot, block.first, key=_FIRST)
            if (not i or slot[i - 1].last < block.first) and (
                i == len(slot) or block.last < slot[i].first
            ):
                slot.insert(i, block)
                break
        else:
            slots.append([block])
    total = 0
    for slot in slots:
        halves = [round_up(block.size, 2 * ALIGNMENT) // 2 for block in slot]
        middle = total + max(halves)
        for block, half in zip(slot, halves):
            block.offset = middle - half
        total = middle + max(halves)
    return total


def largest_order(views: Iterable[Buffer], shape: Shape) -> list[int]:
    """The axis order of the largest view. Ties go to channels-last, as convolutions write."""

    wide = [x.broadcast(shape) for x in views]
    sizes = [prod(compress(shape, x.strides)) for x in wide]
    largest = (x.order for x, size in zip(wide, sizes) if size == max(sizes))
    return max(largest, default=list(range(len(shape))))
