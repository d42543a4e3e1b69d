"""Convolution and transposed convolution, in one, two or three dimensions."""

from math import prod
from typing import Literal, Self

from pydantic import model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.activation import Activation
from layerbook.layers.base import register
from layerbook.layers.fields import (
    Count,
    Offset,
    OptionalWeight,
    Padding,
    Size,
    Values,
    Weight,
    per_axis,
    per_side,
)
from layerbook.layers.linear import AffineLayer, he_normal
from layerbook.layers.lowering import Scope
from layerbook.layers.spatial import plane_of, sliding
from layerbook.ops import Value
from layerbook.ops.graph import Shape
from layerbook.ops.linear import Convolution, TransposedConvolution
from layerbook.ops.windows import AxisPadding, Sliding, split


class ConvolvingLayer(AffineLayer):
    """The fields and the weight that every kind of convolution has."""

    mode: Literal["CrossCorrelation", "Convolution"] = "CrossCorrelation"
    """CrossCorrelation is what PyTorch and ONNX call convolution; Convolution flips the window."""
    bands: Count
    """How many bands the output has."""
    window: Size
    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1
    groups: Count = 1
    """Splits the bands of input and output into groups that do not meet."""
    activation: Activation = None
    """A mode of ActivationLayer, or a whole layer. It is compiled into this layer's kernel."""
    weight: Weight = None
    bias: OptionalWeight = None
    """One value for each band; or true, to ask for one, or false."""
    fixed_weight: Values | None = None
    """In the place of `weight`, one that is no parameter and is never trained, as for a blur."""
    weight_input: bool = False
    """Takes the weight as a second input, for one that is computed, as by weight normalisation."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.bands % self.groups:
            raise ValueError(f"{self.bands} bands do not divide into {self.groups} groups")
        if self.fixed_weight is not None and self.weight is not None:
            raise ValueError("takes weight or fixed_weight, not both")
        if self.weight_input and not (self.weight is None and self.fixed_weight is None):
            raise ValueError("with weight_input, it takes neither weight nor fixed_weight")
        if not self._learns_weight and self.bias is None:
            self.__dict__["bias"] = False
        return self

    @property
    def _learns_weight(self) -> bool:
        return self.fixed_weight is None and not self.weight_input

    def input_counts(self) -> range:
        return range(2, 3) if self.weight_input else range(1, 2)

    def weight_fields(self) -> list[str]:
        fields = super().weight_fields()
        return [field for field in fields if field != "weight" or self._learns_weight]

    def bands_per_group(self, x: Value) -> int:
        if not (
            dims.expect_equal(x.shape[1] % self.groups, 0) and dims.expect_at_least(x.shape[1], 1)
        ):
            raise ShapeError(f"{x.shape[1]} input bands do not divide into {self.groups} groups")
        return x.shape[1] // self.groups

    def filters(
        self,
        scope: Scope,
        x: Value,
        given: Value | None,
        bands: Shape,
        windows: tuple[Sliding, ...],
    ) -> Value:
        sizes = tuple(axis.size for axis in windows)
        initial = he_normal(self.bands_per_group(x) * prod(sizes))
        shape, fixed = (*bands, *sizes), self.fixed_weight
        weight = given if fixed is None else scope.cast(ops.constant(fixed.array))
        if weight is None:
            weight = scope.weight("weight", shape, initial)
        elif not dims.expect_same_shape(weight.shape, shape):
            name = "the second input" if fixed is None else "fixed_weight"
            raise ShapeError(f"{name} has shape {weight.shape}, but {shape} is needed")
        if self.mode == "Convolution":
            for axis in range(2, weight.ndim):
                weight = ops.flip(weight, axis)
        return weight


@register
class ConvolutionLayer(ConvolvingLayer):
    """activation(convolution + bias), with a weight of shape (bands, inputs / groups, *window)."""

    weight_scale: OptionalWeight = False
    """For each band, what its weights are multiplied by. They must then be int8."""

    def stated_shapes(self) -> dict[str, tuple[int | None, ...]]:
        window = self.window if isinstance(self.window, tuple) else (self.window,)
        return {"weight": (self.bands, None, *window), "bias": (self.bands,)}

    def lower(self, scope: Scope, x: Value, weight: Value | None = None) -> Value:
        windows = sliding(plane_of(x), self.window, self.stride, self.dilation, self.padding)
        weight = self.filters(scope, x, weight, (self.bands, self.bands_per_group(x)), windows)
        weight = self.in_bits(scope, weight, 0, self.bands_per_group(x))
        return self.finish(scope, Convolution(windows, self.groups)(x, weight), 1, self.activation)


@register
class TransposedConvolutionLayer(ConvolvingLayer):
    """The transpose of a ConvolutionLayer. Its weight has shape (inputs, bands / groups, *window).

    A length n becomes (n - 1) * stride + span - padding + output_padding, where the span is that
    of the dilated window; "SameUpper" and "SameLower" make it n * stride.
    """

    output_padding: Offset = 0
    """Cells added at the end of each axis of the output."""

    def lower(self, scope: Scope, x: Value, weight: Value | None = None) -> Value:
        plane = plane_of(x)
        fields = ("window", "stride", "dilation", "output_padding")
        settings = (per_axis(getattr(self, field), len(plane), field) for field in fields)
        windows = tuple(map(_undone, plane, *settings, per_side(self.padding, len(plane))))
        weight = self.filters(scope, x, weight, (x.shape[1], self.bands // self.groups), windows)
        y = TransposedConvolution(Convolution(windows, self.groups))(x, weight)
        return self.finish(scope, y, 1, self.activation)


def _undone(
    count: int, size: int, stride: int, dilation: int, extra: int, padding: AxisPadding
) -> Sliding:
    """The windows of the convolution that gives `count` cells."""
    reach = (count - 1) * stride + dilation * (size - 1) + 1 + extra
    if isinstance(padding, str):
        padding = split(dims.maximum(reach - count * stride, 0), padding)
        reach = dims.maximum(reach, count * stride)
    if not dims.expect_at_least(reach - sum(padding), 1):
        raise ShapeError(f"padding {padding[0]} + {padding[1]} leaves nothing of {reach} cells")
    return Sliding(reach - sum(padding), count, size, stride, dilation, *padding)
