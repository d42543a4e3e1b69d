"""A schedule: steps separated by barriers, each split into work items that threads claim."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerbook.engines.buffers import (
    ALIGNMENT,
    Block,
    Buffer,
    aligned_empty,
    arrange,
    arrange_centred,
    round_up,
)
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library
from layerbook.engines.cpu.arguments import WORD
from layerbook.errors import out_of_memory
from layerbook.ops.graph import Array, DType

_PAGE = 4096

# Work is measured in rough processor cycles. A work item smaller than this costs more to hand to
# another thread than to run.
LEAST_WORK = 6_000
WORK_ITEMS_PER_THREAD = 4  # enough for other threads to steal from one that is delayed


class KernelCall(NamedTuple):
    """A kernel and its arguments. Each work item calls it with `repeats` consecutive indices."""

    kernel: tuple[Any, ...]  # its name, then its settings
    arguments: tuple[Any, ...]
    repeats: int = 1


class Step(NamedTuple):
    work_items: int
    calls: tuple[KernelCall, ...]
    origin: str
    description: str
    flops: int  # for a GEMM or convolution, as the direct algorithm counts them
    saving: float = 1  # direct multiplications / those of the algorithm used
    inner: tuple[Step, ...] = ()  # the steps that it runs on each slice of a batch
    ticks: Array | None = None  # see arguments.Repeat


class PlanTable(NamedTuple):
    table: Array
    size: int  # bytes of memory that a call needs
    threads: int


@dataclass
class Schedule:
    threads: int
    steps: list[Step] = field(default_factory=list)
    blocks: dict[Block, None] = field(default_factory=dict)
    scratch_size: int = 0
    origin: str = ""
    _scratch_used: int = 0

    def add(self, description: str, work_items: int, *calls: KernelCall, flops: int = 0) -> None:
        """Add a step, whose work items each make these calls in order. A barrier follows."""
        self._scratch_used = 0
        if not work_items:
            return
        for buffer in _buffers(calls):
            block = buffer.block
            self.blocks[block] = None
            block.first = len(self.steps) if block.first < 0 else block.first
            block.last = len(self.steps)
        self.steps.append(Step(work_items, calls, self.origin, description, flops))

    def amend(self, **fields: Any) -> None:
        """Set more fields of the step that was added last."""
        self.steps[-1] = self.steps[-1]._replace(**fields)

    def scratch(self, count: int, dtype: DType = WORD) -> Buffer:
        """Per-thread scratch memory for the next step to be added."""
        size = round_up(count * dtype.itemsize, ALIGNMENT)
        block = Block(size, at.SCRATCH, self._scratch_used)
        self._scratch_used += size
        self.scratch_size = max(self.scratch_size, self._scratch_used)
        return Buffer(block, dtype, (count,), (1,))

    def work_items(self, work: float) -> int:
        """How many work items to split this many cycles of work into."""
        wanted = min(int(work / LEAST_WORK), self.threads * WORK_ITEMS_PER_THREAD)
        if self.threads == 1 or wanted < 2:
            return 1
        return wanted - wanted % self.threads if wanted > self.threads else wanted

    def share(self, units: int, work: float) -> at.Partition:
        """Partition `units`, which take `work` cycles in total, into work items."""
        work_items = min(self.work_items(work), units)
        return at.Partition(
            units,
            work_items - work_items % self.threads if work_items > self.threads else work_items,
        )

    def plan_table(self, arrays: int) -> PlanTable:
        """Assign every block's offset, and serialise the plan as the thread pool reads it."""
        threads = min(self.threads, max((step.work_items for step in self.steps), default=1))
        counters = round_up(at.CALL_HEAD * WORD.itemsize, ALIGNMENT)
        counter_bytes = len(self.steps) * (threads + 1) * at.LINE * WORD.itemsize
        first_thread = round_up(counters + counter_bytes, _PAGE)
        scratch = round_up((at.FIRST_ARRAY + arrays) * WORD.itemsize, ALIGNMENT)
        each = round_up(scratch + self.scratch_size, _PAGE)
        arena = first_thread + threads * each
        blocks = [block for block in self.blocks if block.base == at.ARENA]
        size = arena + (arrange_centred if threads > 1 else arrange)(blocks)
        if size >= 2**at.BASE_SHIFT:
            raise out_of_memory(size)
        head = len(self.steps), threads, arrays, counters, first_thread, each, scratch, arena
        return PlanTable(self._table(head), size, threads)

    def _table(self, head: Sequence[int]) -> Array:
        words: list[Any] = [*head, *[0] * (at.STEP_WORDS * len(self.steps))]
        inner: list[int] = []  # indices of the words that point into the table itself

        def append(items: Sequence[Any]) -> int:
            start, flat = len(words), list(_flattened(items))
            words.extend(flat)
            for i, item in enumerate(flat, start):
                if isinstance(item, list):
                    words[i] = append(item)
                    inner.append(i)
                elif isinstance(item, Buffer):
                    assert 0 <= item.offset < 2**at.BASE_SHIFT
                    words[i] = item.block.base << at.BASE_SHIFT | item.offset
            return start

        for number, step in enumerate(self.steps):
            row = at.PLAN_HEAD + number * at.STEP_WORDS
            words[row] = step.work_items
            for i, call in zip(range(row + 1, row + at.STEP_WORDS, 3), step.calls):
                words[i : i + 3] = library.address(*call.kernel), 0, call.repeats
                words[i + 1] = append(call.arguments)
                inner.append(i + 1)
        table = aligned_empty((len(words),), WORD)
        table[:] = words
        table[inner] = table[inner] * WORD.itemsize + table.ctypes.data
        return table


def _flattened(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, tuple):
            yield from _flattened(item)
        else:
            yield item


def _buffers(items: Sequence[Any]) -> Iterator[Buffer]:
    for item in items:
        if isinstance(item, Buffer):
            yield item
        elif isinstance(item, KernelCall):
            yield from _buffers(item.arguments)
        elif isinstance(item, tuple | list):
            yield from _buffers(item)
