"""Self-tests: small graphs on which a device must agree with the reference engine."""

from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines import Engine
from layerbook.engines.buffers import channels_last
from layerbook.engines.reference import ReferenceEngine
from layerbook.errors import DeviceError
from layerbook.ops.elementwise import cast
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import FLOAT, HALF, Array, DType, Graph, Value, constant, placeholder
from layerbook.ops.linear import Convolution
from layerbook.ops.movement import transpose
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Bins, Sliding

_PLAIN = np.sin(np.arange(96, dtype=FLOAT)).reshape(2, 2, 4, 6)
# Three channels: one of ties, one with NaN before and after larger elements, and one of -inf.
_AWKWARD = np.stack([_PLAIN[0, 0] > 0, _PLAIN[0, 0], np.full((4, 6), -inf, FLOAT)])[None]
_AWKWARD[0, 1, [0, 1, 3], [0, 1, 4]] = nan
_WINDOWS = Sliding.fit(4, 3, 1, padding=(1, 1)), Sliding.fit(6, 3, 2, padding=(1, 1))
_WHOLE = Sliding.fit(512, 512, 1), Sliding.fit(512, 512, 1)


class Check(NamedTuple):
    op: Callable[[Value], Value]
    elements: Array
    gradient: bool = False


def _convolution(x: Value) -> Value:
    weight = constant(_PLAIN[:, :, :3, :3].astype(HALF))
    return Convolution(_WINDOWS)(x, cast(weight, x.dtype))


# Behaviour that cuDNN's documentation does not specify, so it is tested before use.
OPEN = {
    "maxima": Check(Pool("Max", _WINDOWS), _AWKWARD),
    "band maxima": Check(Pool("Max", (Bins(4, 1), Bins(6, 1))), _AWKWARD),
    "ties": Check(Pool("Max", _WINDOWS), _AWKWARD, gradient=True),
    "sums": Check(Pool("Avg", _WINDOWS), abs(_PLAIN) * 6e4),  # overflows if summed in half
    "long sums": Check(Pool("Avg", _WHOLE), np.broadcast_to(0.1, (1, 2, 512, 512))),
    "spreading": Check(Pool("Sum", _WINDOWS), _PLAIN, gradient=True),
    "convolution": Check(_convolution, _PLAIN, gradient=True),
}


def require(what: str, engine: Engine) -> None:
    if not _agrees(engine, Check(Pool("Avg", _WINDOWS), _PLAIN), FLOAT, False):
        raise DeviceError(f"{what} gave wrong values")


def passes(engine: Engine, kind: str, dtype: DType, last: bool) -> bool:
    """Whether the check `OPEN[kind]` passes in this dtype; `last` selects channels-last."""
    try:
        return _agrees(engine, OPEN[kind], dtype, last)
    except DeviceError:
        return False


def _agrees(engine: Engine, check: Check, dtype: DType, last: bool) -> bool:
    actual, expected = (_results(e, check, dtype, last) for e in (engine, ReferenceEngine()))
    tolerance = 2e-3 if dtype == HALF else 2e-5
    pairs = zip(actual, expected)
    return all(np.allclose(*pair, tolerance, tolerance / 20, equal_nan=True) for pair in pairs)


def _results(engine: Engine, check: Check, dtype: DType, last: bool) -> list[Array]:
    order = channels_last(4) if last else [0, 1, 2, 3]
    elements = check.elements.transpose(order).astype(dtype, "C")
    x = placeholder(elements.shape, dtype)
    images = cast(transpose(x, np.argsort(order).tolist()), np.result_type(dtype, FLOAT))
    graph = Graph((x,), (transpose(cast(check.op(images), dtype), order),))
    if not check.gradient:
        return [to_host(engine.prepare(graph)([elements])[0])]
    graph, backward = differentiate(graph, 1, [x])
    forward = engine.prepare(graph)
    y, *saved = forward([elements])
    dy = np.cos(np.arange(y.size)).astype(dtype).reshape(y.shape)
    return [to_host(y), to_host(engine.prepare(backward, forward)([*saved, dy])[0])]
