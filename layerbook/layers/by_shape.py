"""Layers for rules that depend on the inputs' lengths, rank or number, whatever those are."""

from math import prod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Count, Whole
from layerbook.layers.lowering import Scope
from layerbook.layers.tree import join
from layerbook.ops import Value
from layerbook.ops.movement import axis_of


def _run_child(scope: Scope, position: int, *inputs: Value) -> tuple[Value, ...]:
    name, layer = list(scope.layer.children())[position]
    return scope.enter(layer, join(scope.path, name), inputs)


@register
class SwitchLayer(Layer):
    """Runs one of its layers, chosen by the inputs' shapes, so the choice costs nothing to run.

    Length goes by the length of one axis of the first input. Fit takes the first layer that
    accepts the shapes.
    """

    is_container: ClassVar[bool] = True

    mode: Literal["Length", "Fit"] = "Length"
    axis: Axis = 0
    modulus: Count | None = None
    """Goes by the remainder of the length when divided by this."""
    ranges: tuple[tuple[Whole, Whole], ...] = ()
    """The [least, most] lengths for each layer. The last layer may have none, and take the rest."""
    layers: Annotated[tuple[Layer, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.mode == "Length" and len(self.layers) - len(self.ranges) not in (0, 1):
            raise ValueError(
                "needs a range for each layer, or for all but the last; "
                f"got {len(self.ranges)} for {len(self.layers)} layers"
            )
        return self.only_in_modes(axis=["Length"], modulus=["Length"], ranges=["Length"])

    def lower(self, scope: Scope, x: Value, *rest: Value) -> tuple[Value, ...]:
        if self.mode == "Length":
            return _run_child(scope, self._position(x.shape[axis_of(x, self.axis)]), x, *rest)
        for position in range(len(self.layers) - 1):
            shape_errors = len(
                scope.trace.shape_errors
            )  # a weight that does not fit is noted, not raised
            try:
                with dims.tentatively():
                    outputs = _run_child(scope, position, x, *rest)
                if len(scope.trace.shape_errors) == shape_errors:
                    return outputs
            except dims.UndecidedError:
                raise
            except ShapeError:
                pass
            del scope.trace.shape_errors[shape_errors:]
        return _run_child(scope, -1, x, *rest)

    def _position(self, length: int) -> int:
        key = length % self.modulus if self.modulus else length
        for position, (least, most) in enumerate(self.ranges):
            if position + 1 < len(self.layers):
                fits = least <= key <= most
            else:  # with nothing to choose instead, the range is a requirement
                fits = dims.expect_at_least(key, least) and dims.expect_at_least(most, key)
            if fits:
                return position
        if len(self.layers) > len(self.ranges):
            return -1
        ranges = " or ".join(f"{least} to {most}" for least, most in self.ranges)
        modulo = f" modulo {self.modulus}" if self.modulus else ""
        raise ShapeError(f"needs a length of {ranges}{modulo} on axis {self.axis}, got {length}")


@register
class EachLayer(Layer):
    """Runs one layer on each of its inputs, and gives all the outputs."""

    is_container: ClassVar[bool] = True

    layer: Layer

    def lower(self, scope: Scope, first: Value, *rest: Value) -> tuple[Value, ...]:
        return tuple(y for x in (first, *rest) for y in _run_child(scope, 0, x))


@register
class FlatLayer(Layer):
    """Runs a layer on flattened samples, so that values meet by position, whatever their shapes.

    The output's samples get the shape of the first input whose samples hold as many values.
    """

    is_container: ClassVar[bool] = True

    layer: Layer

    def lower(self, scope: Scope, first: Value, *rest: Value) -> tuple[Value, ...]:
        inputs = first, *rest
        flat = [ops.reshape(x, (x.shape[axis_of(x, 0)], prod(x.shape[1:]))) for x in inputs]
        return tuple(_restored(y, inputs) for y in _run_child(scope, 0, *flat))


def _restored(y: Value, inputs: tuple[Value, ...]) -> Value:
    for x in inputs:
        if y.shape[1:] == (prod(x.shape[1:]),):
            return ops.reshape(y, (y.shape[0], *x.shape[1:]))
    shapes = " or ".join(str(x.shape) for x in inputs)
    raise ShapeError(f"cannot give a result of shape {y.shape} the samples' shape in {shapes}")


@register
class ExpandLayer(Layer):
    """Gives an input a rank, or else the shape of a second input, keeping the batch first.

    Axes of length 1 come and go just after the batch, where NumPy would put them before it.
    For a second input, axes of length 1 are then stretched.
    """

    rank: Annotated[int, Field(ge=1, le=32)] | None = None
    """With the batch."""

    def input_counts(self) -> range:
        return range(1, 2) if self.rank else range(2, 3)

    def lower(self, scope: Scope, x: Value, like: Value | None = None) -> Value:
        shape = x.shape if like is None else like.shape
        rank, batch = self.rank or len(shape), x.shape[axis_of(x, 0)]
        sample = (1,) * rank + x.shape[1:]
        split = len(sample) - rank + 1
        if not rank or not dims.expect_equal(prod(sample[:split]), 1):
            raise ShapeError(f"cannot give rank {rank} to an input of shape {x.shape}")
        y = ops.reshape(x, (batch, *sample[split:]))
        if like is None:
            return y
        if not all(dims.expect_equal((n - 1) * (n - m), 0) for n, m in zip(y.shape, shape)):
            raise ShapeError(f"cannot stretch an input of shape {x.shape} to {shape}")
        return ops.broadcast(y, shape)
