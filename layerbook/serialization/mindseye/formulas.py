"""Functions of one value at a time, with the clamps and special cases that MindsEye gives them."""

import math
from typing import Any

from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.serialization.mindseye.composing import chain, wired
from layerbook.serialization.mindseye.source import Source, is_finite
from layerbook.tensor import Tensor


def function(mode: Any, **fields: Any) -> Layer:
    return L.ActivationLayer(mode=mode, **fields)


def _linear(slope: float, offset: float) -> Layer:
    return function("Linear", slope=slope, offset=offset)


def _constant(number: float) -> tuple[Layer]:
    return (L.ConstantLayer(value=Tensor(float(number))),)


def nonzero(name: str) -> dict[str, Any]:
    """Steps that end in `nonzero`: the named value, with 1 in place of 0."""
    return {"one": _constant(1), "nonzero": (L.SelectLayer(), name, name, "one")}


def _finite(name: str) -> dict[str, Any]:
    """Steps that end in `finite`: whether the named value, less itself, is 0."""
    return {
        "difference": (L.SumLayer(factors=(1, -1)), name, name),
        "zero": _constant(0),
        "finite": (L.BinaryLayer(mode="Equal"), "difference", "zero"),
    }


def relu(source: Source) -> Layer:
    weight = source.tensor("weights", 1).reshape(1)
    plain = weight == 1 and source.flag("isFrozen", False)
    scale = None if plain else L.ScaleLayer(mode="Element", weight=Tensor(weight))
    return chain(scale, function("ReLU"))


def linear(source: Source) -> Layer:
    scale, bias = map(Tensor, source.tensor("weights", 2).reshape(2, 1))
    return wired(
        ["x"],
        scaled=(L.ScaleLayer(mode="Element", weight=scale), "x"),
        shifted=(L.BiasLayer(mode="Element", bias=bias), "scaled"),
        **_finite("shifted"),
        y=(L.SelectLayer(), "finite", "shifted", "zero"),
    )


def sigmoid(source: Source) -> Layer:
    """Past its clip, MindsEye passes back the slope at the clip."""
    balance = _linear(2, -1) if source.flag("balanced") else None
    clip = L.StraightThroughLayer(layer=function("Clip", floor=-20, cap=20))
    return chain(clip, function("Sigmoid"), balance)


def sine(source: Source) -> Layer:
    return chain(function("Sin"), None if source.flag("balanced") else _linear(0.5, 0.5))


def bounded(source: Source) -> Layer:
    cap = source.get("maxValue", "a number", lambda v: is_finite(v) or v in (math.inf, -math.inf))
    return function("Clip", cap=float(cap))


def _log_steps() -> dict[str, Any]:
    return {"size": (function("Abs"), "x"), **nonzero("size"), "log": (function("Log"), "nonzero")}


def log(source: Source) -> Layer:
    return wired(["x"], **_log_steps())


def entropy(source: Source) -> Layer:
    return wired(["x"], **_log_steps(), y=(L.ProductLayer(alpha=-1), "x", "log"))


def binary_entropy(source: Source) -> Layer:
    return wired(
        ["x"],
        log=(function("Log"), "x"),
        first=(L.ProductLayer(), "x", "log"),
        rest=(_linear(-1, 1), "x"),
        log_rest=(function("Log"), "rest"),
        second=(L.ProductLayer(), "rest", "log_rest"),
        y=(L.SumLayer(), "first", "second"),
    )


def gaussian(source: Source) -> Layer:
    deviation = source.number("stddev")
    if not deviation:
        source.refuse("stddev", "cannot be 0")
    return chain(
        _linear(1, -source.number("mean")),
        function("Square", alpha=-0.5 / deviation / deviation),
        function("Clip", floor=-20),
        function("Exp", alpha=1 / (deviation * math.sqrt(2 * math.pi))),
    )


def hyperbolic(source: Source) -> Layer:
    def side(a: float, sign: int) -> Layer:
        if not a:
            source.refuse("weights", "cannot be 0")
        root = function("Square", alpha=a * a), _linear(1, 1), function("Sqrt")
        return chain(*root, _linear(sign / a, -sign))

    above, below = source.tensor("weights", 2).reshape(2).tolist()
    return wired(
        ["x"],
        above=(side(above, 1), "x"),
        below=(side(below, source.whole("negativeMode")), "x"),
        zero=_constant(0),
        negative=(L.BinaryLayer(mode="Less"), "x", "zero"),
        y=(L.SelectLayer(), "negative", "below", "above"),
    )


def power(source: Source) -> Layer:
    raised = function("Power", exponent=source.number("power"))
    if source.number("power") in (0, 2):
        return raised
    return wired(
        ["x"],
        trial=(raised, "x"),
        **_finite("trial"),
        size=(function("Abs"), "x"),
        least=_constant(1e-20),
        tiny=(L.BinaryLayer(mode="Less"), "size", "least"),
        usable=(L.BinaryLayer(mode="Greater"), "finite", "tiny"),
        # Raising only the usable values keeps 0 * inf out of the gradient.
        one=_constant(1),
        base=(L.SelectLayer(), "usable", "x", "one"),
        power=(raised, "base"),
        y=(L.ProductLayer(), "power", "usable"),
    )
