"""Weights for the paired GEMM: Winograd's 1968 inner product, two terms per multiplication.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two products are each shared by a whole row or column of the result. So a processor with
separate add and FMA units can process three terms, a pair and a single, in the time of two.

Adding a to b is as accurate as multiplying them only if their magnitudes are similar. So the
weights' rows and columns are normalised to about 1 here, and the kernel normalises each pixel, all
by powers of two.

Even so, each output receives some rounding error from all of its pixel's inputs, including those
for which its weight is 0. So the kernel pairs a pixel only if it has more large inputs than any
output has negligible weights. Other pixels take the ordinary sum.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from layerbook.engines.buffers import aligned_empty
from layerbook.engines.cpu.arguments import CHUNK, LIFT, PAIRED_WIDTH, WORD
from layerbook.engines.cpu.balancing import inverse, is_pruned, sizes
from layerbook.engines.cpu.fast_paths import has_whole_column
from layerbook.engines.cpu.variants import PAIRED, Variant
from layerbook.ops.graph import FLOAT, Array

_PASS_CHUNKS = 16  # so that a block of pixels stays in the cache, and the sums stay short
_IGNORED = 2.0**-8  # relative to a typical weight; one in 400 trained weights is smaller


@dataclass(frozen=True)
class Terms:
    """The order of the reduction axis: for each tap, its channels in chunks of up to CHUNK.

    A chunk is cut in thirds, and each step takes one term from each: two are paired, one is not.
    """

    taps: int
    channels: int

    @cached_property
    def chunks(self) -> tuple[Array, Array, Array]:
        """Each chunk's tap, first channel and channel count."""
        tap, channel = np.mgrid[: self.taps, : self.channels : CHUNK].reshape(2, -1)
        return tap, channel, np.minimum(self.channels - channel, CHUNK)

    @cached_property
    def passes(self) -> list[Array]:
        """The chunks of each pass."""
        count = len(self.chunks[0])
        return np.array_split(np.arange(count), ceil(count / _PASS_CHUNKS))

    def steps(self, chunks: Array) -> tuple[Array, Array, Array]:
        """For each step through these chunks: its chunk, its lane, and its three terms' indices.

        A term missing from a short chunk has the index taps * channels, which is a row of zeros.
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
    """(groups, taps, channels): the scale taken out of each weight row, to apply to inputs."""
    panels: Array
    """(groups, panels, rows, width). Each pass ends in two rows: sum(b0 b1), and column scales."""
    least_spreads: Array
    """For each group: a pixel is paired only if sum(|inputs|) / max(|inputs|) reaches this."""
    variant: Variant = PAIRED

    @property
    def passes(self) -> int:
        return len(self.terms.passes)


def paired(weights: Array) -> Pairs | None:
    """Pack (groups, taps, channels, columns), or None if pairing would often be inaccurate."""
    groups, taps, channels, columns = weights.shape
    terms, depth, count = Terms(taps, channels), taps * channels, ceil(columns / PAIRED_WIDTH)
    passes = [terms.steps(chunks)[2] for chunks in terms.passes]
    height = sum(steps.size + PAIRED.trailer for steps in passes)
    factors = aligned_empty((groups, depth), FLOAT)
    panels = aligned_empty((groups, count, height, PAIRED_WIDTH), FLOAT)
    padded = np.zeros((depth + 1, count * PAIRED_WIDTH), FLOAT)
    scales = np.zeros(count * PAIRED_WIDTH, FLOAT)
    # Inputs are mostly positive. Alternating their signs stops sum(a0 a1) from growing until it
    # swamps the true result.
    signs = np.ones(depth + 1, FLOAT)
    signs[np.concatenate(passes)[::2, 0]] = -1
    signs, least_spreads = signs[:depth], np.zeros(groups, WORD)
    for group, matrix in enumerate(weights):
        b = padded[:depth, :columns]
        b.reshape(matrix.shape)[...] = matrix
        with np.errstate(all="ignore"):
            if has_whole_column(b):
                return None
            rows, scales[:columns] = sizes(b)
            b *= (signs * inverse(rows))[:, None]
            b *= inverse(scales[:columns])
        if not _are_moderate(rows, scales):
            return None
        factors[group], start = signs * rows, 0
        for steps in passes:
            taken = padded[steps]
            # A row of zeros has a factor of 0, so its input never reaches the sum.
            live = np.count_nonzero(np.append(rows, 0)[steps])
            small = np.add.reduce(np.abs(taken) < _IGNORED, (0, 1), np.uint16)
            most = int(small[scales > 0].max()) - (steps.size - live)
            if is_pruned(int(most), int(live)):
                return None
            least_spreads[group] = max(least_spreads[group], int(most) + 2)
            trailer = np.einsum("ij,ij->j", taken[:, 0], taken[:, 1]), scales / LIFT
            for part in taken, np.array(trailer):
                part = part.reshape(-1, count, PAIRED_WIDTH).swapaxes(0, 1)
                panels[group, :, start : start + part.shape[1]] = part
                start += part.shape[1]
    return Pairs(terms, factors.reshape(groups, taps, channels), panels, least_spreads)


def _are_moderate(rows: Array, columns: Array) -> bool:
    """Whether no scale is far above the median, or near overflow or underflow.

    Otherwise the rounding error of one huge output could exceed the other outputs' values.
    """
    if not (np.isfinite(columns).all() and 2.0**-30 < columns.max() < 2.0**30):
        return False
    usual_row, usual_column = (np.median(each[each > 0]) for each in (rows, columns))
    return bool(usual_row > 2.0**-20 and usual_column > 2.0**-8 * columns.max())
