"""The variants of the GEMM's inner loop, and which of them this processor has.

Every variant multiplies a vector of 32-bit words of weights by one word of inputs, and adds that to
32-bit sums. They differ in what a word holds, and so in how the operands are packed.
"""

from typing import NamedTuple

from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import PAIRED_ROWS


class Variant(NamedTuple):
    name: str
    bits: int  # of an operand. With fewer than 32 it is an integer, and so are the sums.
    rows: int  # of a register tile
    words: int  # of each operand that a step takes
    prefetches: int  # cache lines of later weights that a step may ask for
    trailer: int  # rows of words that follow each pass in a panel of weights
    cost: float  # of a term, where an FMA's is 1
    instruction: str = ""  # for integers: one of `kernels.integers.INSTRUCTIONS`

    @property
    def terms(self) -> int:
        """Of the sum, in a word."""
        return 32 // self.bits

    @property
    def is_paired(self) -> bool:
        """Whether two words of each step's three share a multiplication: see `pairing.py`."""
        return self.words == 3


PLAIN = Variant("", 32, target.TILE_ROWS, 1, 1, 0, 1)
PAIRED = Variant("paired", 32, PAIRED_ROWS, 3, 3, 2, 0.73)
PAIRED_INT16 = Variant("paired int16", 16, PAIRED_ROWS, 3, 3, 2, 0.37, "vpdpwssd")


def _integers(bits: int, cost: float, instruction: str, rows: int = target.TILE_ROWS) -> Variant:
    return Variant(f"int{bits}", bits, rows, 1, 2, 2, cost, instruction)


# Each with whether this processor has it, and the fastest first. Without VNNI, AVX-512 and Arm
# multiply 16-bit integers no faster than floats.
_INTEGERS = [
    (_integers(8, 0.25, "vpdpbusd"), target.VNNI),
    (_integers(8, 0.25, "sdot"), target.DOT_PRODUCT),
    (PAIRED_INT16, target.VNNI and target.SPARE_ADDERS),
    (_integers(16, 0.5, "vpdpwssd"), target.VNNI),
    # Its products need a register before they are added. With six rows, sums spill to memory.
    (_integers(16, 0.66, "vpmaddwd", rows=5), target.AVX2 and not target.AVX512),
]


def narrow_variants(bits: int) -> list[Variant]:
    """Those of integers with the fewest bits that are at least this many, the fastest first."""
    found = [each for each, is_here in _INTEGERS if is_here and each.bits >= bits]
    return [each for each in found if each.bits == found[0].bits]


def narrowest(bits: int) -> Variant:
    """The fastest variant for wide products whose operands need this many bits."""
    return next(iter(narrow_variants(bits)), PLAIN)
