"""Lets sequences of nearby lengths share a plan, where the graph proves that padding is harmless.

Planning a length takes longer than running a short sequence. Only the shapes of a call decide its
bucket, so the same inputs always give the same bits.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from math import nan
from typing import Any, NamedTuple

import numpy as np

from layerbook import dims
from layerbook.dims.cases import each_case
from layerbook.dims.facts import Constraint
from layerbook.dims.solving import holds
from layerbook.engines.reference import evaluate
from layerbook.layers.base import Layer
from layerbook.ops.graph import Array, DType, Graph, Scalar, Shape, Value, constant
from layerbook.ops.masking import ignores_padding, padded_axes
from layerbook.ops.passes import expanded
from layerbook.ops.reduction import Reduce
from layerbook.program import Call, Program

Kinds = tuple[tuple[Shape, DType], ...]

_NAME = "padded"
_LENGTH = dims.named(_NAME)
_FREE = -1  # stands for that length in a cache's key, where a Dim could not be compared
_LARGEST_BATCH = 4  # a larger one takes long enough that padding would cost more than planning


class Bucket(NamedTuple):
    """How to run one kind of call on longer inputs."""

    kinds: Kinds
    cuts: list[tuple[slice, ...]]  # the real part of each output

    def padded(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = [np.zeros(*kind) for kind in self.kinds]
        for array, x in zip(arrays, inputs):
            array[tuple(map(slice, x.shape))] = x
        return arrays

    def cut(self, outputs: Sequence[Array]) -> list[Array] | None:
        """None if there is a NaN, which the padding may have caused."""
        real = [y[cut].copy() if cut else y for y, cut in zip(outputs, self.cuts, strict=True)]
        return None if any(np.isnan(y).any() for y in real) else real


class _Proof(NamedTuple):
    constraints: list[Constraint]
    axes: list[list[bool]]  # for each output, which are padded; empty if none is

    def bucket(self, pattern: Kinds, length: int, rounded: int) -> Bucket | None:
        if not all(holds(c, {_NAME: n}) for c in self.constraints for n in (length, rounded)):
            return None
        cuts = [tuple(slice(length if is_cut else None) for is_cut in y) for y in self.axes]
        return Bucket(_with_length(pattern, rounded), cuts)


class Bucketing:
    """Finds the buckets of one compiled layer. A proof serves every length, and is made once."""

    def __init__(self, layer: Layer, lower: Callable[[Call], Program]) -> None:
        self._layer, self._proof = layer, lru_cache(16)(partial(_proved, lower))

    @cached_property
    def _free_axes(self) -> list[list[bool]]:
        """For each input, which of its axes after the batch may have any length."""
        shapes = (port.shape or () for port in self._layer.input_ports())
        return [[i > 0 and isinstance(n, str) for i, n in enumerate(shape)] for shape in shapes]

    def bucket(self, kinds: Kinds) -> Bucket | None:
        """None for a call that runs as it is."""
        free = self._free_axes
        if [len(shape) for shape, _ in kinds] != [*map(len, free)] or any(sum(x) > 1 for x in free):
            return None
        sequences = [(shape, axes) for (shape, _), axes in zip(kinds, free) if any(axes)]
        lengths = {shape[axes.index(True)] for shape, axes in sequences}
        if len(lengths) != 1 or any(shape[0] > _LARGEST_BATCH for shape, _ in sequences):
            return None
        (length,) = lengths
        if (rounded := _rounded(length)) == length:
            return None
        pattern = tuple(
            (tuple(_FREE if is_free else n for n, is_free in zip(shape, axes)), dtype)
            for (shape, dtype), axes in zip(kinds, free)
        )
        return (proof := self._proof(pattern)) and proof.bucket(pattern, length, rounded)


def _with_length(pattern: Kinds, length: Any) -> Kinds:
    return tuple((tuple(length if n == _FREE else n for n in s), dtype) for s, dtype in pattern)


def _rounded(length: int) -> int:
    """Products take rows two at a time, so an even length is free. Longer ones grow under 5%."""
    step = 1 if length < 8 else 2 if length < 64 else max(4, 1 << (length.bit_length() - 7))
    return -(-length // step) * step


def _proved(lower: Callable[[Call], Program], pattern: Kinds) -> _Proof | None:
    call = Call(_with_length(pattern, _LENGTH))
    try:
        case, program = next(each_case(lambda: lower(call)))
    except Exception:  # a user's layer may fail in any way on a length that is no number
        return None
    if case.specialized or program.trace.streams:
        return None
    # A check counts its failures. Filler may add to them, and then the exact call is run instead.
    count, results = len(program.outputs), program.graph.outputs
    failures = [y.inputs[0] if isinstance(y.op, Reduce) else y for y in results[count:]]
    with case.active():
        if not ignores_padding(program.data, [*results[:count], *failures], _LENGTH, _keeps_nan):
            return None
    axes = [(padded_axes(y, _LENGTH), y.ndim) for y in results[:count]]
    return _Proof(case.constraints, [[i in some for i in range(n) if some] for some, n in axes])


def _keeps_nan(y: Value, position: int) -> bool:
    """By trying it, since an activation is any expression."""
    if getattr(y.op, "name", None) == "where":
        return position > 0
    trial = [
        x if isinstance(x.op, Scalar) else constant(np.array(nan if i == position else 2, x.dtype))
        for i, x in enumerate(y.inputs)
    ]
    return bool(np.isnan(evaluate(expanded(Graph((), (y.op(*trial),))).outputs, {})[0]))
