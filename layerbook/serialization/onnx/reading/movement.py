"""Operators that reorder values: reshaping, transposing, joining and stretching."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.graph import Array, Shape
from layerbook.serialization import limits
from layerbook.serialization.onnx.probes import reshape_rule
from layerbook.serialization.onnx.reading.constants import stretched, whole_numbers
from layerbook.serialization.onnx.reading.draft import (
    OTHER_BATCH,
    Draft,
    Flow,
    Known,
    Operand,
    Sized,
    at,
    axis_in,
    shape_at,
)
from layerbook.serialization.onnx.reading.nodes import operator

MOST_PARTS = 1024  # that one Gather or Tile is made by joining

# Reshaping


def reshaped(draft: Draft, x: Operand, target: Callable[[Shape, int], Sequence[int]]) -> Operand:
    """x in the shape that `target` gives for its own shape in each probe."""

    def checked(probe: int) -> Shape:
        before = shape_at(x, probe)
        after = tuple(target(before, probe))
        if prod(after) != prod(before) or min(after, default=0) < 0:
            raise ValueError(f"cannot give shape {list(after)} to a tensor of shape {list(before)}")
        return after

    shapes = draft.probed(checked)
    if isinstance(x, Flow):
        return _reshaped_data(draft, x, list(shapes.values()))
    if isinstance(x, Sized) or len(set(shapes.values())) > 1:
        return Sized({p: _reshaped_array(draft, at(x, p), shape) for p, shape in shapes.items()})
    return _reshaped_array(draft, x, shapes[draft.probes[0]])


def _reshaped_array(draft: Draft, array: Array, shape: Shape) -> Array:
    if not array.flags.c_contiguous:  # then it may be copied
        draft.allow(shape)
    return array.reshape(shape)


def _reshaped_data(draft: Draft, x: Flow, after: list[Shape]) -> Flow:
    if isinstance(x.layer, L.ReshapeLayer | L.FlattenLayer) and draft.shapes(x.inputs[0]) == after:
        return x.inputs[0]
    before = draft.shapes(x)
    if before == after:
        return x
    axis = len(after[0]) - 1
    if 0 < axis < x.ndim and all(a[:axis] == b[:axis] for a, b in zip(before, after)):
        return draft.add(L.FlattenLayer(axis=axis), x)
    rule = reshape_rule(before, after)
    if rule.count(-1) <= 1:
        return draft.add(L.ReshapeLayer(shape=tuple(rule)), x)
    free = {axis: [shape[axis] for shape in after] for axis, n in enumerate(rule) if n < 1}
    if like := draft.alike(free):
        layer = L.ReshapeLayer(shape=tuple(max(n, 0) for n in rule))
        return draft.add(layer, x, like, dtype=x.dtype)
    return _reshaped_in_parts(draft, x, before, after)


def _reshaped_in_parts(draft: Draft, x: Flow, before: list[Shape], after: list[Shape]) -> Flow:
    """For free lengths that change places: each run of axes is reshaped while it comes last."""
    old, new = _cuts(before), _cuts(after)
    cuts = [(old[key], new[key]) for key in old if key in new]
    cuts[-1] = len(before[0]), len(after[0])
    for (start, first), (stop, last) in pairwise(cuts):
        count = stop - start
        x = draft.add(L.TransposeLayer(axes=(*range(count, x.ndim), *range(count))), x)
        parts = [shape[first:last] for shape in after]
        if parts != [shape[start:stop] for shape in before]:
            rule = reshape_rule([()], parts)
            if rule.count(-1) > 1:
                raise FormatError("splitting an axis into two free lengths is not supported")
            x = draft.add(L.ReshapeLayer(shape=(*[0] * (x.ndim - count), *rule)), x)
    return x


def _cuts(shapes: list[Shape]) -> dict[tuple[int, ...], int]:
    """The first place between axes at which each count of cells, by probe, has gone before."""
    cuts: dict[tuple[int, ...], int] = {}
    for place, cells in enumerate(zip(*(accumulate(shape, mul, initial=1) for shape in shapes))):
        cuts.setdefault(cells, place)
    return cuts


def _resolved(before: Shape, target: Array, allowzero: int) -> list[int]:
    lengths = whole_numbers(target)
    after = [before[axis] if n == 0 and not allowzero else n for axis, n in enumerate(lengths)]
    if after.count(-1) == 1 and 0 not in after:
        after[after.index(-1)] = prod(before) // -prod(after)
    return after


def _with_other_batch(x: Flow, target: Array, allowzero: int) -> list[int]:
    """What a target that was written for the file's own batch means for the larger one."""
    small, large = x.shapes[0], x.shapes[OTHER_BATCH]
    after = _resolved(small, target, allowzero)
    grown = [axis for axis, (m, n) in enumerate(zip(small, large)) if m != n]
    if not grown:
        return after
    axis, *others = grown
    # The batch must stay the outermost part of one axis, or later reshapes could not find it.
    for place, length in enumerate(() if others else after):
        starts_here = prod(after[:place]) == prod(small[:axis])
        if starts_here and (not axis or length == small[axis] or target[place] == -1):
            return [*after[:place], length * large[axis] // small[axis], *after[place + 1 :]]
    raise ValueError("it mixes the batch with other axes")


def reshaped_to(draft: Draft, x: Operand, shape: Known, allowzero: int = 0) -> Operand:
    def target(before: Shape, probe: int) -> list[int]:
        lengths = at(shape, probe)
        if probe == OTHER_BATCH and isinstance(x, Flow) and np.array_equal(lengths, at(shape, 0)):
            return _with_other_batch(x, lengths, allowzero)
        return _resolved(before, lengths, allowzero)

    return reshaped(draft, x, target)


@operator("Reshape", any_type=True)
def reshape(draft: Draft, x: Operand, shape: Known, *, allowzero: int = 0) -> Operand:
    return reshaped_to(draft, x, shape, allowzero)


@operator("Flatten", any_type=True)
def flatten(draft: Draft, x: Operand, *, axis: int = 1) -> Operand:
    cut = axis if axis == x.ndim else axis_in(x.ndim, axis)
    return reshaped(draft, x, lambda shape, _: (prod(shape[:cut]), prod(shape[cut:])))


def squeezed(draft: Draft, x: Operand, axes: Sequence[int]) -> Operand:
    gone = {axis_in(x.ndim, axis) for axis in axes}
    return reshaped(draft, x, lambda shape, _: [n for a, n in enumerate(shape) if a not in gone])


def unsqueezed(draft: Draft, x: Operand, axes: Sequence[int]) -> Operand:
    rank = x.ndim + len(axes)
    new = {axis_in(rank, axis) for axis in axes}
    if len(new) < len(axes):
        raise FormatError(f"axes {list(axes)} name one axis twice")

    def target(shape: Shape, _: int) -> list[int]:
        old = iter(shape)
        return [1 if axis in new else next(old) for axis in range(rank)]

    return reshaped(draft, x, target)


@operator("Squeeze", any_type=True)
def squeeze(
    draft: Draft, x: Operand, chosen: Array | None = None, *, axes: list[int] | None = None
) -> Operand:
    ones = [axis for axis, n in enumerate(draft.shapes(x)[0]) if n == 1]
    return squeezed(draft, x, whole_numbers((axes or ones) if chosen is None else chosen))


@operator("Unsqueeze", any_type=True)
def unsqueeze(
    draft: Draft, x: Operand, chosen: Array | None = None, *, axes: list[int] | None = None
) -> Operand:
    return unsqueezed(draft, x, whole_numbers((axes or []) if chosen is None else chosen))


# Transposing


@operator("Transpose", any_type=True)
def transpose(draft: Draft, x: Operand, *, perm: Sequence[int] | None = None) -> Operand:
    axes = tuple(range(x.ndim)[::-1] if perm is None else perm)
    if sorted(axes) != list(range(x.ndim)):
        raise FormatError(f"perm {list(axes)!r:.80} is no order of {x.ndim} axes")
    if isinstance(x, Flow):
        return draft.add(L.TransposeLayer(axes=axes), x)
    return draft.worked_out(lambda array: array.transpose(axes), x)


def swapped(draft: Draft, x: Operand) -> Operand:
    return transpose(draft, x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@operator("DepthToSpace")
def depth_to_space(
    draft: Draft, x: Flow, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Operand:
    b, bands = blocksize, draft.lengths(x, 1)[0] // blocksize**2
    parts, order = (
        ((b, b, bands), (3, 4, 1, 5, 2)) if mode == "DCR" else ((bands, b, b), (1, 4, 2, 5, 3))
    )
    y = reshaped(draft, x, lambda shape, _: (shape[0], *parts, *shape[2:]))
    y = transpose(draft, y, perm=(0, *order))
    return reshaped(draft, y, lambda shape, _: (shape[0], bands, shape[2] * b, shape[4] * b))


# Joining and stretching


@operator("Concat", any_type=True)
def concat(draft: Draft, first: Operand, *rest: Operand, axis: int) -> Operand:
    parts, axis = (first, *rest), axis_in(first.ndim, axis)

    def joined(*arrays: Array) -> Array:
        draft.allow([sum(array.size for array in arrays)])
        return np.concatenate(arrays, axis)

    data = [x for x in parts if isinstance(x, Flow)]
    if not data:
        return draft.worked_out(joined, *(x for x in parts if not isinstance(x, Flow)))
    if not rest:
        return first
    return draft.add(L.ConcatLayer(axis=axis), *(_beside(draft, x, data[0], axis) for x in parts))


def _beside(draft: Draft, x: Operand, data: Flow, axis: int) -> Flow:
    """A part to join to data. A constant, such as a class token, grows with the file's batch."""
    if isinstance(x, np.ndarray) and axis and len(x) == 1 and OTHER_BATCH in draft.probes:
        arrays = {p: stretched(x, (data.shapes[p][0], *x.shape[1:])) for p in draft.probes}
        x = draft.settled(Sized(arrays))
    return draft.flow(x)


@operator("Tile", any_type=True)
def tile(draft: Draft, x: Operand, repeats: Known) -> Operand:
    def repeated(array: Array, times: Array) -> Array:
        draft.allow([n * m for n, m in zip(array.shape, whole_numbers(times), strict=True)])
        return np.tile(array, times)

    if not isinstance(x, Flow):
        return draft.worked_out(repeated, x, repeats)
    if isinstance(repeats, Sized) or not 1 <= repeats.min() <= repeats.max() <= MOST_PARTS:
        raise FormatError(f"repeats of data must be constants from 1 to {MOST_PARTS}")
    y: Operand = x
    for axis, times in zip(range(x.ndim), whole_numbers(repeats), strict=True):
        y = concat(draft, *[y] * times, axis=axis)
    return y


@operator("Expand")
def expand(draft: Draft, x: Operand, shape: Known) -> Operand:
    def full(before: Shape, lengths: Array) -> Shape:
        return broadcast_shapes(before, tuple(whole_numbers(lengths)))

    if not isinstance(x, Flow):
        return draft.worked_out(lambda a, n: stretched(a, full(a.shape, n)), x, shape)
    after = list(draft.probed(lambda probe: full(x.shapes[probe], at(shape, probe))).values())
    y = draft.flow(unsqueezed(draft, x, range(len(after[0]) - x.ndim)))
    grown = {a: list(n) for a, n in enumerate(zip(*after)) if list(n) != draft.lengths(y, a)}
    if not grown:
        return y
    if all(len(set(lengths)) == 1 for lengths in grown.values()):
        ones = [grown[axis][0] if axis in grown else 1 for axis in range(y.ndim)]
        limits.tensor_values("its output", after[0])
        return draft.add(L.ProductLayer(), y, draft.flow(stretched(np.ones((), x.dtype), ones)))
    if like := draft.alike(dict(enumerate(map(list, zip(*after))))):
        return draft.add(L.ExpandLayer(), y, like, dtype=x.dtype)
    raise FormatError("stretching to a free size that no earlier tensor has is not supported")
