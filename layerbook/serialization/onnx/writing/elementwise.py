"""Elementwise functions, activations and casts."""

from typing import Any

import numpy as np

from layerbook.dims import same_shape
from layerbook.ops.activations import Activation, at_least
from layerbook.ops.elementwise import (
    Cast,
    CompositeFunction,
    Function,
    equal,
    exp,
    log,
    multiply,
    tanh,
    where,
)
from layerbook.ops.graph import Scalar, Value
from layerbook.ops.movement import Reshape, reshape, with_length
from layerbook.ops.types import BOOL, BYTE, DOUBLE, FLOAT, INT64, DType, is_float
from layerbook.serialization.onnx.writing.writer import Writer, writes

_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "maximum": "Max", "minimum": "Min", "at_least": "Max", "at_most": "Min", "negative": "Neg",
    "absolute": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos",
    "tanh": "Tanh", "erf": "Erf", "floor": "Floor", "sigmoid": "Sigmoid", "sign": "Sign",
    "truncate_divide": "Div", "fmod": "Mod", "rint": "Round", "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}  # fmt: skip
# ONNX Runtime has these for float32 alone, so in Double they are written as their definitions.
_FLOAT_OPERATORS = {
    "tan": "Tan", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan", "sinh": "Sinh",
    "cosh": "Cosh", "arcsinh": "Asinh", "arccosh": "Acosh", "arctanh": "Atanh",
}  # fmt: skip
_COMPARISONS = {
    "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "equal": "Equal",
}  # fmt: skip
_CONNECTIVES = {"minimum": "And", "maximum": "Or", "not_equal": "Xor"}
# Each activation's operator, and the attributes that its settings go in.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "leaky_relu": ("LeakyRelu", "alpha"),
    "elu": ("Elu", "alpha"),
    "selu": ("Selu",),
    "softsign": ("Softsign",),
    "mish": ("Mish",),
    "gelu": ("Gelu",),
    "gelu_tanh": ("Gelu",),
    "hard_sigmoid": ("HardSigmoid", "alpha", "beta"),
    "hard_swish": ("HardSwish",),
}
# The functions for which uint64 cannot borrow the arithmetic of int64.
_BY_MAGNITUDE = {"Max", "Min", "Abs", "Div", "Mod", *_COMPARISONS.values()}


def require_float(w: Writer, y: Value, operator: str) -> None:
    if y.dtype == DOUBLE:
        raise w.refusal(f"ONNX Runtime has no {operator} in Double; give the layer precision Float")


def working_type(dtype: DType, operator: str) -> DType:
    """ONNX Runtime lacks many operators for narrow and unsigned integers, so those use int64."""
    is_own = is_float(dtype) or dtype == np.int32
    return dtype if is_own or (dtype == np.uint64 and operator in _BY_MAGNITUDE) else INT64


def in_type(w: Writer, x: Value, dtype: DType) -> str:
    return w.handle(x) if x.dtype == dtype else w.cast(x, dtype)


@writes(Function, CompositeFunction)
def function(w: Writer, op: Function, y: Value, *inputs: Value) -> Value | str | None:
    if truth := _logic(w, op.name, inputs):
        return _as_numbers(w, truth, y.dtype)
    if is_float(y.dtype) and (idiom := _float_idiom(w, op.name, y, *inputs)) is not None:
        return idiom
    dtype = working_type(y.dtype, _OPERATORS.get(op.name, ""))
    if op.name == "where":
        handle = _where(w, dtype, *inputs)
    elif op.name == "right_shift" and y.dtype.kind == "u":
        dtype = np.dtype("uint64")
        handle = w.node("BitShift", *(in_type(w, x, dtype) for x in inputs), direction="RIGHT")
    elif op.name in _OPERATORS:
        operands = [in_type(w, x, dtype) for x in inputs]
        handle = w.node(_OPERATORS[op.name], *operands, fmod=1 if op.name == "fmod" else None)
    elif isinstance(op, CompositeFunction):
        return None
    else:
        raise w.lacks(op.name, y)
    return handle if dtype == y.dtype else w.cast(handle, y.dtype)


def _logic(w: Writer, name: str, inputs: tuple[Value, ...]) -> str | None:
    """A comparison, or a function of booleans, as a tensor of type bool."""
    if name not in _COMPARISONS and name not in _CONNECTIVES:
        return None
    truths = [w.booleans.get(w.handle(x), "") if x.dtype == BYTE else "" for x in inputs]
    if name in _CONNECTIVES and all(truths):
        return w.node(_CONNECTIVES[name], *truths)
    if name == "equal" and truths[0] and _is_number(inputs[1], 0):
        return w.node("Not", truths[0])
    if name == "not_equal":
        return w.node("Not", _compared(w, "Equal", inputs))
    return _compared(w, _COMPARISONS[name], inputs) if name in _COMPARISONS else None


def _compared(w: Writer, operator: str, inputs: tuple[Value, ...]) -> str:
    return w.node(operator, *(in_type(w, x, working_type(x.dtype, operator)) for x in inputs))


def _as_numbers(w: Writer, truth: str, dtype: DType) -> str:
    w.booleans[handle := w.cast(truth, dtype)] = truth
    return handle


def _where(w: Writer, dtype: DType, condition: Value, *choices: Value) -> str:
    a, b = (in_type(w, x, dtype) for x in choices)
    if truth := w.booleans.get(w.handle(condition)):
        return w.node("Where", truth, a, b)
    is_zero = w.node("Equal", in_type(w, condition, dtype), w.constant(0, dtype))
    return w.node("Where", is_zero, b, a)


def _float_idiom(w: Writer, name: str, y: Value, x: Value, *rest: Value) -> Value | str | None:
    """The cases in which ONNX spells a function differently, or has a plainer operator."""
    match name, rest:
        case "add", [other] if biased := _with_bias(w, x, other):
            return biased
        case "add" | "multiply", [other] if _is_number(other, int(name == "multiply")):
            return x
        case "add", [other] if other.op == multiply and _is_number(other.inputs[1], -1):
            return w.node("Sub", x, other.inputs[0])
        case "divide", [other] if _is_number(x, 1) and y.dtype == FLOAT:
            return w.node("Reciprocal", other)
        case "at_least", [low] if _is_number(low, 0):
            return w.node("Relu", x)
        case "at_most", [high] if x.op == at_least and not high.ndim and not x.inputs[1].ndim:
            return w.node("Clip", *x.inputs, high)
        case "softplus", [] if y.dtype == FLOAT:
            return w.node("Softplus", x)
        case _, [] if name in _FLOAT_OPERATORS and y.dtype == FLOAT:
            return w.node(_FLOAT_OPERATORS[name], x)
        case "expm1", []:  # exp(x) - 1 would lose a small x
            return tanh(x * 0.5) * (exp(x) + 1)
        case "log1p", []:  # the quotient makes up for the rounding of 1 + x
            kept = (total := x + 1) - 1
            usual = where(equal(kept, x), 1, x / kept) * log(total)
            return where(equal(kept, 0), x, usual)
        case "erf", []:
            require_float(w, y, "Erf")
    return None


def _is_number(x: Value, number: float) -> bool:
    own = x.op.number if isinstance(x.op, Scalar) else None
    return isinstance(own, int | float) and own == number


def _with_bias(w: Writer, x: Value, bias: Value) -> str | None:
    """The node of a convolution or a matrix product again, now with its bias."""
    node = None if x.constant else w.nodes.maker(w.handle(x))
    if node is None or node.kind not in ("Conv", "ConvTranspose", "Gemm") or node.inputs[2:]:
        return None
    vector = bias.inputs[0] if isinstance(bias.op, Reshape) else bias
    per_channel = same_shape(bias.shape, with_length((1,) * x.ndim, 1, x.shape[1]))
    if not (w.is_folded(bias) and vector.ndim == 1 and per_channel):
        return None
    return w.node(node.kind, *node.inputs, vector, **node.attributes)


@writes(Activation)
def activation(w: Writer, op: Activation, y: Value, x: Value, *weights: Value) -> str | None:
    if x.dtype != FLOAT:  # ONNX Runtime has most of these operators for no other type
        return None
    if op.name == "prelu":
        (slopes,) = weights
        sample = ((1,) * x.ndim + slopes.shape)[-max(x.ndim - 1, 1) :]
        return w.node("PRelu", x, reshape(slopes, sample))
    kind, *names = _ACTIVATIONS[op.name]
    attributes: dict[str, Any] = dict(zip(names, map(float, op.settings)))
    return w.node(kind, x, **attributes, approximate="tanh" if op.name == "gelu_tanh" else None)


@writes(Cast)
def cast(w: Writer, op: Cast, y: Value, x: Value) -> str:
    handle = w.handle(x)
    if truth := handle if x.dtype == BOOL else w.booleans.get(handle):
        return truth if y.dtype == BOOL else _as_numbers(w, truth, y.dtype)
    return w.cast(handle, y.dtype)
