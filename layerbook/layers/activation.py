"""Functions of one value at a time, and softmax."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import PlainValidator, model_validator

from layerbook import ops
from layerbook.errors import suggestion
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axes, Bound, Weight
from layerbook.layers.lowering import Scope
from layerbook.ops import Value, trigonometry
from layerbook.ops import activations as functions
from layerbook.ops.movement import axis_of

ActivationMode: TypeAlias = Literal[
    "ReLU", "LeakyReLU", "PReLU", "ClippedReLU", "ReLU6", "ELU", "SELU", "Sigmoid", "Tanh",
    "Softplus", "Softsign", "SiLU", "Mish", "GELU", "GELUTanh", "HardSigmoid", "HardSwish",
    "HardTanh", "Clip", "Linear", "Identity", "Abs", "Negative", "Sign", "Square", "Sqrt", "Power",
    "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf", "Round", "Floor", "Ceil", "Tan", "Asin",
    "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p",
]  # fmt: skip

_INF = float("inf")

# Each mode's function, and the fields that it takes, with their defaults.
_MODES: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "ReLU": (functions.relu, {}),
    "LeakyReLU": (functions.leaky_relu, {"slope": 0.01}),
    "ClippedReLU": (lambda x, cap: ops.clip(x, 0, cap), {"cap": 20.0}),
    "ReLU6": (lambda x: ops.clip(x, 0, 6), {}),
    "ELU": (functions.elu, {"scale": 1.0}),
    "SELU": (functions.selu, {}),
    "Sigmoid": (ops.sigmoid, {}),
    "Tanh": (ops.tanh, {}),
    "Softplus": (ops.softplus, {}),
    "Softsign": (functions.softsign, {}),
    "SiLU": (functions.silu, {}),
    "Mish": (functions.mish, {}),
    "GELU": (functions.gelu, {}),
    "GELUTanh": (functions.gelu_tanh, {}),
    "HardSigmoid": (functions.hard_sigmoid, {"slope": 1 / 6, "offset": 0.5}),
    "HardSwish": (functions.hard_swish, {}),
    "HardTanh": (lambda x: ops.clip(x, -1, 1), {}),
    "Clip": (ops.clip, {"floor": -_INF, "cap": _INF}),
    "Linear": (lambda x, slope, offset: x * slope + offset, {"slope": 1.0, "offset": 0.0}),
    "Identity": (lambda x: x, {}),
    "Abs": (abs, {}),
    "Negative": (lambda x: -x, {}),
    "Sign": (ops.sign, {}),
    "Square": (lambda x: x * x, {}),
    "Sqrt": (ops.sqrt, {}),
    "Power": (lambda x, exponent: x**exponent, {"exponent": 1.0}),
    "Reciprocal": (lambda x: 1 / x, {}),
    "Exp": (ops.exp, {}),
    "Log": (ops.log, {}),
    "Expm1": (ops.expm1, {}),
    "Log1p": (ops.log1p, {}),
    "Sin": (ops.sin, {}),
    "Cos": (ops.cos, {}),
    "Erf": (ops.erf, {}),
    "Round": (ops.rint, {}),
    "Floor": (ops.floor, {}),
    "Ceil": (lambda x: -ops.floor(-x), {}),
    "Tan": (trigonometry.tan, {}),
    "Asin": (trigonometry.arcsin, {}),
    "Acos": (trigonometry.arccos, {}),
    "Atan": (trigonometry.arctan, {}),
    "Sinh": (trigonometry.sinh, {}),
    "Cosh": (trigonometry.cosh, {}),
    "Asinh": (trigonometry.arcsinh, {}),
    "Acosh": (trigonometry.arccosh, {}),
    "Atanh": (trigonometry.arctanh, {}),
}
_USERS = {
    field: [mode for mode, (_, fields) in _MODES.items() if field in fields]
    for field in ("slope", "offset", "scale", "floor", "cap", "exponent")
}


@register
class ActivationLayer(Layer):
    """An activation or an elementary function of each value. Round takes ties to even."""

    mode: ActivationMode = "ReLU"
    slope: float | None = None
    """Of LeakyReLU below 0 (0.01), of HardSigmoid (1/6) and of Linear (1)."""
    offset: float | None = None
    """The value at 0 of HardSigmoid (0.5) and of Linear (0)."""
    scale: float | None = None
    """ELU is scale * (exp(x) - 1) below 0 (1)."""
    floor: Bound | None = None
    """The least output of Clip (none)."""
    cap: Bound | None = None
    """The greatest output of ClippedReLU (20) and of Clip (none)."""
    exponent: float | None = None
    """Of Power (1)."""
    weight: Weight = None
    """PReLU's slopes below 0: one for each band, or one for all."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        return self.only_in_modes(**_USERS, weight=["PReLU"])

    def weight_fields(self) -> list[str]:
        return ["weight"] if self.mode == "PReLU" else []

    def settings(self) -> dict[str, float]:
        """The numbers that this mode takes, by field, with defaults for those left out."""
        defaults = {} if self.mode == "PReLU" else _MODES[self.mode][1]
        return defaults | {f: given for f in defaults if (given := getattr(self, f)) is not None}

    @property
    def function(self) -> Callable[..., Value]:
        """Of a value and then the `settings`, in any mode but PReLU."""
        return _MODES[self.mode][0]

    def lower(self, scope: Scope, x: Value) -> Value:
        if self.mode == "PReLU":
            if scope.held_shape("weight") == (1,):
                return functions.prelu(x, ops.reshape(scope.weight("weight", (1,)), ()))
            slopes = scope.weight("weight", (x.shape[axis_of(x, 1)],), 0.25)
            return functions.prelu(x, ops.along(slopes, 1, x.ndim))
        return self.function(x, *self.settings().values())


def _read_activation(value: Any) -> str | Layer | None:
    if not isinstance(value, str):
        return None if value is None else Layer.model_validate(value)
    modes: dict[str, str] = {mode.lower(): mode for mode in get_args(ActivationMode)}
    if value.lower() not in modes:
        raise ValueError(f"unknown activation {value:.60}{suggestion(value, modes.values())}")
    mode = modes[value.lower()]
    return ActivationLayer(mode="PReLU") if mode == "PReLU" else mode  # weights need a layer


# A layer's own activation: a mode of ActivationLayer, or a whole layer where that needs fields.
Activation: TypeAlias = Annotated[
    ActivationMode | Layer | None,
    PlainValidator(_read_activation, json_schema_input_type=ActivationMode | Layer | None),
]


def activated(scope: Scope, activation: ActivationMode | Layer | None, x: Value) -> Value:
    if activation is None:
        return x
    if isinstance(activation, Layer):
        return scope.apply(activation, x)
    function, defaults = _MODES[activation]
    return function(x, *defaults.values())


@register
class SoftmaxLayer(Layer):
    """exp(x) / sum(exp(x)) along `axis`, or its logarithm. Large inputs do not overflow."""

    mode: Literal["Softmax", "Log"] = "Softmax"
    axis: Axes = 1
    """One axis, or several that are taken together."""

    def lower(self, scope: Scope, x: Value) -> Value:
        return (ops.softmax if self.mode == "Softmax" else ops.log_softmax)(x, self.axis)
