"""Arithmetic on positions, such as `mask[arange(N)[:, None], arange(T)]` or `keys <= queries`.

Masks are often built this way. Knowing what they come to saves a table of all pairs of tokens, and
lets the graph prove that samples stay apart.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.ops.graph import Shape
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.patterns.views import Run, View, merged
from layerbook.serialization.building.values import Variable, axis_in

_DEEPEST = 10


class Ramp(NamedTuple):
    """Integers that change evenly along every axis. An axis of length 1 has step 0."""

    first: Length
    steps: tuple[Length, ...]

    def times(self, factor: Length) -> "Ramp":
        return Ramp(self.first * factor, tuple(step * factor for step in self.steps))

    def plus(self, other: "Ramp") -> "Ramp":
        return Ramp(self.first + other.first, tuple(a + b for a, b in zip(self.steps, other.steps)))

    @property
    def is_flat(self) -> bool:
        return all(dims.known_equal(step, 0) for step in self.steps)


def ramp(builder: Builder, x: Variable, shape: Shape, depth: int = _DEEPEST) -> Ramp | None:
    """x, broadcast to a shape, if it is proved to be a ramp."""
    own = _ramp(builder, x, depth - 1) if depth and x.dtype == INT64 else None
    if own is None or x.ndim > len(shape):
        return None
    pairs = zip(own.steps, x.shape, shape[len(shape) - x.ndim :])
    if not all(dims.known_equal(step, 0) or dims.known_equal(n, m) for step, n, m in pairs):
        return None
    return Ramp(own.first, (0,) * (len(shape) - x.ndim) + own.steps)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, n in enumerate(shape) if not dims.known_equal(n, 1)]


def _ramp(builder: Builder, x: Variable, depth: int) -> Ramp | None:
    flat = (0,) * x.ndim
    match x.layer:
        case L.ConstantLayer(value=value) if value.array.size:
            array = value.array
            steps = [int(array.take(min(n, 2) - 1, a).flat[0]) for a, n in enumerate(x.shape)]
            found = Ramp(int(array.flat[0]), tuple(n - int(array.flat[0]) for n in steps))
            even = sum(map(np.multiply, found.steps, np.ix_(*map(range, x.shape))), found.first)
            return found if (array == even).all() else None
        case L.RangeLayer(start=int(start), step=step):
            return Ramp(start, (step if _long_axes(x.shape) else 0,))
        case L.LengthLayer(value=str(text) | (str(text),)):
            return None if (length := builder.length(text)) is None else Ramp(length, flat)
        case L.BroadcastLayer():
            return ramp(builder, x.inputs[0], x.shape, depth)
        case L.ReshapeLayer() | L.FlattenLayer():  # that only add and drop axes of length 1
            source = x.inputs[0]
            old, new = _long_axes(source.shape), _long_axes(x.shape)
            is_same = dims.same_shape([source.shape[a] for a in old], [x.shape[a] for a in new])
            if is_same and (own := ramp(builder, source, source.shape, depth)):
                moved = {b: own.steps[a] for a, b in zip(old, new)}
                return Ramp(own.first, tuple(moved.get(axis, 0) for axis in range(x.ndim)))
        case L.SumLayer(factors=None) | L.ProductLayer() if len(x.inputs) == 2:
            a, b = (ramp(builder, each, x.shape, depth) for each in x.inputs)
            if a and b and isinstance(x.layer, L.SumLayer):
                return a.plus(b)
            if a and b and (a.is_flat or b.is_flat):
                return a.times(b.first) if b.is_flat else b.times(a.first)
    return None


def _coordinates(y: Variable) -> tuple[Variable, ...]:
    """If y is gathered from a table's single elements, its indices along each axis."""
    if not isinstance(y.layer, L.GatherLayer) or y.layer.indices is not None:
        return ()
    table, indices = y.inputs
    if y.layer.mode == "Points" and not y.layer.batch_axes:
        coordinates = indices.inputs if isinstance(indices.layer, L.ConcatLayer) else (indices,)
        are_single = all(dims.same_shape(x.shape, (*indices.shape[:-1], 1)) for x in coordinates)
        return coordinates if are_single and len(coordinates) == table.ndim else ()
    is_vector = y.layer == L.GatherLayer(axis=0) and dims.known_equal(prod(table.shape[1:]), 1)
    return (indices,) if is_vector else ()


def left_over(builder: Builder, y: Variable) -> Iterator[Length]:
    """For each axis that a gather counts its way along, how many entries lie past its last."""
    for axis, x in enumerate(_coordinates(y)):
        if (own := ramp(builder, x, x.shape)) and dims.known_equal(own.first, 0):
            last = sum(step * (n - 1) for step, n in zip(own.steps, x.shape))
            yield y.inputs[0].shape[axis] - 1 - last


def gather_in_order(rewriter: Rewriter, y: Variable) -> Variable | None:
    """A gather that takes every element once, at evenly spaced places, is a view."""
    if not (coordinates := _coordinates(y)):
        return None
    table, builder, shape = y.inputs[0], rewriter.builder, coordinates[0].shape
    is_whole = dims.known_equal(prod(y.shape), prod(table.shape))
    if not (is_whole and dims.same_shape([*left_over(builder, y)], [0] * len(coordinates))):
        return None
    place = Ramp(0, (0,) * len(shape))
    for axis, x in enumerate(coordinates):
        own = ramp(builder, x, shape)
        assert own is not None
        place = place.plus(own.times(prod(table.shape[axis + 1 :])))
    runs = tuple(merged([Run(n, step)]) for n, step in zip(shape, place.steps))
    view = View(table, runs).reshaped(y.shape)
    return view.made(builder) if view and view.recipe() is not None else None


def gather_by_sample(rewriter: Rewriter, y: Variable) -> Variable | None:
    """x[arange(N), i] takes from each sample at its own index, and so keeps samples apart."""
    if y.layer != L.GatherLayer(mode="Points"):
        return None
    (table, indices), builder = y.inputs, rewriter.builder
    if not isinstance(indices.layer, L.ConcatLayer) or min(indices.ndim, len(indices.inputs)) < 2:
        return None
    rows, *others = indices.inputs
    own = dims.same_shape(rows.shape, (table.shape[0], *indices.shape[1:-1], 1)) and ramp(
        builder, rows, rows.shape
    )
    if not own or not dims.same_shape((own.first, *own.steps), (0, 1, *[0] * (rows.ndim - 1))):
        return None
    if axis_in(indices.ndim, indices.layer.axis) != indices.ndim - 1:
        return None
    rest = builder.add(indices.layer, *others) if others[1:] else others[0]
    return builder.add(L.GatherLayer(mode="Points", batch_axes=1), table, rest, dtype=y.dtype)


def margin(builder: Builder, x: Variable, shape: Shape) -> Ramp | None:
    """For a comparison of ramps, the ramp that is at least 0 just where it is true."""
    mode = x.layer.mode if isinstance(x.layer, L.ComparisonLayer) else ""
    if not mode.startswith(("Less", "Greater")):
        return None
    a, b = (ramp(builder, each, shape) for each in x.inputs)
    if not (a and b):
        return None
    found = a.plus(b.times(-1)).times(1 if mode.startswith("Greater") else -1)
    return found._replace(first=found.first - (not mode.endswith("OrEqual")))
