"""Weights for the integer GEMMs, which multiply two or four times as many terms as an FMA.

The kernel scales each pixel's inputs as it packs them, so nothing is calibrated. A long sum is
taken in passes, each with scales of its own.

For Half, inputs and weights are int16. A pixel's inputs get a 2-norm of INPUT_NORM, and an output's
weights one of WEIGHT_NORM, so by Cauchy-Schwarz their int32 sum cannot overflow. That is about as
exact as float16 while the inputs that an output ignores are not the only large ones. A pixel where
they might be, or that is not finite, is multiplied in floats.

On Zen 5, int16 also takes Winograd's inner product, as `pairing.py` does for floats. In integers it
is exact, even where a sum wraps around on the way, so it needs no guard of its own.

For Int8, the weights are those of the layer, and a pixel's inputs span 255 steps that include 0.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt

import numpy as np

from layerbook.engines.buffers import aligned_empty, round_up
from layerbook.engines.cpu import balancing
from layerbook.engines.cpu.arguments import (
    MOST_PAIRED_WEIGHT,
    MOST_TERMS,
    SPREAD_UNIT,
    WEIGHT_NORM,
    WORD,
)
from layerbook.engines.cpu.fast_paths import has_whole_column
from layerbook.engines.cpu.variants import Variant
from layerbook.ops.graph import FLOAT, Array

_IGNORED = 2.0**-10  # relative to an output's typical weight; one in 1,300 trained ones is smaller
_LEAST_HALF = 2.0**-24


@dataclass(frozen=True)
class Runs:
    """The order of the reduction axis: runs of inputs that are adjacent in memory, in passes."""

    taps: int
    channels: int
    variant: Variant

    @cached_property
    def passes(self) -> list[Array]:
        """For each run in each pass: its first term, its length, and its place among the packed."""
        most = MOST_TERMS[self.variant.bits]
        longest = round_up(ceil(self.channels / ceil(self.channels / most)), 16)
        tap, channel = np.mgrid[: self.taps, : self.channels : longest].reshape(2, -1)
        runs = np.stack(
            [tap * self.channels + channel, np.minimum(self.channels - channel, longest)], 1
        )
        found, together = [], most // round_up(runs[0, 1], self.variant.terms)
        for some in np.array_split(runs, ceil(len(runs) / together)):
            padded = -(-some[:, 1] // self.variant.terms) * self.variant.terms
            found.append(np.column_stack([some, np.cumsum(padded) - padded]))
        return found

    def words(self, runs: Array) -> int:
        """Of a pass, padded to whole steps."""
        return round_up(ceil(int(runs[-1, 1:].sum()) / self.variant.terms), self.variant.words)


@dataclass(frozen=True, eq=False)
class Integers:
    runs: Runs
    factors: Array
    """(groups, taps, channels): the scale taken out of each weight row, to apply to inputs."""
    panels: Array
    """(groups, panels, rows, width) words. Each pass ends in its columns' scales, and then in their
    sums or, if paired, in the sums of their pairs' products."""
    least_spreads: Array
    """For each group: the least 1-norm / 2-norm of a pixel that is rounded, times SPREAD_UNIT."""

    @property
    def variant(self) -> Variant:
        return self.runs.variant

    @property
    def passes(self) -> int:
        return len(self.runs.passes)


def in_integers(weights: Array, variant: Variant, width: int, bits: int) -> Integers | None:
    """Pack (groups, taps, channels, columns), or None if rounding would often be inaccurate.

    A layer of 8 `bits` allows errors in proportion to its largest input, even one that is ignored.
    """
    groups, taps, channels, columns = weights.shape
    runs, count = Runs(taps, channels, variant), ceil(columns / width)
    height = sum(runs.words(each) + variant.trailer for each in runs.passes)
    factors = aligned_empty((groups, taps * channels), FLOAT)
    panels = aligned_empty((groups, count, height, width), FLOAT)
    least_spreads = np.zeros(groups, WORD)
    for group, matrix in enumerate(weights):
        b = np.zeros((taps * channels, count * width), FLOAT)
        b[:, :columns].reshape(matrix.shape)[...] = matrix
        largest = np.maximum(b.max(0), -b.min(0))
        if not 2.0**-40 < largest.max() < 2.0**40:  # NaN too
            return None
        factors[group], start = 1, 0
        if variant.bits == 16:
            with np.errstate(all="ignore"):
                if bits > 8 and has_whole_column(b):
                    return None
                _drop_dead(b, largest)
                factors[group] = balancing.sizes(b)[0]
                b *= balancing.inverse(factors[group])[:, None]
        for each in runs.passes:
            taken = np.zeros((runs.words(each) * variant.terms, b.shape[1]), FLOAT)
            for first, length, place in each:
                taken[place : place + length] = b[first : first + length]
            scales = largest / np.float32(127)
            if variant.bits == 16:
                scales, ignored = _measured(
                    taken, MOST_PAIRED_WEIGHT if variant.is_paired else 32767
                )
                ignored *= bits > 8
                if balancing.is_pruned(ignored, len(taken)):
                    return None
                spread = int((sqrt(ignored) + 0.5) * SPREAD_UNIT) if ignored else 0
                least_spreads[group] = max(least_spreads[group], spread)
            for part in _packed(taken, scales, variant):
                part = part.reshape(-1, count, width).swapaxes(0, 1)
                panels[group, :, start : start + part.shape[1]] = part
                start += part.shape[1]
    return Integers(runs, factors.reshape(groups, taps, channels), panels, least_spreads)


def _drop_dead(b: Array, largest: Array) -> None:
    """Zero the rows and columns that float16 would. Their noise makes a layer look pruned."""
    least = min(_LEAST_HALF / 2, largest.max() * _LEAST_HALF)
    b[np.maximum(b.max(1), -b.min(1)) < least] = b[:, largest < least] = 0


def _measured(b: Array, most: int) -> tuple[Array, int]:
    """Each column's scale for int16, and the most rows in use that one of them ignores."""
    size = np.abs(b)
    norms, is_live = np.sqrt(np.einsum("ij,ij->j", b, b, dtype=float)), size.any(1)
    small = np.count_nonzero(size < (norms * _IGNORED / sqrt(len(b))).astype(FLOAT), 0)
    ignored = max(int(small.max()) - int(np.count_nonzero(~is_live)), 0)
    return np.maximum(size.max(0) / most, norms / WEIGHT_NORM).astype(FLOAT), ignored


def _packed(b: Array, scales: Array, variant: Variant) -> tuple[Array, Array]:
    """The words of one pass, and its trailer."""
    scales = np.where(scales < 2.0**-120, 0, scales)  # whose inverse would overflow
    with np.errstate(divide="ignore"):
        whole = np.rint(b * balancing.inverse(scales))
    if variant.bits == 16:  # an infinite input must not meet a 0 that was not one
        whole = np.where(whole == 0, np.sign(b), whole)
    values = whole.astype(f"i{variant.bits // 8}").reshape(-1, variant.terms, b.shape[1])
    words = np.ascontiguousarray(values.swapaxes(1, 2)).view(FLOAT)
    if variant.is_paired:
        extra = np.einsum("wtc,wtc->c", values[::3], values[1::3], dtype=np.int64).astype(np.int32)
        return words, np.stack([scales.astype(FLOAT), extra.view(FLOAT)])
    return words, np.array([scales, whole.sum(0)], FLOAT)
