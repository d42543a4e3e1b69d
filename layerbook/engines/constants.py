"""Constant folding and weight prepacking, cached so that all plans share one copy."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from layerbook.engines.buffers import aligned_empty
from layerbook.engines.reference import evaluate
from layerbook.ops.graph import Array, Scalar, Value, ordered

Made = TypeVar("Made")
_known: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def constant_array(value: Value) -> Array:
    """The folded value of a constant subgraph, aligned and in C order."""
    return derived(value, _aligned)


def derived(value: Value, make: Callable[..., Made], *settings: Hashable) -> Made:
    """`make(array, *settings)` for a constant value, cached while any plan holds the result."""
    steps = ordered([value])
    position = {step: i for i, step in enumerate(steps)}
    recipe = tuple(
        (_what(step), step.dtype, step.shape, *(position[x] for x in step.inputs)) for step in steps
    )
    made = _known.get(key := (make, settings, recipe))
    if made is None and (made := make(evaluate([value], {})[0], *settings)) is not None:
        _known[key] = made
    return cast(Made, made)


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _what(value: Value) -> Hashable:
    return repr(value.op.number) if isinstance(value.op, Scalar) else value.op
