"""Formulas on vectors, and their use to finish another kernel's results as they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerbook.engines.cpu.arguments import Output
from layerbook.engines.cpu.kernels.bridge import resolved, traced
from layerbook.engines.cpu.kernels.mathematics import PRIMITIVES
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Operand, Vector, splat
from layerbook.ops.fusion import Formula
from layerbook.ops.graph import DType


def evaluate(formula: Formula, inputs: Sequence[Vector]) -> Vector:
    values = list(inputs)
    for function, dtype, positions in formula.steps:
        arguments = [values[position] for position in positions]
        if function == "cast":
            values.append(arguments[0].cast(np.dtype(dtype)))
        else:
            values.append(PRIMITIVES[function](*arguments))
    return values[-1] if formula.steps else values[0]


def number_in(word: Vector, dtype: DType) -> Vector:
    """A number whose bits the planner put in a word."""
    return word.cast(np.dtype(f"u{dtype.itemsize}")).bits_as(dtype)


class Finish:
    """A formula whose input 0 is a kernel's result.

    Each other input is of one kind: a "number", one value for each "band", or "full" size.
    """

    def __init__(self, formula: Formula, kinds: tuple[str, ...]) -> None:
        self.formula, self.kinds, self.dtype = formula, kinds, np.dtype(formula.dtype)
        self.open = traced(self._open)

    def _open(self, out: Output, bases: Vector) -> tuple[Any, ...]:
        start = out.beside.data.address()  # where this kernel's part of a full operand begins

        def operand(word: Vector, kind: str) -> Vector | Pointer:
            if kind == "number":
                return number_in(word, self.dtype)
            return Pointer.at(resolved(word, bases) + (start if kind == "full" else 0), self.dtype)

        return tuple(operand(out.operands[i], kind) for i, kind in enumerate(self.kinds))

    def shared(self, operands: Any, band: Vector, lanes: int, count: Operand | None = None) -> Any:
        """The operands, with those that are the same for every pixel loaded."""
        return [
            splat(x, self.dtype, lanes)
            if kind == "number"
            else (x + band).load(lanes, count)
            if kind == "band"
            else x
            for x, kind in zip(operands, self.kinds)
        ]

    def __call__(
        self, y: Vector, shared: Any, place: Vector, count: Operand | None = None
    ) -> Vector:
        """The formula's result, where `place` is the offset of y in the full operands."""
        loaded = ((x + place).load(y.lanes, count) if isinstance(x, Pointer) else x for x in shared)
        return evaluate(self.formula, [y, *loaded])
