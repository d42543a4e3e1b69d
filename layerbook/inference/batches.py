"""Sharing samples among calls. Each shape of call is planned anew, so there should be few."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerbook.inference.inputs.texts import Encoder
from layerbook.inference.samples import Kind, Sample, kind_of
from layerbook.ops.graph import Array

_BATCH_TOKENS = 2048
_MOST_WASTED = 256  # tokens of padding, which take about as long as planning another shape
_MOST_ROUNDED = 32  # tokens of padding that a call takes on, so that later calls may share its plan


class Batches(NamedTuple):
    usual: Kind
    size: int
    """The most samples in a call."""
    text: Encoder | None = None
    pads: bool = False
    """Whether texts of different lengths may share a call."""

    def calls(
        self, samples: Sequence[Sample], is_safe: Callable[[Kind], bool]
    ) -> Iterator[tuple[list[int], Sequence[Array]]]:
        """The numbers of the samples in each call, and its inputs.

        `is_safe` says whether samples of a kind have the same answers in a batch as alone.
        """
        alike: dict[Any, list[int]] = {}
        lengths: dict[int, int] = {}
        for i, sample in enumerate(samples):
            if self.text and sample.text is not None:
                lengths[i] = sample.arrays[0].shape[1]
            elif sample.error is None:
                scalars = [x.item() for x in sample.arrays if not x.ndim]  # which a batch shares
                alike.setdefault((kind_of(sample.arrays), *scalars), []).append(i)
        for (kind, *_), every in alike.items():
            for numbers in (every[i : i + self.size] for i in range(0, len(every), self.size)):
                # A short batch of the usual kind is filled up, and odd samples go alone.
                spare = self.size - len(numbers)
                if self.size > 1 and (kind == self.usual or (not spare and is_safe(kind))):
                    yield (
                        numbers,
                        stacked([samples[i].arrays for i in numbers + numbers[:1] * spare]),
                    )
                else:
                    yield from (([i], samples[i].arrays) for i in numbers)
        for numbers, length in self._by_length(lengths):
            assert self.text
            arrays = self.text.padded([samples[i].arrays for i in numbers], length)
            if len(numbers) == 1 or is_safe(kind_of(x[:1] for x in arrays)):
                yield numbers, arrays
            else:
                yield from (([i], samples[i].arrays) for i in numbers)

    def _by_length(self, lengths: Mapping[int, int]) -> Iterator[tuple[list[int], int]]:
        """From each text's length by its number: the numbers in each call, and their length."""
        waiting = sorted(lengths, key=lengths.__getitem__)
        while waiting:
            batch = [waiting.pop()]
            length = lengths[batch[0]]
            size, wasted = min(max(_BATCH_TOKENS // length, 1), self.size), 0
            while waiting and len(batch) < size:
                wasted += length - lengths[waiting[-1]]
                if wasted > (_MOST_WASTED if self.pads else 0):
                    break
                batch.append(waiting.pop())
            rounded = self._rounded(length)
            yield batch, rounded if (rounded - length) * len(batch) <= _MOST_ROUNDED else length

    def _rounded(self, length: int) -> int:
        """One of eight lengths in each doubling, or a multiple of 4 if those are closer."""
        if not (self.pads and self.text):
            return length
        step = max(1 << max(length.bit_length() - 4, 0), 4)
        rounded = -(-length // step) * step
        return min(rounded, self.text.limit or rounded)


def stacked(samples: Sequence[Sequence[Array]]) -> list[Array]:
    """One call's inputs from those of samples of one kind, which have the same scalars."""
    return [np.concatenate(each) if each[0].ndim else each[0] for each in zip(*samples)]
