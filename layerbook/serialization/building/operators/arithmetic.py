"""Elementwise operators: activations, arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable
from math import inf, isclose, isfinite
from typing import Any, Literal

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.ops.types import BOOL, INT64
from layerbook.serialization.building import lengths
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import folded
from layerbook.serialization.building.operators.movement import (
    reshaped,
)
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    Operand,
    ShapeTensor,
    Variable,
    axis_in,
    number,
)
from layerbook.serialization.building.vocabulary import ACTIVATIONS
from layerbook.serialization.shorthand import compact

_FOLDED = {"Negative": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal}
_UFUNCS: dict[str, np.ufunc] = {
    "Max": np.maximum, "Min": np.minimum, "Equal": np.equal, "Less": np.less, "Greater": np.greater,
    "LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal, "And": np.logical_and,
    "Or": np.logical_or, "Xor": np.logical_xor,
}  # fmt: skip


def activated(builder: Builder, mode: str, x: Variable, **fields: float | None) -> Variable:
    return builder.add(L.ActivationLayer.model_validate({"mode": mode, **fields}), x)


def _folding(
    function: Callable[..., Any],
) -> Callable[[Callable[..., Operand]], Callable[..., Operand]]:
    """Makes an operator fold its operands with a NumPy function, where that is possible."""

    def decorate(on_variables: Callable[..., Operand]) -> Callable[..., Operand]:
        @functools.wraps(on_variables)
        def apply(builder: Builder, *operands: Operand) -> Operand:
            if (y := folded(builder, function, *operands)) is not None:
                return y
            given = (builder.variable(x) if isinstance(x, ShapeTensor) else x for x in operands)
            return on_variables(builder, *given)

        return apply

    return decorate


def _elementwise(
    function: Callable[..., Any], layer: L.Layer, builder: Builder, *operands: Operand
) -> Operand:
    """The operands folded by a NumPy function, or else the output of a layer that does the same."""
    if (y := folded(builder, function, *operands)) is not None:
        return y
    dtype = BOOL if isinstance(layer, L.ComparisonLayer | L.LogicLayer) else None
    return builder.add(layer, *map(builder.variable, operands), dtype=dtype)


# Activations


def activation(
    mode: str,
    builder: Builder,
    x: Operand,
    *,
    alpha: float | None = None,
    beta: float | None = None,
) -> Operand:
    if mode in _FOLDED and (y := folded(builder, _FOLDED[mode], x)) is not None:
        return y
    if x.dtype.kind != "f" and mode in ("Negative", "Abs"):
        y = builder.add(L.SumLayer(factors=(-1,)), builder.variable(x))
        return (
            y if mode == "Negative" else x if x.dtype.kind == "u" else extreme("Max", builder, x, y)
        )
    if x.dtype.kind != "f" and mode == "ReLU":
        return clip(builder, x, min=0)
    if x.dtype.kind != "f" and mode == "Sign":
        return clip(builder, x, min=-1 if x.dtype.kind == "i" else -inf, max=1)
    fields, ours = {}, L.ActivationLayer.model_validate({"mode": mode}).settings()
    for field, (attribute, theirs) in ACTIVATIONS[mode][1].items():
        given = alpha if attribute == "alpha" else beta
        value = theirs if given is None else given
        if not isclose(value, ours[field], rel_tol=1e-7):
            fields[field] = value
    return activated(builder, mode, builder.variable(x), **fields)


for _mode, (_name, _) in ACTIVATIONS.items():
    operator(_name)(functools.partial(activation, _mode))


@operator("Gelu")
def gelu(
    builder: Builder, x: Variable, *, approximate: Literal["none", "tanh"] = "none"
) -> Variable:
    return activated(builder, "GELU" if approximate == "none" else "GELUTanh", x)


@operator("Swish")
def swish(builder: Builder, x: Variable, *, alpha: float = 1.0) -> Operand:
    return multiply(builder, x, activated(builder, "Sigmoid", scaled(builder, x, alpha)))


@operator("Selu")
def selu(
    builder: Builder, x: Variable, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Variable:
    if np.allclose([alpha, gamma], [1.6732632, 1.050701], rtol=2e-7, atol=0):
        return activated(builder, "SELU", x)
    return activated(builder, "ELU", x, scale=alpha, alpha=gamma)


@operator("Clip")
def clip(
    builder: Builder,
    x: Operand,
    low: Operand | None = None,
    high: Operand | None = None,
    *,
    min: float = -inf,
    max: float = inf,
) -> Operand:
    is_constant = all(isinstance(bound, np.ndarray | None) for bound in (low, high))
    if not (isinstance(x, Variable) and x.dtype.kind == "f" and is_constant):
        for side, given, default in ("Max", low, min), ("Min", high, max):
            if given is not None or abs(default) != inf:
                bound = np.asarray(default, x.dtype) if given is None else given
                x = extreme(side, builder, x, reshaped(builder, bound, ()))
        return x
    floor, cap = min if low is None else number(low), max if high is None else number(high)
    if mode := {(0, 6): "ReLU6", (0, inf): "ReLU", (-1.0, 1.0): "HardTanh"}.get((floor, cap)):
        return activated(builder, mode, x)
    bounds = {"floor": None if floor == -inf else floor, "cap": None if cap == inf else cap}
    return activated(builder, "Clip", x, **bounds)


@operator("PRelu")
def prelu(builder: Builder, x: Variable, slope: Operand) -> Operand:
    if isinstance(slope, np.ndarray) and not builder.is_learnt(slope):
        if _is_scalar(slope, x):
            return activated(builder, "LeakyReLU", x, slope=number(slope))
    elif isinstance(slope, np.ndarray) and (_is_scalar(slope, x) or _is_per_channel(slope, x)):
        weight = builder.parameter(slope.reshape(-1))
        return builder.add(L.ActivationLayer(mode="PReLU", weight=weight), x)
    positive = activated(builder, "ReLU", x)
    return add(builder, positive, multiply(builder, activated(builder, "Clip", x, cap=0), slope))


def _softmax(mode: Any, builder: Builder, x: Variable, *, axis: int | None = None) -> Variable:
    if builder.opset >= 13:
        axes = [axis_in(x.ndim, -1 if axis is None else axis)]
    else:  # the later axes are taken together with it
        first = axis_in(x.ndim, 1 if axis is None else axis)
        axes = [
            first,
            *(a for a in range(first + 1, x.ndim) if not dims.known_equal(x.shape[a], 1)),
        ]
    return builder.add(L.SoftmaxLayer(mode=mode, axis=compact(axes)), x)


operator("Softmax")(functools.partial(_softmax, "Softmax"))
operator("LogSoftmax")(functools.partial(_softmax, "Log"))


# Arithmetic. A constant operand becomes a weight, a number in a field, or a ConstantLayer.


def _is_scalar(constant: Operand, x: Variable) -> bool:
    """Whether a constant can be a number in a field of a layer that works on x in floats."""
    if not isinstance(constant, np.ndarray) or x.dtype.kind != "f":
        return False
    return constant.size == 1 and constant.ndim <= x.ndim and isfinite(constant.item())


def _is_per_channel(constant: Array, x: Variable) -> bool:
    if x.ndim < 2 or not 0 < constant.ndim <= x.ndim:
        return False
    shape = (1,) * (x.ndim - constant.ndim) + constant.shape
    return shape[1] == constant.size and dims.known_equal(constant.size, x.shape[1])


def scaled(builder: Builder, x: Variable, factor: float) -> Variable:
    return x if factor == 1 else activated(builder, "Linear", x, slope=factor)


def _shifted(builder: Builder, x: Variable, offset: float) -> Variable:
    return x if offset == 0 else activated(builder, "Linear", x, offset=offset)


def _is_neutral(constant: Array, x: Variable, adding: bool) -> bool:
    """Whether adding a constant, or multiplying by it, changes neither values nor shape."""
    return _is_per_channel(constant, x) and bool((constant == (0 if adding else 1)).all())


def _combined(builder: Builder, a: Operand, b: Operand, adding: bool) -> Variable:
    x, other = (a, b) if isinstance(a, Variable) else (b, a)
    assert isinstance(x, Variable)
    learnt = isinstance(other, np.ndarray) and builder.is_learnt(other)
    if not learnt and _is_scalar(other, x):
        return (_shifted if adding else scaled)(builder, x, number(other))
    if isinstance(other, np.ndarray) and not learnt and _is_neutral(other, x, adding):
        return x
    if learnt and isinstance(other, np.ndarray):
        per_channel = _is_per_channel(other, x)
        while other.shape[:1] == (1,) and other.ndim <= x.ndim and not per_channel:
            other = other[0, ...]
        weight = builder.parameter(other.reshape(-1) if per_channel else other)
        if np.isfinite(weight.array).all():  # as a weight must be
            mode: Any = "Band" if per_channel else "Element"
            if adding:
                return builder.add(L.BiasLayer(mode=mode, bias=weight), x)
            return builder.add(L.ScaleLayer(mode=mode, weight=weight), x)
    variables = (
        builder.fixed_operand(v) if isinstance(v, np.ndarray) else builder.variable(v)
        for v in (a, b)
    )
    return builder.add(L.SumLayer() if adding else L.ProductLayer(), *variables)


@operator("Add")
@_folding(np.add)
def add(builder: Builder, a: Operand, b: Operand) -> Operand:
    return _combined(builder, a, b, True)


@operator("Mul")
@_folding(np.multiply)
def multiply(builder: Builder, a: Operand, b: Operand) -> Operand:
    if a is b and a.dtype.kind == "f":
        return activated(builder, "Square", builder.variable(a))
    return _combined(builder, a, b, False)


@operator("Sub")
@_folding(np.subtract)
def subtract(builder: Builder, a: Operand, b: Operand) -> Operand:
    if isinstance(a, Variable) and isinstance(b, Variable):
        return builder.add(L.SumLayer(factors=(1, -1)), a, b)
    return add(builder, a, activation("Negative", builder, b))


@operator("Div")
@_folding(lengths.quotient)
def divide(builder: Builder, a: Operand, b: Operand) -> Operand:
    if isinstance(a, Variable) and _is_scalar(b, a) and 1e-30 < abs(divisor := number(b)) < 1e30:
        return scaled(builder, a, 1 / divisor)
    layer = L.ProductLayer(mode="Quotient") if a.dtype.kind == "f" else L.DivisionLayer()
    return builder.add(layer, builder.variable(a), builder.variable(b))


@operator("Mod")
def modulo(builder: Builder, a: Operand, b: Operand, *, fmod: int = 0) -> Operand:
    layer = L.DivisionLayer(mode="Fmod" if fmod else "Remainder")
    return _elementwise(np.fmod if fmod else np.mod, layer, builder, a, b)


@operator("Floor")
@_folding(np.floor)
def floor(builder: Builder, x: Operand) -> Operand:
    return activated(builder, "Floor", builder.variable(x)) if x.dtype.kind == "f" else x


@operator("Ceil")
@_folding(np.ceil)
def ceil(builder: Builder, x: Operand) -> Operand:
    return activated(builder, "Ceil", builder.variable(x)) if x.dtype.kind == "f" else x


@operator("Round")
@_folding(np.rint)
def rounded(builder: Builder, x: Operand) -> Operand:
    return activated(builder, "Round", builder.variable(x))


@operator("Pow")
@_folding(lengths.power)
def power(builder: Builder, a: Operand, b: Operand) -> Operand:
    if isinstance(a, Variable) and _is_scalar(b, a):
        return activated(builder, "Power", a, exponent=number(b))
    if a.dtype.kind != "f":
        return _whole_power(builder, a, b)
    operands = builder.variable(a), builder.variable(b)
    return builder.add(L.BinaryLayer(mode="Power"), *operands, dtype=a.dtype)


def _whole_power(builder: Builder, base: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, np.ndarray) and (exponent % 1 == 0).all():
        if not exponent.ndim and exponent in range(1, 4):
            return functools.reduce(functools.partial(multiply, builder), [base] * int(exponent))
        exponent = exponent.astype(INT64)
    if exponent.dtype.kind == "f":
        raise FormatError("a power of integers is supported only for a whole exponent")
    operands = (builder.cast(builder.variable(x), INT64) for x in (base, exponent))
    return builder.cast(builder.add(L.BinaryLayer(mode="WholePower"), *operands), base.dtype)


def atan2(builder: Builder, y: Operand, x: Operand) -> Operand:
    """ONNX has no such operator, but PyTorch does."""
    return _elementwise(np.arctan2, L.BinaryLayer(mode="Atan2"), builder, y, x)


@operator("Sum")
def total(builder: Builder, first: Operand, *rest: Operand) -> Operand:
    if len(rest) > 1 and all(isinstance(x, Variable) for x in (first, *rest)):
        return builder.add(L.SumLayer(), *map(builder.variable, (first, *rest)))
    return functools.reduce(functools.partial(add, builder), rest, first)


@operator("Mean")
def mean(builder: Builder, first: Variable, *rest: Variable) -> Variable:
    return builder.add(L.SumLayer(mode="Avg"), first, *rest)


def extreme(mode: Any, builder: Builder, first: Operand, *rest: Operand) -> Operand:
    for other in rest:
        if (
            isinstance(first, Variable)
            and isinstance(other, np.ndarray)
            and _is_scalar(other, first)
        ):
            first = clip(builder, first, *((other, None) if mode == "Max" else (None, other)))
        else:
            first = _elementwise(_UFUNCS[mode], L.BinaryLayer(mode=mode), builder, first, other)
    return first


def comparison(mode: Any, builder: Builder, a: Operand, b: Operand) -> Operand:
    return _elementwise(_UFUNCS[mode], L.ComparisonLayer(mode=mode), builder, a, b)


def _connective(mode: Any, builder: Builder, a: Operand, b: Operand) -> Operand:
    return _elementwise(_UFUNCS[mode], L.LogicLayer(mode=mode), builder, a, b)


for _name in "Max", "Min":
    operator(_name)(functools.partial(extreme, _name))
for _name in "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual":
    operator(_name)(functools.partial(comparison, _name))
for _name in "And", "Or", "Xor":
    operator(_name)(functools.partial(_connective, _name))


@operator("Not")
def negation(builder: Builder, x: Operand) -> Operand:
    return _elementwise(np.logical_not, L.LogicLayer(mode="Not"), builder, x)


@operator("Where")
def where(builder: Builder, condition: Operand, a: Operand, b: Operand) -> Operand:
    return _elementwise(np.where, L.SelectLayer(), builder, condition, a, b)
