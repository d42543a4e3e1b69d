"""Indexing, and those of a value's operators and methods that are more than one function."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook.errors import LayerbookError, ShapeError
from layerbook.ops import integers
from layerbook.ops.elementwise import (
    bitwise_xor,
    cast,
    equal,
    fmod,
    maximum,
    minimum,
    not_equal,
    truncate_divide,
    where,
)
from layerbook.ops.graph import METHODS, Operand, Value, constant
from layerbook.ops.indexing import take
from layerbook.ops.linear import matmul
from layerbook.ops.movement import View, axes_of, narrow, reshape, section, swap_last, transpose
from layerbook.ops.reduction import Reduction, reduce
from layerbook.ops.types import BOOL, INT64, is_float, promoted

_COMPARISONS = {"less", "less_equal", "equal", "not_equal", "greater", "greater_equal"}


def _indexed(x: Value, key: Any) -> Value:
    """As in NumPy: numbers, slices, None, an ellipsis, and at most one array of integers."""
    items = [*key] if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    dots = [i for i, item in enumerate(items) if item is ...]
    if used > x.ndim or dots[1:]:
        raise ShapeError(f"needs one ellipsis and {x.ndim} indices at most, for shape {x.shape}")
    picks = [i for i, item in enumerate(items) if not _keeps_an_axis(item)]
    arrays = [i for i in picks if not _is_number(items[i])]
    # NumPy would pair several arrays up, and would move the axes of one that is apart from numbers.
    if arrays[1:] or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise LayerbookError(
            "a value takes one array of indices, next to any numbers; index it twice, or use "
            "ops.gather"
        )
    if dots:
        items[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - used)
    axis = 0
    for item in items:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if item is None:
            x = reshape(x, (*before, 1, *x.shape[axis:]))
        elif isinstance(item, slice):
            x = _sliced(x, axis, item)
        elif _is_number(item):
            x = reshape(narrow(x, axis, _position(item, x.shape[axis]), 1), (*before, *after))
        else:
            x = take(x, _as_indices(item), axis, checked=True)
        axis = axis + 1 if item is None else x.ndim - len(after)
    return x


def _keeps_an_axis(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _is_number(item: Any) -> bool:
    return isinstance(item, int | np.integer | dims.Dim) and not isinstance(item, bool)


def _whole(number: Any) -> Any:
    return int(number) if isinstance(number, np.integer) else number


def _sliced(x: Value, axis: int, item: slice) -> Value:
    bounds = item.start, item.stop, 1 if item.step is None else item.step
    if not all(n is None or _is_number(n) for n in bounds) or not int(bounds[2]):
        raise LayerbookError(f"a slice needs whole numbers and a step that is not 0, got {item}")
    return section(x, axis, _whole(bounds[0]), _whole(bounds[1]), int(bounds[2]))


def _position(index: Any, length: int) -> Any:
    position = _whole(index) + length if index < 0 else _whole(index)
    if not (dims.expect_at_least(position, 0) and dims.expect_at_least(length, position + 1)):
        raise ShapeError(f"index {index} is out of range for an axis of length {length}")
    return position


def _as_indices(item: Any) -> Value:
    indices = item if isinstance(item, Value) else constant(np.array(item))
    if indices.dtype.kind not in "iu" or _is_mask(indices):
        raise LayerbookError(
            "indices must be integers. For a mask, use ops.where, since no shape may depend on "
            "the data; for whole numbers that are floats, use ops.cast"
        )
    return cast(indices, INT64)


def _is_mask(x: Operand) -> bool:
    """A comparison of integers gives integers, so a mask is also told by how it was made."""
    if not isinstance(x, Value):
        return np.asarray(x).dtype.kind not in "iu"
    while isinstance(x.op, View):
        x = x.inputs[0]
    return x.dtype == BOOL or is_float(x.dtype) or getattr(x.op, "name", "") in _COMPARISONS


def _connective(
    logical: Callable[..., Value], bitwise: Callable[..., Value], a: Operand, b: Operand
) -> Value:
    if not (_is_mask(a) or _is_mask(b)):
        return bitwise(a, b)
    truths = (not_equal(x, 0) if isinstance(x, Value) else np.not_equal(x, 0) for x in (a, b))
    return not_equal(logical(*truths), 0)


def _inverted(x: Value) -> Value:
    if not _is_mask(x):
        raise LayerbookError("~ is for masks; write x == 0 for not, or -1 - x to flip every bit")
    return equal(x, False)


def _rounds_up(a: Operand, b: Any) -> Value:
    """Where a / b is negative and not whole, so that rounding it towards 0 goes up."""
    rest = fmod(a, b)
    return not_equal(rest, 0) * not_equal(rest < 0, np.less(b, 0))


def _product(a: Any, b: Any) -> Value:
    given = promoted(*(x.dtype for x in (a, b) if isinstance(x, Value)))
    if not is_float(given):
        raise LayerbookError(f"@ needs floats, got {given}; use ops.cast")
    a, b = (cast(x if isinstance(x, Value) else constant(np.array(x)), given) for x in (a, b))
    y = matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if b.ndim == 1 else y


def _listed(numbers: Sequence[Any]) -> list[Any]:
    """Arguments that may be given one by one or as a tuple."""
    is_packed = len(numbers) == 1 and isinstance(numbers[0], tuple | list)
    return [*map(_whole, numbers[0] if is_packed else numbers)]


def _reshaped(x: Value, *lengths: Any) -> Value:
    shape = _listed(lengths)
    free = [i for i, n in enumerate(shape) if isinstance(n, int) and n < 0]
    if free[1:] or (free and shape[free[0]] != -1):
        raise ShapeError(f"a shape may have one -1 and no other negative length, got {shape}")
    if free:
        others = prod(n for i, n in enumerate(shape) if i != free[0])
        if dims.known_equal(others, 0):
            raise ShapeError(f"the -1 in {shape} could be any length, since another is 0")
        shape[free[0]] = x.size // others
    return reshape(x, shape)


def _reduced(mode: Reduction, x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    axes = axes_of(x, range(x.ndim) if axis is None else _whole(axis))
    y = reduce(mode, x, axes)
    return y if keepdims else reshape(y, [n for i, n in enumerate(x.shape) if i not in axes])


def _least(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    if x.dtype == BOOL:
        return _inverted(_reduced("Max", _inverted(x), axis, keepdims))
    opposite = operator.neg if is_float(x.dtype) else integers.inverted  # which cannot overflow
    return opposite(_reduced("Max", opposite(x), axis, keepdims))


METHODS.update(
    getitem=_indexed,
    matmul=_product,
    floor_divide=lambda a, b: truncate_divide(a, b) - _rounds_up(a, b),
    remainder=lambda a, b: where(_rounds_up(a, b), fmod(a, b) + b, fmod(a, b)),
    bitwise_and=partial(_connective, minimum, integers.bitwise_and),
    bitwise_or=partial(_connective, maximum, integers.bitwise_or),
    bitwise_xor=partial(_connective, not_equal, bitwise_xor),
    invert=_inverted,
    positive=lambda x: x,
    reshape=_reshaped,
    transpose=lambda x, *axes: transpose(x, _listed(axes) or range(x.ndim)[::-1]),
    swap_last=swap_last,
    astype=lambda x, dtype: cast(x, np.dtype(dtype)),
    sum=partial(_reduced, "Sum"),
    mean=partial(_reduced, "Avg"),
    prod=partial(_reduced, "Product"),
    max=partial(_reduced, "Max"),
    min=_least,
)
