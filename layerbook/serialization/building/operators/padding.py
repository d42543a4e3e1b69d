"""Pad, as a rule such as "same" padding where the amounts are proved to follow one."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.dims.algebra import lowest, names_in, substituted, terms_of
from layerbook.dims.solving import always_equal
from layerbook.errors import FormatError
from layerbook.layers.padding import Placement, sides
from layerbook.ops.graph import Array
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Static,
    Variable,
    axis_in,
    integers,
    is_fixed,
    number,
)
from layerbook.serialization.building.vocabulary import PADDINGS, ours
from layerbook.serialization.shorthand import amounts, compact

Pair = tuple[Length, Length]


def pairs(pads: Static | Sequence[int], count: int) -> list[Pair]:
    """ONNX lists all the amounts before, then all those after."""
    numbers = integers(pads)
    if len(numbers) != 2 * count:
        raise FormatError(f"pads has {len(numbers)} numbers for {count} axes")
    return list(zip(numbers[:count], numbers[count:]))


@operator("Pad")
def pad(
    builder: Builder,
    x: Variable,
    given: Static | None = None,
    fill: Array | None = None,
    chosen: Array | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    pads: list[int] | None = None,
    value: float = 0.0,
) -> Variable:
    axes = range(x.ndim) if chosen is None else [axis_in(x.ndim, a) for a in integers(chosen)]
    changes = dict(zip(axes, pairs((pads or []) if given is None else given, len(axes))))
    style: dict[str, Any] = {"mode": ours(PADDINGS)[mode]}
    if mode == "constant":
        style["value"] = value if fill is None or not fill.size else number(fill)
    rules: dict[tuple[Any, ...], list[int]] = {}
    for axis in sorted(changes):
        if not is_fixed(*changes[axis]) and (rule := _rule(x.shape[axis], *changes[axis])):
            rules.setdefault(tuple(rule.items()), []).append(axis)
            del changes[axis]
    for fields, group in rules.items():
        x = builder.add(L.PaddingLayer(axis=_axis_field(x, group), **dict(fields), **style), x)
    if mode == "constant":
        return _padded(builder, x, changes, style)
    # ONNX crops before it pads, which matters where the padding copies elements.
    for part in dims.minimum, dims.maximum:
        signed = {axis: (part(a, 0), part(b, 0)) for axis, (a, b) in changes.items()}
        x = _padded(builder, x, signed, style)
    return x


def _axis_field(x: Variable, axes: Sequence[int]) -> Any:
    return None if list(axes) == list(range(2, x.ndim)) else compact(axes)


def _padded(
    builder: Builder, x: Variable, changes: dict[int, Pair], style: dict[str, Any]
) -> Variable:
    changed = sorted(axis for axis, pair in changes.items() if not dims.same_shape(pair, (0, 0)))
    if not changed:
        return x
    axes = range(2, x.ndim) if changed[0] >= 2 else changed
    padding = amounts(builder.field([changes.get(axis, (0, 0)) for axis in axes]))
    return builder.add(L.PaddingLayer(padding=padding, axis=_axis_field(x, axes), **style), x)


@operator("CenterCropPad")
def centre_crop_or_pad(
    builder: Builder, x: Variable, shape: Static, *, axes: list[int] | None = None
) -> Variable:
    along = [axis_in(x.ndim, axis) for axis in axes or range(x.ndim)]
    given = sorted(zip(along, integers(shape), strict=True), key=lambda pair: pair[0])
    sizes = {axis: builder.for_any_batch(n, x.shape[axis]) for axis, n in given}

    def fields(changing: list[int]) -> dict[str, Any]:
        size = compact(builder.field([sizes[axis] for axis in changing]))
        return {"size": size, "axis": _axis_field(x, changing)}

    long = [axis for axis, n in sizes.items() if not dims.known_at_least(n, x.shape[axis])]
    if short := [axis for axis, n in sizes.items() if not dims.known_at_least(x.shape[axis], n)]:
        x = builder.add(L.PaddingLayer(**fields(short)), x)
    return builder.add(L.CropLayer(align="CentreUp", **fields(long)), x) if long else x


def placement(before: Length, after: Length) -> Placement | None:
    """The `align` that is proved to share a change of length between the ends in this way."""
    aligns: tuple[Placement, ...] = get_args(Placement)
    return next((a for a in aligns if always_equal(sides(before + after, a)[0], before)), None)


def _rule(length: Length, before: Length, after: Length) -> dict[str, Any] | None:
    """The fields of a PaddingLayer that is proved to add these amounts to an axis."""
    for fields, change in _candidates(length, before + after):
        if always_equal(change, before + after) and (align := placement(before, after)):
            return fields | {"align": align}
    return None


def _candidates(n: Length, change: Length) -> Iterator[tuple[dict[str, int], Length]]:
    """Rules that could add this much to a length n, each with what it does add."""
    if 1 <= (least := lowest(n + change)) < 2**31:
        yield {"size": int(least)}, dims.maximum(int(least) - n, 0)
    # Given a stride, a rule's other number follows from any size at which something is added.
    sizes = dict.fromkeys(names_in(n) | names_in(change), np.arange(2**20, 2**20 + 512))
    changes, lengths = np.broadcast_arrays(substituted(change, sizes), substituted(n, sizes))
    added, length = (int(each.flat[changes.argmax()]) for each in (changes, lengths))
    for m in sorted({*range(2, 9), *(abs(c) for c in terms_of(change).values())} - {1}):
        if 1 <= (window := added + m - -length % m) < 2**31:
            yield {"window": window, "stride": m}, dims.maximum(-n % m + window - m, 0)
        remainder = (length + added) % m
        yield {"multiple": m, "remainder": remainder}, (remainder - n) % m
