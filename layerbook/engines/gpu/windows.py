"""Launches of pooling kernels, which read their windows from tables. 1-D input is one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from layerbook.engines.buffers import Buffer, round_up
from layerbook.engines.gpu import loops, vectors
from layerbook.engines.gpu.loops import GpuEpilogue, view
from layerbook.engines.gpu.runtime import Command
from layerbook.engines.gpu.source import TYPES, Kernel, Operand, code
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import INDEX, Array, DType, Shape
from layerbook.ops.pooling import DRAW_RANGE, SCALED_MODES, ArgPool, Pool, safe_range
from layerbook.ops.windows import Runs, Sliding, Windows, down_and_across

LONG_SUM = 1024  # more float32 elements than this, added one by one, can miss the tolerance
_SMALL = 3  # windows up to this size on each side are unrolled
_LONGEST_SPAN = 64  # elements of a row that a thread keeps in registers


@dataclass(frozen=True)
class Regions(Windows):
    """Windows that cover every position that fractional max pooling could have drawn.

    A drawn window starts within one element of its evenly spaced position, plus float32's rounding.
    """

    size: int

    def runs(self) -> Runs:
        last, slack = self.length - self.size, 1 + self.length // 2**20
        even = last - np.arange(self.count)[::-1] * last // max(self.count - 1, 1)  # rounded up
        first = np.maximum(even - 1 - slack, 0)
        return Runs(first, np.minimum(even + slack, last) + self.size - first)


def planar(shape: Shape) -> Shape:
    return (*shape[:2], 1, *shape[2:]) if len(shape) == 3 else shape


def _table(array: Array, axis: int, dtype: DType = INDEX) -> Buffer:
    """A table with an entry or a row for each window, along `axis`: 0 for rows, 1 for columns."""
    table = Buffer.of(np.ascontiguousarray(array, dtype))
    return Buffer(
        table.block, dtype, (len(array), 1)[: 2 - axis], (table.strides[0], 0)[: 2 - axis]
    )


def _placed(kernel: Kernel, runs: Sequence[Runs]) -> dict[str, Operand]:
    rows, columns = runs
    kernel.numbers.update(row_step=rows.step, column_step=columns.step)
    tables: dict[str, Operand] = {"tops": _table(rows.first, 0), "lefts": _table(columns.first, 1)}
    sides = np.concatenate([rows.sizes, columns.sizes])
    if sides.max() <= _SMALL:
        kernel.macros["SMALL"] = max(sides.max(), 2)
    if (sides == kernel.macros.get("SMALL")).all():  # all windows are full: no bounds tests
        kernel.macros.update(READ_heights="SMALL", READ_widths="SMALL")
        return tables
    return tables | {"heights": _table(rows.sizes, 0), "widths": _table(columns.sizes, 1)}


def _launch(
    name: str,
    kernel: Kernel,
    tables: dict[str, Operand],
    planes: dict[str, Buffer],
    epilogue: GpuEpilogue,
    across: Windows | None = None,
    **strides: Shape,
) -> list[Command]:
    """`tables` are indexed by output element, and `planes` by the elements of its window.

    `across` are the windows along a row, if the kernel may take several of them at once.
    """
    epilogue = epilogue.split(planar(epilogue.out.shape))
    out, pitches = epilogue.out, {}
    strides |= kernel.operands(tables, out.shape)
    for key, x in planes.items():
        kernel.array(key, x := view(x, planar(x.shape)))
        sample, channel, row, column = x.broadcast(x.shape).strides
        kernel.numbers.update({f"{key}_row": row, f"{key}_column": column})
        strides[key], pitches[key] = (sample, channel, 0, 0), (row, column)
    if isinstance(across, Sliding):
        strides["span"] = 0, 0, 0, across.stride

    def widen(strides: Mapping[str, Sequence[int]]) -> None:
        lanes = vectors.widen(kernel, out.shape, out.order, strides, pitches)
        is_shared = not any(lanes.steps.get(key) for key in ("tops", "lefts"))
        if is_shared and lanes.packed.issuperset(planes):
            kernel.macros["SHARED_WINDOW"] = 1
        elif isinstance(across, Sliding) and lanes.width > 1 and lanes.steps["span"]:
            _along_rows(kernel, across)

    return loops.for_each(name, code("window", name.split()[0]), kernel, strides, epilogue, widen)


def _along_rows(kernel: Kernel, across: Sliding) -> None:
    """Let lanes that are neighbouring windows read their row in whole words, if it has them."""
    x, lanes = kernel.arrays["x"], kernel.lanes
    *outer, column = x.broadcast(x.shape).strides
    skipped = -across.before % lanes
    span = round_up(skipped + (lanes - 1) * across.stride + across.span, lanes)
    in_words = across.length % lanes == 0 and vectors.is_aligned(x, lanes, *outer)
    if column == 1 and in_words and span <= _LONGEST_SPAN:
        vectors.fetching(kernel, "x")
        kernel.macros.update(STRIDE=across.stride, DILATION=across.dilation, TAPS=across.size)
        kernel.macros.update(SKIPPED=skipped, SPAN=span)
        kernel.numbers.update(span_before=across.before + skipped, row_length=across.length)


def _give_safe_range(kernel: Kernel, dtype: DType) -> None:
    """The numbers that RESCALING reads."""
    numbers = np.array(safe_range(dtype), dtype)
    kernel.numbers.update(zip(("safe_limit", "scale_down", "scale_up"), numbers))


def pool(op: Pool, x: Buffer, epilogue: GpuEpilogue) -> list[Command]:
    dtype = epilogue.dtype
    if op.whole and op.mode != "MaxAbs":
        plain = FusedExpression((dtype.name,))
        out, rest = epilogue.following(dtype)
        return loops.reduce(op.mode, plain, [x], x.shape, out) + rest
    axes = down_and_across(op.windows)
    runs = [axis.runs() for axis in axes]
    long = prod(int(run.sizes.max()) for run in runs) > LONG_SUM
    kernel = Kernel(op.mode, TOTAL="double" if long else "T")
    tables = _placed(kernel, runs)
    if op.mode in SCALED_MODES:
        _give_safe_range(kernel, dtype)
    for i, (name, axis, run) in enumerate(zip(("row", "column"), axes, runs)):
        if op.mode == "Avg":
            tables[f"{name}_divisors"] = _table(axis.divisors(), i, dtype)
        if any(each.weights is not None for each in runs):
            kernel.macros["WEIGHTED"] = 1
            weights = np.ones((axis.count, run.sizes.max())) if run.weights is None else run.weights
            tables[f"{name}_weights"] = _table(weights, i, dtype)
    return _launch(f"pool {op.mode.lower()}", kernel, tables, {"x": x}, epilogue, axes[1])


def _arg_pool_kernel(mode: str, x: Buffer) -> Kernel:
    kernel = Kernel(mode, T=TYPES[x.dtype.name])
    kernel.numbers["width"] = x.shape[-1]
    return kernel


def arg_pool(op: ArgPool, x: Buffer, draws: Sequence[Buffer], out: Buffer) -> list[Command]:
    kernel = _arg_pool_kernel(op.mode, x)
    tables = _placed(kernel, [axis.runs() for axis in down_and_across(op.windows)])
    for each in draws:
        tables["draws"] = view(each.broadcast(out.shape), planar(out.shape))
        working = np.result_type(x.dtype, np.float32)
        kernel.numbers.update(draw_range=DRAW_RANGE, least_share=np.finfo(working).tiny)
        _give_safe_range(kernel, working)
    name, epilogue = f"argpool {op.mode.lower()}", GpuEpilogue.plain(out)
    return _launch(name, kernel, tables, {"x": x}, epilogue, op.windows[-1])


def arg_pool_in_regions(
    size: Shape, x: Buffer, tops: Buffer, lefts: Buffer, out: Buffer
) -> list[Command]:
    kernel = _arg_pool_kernel("Max", x)
    kernel.numbers.update(row_step=1, column_step=1)
    tables: dict[str, Operand] = {
        "tops": view(tops, (*tops.shape, 1)),
        "lefts": view(lefts, planar(lefts.shape)),
        "heights": np.int32(size[0]),
        "widths": np.int32(size[1]),
    }
    return _launch("argpool in regions", kernel, tables, {"x": x}, GpuEpilogue.plain(out))


def unpool(
    windows: Sequence[Windows], overwrite: bool, x: Buffer, picked: Buffer, epilogue: GpuEpilogue
) -> list[Command]:
    kernel = Kernel(*["OVERWRITE"] * overwrite)
    tables = _placed(kernel, [axis.covering() for axis in down_and_across(windows)])
    position = 0, 0, windows[-1].length, 1
    return _launch(
        "unpool", kernel, tables, {"x": x, "picked": picked}, epilogue, position=position
    )
