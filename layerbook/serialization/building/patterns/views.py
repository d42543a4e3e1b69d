"""What a run of reshapes, transposes and slices amounts to, however an exporter has spelt it.

As in NumPy, a view has an offset and strides into a base. Here an axis may have several strides,
as when a reshape merges the batch with heads that a transpose has moved.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.dims.algebra import exact_quotient
from layerbook.ops.graph import Shape
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped, transpose
from layerbook.serialization.building.values import Variable, axis_in, is_fixed

_LONGEST = 16  # steps that one view follows


class Run(NamedTuple):
    """So many elements of the base, so far apart."""

    size: Length
    stride: Length


Axis = tuple[Run, ...]  # outermost first


def merged(runs: Iterable[Run]) -> Axis:
    """The same elements in as few runs as can be."""
    found: list[Run] = []
    for run in runs:
        if found and dims.known_equal(found[-1].stride, run.size * run.stride):
            found[-1] = Run(found[-1].size * run.size, run.stride)
        elif not dims.known_equal(run.size, 1):
            found.append(run)
    return tuple(found)


def unscaled(x: Variable) -> tuple[Variable, float]:
    """x as something times a number."""
    factor = 1.0
    while isinstance(layer := x.layer, L.ActivationLayer) and layer.mode == "Linear":
        if layer.slope is None or layer.offset or layer.alpha != 1:
            break
        x, factor = x.inputs[0], factor * layer.slope
    return x, factor


def same_runs(a: Iterable[Run], b: Iterable[Run]) -> bool:
    return dims.same_shape(*([n for run in merged(runs) for n in run] for runs in (a, b)))


@dataclass(frozen=True, eq=False)
class View:
    base: Variable
    axes: tuple[Axis, ...]
    offset: Length = 0
    steps: tuple[Variable, ...] = ()  # those that made it

    @classmethod
    def whole(cls, x: Variable) -> "View":
        runs = (Run(n, prod(x.shape[axis + 1 :])) for axis, n in enumerate(x.shape))
        return cls(x, tuple(merged([run]) for run in runs))

    @classmethod
    def of(cls, x: Variable) -> "View":
        """x as a view of the earliest variable that it is proved to be one of."""
        kinds = L.ReshapeLayer, L.FlattenLayer, L.TransposeLayer, L.SliceLayer
        steps: list[Variable] = []
        while isinstance(x.layer, kinds) and x.layer.alpha == 1 and len(steps) < _LONGEST:
            steps.append(x)
            x = x.inputs[0]
        view = cls.whole(x)
        for step in reversed(steps):
            after = view._after(step)
            view = replace(after, steps=(*view.steps, step)) if after else cls.whole(step)
        return view

    @property
    def shape(self) -> Shape:
        return tuple(prod(run.size for run in axis) for axis in self.axes)

    @property
    def runs(self) -> Axis:
        return merged(run for axis in self.axes for run in axis)

    def _after(self, step: Variable) -> "View | None":
        if any(dims.known_equal(n, 0) for n in step.shape) or len(repr(step.shape)) > 400:
            return None
        match step.layer:
            case L.TransposeLayer(axes=order):
                return self.transposed(order)
            case L.SliceLayer(axis=axis, start=int() | None as start, step=1, index=None):
                axes, length = list(self.axes), self.shape[axis]
                if len(axes[axis]) != 1 or not is_fixed(length, step.shape[axis]):
                    return None
                stride, first = axes[axis][0].stride, slice(start, None).indices(length)[0]
                axes[axis_in(len(axes), axis)] = merged([Run(step.shape[axis], stride)])
                return replace(self, axes=tuple(axes), offset=self.offset + first * stride)
            case L.SliceLayer():
                return None
        return self.reshaped(step.shape)

    def transposed(self, order: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[Length]) -> "View | None":
        left, axes = list(self.runs), []
        for length in shape:
            axis: list[Run] = []
            while not dims.known_equal(length, 1):
                if not left or dims.known_equal(length, 0):
                    return None
                count, stride = left.pop(0)
                if (rest := exact_quotient(length, count)) is not None:
                    axis, length = [*axis, Run(count, stride)], rest
                elif (inner := exact_quotient(count, length)) is not None:
                    left.insert(0, Run(inner, stride))
                    axis, length = [*axis, Run(length, stride * inner)], 1
                else:
                    return None
            axes.append(tuple(axis))
        return None if left else replace(self, axes=tuple(axes))

    def rebased(self, base: Variable, width: Length) -> "View | None":
        """The same rows of another base, as after a layer on the last axis.

        None unless this view only rearranges whole rows, of this width, of its own base.
        """
        if not self.axes or not same_runs(self.axes[-1], [Run(width, 1)]):
            return None
        new, axes = base.shape[-1], []
        for axis in self.axes[:-1]:
            rows: list[Any] = [exact_quotient(run.stride, width) for run in axis]
            if any(n is None for n in rows):
                return None
            axes.append(tuple(Run(run.size, n * new) for run, n in zip(axis, rows)))
        return View(base, (*axes, merged([Run(new, 1)]))) if self.order() is not None else None

    def order(self) -> list[int] | None:
        """The positions of its runs from the widest stride down. None if it leaves anything out."""
        runs, order, stride = self.runs, list[int](), 1
        while len(order) < len(runs):
            fits = (i for i, run in enumerate(runs) if dims.known_equal(run.stride, stride))
            if (i := next((i for i in fits if i not in order), None)) is None:
                return None
            order, stride = [i, *order], stride * runs[i].size
        return order if dims.known_equal(stride, prod(self.base.shape)) else None

    def recipe(self) -> list[Shape | list[int]] | None:
        """At most a reshape, a transpose (a list) and a reshape that make it from its base."""
        if (order := self.order()) is None:
            return None
        start, middle, axes = self.base.shape, self.base.shape, list(range(self.base.ndim))
        if order != sorted(order):
            if (axes := self._as_transpose()) is None:  # type: ignore[assignment]
                start = tuple(self.runs[i].size for i in order)
                axes = [order.index(i) for i in range(len(order))]
            middle = tuple(start[axis] for axis in axes)
        steps: list[Shape | list[int]] = [] if dims.same_shape(start, self.base.shape) else [start]
        steps += [] if axes == sorted(axes) else [axes]
        return steps + ([] if dims.same_shape(middle, self.shape) else [self.shape])

    def _as_transpose(self) -> list[int] | None:
        """An order of the base's own axes that puts its elements in this view's order."""
        own, order, left = View.whole(self.base), list[int](), list(self.runs)
        strides = {axis: runs[0].stride for axis, runs in enumerate(own.axes) if runs}
        while left:
            count, stride = left.pop()
            axis = next((a for a, n in strides.items() if dims.known_equal(n, stride)), None)
            if axis is None or (rest := exact_quotient(count, own.shape[axis])) is None:
                return None
            order.insert(0, axis)
            left += merged([Run(rest, stride * own.shape[axis])])
        for axis in sorted({*range(self.base.ndim)} - {*strides}):  # of length 1
            order.insert(min(axis, len(order)), axis)
        return order if sorted(order) == list(range(self.base.ndim)) else None

    def made(self, builder: Builder) -> Variable:
        """The view as layers. It must have a `recipe`."""
        x, recipe = self.base, self.recipe()
        assert recipe is not None
        for step in recipe:
            is_order = isinstance(step, list)
            y = transpose(builder, x, perm=step) if is_order else reshaped(builder, x, step)
            x = builder.variable(y)
        return x
