"""Two passes over each row while it is in the nearest cache: its sums, then what needs them."""

from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.kernels.bridge import Kernel, kernel, traced
from layerbook.engines.cpu.kernels.elementwise import AHEAD, BLOCK, operands_of, row_start
from layerbook.engines.cpu.kernels.expressions import evaluate
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, first_lanes, folded, splat, where
from layerbook.ops.fusion import FusedExpression

Formula = tuple[FusedExpression, tuple[int, ...]]  # with the positions of its operands


def two_passes(
    per_row: tuple[bool, ...],
    terms: tuple[tuple[str, Formula], ...],
    column_sums: tuple[Formula, ...],
    results: tuple[Formula, ...],
) -> Kernel:
    """A body for `loop_nest`. Its arrays are the column sums, the results, and then the inputs.

    The `terms` are each reduced along a row, by "Sum" or "Avg", and follow the inputs as operands
    of the other formulas. An input has adjacent columns, unless it has one value `per_row`. The
    row of a column sum is padded to whole vectors.
    """
    dtype, written = np.dtype(results[0][0].dtype), len(column_sums) + len(results)
    lanes = target.lanes(dtype)
    operands_in = traced(lambda frame: operands_of(frame, written + len(per_row)))
    zeros = traced(lambda: tuple(splat(0, dtype, lanes) for _ in terms))
    added = traced(lambda totals, parts: tuple(a + b for a, b in zip(totals, parts)))

    @traced
    def opened(operands: Any, row: Vector) -> Any:
        starts = [row_start(operand, dtype, row) for operand in operands]
        lone = [False] * written + [*per_row]
        return tuple(splat(x[0], dtype, lanes) if one else x for x, one in zip(starts, lone))

    def loaded(arrays: Any, column: Vector, count: Vector) -> list[Vector]:
        inputs = arrays[written:]
        return [(x + column).load(lanes, count) if isinstance(x, Pointer) else x for x in inputs]

    def value(formula: Formula, operands: list[Vector]) -> Vector:
        return evaluate(formula[0], [operands[i] for i in formula[1]])

    @traced
    def accumulate(parts: Any, arrays: Any, column: Vector, count: Vector) -> Any:
        for x in arrays[len(column_sums) :]:
            if isinstance(x, Pointer):
                (x + column + AHEAD // dtype.itemsize).prefetch(nearest=True)
        inputs, valid = loaded(arrays, column, count), first_lanes(count, lanes)
        return tuple(x + where(valid, value(term, inputs), 0) for x, (_, term) in zip(parts, terms))

    @traced
    def finished(totals: Any, columns: Vector) -> Any:
        sums = [splat(folded(lambda a, b: a + b, x), dtype, lanes) for x in totals]
        return tuple(x / columns if mode == "Avg" else x for x, (mode, _) in zip(sums, terms))

    @traced
    def write(arrays: Any, sums: Any, is_first: Vector, column: Vector, count: Vector) -> None:
        operands = [*loaded(arrays, column, count), *sums]
        for out, formula in zip(arrays, column_sums):
            so_far = where(is_first, 0, (out + column).load(lanes))
            (out + column).store(so_far + value(formula, operands))
        for out, formula in zip(arrays[len(column_sums) :], results):
            (out + column).store(value(formula, operands), count)

    @kernel
    def body(frame: Any, rows: int, columns: int) -> None:
        operands, whole = operands_in(frame), columns - columns % lanes
        for row in range(rows):
            arrays, totals = opened(operands, row), zeros()
            for left in range(0, whole, BLOCK * lanes):
                parts = zeros()
                for column in range(left, min(left + BLOCK * lanes, whole), lanes):
                    parts = accumulate(parts, arrays, column, lanes)
                totals = added(totals, parts)
            if whole < columns:
                totals = accumulate(totals, arrays, whole, columns - whole)
            sums = finished(totals, columns)
            for column in range(0, whole, lanes):
                write(arrays, sums, row == 0, column, lanes)
            if whole < columns:
                write(arrays, sums, row == 0, whole, columns - whole)

    return body
