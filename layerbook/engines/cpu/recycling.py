"""A pool for large result arrays. Memory returns to it when its last view is dropped.

Fresh memory costs a page fault per page, which takes longer than most layers do.
"""

from typing import Any

import numpy as np

from layerbook.engines.buffers import aligned_empty
from layerbook.ops.graph import Array, DType, Shape

LEAST_BYTES = 1 << 19  # below this, the C library's allocator does as well
_MOST_SPARE = 16  # per shape: about what a deep network saves for its backward pass


class Recycler:
    def __init__(self) -> None:
        self._spare: dict[tuple[Shape, DType], list[_Memory]] = {}

    def empty(self, shape: Shape, dtype: DType) -> Array:
        try:
            memory = self._spare[shape, dtype].pop()
        except LookupError:
            self._spare.clear()  # so the pool never exceeds what was in use at one time
            memory = _Memory(aligned_empty(shape, dtype))
        return np.asarray(_Loan(memory, self._spare))


class _Memory:
    def __init__(self, array: Array) -> None:
        self.array, self.interface = array, array.__array_interface__


class _Loan:
    """A result's `base` object. NumPy keeps it alive until the last view is dropped."""

    def __init__(self, memory: _Memory, spare: dict[Any, list[_Memory]]) -> None:
        self.memory, self.spare, self.__array_interface__ = memory, spare, memory.interface

    def __del__(self) -> None:
        array = self.memory.array
        kept = self.spare.setdefault((array.shape, array.dtype), [])
        if len(kept) < _MOST_SPARE:
            kept.append(self.memory)
