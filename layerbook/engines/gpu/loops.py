"""Launches of elementwise kernels and reductions, and epilogues for other kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from layerbook.engines.buffers import Buffer, largest_order
from layerbook.engines.gpu.runtime import THREADS, Command
from layerbook.engines.gpu.source import TYPES, Kernel, Operand, code, literal
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import HALF, DType, Shape
from layerbook.ops.types import is_float, limits

ELEMENTS = 4  # output elements per thread
_LONGEST = 256  # items that one thread reduces, which keeps float32 sums accurate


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

    def after(
        self,
        fill: Callable[[Buffer], list[Command]],
        dtype: DType,
        order: Sequence[int] | None = None,
    ) -> list[Command]:
        """Commands for a producer that cannot fuse an epilogue, such as cuDNN.

        `fill` writes a dense array of this dtype and order; the epilogue follows as its own kernel.
        """
        if self.only_stores and self.out.dtype == dtype and self.out.is_dense(order):
            return fill(self.out)
        values = Buffer.new(self.out.shape, dtype, order)
        return fill(values) + apply(self.expression, [values, *self.operands], self.out)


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
) -> list[Command]:
    """Launch the C in `body` for each output element, with an offset for each of `strides`."""
    out = epilogue.out
    if not out.size:
        return []
    kernel.macros["ELEMENTS"] = ELEMENTS
    kernel.walk("element", out.shape, {**epilogue.add_to(kernel), **strides}, out.order)
    text = code("elementwise").replace('#include "body"', body)
    return [kernel.launch(epilogue.named(name), text, -(-out.size // (THREADS * ELEMENTS)))]


def apply(expression: FusedExpression, operands: Sequence[Operand], out: Buffer) -> list[Command]:
    return for_each("", "", Kernel(), {}, GpuEpilogue(expression, operands, out))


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
    # Each thread reduces at least 8 items. If the innermost axis is kept, a block takes 32
    # neighbouring outputs, so that reads fill a cache line.
    most = THREADS if adjacent else THREADS // min(_power_of_two(out.size), 32)
    lanes = min(_power_of_two(items // 8), most)
    parts = max(-(-items // (lanes * _LONGEST)), 1)
    target = Buffer.new((parts, *out.shape), out.dtype) if parts > 1 else view(out, (1, *out.shape))

    kernel, full = Kernel(mode, T=TYPES[expression.dtype], LOWEST="-INFINITY"), (parts, *shape)
    if not is_float(dtype := np.dtype(expression.dtype)):
        kernel.macros["LOWEST"] = literal(limits(dtype)[0], dtype)
        if mode != "Max":
            kernel.macros["T"] = "u64"  # which wraps around, where signed overflow is undefined
    kernel.array("out", target)
    strides = kernel.expression(expression, operands, full)
    kernel.walk("item", full, strides, [axis + 1 for axis in reduced])
    strides |= {"out": target.strides, "part": (1, *[0] * len(shape))}
    kept = kernel.walk("kept", full, strides, [0, *(i + 1 for i in order if i not in reduced)])
    width = THREADS // lanes
    kernel.numbers.update(lanes=lanes, width=width, adjacent=int(adjacent), chunk=lanes * _LONGEST)
    kernel.numbers["divisor"] = dtype.type(1 if parts > 1 else divisor)
    name = GpuEpilogue(expression, operands, out).named(f"reduce {mode.lower()}")
    steps: list[Command] = [kernel.launch(name, code("reduce"), -(-kept // width))]
    if parts > 1:
        plain, whole = FusedExpression((expression.dtype,)), view(out, (1, *out.shape))
        steps += reduce(mode, plain, [target], target.shape, whole, divisor)
    return steps


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
