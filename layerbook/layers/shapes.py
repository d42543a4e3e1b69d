"""What follows from a model's declared input shape, with no data: checks and first weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from math import prod

import numpy as np

from layerbook.errors import ShapeError, WeightsError
from layerbook.jsontext import inline
from layerbook.layers.fields import SampleShape
from layerbook.layers.lowering import Slot, Trace
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, placeholder
from layerbook.ops.random import random_key
from layerbook.tensor import Tensor

FREE_LENGTH = 224  # what a length that a model leaves free is taken to be, where one is needed
# The batch and the free lengths with which shapes are tried. What holds for both is taken to hold
# for every size. Lengths are multiples of 32, as networks that downsample and upsample need.
_PROBES = (2, FREE_LENGTH), (3, 1536)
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


def check_shapes(tree: Tree, shapes: Sequence[SampleShape]) -> list[Trace]:
    """The lowering for each probe. Raises the errors that no choice of free lengths would mend."""
    first, second = traces = _probes(tree, shapes)
    again = {(error.where, repr(error.conflict)) for error in second.misfits}
    if certain := [str(e) for e in first.misfits if (e.where, repr(e.conflict)) in again]:
        advice = [] if shapes[1:] else _advice(tree, shapes[0])
        raise ShapeError("\n".join(certain + advice))
    return traces


def _advice(tree: Tree, shape: SampleShape) -> list[str]:
    """For a shape that is written as other libraries have it, if ours would fit."""
    guesses = {}
    if shape[1:] and (shape[0] is None or len(shape) == 4):
        guesses["leaves out the batch"] = shape[1:]
    if len(shape) in (3, 4) and shape[-1] in (1, 3):
        guesses["is [bands, height, width]"] = (shape[-1], *shape[-3:-1])
    for rule, guess in guesses.items():
        meant = tree.root.replace(input_shape=guess)
        if not _probes(Tree(meant), [guess])[0].misfits:
            return [f"input_shape {rule}; did you mean {inline(guess)}?"]
    return []


def first_weights(tree: Tree, shapes: Sequence[SampleShape], seed: int) -> dict[str, Tensor]:
    """Values for the missing weights. Each depends only on the seed, its key and its shape."""
    first, second = check_shapes(tree, shapes)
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
