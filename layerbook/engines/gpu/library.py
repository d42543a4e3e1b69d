"""Chooses between cuDNN and our kernels: the fastest candidate that gives our kernels' values."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from layerbook.engines.cache import cache_folder
from layerbook.engines.gpu.calls import as_convolution, as_pooling
from layerbook.engines.gpu.candidates import Candidate, Task, candidates, wants_channels_last
from layerbook.engines.gpu.cudnn import MOST_ELEMENTS, MOST_SAMPLES
from layerbook.engines.gpu.handles import Handles
from layerbook.engines.gpu.runtime import Command, OutOfGpuMemoryError
from layerbook.engines.gpu.trials import Trial
from layerbook.errors import DeviceError
from layerbook.ops.graph import Op, Value
from layerbook.ops.linear import MatMul

_OURS = "our kernels"
_MARGIN = 0.97  # a candidate must take under this share of the time of one that is preferred

_timings: dict[str, dict[str, float]] = {}  # by task: the seconds of each candidate


@dataclass(frozen=True)
class Library:
    handles: Handles
    timed: bool = True  # or else the first candidate that is right is taken
    tf32: bool = False
    refusal: str = ""  # if set, why every op takes our kernels, in the layouts made for cuDNN

    def accepts(self, op: Op, x: Value) -> bool:
        """Whether cuDNN can express an op, whose first input is x."""
        if x.dtype.kind != "f" or not 0 < x.size <= MOST_ELEMENTS:
            return False
        if as_pooling(op):
            return x.shape[0] <= MOST_SAMPLES
        return isinstance(op, MatMul) or as_convolution(op) is not None

    def wants_channels_last(self, inputs: Sequence[Value]) -> bool:
        return wants_channels_last(inputs, self.tf32)

    def best(self, task: Task) -> tuple[list[Command], list[str]]:
        """The commands for a task, and a note on each candidate that was skipped."""
        ours = task.ours(task.epilogue)
        largest = max(x.size for x in (*task.arrays, task.epilogue.out))
        if not self.accepts(task.op, task.inputs[0]) or largest > MOST_ELEMENTS:
            return ours, []
        if self.refusal:
            return ours, [f"skipped cuDNN: {self.refusal}"]
        runtime, skipped = self.handles.runtime, dict[str, str]()
        found = {name: cache(x) for name, x in candidates(task, self.handles, self.tf32).items()}
        if not found:
            return ours, []
        trial, steps = Trial(runtime, task, self.tf32), ours
        ranked = self._ranked(trial, ours, found, skipped) if self.timed else list(found)
        for name in ranked[: ranked.index(_OURS)] if _OURS in ranked else ranked:
            with _skipping(name, skipped):
                if difference := trial.difference(built := found[name]()):
                    raise DeviceError(difference)
                steps = built.call + built.rest
                break
        if skipped:  # a failure that broke CUDA for good shows now, while "auto" can take the CPU
            runtime.synchronize(runtime.record_event())
        return steps, [f"skipped {name}: {reason}" for name, reason in skipped.items()]

    def _ranked(
        self,
        trial: Trial,
        ours: list[Command],
        found: Mapping[str, Candidate],
        skipped: dict[str, str],
    ) -> list[str]:
        """The candidates that run, and our kernels, fastest first.

        They round differently, so times are kept on disk, or results would vary from run to run.
        A failure is never kept, since it may pass.
        """
        machine = self.handles.runtime.describe(), self.handles.cudnn.version, self.tf32
        what = repr((machine, trial.task.op, [step.signature for step in ours]))
        path = cache_folder() / "timings" / hashlib.sha256(what.encode()).hexdigest()
        stored: dict[str, float] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = {name: float(n) for name, n in json.loads(path.read_text()).items()}
        seconds, fresh = _timings.setdefault(path.name, dict(stored)), dict[str, float]()
        for name in [*found, _OURS]:
            if name not in seconds:
                with _skipping(name, skipped):
                    built = found[name]() if name in found else None
                    timing = trial.timing(built.call + built.rest if built else ours)
                    seconds.setdefault(name, timing.seconds)
                    fresh |= {name: seconds[name]} if timing.was_captured else {}
        if fresh:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(fresh | stored))
        left, ranked = [name for name in [*found, _OURS] if name in seconds], []
        while left:
            least = min(seconds[name] for name in left)
            ranked.append(next((x for x in left if seconds[x] * _MARGIN <= least), left[0]))
            left.remove(ranked[-1])
        return ranked


@contextmanager
def _skipping(name: str, skipped: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except OutOfGpuMemoryError:
        skipped[name] = "it does not fit in the GPU's free memory"
    except DeviceError as error:
        skipped[name] = " ".join(str(error).split())
