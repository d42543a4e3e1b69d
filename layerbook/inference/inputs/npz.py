"""Named inputs from a .npz file, read in order and a block at a time."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import repeat
from math import prod
from typing import IO

import numpy as np

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference import reading
from layerbook.inference.inputs import npy
from layerbook.naming import in_order
from layerbook.ops.graph import Array, DType, Shape

_BLOCK_BYTES = 2**22
MOST_BYTES = 2**31  # that are read at once: a sample, or an array in Fortran order


def kinds(path: str, names: Sequence[str]) -> list[tuple[Shape, DType]]:
    """The shape and type of the array for each of these inputs."""
    with _members(path, names) as members:
        return [(header.shape, header.dtype) for _, header in members]


def samples(path: str, names: Sequence[str], count: int | None) -> Iterator[tuple[Array, ...]]:
    """The arrays for each of `count` samples, which share any scalars. For None, the whole."""
    with _members(path, names) as members:
        columns = [
            _slices(file, header)
            if count and header.shape
            else repeat(_read(file, header, header.shape), count or 1)
            for file, header in members
        ]
        yield from zip(*columns)


@contextmanager
def _members(path: str, names: Sequence[str]) -> Iterator[list[tuple[IO[bytes], npy.Header]]]:
    with reading.opened(path) as file, ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            entries = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            is_lone = len(entries) == len(names) == 1  # which needs no name
            chosen = entries.values() if is_lone else in_order(entries, names, "input")
            opened = [(stack.enter_context(archive.open(each)), each.file_size) for each in chosen]
            yield [(member, npy.read_header(member, size)) for member, size in opened]
        except LayerbookError as error:
            raise FormatError(str(error)) from None
        except Exception as error:  # Each way of compressing has errors of its own.
            raise FormatError(f"not a whole .npz file: {error}") from None


def _slices(file: IO[bytes], header: npy.Header) -> Iterator[Array]:
    count, *sample = header.shape
    fitting = _BLOCK_BYTES // (prod(sample) * header.dtype.itemsize)
    step = count if header.fortran_order else max(fitting, 1)
    for start in range(0, count, step):
        block = _read(file, header, (min(step, count - start), *sample))
        yield from (block[i : i + 1] for i in range(len(block)))


def _read(file: IO[bytes], header: npy.Header, shape: Shape) -> Array:
    if (size := prod(shape) * header.dtype.itemsize) > MOST_BYTES:
        raise FormatError(f"{size:,} bytes would be read at once, more than {MOST_BYTES:,}")
    values = np.frombuffer(file.read(size), header.dtype)
    return np.asarray(values.reshape(shape, order="F" if header.fortran_order else "C"), order="C")
