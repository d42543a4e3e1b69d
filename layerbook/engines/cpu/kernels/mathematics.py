"""The elementwise primitives on vectors, to within a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from layerbook.engines.cpu import target
from layerbook.engines.cpu.kernels.vectors import (
    Vector,
    branch,
    builder,
    call,
    concatenated,
    every,
    gathered,
    splat,
    split,
    where,
)
from layerbook.ops.graph import DOUBLE, FLOAT, HALF, INDEX, DType
from layerbook.ops.types import BOOL, BYTE, is_float, limits

# ln 2 and pi as high + low, for Cody-Waite range reduction: multiples of the high part are exact.
_PI_HIGH = round(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # sin(fl(pi)) is the rounding error of fl(pi)
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.12194440054690582767878541823e-4
_GELU_REACH = 5.6  # beyond which the tail is lost beside 1 in float32


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.filled(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _integers(x: Vector) -> DType:
    return np.dtype(f"i{x.dtype.itemsize}")


def _clamped(x: Vector, low: float, high: float) -> Vector:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _scaled(y: Vector, n: Vector) -> Vector:
    """y 2^floor(n), for one register of AVX-512."""
    name = f"llvm.x86.avx512.mask.scalef.{'pd' if y.dtype == DOUBLE else 'ps'}.512"
    all_lanes, usual_rounding = ir.IntType(y.lanes)(-1), ir.IntType(32)(4)
    return y.with_value(
        call(name, y.value.type, y.value, n.value, y.value, all_lanes, usual_rounding)
    )


def _fraction(x: Vector) -> Vector:
    """x - floor(x), or 0 for an infinity, for one register of AVX-512."""
    settings = ir.IntType(32)(9), x.value, ir.IntType(x.lanes)(-1), ir.IntType(32)(4)
    return x.with_value(
        call("llvm.x86.avx512.mask.reduce.ps.512", x.value.type, x.value, *settings)
    )


def _exp_parts(x: Vector) -> tuple[Vector, Callable[[Vector], Vector]]:
    """Returns q and a function that multiplies by 2^n, where exp(x) = (1 + q) 2^n."""
    info = np.finfo(x.dtype)
    x = _clamped(x, (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 1) * math.log(2))
    magic = x.filled(1.5 * 2.0**info.nmant)  # adding it rounds to a whole number, in the low bits
    shifted = x * (1 / math.log(2)) + magic
    n = shifted - magic
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = [1 / math.factorial(k) for k in range(2, 14)]
    if x.dtype != DOUBLE:
        series = _fitted(lambda r: sum(c * r**k for k, c in enumerate(series)), -0.35, 0.35, 4)
    q = r * r * _polynomial(r, series) + r

    def scaled(y: Vector) -> Vector:
        if target.AVX512 and y.lanes >= (lanes := target.lanes(y.dtype)):
            return concatenated([*map(_scaled, split(y, lanes), split(n, lanes))])
        whole = shifted.bits_as(_integers(x)) - magic.bits_as(_integers(x))
        for part in whole >> 1, whole - (whole >> 1):  # two steps reach the subnormals and infinity
            y *= ((part + (info.maxexp - 1)) << info.nmant).bits_as(x.dtype)
        return y

    return q, scaled


def exp(x: Vector) -> Vector:
    q, scaled = _exp_parts(x)
    return scaled(q + 1)


def expm1(x: Vector) -> Vector:
    q, scaled = _exp_parts(x)
    return where(abs(x) < 1, scaled(q) + (scaled(x.filled(1)) - 1), scaled(q + 1) - 1)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + (exp(-x) if x.dtype == DOUBLE else _rough_exp2(x * (-1 / math.log(2)))))


def _rough_exp2(x: Vector) -> Vector:
    """2 ** x in float32, to 2e-7, in half the instructions of `exp`. It may stop at 2 ** -125."""
    if target.AVX512 and x.lanes >= (lanes := target.lanes(x.dtype)):
        powers, series = split(x, lanes), [1, *_fitted(lambda f: (2**f - 1) / f, 0, 1, 4)]
        e = _polynomial(concatenated([*map(_fraction, powers)]), series)
        return concatenated([*map(_scaled, split(e, lanes), powers)])
    # The sum's low bits are the exponent field of 2 ** (n - 1), for the whole n nearest to x. The
    # series has the other factor of 2, so that results just short of overflow are finite.
    x, magic = _clamped(x, -125, 128), x.filled(1.5 * 2**23 + 126)
    shifted = x + magic
    series = [2, *_fitted(lambda f: 2 * math.expm1(f * math.log(2)) / f, -0.5, 0.51, 4)]
    power = (shifted.bits_as(INDEX) << 23).bits_as(FLOAT)
    return _polynomial(x - (shifted - magic), series) * power


def gelu(x: Vector) -> Vector:
    """In float32, from the logarithm of the normal distribution's tail: half the work of `erf`."""
    size = abs(x)
    logarithm = _fitted(lambda t: math.log2(math.erfc(t / math.sqrt(2))) / t, 0, _GELU_REACH, 9)
    tail = _rough_exp2(_polynomial(size, logarithm) * size - 1)
    tail = where(size < _GELU_REACH, tail, 0)
    return x * where(x > 0, 1 - tail, tail)


def log(x: Vector) -> Vector:
    """From x = m 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    info, integers = np.finfo(x.dtype), _integers(x)
    subnormal = x < float(info.tiny)
    bits = where(subnormal, x * 2.0**info.nmant, x).bits_as(integers)
    e = (bits - x.filled(math.sqrt(0.5)).bits_as(integers)) >> info.nmant
    m = (bits - (e << info.nmant)).bits_as(x.dtype)
    e = e.cast(np.dtype("int32")).cast(x.dtype) - where(subnormal, x.filled(info.nmant), 0)
    s = (m - 1) / (m + 1)
    terms = 11 if x.dtype == DOUBLE else 5
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])
    y = e * _LN2_HIGH + (e * _LN2_LOW + series)
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), y, edge)


def log1p(x: Vector) -> Vector:
    u = 1 + x  # the factor x / (u - 1) undoes this rounding
    return where(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def tanh(x: Vector) -> Vector:
    t = expm1(-2 * abs(x))
    return (t / (t + 2)).llvm_call("copysign", x)


def _fitted(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """Polynomial coefficients, lowest first, that interpolate a function at Chebyshev nodes."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def erf(x: Vector) -> Vector:
    if x.dtype == DOUBLE:
        lanes = (x.lane(i) for i in range(x.lanes))
        return gathered(
            [lane.with_value(call("erf", lane.value.type, lane.value)) for lane in lanes]
        )
    size = _clamped(abs(x), 0, 4)  # beyond which it is 1 in float32
    near = size * _polynomial(size * size, _fitted(lambda u: math.erf(u**0.5) / u**0.5, 0, 1, 6))
    tail = _fitted(lambda u: math.log(math.erfc(u + 1)), 0, 3, 8)
    return where(size < 1, near, 1 - exp(_polynomial(size - 1, tail))).llvm_call("copysign", x)


def _sine(x: Vector, name: str) -> Vector:
    """Sine or cosine. Float32 reduces to |r| <= pi / 2; float64 and large inputs use libm."""
    if x.dtype == DOUBLE:
        return x.llvm_call(name)

    def near() -> Vector:
        wide, shift = x.cast(DOUBLE), 0.5 if name == "cos" else 0.0
        turns = (wide * (1 / math.pi) + (shift + 0.5)).llvm_call("floor")
        r = wide - (turns - shift) * _PI_HIGH - (turns - shift) * _PI_LOW
        r = where((turns.cast(INDEX) & 1).equals(0), r, -r).cast(x.dtype)
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)]
        return r * (r * r * _polynomial(r * r, series)) + r

    # Select per lane, so that a value's last bit does not depend on its neighbours.
    y, is_near = near(), abs(x) < 2**20
    return branch(every(is_near), lambda: y, lambda: where(is_near, y, x.llvm_call(name)))  # type: ignore[no-any-return]


def power(base: Vector, exponent: Vector) -> Vector:
    """With the special cases of C's pow."""
    size = abs(base)
    y = where(size.equals(1), 1, exp(exponent * log(size)))
    whole = exponent.llvm_call("floor").equals(exponent)
    odd = whole & ~(exponent * 0.5).llvm_call("floor").equals(exponent * 0.5)
    y = where(odd, y.llvm_call("copysign", base), y)
    y = where((base < 0) & (base > -math.inf) & ~whole, math.nan, y)
    return where(exponent.equals(0), 1, y)


def _keeping_nan(a: Vector, y: Vector) -> Vector:
    """where(isnan(a), a, y)."""
    lanes = target.lanes(a.dtype)
    if not a.is_float:
        return y
    if not target.AVX512 or a.lanes < lanes:
        return where(a.is_nan(), a, y)
    # One vfixupimm. LLVM would merge this select with the one that made y, and emit four
    # instructions for the two.
    name = f"llvm.x86.avx512.mask.fixupimm.{'pd' if a.dtype == DOUBLE else 'ps'}.512"
    table = splat(0x11, _integers(a), lanes).value  # for either kind of NaN, take the operand
    settings = table, ir.IntType(32)(0), ir.IntType(lanes)(-1), ir.IntType(32)(4)
    return concatenated(
        [
            part.with_value(call(name, part.value.type, part.value, own.value, *settings))
            for part, own in zip(split(y, lanes), split(a, lanes))
        ]
    )


def maximum(a: Vector, b: Vector) -> Vector:
    return _keeping_nan(b, where(b > a, b, a))  # a NaN in `a` stays, since nothing exceeds it


def minimum(a: Vector, b: Vector) -> Vector:
    return _keeping_nan(b, where(b < a, b, a))


def truncate_divide(a: Vector, b: Vector) -> Vector:
    """Of integers. The processor traps on x / 0 and on the least value / -1, so neither is run."""
    if a.dtype.kind == "u":
        y = a.with_value(builder.get().udiv(a.value, where(b.equals(0), 1, b).value))
    else:
        safe = where(b.equals(0) | b.equals(-1), 1, b)
        y = where(b.equals(-1), -a, a.with_value(builder.get().sdiv(a.value, safe.value)))
    return where(b.equals(0), 0, y)


def fmod(a: Vector, b: Vector) -> Vector:
    if a.is_float:
        return a.with_value(builder.get().frem(a.value, b.value))
    return where(b.equals(0), 0, a - truncate_divide(a, b) * b)


def cast(x: Vector, dtype: DType) -> Vector:
    """The Cast op. A bool is a byte here, as it is in memory."""
    if is_float(dtype) or not (x.is_float or dtype == BOOL):
        return x.cast(dtype)
    x = x.cast(FLOAT) if x.dtype == HALF else x
    if dtype == BOOL:
        return (~x.equals(0)).cast(BYTE)
    least, most = limits(dtype)
    inside = where(x > least, x.cast(dtype), least)
    return where(x.is_nan(), 0, where(x >= most + 1, most, inside))


def _as_number(compare: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: where(compare(a, b), a.filled(1), 0)


def _rounded(instruction: str, on_integers: Callable[..., Vector]) -> Callable[..., Vector]:
    """Arithmetic that LLVM may not contract into an FMA, unlike Vector's own operators.

    An FMA rounds only one of the products in a * b - c * d, so equal products would not give 0.
    """

    def apply(a: Vector, b: Vector) -> Vector:
        if a.dtype.kind != "f":
            return on_integers(a, b)
        return a.with_value(getattr(builder.get(), instruction)(a.value, b.value))

    return apply


PRIMITIVES: dict[str, Callable[..., Vector]] = {
    **{
        f.__name__: f for f in (exp, expm1, sigmoid, log, log1p, tanh, erf, power, maximum, minimum)
    },
    "gelu": gelu,
    "add": _rounded("fadd", operator.add),
    "subtract": _rounded("fsub", operator.sub),
    "multiply": _rounded("fmul", operator.mul),
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": operator.truediv,
    "truncate_divide": truncate_divide,
    "fmod": fmod,
    "negative": operator.neg,
    "absolute": abs,
    "sqrt": lambda x: x.llvm_call("sqrt"),
    "floor": lambda x: x.llvm_call("floor"),
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "less": _as_number(operator.lt),
    "less_equal": _as_number(operator.le),
    "equal": _as_number(Vector.equals),
    "where": lambda condition, a, b: where(condition.equals(0), b, a),
    "bitwise_xor": operator.xor,
    "right_shift": operator.rshift,
}

# Each reduction's identity and combining function.
REDUCTIONS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "Sum": (0.0, operator.add),
    "Product": (1.0, operator.mul),
    "Max": (-math.inf, maximum),
}
