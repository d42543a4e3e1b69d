"""Plans copies, elementwise expressions and reductions as tiled loop nests."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.engines.buffers import Buffer, Loop, largest_order, merged, round_up
from layerbook.engines.cpu import library, target
from layerbook.engines.cpu.arguments import LoopNest
from layerbook.engines.cpu.gemm import plain
from layerbook.engines.cpu.schedule import KernelCall, Schedule
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import DType, Shape

# The longest reductions in one tile, along a row and down a column. Longer ones are split, which
# bounds rounding error and lets threads share them.
_LONGEST_ROW, _LONGEST_COLUMN = 1 << 17, 1 << 10
_SHORT_ROW = 4
_TRANSPOSED_TILE = 128  # elements on a side, so that both arrays' lines stay in the cache


class Number(NamedTuple):
    """A scalar operand, as its raw bits."""

    bits: int
    dtype: DType


Operand = Buffer | Number


def copy(schedule: Schedule, source: Operand, out: Buffer) -> None:
    if isinstance(source, Buffer) and out.dtype.itemsize >= 4 and out.size:
        source = source.broadcast(out.shape)
        loops = _loops(out.order, [out, source])
        across = [loop for loop in loops[:-1] if loop[1][1] == 1]
        if across and loops[-1][1][0] == 1 and loops[-1][1][1] not in (0, 1):
            loops.remove(across[-1])
            loops.insert(-1, across[-1])
            chunks = _TRANSPOSED_TILE, _TRANSPOSED_TILE
            if loops[-1][0] < _TRANSPOSED_TILE:
                chunks = round_up(_TRANSPOSED_TILE**2 // loops[-1][0], 16), _TRANSPOSED_TILE
            body = "elementwise.transpose", out.dtype.itemsize
            add_loop_nest(schedule, "transpose", body, [out, source], loops, out.size / 2, chunks)
            return
    apply(schedule, plain(out.dtype), [source], out)


def apply(
    schedule: Schedule, expression: FusedExpression, operands: Sequence[Operand], out: Buffer
) -> None:
    if not out.size:
        return
    arrays = [out, *_readable(schedule, operands, out.shape, out.order)]
    loops = _loops(out.order, arrays)
    # The kernel needs an inner output stride of 1. It gathers a whole vector from a strided row,
    # however short, so such a row is faster one element at a time.
    length, strides = loops[-1] if loops else (0, (0,))
    if strides[0] != 1 or (length <= _SHORT_ROW and not {0, 1}.issuperset(strides)):
        loops.append((1, (1,) * len(arrays)))
    loops = _with_rows(loops, len(arrays))
    work = _work(expression, loops)
    rows, columns = loops[-2][0], loops[-1][0]
    wanted = -(-schedule.work_items(work) // prod(length for length, _ in loops[:-2]))
    chunks = -(-rows // wanted), round_up(-(-columns // -(-wanted // rows)), 64)
    body = "elementwise.apply", expression, _numbers(operands)
    add_loop_nest(schedule, _name(expression), body, arrays, loops, work, chunks)


def reduce(
    schedule: Schedule,
    expression: FusedExpression,
    operands: Sequence[Operand],
    axes: Sequence[int],
    mode: str,
    shape: Shape,
    divisor: int,
) -> Buffer:
    """Evaluate an expression over `shape` and reduce it, in several passes if it is long."""
    order = leading_order(operands, shape)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    out = Buffer.new(kept, np.dtype(expression.dtype), order)
    if out.size:
        # Compile the second-pass kernel now, so that a longer input never triggers compilation.
        library.address("elementwise.reduce", FusedExpression((expression.dtype,)), (False,), mode)
        arrays = [out.broadcast(shape), *_readable(schedule, operands, shape, order)]
        _reduce(schedule, expression, mode, divisor, arrays, _loops(order, arrays))
    return out


def _reduce(
    schedule: Schedule,
    expression: FusedExpression,
    mode: str,
    divisor: int,
    arrays: list[Operand],
    loops: list[Loop],
) -> None:
    """Add one reduction pass, and any that follow. A loop with output stride 0 is reduced."""
    out, idle = arrays[0], (1, (0,) * len(arrays))
    assert isinstance(out, Buffer)
    if any(length == 0 for length, _ in loops):  # empty input: still write the identity
        loops = [loop for loop in loops if loop[1][0]] + [(0, idle[1])]
    *outer, inner = loops or [idle]
    along_rows = inner[1][0] == 0
    candidates = [loop for loop in outer if (loop[1][0] != 0) == along_rows]
    rows = max(reversed(candidates), key=lambda loop: loop[0], default=idle)
    if candidates:
        outer.remove(rows)
    work = _work(expression, [*outer, rows, inner])
    wanted = -(-schedule.work_items(work) // prod(length for length, _ in outer))
    if along_rows:
        chunks = -(-rows[0] // wanted), _LONGEST_ROW
    else:
        wanted = -(-wanted // -(-rows[0] // _LONGEST_COLUMN))
        chunks = _LONGEST_COLUMN, round_up(-(-inner[0] // wanted), 64)

    # Tiles that reduce into the same output each write a partial result, which a second pass
    # combines.
    split = -(-(inner if along_rows else rows)[0] // chunks[along_rows])
    copies, size = max(split, 1), out.block.size // out.dtype.itemsize
    for i, (length, strides) in enumerate(outer):
        if strides[0] == 0:
            outer[i], copies = (length, (copies * size, *strides[1:])), copies * length
    partial = Buffer.new((copies, size), out.dtype) if copies > 1 else out
    body = "elementwise.reduce", expression, _numbers(arrays[1:]), mode
    head = along_rows, 1 if copies > 1 else divisor
    name, loops = f"{_name(expression)}, {mode.lower()}", [*outer, rows, inner]
    add_loop_nest(schedule, name, body, [partial, *arrays[1:]], loops, work, chunks, [size], head)
    if copies > 1:
        again = merged([(copies, (0, size)), (size, (1, 1))])
        _reduce(schedule, plain(out.dtype), mode, divisor, [out, partial], again)


def leading_order(operands: Sequence[Operand], shape: Shape) -> list[int]:
    return largest_order([x for x in operands if isinstance(x, Buffer)], shape)


def _readable(
    schedule: Schedule, operands: Sequence[Operand], shape: Shape, order: Sequence[int]
) -> list[Operand]:
    """Broadcast the operands, and reorder any whose inner loop would otherwise be strided."""
    inner = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    result: list[Operand] = []
    for x in operands:
        if isinstance(x, Buffer):
            x = x.broadcast(shape)
            crossed = inner is not None and x.strides[inner] not in (0, 1) and 1 in x.strides
            if crossed and x.dtype.itemsize >= 4 and len(operands) > 1 and x.size:
                own = tuple(n if stride else 1 for n, stride in zip(shape, x.strides))
                source, x = (
                    Buffer(x.block, x.dtype, own, x.strides, x.start),
                    Buffer.new(own, x.dtype, order),
                )
                copy(schedule, source, x)
                x = x.broadcast(shape)
        result.append(x)
    return result


def _loops(order: Sequence[int], arrays: Sequence[Operand]) -> list[Loop]:
    first = arrays[0]
    assert isinstance(first, Buffer)
    return merged(
        (first.shape[axis], tuple(x.strides[axis] if isinstance(x, Buffer) else 0 for x in arrays))
        for axis in order
    )


def _with_rows(loops: list[Loop], arrays: int) -> list[Loop]:
    """Ensure two inner loops. If they make a tiny tile, use the longest outer loop as its rows."""
    if len(loops) < 2:
        return [(1, (0,) * arrays), *loops]
    if loops[-2][0] * loops[-1][0] < 256:
        longest = max(range(len(loops) - 1), key=lambda i: loops[i][0])
        loops.insert(-1, loops.pop(longest))
    return loops


def _numbers(operands: Sequence[Operand]) -> tuple[bool, ...]:
    return tuple(isinstance(x, Number) for x in operands)


def _name(expression: FusedExpression) -> str:
    return " ".join(dict.fromkeys(step.function for step in expression.instructions)) or "copy"


_COSTLY = {"exp", "expm1", "sigmoid", "gelu", "log", "log1p", "tanh", "erf", "power", "sin", "cos"}


def _work(expression: FusedExpression, loops: Sequence[Loop]) -> float:
    vectors = -(-loops[-1][0] // target.lanes(np.dtype(expression.dtype)))
    cycles = 4 + sum(10 if step.function in _COSTLY else 0.5 for step in expression.instructions)
    return prod(length for length, _ in loops[:-1]) * (vectors * cycles + 2)


def add_loop_nest(
    schedule: Schedule,
    name: str,
    body: tuple[Any, ...],
    arrays: Sequence[Operand],
    loops: Sequence[Loop],
    work: float,
    chunks: tuple[int, int],
    copy_sizes: Sequence[int] = (),
    head: tuple[int, int] = (0, 0),
) -> None:
    """Add a step whose last two loops are a tile's rows and columns, cut into `chunks`.

    The first arrays may be reduced into. Each chunk then writes its own partial result, and these
    lie `copy_sizes` apart.
    """
    inner = loops[-2:]
    steps = list(loops[:-2])
    for (length, strides), chunk in zip(inner, chunks):
        apart = (s * chunk or size for s, size in zip_longest(strides, copy_sizes, fillvalue=0))
        steps.append((max(-(-length // chunk), 1), tuple(apart)))
    operands: list[object] = []
    frame = [int(word) for word in head]
    for i, x in enumerate(arrays):
        operands += [x if isinstance(x, Buffer) else 0]
        operands += [strides[i] * x.dtype.itemsize for _, strides in steps]
        frame += [0, inner[0][1][i], x.bits if isinstance(x, Number) else inner[1][1][i]]
    tiles = schedule.share(prod(length for length, _ in steps), work)
    arguments = LoopNest(
        body=library.address(*body),
        tiles=tiles,
        axes=len(steps),
        lengths=[length for length, _ in steps],
        rows=inner[0][0],
        row_chunk=chunks[0],
        columns=inner[1][0],
        column_chunk=chunks[1],
        arrays=len(arrays),
        operands=operands,
        frame=frame,
        scratch=schedule.scratch(len(frame)),
    )
    schedule.add(name, tiles.work_items, KernelCall(("elementwise.loop_nest",), arguments))
