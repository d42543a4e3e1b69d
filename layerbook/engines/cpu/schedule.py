"""A schedule: steps separated by barriers, each split into work items that threads claim."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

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

Result = TypeVar("Result", bound=Buffer | None)

_PAGE = 4096
_MOST_OFFSET = 2**at.BASE_SHIFT
_CALLS = range(1, at.STEP_WORDS, 3)  # where each call starts in its step's row of the table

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
    """What a profile says of a step."""

    work_items: int
    origin: str
    description: str
    flops: int  # for a GEMM or convolution, as the direct algorithm counts them
    saving: float = 1  # direct multiplications / those of the algorithm used
    inner: tuple[Step, ...] = ()  # the steps that it runs on each slice of a batch
    ticks: Array | None = None  # see arguments.Repeat


class _Encoded:
    """The words of a step's calls, for any blocks that its buffers may lie in."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.words: list[int] = []
        self.links: list[int] = []  # which words hold the position of another
        self.pointers: list[int] = []  # which hold an offset into a block
        self.blocks: list[Block] = []  # one for each pointer
        # For each call: its kernel, the position of its arguments, and its repeats.
        self.calls = [
            (library.address(*call.kernel), self._record(call.arguments), call.repeats)
            for call in calls
        ]

    def _record(self, items: Sequence[Any]) -> int:
        """Append a record, and after it the lists that it points to. Returns its position."""
        start, lists = len(self.words), list[tuple[int, list[Any]]]()
        self._fields(items, lists)
        for position, inner in lists:
            self.words[position] = self._record(inner)
            self.links.append(position)
        return start

    def _fields(self, items: Sequence[Any], lists: list[tuple[int, list[Any]]]) -> None:
        words = self.words
        for item in items:
            if (kind := type(item)) is int:
                words.append(item)
            elif kind is Buffer:
                self.pointers.append(len(words))
                self.blocks.append(item.block)
                words.append(item.start * item.dtype.itemsize)
            elif kind is list:
                lists.append((len(words), item))
                words.append(0)
            elif isinstance(item, tuple):
                self._fields(item, lists)
            else:
                words.append(int(item))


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
    _encoded: list[tuple[_Encoded, list[Block]]] = field(default_factory=list)  # for each step
    _planned: dict[Hashable, tuple[list[Block], range, Any]] = field(default_factory=dict)

    def add(self, description: str, work_items: int, *calls: KernelCall, flops: int = 0) -> None:
        """Add a step, whose work items each make these calls in order. A barrier follows."""
        self._scratch_used = 0
        if work_items:
            encoded = _Encoded(calls)
            self._append(Step(work_items, self.origin, description, flops), encoded, encoded.blocks)

    def _append(self, step: Step, encoded: _Encoded, blocks: list[Block]) -> None:
        number = len(self.steps)
        for block in blocks:
            if block.first < 0:
                block.first = number
            block.last = number
            self.blocks[block] = None
        self.steps.append(step)
        self._encoded.append((encoded, blocks))

    def once(self, key: Hashable, buffers: Sequence[Buffer], plan: Callable[[], Result]) -> Result:
        """Call `plan`, or add copies of the steps that an earlier one with this key added.

        The steps may depend only on `key` and on the layouts of `buffers`. Any other memory that
        they use must be theirs alone, or a table that is made from those. So must their result.
        """
        given = [x.block for x in buffers]
        key = key, *[(x.dtype, x.shape, x.strides, x.start, given.index(x.block)) for x in buffers]
        if (found := self._planned.get(key)) is None:
            first, out = len(self.steps), plan()
            self._planned[key] = given, range(first, len(self.steps)), out
            return out
        earlier, numbers, out = found
        new = dict(zip(earlier, given))
        for number in numbers:
            step, (encoded, blocks) = self.steps[number], self._encoded[number]
            for block in blocks:
                if block not in new:
                    new[block] = Block(block.size) if block.base == at.ARENA else block
            step = Step(step.work_items, self.origin, *step[2:])
            self._append(step, encoded, [*map(new.__getitem__, blocks)])
        if out is not None:
            block = new.get(out.block) or Block(out.block.size)
            return cast(Result, Buffer(block, out.dtype, out.shape, out.strides, out.start))
        return out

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

    def held(self) -> dict[int, int]:
        """The sizes of the constants that the steps read, by address. Inner plans' are included."""
        sizes = {}
        for block in self.blocks:
            if block.base == at.ABSOLUTE:
                sizes[block.offset] = block.size
                if type(block.owner) is tuple:  # an inner plan's table and its schedule
                    sizes |= block.owner[1].held()
        return sizes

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
        if size >= _MOST_OFFSET:
            raise out_of_memory(size)
        head = len(self.steps), threads, arrays, counters, first_thread, each, scratch, arena
        table = self._table(head)
        self._encoded, self._planned = [], {}  # many plans may be kept, so each is kept small
        return PlanTable(table, size, threads)

    def _table(self, head: Sequence[int]) -> Array:
        words = [*head, *[0] * (at.STEP_WORDS * len(self.steps))]
        links: list[int] = []  # which words point into the table itself
        pointers: list[int] = []
        for number, (encoded, _) in enumerate(self._encoded):
            row, start = at.PLAN_HEAD + number * at.STEP_WORDS, len(words)
            words[row] = self.steps[number].work_items
            for i, (kernel, arguments, repeats) in zip(_CALLS, encoded.calls):
                words[row + i : row + i + 3] = kernel, start + arguments, repeats
                links.append(row + i + 1)
            words += encoded.words
            for i in encoded.links:
                words[start + i] += start
                links.append(start + i)
            pointers += [start + i for i in encoded.pointers]
        blocks = [block for _, some in self._encoded for block in some]
        table, inner = aligned_empty((len(words),), WORD), np.array(links, np.intp)
        table[:] = words
        places = np.array(pointers, np.intp)
        offsets = table[places] + np.array([block.offset for block in blocks], WORD)
        assert not (offsets >> at.BASE_SHIFT).any()
        table[places] = np.array([block.base for block in blocks], WORD) << at.BASE_SHIFT | offsets
        table[inner] = table[inner] * WORD.itemsize + table.ctypes.data
        return table
