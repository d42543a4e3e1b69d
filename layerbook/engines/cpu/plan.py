"""An executable plan: the whole graph runs in one call into machine code."""

import time
from collections.abc import Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np
from numpy import ascontiguousarray

from layerbook.engines import MeasuredPlan
from layerbook.engines.buffers import Buffer, aligned_empty
from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.recycling import LEAST_BYTES, Recycler
from layerbook.engines.cpu.schedule import Schedule, Step
from layerbook.engines.cpu.thread_pool import thread_pool
from layerbook.errors import out_of_memory
from layerbook.ops.graph import Array, Graph


class CpuPlan(MeasuredPlan):
    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        results: Sequence[Buffer],
        idle: list[Array],
        recycler: Recycler,
    ) -> None:
        """`idle` is the engine's free list of working memories, one per concurrent call."""
        self.schedule, self.results, self._idle = schedule, results, idle
        self._makers = [
            partial(recycler.empty if y.block.size >= LEAST_BYTES else np.empty, y.shape, y.dtype)
            for y in results
        ]
        # Values saved for the backward pass keep the layout that they were computed in. The
        # backward plan is built for these strides.
        self.saved_layouts = [y.broadcast(y.shape).strides for y in results[len(graph.outputs) :]]
        self._table, self.size, self._threads = schedule.plan_table(
            len(graph.inputs) + len(results)
        )
        self._thread_pool = thread_pool()
        library.link()

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = None
        try:
            if memory is None or memory.nbytes < self.size:
                memory = None  # free the smaller one first
                memory = aligned_empty((self.size // WORD.itemsize,), WORD)
            results = [*map(call, self._makers)]
        except (MemoryError, ValueError):
            raise out_of_memory(self.size + sum(r.block.size for r in self.results)) from None
        if self._thread_pool.threads < self._threads:
            self._thread_pool.grow(self._threads)
        self._thread_pool.run_plan(memory, self._table, *map(ascontiguousarray, inputs), *results)
        self._idle.append(memory)
        return results

    def held(self) -> dict[int, int]:
        return self.schedule.held() | {self._table.ctypes.data: self._table.nbytes}

    def timed(self, inputs: Sequence[Any]) -> Array:
        """Run once and return the seconds that each of `steps` took. Not thread-safe."""
        start = time.perf_counter()
        self(inputs)
        seconds, words = time.perf_counter() - start, self._idle[-1]
        first = self._table[at.COUNTERS_START] // WORD.itemsize + self._threads * at.LINE
        ends = words[first + at.ENDED :: (self._threads + 1) * at.LINE][: len(self.schedule.steps)]
        ticks = np.diff(ends, prepend=words[at.STARTED])
        shares = (
            np.ones(1) if step.ticks is None else np.diff(step.ticks) + 1
            for step in self.schedule.steps
        )
        ticks = np.concatenate([whole * part / part.sum() for whole, part in zip(ticks, shares)])
        return np.asarray(ticks * (seconds / max(ticks.sum(), 1)))

    @property
    def steps(self) -> list[Step]:
        """Every step, with a batch-slicing step replaced by the steps inside it."""
        return [each for step in self.schedule.steps for each in step.inner or [step]]

    def __str__(self) -> str:
        steps = self.schedule.steps
        return "\n".join(f"{s.origin:30} {s.description}, {s.work_items} work items" for s in steps)
