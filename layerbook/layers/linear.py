"""Fully connected layers, matrix products, and what they share with convolutions."""

from math import prod, sqrt
from typing import Literal

import numpy as np

from layerbook import ops
from layerbook.errors import ShapeError
from layerbook.layers.activation import Activation, activated
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Count, OptionalWeight, Weight
from layerbook.layers.lowering import Initial, Scope
from layerbook.ops import Value
from layerbook.ops.graph import Array, Shape
from layerbook.ops.movement import axis_of, swap_last


def he_normal(fan_in: int) -> Initial:
    """First weights that keep the variance steady through a ReLU (He et al., 2015)."""

    def initial(generator: np.random.Generator, shape: Shape) -> Array:
        return generator.standard_normal(shape, np.float32) * sqrt(2 / max(fan_in, 1))

    return initial


class AffineLayer(Layer):
    """A layer that computes activation(op(x, weight) + bias). Engines do it in one kernel."""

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

    def lower(self, scope: Scope, x: Value) -> Value:
        if x.ndim < 2:
            raise ShapeError(f"needs a batch of samples, got an input of rank {x.ndim}")
        if self.mode == "Flatten":
            x = ops.reshape(x, (x.shape[0], prod(x.shape[1:])))
        inputs = x.shape[-1]
        shape = (inputs, self.outputs) if self.transposed else (self.outputs, inputs)
        weight = scope.weight("weight", shape, he_normal(inputs))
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
