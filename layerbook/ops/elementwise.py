"""Elementwise ops. Each engine supplies the primitives here; all else is written in them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from layerbook import dims
from layerbook.errors import LayerbookError, ShapeError
from layerbook.ops.graph import (
    FUNCTIONS,
    Composite,
    DType,
    Gradients,
    Op,
    Operand,
    Shape,
    Value,
    constant,
    scalar,
)
from layerbook.ops.types import BOOL, BYTE, float_type, holds, is_float, promoted


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule: shapes align at their last axis, and a length of 1 stretches."""
    if dims.are_numbers(*shapes):
        return _broadcast_numbers(*map(tuple, shapes))
    return _broadcast_lengths(*shapes)


def _broadcast_lengths(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if (common := _common_length(result[axis], length)) is None:
                raise ShapeError(
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"axis {axis} is {result[axis]} in one and {length} in another"
                )
            result[axis] = common
    return tuple(result)


_broadcast_numbers = lru_cache(256)(_broadcast_lengths)


def _common_length(a: dims.Length, b: dims.Length) -> dims.Length | None:
    if not isinstance(a, dims.Dim) and not isinstance(b, dims.Dim):
        return b if a in (1, b) else a if b == 1 else None
    if dims.known_equal(b, 1):
        return a
    if dims.known_equal(a, 1) or dims.known_equal(a, b):
        return b
    if not dims.expect_broadcast(a, b):
        return None
    return next((n for n in (a, b) if isinstance(n, int)), dims.maximum(a, b))


# These keep integers, and wrap around on overflow. Other functions take integers as floats.
_ALSO_ON_INTEGERS = {
    "add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "fmod", "where",
    "less", "less_equal", "equal", "not_equal", "greater", "greater_equal", "at_least", "at_most",
}  # fmt: skip


class Elementwise(Op):
    """An op that can be fused with its neighbours into one pass over memory."""


@dataclass(frozen=True)
class Function(Elementwise):
    """A function of numbers, with broadcasting.

    `derivative(dy, y, *inputs)` gives the inputs' gradients. Unless it is a CompositeFunction, it
    is a primitive, named and behaving as in NumPy.
    """

    name: str
    derivative: Callable[..., Gradients] | None = field(default=None, compare=False, repr=False)
    takes_floats: bool = field(default=True, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    def __call__(self, *inputs: Operand) -> Value:
        dtype = _common_type(inputs)
        if not is_float(dtype) and self.takes_floats and self.name not in _ALSO_ON_INTEGERS:
            dtype = float_type(dtype)
        working = BYTE if dtype == BOOL else dtype
        operands = tuple([_as_value(x, working) for x in inputs])
        return cast(Value(self, operands, *self.result(*operands)), dtype)

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        if not self.takes_floats and is_float(inputs[0].dtype):
            raise LayerbookError(f"{self.name} needs whole numbers, got {inputs[0].dtype}")
        return broadcast_shapes(*[x.shape for x in inputs]), inputs[0].dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return self.derivative(dy, y, *y.inputs) if self.derivative else [None] * len(y.inputs)


@dataclass(frozen=True)
class CompositeFunction(Function, Composite):
    """A function that is defined by others, and is differentiated by its own `derivative`."""

    body: Callable[..., Value] | None = field(default=None, compare=False, repr=False)

    def definition(self, *inputs: Value) -> Value | None:
        return self.body(*inputs) if self.body else None

    def differentiable(self, *inputs: Value) -> None:
        return None


def _common_type(operands: Sequence[Operand]) -> DType:
    """That of the values among them, widened only if it cannot hold the other operands."""
    if is_float(dtype := promoted(*[x.dtype for x in operands if isinstance(x, Value)])):
        return dtype
    for x in operands:
        if not is_float(dtype) and not isinstance(x, Value | dims.Dim):
            given = np.asarray(x)
            if is_float(given.dtype):
                dtype = float_type(dtype)
            elif dtype == BOOL or not all(holds(dtype, n) for n in given.reshape(-1).tolist()):
                dtype = promoted(dtype, given.dtype)
    return dtype


def _as_value(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return cast(x, dtype)
    is_number = isinstance(x, (int, float, dims.Dim))
    return scalar(x, dtype) if is_number else constant(np.array(x, dtype))


@dataclass(frozen=True)
class Cast(Elementwise):
    """As NumPy's `astype`, but a float past an integer type's range saturates, and NaN gives 0."""

    dtype: DType
    bits: int = 32
    """Below 32, this is how a Half or an Int8 layer takes an operand. An engine may then skip its
    rounding to float16, and may multiply it in any form that is as exact as so many bits."""

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, self.dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [dy]


@dataclass(frozen=True)
class Broadcast(Elementwise):
    shape: Shape

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return broadcast_shapes(inputs[0].shape, self.shape), inputs[0].dtype

    def gradient(self, dy: Value, y: Value) -> Gradients:
        return [dy]


def cast(x: Value, dtype: DType) -> Value:
    """In another type. A float is rounded towards 0, and saturates at an integer type's ends."""
    return x if x.dtype == dtype else Cast(dtype)(x)


def broadcast(x: Value, shape: Shape) -> Value:
    """Repeated along new leading axes, and along axes of length 1."""
    return x if dims.same_shape(x.shape, shape) else Broadcast(shape)(x)


def full(shape: Shape, number: float, dtype: DType) -> Value:
    """An array with one number everywhere."""
    if not isinstance(number, dims.Dim) and not holds(dtype, number):
        raise ShapeError(f"an array of {dtype} cannot be filled with {number}")
    return broadcast(scalar(number, dtype), shape)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """a where the condition is not 0, and b elsewhere."""
    values = [x.dtype for x in (a, b) if isinstance(x, Value)]
    if isinstance(condition, Value) and values:
        dtype = promoted(*values)
        if not (is_float(dtype) and is_float(condition.dtype)) and condition.dtype != dtype:
            condition = cast(condition, BOOL)  # so that its type has no say in the result's
    return _where(condition, a, b)


def truncate_divide(a: Operand, b: Operand) -> Value:
    """a / b rounded towards 0. An integer divided by 0 gives 0."""
    if not is_float(dtype := _common_type([a, b])):
        return _truncate_divide(a, b)
    # Without its remainder, a is a multiple of b, and the quotient is whole but for rounding.
    x, rest = _as_value(a, dtype), fmod(a, b)
    near = where(equal(rest, rest), x - rest, x) / b
    return floor(near) + (near - floor(near) > 0.5)


def _choose(condition: Value, dy: Value) -> Gradients:
    return where(condition, dy, 0), where(condition, 0, dy)


def _power_derivative(dy: Value, y: Value, base: Value, exponent: Value) -> Gradients:
    return (
        where(equal(exponent, 0), 0, dy * exponent * power(base, exponent - 1)),
        where(equal(base, 0), 0, dy * y * log(base)),
    )


add = Function("add", lambda dy, y, a, b: (dy, dy))
subtract = Function("subtract", lambda dy, y, a, b: (dy, -dy))
multiply = Function("multiply", lambda dy, y, a, b: (dy * b, dy * a))
divide = Function("divide", lambda dy, y, a, b: (dy / b, -dy * y / b))
power = Function("power", _power_derivative)
maximum = Function("maximum", lambda dy, y, a, b: _choose(a >= b, dy))
minimum = Function("minimum", lambda dy, y, a, b: _choose(a <= b, dy))
negative = Function("negative", lambda dy, y, x: [-dy])
absolute = Function("absolute", lambda dy, y, x: [dy * sign(x)])
sqrt = Function("sqrt", lambda dy, y, x: [dy * 0.5 / y])
exp = Function("exp", lambda dy, y, x: [dy * y])
expm1 = Function("expm1", lambda dy, y, x: [dy * exp(x)])
log = Function("log", lambda dy, y, x: [dy / x])
log1p = Function("log1p", lambda dy, y, x: [dy / (1 + x)])
sin = Function("sin", lambda dy, y, x: [dy * cos(x)])
cos: Function = Function("cos", lambda dy, y, x: [-dy * sin(x)])
tanh = Function("tanh", lambda dy, y, x: [dy * (1 - y * y)])
erf = Function("erf", lambda dy, y, x: [dy * (2 / math.sqrt(math.pi)) * exp(-x * x)])
_where = Function("where", lambda dy, y, condition, a, b: (None, *_choose(condition, dy)))
fmod: Function = Function("fmod", lambda dy, y, a, b: (dy, -dy * truncate_divide(a, b)))
_truncate_divide = Function("truncate_divide", takes_floats=False)
floor = Function("floor")
less = Function("less")
less_equal = Function("less_equal")
equal = Function("equal")
bitwise_xor = Function("bitwise_xor", takes_floats=False)
right_shift = Function("right_shift", takes_floats=False)

not_equal = CompositeFunction("not_equal", None, lambda a, b: 1 - equal(a, b))
greater = CompositeFunction("greater", None, lambda a, b: less(b, a))
greater_equal = CompositeFunction("greater_equal", None, lambda a, b: less_equal(b, a))
sign: Function = CompositeFunction("sign", None, lambda x: where(x > 0, 1, where(x < 0, -1, x)))


def _nearest_whole(x: Value) -> Value:
    # Floats from `whole` up have no fraction, so adding it rounds one away, with ties to even.
    whole, size = 2.0 ** np.finfo(x.dtype).nmant, abs(x)
    return where(size < whole, sign(x) * ((size + whole) - whole), x)


rint = CompositeFunction("rint", None, _nearest_whole)
