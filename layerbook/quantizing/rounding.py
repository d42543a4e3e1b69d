"""Rounding weights to int8 so that a layer's outputs change least.

Inputs are correlated, so the error of rounding one weight can be partly undone by the weights that
are rounded after it. This is GPTQ (Frantar et al., 2022), within blocks of inputs, which keeps time
and memory proportional to the size of the weight.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from layerbook.ops.graph import DOUBLE, FLOAT, Array

_BLOCK = 256  # inputs whose errors may compensate each other
_STRIP = 16  # inputs whose errors are passed on to the rest of a block in one product
_DAMPING = 0.05  # trust in the samples' correlations stops at this share of an input's power
_LEAST_ROWS = 8


@dataclass
class Moments:
    """The sums of products of each two inputs in a block, as (blocks, inputs, inputs)."""

    sums: Array | None = None
    rows: int = 0

    def add(self, rows: Array) -> None:
        """Take in (rows, groups, terms)."""
        blocks = _in_blocks(np.nan_to_num(rows.swapaxes(0, 1), posinf=0, neginf=0))
        with np.errstate(all="ignore"):
            sums = blocks @ blocks.swapaxes(1, 2)
        self.sums = sums if self.sums is None else self.sums + sums
        self.rows += len(rows)


def in_int8(weight: Array, groups: int, moments: Moments) -> tuple[Array, Array]:
    """The integers and each output's scale, for a weight with its outputs on the first axis.

    An output's largest weight is always 127 or -127, since engines find the scale again from it.
    """
    matrix = weight.reshape(len(weight), -1)
    scales = np.maximum(matrix.max(1), -matrix.min(1)) / np.float32(127)
    steps = matrix / np.where(scales > 0, scales, 1)[:, None]
    sums = moments.sums
    if sums is not None and moments.rows >= _LEAST_ROWS and np.isfinite(sums).all():
        grouped = steps.reshape(groups, -1, steps.shape[1])
        blocks = _compensated(_in_blocks(grouped), sums)
        whole = blocks.reshape(groups, -1, grouped.shape[1])[:, : steps.shape[1]].swapaxes(1, 2)
    else:
        whole = np.rint(steps, out=steps).clip(-127, 127, out=steps)
    return whole.astype(np.int8).reshape(weight.shape), scales


def _in_blocks(x: Array) -> Array:
    """(groups, rows, terms) as (blocks, terms in a block, rows), padded with zeros."""
    groups, rows, terms = x.shape
    count = ceil(terms / _BLOCK)
    size = ceil(terms / count)
    blocks = np.zeros((groups, count * size, rows), FLOAT)
    blocks[:, :terms] = x.swapaxes(1, 2)
    return blocks.reshape(groups * count, size, rows)


def _compensated(steps: Array, sums: Array) -> Array:
    """Round (blocks, inputs, outputs) in place, from the most powerful input to the least."""
    block, size = np.arange(len(steps))[:, None], steps.shape[1]
    order = np.argsort(-np.einsum("bii->bi", sums), axis=1, kind="stable")
    feedback = _feedback(sums[block[..., None], order[:, :, None], order[:, None]])
    errors = steps[block, order]  # each weight, until its error takes its place
    for start in range(0, size, _STRIP):
        strip = slice(start, min(start + _STRIP, size))
        owed = feedback[:, strip, :start] @ errors[:, :start]
        for i in range(start, strip.stop):
            exact, recent = errors[:, i], feedback[:, i, None, start:i] @ errors[:, start:i]
            moved = exact - owed[:, i - start] - recent[:, 0]
            whole = np.rint(np.where(np.abs(exact) > 126.5, exact, moved)).clip(-127, 127)
            steps[block[:, 0], order[:, i]] = whole
            errors[:, i] = whole - exact
    return steps


def _feedback(sums: Array) -> Array:
    """Row i holds the share of each earlier input's error that input i can undo.

    That is the unit triangle L of sums = L.T @ D @ L.
    """
    sums, size = sums.astype(DOUBLE), sums.shape[1]
    powers = np.einsum("bii->bi", sums)  # a view, through which the diagonal is damped
    # The mean keeps errors out of the inputs that these samples happen to leave at 0.
    means = powers.mean(1, keepdims=True)
    powers += _DAMPING * (powers + np.where(means > 0, means, 1)) / 2
    lower = np.linalg.cholesky(sums[:, ::-1, ::-1])
    unit = lower / lower[:, range(size), range(size)][:, None]
    return np.ascontiguousarray(unit[:, ::-1, ::-1].swapaxes(1, 2), FLOAT)
