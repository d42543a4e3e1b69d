"""Samples from a .npy file, read a few at a time.

The file is never mapped, because truncating a mapped file ends the process with SIGBUS.
"""

from collections.abc import Sequence
from io import BufferedReader
from itertools import groupby
from math import prod
from threading import Lock
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from layerbook.arrays import numeric
from layerbook.errors import FormatError
from layerbook.inference import reading
from layerbook.ops.graph import Array, DType, Shape
from layerbook.serialization.disk import Version

CHANGED = "the file changed while the job was running"
_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,  # Version 3 differs only in the names of fields.
}
_AHEAD_BYTES = 2**25
_BLOCK_BYTES = 2**20
_SKIPPED_BYTES = 2**14  # Reading through a shorter gap costs less than another system call.


class Header(NamedTuple):
    shape: Shape
    dtype: DType
    fortran_order: bool
    offset: int
    """Where the values begin."""
    version: Version | None = None


def header(path: str) -> Header:
    """What a whole array of numbers says of itself. Any other file raises a FormatError."""
    with reading.opened(path) as file:
        return _header(file)


class Reader:
    """Reads samples for one job, from any thread."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._ahead: dict[tuple[str, Version | None, int], Array] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Reader, ()  # A worker gets one of its own.

    def read(self, path: str, positions: Sequence[int | None]) -> list[Array]:
        """The samples at these positions on the first axis. None stands for the whole array."""
        with reading.opened(path) as file:
            found = _header(file)
            numbers = [position for position in positions if position is not None]
            if not numbers:
                return [_slice(file, found, 0, found.shape[0])] * len(positions)
            if max(numbers) >= found.shape[0]:
                raise FormatError(CHANGED)
            if found.fortran_order:
                with self._lock:
                    return self._read_ahead(path, file, found, numbers)
            start, stop = numbers[0], numbers[0] + len(numbers)
            if numbers == list(range(start, stop)):
                block = _slice(file, found, start, stop)
                return [block[i, ...] for i in range(len(block))]
            return [_slice(file, found, i, i + 1)[0, ...] for i in numbers]

    def _read_ahead(
        self, path: str, file: BufferedReader, header: Header, numbers: Sequence[int]
    ) -> list[Array]:
        """In Fortran order a sample is spread over the whole file, so many are read at once."""
        count = max(_AHEAD_BYTES // (prod(header.shape[1:]) * header.dtype.itemsize), 1)
        samples = []
        for start, group in groupby(numbers, lambda number: number - number % count):
            if (key := (path, header.version, start)) not in self._ahead:
                # The latest block stays too, for a thread that is a little behind.
                self._ahead = dict(list(self._ahead.items())[-1:])
                self._ahead[key] = _slice(file, header, start, min(start + count, header.shape[0]))
            block = self._ahead[key]
            samples += [block[number - start, ...].copy() for number in group]
        return samples


def _header(file: reading.InputFile) -> Header:
    version = file.version()
    header = read_header(file, version.size)
    if not header.shape:
        raise FormatError("an array of shape () has no samples")
    return header._replace(version=version)


def read_header(file: IO[bytes], size: int) -> Header:
    """Of an array that begins this file, which has so many bytes."""
    try:
        shape, fortran_order, dtype = _READERS[npy.read_magic(file)](file)
        numeric(np.empty(0, dtype), "the array")
        needed = file.tell() + prod(shape) * dtype.itemsize
        if size < needed:
            raise ValueError(f"it has {size:,} bytes of {needed:,}")
    except OSError:
        raise
    except Exception as error:  # A damaged header reaches Python's tokenizer and parser.
        raise FormatError(f"not a whole .npy array of numbers: {error}") from None
    if min(shape, default=1) < 1:
        raise FormatError(f"an array of shape {shape} has no samples")
    return Header(shape, dtype, fortran_order, file.tell())


def _slice(file: BufferedReader, header: Header, start: int, stop: int) -> Array:
    """`array[start:stop]`, in C order."""
    count, *sample = header.shape
    size = prod(sample)
    if not header.fortran_order:
        return _values(file, header, start * size, (stop - start) * size).reshape(-1, *sample)
    # In Fortran order, the file has a line for each element, with its value in every sample.
    lines = np.empty((size, stop - start), header.dtype)
    line_bytes = count * header.dtype.itemsize
    if line_bytes > _SKIPPED_BYTES:
        for i in range(size):
            lines[i] = _values(file, header, i * count + start, stop - start)
    else:
        step = _BLOCK_BYTES // line_bytes
        for i in range(0, size, step):
            block = _values(file, header, i * count, min(step, size - i) * count)
            lines[i : i + step] = block.reshape(-1, count)[:, start:stop]
    return np.ascontiguousarray(lines.reshape(*sample[::-1], -1).T)


def _values(file: BufferedReader, header: Header, start: int, count: int) -> Array:
    raw = np.empty(count * header.dtype.itemsize, np.uint8)
    file.seek(header.offset + start * header.dtype.itemsize)
    if file.readinto(raw.data) != raw.size:
        raise FormatError(CHANGED)
    return raw.view(header.dtype)
