"""Memory as a planner sees it: blocks, strided views of them, and their places in an arena."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from layerbook.ops.graph import Array, DType, Shape
from layerbook.ops.movement import with_length

ALIGNMENT = 64
# What a block's offset counts from: address 0, a call's arena, or bases of an engine's own.
ABSOLUTE, ARENA = 0, 1


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    size = prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass(eq=False)
class Block:
    """A stretch of memory, and the steps between which it is in use."""

    size: int
    base: int = ARENA
    offset: int = 0
    first: int = -1
    last: int = -1
    owner: Any = None  # keeps a constant alive


@dataclass(frozen=True)
class Buffer:
    """A view of a block. `start` and the strides count elements."""

    block: Block
    dtype: DType
    shape: Shape
    strides: Shape
    start: int = 0

    @classmethod
    def new(cls, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Buffer:
        """In the arena, with its axes in this order from outermost to innermost."""
        return cls(Block(prod(shape) * dtype.itemsize), dtype, shape, dense(shape, order))

    @classmethod
    def of(cls, array: Array, owner: object = None) -> Buffer:
        """The array's memory. An `owner` is kept alive in its place, and must hold it."""
        block = Block(array.nbytes, ABSOLUTE, array.ctypes.data, owner=owner or array)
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
        """The axes from outermost to innermost. Those that take no room stay where they are."""
        real = [i for i, n in enumerate(self.shape) if n > 1 and self.strides[i]]
        ranked = iter(sorted(real, key=lambda i: -abs(self.strides[i])))
        return [next(ranked) if i in real else i for i in range(len(self.shape))]

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense(self.shape, order)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    def is_adjacent(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def transposed(self, axes: Sequence[int]) -> Buffer:
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, positions: range) -> Buffer:
        shape = with_length(self.shape, axis, len(positions))
        strides = with_length(self.strides, axis, self.strides[axis] * positions.step)
        start = self.start + self.strides[axis] * positions.start
        return Buffer(self.block, self.dtype, shape, strides, start)

    def broadcast(self, shape: Shape) -> Buffer:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: Shape) -> Buffer | None:
        """None if that takes a copy."""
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
        return replace(self, shape=shape, strides=tuple(reversed(strides)))


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


Loop = tuple[int, Shape]  # a length, and each array's stride


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """The fewest nested loops that visit the same cells in the same order."""
    result: list[Loop] = []
    for length, strides in loops:
        if length == 1:
            continue
        if result and result[-1][1] == tuple(length * stride for stride in strides):
            length *= result.pop()[0]
        result.append((length, strides))
    return result


def arrange(blocks: Iterable[Block]) -> int:
    """Give blocks offsets such that none in use together overlap, and return the total size."""
    live: list[tuple[int, int, int]] = []  # start, stop and last step, by start
    total = 0
    for block in sorted(blocks, key=lambda block: (block.first, -block.size)):
        live = [entry for entry in live if entry[2] >= block.first]
        size, block.offset = round_up(block.size, ALIGNMENT), 0
        for start, stop, _ in live:  # the lowest gap that fits, which is likeliest to be cached
            if start - block.offset >= size:
                break
            block.offset = stop
        bisect.insort(live, (block.offset, block.offset + size, block.last))
        total = max(total, block.offset + size)
    return total


def arrange_centred(blocks: Iterable[Block]) -> int:
    """Like `arrange`, but blocks that share memory also share their midpoint.

    Threads take a block's halves, so each then goes on writing to lines that its own cache holds.
    """
    slots: list[list[Block]] = []  # each in order of use
    for block in sorted(blocks, key=lambda block: -block.size):
        for slot in slots:
            i = bisect.bisect(slot, block.first, key=lambda other: other.first)
            if all(
                o.last < block.first or block.last < o.first for o in slot[max(i - 1, 0) : i + 1]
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
    """The order in memory of the largest of these. A tie goes to bands last, as convolutions do."""

    def rank(x: Buffer) -> tuple[int, list[int]]:
        return prod(n for n, stride in zip(x.shape, x.strides) if stride), x.order

    ranks = (rank(x.broadcast(shape)) for x in views)
    return max(ranks, default=(0, list(range(len(shape)))))[1]
