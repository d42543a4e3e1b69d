"""Symbolic lengths. Calls are lowered for plain integers, so engines never meet these."""

from layerbook.dims.algebra import Dim, Length, UndecidedError, maximum, minimum, named, scaled
from layerbook.dims.facts import (
    Facts,
    are_numbers,
    expect_at_least,
    expect_broadcast,
    expect_equal,
    expect_same_shape,
    known_at_least,
    known_equal,
    same_shape,
    tentatively,
)
from layerbook.dims.parsing import evaluated

__all__ = [
    "Dim",
    "Facts",
    "Length",
    "UndecidedError",
    "are_numbers",
    "evaluated",
    "expect_at_least",
    "expect_broadcast",
    "expect_equal",
    "expect_same_shape",
    "known_at_least",
    "known_equal",
    "maximum",
    "minimum",
    "named",
    "same_shape",
    "scaled",
    "tentatively",
]  # fmt: skip
