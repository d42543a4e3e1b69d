"""Padding and slicing, by fixed amounts or by ones that follow from the input's lengths."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import gcd
from typing import Any, Literal, get_args

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError, ShapeError
from layerbook.layers import Layer
from layerbook.layers.fields import LARGEST
from layerbook.layers.padding import Placement, sides
from layerbook.ops.graph import Array
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.reading.constants import whole_numbers
from layerbook.serialization.onnx.reading.draft import (
    FIX_SIZE,
    Draft,
    Flow,
    Known,
    Operand,
    at,
    axis_in,
    number,
    shape_at,
)
from layerbook.serialization.onnx.reading.movement import (
    MOST_PARTS,
    concat,
    reshaped,
    reshaped_to,
    squeezed,
)
from layerbook.serialization.onnx.reading.nodes import operator
from layerbook.serialization.onnx.vocabulary import PADDINGS, ours
from layerbook.serialization.shorthand import amounts, compact

Pair = tuple[int, int]
_NO_RULE = f"its amounts depend on the input's size by a rule that no layer has; {FIX_SIZE}"
_MOST_SLACK = 512  # cells of padding up to another tensor's size; more means that it grows


def pairs(pads: Array | Sequence[int], count: int) -> list[Pair]:
    """ONNX lists all the amounts before, then all those after."""
    numbers = whole_numbers(pads)
    if len(numbers) != 2 * count:
        raise FormatError(f"pads has {len(numbers)} numbers for {count} axes")
    return list(zip(numbers[:count], numbers[count:]))


def _axis_field(x: Flow, axes: Sequence[int]) -> Any:
    return None if list(axes) == list(range(2, x.ndim)) else compact(axes)


# Padding


@operator("Pad")
def pad(
    draft: Draft,
    x: Flow,
    given: Known | None = None,
    fill: Array | None = None,
    chosen: Array | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    pads: list[int] | None = None,
    value: float = 0.0,
) -> Flow:
    axes = range(x.ndim) if chosen is None else [axis_in(x.ndim, a) for a in whole_numbers(chosen)]
    by_probe = [
        pairs((pads or []) if given is None else at(given, p), len(axes)) for p in draft.probes
    ]
    changes = {a: list(each) for a, each in zip(axes, zip(*by_probe)) if set(each) != {(0, 0)}}
    style: dict[str, Any] = {"mode": ours(PADDINGS)[mode]}
    if mode == "constant":
        style["value"] = value if fill is None or not fill.size else number(fill)
    return _bordered(draft, x, changes, style)


def _bordered(draft: Draft, x: Flow, changes: dict[int, list[Pair]], style: dict[str, Any]) -> Flow:
    """x with cells added at the ends of axes, or taken away, as each probe needs."""
    fixed = {axis: each[0] for axis, each in changes.items() if the_same(each)}
    free = {axis: each for axis, each in changes.items() if axis not in fixed}
    for step in _by_rule(draft, x, free, style) if free else ():
        x = draft.add(step[0], x, *step[1:], dtype=None if len(step) == 1 else x.dtype)
    if fixed and min(fixed) >= 2:
        fixed = {axis: fixed.get(axis, (0, 0)) for axis in range(2, x.ndim)}
    axes = sorted(fixed)
    padding = np.array([fixed[axis] for axis in axes])
    # ONNX crops before it pads, which matters where the padding copies cells.
    copies = style["mode"] != "Constant"
    for part in (np.minimum(padding, 0), np.maximum(padding, 0)) if copies else (padding,):
        if part.any():
            fields = {"padding": amounts(list(map(tuple, part.tolist()))), **style}
            x = draft.add(L.PaddingLayer(axis=_axis_field(x, axes), **fields), x)
    return x


def _by_rule(
    draft: Draft, x: Flow, changes: dict[int, list[Pair]], style: dict[str, Any]
) -> list[tuple[Any, ...]]:
    """Layers, each with any second input, whose rules give these changes."""
    rules = {axis: _rule(draft.lengths(x, axis), each, style) for axis, each in changes.items()}
    if None not in rules.values():
        same = the_same(list(rules.values()))
        groups = [sorted(rules)] if same else [[axis] for axis in rules]
        return [(r.replace(axis=_axis_field(x, g)),) for g in groups if (r := rules[g[0]])]
    sizes = {a: [n + sum(c) for n, c in zip(draft.lengths(x, a), changes[a])] for a in changes}
    every = [change for each in changes.values() for change in each]
    like, align = draft.alike(sizes), _alignment(every)
    # Padding to the size of another tensor is padding by plenty, then cropping to it.
    plenty = max(int(np.max(every)), 0)
    crops_copies = style["mode"] != "Constant" and np.min(every) < 0
    if like is None or align is None or crops_copies or plenty > _MOST_SLACK:
        raise FormatError(_NO_RULE)
    axis = _axis_field(x, sorted(changes))
    padding = (sides(2 * plenty, align),) * len(changes)
    padded = [(L.PaddingLayer(padding=amounts(padding), axis=axis, **style),)] if plenty else []
    return [*padded, (L.CropLayer(align=align, axis=axis), like)]


def _alignment(changes: Sequence[Pair]) -> Any:
    fits = (a for a in get_args(Placement) if all(sides(sum(c), a) == c for c in changes))
    return next(fits, None)


def _rule(lengths: list[int], changes: list[Pair], style: dict[str, Any]) -> Layer | None:
    """A layer that makes these changes to an axis 0 of these lengths."""
    if (align := _alignment(changes)) is None:
        return None
    sizes = [n + sum(change) for n, change in zip(lengths, changes)]
    for layer in _rules(lengths, sizes, align, style):
        try:
            if all(layer.output_shape((n,)) == (size,) for n, size in zip(lengths, sizes)):
                return layer
        except ShapeError:
            continue
    return None


def _rules(
    lengths: list[int], sizes: list[int], align: Any, style: dict[str, Any]
) -> Iterator[Layer]:
    place: dict[str, Any] = {"axis": 0, "align": align}
    change, length = max((size - n, n) for n, size in zip(lengths, sizes))
    if min(sizes) < 1:
        return
    multiples = *range(2, 9), gcd(*(size - sizes[0] for size in sizes)) or 1
    if change <= 0:
        yield L.CropLayer(size=sizes[0], **place)
        yield from (L.CropLayer(multiple=m, remainder=sizes[0] % m, **place) for m in multiples)
        return
    yield L.PaddingLayer(size=min(sizes), **place, **style)
    for m in multiples:
        yield L.PaddingLayer(window=change + m - -length % m, stride=m, **place, **style)
        yield L.PaddingLayer(multiple=m, remainder=sizes[0] % m, **place, **style)


# Slicing


def _sliced(draft: Draft, x: Operand, cuts: dict[int, list[slice]]) -> Operand:
    """x with each of these axes sliced, as each probe needs."""
    by_probe = {axis: dict(zip(draft.probes, each)) for axis, each in cuts.items()}
    if not isinstance(x, Flow):
        if not all(map(the_same, cuts.values())):
            raise FormatError("slicing a constant by the input's size is not supported")
        index = tuple(cuts[axis][0] if axis in cuts else slice(None) for axis in range(x.ndim))
        return draft.worked_out(lambda array: array[index], x)
    crops: dict[int, dict[int, slice]] = {}
    for axis, each in by_probe.items():
        slices = [each[probe] for probe in draft.probes]
        if cut := slices[0] if the_same(slices) else _one_slice(draft.lengths(x, axis), slices):
            x = _sliced_by(draft, x, axis, cut)
        else:
            crops[axis] = each
    return _cropped(draft, x, crops) if crops else x


def _cropped(draft: Draft, x: Flow, cuts: dict[int, dict[int, slice]]) -> Flow:
    def ends(probe: int) -> dict[int, Pair]:
        found = {}
        for axis, each in cuts.items():
            length, cut = x.shapes[probe][axis], each[probe]
            kept = range(length)[cut]
            if kept.step != 1:
                raise FormatError(_NO_RULE)
            if not kept or (cut.start < 0 <= cut.stop) or length < cut.stop < LARGEST:
                raise ShapeError("its bounds lie outside the input")  # as a CropLayer would say
            found[axis] = -kept.start, kept.stop - length
        return found

    changes = draft.probed(ends).values()
    by_axis = {axis: [each[axis] for each in changes] for axis in cuts}
    return _bordered(draft, x, by_axis, {"mode": "Constant"})


def _one_slice(lengths: list[int], slices: list[slice]) -> slice | None:
    """A slice that does what each does to its length, counting from the start or from the end."""
    kept = [range(length)[cut] for length, cut in zip(lengths, slices)]
    first, n = kept[0], lengths[0]
    for start in first.start, first.start - n:
        for stop in first.stop, first.stop - n or None:
            cut = slice(start, stop, first.step)
            if all(range(length)[cut] == cells for length, cells in zip(lengths, kept)):
                return cut
    return None


def _sliced_by(draft: Draft, x: Flow, axis: int, cut: slice) -> Flow:
    # Exporters write "to the end" as the largest integer, or the least.
    far = LARGEST if cut.step > 0 else -LARGEST
    start, stop = (n and max(-LARGEST, min(n, LARGEST)) for n in (cut.start, cut.stop))
    start = None if start == (0 if cut.step > 0 else -1) else start
    stop = None if stop == far else stop
    length = draft.fixed(x, axis)
    if (start, cut.step) == (None, 1) and (stop is None or (length and stop >= length)):
        return x
    return draft.add(L.SliceLayer(axis=axis, start=start, stop=stop, step=cut.step), x)


@operator("Slice", any_type=True)
def section(
    draft: Draft,
    x: Operand,
    firsts: Known | None = None,
    stops: Known | None = None,
    chosen: Array | None = None,
    steps: Array | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: list[int] | None = None,
) -> Operand:
    def slices(probe: int) -> list[slice]:
        begin = whole_numbers(starts if firsts is None else at(firsts, probe))
        end = whole_numbers(ends if stops is None else at(stops, probe))
        strides = [1] * len(begin) if steps is None else whole_numbers(steps)
        return [slice(*each) for each in zip(begin, end, strides, strict=True)]

    cuts = [list(each) for each in zip(*map(slices, draft.probes))]
    along = whole_numbers((axes or range(len(cuts))) if chosen is None else chosen)
    by_axis = {axis_in(x.ndim, axis): each for axis, each in zip(along, cuts, strict=True)}
    if len(by_axis) < len(along):
        raise FormatError(f"axes {along} name one axis twice")
    return _sliced(draft, x, by_axis)


@operator("Split", any_type=True)
def split(
    draft: Draft,
    x: Operand,
    given: Known | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Operand]:
    axis = axis_in(x.ndim, axis)

    def slices(probe: int) -> list[slice]:
        length = shape_at(x, probe)[axis]
        each = -(-length // (num_outputs or output_count))
        even = [min(each, max(length - i * each, 0)) for i in range(output_count)]
        sizes = (split or even) if given is None else at(given, probe)[: output_count + 1].tolist()
        if sum(sizes) != length or len(sizes) != output_count or min(sizes) < 0:
            raise ValueError(f"cannot split {length} cells into {output_count} of {sizes!r:.80}")
        return [slice(*ends, 1) for ends in pairwise(accumulate(sizes, initial=0))]

    cuts = draft.probed(slices)
    return [
        _sliced(draft, x, {axis: [cuts[p][i] for p in draft.probes]}) for i in range(output_count)
    ]


@operator("Gather", any_type=True)
def gather(draft: Draft, x: Operand, indices: Known, *, axis: int = 0) -> Operand:
    axis = axis_in(x.ndim, axis)

    def taken(array: Array, positions: Array) -> Array:
        draft.allow([*array.shape[:axis], *positions.shape, *array.shape[axis + 1 :]])
        return np.take(array, positions, axis)

    if not isinstance(x, Flow):
        return draft.worked_out(taken, x, indices)
    first = at(indices, draft.probes[0])
    draft.allow(first.shape)
    whole = first.size == draft.lengths(x, 0)[0] and (first.ravel() == np.arange(first.size)).all()
    if x.ndim == 1 and whole and first.size > 1:  # which is how PyTorch writes a change of strides
        return reshaped_to(draft, x, draft.worked_out(np.shape, indices))
    if not isinstance(indices, np.ndarray) or indices.dtype.kind != "i" or not indices.size:
        raise FormatError("its indices must be one or more constant whole numbers")

    def check(probe: int) -> None:
        if not -(length := x.shapes[probe][axis]) <= first.min() <= first.max() < length:
            raise IndexError(f"its indices lie outside an axis of length {length}")

    draft.probed(check)
    parts = [_sliced_by(draft, x, axis, run) for run in _runs(indices.ravel().tolist())]
    y = concat(draft, *parts, axis=axis)
    if not indices.ndim:
        return squeezed(draft, y, [axis])
    return reshaped(draft, y, lambda shape, _: (*shape[:axis], *first.shape, *shape[axis + 1 :]))


def _runs(indices: list[int]) -> list[slice]:
    """Indices as slices. Those counted from the end stay so."""
    runs: list[list[int]] = []
    for index in indices:
        run = runs[-1] if runs else []
        step = run and (index < 0) == (run[-1] < 0) and index - run[-1]
        if step and (len(run) == 1 or step == run[1] - run[0]):
            run.append(index)
        elif len(runs) == MOST_PARTS:
            raise FormatError(f"its indices must fall into {MOST_PARTS} evenly spaced runs at most")
        else:
            runs.append([index])
    slices = []
    for run in runs:
        step = run[1] - run[0] if run[1:] else 1
        stop = run[-1] + (1 if step > 0 else -1)
        slices.append(slice(run[0], stop if (stop < 0) == (run[-1] < 0) else None, step))
    return slices
