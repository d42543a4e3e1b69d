"""The ways in which cuDNN could run one op and its epilogue, each as a list of commands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import frexp, isfinite, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from layerbook.engines.buffers import Buffer, channels_last, dense
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu import loops, vectors
from layerbook.engines.gpu.absorbing import Absorbed, Chain
from layerbook.engines.gpu.calls import DIRECTIONS, CudnnCalls, Pooling, as_pooling
from layerbook.engines.gpu.cudnn import ALGORITHMS
from layerbook.engines.gpu.handles import Handles
from layerbook.engines.gpu.loops import GpuEpilogue
from layerbook.engines.gpu.runtime import Command
from layerbook.ops.elementwise import Cast, broadcast, cast, full, maximum, sign, where
from layerbook.ops.graph import FLOAT, HALF, DType, Op, Shape, Value
from layerbook.ops.linear import Convolution, ConvolutionWeightGradient, MatMul
from layerbook.ops.movement import View, reshape, transpose
from layerbook.ops.reduction import reduce
from layerbook.ops.windows import Sliding


class Task(NamedTuple):
    """One op of a plan, with its epilogue."""

    op: Op
    inputs: Sequence[Value]
    arrays: Sequence[Buffer]  # those of `inputs`
    operands: Sequence[Value]  # the epilogue's
    epilogue: GpuEpilogue
    # Our kernels for any op, from its inputs, their arrays and an epilogue.
    kernels: Callable[[Op, Sequence[Value], Sequence[Buffer], GpuEpilogue], list[Command]]

    def ours(self, epilogue: GpuEpilogue) -> list[Command]:
        return self.kernels(self.op, self.inputs, self.arrays, epilogue)


class Built(NamedTuple):
    """A candidate's commands. Our kernels' `twin` must leave in `expected` what `call` leaves in
    `written`. The `rest` of the epilogue follows."""

    call: list[Command]
    written: Buffer
    rest: list[Command]
    twin: list[Command]
    expected: Buffer


Candidate: TypeAlias = Callable[[], Built]  # raises DeviceError if cuDNN refuses it
_Make: TypeAlias = Callable[[Buffer], list[Command]]  # the commands that fill a dense buffer


class _Layout(NamedTuple):
    """How an array of an op lies in memory for cuDNN, and the shape that cuDNN is told."""

    shape: Shape
    order: list[int]
    told: Shape


def candidates(task: Task, handles: Handles, tf32: bool) -> dict[str, Candidate]:
    """By name, in order of preference. None is built yet, which may mean reordering weights."""
    chain, pooling = Chain(task.epilogue, task.operands), as_pooling(task.op)
    if pooling:
        return _Poolings(task, chain, handles).candidates(pooling)
    return dict(_Convolutions(task, chain, handles, tf32).candidates())


def wants_channels_last(inputs: Sequence[Value], tf32: bool) -> bool:
    """Tensor Core convolutions need channels-last inputs."""
    types = {x.dtype for x in inputs}
    return types == {HALF} or (tf32 and types == {FLOAT})


class _Builder:
    def __init__(self, task: Task, chain: Chain, handles: Handles) -> None:
        self.task, self.chain, self.handles = task, chain, handles
        self.halves = all(x.dtype == HALF for x in task.arrays)
        self.buffers = {**chain.operands, **dict(zip(task.inputs, task.arrays))}

    def lay_out(self, last: bool) -> None:
        rank = len(self.chain.out.shape)
        self.last, order = last, channels_last(rank) if last else list(range(rank))
        shapes = (x.shape for x in (*self.task.arrays, self.chain.out))
        self.layouts = [_Layout(shape, order, shape) for shape in shapes]

    def dense(self, value: Value, layout: _Layout, dtype: DType, copies: list[Command]) -> Buffer:
        """A value made dense and aligned for cuDNN. Any copy needed is appended to `copies`."""
        if value.constant:
            ordered = transpose(broadcast(cast(value, dtype), layout.shape), layout.order)
            return self.told(Buffer.of(constant_array(ordered)), layout)
        x = self.buffers[value]
        assert isinstance(x, Buffer)
        x = x.broadcast(layout.shape)
        if x.dtype != dtype or not x.is_dense(layout.order) or not vectors.is_aligned(x):
            copies += loops.copy(x, x := Buffer.new(x.shape, dtype, layout.order))
        return self.told(x, layout)

    def built(self, y: Value, dtype: DType, make: _Make) -> Built:
        """The candidate whose call gives the epilogue's value y, in this type."""
        written, rest = self.chain.after(y).following(dtype, self.layouts[-1].order)
        expected = Buffer.new(written.shape, dtype, self.layouts[-1].order)
        twin = self.task.ours(self.chain.before(y, expected))
        return Built(make(written), written, rest, twin, expected)

    def told(self, x: Buffer, layout: _Layout) -> Buffer:
        order = channels_last(len(layout.told)) if self.last else None
        return replace(x, shape=layout.told, strides=dense(layout.told, order))


class _Poolings(_Builder):
    def candidates(self, pooling: Pooling) -> dict[str, Candidate]:
        task, out = self.task, self.chain.out
        self.lay_out(max(*task.arrays, out, key=lambda x: x.size).order[-1] == 1)
        # Given half inputs, cuDNN writes only half. That is usable only if it loses nothing.
        is_exact = pooling.is_maximum and not pooling.backward
        if self.halves and not (is_exact or loops.only_rounds(task.epilogue.expression, 0)):
            return {}  # a copy in float32 would move more bytes than all of our kernel does
        calls = CudnnCalls(self.handles, HALF if self.halves else task.epilogue.dtype, self.last)

        def make(out: Buffer) -> list[Command]:
            steps: list[Command] = []
            given = [self.dense(*x, calls.dtype, steps) for x in zip(task.inputs, self.layouts)]
            return [*steps, calls.pool(pooling, given, out)]

        return {pooling.name: partial(self.built, self.chain.first, calls.dtype, make)}


class _Convolutions(_Builder):
    """A convolution, either of its gradients, or a matrix product as a 1 x 1 convolution."""

    def __init__(self, task: Task, chain: Chain, handles: Handles, tf32: bool) -> None:
        super().__init__(task, chain, handles)
        self.op, self.tf32 = task.op, tf32 or self.halves  # TF32 holds every half exactly
        self.channel: int | None = None if isinstance(task.op, ConvolutionWeightGradient) else 1
        if isinstance(task.op, MatMul):
            self._lay_out_product()
        else:
            self.lay_out(wants_channels_last(task.inputs, tf32))
        self.way = DIRECTIONS[type(self.op)]

    def _lay_out_product(self) -> None:
        """Rows are samples and columns are channels. Where b has a batch, that makes groups."""
        *batch, rows, columns = shape = self.chain.out.shape
        depth, b = self.task.arrays[0].shape[-1], self.task.inputs[1]
        own = (1,) * (len(shape) - b.ndim) + b.shape
        grouped = [axis for axis, n in enumerate(own[:-2]) if n > 1]
        shared = [axis for axis in range(len(batch)) if axis not in grouped]
        down, across, groups = len(batch), len(batch) + 1, prod(own[:-2])
        samples, order = prod(batch) // groups * rows, [*shared, down, *grouped, across]
        self.op, self.last = Convolution((Sliding(1, 1, 1),) * 2, groups), True
        self.channel = across if groups == 1 else None
        self.layouts = [
            _Layout((*batch, rows, depth), order, (samples, groups * depth, 1, 1)),
            _Layout(own, [*range(down), across, down], (groups * columns, depth, 1, 1)),
            _Layout(shape, order, (samples, groups * columns, 1, 1)),
        ]

    def candidates(self) -> Iterator[tuple[str, Candidate]]:
        found = list(self._in(HALF)) if self.halves else []
        yield from found or self._in(self.task.epilogue.dtype)

    def _in(self, dtype: DType) -> Iterator[tuple[str, Candidate]]:
        fuses = self.way == "Forward" and self.channel is not None
        cuts = self.chain.cuts(self.channel, fuses and self.task.inputs[1].constant, dtype == HALF)
        algorithms = list(ALGORITHMS[self.way].items())

        def offer(cut: Absorbed, algorithm: tuple[str, int], fused: bool) -> tuple[str, Candidate]:
            kind = "product" if isinstance(self.task.op, MatMul) else "convolution"
            name = ", ".join([f"cuDNN {kind} {algorithm[0].lower().replace('_', ' ')}", *cut.terms])
            name += " (prefilled)" * (cut.bias is not None and not fused)
            make = partial(self._commands, name, cut, dtype, algorithm, fused)
            return name, partial(self.built, cut.y, dtype, make)

        if fuses:
            # With and without ReLU, which might lose a NaN. Only the first algorithm does both.
            for relu in True, False:
                reaching = [cut for cut in cuts if cut.relu == relu and not _is_bare(cut)]
                if reaching:
                    yield offer(reaching[-1], algorithms[0], True)
        # Otherwise the plain call. It can add to an output that is prefilled with the bias, which
        # is worth a pass only to stay in half.
        plain = [cut for cut in cuts if _is_bare(cut)]
        if not plain and dtype == HALF:
            plain = [cut for cut in cuts if cut.residual is None and not cut.relu][:1]
        for algorithm in algorithms if plain else ():
            yield offer(plain[-1], algorithm, False)

    def _commands(
        self,
        name: str,
        cut: Absorbed,
        dtype: DType,
        algorithm: tuple[str, int],
        fused: bool,
        out: Buffer,
    ) -> list[Command]:
        steps: list[Command] = []
        x, (weight, alpha) = self.task.inputs[0], self._scaled(cut, dtype)
        given = [self.dense(*each, dtype, steps) for each in zip((x, weight), self.layouts)]
        calls = CudnnCalls(self.handles, dtype, self.last, self.tf32)
        convolve = partial(
            calls.convolve, self.op, algorithm[1], given, self.told(out, self.layouts[-1]), alpha
        )
        if fused:
            bias = self._bias(full((), 0, dtype) if cut.bias is None else cut.bias, dtype, steps)
            bias = loops.view(bias, (1, bias.size, *[1] * (len(given[0].shape) - 2)))
            z = (
                None
                if cut.residual is None
                else self.dense(cut.residual, self.layouts[-1], dtype, steps)
            )
            call = convolve(bias=bias, residual=z, relu=cut.relu)
        else:
            if cut.bias is not None:
                steps += loops.copy(self._bias(cut.bias, dtype, steps), out)
            call = convolve(adds=cut.bias is not None)
        return [*steps, replace(call, name=name)]

    def _bias(self, bias: Value, dtype: DType, copies: list[Command]) -> Buffer:
        shape = tuple(n if i == self.channel else 1 for i, n in enumerate(self.chain.out.shape))
        return self.dense(bias, _Layout(shape, list(range(len(shape))), shape), dtype, copies)

    def _scaled(self, cut: Absorbed, dtype: DType) -> tuple[Value, float]:
        """The weight and cuDNN's alpha, which between them apply the scale."""
        weight, scale = self.task.inputs[1], cut.scale
        if scale is None or scale.size == 1:
            return weight, 1 if scale is None else float(constant_array(scale).flat[0])
        after = 0 if isinstance(self.task.op, MatMul) else weight.ndim - 1
        shape = scale.size, *[1] * after
        if dtype != HALF:
            return weight * reshape(scale, shape), 1
        if cut.bias is not None and cut.centre is not None:
            # cuDNN takes the bias in half, and its rounding would shift a whole channel alike. A
            # change in the scale's last bits makes up for that where the channel has its mean.
            change = (cut.bias - cast(cast(cut.bias, HALF), FLOAT)) / cut.centre
            scale = scale + where(abs(change) <= abs(scale) * 2**-10, change, 0)
        scale = reshape(scale, shape)
        # The products go to the top of half's range, so that small scales lose no bits. One that
        # still underflows keeps its sign, or an infinite input would give NaN.
        sizes = abs(_unrounded(weight) * scale)
        largest = float(constant_array(reduce("Max", sizes, range(sizes.ndim))).flat[0])
        alpha = 2.0 ** max(frexp(largest)[1] - 15, -100) if isfinite(largest) else 1
        least = float(np.finfo(HALF).smallest_subnormal)
        return sign(cast(weight, FLOAT)) * sign(scale) * maximum(sizes / alpha, least), alpha


def _unrounded(weight: Value) -> Value:
    """A half weight in float32, as it was before its rounding, so as not to round it twice."""
    if isinstance(weight.op, View):
        return Value(weight.op, (_unrounded(weight.inputs[0]),), weight.shape, FLOAT)
    return cast(weight.inputs[0] if isinstance(weight.op, Cast) else weight, FLOAT)


def _is_bare(cut: Absorbed) -> bool:
    """Whether it needs nothing but cuDNN's alpha."""
    return cut.terms in ([], ["scale"]) and (cut.scale is None or cut.scale.size == 1)
