"""A schedule made ready to run: one table, and one call into machine code for the whole graph."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from layerbook.engines.buffers import Buffer, aligned_empty
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu.recycling import LEAST_BYTES, Recycler
from layerbook.engines.cpu.schedule import WORD, Schedule
from layerbook.engines.cpu.team import team
from layerbook.errors import out_of_memory
from layerbook.ops.graph import Array, Graph


class Workspace:
    """The memory of one call. An engine keeps as many as it has had calls at once."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_empty((size // WORD.itemsize,), WORD)
        self.address = self.memory.ctypes.data
        self.words = self.memory.data  # far quicker to index than the array


class CpuPlan:
    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        results: Sequence[Buffer],
        idle: list[Workspace],
        recycler: Recycler,
        careful: Callable[[], "CpuPlan"],
    ) -> None:
        """`careful` plans the graph without Winograd, for calls whose values it would spoil."""
        self.schedule, self.results, self._idle, self._careful = (
            schedule,
            results,
            idle,
            cache(careful),
        )
        self._kinds: list[tuple[Any, ...]] = [
            (recycler.empty if y.block.size >= LEAST_BYTES else np.empty, y.shape, y.dtype)
            for y in results
        ]
        # A saved value is an array of the right size, whose cells lie as these strides say.
        self.saved_layouts = [y.broadcast(y.shape).strides for y in results[len(graph.outputs) :]]
        self._table, self.size, self._threads = schedule.laid_out(len(graph.inputs) + len(results))
        self._address, self._team = self._table.ctypes.data, team()

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        try:
            space = self._idle.pop()
        except IndexError:
            space = None
        try:
            if space is None or space.size < self.size:
                space = None  # let go of the small one first
                space = Workspace(self.size)
            results = [empty(shape, dtype) for empty, shape, dtype in self._kinds]
        except (MemoryError, ValueError):
            raise out_of_memory(self.size + sum(r.block.size for r in self.results)) from None
        arrays, words = [*map(np.ascontiguousarray, inputs), *results], space.words
        for i, array in enumerate(arrays, at.CALL_HEAD):
            words[i] = id(array)
        if self._team.threads < self._threads:
            self._team.grow(self._threads)
        self._team.lead(space.address, self._address, self._team.address)
        spoilt = words[at.FLAG]
        self._idle.append(space)
        if not spoilt:
            return results
        careful = self._careful()
        assert careful.saved_layouts == self.saved_layouts
        return careful(inputs)

    def timed(self, inputs: Sequence[Any]) -> Array:
        """The seconds that each step takes in one call. Not for use beside other calls."""
        start = time.perf_counter()
        self(inputs)
        seconds, words = time.perf_counter() - start, self._idle[-1].memory
        first = self._table[at.COUNTERS_START] // WORD.itemsize + self._threads * at.LINE
        ends = words[first + at.ENDED :: (self._threads + 1) * at.LINE][: len(self.schedule.steps)]
        ticks = np.diff(ends, prepend=words[at.STARTED])
        return np.asarray(ticks * (seconds / max(ticks.sum(), 1)))

    def __str__(self) -> str:
        steps = self.schedule.steps
        return "\n".join(f"{s.origin:30} {s.description}, {s.pieces} pieces" for s in steps)
