"""Launches of elementwise kernels and reductions, and epilogues for other kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from layerbook.engines.buffers import Buffer, largest_order
from layerbook.engines.constants import constant_array
from layerbook.engines.gpu import vectors
from layerbook.engines.gpu.runtime import THREADS, WORD, Command
from layerbook.engines.gpu.source import TYPES, Kernel, Operand, code, literal
from layerbook.ops.fusion import FusedExpression, expression_of
from layerbook.ops.graph import HALF, DType, Shape, Value, ordered
from layerbook.ops.types import is_float, limits

ELEMENTS = 4  # output elements per thread, where they are not vectors
_LONGEST = 256  # items that one thread reduces, which keeps float32 sums accurate
_WORTH_A_TAIL = 1 << 18  # elements, which take about as long as a second launch
_MOST_REDUCED_LANES = 8  # the partial totals of more would not fit shared memory


@dataclass(frozen=True)
class GpuEpilogue:
    """The fused expression that a kernel applies to each result, and the buffer it stores to."""

    expression: FusedExpression
    operands: Sequence[Operand]
    out: Buffer

    @classmethod
    def plain(cls, out: Buffer) -> "GpuEpilogue":
        return cls(FusedExpression((out.dtype.name,)), (), out)

    @property
    def dtype(self) -> DType:
        """The type in which the kernel works."""
        return np.dtype(self.expression.inputs[0])

    @property
    def only_stores(self) -> bool:
        return [step.function for step in self.expression.instructions] in ([], ["cast"])

    def split(self, shape: Shape) -> "GpuEpilogue":
        """The same epilogue on a view of the output whose axes are split or added."""
        operands = [
            view(x.broadcast(self.out.shape), shape) if isinstance(x, Buffer) else x
            for x in self.operands
        ]
        return GpuEpilogue(self.expression, operands, view(self.out, shape))

    def named(self, kernel: str = "") -> str:
        functions = " ".join(dict.fromkeys(step.function for step in self.expression.instructions))
        return ", ".join(filter(None, [kernel, functions])) or "copy"

    def add_to(self, kernel: Kernel) -> dict[str, Shape]:
        kernel.array("out", self.out)
        kernel.macros.setdefault("T", TYPES[self.dtype.name])
        strides = kernel.expression(self.expression, self.operands, self.out.shape)
        return {"out": self.out.strides, **strides}

    def following(
        self, dtype: DType, order: Sequence[int] | None = None
    ) -> tuple[Buffer, list[Command]]:
        """For a producer that cannot fuse an epilogue: a dense array for it to fill, of this dtype
        and order, and the commands that then apply the epilogue."""
        if self.only_stores and self.out.dtype == dtype and self.out.is_dense(order):
            return self.out, []
        values = Buffer.new(self.out.shape, dtype, order)
        return values, self.applied(values)

    def applied(self, values: Buffer) -> list[Command]:
        return apply(self.expression, [values, *self.operands], self.out)


def expression_for(
    result: Value, operands: Mapping[Value, Operand], first: Value | None = None
) -> tuple[FusedExpression, list[Operand]]:
    """The expression that gives `result` from these and from numbers, with what it reads.

    It is an epilogue if it starts from a value `first`.
    """
    leaves = {*operands} if first is None else {*operands, first}
    values = [x for x in ordered([result], leaves) if x is not first]
    read = [x for x in values if x in leaves or not x.inputs]
    inputs = read if first is None else [first, *read]
    expression = expression_of(inputs, [x for x in values if x not in read])
    return expression, [operands[x] if x in operands else constant_array(x).flat[0] for x in read]


def only_rounds(expression: FusedExpression, position: int) -> bool:
    """Whether all that a fused expression does with this input is round it to half."""
    uses = {step[:2] for step in expression.instructions if position in step.arguments}
    return uses == {("cast", HALF.name)}


def view(x: Buffer, shape: Shape) -> Buffer:
    """Reshape a buffer where that is known not to need a copy."""
    result = x.reshaped(shape)
    assert result is not None
    return result


def for_each(
    name: str,
    body: str,
    kernel: Kernel,
    strides: Mapping[str, Sequence[int]],
    epilogue: GpuEpilogue,
    widen: Callable[[Mapping[str, Sequence[int]]], object] = lambda strides: None,
) -> list[Command]:
    """Launch the C in `body` for each output element, with an offset for each of `strides`.

    `widen` may give the kernel lanes, once the strides of all its arrays are known.
    """
    out = epilogue.out
    if not out.size:
        return []
    widen(strides := {**epilogue.add_to(kernel), **strides})
    # A body is unrolled over the lanes, so it takes only one vector.
    kernel.macros["ELEMENTS"] = each = ELEMENTS if kernel.lanes == 1 else 1 if body else 2
    count = kernel.walk("element", out.shape, strides, out.order, kernel.lanes)
    text = code("elementwise").replace('#include "body"', body)
    return [kernel.launch(epilogue.named(name), text, -(-count // (THREADS * each)))]


def apply(expression: FusedExpression, operands: Sequence[Operand], out: Buffer) -> list[Command]:
    steps = []
    for *given, target in _in_whole_words([*operands, out]):
        assert isinstance(target, Buffer)
        kernel = Kernel()
        widen = partial(vectors.widen, kernel, target.shape, target.order)
        steps += for_each("", "", kernel, {}, GpuEpilogue(expression, given, target), widen)
    return steps


def _in_whole_words(operands: Sequence[Operand]) -> list[Sequence[Operand]]:
    """Long arrays that are laid out alike, cut into a part that vectors fill and a short tail."""
    arrays = [x for x in operands if isinstance(x, Buffer)]
    out = arrays[-1]
    tail = out.size % (WORD // min(x.dtype.itemsize for x in arrays))
    if not tail or out.size < _WORTH_A_TAIL:
        return [operands]
    if not all(x.shape == out.shape and x.is_dense(out.order) for x in arrays):
        return [operands]

    def part(x: Operand, start: int, size: int) -> Operand:
        if isinstance(x, Buffer):
            return Buffer(x.block, x.dtype, (size,), (1,), x.start + start)
        return x

    cuts = (0, out.size - tail), (out.size - tail, tail)
    return [[part(x, *cut) for x in operands] for cut in cuts]


def copy(x: Operand, out: Buffer) -> list[Command]:
    return apply(FusedExpression((out.dtype.name,)), [x], out)


def order_of(operands: Sequence[Operand], shape: Shape) -> list[int]:
    return largest_order([x for x in operands if isinstance(x, Buffer)], shape)


def reduce(
    mode: str,
    expression: FusedExpression,
    operands: Sequence[Operand],
    shape: Shape,
    out: Buffer,
    divisor: int = 1,
) -> list[Command]:
    """The expression over `shape`, reduced along the axes on which `out` has length 1."""
    if not out.size:
        return []
    order = [axis for axis in order_of(operands, shape) if shape[axis] != 1]
    reduced = [axis for axis in order if out.shape[axis] == 1]
    items, adjacent = prod(shape[axis] for axis in reduced), order[-1:] == reduced[-1:]
    if mode == "Avg":
        mode, divisor = "Sum", items
    kernel, full = Kernel(mode, T=TYPES[expression.dtype], LOWEST="-INFINITY"), (1, *shape)
    if not is_float(dtype := np.dtype(expression.dtype)):
        kernel.macros["LOWEST"] = literal(limits(dtype)[0], dtype)
        if mode != "Max":
            kernel.macros["T"] = "u64"  # which wraps around, where signed overflow is undefined
    # The first axis of `full` counts the parts of a long reduction.
    inner, outer = ([i + 1 for i in order if (i in reduced) == each] for each in (True, False))
    strides = kernel.expression(expression, operands, full)
    beside = {} if adjacent else {"out": (0, *out.strides)}
    lanes = inner if adjacent else outer
    vectors.widen(kernel, full, lanes, strides | beside, most=_MOST_REDUCED_LANES)
    in_item, outputs = (kernel.lanes, 1) if adjacent else (1, kernel.lanes)
    items = kernel.walk("item", full, strides, inner, in_item)

    # Each thread reduces at least 8 items, or 2 vectors. If the innermost axis is kept, a block
    # takes 32 neighbouring outputs, so that reads fill a cache line.
    most = THREADS if adjacent else THREADS // max(min(power_of_two(out.size), 32) // outputs, 1)
    workers = min(power_of_two(items // (8 if kernel.lanes == 1 else 2)), most)
    parts = max(-(-items // (workers * _LONGEST)), 1)
    target = view(out, (1, *out.shape))
    if parts > 1:
        target = Buffer.new((parts, *out.shape), out.dtype, [0, *(i + 1 for i in out.order)])
    kernel.array("out", target)
    strides |= {"out": target.strides, "part": (1, *[0] * len(shape))}
    kept = kernel.walk("kept", (parts, *shape), strides, [0, *outer], outputs)
    width, kernel.macros["OUTPUTS"] = THREADS // workers, outputs
    kernel.numbers.update(workers=workers, width=width, adjacent=int(adjacent))
    kernel.numbers.update(chunk=workers * _LONGEST, out_apart=target.strides[(0, *outer)[-1]])
    kernel.numbers["divisor"] = dtype.type(1 if parts > 1 else divisor)
    name = GpuEpilogue(expression, operands, out).named(f"reduce {mode.lower()}")
    steps: list[Command] = [kernel.launch(name, code("reduce"), -(-kept // width))]
    if parts > 1:
        plain, whole = FusedExpression((expression.dtype,)), view(out, (1, *out.shape))
        steps += reduce(mode, plain, [target], target.shape, whole, divisor)
    return steps


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
