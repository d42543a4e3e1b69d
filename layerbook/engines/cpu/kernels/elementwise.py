"""Elementwise expressions, reductions and transposes over arrays with any strides.

One kernel, `loop_nest`, iterates over tiles and calls a body on each. Only the body is compiled for
each expression, and it does not depend on shapes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import FRAME_HEAD, OPERAND, LoopNest
from layerbook.engines.cpu.kernels.bridge import (
    Kernel,
    inline,
    invoke,
    kernel,
    reader,
    resolved,
    span,
    traced,
)
from layerbook.engines.cpu.kernels.expressions import evaluate, number_in
from layerbook.engines.cpu.kernels.mathematics import REDUCTIONS
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    branch,
    concatenated,
    first_lanes,
    folded_to,
    gathered,
    splat,
    split,
    when,
    where,
)
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import DType
from layerbook.ops.types import BYTE, is_float, limits

# Sums are accumulated in blocks of this many vectors, to limit rounding error.
BLOCK = 64
_TOGETHER = 4  # rows reduced together, to hide the latency of each accumulation
AHEAD = 2048  # prefetch distance in bytes
_DOWN_AHEAD = 512  # the same in a reduction down columns, which reads many rows at once
_SHORT_ROW = 1024  # bytes
_ROW_BLOCK = 8  # rows that are read side by side, few enough for the prefetcher to follow


def loop_nest() -> Kernel:
    read, resolve = reader(LoopNest), traced(resolved)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        s = read(words, bases)
        frame = s.scratch
        for i in range(FRAME_HEAD + OPERAND * s.arrays):
            frame[i] = s.frame[i]
        start, stop = span(s.tiles, work_item)
        for tile in range(start, stop):
            for i in range(s.arrays):
                frame[FRAME_HEAD + OPERAND * i] = resolve(s.operands[i * (s.axes + 1)], bases)
            rest, rows, columns = tile, s.rows, s.columns
            for axis in range(s.axes - 1, -1, -1):
                index = 0
                if s.lengths[axis] > 1:
                    rest, index = rest // s.lengths[axis], rest % s.lengths[axis]
                    for i in range(s.arrays):
                        stride = s.operands[i * (s.axes + 1) + 1 + axis]
                        frame[FRAME_HEAD + OPERAND * i] += index * stride
                if axis == s.axes - 1:
                    columns = min(s.column_chunk, columns - index * s.column_chunk)
                elif axis == s.axes - 2:
                    rows = min(s.row_chunk, rows - index * s.row_chunk)
            invoke(s.body, frame, rows, columns)

    return run


def operands_of(frame: Pointer, count: int) -> tuple[Any, ...]:
    """Each operand's address, row stride and column stride."""
    return tuple(
        tuple(frame[FRAME_HEAD + OPERAND * i + j] for j in range(OPERAND)) for i in range(count)
    )


def row_start(operand: Any, dtype: DType, row: Vector) -> Pointer:
    offset: Vector = row * operand[1]
    return Pointer.at(operand[0], dtype) + offset


def _load(
    operand: Any, dtype: DType, rows: Sequence[Vector], column: Vector, count: Vector, lanes: int
) -> Any:
    """Load the same columns of each row as one vector. Several rows need column stride 0 or 1."""
    starts, stride = [row_start(operand, dtype, row) for row in rows], operand[2]

    def prefetch() -> None:
        for start in starts:
            (start + column + AHEAD // dtype.itemsize).prefetch(nearest=True)

    def adjacent() -> Any:
        if len(rows) > 1:  # the hardware prefetcher is too slow to start on short rows
            when(column < 4 * lanes, prefetch)
        return branch(
            count >= lanes,
            lambda: concatenated([(start + column).load(lanes) for start in starts]),
            lambda: concatenated(
                [(start + column).load(lanes, count, short=True) for start in starts]
            ),
        )

    def repeated() -> Vector:
        return concatenated([splat(start[0], dtype, lanes) for start in starts])

    def strided() -> Vector:
        columns = (column + where(count > lane, count.filled(lane), 0) for lane in range(lanes))
        return gathered([starts[0][each * stride] for each in columns])

    others = repeated if len(rows) > 1 else lambda: branch(stride.equals(0), repeated, strided)
    return branch(stride.equals(1), adjacent, others)


def _evaluator(
    expression: FusedExpression, numbers: tuple[bool, ...]
) -> tuple[int, Callable[..., Vector]]:
    """The lane count, and a function that evaluates the expression at given rows and columns."""
    dtypes = [BYTE if name == "bool" else np.dtype(name) for name in expression.inputs]
    lanes = min(
        target.lanes(np.dtype(step.dtype)) for step in expression.instructions or [expression]
    )

    def values(operands: Any, rows: Sequence[Vector], column: Vector, count: Vector) -> Vector:
        inputs = [
            splat(number_in(operand[2], dtype), dtype, lanes * len(rows))
            if number
            else _load(operand, dtype, rows, column, count, lanes)
            for operand, dtype, number in zip(operands[1:], dtypes, numbers)
        ]
        return evaluate(expression, inputs)

    return lanes, values


def apply(expression: FusedExpression, numbers: tuple[bool, ...]) -> Kernel:
    """A body that evaluates the expression over a tile. The output's column stride is 1."""
    lanes, values = _evaluator(expression, numbers)
    operands_in = traced(lambda frame: operands_of(frame, 1 + len(numbers)))

    @traced
    def write(operands: Any, row: Vector, column: Vector, count: Vector) -> None:
        y = values(operands, [row], column, count)
        (row_start(operands[0], y.dtype, row) + column).store(y, count)

    @kernel
    def body(frame: Any, rows: int, columns: int) -> None:
        operands = operands_in(frame)
        for row in range(rows):
            for column in range(0, columns, lanes):
                write(operands, row, column, columns - column)

    return body


def reduce(expression: FusedExpression, numbers: tuple[bool, ...], mode: str) -> Kernel:
    """A body that reduces the expression along a tile's rows or columns, then divides."""
    (lanes, values), (identity, step) = _evaluator(expression, numbers), REDUCTIONS[mode]
    dtype = np.dtype(expression.dtype)
    identity, is_real = max(identity, limits(dtype)[0]), is_float(dtype)
    operands_in = traced(lambda frame: operands_of(frame, 1 + len(numbers)))
    empty = traced(lambda: splat(identity, dtype, lanes))
    combine = traced(lambda total, more: step(total, more))

    def taken(operands: Any, rows: Sequence[Vector], column: Vector, count: Vector) -> Any:
        y = values(operands, rows, column, count)

        def padded() -> Vector:
            return concatenated(
                [where(first_lanes(count, lanes), x, identity) for x in split(y, lanes)]
            )

        return branch(count >= lanes, lambda: y, padded)

    def row_totals(height: int) -> Any:
        start = traced(lambda: splat(identity, dtype, lanes * height))

        # Rows that are far apart each make one long stream, which the prefetcher can follow.
        rows_from = traced(lambda top, apart: tuple(top + apart * i for i in range(height)))
        accumulate = traced(
            lambda total, operands, rows, at: step(total, taken(operands, rows, *at))
        )

        @traced
        def write(operands: Any, rows: Any, total: Vector, divisor: Vector) -> None:
            results = folded_to(height, step, total)
            results = results / divisor if mode == "Sum" and is_real else results
            for i, row in enumerate(rows):
                row_start(operands[0], dtype, row)[0] = results.lane(i)

        @inline
        def totals(operands: Any, top: int, count: int, columns: int, divisor: int) -> None:
            for row in range(top, top + count):
                rows, total, left = rows_from(row, count), start(), 0
                while True:
                    part, right = start(), min(left + BLOCK * lanes, columns)
                    for column in range(left, right, lanes):
                        part = accumulate(part, operands, rows, (column, columns - column))
                    total, left = combine(total, part) if left else part, right
                    if right == columns:
                        break
                write(operands, rows, total, divisor)

        return totals

    # With more than two arrays one row hides latency, and unrolling would take seconds to compile.
    height = _TOGETHER if numbers.count(False) <= 2 else 1
    together = row_totals(height) if height > 1 else inline(lambda a, b, c, d, e: None)
    alone = row_totals(1)

    @traced
    def has_no_gaps(operands: Any) -> Vector:
        strides = [x[2] for x, number in zip(operands[1:], numbers) if not number]
        bits: Vector = functools.reduce(operator.or_, strides, operands[0][2].filled(1))
        return bits.equals(1)  # so each is 0 or 1

    @traced
    def accumulate(totals: Any, operands: Any, row: Vector, column: Vector, count: Vector) -> Any:
        """Rotate the accumulators, so that no addition waits for the previous one."""
        for operand, name, number in zip(operands[1:], expression.inputs, numbers):
            if not number:  # two arrays make more streams than the hardware prefetcher follows
                own = BYTE if name == "bool" else np.dtype(name)
                # Rows that lie close together are soon used up, so the next block is fetched.
                is_short = operand[1] <= _SHORT_ROW // own.itemsize
                ahead = where(is_short, operand[1] * 2 * _ROW_BLOCK, _DOWN_AHEAD // own.itemsize)
                (row_start(operand, own, row) + column + ahead).prefetch(True)
        return *totals[1:], step(totals[0], taken(operands, [row], column, count))

    @traced
    def write_columns(
        operands: Any, column: Vector, count: Vector, total: Vector, first: Vector, divisor: Vector
    ) -> None:
        out = Pointer.at(operands[0][0], dtype) + column
        total = branch(first, lambda: total, lambda: step(out.load(lanes, count), total))
        if is_real:
            total = branch(divisor.equals(1), lambda: total, lambda: total / divisor)
        out.store(total, count)

    @kernel
    def body(frame: Any, rows: int, columns: int) -> None:
        operands, along_rows, divisor = operands_in(frame), frame[0], frame[1]
        if along_rows:
            each = rows // height if height > 1 and has_no_gaps(operands) else 0
            together(operands, 0, each, columns, divisor)
            alone(operands, each * height, rows - each * height, columns, divisor)
            return
        for top in range(0, max(rows, 1), _ROW_BLOCK):
            bottom = min(top + _ROW_BLOCK, rows)
            by = divisor if bottom == rows else 1
            for column in range(0, columns, lanes):
                part = empty(), empty()
                for row in range(top, bottom):
                    part = accumulate(part, operands, row, column, columns - column)
                write_columns(
                    operands, column, columns - column, combine(part[0], part[1]), top == 0, by
                )

    return body


def transpose(itemsize: int) -> Kernel:
    """A body that copies a tile: the input's row stride and the output's column stride are 1."""
    dtype = np.dtype(f"f{itemsize}")
    lanes = target.lanes(dtype)
    operands_in = traced(lambda frame: operands_of(frame, 2))
    halves = [[i // 2 + i % 2 * lanes + start for i in range(lanes)] for start in (0, lanes // 2)]

    @traced
    def square(operands: Any, row: Vector, rows: Vector, column: Vector, columns: Vector) -> None:
        out, x = operands
        columns_in = (column + where(columns > i, columns.filled(i), 0) for i in range(lanes))
        start = row_start(x, dtype, row)
        vectors = [(start + each * x[2]).load(lanes, rows) for each in columns_in]
        for _ in range(lanes.bit_length() - 1):  # this many perfect shuffles are a transpose
            pairs = zip(vectors, vectors[lanes // 2 :])
            vectors = [a.shuffled(half, b) for a, b in pairs for half in halves]
        for i, vector in enumerate(vectors):
            place = row_start(out, dtype, row + i) + column
            when(rows > i, lambda: place.store(vector, columns))  # noqa: B023

    @kernel
    def body(frame: Any, rows: int, columns: int) -> None:
        operands = operands_in(frame)
        for row in range(0, rows, lanes):
            for column in range(0, columns, lanes):
                square(operands, row, rows - row, column, columns - column)

    return body
