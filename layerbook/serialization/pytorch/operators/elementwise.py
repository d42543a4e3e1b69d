"""Arithmetic, activations, comparisons and logic, with PyTorch's promotion of types."""

from functools import partial
from math import isfinite, log
from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.dims import Dim
from layerbook.errors import FormatError
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, DType
from layerbook.ops.types import BOOL, INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS, arithmetic
from layerbook.serialization.building.operators.arithmetic import activated
from layerbook.serialization.building.operators.constants import folded
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.values import Operand, Variable
from layerbook.serialization.pytorch.operators.table import aten, called, stored, typed


def _operands(builder: Builder, a: Any, b: Any, out: DType) -> tuple[Operand, Operand]:
    """Both in one type. Beside float16 a number stays wider, as it does in PyTorch's kernels."""

    def operand(x: Any, other: Any) -> Operand:
        is_wide = isinstance(x, int | float) and isfinite(x) and isinstance(other, Variable)
        return typed(builder, x, FLOAT if is_wide and out == HALF else out)

    return operand(a, b), operand(b, a)


def _with_weight(builder: Builder, a: Operand, b: Operand, adding: bool) -> Operand | None:
    """A sum or a product with a parameter, as a layer that holds it in its own shape."""
    for x, other in (a, b), (b, a):
        weight = stored(builder, other)
        if weight is not other and isinstance(x, Variable) and stored(builder, x) is x:
            held = builder.parameter(weight)
            if adding:
                return builder.add(L.BiasLayer(mode="Element", bias=held), x)
            return builder.add(L.ScaleLayer(mode="Element", weight=held), x)
    return None


@aten("add")
def add(builder: Builder, a: Any, b: Any, alpha: Any = 1, *, out: DType) -> Operand:
    a, b = _operands(builder, a, b if alpha == 1 else multiply(builder, b, alpha, out=out), out)
    if out == BOOL:
        return _logical("Or", builder, a, b)
    y = _with_weight(builder, a, b, True)
    return arithmetic.add(builder, a, b) if y is None else y


@aten("sub subtract")
def subtract(builder: Builder, a: Any, b: Any, alpha: Any = 1, *, out: DType) -> Operand:
    b = b if alpha == 1 else multiply(builder, b, alpha, out=out)
    return arithmetic.subtract(builder, *_operands(builder, a, b, out))


@aten("rsub")
def subtract_from(builder: Builder, a: Any, b: Any, alpha: Any = 1, *, out: DType) -> Operand:
    return subtract(builder, b, a, alpha, out=out)


@aten("mul multiply")
def multiply(builder: Builder, a: Any, b: Any, *, out: DType) -> Operand:
    a, b = _operands(builder, a, b, out)
    if out == BOOL:
        return _logical("And", builder, a, b)
    y = _with_weight(builder, a, b, False)
    return arithmetic.multiply(builder, a, b) if y is None else y


@aten("div divide true_divide")
def divide(
    builder: Builder, a: Any, b: Any, *, rounding_mode: str | None = None, out: DType
) -> Operand:
    a, b = typed(builder, a, out), _operands(builder, a, b, out)[1]
    if rounding_mode is None or (rounding_mode == "trunc" and out.kind != "f"):
        return arithmetic.divide(builder, a, b)
    layer = L.DivisionLayer(mode="Floor" if rounding_mode == "floor" else "Truncate")
    return builder.add(layer, builder.variable(a), builder.variable(typed(builder, b, out)))


aten("floor_divide")(partial(divide, rounding_mode="floor"))


@aten("trunc fix")
def truncated(builder: Builder, x: Operand, *, out: DType) -> Operand:
    return divide(builder, x, 1, rounding_mode="trunc", out=out)


@aten("pow")
def power(builder: Builder, a: Any, b: Any, *, out: DType) -> Operand:
    if isinstance(b, int | float) and b == 2:
        x = typed(builder, a, out)
        return arithmetic.multiply(builder, x, x)
    a, b = typed(builder, a, out), _operands(builder, a, b, out)[1]
    return arithmetic.power(builder, a, b)


aten("square")(partial(power, b=2))


@aten("rsqrt")
def reciprocal_root(builder: Builder, x: Operand, *, out: DType) -> Any:
    return _plain("Reciprocal", {}, builder, _plain("Sqrt", {}, builder, x, out=out), out=out)


def _plain(name: str, settings: dict[str, Any], builder: Builder, *given: Any, out: DType) -> Any:
    """One of the builder's operators, on operands in the type of the result."""
    operands = [typed(builder, x, out) for x in given]
    return called(OPERATORS[name], builder, *operands, **settings)


for _name, _ours in {
    "abs": "Abs", "neg": "Neg", "sign sgn": "Sign", "sqrt": "Sqrt", "reciprocal": "Reciprocal",
    "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos", "erf": "Erf", "relu": "Relu",
    "sigmoid": "Sigmoid", "tanh": "Tanh", "mish": "Mish", "hardswish": "HardSwish",
    "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh",
    "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh", "remainder": "Mod",
    "maximum max.other": "Max", "minimum min.other": "Min", "expm1": "Expm1", "log1p": "Log1p",
}.items():  # fmt: skip
    aten(_name)(partial(_plain, _ours, {}))
aten("fmod")(partial(_plain, "Mod", {"fmod": 1}))


def _logarithm(base: float, builder: Builder, x: Operand, *, out: DType) -> Operand:
    return multiply(builder, _plain("Log", {}, builder, x, out=out), 1 / log(base), out=out)


aten("log2")(partial(_logarithm, 2))
aten("log10")(partial(_logarithm, 10))


@aten("atan2")
def angle(builder: Builder, y: Operand, x: Operand, *, out: DType) -> Operand:
    return arithmetic.atan2(builder, typed(builder, y, out), typed(builder, x, out))


@aten("erfc")
def erf_complement(builder: Builder, x: Operand, *, out: DType) -> Operand:
    return subtract(builder, 1, _plain("Erf", {}, builder, x, out=out), out=out)


@aten("exp2")
def power_of_two(builder: Builder, x: Operand, *, out: DType) -> Operand:
    return power(builder, 2, x, out=out)


@aten("hypot")
def hypotenuse(builder: Builder, a: Operand, b: Operand, *, out: DType) -> Any:
    """In float64, where the squares of narrower floats neither overflow nor vanish."""
    squares = (power(builder, x, 2, out=DOUBLE) for x in (a, b))
    return _plain("Sqrt", {}, builder, add(builder, *squares, out=DOUBLE), out=DOUBLE)


@aten("round.decimals")
def rounded(builder: Builder, x: Operand, *, decimals: int, out: DType) -> Operand:
    whole = _rounding("Round", builder, multiply(builder, x, 10.0**decimals, out=out))
    return divide(builder, whole, 10.0**decimals, out=out)


aten("__lshift__ bitwise_left_shift")(partial(_plain, "BitShift", {"direction": "LEFT"}))
aten("__rshift__ bitwise_right_shift")(partial(_plain, "BitShift", {"direction": "RIGHT"}))


def _rounding(name: str, builder: Builder, x: Operand) -> Any:
    return OPERATORS[name](builder, x) if x.dtype.kind == "f" else x


for _name, _ours in {"floor": "Floor", "ceil": "Ceil", "round.default": "Round"}.items():
    aten(_name)(partial(_rounding, _ours))


def _activation(mode: str, builder: Builder, x: Variable) -> Operand:
    return activated(builder, mode, x)


for _mode in "SiLU", "ReLU6", "SELU", "HardSigmoid":
    aten(_mode.lower())(partial(_activation, _mode))


@aten("gelu")
def gelu(builder: Builder, x: Variable, *, approximate: Any) -> Operand:
    return arithmetic.gelu(builder, x, approximate=approximate)


@aten("leaky_relu")
def leaky_relu(builder: Builder, x: Operand, slope: float) -> Operand:
    return arithmetic.activation("LeakyReLU", builder, x, alpha=slope)


@aten("rrelu")
def random_leaky_relu(builder: Builder, x: Operand, low: float, high: float, *rest: Any) -> Operand:
    if rest[0]:
        raise FormatError("it draws slopes even in inference; pass it training=self.training")
    return leaky_relu(builder, x, (low + high) / 2)


@aten("elu")
def elu(builder: Builder, x: Variable, alpha: float, scale: float, input_scale: float) -> Operand:
    y = arithmetic.activation(
        "ELU", builder, arithmetic.scaled(builder, x, input_scale), alpha=alpha * input_scale
    )
    return arithmetic.scaled(builder, builder.variable(y), scale / input_scale)


@aten("softplus")
def softplus(builder: Builder, x: Variable, beta: float, threshold: float) -> Operand:
    scaled = arithmetic.scaled(builder, x, beta)
    y = arithmetic.scaled(builder, activated(builder, "Softplus", scaled), 1 / beta)
    if threshold >= 20:  # past which the two differ by less than one part in 10**10
        return y
    return where(builder, _comparison("Greater", builder, scaled, threshold), x, y, out=x.dtype)


@aten("log_sigmoid")
def log_sigmoid(builder: Builder, x: Variable) -> Operand:
    return activated(builder, "Softplus", activated(builder, "Negative", x), alpha=-1)


@aten("prelu")
def prelu(builder: Builder, x: Variable, slopes: Operand) -> Operand:
    if (weight := stored(builder, slopes)) is not slopes and weight.ndim == 1:
        return builder.add(L.ActivationLayer(mode="PReLU", weight=builder.parameter(weight)), x)
    shape = (*slopes.shape, *[1] * (x.ndim - 2)) if x.ndim else ()
    return arithmetic.prelu(builder, x, reshaped(builder, slopes, shape))


@aten("clamp clip hardtanh clamp_min")
def clamp(builder: Builder, x: Operand, low: Any, high: Any = None, *, out: DType) -> Operand:
    x = typed(builder, x, out)
    bounds = [None if each is None else typed(builder, each, out) for each in (low, high)]
    if all(each is None or not each.ndim for each in bounds):
        return arithmetic.clip(builder, x, *bounds)
    for side, bound in zip(("Max", "Min"), bounds):
        x = x if bound is None else arithmetic.extreme(side, builder, x, bound)
    return x


@aten("clamp_max")
def clamp_above(builder: Builder, x: Operand, high: Any, *, out: DType) -> Operand:
    return clamp(builder, x, None, high, out=out)


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(builder: Builder, condition: Operand, a: Any, b: Any, *, out: DType) -> Operand:
    choices = typed(builder, a, out), typed(builder, b, out)
    return arithmetic.where(builder, typed(builder, condition, BOOL), *choices)


@aten("masked_fill")
def masked_fill(builder: Builder, x: Operand, mask: Operand, value: Any) -> Operand:
    return where(builder, mask, value, x, out=x.dtype)


def _common_type(a: Any, b: Any) -> DType:
    """PyTorch's rule: the highest kind, as wide as the operands that count most have it.

    Tensors with axes count for more than those without, and those for more than numbers.
    """

    def standing(x: Any) -> tuple[int, int, DType]:
        is_tensor = hasattr(x, "dtype")
        dtype = x.dtype if is_tensor else INT64 if isinstance(x, Dim) else np.dtype(type(x))
        dtype = FLOAT if isinstance(x, float) else dtype
        return {"b": 0, "f": 2}.get(dtype.kind, 1), is_tensor and 1 + bool(x.ndim), dtype

    lower, higher = sorted(map(standing, (a, b)), key=lambda each: each[:2])
    return np.promote_types(lower[2], higher[2]) if lower[:2] == higher[:2] else higher[2]


def _comparison(name: str, builder: Builder, a: Any, b: Any) -> Any:
    return _plain(name, {}, builder, a, b, out=_common_type(a, b))


for _name, _ours in {
    "eq": "Equal", "lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual",
}.items():  # fmt: skip
    aten(_name)(partial(_comparison, _ours))


@aten("ne")
def differs(builder: Builder, a: Any, b: Any) -> Operand:
    operands = [typed(builder, x, _common_type(a, b)) for x in (a, b)]
    if (y := folded(builder, np.not_equal, *operands)) is not None:
        return y
    layer = L.ComparisonLayer(mode="NotEqual")
    return builder.add(layer, *map(builder.variable, operands), dtype=BOOL)


def _logical(name: str, builder: Builder, *operands: Any) -> Operand:
    y: Operand = _plain(name, {}, builder, *operands, out=BOOL)
    return y


def _bitwise(name: str, builder: Builder, *operands: Any, out: DType) -> Any:
    return _plain(name if out == BOOL else f"Bitwise{name}", {}, builder, *operands, out=out)


for _ours in "And", "Or", "Xor", "Not":
    aten(f"logical_{_ours.lower()}")(partial(_logical, _ours))
    aten(f"bitwise_{_ours.lower()} __{_ours.lower()}__")(partial(_bitwise, _ours))


def _test(name: str, builder: Builder, x: Variable) -> Any:
    return OPERATORS[name](builder, x) if x.dtype.kind == "f" else differs(builder, x, x)


aten("isnan")(partial(_test, "IsNaN"))
aten("isinf")(partial(_test, "IsInf"))
