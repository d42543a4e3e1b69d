"""The layers that only MindsEye's importer builds.

Its files do not state their inputs' shapes, so most of these leave a choice until those are known.
"""

from math import prod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Count, Index, Padding, Size, Weight, Whole
from layerbook.layers.linear import he_normal
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.layers.tree import join
from layerbook.ops import Value
from layerbook.ops.elementwise import CompositeFunction
from layerbook.ops.linear import Convolution
from layerbook.ops.movement import axis_of


def _run_child(scope: Scope, position: int, *inputs: Value) -> tuple[Value, ...]:
    name, layer = list(scope.layer.children())[position]
    return scope.enter(layer, join(scope.path, name), inputs)


@register
class SwitchLayer(Layer):
    """Runs one of its layers, chosen by the inputs' shapes, so the choice costs nothing to run.

    Length goes by the length of one axis of the first input, or by `length`. Fit takes the first
    layer that accepts the shapes.
    """

    is_container: ClassVar[bool] = True

    mode: Literal["Length", "Fit"] = "Length"
    axis: Axis = 0
    length: Index | None = None
    """An expression in the signature's lengths, such as "H*W", to go by instead of an axis."""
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
        if self.length is not None and self.axis:
            raise ValueError("goes by a length or by an axis, not by both")
        by_length = ["Length"]
        return self.only_in_modes(
            axis=by_length, length=by_length, modulus=by_length, ranges=by_length
        )

    def lower(self, scope: Scope, x: Value, *rest: Value) -> tuple[Value, ...]:
        if self.mode == "Length":
            stated = scope.lengths(self.length)
            length = x.shape[axis_of(x, self.axis)] if stated is None else stated
            return _run_child(scope, self._position(length), x, *rest)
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
        where = f"on axis {self.axis}" if self.length is None else f"for {self.length}"
        raise ShapeError(f"needs a length of {ranges}{modulo} {where}, got {length}")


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
class FilterBankLayer(Layer):
    """A ConvolutionLayer with a fixed number of filters: C bands become `filters` / C bands."""

    filters: Count
    window: Size
    stride: Size = 1
    padding: Padding = 0
    weight: Weight = None
    """Of shape (filters, *window). Filter o * C + c leads from input band c to output band o."""

    def lower(self, scope: Scope, x: Value) -> Value:
        windows = sliding(plane_of(x), self.window, self.stride, padding=self.padding)
        bands, sizes = x.shape[1], tuple(axis.size for axis in windows)
        if not (dims.expect_at_least(bands, 1) and dims.expect_equal(self.filters % bands, 0)):
            raise ShapeError(f"{self.filters} filters do not divide among {bands} input bands")
        weight = scope.weight("weight", (self.filters, *sizes), he_normal(bands * prod(sizes)))
        return Convolution(windows, 1)(
            x, ops.reshape(weight, (self.filters // bands, bands, *sizes))
        )


# Not x + detach(y - x), which loses y where x is huge or infinite.
_passed_through = CompositeFunction(
    "passed_through", lambda dy, _, x, y: (dy, None), lambda x, y: y
)


@register
class StraightThroughLayer(Layer):
    """The output of `layer`, such as a clip or a sign, with the gradient of the identity."""

    layer: Layer

    def lower(self, scope: Scope, x: Value) -> Value:
        y = scope.apply(self.layer, x)
        if not dims.expect_same_shape(y.shape, x.shape):
            raise ShapeError(f"needs a layer that keeps the shape {x.shape}, got {y.shape}")
        return _passed_through(x, y)
