"""Checksums that show whether an input or a model is what it was. They are 64-bit XXH3."""

from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from layerbook.layers import records
from layerbook.layers.fields import Record
from layerbook.ops.graph import Array, Graph, Op, ordered
from layerbook.tensor import Tensor

_BLOCK_BYTES = 2**16


def of_file(file: IO[bytes]) -> int:
    checksum = xxh3_64()
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        checksum.update(block)
    return checksum.intdigest()


def of_samples(samples: Sequence[Array]) -> list[int]:
    """One for each of these arrays, which are in C order and have one shape and type."""
    seed = xxh3_64_intdigest(f"{samples[0].dtype.str}{samples[0].shape}".encode())
    return [xxh3_64_intdigest(sample.data, seed) for sample in samples]


def of_content(content: object) -> int:
    """Of a table's row, or of a sample's arrays by name."""
    return xxh3_64_intdigest(
        ascii(_plain(content) if isinstance(content, Mapping) else content).encode()
    )


def of_value(value: object) -> str:
    """Of a layer with its weights, a graph or a setting. It is the same in every process."""
    return xxh3_64(ascii(_plain(value)).encode()).hexdigest()


def _plain(value: object) -> object:
    """Nested lists whose text has all that is in the value, with a checksum for each array."""
    if isinstance(value, Tensor | np.ndarray):
        return of_samples([np.asarray(value, order="C")])
    if isinstance(value, Record):
        return type(value).__name__, _plain(dict(records.written(value)))
    if isinstance(value, Graph):
        numbers = {x: i for i, x in enumerate(ordered([*value.inputs, *value.results]))}
        ops = [(_plain(y.op), [numbers[x] for x in y.inputs], y.shape, y.dtype) for y in numbers]
        return ops, [numbers[y] for y in value.results]
    if isinstance(value, Mapping):
        return [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(of_value, value))
    if isinstance(value, Op):
        return type(value).__name__, _plain(vars(value))
    return getattr(value, "__qualname__", value)  # A function's repr varies with its address.
