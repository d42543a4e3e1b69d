"""Weights for products that take two terms in one multiplication (Winograd, 1968).

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two products are each shared by a whole row or column of the result. So a processor whose
adders work beside its multipliers can take three terms, a pair and a single, in the time of two.

Adding a to b is as accurate as multiplying them only if they are alike in size. So the weights'
rows and columns are scaled to about 1 here, and each pixel is by the kernel, all by powers of two.

Even so, each output gets a little of the rounding error of all of its pixel's inputs, whatever its
own weights for them. So the kernel pairs a pixel only if that has more large inputs than any output
ignores, and takes its terms one at a time otherwise.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from layerbook.engines.buffers import aligned_empty
from layerbook.engines.cpu.arguments import CHUNK, LIFT, PAIRED_WIDTH, TRAILER
from layerbook.engines.cpu.fast_paths import has_whole_column
from layerbook.ops.graph import FLOAT, Array

_PASS_CHUNKS = 16  # so that a block of pixels stays in the cache, and the sums stay short
_IGNORED = 2.0**-8  # of a typical weight; one in 400 of a trained network's is smaller
_LEAST = 2.0**-80  # scale, which must not underflow when it is divided by LIFT


@dataclass(frozen=True)
class Terms:
    """The order of a sum's terms: for each tap, its bands in chunks of up to CHUNK.

    A chunk is cut in thirds, and a step takes a term from each: a pair, and then a single.
    """

    taps: int
    channels: int

    @cached_property
    def chunks(self) -> tuple[Array, Array, Array]:
        """Each chunk's tap, its first band, and how many it has."""
        tap, channel = np.mgrid[: self.taps, : self.channels : CHUNK].reshape(2, -1)
        return tap, channel, np.minimum(self.channels - channel, CHUNK)

    @cached_property
    def passes(self) -> list[Array]:
        """The chunks of each pass."""
        count = len(self.chunks[0])
        return np.array_split(np.arange(count), ceil(count / _PASS_CHUNKS))

    def steps(self, chunks: Array) -> tuple[Array, Array, Array]:
        """For each step through these chunks: which of them, which lane, and its three terms.

        Where a chunk has run out, the term is one past the last.
        """
        tap, channel, count = (each[chunks] for each in self.chunks)
        third = -(-count // 3)
        chunk, lane = np.nonzero(np.arange(CHUNK // 3) < third[:, None])
        within = lane[:, None] + np.arange(3) * third[chunk, None]
        term = (tap * self.channels + channel)[chunk, None] + within
        return chunk, lane, np.where(within < count[chunk, None], term, self.taps * self.channels)


@dataclass(frozen=True, eq=False)
class Pairs:
    terms: Terms
    factors: Array
    """(groups, taps, bands): what the other operand takes on, of the scale that rows have lost."""
    panels: Array
    """(groups, panels, rows, width). A pass ends in a TRAILER: its b0 b1, and columns' scales."""
    least_spreads: list[int]
    """For each group: a pixel is paired if its inputs add up to this many times their largest."""


def paired(weights: Array) -> Pairs | None:
    """Of (groups, taps, bands, columns); None if pairing would be inaccurate for most pixels."""
    groups, taps, channels, columns = weights.shape
    terms, depth, count = Terms(taps, channels), taps * channels, ceil(columns / PAIRED_WIDTH)
    passes = [terms.steps(chunks)[2] for chunks in terms.passes]
    height = sum(steps.size + TRAILER for steps in passes)
    factors = aligned_empty((groups, depth), FLOAT)
    panels = aligned_empty((groups, count, height, PAIRED_WIDTH), FLOAT)
    padded = np.zeros((depth + 1, count * PAIRED_WIDTH), FLOAT)
    scales = np.zeros(count * PAIRED_WIDTH, FLOAT)
    # Inputs are mostly positive. With mixed signs, the sum of a0 a1 cannot swamp the rest.
    signs = np.ones(depth + 1, FLOAT)
    signs[np.concatenate(passes)[::2, 0]] = -1
    signs, least_spreads = signs[:depth], [0] * groups
    for group, matrix in enumerate(weights):
        b = padded[:depth, :columns]
        b.reshape(matrix.shape)[...] = matrix
        with np.errstate(all="ignore"):
            if has_whole_column(b):
                return None
            rows, scales[:columns] = _sizes(b)
            b *= (signs * _inverse(rows))[:, None]
            b *= _inverse(scales[:columns])
        if not _are_moderate(rows, scales):
            return None
        factors[group], start = signs * rows, 0
        for steps in passes:
            taken = padded[steps]
            # A row of zeros has a factor of 0, so its input never reaches the sum.
            live = np.count_nonzero(np.append(rows, 0)[steps])
            small = np.add.reduce(np.abs(taken) < _IGNORED, (0, 1), np.uint16)
            most = int(small[scales > 0].max()) - (steps.size - live)
            if most > 4 + live / 32:  # far more than chance gives, as in a pruned layer
                return None
            least_spreads[group] = max(least_spreads[group], int(most) + 2)
            trailer = np.einsum("ij,ij->j", taken[:, 0], taken[:, 1]), scales / LIFT
            for part in taken, np.array(trailer):
                part = part.reshape(-1, count, PAIRED_WIDTH).swapaxes(0, 1)
                panels[group, :, start : start + part.shape[1]] = part
                start += part.shape[1]
    return Pairs(terms, factors.reshape(groups, taps, channels), panels, least_spreads)


def _sizes(b: Array) -> tuple[Array, Array]:
    """Powers of two for the rows, up to 1, and for the columns, whose products are about |b|."""
    size = np.abs(b)
    totals = np.einsum("ij->i", size)  # never BLAS, whose last bits depend on its threads
    live = totals != 0  # as no later total can say, for it may underflow

    def balanced(totals: Array) -> tuple[Array, Array]:
        rows = _rounded(totals / totals.max(), live)
        columns = np.einsum("i,ij->j", _inverse(rows), size)
        return rows, _rounded(columns / len(rows), columns != 0)

    _, columns = balanced(totals)
    return balanced(np.einsum("ij,j->i", size, _inverse(columns)))


def _rounded(sizes: Array, live: Array) -> Array:
    return np.where(live, np.exp2(np.round(np.log2(np.maximum(sizes, _LEAST)))), 0)


def _inverse(sizes: Array) -> Array:
    return np.where(sizes == 0, 0, 1 / sizes)


def _are_moderate(rows: Array, columns: Array) -> bool:
    """Whether no scale dwarfs the usual ones, or is near the ends of the range.

    The error of a huge output would otherwise be able to outweigh all that the others hold.
    """
    if not (np.isfinite(columns).all() and 2.0**-30 < columns.max() < 2.0**30):
        return False
    usual_row, usual_column = (np.median(sizes[sizes > 0]) for sizes in (rows, columns))
    return bool(usual_row > 2.0**-20 and usual_column > 2.0**-8 * columns.max())
