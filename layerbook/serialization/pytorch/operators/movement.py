"""Reshaping, transposing, joining, slicing and padding."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.layers.fields import LARGEST
from layerbook.ops.graph import DType
from layerbook.ops.movement import with_length
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import masks, movement, padding, slicing
from layerbook.serialization.building.operators.constants import broadcast
from layerbook.serialization.building.operators.movement import reshaped, squeezed, unsqueezed
from layerbook.serialization.building.values import Operand, Variable, axis_in, is_fixed
from layerbook.serialization.pytorch.operators.table import aten, typed, vector

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@aten("view.default reshape _unsafe_view _reshape_alias")
def reshape(builder: Builder, x: Operand, shape: Sequence[Length], *_: Any) -> Operand:
    return movement.reshaped_to(builder, x, shape, allowzero=1)


@aten("view_as reshape_as")
def reshape_as(builder: Builder, x: Operand, like: Operand) -> Operand:
    return reshaped(builder, x, like.shape)


@aten("flatten.using_ints")
def flatten(builder: Builder, x: Operand, first: int, last: int) -> Operand:
    shape = x.shape or (1,)
    start, stop = axis_in(len(shape), first), axis_in(len(shape), last) + 1
    return reshaped(builder, x, (*shape[:start], prod(shape[start:stop]), *shape[stop:]))


@aten("unflatten.int")
def unflatten(builder: Builder, x: Operand, axis: int, lengths: list[Length]) -> Operand:
    axis = axis_in(x.ndim, axis)
    return reshape(builder, x, (*x.shape[:axis], *lengths, *x.shape[axis + 1 :]))


@aten("unsqueeze")
def unsqueeze(builder: Builder, x: Operand, axis: int) -> Operand:
    return unsqueezed(builder, x, [axis])


def squeezable(x: Any, axes: Any = None) -> list[int]:
    """The axes that a squeeze looks at."""
    return [*range(x.ndim)] if axes is None or not x.ndim else np.ravel(axes).tolist()


@aten("squeeze")
def squeeze(builder: Builder, x: Operand, axes: Any = None) -> Operand:
    """The walk has already required each free length among these to be 1, or never to be."""
    return squeezed(builder, x, [a for a in squeezable(x, axes) if dims.known_equal(x.shape[a], 1)])


@aten("permute")
def permute(builder: Builder, x: Operand, axes: Sequence[int]) -> Operand:
    return movement.transpose(builder, x, perm=[axis_in(x.ndim, axis) for axis in axes])


@aten("transpose.int swapaxes swapdims t mT")
def transpose(builder: Builder, x: Operand, first: int = -2, second: int = -1) -> Operand:
    if x.ndim < 2:
        return x
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(builder, x, axes)


@aten("expand broadcast_to")
def expand(builder: Builder, x: Operand, shape: Sequence[Length]) -> Operand:
    return broadcast(builder, x, [1 if is_fixed(n) and n == -1 else n for n in shape])


@aten("expand_as")
def expand_as(builder: Builder, x: Operand, like: Operand) -> Operand:
    return broadcast(builder, x, like.shape)


@aten("repeat tile")
def repeat(builder: Builder, x: Operand, times: list[Length]) -> Operand:
    x = unsqueezed(builder, x, range(len(times) - x.ndim))
    times = [1] * (x.ndim - len(times)) + times
    if all(dims.known_equal(n, 1) or dims.known_equal(m, 1) for n, m in zip(x.shape, times)):
        return broadcast(builder, x, times)
    return movement.tile(builder, x, vector(times))


@aten("cat concat concatenate")
def concat(builder: Builder, parts: list[Operand], axis: int, *, out: DType) -> Operand:
    rank = max(x.ndim for x in parts)  # a vector of no elements may be joined to anything
    full = [x for x in parts if x.ndim == rank and not dims.known_equal(x.shape[axis], 0)]
    return movement.concat(builder, *(typed(builder, x, out) for x in full or parts[:1]), axis=axis)


@aten("stack")
def stack(builder: Builder, parts: list[Operand], axis: int, *, out: DType) -> Operand:
    return concat(builder, [unsqueezed(builder, x, [axis]) for x in parts], axis, out=out)


@aten("slice.Tensor")
def section(
    builder: Builder, x: Operand, axis: int, start: Length, stop: Length, step: Length = 1
) -> Operand:
    start = 0 if start is None else start
    if stop is None or dims.known_at_least(stop, LARGEST):
        if dims.known_equal(start, 0) and dims.known_equal(step, 1):
            return x
        stop = LARGEST
    steps = np.array([int(step)])
    return slicing.section(builder, x, vector([start]), vector([stop]), np.array([axis]), steps)


def _from_start(index: Length, length: Length) -> Length:
    return index + length if dims.known_at_least(-1, index) else index


@aten("narrow.default")
def narrow(builder: Builder, x: Operand, axis: int, start: Length, length: Length) -> Operand:
    start = _from_start(start, x.shape[axis])
    return section(builder, x, axis, start, start + length)


@aten("select.int")
def select(builder: Builder, x: Operand, axis: int, index: Length) -> Operand:
    if is_fixed(index):
        return slicing.gather(builder, x, np.array(index), axis=axis)
    return squeezed(builder, narrow(builder, x, axis, index, 1), [axis])


@aten("split_with_sizes split.sizes unsafe_split_with_sizes")
def split_by(builder: Builder, x: Operand, sizes: list[Length], axis: int) -> list[Operand]:
    return [section(builder, x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@aten("split.Tensor unsafe_split")
def split(builder: Builder, x: Operand, size: Length, axis: int, *, count: int) -> list[Operand]:
    """Shapes are confirmed afterwards, which refuses a length that gives other parts."""
    rest = x.shape[axis] - size * (count - 1)
    return split_by(builder, x, [size] * (count - 1) + [dims.minimum(rest, size)], axis)


@aten("chunk unsafe_chunk")
def chunk(builder: Builder, x: Operand, chunks: int, axis: int, *, count: int) -> list[Operand]:
    return split(builder, x, -(-x.shape[axis] // chunks), axis, count=count)


@aten("unbind.int")
def unbind(builder: Builder, x: Operand, axis: int) -> list[Operand]:
    return [select(builder, x, axis, index) for index in range(x.shape[axis])]


@aten("flip")
def flip(builder: Builder, x: Operand, axes: list[int]) -> Operand:
    for axis in axes if x.ndim else ():
        x = builder.add(L.SliceLayer(axis=axis_in(x.ndim, axis), step=-1), builder.variable(x))
    return x


@aten("roll")
def roll(builder: Builder, x: Operand, shifts: list[Length], axes: list[int]) -> Operand:
    if not axes:
        return reshaped(builder, roll(builder, flatten(builder, x, 0, -1), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes):
        cut = -shift % dims.maximum(x.shape[axis], 1)
        parts = [section(builder, x, axis, cut, None), section(builder, x, axis, 0, cut)]
        x = concat(builder, parts, axis, out=x.dtype)
    return x


@aten("slice_scatter")
def with_section(
    builder: Builder, x: Operand, new: Operand, axis: int, start: Length, stop: Length, step: int
) -> Operand:
    """x, with other values in the place of one slice."""
    length = x.shape[axis := axis_in(x.ndim, axis)]
    if dims.known_equal(count := new.shape[axis], length):
        return new
    before = section(builder, x, axis, 0, start or 0)
    if step != 1:  # each new value is followed by the step - 1 old ones that stay
        first, room = before.shape[axis], count * step
        sides = [0, step - 1], [0, 0]
        old = _padded(builder, section(builder, x, axis, first, None), {axis: sides[0]}, "constant")
        rows = unflatten(builder, section(builder, old, axis, 0, room), axis, [count, step])
        rows = with_section(builder, rows, unsqueeze(builder, new, axis + 1), axis + 1, 0, 1, 1)
        count = dims.minimum(room, length - first)
        new = section(
            builder, reshaped(builder, rows, with_length(x.shape, axis, room)), axis, 0, count
        )
    after = section(builder, x, axis, before.shape[axis] + count, None)
    return concat(builder, [before, new, after], axis, out=x.dtype)


@aten("select_scatter")
def with_selected(builder: Builder, x: Operand, new: Operand, axis: int, index: Length) -> Operand:
    return with_section(builder, x, unsqueeze(builder, new, axis), axis, index, None, 1)


def _padded(
    builder: Builder, x: Operand, sides: dict[int, Any], mode: Any, value: float = 0.0
) -> Operand:
    pads = vector([pair[end] for end in (0, 1) for pair in sides.values()])
    axes = np.array([*sides])
    return padding.pad(builder, builder.variable(x), pads, None, axes, mode=mode, value=value)


@aten("pad")
def pad(builder: Builder, x: Operand, pads: list[Length], mode: str, value: Any = None) -> Operand:
    if not isinstance(value, int | float | None):
        raise FormatError("the value to pad with must be a number")
    sides = {x.ndim - 1 - i: pads[2 * i : 2 * i + 2] for i in range(len(pads) // 2)}
    return _padded(builder, x, sides, _PADDINGS[mode], float(value or 0))


@aten("constant_pad_nd")
def pad_with(builder: Builder, x: Operand, pads: list[Length], value: Any) -> Operand:
    return pad(builder, x, pads, "constant", value)


for _rank in 1, 2, 3:
    aten(f"reflection_pad{_rank}d")(partial(pad, mode="reflect"))
    aten(f"replication_pad{_rank}d")(partial(pad, mode="replicate"))


def _triangle(upper: int, builder: Builder, x: Variable, diagonal: Length) -> Operand:
    return masks.triangle(builder, x, vector([diagonal]), upper=upper)


aten("tril")(partial(_triangle, 0))
aten("triu")(partial(_triangle, 1))


def _shuffle(mode: Any, builder: Builder, x: Operand, factor: int) -> Operand:
    images = reshaped(builder, x, (prod(x.shape[:-3]), *x.shape[-3:]))
    y = builder.add(L.PixelShuffleLayer(mode=mode, factor=factor), builder.variable(images))
    return reshaped(builder, y, (*x.shape[:-3], *y.shape[1:]))


aten("pixel_shuffle")(partial(_shuffle, "Shuffle"))
aten("pixel_unshuffle")(partial(_shuffle, "Unshuffle"))
