"""Gather and scatter. Every index is checked: see `ops.indexing.Indexing`."""

from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import Move, MoveOffsets
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span, traced
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, splat

_LAST_AXIS = MoveOffsets(table=0, selection=1, indices=1)


def move(dtype_name: str, index_name: str, mode: str) -> Kernel:
    """`mode` is "gather", or for a scatter "add" or "overwrite"."""
    dtype, gathers, adds = np.dtype(dtype_name), mode == "gather", mode == "add"
    # Elements that are only copied go as unsigned integers, which every type can.
    dtype = dtype if adds else np.dtype(f"u{dtype.itemsize}")
    read, lanes = reader(Move, dtype), target.lanes(dtype)
    typed = traced(lambda pointer: Pointer.at(pointer.address(), np.dtype(index_name)))
    clear = traced(lambda x, count: x.store(splat(0, dtype, lanes), count))

    @traced
    def move_vector(entry: Pointer, selected: Pointer, count: Vector) -> None:
        source, out = (entry, selected) if gathers else (selected, entry)
        x = source.load(lanes, count)
        out.store(out.load(lanes, count) + x if adds else x, count)

    @inline
    def move_elements(m: Any, table: Any, selection: Any, indices: Any, step: Any) -> None:
        for j in range(m.columns):
            i, selected = np.int64(indices[j * step.indices]), selection + j * step.selection
            if np.uint64(i) >= np.uint64(m.length):  # one test for both ends of the usual range
                if not -m.length <= i < 0:
                    if gathers:
                        selected[0] = 0
                    continue
                i += m.length
            entry = table + (i * m.stride + j * step.table)
            if gathers:
                selected[0] = entry[0]
            else:
                entry[0] = entry[0] + selected[0] if adds else selected[0]

    @inline
    def move_row(m: Any, row: int) -> None:
        table, selection, indices, step = m.table, m.selection, typed(m.indices), m.column
        for k in range(m.depth):
            loop, n = m.loops + 4 * k, row
            if k + 1 < m.depth:
                row, n = row // loop[0], row % loop[0]
            table, selection = table + n * loop[1], selection + n * loop[2]
            indices = indices + n * loop[3]
        i = indices[0] + m.length if indices[0] < 0 else indices[0]
        if step.indices == 0 and step.table == step.selection == 1 and 0 <= i < m.length:
            for j in range(0, m.columns, lanes):  # one index for a whole row, as in an embedding
                move_vector(table + (i * m.stride + j), selection + j, m.columns - j)
        else:
            move_elements(m, table, selection, indices, step)

    @inline
    def clear_unit(m: Any, unit: int) -> None:
        for i in range(0, m.cleared, lanes):
            clear(m.table + (unit * m.cleared + i), m.cleared - i)

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        m = read(words, bases)
        start, stop = span(m.units, work_item)
        if m.depth == m.rows == 1 and m.column == _LAST_AXIS:
            # Pooling's case. Constant strides halve the time that planes of 4x4 take.
            a, b, c = m.loops[1], m.loops[2], m.loops[3]
            for n in range(start, stop):
                clear_unit(m, n)
                indices = typed(m.indices) + n * c
                move_elements(m, m.table + n * a, m.selection + n * b, indices, _LAST_AXIS)
            return
        for unit in range(start, stop):
            clear_unit(m, unit)
            for row in range(unit * m.rows, (unit + 1) * m.rows):
                move_row(m, row)

    return run
