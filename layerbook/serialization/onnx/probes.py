"""Free lengths, followed through a network by trying it on a spread of sizes.

Layers work out shapes only for concrete inputs. So both directions carry every shape once for
each of these probes, and take a rule to hold for all sizes if it holds for each probe that the
network accepts. A length that is the same in all of them is fixed.

That is sound only while the accepted probes are varied. So they run from tiny to vast, and a
network that takes only multiples of some unit is tried on varied multiples of that.
"""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple

from layerbook.layers.fields import SampleShape
from layerbook.ops.graph import Shape


class Probe(NamedTuple):
    batch: int
    lengths: tuple[int, int, int]  # taken in turn by the axes of a sample
    stagger: int = 0  # added for each later input, in case their sizes are unrelated

    def shapes(self, samples: Sequence[SampleShape]) -> list[Shape]:
        """The shape of each input."""
        return [
            (self.batch, *(self._free(i, axis) if n is None else n for axis, n in enumerate(shape)))
            for i, shape in enumerate(samples)
        ]

    def _free(self, position: int, axis: int) -> int:
        return self.lengths[axis % 3] + position % 4 * self.stagger

    def times(self, unit: int) -> "Probe":
        a, b, c = (n * unit for n in self.lengths)
        return Probe(self.batch, (a, b, c), self.stagger * unit)


def _even(batch: int, length: int) -> Probe:
    return Probe(batch, (length, length, length))


# Enough where only the batch is free.
BATCHES = _even(2, 224), _even(3, 224)
# Multiples of 32, for networks that need them. The rest were chosen so that each axis has every
# remainder modulo 2 to 8, and every one modulo 2 to 4 after each of five halvings, up or down.
SIZES = (
    _even(5, 1536),
    Probe(7, (192, 256, 320)),
    Probe(11, (352, 384, 288), stagger=-32),
    Probe(2, (358, 268, 326)),
    Probe(3, (370, 362, 244)),
    Probe(13, (327, 273, 367)),
    Probe(4, (389, 230, 369)),
    Probe(6, (283, 295, 282)),
    Probe(2, (305, 323, 275)),
    Probe(3, (236, 317, 349)),
)
# These bring out rules such as "pad to at least 7", which large inputs never meet.
MIDDLING = Probe(2, (29, 23, 26)), Probe(3, (46, 52, 43), stagger=1), Probe(5, (99, 90, 105))
SMALL = Probe(1, (5, 9, 14)), _even(2, 2), _even(3, 1)
# And these, rules such as "at most 2000". An image's band must stay within 2**31 cells.
_VAST_IMAGES = Probe(2, (6007, 5003, 7010)), Probe(3, (30026, 32003, 31013))
_VAST_SIGNALS = _even(2, 16001), _even(3, 100_003), _even(5, 480_022), _even(7, 2_000_003)
# Of these, a network accepts some whose greatest common divisor is its unit: the first nine
# settle the power of 2, and the others the factors 3, 5 and 7.
DIVISIBLE = tuple(
    _even(2, length) for length in (*(105 << n for n in range(9)), 3840, 5376, 8960, 23040, 30720)
)


def varied(samples: Sequence[SampleShape]) -> tuple[Probe, ...]:
    """All but the small probes, for samples that have free lengths."""
    signals = all(shape.count(None) <= 1 for shape in samples)
    return *BATCHES, *SIZES, *(_VAST_SIGNALS if signals else _VAST_IMAGES)


def unit_of(accepted: Iterable[Probe]) -> int:
    """What every length must be a multiple of, from those of DIVISIBLE that a network accepts."""
    return gcd(*(probe.lengths[0] for probe in accepted)) or 1


def the_same(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)


def reshape_rule(before: Sequence[Shape], after: Sequence[Shape]) -> list[int]:
    """A Reshape's target for each probe's shapes: lengths, 0 for one kept, and -1 for the others.

    It is of use only if it has -1 once at most.
    """
    kept = list(zip(*before))

    def entry(axis: int, lengths: tuple[int, ...]) -> int:
        if the_same(lengths) and lengths[0]:
            return lengths[0]
        return 0 if axis < len(kept) and lengths == kept[axis] else -1

    return [entry(axis, lengths) for axis, lengths in enumerate(zip(*after))]
