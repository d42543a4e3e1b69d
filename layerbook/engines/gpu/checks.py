"""Small graphs that a device must get right, compared with the reference."""

from collections.abc import Callable
from contextlib import suppress
from math import inf, nan

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines import Engine
from layerbook.engines.reference import ReferenceEngine
from layerbook.errors import DeviceError
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import FLOAT, Array, Graph, Value, constant, placeholder
from layerbook.ops.linear import Convolution
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding

_PLAIN = np.sin(np.arange(96, dtype=FLOAT)).reshape(2, 2, 4, 6)
# A band of ties, one with NaN before and after larger cells, and one of -inf.
_AWKWARD = np.stack([_PLAIN[0, 0] > 0, _PLAIN[0, 0], np.full((4, 6), -inf, FLOAT)])[None]
_AWKWARD[0, 1, [0, 1, 3], [0, 1, 4]] = nan
_WINDOWS = Sliding.fit(4, 3, 1, padding=(1, 1)), Sliding.fit(6, 3, 2, padding=(1, 1))
_WHOLE = Sliding.fit(512, 512, 1), Sliding.fit(512, 512, 1)


def _convolution(x: Value) -> Value:
    return Convolution(_WINDOWS)(x, constant(_PLAIN[:, :, :3, :3].copy()))


# What cuDNN's documents leave open: the op, its input, and whether its gradient is checked too.
_OPEN: dict[str, tuple[Callable[[Value], Value], Array, bool]] = {
    "maxima": (Pool("Max", _WINDOWS), _AWKWARD, False),
    "ties": (Pool("Max", _WINDOWS), _AWKWARD, True),
    "spreading": (Pool("Sum", _WINDOWS), _PLAIN, True),
    "long sums": (Pool("Avg", _WHOLE), np.full((1, 1, 512, 512), 0.1, FLOAT), False),
    "convolution": (_convolution, _PLAIN, True),
}


def require(what: str, engine: Engine) -> None:
    if not _agrees(engine, Pool("Avg", _WINDOWS), _PLAIN, False):
        raise DeviceError(f"{what} gave wrong values")


def doubts(engine: Engine) -> frozenset[str]:
    """The kinds of work that cuDNN fails at, or does otherwise than the reference."""
    passed = set()
    for name, check in _OPEN.items():
        with suppress(DeviceError):
            if _agrees(engine, *check):
                passed.add(name)
    return frozenset(_OPEN.keys() - passed)


def _agrees(engine: Engine, op: Callable[[Value], Value], cells: Array, gradient: bool) -> bool:
    actual, expected = (_results(e, op, cells, gradient) for e in (engine, ReferenceEngine()))
    return all(np.allclose(*pair, 2e-5, 1e-6, equal_nan=True) for pair in zip(actual, expected))


def _results(
    engine: Engine, op: Callable[[Value], Value], cells: Array, gradient: bool
) -> list[Array]:
    x = placeholder(cells.shape, FLOAT)
    graph = Graph((x,), (op(x),))
    if not gradient:
        return [to_host(engine.prepare(graph)([cells])[0])]
    graph, backward = differentiate(graph, 1, [x])
    forward = engine.prepare(graph)
    y, *saved = forward([cells])
    dy = np.cos(np.arange(y.size, dtype=FLOAT)).reshape(y.shape)
    return [to_host(y), to_host(engine.prepare(backward, forward)([*saved, dy])[0])]
