"""What follows from a model's declared input shape, with no data: checks and first weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from math import prod

import numpy as np

from layerbook.errors import ShapeError, WeightsError
from layerbook.layers.fields import SampleShape
from layerbook.layers.lowering import Slot, Trace
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, placeholder
from layerbook.ops.random import random_key
from layerbook.tensor import Tensor

# The batch and the free lengths with which shapes are tried. What holds for both is taken to hold
# for every size. Lengths are multiples of 32, as networks that downsample and upsample need.
_PROBES = (2, 224), (3, 1536)
MOST_WEIGHTS = 2**32  # values that one model may be initialized with


def _probes(tree: Tree, shapes: Sequence[SampleShape]) -> list[Trace]:
    traces = []
    for batch, free in _PROBES:
        trace = Trace(tree)
        inputs = [placeholder((batch, *(n or free for n in shape)), FLOAT) for shape in shapes]
        with contextlib.suppress(ShapeError):  # the trace keeps them
            trace.lower(inputs, FLOAT)
        traces.append(trace)
    return traces


def _raise_certain(first: Trace, second: Trace) -> None:
    again = {(error.where, repr(error.conflict)) for error in second.misfits}
    if certain := [str(e) for e in first.misfits if (e.where, repr(e.conflict)) in again]:
        raise ShapeError("\n".join(certain))


def check_shapes(tree: Tree, shapes: Sequence[SampleShape]) -> None:
    """Raise the shape errors that no choice of the free lengths would mend."""
    _raise_certain(*_probes(tree, shapes))


def first_weights(tree: Tree, shapes: Sequence[SampleShape], seed: int) -> dict[str, Tensor]:
    """Values for the missing weights. Each depends only on the seed, its key and its shape."""
    first, second = _probes(tree, shapes)
    _raise_certain(first, second)
    slots = {}
    for key in tree.missing():
        found = [trace.slots[key] for trace in (first, second) if key in trace.slots]
        if len(found) < 2 or found[0].value.shape != found[1].value.shape:
            cause = "".join(f"\n{error}" for error in first.misfits + second.misfits[:1])
            raise ShapeError(
                f"the shape of {key} does not follow from input_shape; "
                f"give every length that it depends on{cause}"
            )
        slots[key] = found[0]
    if (total := sum(prod(slot.value.shape) for slot in slots.values())) > MOST_WEIGHTS:
        raise WeightsError(f"a model may be given {MOST_WEIGHTS} weights at most, not {total}")
    return {key: _first_values(slot, seed, key) for key, slot in slots.items()}


def _first_values(slot: Slot, seed: int, key: str) -> Tensor:
    shape, dtype = slot.value.shape, slot.value.dtype
    if not callable(slot.initial):
        return Tensor.adopt(np.full(shape, slot.initial, dtype))
    values = slot.initial(np.random.default_rng(random_key(seed, key)), shape)
    return Tensor.adopt(np.array(values, dtype))
