"""Scales for the rows and columns of a GEMM's weights, which leave all of about one size.

The paired and the integer GEMM round each term relative to the largest in its sum. Weights that are
balanced keep that as accurate when some input or output channels are far smaller than others.
"""

import numpy as np

from layerbook.ops.graph import Array

_LEAST = 2.0**-80  # the smallest scale, which must not underflow when it is scaled again


def sizes(b: Array) -> tuple[Array, Array]:
    """Power-of-two scales for rows (at most 1) and columns, whose outer product is about |b|."""
    size = np.abs(b)
    totals = np.einsum("ij->i", size)  # not BLAS, whose rounding depends on its thread count
    live = totals != 0  # decided now, since later totals may underflow to 0

    def balanced(totals: Array) -> tuple[Array, Array]:
        rows = _rounded(totals / totals.max(), live)
        columns = np.einsum("i,ij->j", inverse(rows), size)
        return rows, _rounded(columns / len(rows), columns != 0)

    _, columns = balanced(totals)
    return balanced(np.einsum("ij,j->i", size, inverse(columns)))


def _rounded(sizes: Array, live: Array) -> Array:
    return np.where(live, np.exp2(np.round(np.log2(np.maximum(sizes, _LEAST)))), 0)


def inverse(sizes: Array) -> Array:
    return np.where(sizes == 0, 0, 1 / sizes)


def is_pruned(most_ignored: int, terms: int) -> bool:
    """Whether an output ignores far more of a pass's inputs than chance gives."""
    return most_ignored > 4 + terms / 32
