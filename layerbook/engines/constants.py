"""Constant folding and weight prepacking, cached so that all plans share one copy."""

import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeVar, cast

from layerbook.engines.buffers import aligned_empty
from layerbook.engines.reference import evaluate
from layerbook.ops.graph import Array, Constant, DType, Graph, Scalar, Value, ordered, scalar
from layerbook.ops.movement import Reshape
from layerbook.ops.passes import expanded

Made = TypeVar("Made")
_known: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
# Where `make` gave None, which no plan can hold. An entry goes when one of its arrays does.
_refused: dict[Hashable, list[weakref.ref[Array]]] = {}
_MOST_REFUSED = 4096


class _Key(tuple[Hashable, ...]):
    """A key that keeps the arrays alive whose ids are in it."""

    arrays: list[Array]


def constant_array(value: Value) -> Array:
    """The folded value of a constant subgraph, aligned and in C order."""
    return derived(value, _aligned)


def constant_bits(value: Value) -> int:
    """The bits of a constant number, as an integer."""
    if isinstance(value.op, Scalar):
        return _scalar_bits(repr(value.op.number), value.op.number, value.dtype)
    return int(constant_array(value).view(f"i{value.dtype.itemsize}"))


@lru_cache(1024)
def _scalar_bits(spelling: str, number: float, dtype: DType) -> int:
    """The spelling tells apart numbers that are equal, such as 0.0 and -0.0."""
    return int(constant_array(scalar(number, dtype)).view(f"i{dtype.itemsize}"))


def derived(value: Value, make: Callable[..., Made], *settings: Hashable) -> Made:
    """`make(array, *settings)` for a constant value, cached while any plan holds the result."""
    key = make, settings, _recipe(value)
    if (made := _known.get(key)) is None and key not in _refused:
        made = make(evaluate(expanded(Graph((), (value,))).outputs, {})[0], *settings)
        arrays = [x.op.array for x in ordered([value]) if isinstance(x.op, Constant)]
        if made is not None:
            kept = _Key(key)
            kept.arrays, _known[kept] = arrays, made
        else:
            if len(_refused) >= _MOST_REFUSED:
                _refused.clear()
            _refused[key] = [weakref.ref(x, partial(_refused.pop, key)) for x in arrays]
    return cast(Made, made)


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _recipe(value: Value) -> Hashable:
    """What tells a constant from all others, however many times its graph is built."""
    recipe: list[Hashable] = []
    while len(value.inputs) == 1:  # most are a weight and a few views of it
        # A reshape is told by its shape, and a class is far quicker to hash than an op.
        recipe += Reshape if type(value.op) is Reshape else value.op, value.dtype, value.shape
        value = value.inputs[0]
    if not value.inputs:
        return *recipe, _what(value), value.dtype, value.shape
    steps = ordered([value])
    position = dict(zip(steps, count())).__getitem__
    return *recipe, *[(_what(x), x.dtype, x.shape, *map(position, x.inputs)) for x in steps]


def _what(value: Value) -> Hashable:
    if isinstance(op := value.op, Constant):
        return id(op.array)
    return repr(op.number) if isinstance(op, Scalar) else op
