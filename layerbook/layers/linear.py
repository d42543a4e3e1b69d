"""Fully connected layers, matrix products, and what they share with convolutions."""

from math import prod, sqrt
from typing import Literal

import numpy as np

from layerbook import dims, ops
from layerbook.errors import ShapeError, WeightsError
from layerbook.layers.activation import Activation, activated
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Count, OptionalWeight, Weight
from layerbook.layers.lowering import Initial, Scope
from layerbook.ops import Value
from layerbook.ops.elementwise import Cast
from layerbook.ops.graph import FLOAT, HALF, Array, Shape
from layerbook.ops.movement import axis_of, swap_last
from layerbook.ops.quantization import rint_straight_through
from layerbook.tensor import Tensor

# A product of fewer input channels, such as a depthwise convolution, would gain no speed from int8.
LEAST_INT8_INPUTS = 16


def he_normal(fan_in: int) -> Initial:
    """First weights that keep the variance steady through a ReLU (He et al., 2015)."""

    def initial(generator: np.random.Generator, shape: Shape) -> Array:
        return generator.standard_normal(shape, np.float32) * sqrt(2 / max(fan_in, 1))

    return initial


def _check_scaled(scope: Scope) -> None:
    """Scales that are left over from other weights would give wrong answers without a sign."""
    tree, has_weight = scope.trace.tree, "weight" in scope.layer.weight_fields()
    held = tree.weights[tree.owner(scope.path, "weight")] if has_weight else None
    if not has_weight or (isinstance(held, Tensor) and not _fits_int8(held.array)):
        raise WeightsError(
            f"{scope.where}: weight_scale needs a weight of whole numbers that fit int8, got "
            f"{held!r}; for any other, set weight_scale to false"
        )


def _fits_int8(weight: Array) -> bool:
    return weight.dtype == np.int8 or np.array_equal(weight, np.rint(weight).clip(-128, 127))


class AffineLayer(Layer):
    """A layer that computes activation(op(x, weight) + bias). Engines do it in one kernel."""

    def in_bits(self, scope: Scope, weight: Value, axis: int, inputs: int) -> Value:
        """The weight as the product takes it. `axis` has the outputs, each of so many `inputs`."""
        if "weight_scale" in self.weight_fields():
            _check_scaled(scope)
            scales = scope.weight("weight_scale", (weight.shape[axis],), 1.0, trainable=False)
            weight = weight * ops.along(scales, axis, weight.ndim)
        elif not (scope.is_int8 and dims.known_at_least(inputs, LEAST_INT8_INPUTS)):
            return weight
        else:
            others = [each for each in range(weight.ndim) if each != axis]
            scales = ops.detach(ops.reduce("Max", abs(weight), others)) / 127
            weight = rint_straight_through(weight / ops.where(scales, scales, 1)) * scales
        return (
            Cast(FLOAT, 8 if scope.is_int8 else 16)(weight) if scope.precision == HALF else weight
        )

    def finish(self, scope: Scope, y: Value, axis: int, activation: Activation) -> Value:
        if "bias" in self.weight_fields():
            y = y + ops.along(scope.weight("bias", (y.shape[axis],)), axis, y.ndim)
        return activated(scope, activation, y)


@register
class FullyConnectedLayer(AffineLayer):
    """activation(x @ weight.T + bias), on each sample flattened or on the last axis alone."""

    mode: Literal["Flatten", "LastAxis"] = "Flatten"
    outputs: Count
    activation: Activation = None
    """A mode of ActivationLayer, or a whole layer. It is compiled into this layer's kernel."""
    weight: Weight = None
    """Of shape (outputs, inputs)."""
    bias: OptionalWeight = None
    transposed: bool = False
    """Whether the weight is stored as (inputs, outputs), as GPT-2's are."""
    weight_scale: OptionalWeight = False
    """For each output, what its weights are multiplied by. They must then be int8."""

    def stated_shapes(self) -> dict[str, tuple[int | None, ...]]:
        weight = (None, self.outputs) if self.transposed else (self.outputs, None)
        return {"weight": weight, "bias": (self.outputs,)}

    def lower(self, scope: Scope, x: Value) -> Value:
        if x.ndim < 2:
            raise ShapeError(f"needs a batch of samples, got an input of rank {x.ndim}")
        if self.mode == "Flatten":
            x = ops.reshape(x, (x.shape[0], prod(x.shape[1:])))
        inputs = x.shape[-1]
        shape = (inputs, self.outputs) if self.transposed else (self.outputs, inputs)
        weight = scope.weight("weight", shape, he_normal(inputs))
        weight = self.in_bits(scope, weight, int(self.transposed), inputs)
        y = ops.matmul(x, weight if self.transposed else swap_last(weight))
        return self.finish(scope, y, x.ndim - 1, self.activation)


@register
class MatMulLayer(Layer):
    """The matrix product of two inputs of rank 2 or more, broadcast as in NumPy."""

    def lower(self, scope: Scope, a: Value, b: Value) -> Value:
        return ops.matmul(a, b)


@register
class GramianLayer(Layer):
    """(N, C, ...) to (N, C, C): the mean, or the sum, of the product of each two bands."""

    mode: Literal["Avg", "Sum"] = "Avg"

    def lower(self, scope: Scope, x: Value) -> Value:
        count, cells = x.shape[axis_of(x, 1)], prod(x.shape[2:])
        bands = ops.reshape(x, (x.shape[0], count, cells))
        total = ops.matmul(bands, swap_last(bands))
        return total / cells if self.mode == "Avg" else total
