"""Constants, worked out once and shared by every plan that needs them."""

import weakref
from collections.abc import Hashable

from layerbook.engines.buffers import aligned_empty
from layerbook.engines.reference import evaluate
from layerbook.ops.graph import Array, Scalar, Value, ordered

_known: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def constant_array(value: Value) -> Array:
    """In C order. Packed weights are large, so plans for other shapes must share them."""
    steps = ordered([value])
    position = {step: i for i, step in enumerate(steps)}
    recipe = tuple(
        (_what(step), step.dtype, step.shape, *(position[x] for x in step.inputs)) for step in steps
    )
    array = _known.get(recipe)
    if array is None:
        array = aligned_empty(value.shape, value.dtype)
        array[...] = evaluate([value], {})[0]
        _known[recipe] = array
    return array


def _what(value: Value) -> Hashable:
    return repr(value.op.number) if isinstance(value.op, Scalar) else value.op
