"""Slice, Split and Gather."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.dims.algebra import substituted
from layerbook.dims.facts import supposing
from layerbook.errors import FormatError, ShapeError
from layerbook.layers.fields import LARGEST
from layerbook.ops.graph import Array
from layerbook.ops.movement import with_length
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.indexing import embedding, gathered
from layerbook.serialization.building.operators.movement import (
    reshaped,
    reshaped_to,
    squeezed,
)
from layerbook.serialization.building.operators.padding import placement
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Operand,
    Static,
    Variable,
    axis_in,
    integers,
    is_fixed,
)


def _sliced(
    builder: Builder, x: Operand, axis: int, start: Length, stop: Length, step: int = 1
) -> Operand:
    """x[start:stop:step] along an axis. Exporters write "to the end" as a very large number."""
    length = x.shape[axis]
    if step < 0 and not dims.known_at_least(start, -1):
        start = dims.maximum(start, -length)  # ONNX still takes the first element; Python, none
    if not isinstance(x, Variable) and is_fixed(start, stop):
        index = *[slice(None)] * axis, slice(start, stop, step)
        return builder.folded(lambda array: array[index], x)
    x = builder.variable(x)
    if step == 1 and (crop := _crop(builder, length, start, stop)):
        return builder.add(crop.replace(axis=axis), x)
    is_from_start = dims.known_equal(start, 0 if step > 0 else -1)
    if is_from_start and step == 1 and dims.known_at_least(stop, builder.as_declared(length)):
        return x
    first, last = (_bound(builder, n, length) for n in (start, stop))
    is_to_end = last == (LARGEST if step > 0 else -LARGEST)
    ends: Any = {"start": None if is_from_start else first, "stop": None if is_to_end else last}
    layer = L.SliceLayer(axis=axis, step=step, **ends)
    try:
        return builder.add(layer, x)
    except ShapeError:  # clamping long bounds can give too long an expression
        shape = with_length(x.shape, axis, builder.new_length(0))
        return builder.append(layer, (x,), x.dtype, shape)


def _bound(builder: Builder, index: Length, length: Length) -> Any:
    """A slice's start or stop as a field, counted from the end if that makes it a number."""
    if not is_fixed(index) and dims.known_at_least(index, length):
        return LARGEST
    if not is_fixed(index) and is_fixed(index - length) and dims.known_at_least(index, 0):
        index -= length
    return max(-LARGEST, min(index, LARGEST)) if is_fixed(index) else builder.field(index)


def _crop(builder: Builder, length: Length, start: Length, stop: Length) -> L.CropLayer | None:
    """The crop for a slice like [(H - 224) // 2:][:224], whose start is negative in a small input.

    There the slice would count from the end, which nobody means, and the crop refuses the input.
    A centred slice that is proved to fit is a crop too, which keeps later lengths simple.
    """
    size = stop - start
    is_plain = is_fixed(start) or is_fixed(start - length) or not dims.known_at_least(length, size)
    if dims.known_at_least(-1, start) or (is_plain and dims.known_at_least(start, 0)):
        return None
    with supposing(length - size):
        align = placement(*(substituted(n, {}) for n in (-start, stop - length)))
    if not (align and dims.known_at_least(size, 0)) or dims.known_equal(size, 0):
        return None
    return L.CropLayer(size=builder.field(size), align=align)


@operator("Slice")
def section(
    builder: Builder,
    x: Operand,
    firsts: Static | None = None,
    stops: Static | None = None,
    chosen: Array | None = None,
    steps: Array | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: list[int] | None = None,
) -> Operand:
    begin = integers(starts if firsts is None else firsts)
    end = integers(ends if stops is None else stops)
    strides = [1] * len(begin) if steps is None else integers(steps)
    given = integers((axes or range(len(begin))) if chosen is None else chosen)
    if len(set(along := [axis_in(x.ndim, axis) for axis in given])) < len(along):
        raise FormatError(f"axes {given} name one axis twice")
    for cut in zip(along, begin, end, strides, strict=True):
        x = _sliced(builder, x, *cut)
    return x


@operator("Split")
def split(
    builder: Builder,
    x: Operand,
    given: Static | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Operand]:
    length = x.shape[axis := axis_in(x.ndim, axis)]
    sizes = given.tolist() if isinstance(given, np.ndarray) and given.size == output_count else None
    sizes = sizes or (split if given is None else integers(given))
    if sizes is None:  # the last part is the shorter
        each = (length - 1) // (num_outputs or output_count) + 1
        sizes = [each] * (output_count - 1) + [dims.maximum(length - each * (output_count - 1), 0)]
    never_fits = builder.facts.proved(sum(sizes) - length, "==") is False
    if never_fits or len(sizes) != output_count or any(dims.known_at_least(-1, n) for n in sizes):
        raise ValueError(f"cannot split {length} elements into {output_count} of {sizes!r:.80}")
    return [_sliced(builder, x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@operator("Gather")
def gather(builder: Builder, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    length = x.shape[axis := axis_in(x.ndim, axis)]
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    if not isinstance(x, Variable) and isinstance(indices, np.ndarray):
        builder.allow(shape)
        return builder.folded(lambda array: np.take(array, indices, axis), x)
    if isinstance(indices, np.ndarray):
        builder.allow(indices.shape)
    if x.ndim == 1 and _takes_all_in_order(builder, indices, length):  # as PyTorch's as_strided
        return reshaped_to(builder, x, indices.shape)
    if isinstance(indices, np.ndarray) and (cut := _as_slice(indices)):
        if dims.known_at_least(max(int(indices.max()), -1 - int(indices.min())), length):
            raise IndexError(f"its indices lie outside an axis of length {length}")
        y = _sliced(builder, x, axis, *cut)
        # The new shape also refuses a free length that is too short for the indices.
        return reshaped(builder, y, shape) if indices.ndim else squeezed(builder, y, [axis])
    takes_rows = (axis, x.ndim, indices.dtype.kind) == (0, 2, "i")
    if takes_rows and isinstance(x, np.ndarray) and builder.is_learnt(x):
        return embedding(builder, x, builder.variable(indices), negative_ids=True)
    return gathered(builder, L.GatherLayer(axis=axis), x, indices)


def _takes_all_in_order(builder: Builder, indices: Operand, length: Length) -> bool:
    """Whether indices are proved to be 0, 1, 2 and so on up to a length, in any shape."""
    shape, strides = indices.shape, _strides(indices)
    if not (strides and dims.known_equal(builder.for_any_batch(prod(shape), length), length)):
        return False
    return all(
        dims.known_equal(shape[axis], 1) or dims.known_equal(stride, prod(shape[axis + 1 :]))
        for axis, stride in enumerate(strides)
    )


def _strides(x: Operand, depth: int = 12) -> list[int] | None:
    """For integers that start at 0 and change evenly along every axis, the step along each."""
    if isinstance(x, np.ndarray) and x.size and x.dtype.kind == "i":
        steps = [int(x.take(min(n, 2) - 1, axis).flat[0]) for axis, n in enumerate(x.shape)]
        even = sum(map(np.multiply, steps, np.ix_(*map(range, x.shape))))
        return steps if np.array_equal(x, even) else None
    if not (isinstance(x, Variable) and depth):
        return None
    match x.layer, x.inputs:
        case L.ConstantLayer(value=value), _:
            return _strides(value.array)
        case L.RangeLayer(start=0, step=step), _:
            return [step]
        case L.ReshapeLayer(), [y] if y.ndim == 1 and (own := _strides(y, depth - 1)):
            return [own[0] * prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        case L.ProductLayer(), [y, Variable(shape=(), layer=L.ConstantLayer(value=factor))]:
            return (own := _strides(y, depth - 1)) and [n * factor.array.item() for n in own]
        case L.SumLayer(factors=None), [_, _] as terms:
            total = [0] * x.ndim
            for y in terms:
                if (own := _strides(y, depth - 1)) is None:
                    return None
                for axis in range(-y.ndim, 0):
                    if dims.known_equal(y.shape[axis], x.shape[axis]):
                        total[axis] += own[axis]
                    elif not dims.known_equal(y.shape[axis], 1):
                        return None
            return total
    return None


def _as_slice(indices: Array) -> tuple[int, int, int] | None:
    """Evenly spaced indices as (start, stop, step). Those counted from the end stay so."""
    if not indices.size or indices.dtype.kind != "i":
        return None
    first, last = int(indices.flat[0]), int(indices.flat[-1])
    step = int(indices.flat[1]) - first if indices.size > 1 else 1
    if not step or (first < 0) != (last < 0) or (np.diff(indices.ravel()) != step).any():
        return None
    stop = last + (1 if step > 0 else -1)
    return first, stop if (stop < 0) == (last < 0) else step * LARGEST, step
