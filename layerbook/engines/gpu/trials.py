"""Runs candidates on seeded data, to time them and to compare them with our kernels."""

from collections.abc import Sequence
from functools import cache
from math import gcd, inf, nan, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines.buffers import ABSOLUTE, Block, Buffer, round_up
from layerbook.engines.gpu import loops
from layerbook.engines.gpu.calls import as_pooling
from layerbook.engines.gpu.candidates import Built, Task
from layerbook.engines.gpu.cuda import Cuda, Timing
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.rewrites import MaxGradient
from layerbook.engines.gpu.runtime import Command, Resident, sequenced
from layerbook.ops.elementwise import equal, where
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, Array, DType, Value, placeholder
from layerbook.ops.linear import ConvolutionWeightGradient, MatMul
from layerbook.ops.pooling import Pool

# The largest difference, as a share of the largest value: half of the published tolerance.
_TOLERANCES = {DOUBLE: 5e-12, FLOAT: 5e-5, HALF: 2e-3}
_PERIOD = 8191  # of the seeded values: a prime, so that no stride keeps in step with it


class Data(NamedTuple):
    """What an op's main input is filled with. Any others get random values."""

    name: str
    choices: tuple[float, ...] = ()  # or else normally distributed values
    is_spoilt: bool = False  # by NaN and infinities


RANDOM, _NOT_FINITE = Data("random values"), Data("NaN and infinities", is_spoilt=True)
# For pooling, what cuDNN's documents leave open.
_FOR_MAXIMA = [Data("ties", (0, 1)), Data("windows of -inf", (-inf,))]
_FOR_SUMS = [Data("equal values", (0.1,))]  # whose rounding errors add up, and do not cancel
_FOR_HALF_SUMS = [Data("large values", (2**15, -(2**15)))]  # which overflow a sum kept in half


class Trial:
    """Constants keep their own values. Methods raise DeviceError if anything fails."""

    def __init__(self, runtime: Cuda, task: Task, tf32: bool) -> None:
        self.runtime, self.task, self.tf32 = runtime, task, tf32
        self.pooling = pooling = as_pooling(task.op)
        given = [x for x in (*task.arrays, *task.epilogue.operands) if isinstance(x, Buffer)]
        self.inputs = {x.block: x.dtype for x in given if x.block.base != ABSOLUTE}
        # The gradient of a maximum takes dy, x and y. Its main input is x.
        is_second = isinstance(task.op, MaxGradient)
        self.main = task.arrays[1].block if is_second else next(iter(self.inputs))
        self._constants: list[Resident] = []  # held, so that each is copied to the GPU once
        self.data = [RANDOM, _NOT_FINITE]
        if pooling:
            in_half = _FOR_HALF_SUMS * (task.arrays[0].dtype == HALF)
            self.data += _FOR_MAXIMA if pooling.is_maximum else _FOR_SUMS + in_half

    def timing(self, steps: Sequence[Command]) -> Timing:
        with self.runtime.active():
            places = self._filled(RANDOM)
            self._run(steps, places)
            return self.runtime.timing(sequenced(steps, self.runtime, places))

    def difference(self, built: Built) -> str | None:
        """How a candidate's call differs from our kernels, if it does."""
        dtype = built.written.dtype
        tolerance = _TOLERANCES[
            HALF if self.tf32 and dtype == FLOAT and not self.pooling else dtype
        ]
        # A call that leaves some output unwritten must not pass on what was there before.
        steps = [*built.twin, *loops.copy(dtype.type(nan), built.written), *built.call]
        measuring, results = _comparison(built.written, built.expected)
        for data in self.data:
            gap, largest = self._numbers(steps + measuring, data, results)
            if not gap < inf:
                return f"on {data.name}, its NaN or infinities are not where our kernel's are"
            if gap > tolerance * largest:
                share = f"{gap / largest:.1e} of the largest value" if largest else f"{gap:.1e}"
                return f"on {data.name}, it differs from our kernel by {share}"
        return None

    def _numbers(self, steps: Sequence[Command], data: Data, results: list[Buffer]) -> list[float]:
        with self.runtime.active():
            self._run(steps, places := self._filled(data))
            return [to_host(places[x.block][0]).view(x.dtype).item() for x in results]

    def _run(self, steps: Sequence[Command], places: dict[Block, tuple[Any, int]]) -> None:
        """Gives each block that has no place yet an array of its own, and queues the steps."""
        for block in {x.block for step in steps for x in step.buffers} - places.keys():
            if block.base == ABSOLUTE:
                self._constants.append(self.runtime.resident(block.owner))
                places[block] = self._constants[-1].memory, 0
            else:
                places[block] = self._empty(block.size), 0
        sequenced(steps, self.runtime, places)()

    def _empty(self, size: int) -> Any:
        return self.runtime.empty((size,), np.dtype("uint8"))

    def _filled(self, data: Data) -> dict[Block, tuple[Any, int]]:
        places, steps = {}, []
        for seed, (block, dtype) in enumerate(self.inputs.items()):
            own, size = data if block is self.main else RANDOM, block.size // dtype.itemsize
            pattern = _pattern(own.choices, seed, dtype)[:size]
            shape = round_up(size, len(pattern)) // len(pattern), len(pattern)
            places[block] = self._empty(prod(shape) * dtype.itemsize), 0
            steps += loops.copy(Buffer.of(pattern), Buffer(block, dtype, shape, (shape[1], 1)))
            if own.is_spoilt:
                steps += _spoiling(Buffer(block, dtype, (size,), (1,)), self._terms())
        self._run(steps + self._pooled(), places)
        return places

    def _pooled(self) -> list[Command]:
        """For the gradient of a maximum, the y that belongs to x."""
        op, inputs, arrays = self.task.op, self.task.inputs, self.task.arrays
        if not isinstance(op, MaxGradient):
            return []
        pool, y = Pool("Max", op.windows), arrays[2]
        plain = FusedExpression((self.task.epilogue.dtype.name,))
        return self.task.kernels(pool, inputs[1:2], arrays[1:2], GpuEpilogue(plain, (), y))

    def _terms(self) -> int:
        """How many elements of the main input reach one output, at most."""
        if self.pooling:
            return self.pooling.elements
        op, (a, b), out = self.task.op, self.task.arrays, self.task.epilogue.out
        if isinstance(op, MatMul):
            return a.shape[-1]
        return b.size // (b if isinstance(op, ConvolutionWeightGradient) else out).shape[1]


@cache
def _pattern(choices: tuple[float, ...], seed: int, dtype: DType) -> Array:
    generator = np.random.default_rng(seed)
    if not choices and dtype.kind == "f":
        return generator.standard_normal(_PERIOD).astype(dtype)
    return generator.choice(choices or (0, 1), _PERIOD).astype(dtype)


def _spoiling(x: Buffer, terms: int) -> list[Command]:
    """Scatter NaN and infinities so thinly that most outputs meet none, and any spreading shows."""
    step = max(min(8 * terms, x.size // 3), 3)
    while gcd(step, x.size) > 1:  # or all might fall in one channel or column
        step += 1
    steps = []
    for i, number in enumerate((nan, inf, -inf)):
        places = range(i * step // 3, x.size, step * (2 if i else 1))
        steps += loops.copy(x.dtype.type(number), x.sliced(0, places))
    return steps


def _comparison(actual: Buffer, expected: Buffer) -> tuple[list[Command], list[Buffer]]:
    """Commands that find the largest difference and the largest finite value, and where they put
    them. The difference is not finite if only one side has NaN or an infinity somewhere."""
    dtype = np.result_type(actual.dtype, FLOAT)
    a, b = (placeholder(actual.shape, dtype) for _ in range(2))
    alike = equal(a, b) + (1 - equal(a, a)) * (1 - equal(b, b))
    measures: list[Value] = [where(alike, 0, abs(a - b)), where(abs(b) < inf, abs(b), 0)]
    steps, results = [], [Buffer.new((1,) * a.ndim, dtype) for _ in measures]
    for measure, out in zip(measures, results):
        expression, operands = loops.expression_for(measure, {a: actual, b: expected})
        steps += loops.reduce("Max", expression, operands, a.shape, out)
    return steps, results
