"""Activations, arithmetic, reductions and matrix products."""

import functools
from collections.abc import Callable
from math import inf, isclose, isfinite
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.ops.graph import Array
from layerbook.serialization.onnx.reading.constants import elementwise, whole_numbers
from layerbook.serialization.onnx.reading.draft import Draft, Flow, Operand, Sized, axis_in, number
from layerbook.serialization.onnx.reading.movement import squeezed, swapped, unsqueezed
from layerbook.serialization.onnx.reading.nodes import operator
from layerbook.serialization.onnx.vocabulary import ACTIVATIONS, REDUCTIONS
from layerbook.serialization.shorthand import compact

_ON_SHAPES = {"Negative": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal}


def activated(draft: Draft, mode: str, x: Flow, **fields: float | None) -> Flow:
    return draft.add(L.ActivationLayer.model_validate({"mode": mode, **fields}), x)


def _any_data(*operands: Operand) -> bool:
    return any(isinstance(x, Flow) for x in operands)


# Activations


def _activation(
    mode: str, draft: Draft, x: Operand, *, alpha: float | None = None, beta: float | None = None
) -> Operand:
    if not isinstance(x, Flow) and mode in _ON_SHAPES:
        return elementwise(draft, _ON_SHAPES[mode], x)
    fields, ours = {}, L.ActivationLayer.model_validate({"mode": mode}).settings()
    for field, (attribute, theirs) in ACTIVATIONS[mode][1].items():
        given = alpha if attribute == "alpha" else beta
        value = theirs if given is None else given
        if not isclose(value, ours[field], rel_tol=1e-7):
            fields[field] = value
    return activated(draft, mode, draft.flow(x), **fields)


for _mode, (_name, _) in ACTIVATIONS.items():
    operator(_name)(functools.partial(_activation, _mode))


@operator("Gelu")
def gelu(draft: Draft, x: Flow, *, approximate: Literal["none", "tanh"] = "none") -> Flow:
    return activated(draft, "GELU" if approximate == "none" else "GELUTanh", x)


@operator("Swish")
def swish(draft: Draft, x: Flow, *, alpha: float = 1.0) -> Operand:
    return multiply(draft, x, activated(draft, "Sigmoid", _scaled(draft, x, alpha)))


@operator("Selu")
def selu(draft: Draft, x: Flow, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Flow:
    if np.allclose([alpha, gamma], [1.6732632, 1.050701], rtol=2e-7, atol=0):
        return activated(draft, "SELU", x)
    return activated(draft, "ELU", x, scale=alpha, alpha=gamma)


@operator("Clip")
def clip(
    draft: Draft,
    x: Operand,
    low: Array | None = None,
    high: Array | None = None,
    *,
    min: float = -inf,
    max: float = inf,
) -> Operand:
    floor, cap = min if low is None else number(low), max if high is None else number(high)
    if not isinstance(x, Flow):
        return elementwise(draft, lambda array: np.clip(array, floor, cap).astype(array.dtype), x)
    if mode := {(0, 6): "ReLU6", (0, inf): "ReLU", (-1.0, 1.0): "HardTanh"}.get((floor, cap)):
        return activated(draft, mode, x)
    bounds = {"floor": None if floor == -inf else floor, "cap": None if cap == inf else cap}
    return activated(draft, "Clip", x, **bounds)


@operator("PRelu")
def prelu(draft: Draft, x: Flow, slope: Operand) -> Operand:
    if isinstance(slope, np.ndarray) and not draft.is_learnt(slope):
        if _is_scalar(slope, x):
            return activated(draft, "LeakyReLU", x, slope=number(slope))
    elif isinstance(slope, np.ndarray) and (_is_scalar(slope, x) or _is_by_band(draft, slope, x)):
        weight = draft.parameter(slope.reshape(-1))
        return draft.add(L.ActivationLayer(mode="PReLU", weight=weight), x)
    positive = activated(draft, "ReLU", x)
    return add(draft, positive, multiply(draft, activated(draft, "Clip", x, cap=0), slope))


def _softmax(mode: Any, draft: Draft, x: Flow, *, axis: int | None = None) -> Flow:
    if draft.opset >= 13:
        axes = [axis_in(x.ndim, -1 if axis is None else axis)]
    else:  # the later axes are taken together with it
        first = axis_in(x.ndim, 1 if axis is None else axis)
        axes = [first, *(a for a in range(first + 1, x.ndim) if draft.fixed(x, a) != 1)]
    return draft.add(L.SoftmaxLayer(mode=mode, axis=compact(axes)), x)


operator("Softmax")(functools.partial(_softmax, "Softmax"))
operator("LogSoftmax")(functools.partial(_softmax, "Log"))


# Arithmetic. A constant operand becomes a weight, a number in a field, or a ConstantLayer.


def _is_scalar(constant: Operand, x: Flow) -> bool:
    if not isinstance(constant, np.ndarray):
        return False
    return constant.size == 1 and constant.ndim <= x.ndim and isfinite(constant.item())


def _is_by_band(draft: Draft, constant: Array, x: Flow) -> bool:
    if x.ndim < 2 or not 0 < constant.ndim <= x.ndim:
        return False
    shape = (1,) * (x.ndim - constant.ndim) + constant.shape
    return shape[1] == constant.size == draft.fixed(x, 1)


def _scaled(draft: Draft, x: Flow, factor: float) -> Flow:
    return x if factor == 1 else activated(draft, "Linear", x, slope=factor)


def _shifted(draft: Draft, x: Flow, offset: float) -> Flow:
    return x if offset == 0 else activated(draft, "Linear", x, offset=offset)


def _is_neutral(draft: Draft, constant: Array, x: Flow, adding: bool) -> bool:
    """Whether adding a constant, or multiplying by it, changes neither values nor shape."""
    return _is_by_band(draft, constant, x) and bool((constant == (0 if adding else 1)).all())


def _combined(draft: Draft, a: Operand, b: Operand, adding: bool) -> Flow:
    x, other = (a, b) if isinstance(a, Flow) else (b, a)
    assert isinstance(x, Flow)
    learnt = isinstance(other, np.ndarray) and draft.is_learnt(other)
    if not learnt and _is_scalar(other, x):
        return (_shifted if adding else _scaled)(draft, x, number(other))
    if isinstance(other, np.ndarray) and not learnt and _is_neutral(draft, other, x, adding):
        return x
    if learnt and isinstance(other, np.ndarray):
        by_band = _is_by_band(draft, other, x)
        while other.shape[:1] == (1,) and other.ndim <= x.ndim and not by_band:
            other = other[0, ...]
        weight = draft.parameter(other.reshape(-1) if by_band else other)
        if np.isfinite(weight.array).all():  # as a weight must be
            mode: Any = "Band" if by_band else "Element"
            if adding:
                return draft.add(L.BiasLayer(mode=mode, bias=weight), x)
            return draft.add(L.ScaleLayer(mode=mode, weight=weight), x)
    flows = (draft.fixed_operand(v) if isinstance(v, np.ndarray) else draft.flow(v) for v in (a, b))
    return draft.add(L.SumLayer() if adding else L.ProductLayer(), *flows)


def _worked_out(draft: Draft, function: Callable[..., Any], *operands: Any) -> Operand:
    return elementwise(draft, function, *operands)


@operator("Add")
def add(draft: Draft, a: Operand, b: Operand) -> Operand:
    return _combined(draft, a, b, True) if _any_data(a, b) else _worked_out(draft, np.add, a, b)


@operator("Mul")
def multiply(draft: Draft, a: Operand, b: Operand) -> Operand:
    if not _any_data(a, b):
        return _worked_out(draft, np.multiply, a, b)
    return activated(draft, "Square", draft.flow(a)) if a is b else _combined(draft, a, b, False)


@operator("Sub")
def subtract(draft: Draft, a: Operand, b: Operand) -> Operand:
    if isinstance(a, Flow) and isinstance(b, Flow):
        return draft.add(L.SumLayer(factors=(1, -1)), a, b)
    if not _any_data(a, b):
        return _worked_out(draft, np.subtract, a, b)
    return add(draft, a, _activation("Negative", draft, b))


def _quotient(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # rounds towards 0


@operator("Div")
def divide(draft: Draft, a: Operand, b: Operand) -> Operand:
    if not _any_data(a, b):
        return _worked_out(draft, _quotient, a, b)
    if isinstance(a, Flow) and _is_scalar(b, a) and 1e-30 < abs(divisor := number(b)) < 1e30:
        return _scaled(draft, a, 1 / divisor)
    return draft.add(L.ProductLayer(mode="Quotient"), draft.flow(a), draft.flow(b))


@operator("Pow")
def power(draft: Draft, a: Operand, b: Operand) -> Operand:
    if not _any_data(a, b):
        return _worked_out(draft, lambda base, exponent: (base**exponent).astype(base.dtype), a, b)
    if isinstance(a, Flow) and _is_scalar(b, a):
        return activated(draft, "Power", a, exponent=number(b))
    return draft.add(L.BinaryLayer(mode="Power"), draft.flow(a), draft.flow(b), dtype=a.dtype)


@operator("Sum")
def total(draft: Draft, first: Operand, *rest: Operand) -> Operand:
    if len(rest) > 1 and all(isinstance(x, Flow) for x in (first, *rest)):
        return draft.add(L.SumLayer(), *map(draft.flow, (first, *rest)))
    return functools.reduce(functools.partial(add, draft), rest, first)


@operator("Mean")
def mean(draft: Draft, first: Flow, *rest: Flow) -> Flow:
    return draft.add(L.SumLayer(mode="Avg"), first, *rest)


def _extreme(mode: Any, draft: Draft, first: Operand, *rest: Operand) -> Operand:
    for other in rest:
        if not _any_data(first, other):
            first = _worked_out(draft, np.maximum if mode == "Max" else np.minimum, first, other)
        elif isinstance(first, Flow) and isinstance(other, np.ndarray) and _is_scalar(other, first):
            first = clip(draft, first, *((other, None) if mode == "Max" else (None, other)))
        else:
            first = draft.add(L.BinaryLayer(mode=mode), draft.flow(first), draft.flow(other))
    return first


def _comparison(function: Any, modes: Any, draft: Draft, a: Operand, b: Operand) -> Operand:
    if not _any_data(a, b):
        return _worked_out(draft, function, a, b)
    flows, truth = (draft.flow(a), draft.flow(b)), np.dtype(bool)
    parts = [draft.add(L.BinaryLayer(mode=mode), *flows, dtype=truth) for mode in modes]
    return draft.add(L.SumLayer(), *parts, dtype=truth) if parts[1:] else parts[0]


for _name in "Max", "Min":
    operator(_name)(functools.partial(_extreme, _name))
for _name, _function in {
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}.items():
    operator(_name)(functools.partial(_comparison, _function, tuple(_name.split("Or"))))


@operator("Where", any_type=True)
def where(draft: Draft, condition: Operand, a: Operand, b: Operand) -> Operand:
    if not _any_data(condition, a, b):
        return _worked_out(draft, np.where, condition, a, b)
    return draft.add(L.SelectLayer(), *map(draft.flow, (condition, a, b)))


# Reductions


def _reduction(
    mode: Any,
    draft: Draft,
    x: Operand,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    given = whole_numbers((axes or []) if chosen is None else chosen)
    if (not given and noop_with_empty_axes) or not x.ndim:
        return x
    along = sorted({axis_in(x.ndim, axis) for axis in given} or range(x.ndim))
    if isinstance(x, Sized) or x.dtype.kind != "f":
        function = getattr(np, {"Avg": "mean", "Product": "prod"}.get(mode, mode.lower()))
        reduce = functools.partial(function, axis=tuple(along), keepdims=bool(keepdims))
        return _worked_out(draft, lambda array: reduce(array).astype(array.dtype), x)
    layer = L.ReductionLayer(mode=mode, axis=compact(along), keep_axes=bool(keepdims))
    return draft.add(layer, draft.flow(x))


for _mode, _name in REDUCTIONS.items():
    operator(_name)(functools.partial(_reduction, _mode))


def _composed_reduction(
    before: str | None,
    after: str | None,
    draft: Draft,
    x: Flow,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> Operand:
    """A sum, with an activation before it, after it, or both."""
    terms = activated(draft, before, x) if before else x
    summed = _reduction("Sum", draft, terms, chosen, axes=axes, keepdims=keepdims)
    return _activation(after, draft, summed) if after else summed


for _name, _steps in {
    "ReduceL1": ("Abs", None),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceSumSquare": ("Square", None),
    "ReduceLogSum": (None, "Log"),
}.items():
    operator(_name)(functools.partial(_composed_reduction, *_steps))


@operator("ReduceLogSumExp")
def log_sum_exp(
    draft: Draft,
    x: Flow,
    chosen: Array | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> Operand:
    # Subtracting the maximum keeps exp in range. It is clipped, since inf - inf would be NaN.
    limit = float(np.finfo(x.dtype).max)
    largest = clip(draft, _reduction("Max", draft, x, chosen, axes=axes), min=-limit, max=limit)
    shifted = draft.flow(subtract(draft, x, largest))
    y = add(draft, _composed_reduction("Exp", "Log", draft, shifted, chosen, axes=axes), largest)
    reduced = whole_numbers((axes or []) if chosen is None else chosen) or range(x.ndim)
    return y if keepdims else squeezed(draft, y, reduced)


# Matrix products


@operator("MatMul")
def matmul(draft: Draft, a: Operand, b: Operand) -> Operand:
    if not a.ndim or not b.ndim:
        raise FormatError("cannot multiply scalars as matrices")
    if b.ndim == 1:
        return squeezed(draft, matmul(draft, a, unsqueezed(draft, b, [1])), [-1])
    if a.ndim == 1:
        return squeezed(draft, matmul(draft, unsqueezed(draft, a, [0]), b), [-2])
    x = draft.flow(a)
    if not isinstance(b, np.ndarray) or b.ndim > 2 or not b.size:
        return draft.add(L.MatMulLayer(), x, draft.flow(b))
    if not draft.is_learnt(b):
        return draft.add(L.MatMulLayer(), x, draft.fixed_operand(b))
    if draft.holds(b) and not draft.holds(b.T):
        # An earlier layer has this weight the other way round. A product with 1 reads it as data.
        one = draft.flow(np.ones((), b.dtype))
        tied = draft.append(
            L.ScaleLayer(mode="Element", weight=draft.parameter(b)), (one,), b.dtype
        )
        return draft.add(L.MatMulLayer(), x, tied)
    mode: Any = "Flatten" if x.ndim == 2 else "LastAxis"
    weight = draft.parameter(b.T)
    return draft.add(
        L.FullyConnectedLayer(mode=mode, outputs=len(b.T), weight=weight, bias=False), x
    )


@operator("Gemm")
def gemm(
    draft: Draft,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    a = swapped(draft, a) if transA and a.ndim > 1 else a
    y = _scaled(draft, draft.flow(matmul(draft, a, swapped(draft, b) if transB else b)), alpha)
    if c is None or beta == 0:
        return y
    return add(draft, y, c if beta == 1 else multiply(draft, c, np.array(beta, c.dtype)))
