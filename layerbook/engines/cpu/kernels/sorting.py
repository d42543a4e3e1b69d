"""Top-k and sorting: a scan that keeps the best so far, and a stable merge sort of those."""

from typing import Any

import numpy as np

from layerbook.engines.cpu.arguments import Sort
from layerbook.engines.cpu.kernels.bridge import Kernel, inline, kernel, reader, span

_GREATEST = 2**63 - 1


def argsort(dtype_name: str, descending: bool) -> Kernel:
    """See `ops.ordering.ArgSort`. An entry is two words: a key to sort upwards, and a position."""
    dtype = np.dtype(dtype_name)
    bits = np.dtype(f"i{dtype.itemsize}")
    read, is_float, reversal = reader(Sort, bits), dtype.kind == "f", -int(descending)
    magnitudes = int(np.iinfo(bits).max)
    infinity = int(np.array(np.inf, dtype).view(bits)) if is_float else 0

    @inline
    def key_of(value: Any) -> Any:
        """A float's bits are a sign and a magnitude. Both zeros get one key, and so do all NaNs."""
        key: Any = np.int64(value)
        if is_float:
            sign, size = key >> 63, key & magnitudes
            key = _GREATEST if size > infinity else (size ^ sign) - sign
        return key ^ reversal

    @inline
    def merge(source: Any, out: Any, start: int, middle: int, stop: int) -> None:
        i, j, n = start, middle, start
        while i < middle and j < stop:
            right = int(source[2 * j] < source[2 * i])  # a branch here would be mispredicted
            taken = i + right * (j - i)
            out[2 * n], out[2 * n + 1] = source[2 * taken], source[2 * taken + 1]
            i, j, n = i + 1 - right, j + right, n + 1
        rest = 2 * ((i if i < middle else j) - n)
        for word in range(2 * n, 2 * stop):
            out[word] = source[word + rest]

    @inline
    def sort(entries: Any, spare: Any, count: int) -> tuple[Any, Any]:
        """The buffer that ends up sorted, and the other."""
        width = 1
        while width < count:
            for start in range(0, count, 2 * width):
                merge(
                    entries, spare, start, min(start + width, count), min(start + 2 * width, count)
                )
            entries, spare, width = spare, entries, 2 * width
        return entries, spare

    @kernel
    def run(words: Any, bases: int, work_item: int) -> None:
        s = read(words, bases)
        start, stop = span(s.rows, work_item)
        entries, spare = s.entries, s.spare
        for row in range(start, stop):
            x, i, held = s.x + row * s.length, 0, 0
            while i < s.length:
                # Once the best so far are sorted, only a value that beats their last is kept.
                is_first, limit = held == 0, entries[2 * held - 2] if held else 0
                while i < s.length and held < s.capacity:
                    key = key_of(x[i])
                    if key < limit or is_first:
                        entries[2 * held], entries[2 * held + 1] = key, i
                        held += 1
                    i += 1
                entries, spare = sort(entries, spare, held)
                held = s.kept
            for j in range(s.kept):
                s.positions[row * s.kept + j] = entries[2 * j + 1]

    return run
