"""Activation functions, each written once for every engine. NaN always passes through."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

from layerbook.ops.elementwise import (
    CompositeFunction,
    Elementwise,
    erf,
    exp,
    expm1,
    log1p,
    tanh,
    where,
)
from layerbook.ops.graph import Composite, DType, Shape, Value
from layerbook.ops.types import is_float


@dataclass(frozen=True)
class Activation(Elementwise, Composite):
    """`body(*inputs, *settings)` as one op, so that an exporter can write it as one operator."""

    body: Callable[..., Value]
    settings: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.body.__name__

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        keeps_kind = len(inputs) == 1 and is_float(inputs[0].dtype)
        y = inputs[0] if keeps_kind else self.definition(*inputs)
        return y.shape, y.dtype

    def definition(self, *inputs: Value) -> Value:
        return self.body(*inputs, *self.settings)


def _one_op(body: Callable[..., Value]) -> Callable[..., Value]:
    """Makes an Activation of a function that takes values and then numbers."""

    @wraps(body)
    def apply(*arguments: Value | float) -> Value:
        settings = tuple(n for n in arguments if not isinstance(n, Value))
        return Activation(body, settings)(*(x for x in arguments if isinstance(x, Value)))

    return apply


def _at_least(x: Value, low: Value) -> Value:
    # One comparison, where `maximum` needs a second in case its other operand is NaN.
    return where(x < low, low, x)


at_least = CompositeFunction(
    "at_least",
    lambda dy, y, x, low: (where(y <= low, 0, dy), where(y <= low, dy, 0)),
    _at_least,
)
at_most = CompositeFunction(
    "at_most",
    lambda dy, y, x, high: (where(y >= high, 0, dy), where(y >= high, dy, 0)),
    lambda x, high: where(x > high, high, x),
)
sigmoid = CompositeFunction(
    "sigmoid", lambda dy, y, x: [dy * y * (1 - y)], lambda x: 1 / (1 + exp(-x))
)
softplus = CompositeFunction(
    "softplus", lambda dy, y, x: [dy * sigmoid(x)], lambda x: relu(x) + log1p(exp(-abs(x)))
)


def relu(x: Value) -> Value:
    """x, or 0 where x is negative."""
    return at_least(x, 0)


def clip(x: Value, low: float, high: float) -> Value:
    """x, but no less than the number `low` and no more than `high`."""
    return at_most(at_least(x, low), high)


@_one_op
def leaky_relu(x: Value, slope: float) -> Value:
    return where(x > 0, x, x * slope)


@_one_op
def prelu(x: Value, slopes: Value) -> Value:
    return where(x > 0, x, x * slopes)


@_one_op
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@_one_op
def elu(x: Value, scale: float) -> Value:
    # Capped, or the branch not taken would overflow and put 0 * inf into the gradient.
    return where(x > 0, x, scale * expm1(at_most(x, 1)))


@_one_op
def selu(x: Value) -> Value:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def silu(x: Value) -> Value:
    return x * sigmoid(x)


@_one_op
def mish(x: Value) -> Value:
    # tanh(softplus(x)) with one exponential; past 20 it is 1 even in float64.
    e = exp(at_most(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@_one_op
def gelu(x: Value) -> Value:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@_one_op
def gelu_tanh(x: Value) -> Value:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@_one_op
def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    if slope < 1e-30:
        return clip(x * slope + offset, 0, 1)
    # Multiply after the clip, so that FMA contraction cannot shift the corners.
    return clip(x + offset / slope, 0, 1 / slope) * slope


@_one_op
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)
