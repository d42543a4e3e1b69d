"""The GPU engine, and the plans that it makes."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from threading import Lock
from typing import Any

import numpy as np

from layerbook.engines import Plan
from layerbook.engines.buffers import ABSOLUTE, ARENA, Block, Buffer, arrange
from layerbook.engines.gpu.calls import CudnnCall
from layerbook.engines.gpu.cudnn import CudnnError
from layerbook.engines.gpu.library import Library
from layerbook.engines.gpu.planner import PER_CALL, Planner
from layerbook.engines.gpu.rewrites import kernels_only
from layerbook.engines.gpu.runtime import Command, OutOfGpuMemoryError, Runtime, Work, sequenced
from layerbook.errors import DeviceError
from layerbook.ops.fusion import LONGEST
from layerbook.ops.graph import Graph

_BYTE = np.dtype("uint8")
# That of cudaMalloc, and so of the arrays on which a cuDNN call was verified. cuBLASLt, which cuDNN
# may call, needs it of a workspace.
_ALIGNMENT = 256
_WORTH_CAPTURING = 3  # the fewest consecutive commands to capture as a CUDA graph


class GpuEngine:
    """Serves one compiled layer. Its plans share one arena, so their calls are serialised."""

    transposes_filters = False

    def __init__(self, runtime: Runtime, library: Library | None = None, note: str = "") -> None:
        self.note = note  # why there is no library, if one was wanted
        self.runtime, self.library, self.name = runtime, library, runtime.name
        self.returns_numpy = runtime.returns_numpy
        self.lock = Lock()
        self.arena: Any = None
        self.room = -1
        # Those with addresses in the arena.
        self.bound: weakref.WeakSet[Schedule] = weakref.WeakSet()
        self.last_event: Any = None  # recorded after the latest call

    def adopt(self, array: Any) -> Any:
        return self.runtime.adopt(array)

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        with self.runtime.active():
            return GpuPlan(self, graph, forward if isinstance(forward, GpuPlan) else None)

    def reserve(self, size: int) -> None:
        if size > self.room:
            self.synchronize()
            for plan in self.bound:
                plan.release()
            self.bound.clear()
            self.arena, self.room = None, -1
            self.arena, self.room = self.runtime.empty((size,), _BYTE), size

    def synchronize(self) -> None:
        """Wait for queued work before freeing memory, which another stream could reuse at once."""
        if self.last_event is not None and not self.runtime.forked:
            self.runtime.synchronize(self.last_event)


class GpuPlan:
    """A graph's schedule. If that fails in cuDNN, another with only our kernels replaces it."""

    def __init__(self, engine: GpuEngine, graph: Graph, forward: "GpuPlan | None") -> None:
        self._engine, self._graph = engine, graph
        self._saved = forward._graph.saved if forward else ()
        self._stored = forward.schedule.results[len(forward._graph.outputs) :] if forward else []
        self.schedule: Schedule = self._scheduled(engine.library)

    def _scheduled(self, library: Library | None) -> "Schedule":
        engine, stored = self._engine, self._stored
        accepts = library.accepts if library else lambda *_: False
        # Each operand of a fused expression is a parameter of its kernel, and those are limited.
        for longest in LONGEST, LONGEST // 4, 1:
            types, layouts = [x.dtype for x in stored], [x.strides for x in stored]
            graph = kernels_only(self._graph, accepts, self._saved, types, longest)
            planner = Planner(graph, layouts, library, longest)
            needed = max((step.parameter_bytes for step in planner.steps), default=0)
            if needed <= engine.runtime.most_parameter_bytes:
                return Schedule(engine, planner, len(graph.outputs), self._graph.learns)
        raise DeviceError(
            f"a kernel needs {needed} bytes of parameters, and {engine.name} allows "
            f"{engine.runtime.most_parameter_bytes}; use arrays with fewer axes"
        )

    @property
    def steps(self) -> list[Command]:
        return self.schedule.steps

    @property
    def traffic(self) -> int:
        """The bytes that a call moves, if each step moves each of its buffers once."""
        buffers = (x for step in self.steps for x in step.buffers)
        return sum(min(x.size * x.dtype.itemsize, x.block.size) for x in buffers)

    def __str__(self) -> str:
        schedule = self.schedule
        width, rows = max(map(len, schedule.origins), default=0), []
        for i, (origin, step) in enumerate(zip(schedule.origins, schedule.steps)):
            rows += [f"{origin:<{width}}  {step.name}"]
            rows += [f"{'':<{width}}    {note}" for note in schedule.notes.get(i, ())]
        return "\n".join(filter(None, [self._engine.note, *rows]))

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        # For cuDNN's max gradients a schedule saves more arrays than its graph does. Callers count
        # on one for each value, so the last of those is then a tuple of the rest.
        results = self._run([x for each in arrays for x in _as_tuple(each)])
        count = len(self._graph.results)
        if len(results) > count:
            results[count - 1 :] = [tuple(results[count - 1 :])]
        return results

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        schedule, library = self.schedule, self._engine.library
        try:
            return schedule(arrays)
        except (CudnnError, OutOfGpuMemoryError) as error:
            if not library or not schedule.cudnn_calls:
                raise
            fits = isinstance(error, CudnnError)
            reason = str(error) if fits else "with its copies and workspace, the plan did not fit"
        with self._engine.runtime.active():
            ours = self._scheduled(replace(library, refusal=reason))
        results = ours(arrays)
        self.schedule = ours
        logging.getLogger("layerbook").warning("layerbook: not using cuDNN, since %s", reason)
        return results


class Schedule:
    """Commands, split into segments, and the memory that they use.

    Commands that touch an input or a result are launched afresh on each call, so that inputs need
    no copy and results are new arrays. The segments between them are replayed as CUDA graphs.
    """

    def __init__(self, engine: GpuEngine, planner: Planner, outputs: int, is_state: bool) -> None:
        self._as_output = engine.runtime.as_state if is_state else engine.runtime.as_output
        self._engine, self._outputs, self._inputs = engine, outputs, planner.inputs
        self.results: list[Buffer] = planner.results
        self.steps, self.origins, self.notes = planner.steps, planner.origins, planner.notes
        self.cudnn_calls = sum(isinstance(step, CudnnCall) for step in self.steps)

        blocks: dict[Block, None] = {}
        for i, step in enumerate(self.steps):
            for block in (x.block for x in step.buffers):
                block.first, block.last = block.first if block in blocks else i, i
                blocks[block] = None
        self._temporary = [block for block in blocks if block.base == ARENA]
        self._size = arrange(self._temporary, _ALIGNMENT)
        resident = engine.runtime.resident
        self._constants = {b: resident(b.owner) for b in blocks if b.base == ABSOLUTE}
        self._segments = [(fixed, list(steps)) for fixed, steps in groupby(self.steps, _is_fixed)]
        self._places: dict[Block, tuple[Any, int]] = {}
        self._replays: dict[int, Work] = {}
        weakref.finalize(self, engine.synchronize).atexit = False

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        engine, runtime = self._engine, self._engine.runtime
        with runtime.active():
            inputs = [runtime.to_device(array) for array in arrays]
            results = [runtime.empty(x.shape, x.dtype) for x in self.results]
            given = zip([*self._inputs, *self.results], [*inputs, *results], strict=True)
            with engine.lock:
                engine.reserve(self._size)
                if engine.last_event is not None:
                    runtime.wait_event(engine.last_event)
                try:
                    self._queue({x.block: (memory, 0) for x, memory in given})
                finally:
                    engine.last_event = runtime.record_event()
            for i, x in enumerate(self.results[: self._outputs]):
                results[i] = self._as_output(results[i], x.shape, x.dtype)
        return results

    def release(self) -> None:
        """Drop the arena, and the captured graphs that hold addresses in it."""
        self._places, self._replays = {}, {}

    def _queue(self, given: dict[Block, tuple[Any, int]]) -> None:
        engine, runtime = self._engine, self._engine.runtime
        if self not in engine.bound:
            self._places = {block: (x.memory, 0) for block, x in self._constants.items()}
            self._places |= self._in_arena()
            engine.bound.add(self)
        places = self._places | given
        for i, (fixed, steps) in enumerate(self._segments):
            if i in self._replays:
                self._replays[i]()
                continue
            work = sequenced(steps, runtime, places)
            work()
            if fixed:
                self._replays[i] = (
                    runtime.captured(work) if len(steps) >= _WORTH_CAPTURING else work
                )

    def _in_arena(self) -> dict[Block, tuple[Any, int]]:
        return {block: (self._engine.arena, block.offset) for block in self._temporary}


def _as_tuple(arrays: Any) -> tuple[Any, ...]:
    return arrays if type(arrays) is tuple else (arrays,)


def _is_fixed(step: Command) -> bool:
    return all(x.block.base < PER_CALL for x in step.buffers)
