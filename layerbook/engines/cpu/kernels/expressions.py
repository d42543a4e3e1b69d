"""Code generation for fused expressions, on their own and as another kernel's epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import Destination
from layerbook.engines.cpu.kernels.bridge import resolved, traced
from layerbook.engines.cpu.kernels.mathematics import PRIMITIVES, cast
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Operand, Vector, concatenated, split
from layerbook.ops.fusion import FusedExpression
from layerbook.ops.graph import DType

# Vectors evaluated together. With 32 registers, more would spill. With 16 they spill in any case,
# and more of them hide the latency of a long expression.
_TOGETHER = 6 if target.REGISTERS == 16 else 2


def evaluate(expression: FusedExpression, inputs: Sequence[Vector]) -> Vector:
    values = list(inputs)
    for function, dtype, positions in expression.instructions:
        arguments = [values[position] for position in positions]
        if function == "cast":
            values.append(cast(arguments[0], np.dtype(dtype)))
        else:
            values.append(PRIMITIVES[function](*arguments))
    return values[-1] if expression.instructions else values[0]


def number_in(word: Vector, dtype: DType) -> Vector:
    """Decode a scalar operand from the word that holds its bits."""
    return word.cast(np.dtype(f"u{dtype.itemsize}")).bits_as(dtype)


class EpilogueEmitter:
    """Emits an epilogue: a fused expression whose input 0 is the kernel's own result.

    `kinds` says what each other input is: a scalar ("number"), one value per channel ("channel"),
    or an array of the output's shape ("full"), such as a residual.
    """

    def __init__(self, expression: FusedExpression, kinds: tuple[str, ...]) -> None:
        self.expression, self.kinds, self.dtype = expression, kinds, np.dtype(expression.inputs[0])
        self.open = traced(self._open)

    def _open(self, out: Destination, bases: Vector) -> tuple[Any, ...]:
        start = out.side_input.data.address()  # where this kernel's part of a full operand begins

        def operand(word: Vector, kind: str) -> Vector | Pointer:
            if kind == "number":
                return number_in(word, self.dtype)
            return Pointer.at(resolved(word, bases) + (start if kind == "full" else 0), self.dtype)

        return tuple(operand(out.operands[i], kind) for i, kind in enumerate(self.kinds))

    def __call__(
        self,
        ys: Sequence[Vector],
        operands: Any,
        channel: Vector,
        places: Sequence[Vector],
        count: Operand | None = None,
    ) -> list[Vector]:
        """Apply the epilogue to several pixels. `places` are their offsets in full operands."""
        lanes, results = ys[0].lanes, []
        for some in (slice(i, i + _TOGETHER) for i in range(0, len(ys), _TOGETHER)):
            inputs = [concatenated(ys[some])]
            for x, kind in zip(operands, self.kinds):
                if kind == "number":
                    inputs.append(inputs[0].filled(x))
                else:
                    starts = places[some] if kind == "full" else [channel]
                    loaded = [(x + start).load(lanes, count) for start in starts]
                    inputs.append(concatenated(loaded * (len(ys[some]) // len(loaded))))
            results += split(evaluate(self.expression, inputs), lanes)[: len(ys[some])]
        return results

    def prefetch(self, operands: Any, place: Vector) -> None:
        for x, kind in zip(operands, self.kinds):
            if kind == "full":
                (x + place).prefetch()
