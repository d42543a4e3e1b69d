"""The circular and hyperbolic functions that no engine has as a primitive.

Each is right to a few units in the last place, also near 0 and for the largest floats.
"""

import math
from math import pi

from layerbook.ops.elementwise import (
    CompositeFunction,
    Function,
    cos,
    equal,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from layerbook.ops.graph import DOUBLE, Gradients, Value

_LARGE = 2.0**28  # from here on, x * x + 1 rounds to x * x even in float64


def _angle(y: Value, x: Value) -> Value:
    """The angle is found in the first eighth of a turn, by Taylor's series, and then mirrored."""
    low, high = minimum(abs(y), abs(x)), maximum(abs(y), abs(x))
    slope = where(equal(low, high), low > 0, low / high)  # 0 / 0 is 0 here, and inf / inf is 1
    is_steep = slope > math.tan(pi / 8)
    t = where(is_steep, (slope - 1) / (slope + 1), slope)
    square, terms = t * t, 20 if t.dtype == DOUBLE else 9
    tail = square / (2 * terms + 1)
    for n in range(terms - 1, 0, -1):
        tail = square * (1 / (2 * n + 1) - tail)
    angle = t - t * tail + is_steep * (pi / 4)
    angle = where(abs(y) > abs(x), pi / 2 - angle, angle)
    angle = where(_has_minus_sign(x), pi - angle, angle)
    return where(_has_minus_sign(y), -angle, angle)


def _has_minus_sign(x: Value) -> Value:
    """True of -0 too, whose reciprocal is -inf."""
    return x + 1 / x < 0


def _angle_derivative(dz: Value, z: Value, y: Value, x: Value) -> Gradients:
    # The distance from the origin, without the squares that would overflow.
    distance = y * sin(z) + x * cos(z)
    return dz * (x / distance) / distance, -dz * (y / distance) / distance


def _other_side(x: Value) -> Value:
    """sqrt(1 - x * x), without its cancellation near 1."""
    return sqrt((1 - x) * (1 + x))


def _cosh(x: Value) -> Value:
    root = exp(0.5 * abs(x))  # exp(x) itself would overflow before the result does
    return 0.5 * root * root + 0.5 / root / root


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    usual = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return sign(x) * where(size > _LARGE, log(size) + math.log(2), usual)


def _arccosh(x: Value) -> Value:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


arctan2 = CompositeFunction("arctan2", _angle_derivative, _angle)
arctan = CompositeFunction("arctan", lambda dy, y, x: [dy / (1 + x * x)], lambda x: arctan2(x, 1))
arcsin = CompositeFunction(
    "arcsin", lambda dy, y, x: [dy / _other_side(x)], lambda x: arctan2(x, _other_side(x))
)
arccos = CompositeFunction(
    "arccos", lambda dy, y, x: [-dy / _other_side(x)], lambda x: arctan2(_other_side(x), x)
)
tan = CompositeFunction("tan", lambda dy, y, x: [dy * (1 + y * y)], lambda x: sin(x) / cos(x))
cosh: Function = CompositeFunction("cosh", lambda dy, y, x: [dy * sinh(x)], _cosh)
sinh: Function = CompositeFunction(
    "sinh", lambda dy, y, x: [dy * cosh(x)], lambda x: tanh(x) * cosh(x)
)
arcsinh = CompositeFunction(
    "arcsinh", lambda dy, y, x: [dy / where(abs(x) > _LARGE, abs(x), sqrt(1 + x * x))], _arcsinh
)
arccosh = CompositeFunction(
    "arccosh", lambda dy, y, x: [dy / (sqrt(x - 1) * sqrt(x + 1))], _arccosh
)
arctanh = CompositeFunction(
    "arctanh",
    lambda dy, y, x: [dy / ((1 - x) * (1 + x))],
    lambda x: sign(x) * 0.5 * log1p(2 * abs(x) / (1 - abs(x))),
)
