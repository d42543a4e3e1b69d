"""Autotuning: uses cuDNN wherever it can run an op, unless our kernel is timed faster."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import numpy as np

from layerbook.engines.buffers import ABSOLUTE, Buffer, channels_last
from layerbook.engines.cache import cache_folder
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu import checks, loops
from layerbook.engines.gpu.calls import (
    DIRECTIONS,
    CudnnCall,
    CudnnCalls,
    Pooling,
    as_convolution,
    as_pooling,
)
from layerbook.engines.gpu.cuda import Cuda
from layerbook.engines.gpu.cudnn import (
    ALGORITHMS,
    ALIGNMENT,
    MOST_ELEMENTS,
    MOST_SAMPLES,
    CudnnEnum,
)
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.runtime import Command, sequenced
from layerbook.engines.gpu.windows import LONG_SUM
from layerbook.errors import DeviceError
from layerbook.ops.elementwise import cast
from layerbook.ops.graph import FLOAT, HALF, DType, Op, Value
from layerbook.ops.movement import transpose

_CHOICES = "timed", "always", "never"
_MARGIN = 0.97  # a candidate must take under this share of the best time so far
_MOST_WORKSPACE = 2**30

_chosen: dict[str, str] = {}


@dataclass(frozen=True)
class Library:
    """Chooses between cuDNN and our kernels.

    `passes(kind, dtype, last)` says whether cuDNN passes a self-test from `checks`. cuDNN has
    different kernels for each dtype and layout, so each combination is tested on first use.
    """

    runtime: Cuda
    passes: Callable[[str, DType, bool], bool] = lambda *_: True
    choice: str = "required"  # only the probe uses this: a failing cuDNN call must raise
    tf32: bool = False

    def configured(self) -> "Library":
        choice = os.environ.get("LAYERBOOK_CUDNN", "").strip().lower() or "timed"
        tf32 = os.environ.get("LAYERBOOK_TF32", "").strip() or "0"
        if choice not in _CHOICES:
            raise DeviceError(f"LAYERBOOK_CUDNN must be timed, always or never, got {choice!r:.40}")
        if tf32 not in ("0", "1"):
            raise DeviceError(f"LAYERBOOK_TF32 must be 0 or 1, got {tf32!r:.40}")
        return replace(self, choice=choice, tf32=tf32 == "1")

    @property
    def failed_checks(self) -> list[str]:
        return sorted(kind for kind in checks.OPEN if not self.passes(kind, FLOAT, False))

    def accepts(self, op: Op, x: Value) -> bool:
        if self.choice == "never" or x.dtype.kind != "f" or not 0 < x.size <= MOST_ELEMENTS:
            return False
        pooling = as_pooling(op)
        fits = x.shape[0] <= MOST_SAMPLES if pooling else as_convolution(op) is not None
        return fits and self.passes(_kind(pooling), np.result_type(x.dtype, FLOAT), False)

    def wants_channels_last(self, inputs: Sequence[Value]) -> bool:
        """Tensor Core convolutions need channels-last inputs."""
        types = {x.dtype for x in inputs}
        return types == {HALF} or (self.tf32 and types == {FLOAT})

    def best(
        self,
        op: Op,
        inputs: Sequence[Value],
        arrays: Sequence[Buffer],
        epilogue: GpuEpilogue,
        ours: list[Command],
    ) -> list[Command]:
        if not self.accepts(op, inputs[0]):
            return ours
        candidates = list(self._candidates(op, inputs, arrays, epilogue))
        if self.choice == "required":
            return candidates[0] if candidates else ours
        if self.choice == "always":
            return next((steps for steps in candidates if self._seconds(steps, False) < inf), ours)
        return self._fastest([*candidates, ours]) if candidates else ours

    def _candidates(
        self, op: Op, inputs: Sequence[Value], arrays: Sequence[Buffer], epilogue: GpuEpilogue
    ) -> Iterator[list[Command]]:
        pooling, out = as_pooling(op), epilogue.out
        kind, halves = _kind(pooling), all(x.dtype == HALF for x in arrays)
        # Given half inputs, cuDNN writes only half. That is usable only if it loses nothing: the
        # result must not be rounded before a bias or an alpha is applied.
        half = halves and (kind.endswith("maxima") or loops.only_rounds(epilogue.expression, 0))
        largest = max(*arrays, out, key=lambda x: x.size)
        last = largest.order[-1] == 1 if pooling else self.wants_channels_last(inputs)
        calls = CudnnCalls(self.runtime, HALF if half else epilogue.dtype, last)
        if not self.passes(kind, calls.dtype, last):
            return
        order = channels_last(len(out.shape)) if last else list(range(len(out.shape)))
        copies: list[Command] = []
        given = [_dense(*each, calls.dtype, order, copies) for each in zip(inputs, arrays)]
        makers: list[Callable[[Buffer], CudnnCall]]
        if pooling:
            makers = [partial(calls.pool, pooling, given)]
        else:
            algorithms = ALGORITHMS[DIRECTIONS[type(op)]].items()
            tf32 = self.tf32 or halves  # TF32 holds every half exactly
            makers = [partial(calls.convolve, op, each, tf32, given) for each in algorithms]
        for make in makers:
            with suppress(DeviceError):
                steps = epilogue.after(lambda y, make=make: [make(y)], calls.dtype, order)  # type: ignore[misc]
                if all(x.dtype != np.uint8 or x.size <= _MOST_WORKSPACE for x in steps[0].buffers):
                    yield copies + steps

    def _fastest(self, candidates: Sequence[list[Command]]) -> list[Command]:
        """Time the candidates once and save the winner on disk.

        They round differently, so choosing again on each run would make results vary.
        """
        signatures = [[step.signature for step in steps] for steps in candidates]
        key = hashlib.sha256(repr((self.runtime.describe(), signatures)).encode()).hexdigest()
        path = cache_folder() / "choices" / key
        numbered = {str(i): way for i, way in enumerate(candidates)}
        with suppress(OSError, ValueError):
            if key not in _chosen and (text := path.read_text()) in numbered:
                _chosen[key] = text
        if key not in _chosen:
            best, least = len(candidates) - 1, inf
            for i, steps in enumerate(candidates):
                if (seconds := self._seconds(steps, True)) < least * _MARGIN:
                    best, least = i, seconds
            with suppress(OSError):
                text = _chosen.setdefault(key, str(best))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
        return numbered[_chosen[key]]

    def _seconds(self, steps: Sequence[Command], timed: bool) -> float:
        """Run commands on zeros. Infinite if cuDNN refuses, which it may do only at run time."""
        runtime, zeros = self.runtime, self.runtime.cupy.zeros
        places = {
            block: (
                runtime.to_device(block.owner)
                if block.base == ABSOLUTE
                else zeros(block.size, "uint8"),
                0,
            )
            for block in {x.block for step in steps for x in step.buffers}
        }
        work = sequenced(steps, runtime, places)
        try:
            work()
            return runtime.seconds(work) if timed else 0
        except DeviceError:
            return inf


def _kind(pooling: Pooling | None) -> str:
    """The name of the self-test that covers this pooling, or a convolution if it is None."""
    if pooling is None:
        return "convolution"
    if pooling.mode == CudnnEnum.POOLING_MAX_DETERMINISTIC:
        whole = all(axis.whole for axis in pooling.axes)
        return "ties" if pooling.backward else "band maxima" if whole else "maxima"
    return (
        "spreading" if pooling.backward else "long sums" if pooling.elements > LONG_SUM else "sums"
    )


def _dense(
    value: Value, x: Buffer, dtype: DType, order: list[int], copies: list[Command]
) -> Buffer:
    """An input made dense and aligned for cuDNN. Any copy needed is appended to `copies`."""
    if x.dtype == dtype and x.is_dense(order) and x.start * dtype.itemsize % ALIGNMENT == 0:
        return x
    if value.constant:
        array = constant_array(transpose(cast(value, dtype), order))
        return Buffer.of(array).transposed(np.argsort(order).tolist())
    out = Buffer.new(x.shape, dtype, order)
    copies += loops.copy(x, out)
    return out
