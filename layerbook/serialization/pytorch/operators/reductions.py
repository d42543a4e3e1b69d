"""Reductions along axes."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook.ops.graph import DType
from layerbook.ops.types import BOOL
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS, ordering
from layerbook.serialization.building.operators.movement import reshaped, squeezed, unsqueezed
from layerbook.serialization.building.values import Operand, Variable
from layerbook.serialization.pytorch.operators import elementwise
from layerbook.serialization.pytorch.operators.movement import section
from layerbook.serialization.pytorch.operators.table import aten, typed, vector


def _axes(x: Operand, given: Any) -> list[int]:
    """None, and no axes, both mean all."""
    return (
        [] if not x.ndim else np.ravel([] if given is None else given).tolist() or [*range(x.ndim)]
    )


def reduced(
    name: str, builder: Builder, x: Operand, axes: Any = None, keep: bool = False, *, out: DType
) -> Any:
    x = builder.variable(typed(builder, x, out))
    return OPERATORS[f"Reduce{name}"](builder, x, axes=_axes(x, axes), keepdims=int(keep))


for _name, _ours in {
    "sum": "Sum", "mean": "Mean", "prod": "Prod", "amax max.default": "Max",
    "amin min.default": "Min", "logsumexp": "LogSumExp",
}.items():  # fmt: skip
    aten(_name)(partial(reduced, _ours))


@aten("aminmax")
def bounds(builder: Builder, x: Operand, *, dim: int | None, keepdim: bool) -> list[Operand]:
    return [reduced(side, builder, x, dim, keepdim, out=x.dtype) for side in ("Min", "Max")]


def _quantified(name: str, builder: Builder, x: Operand, *where: Any) -> Any:
    return reduced(name, builder, x, *where, out=BOOL)


aten("any")(partial(_quantified, "Max"))
aten("all")(partial(_quantified, "Min"))


@aten("var.correction")
def variance(
    builder: Builder, x: Operand, axes: Any, *, correction: Any = None, keepdim: bool = False
) -> Operand:
    mean = reduced("Mean", builder, x, axes, True, out=x.dtype)
    centred = elementwise.subtract(builder, x, mean, out=x.dtype)
    squares = elementwise.power(builder, centred, 2, out=x.dtype)
    if correction == 0:
        return reduced("Mean", builder, squares, axes, keepdim, out=x.dtype)  # type: ignore[no-any-return]
    count = prod(x.shape[axis] for axis in _axes(x, axes))
    lost = 1 if correction is None else correction
    freedom = dims.maximum(count - (int(lost) if lost == int(lost) else lost), 0)
    total = reduced("Sum", builder, squares, axes, keepdim, out=x.dtype)
    return elementwise.divide(builder, total, freedom, out=x.dtype)


@aten("var_mean.correction")
def moments(builder: Builder, x: Operand, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    spread = variance(builder, x, axes, correction=correction, keepdim=keepdim)
    return [spread, reduced("Mean", builder, x, axes, keepdim, out=x.dtype)]


@aten("linalg_vector_norm")
def norm(builder: Builder, x: Operand, order: float, *where: Any, out: DType) -> Any:
    if order in (1, 2):
        return reduced(f"L{order:.0f}", builder, x, *where, out=out)
    if order == 0:
        return reduced("Sum", builder, elementwise.differs(builder, x, 0), *where, out=out)
    sizes = OPERATORS["Abs"](builder, typed(builder, x, out))
    if abs(order) == inf:
        return reduced("Max" if order > 0 else "Min", builder, sizes, *where, out=out)
    powers = elementwise.power(builder, sizes, order, out=out)
    total = reduced("Sum", builder, powers, *where, out=out)
    return elementwise.power(builder, total, 1 / order, out=out)


@aten("cdist _cdist_forward")
def distances(builder: Builder, a: Operand, b: Operand, order: float, _: Any, *, out: DType) -> Any:
    rows, columns = unsqueezed(builder, a, [-2]), unsqueezed(builder, b, [-3])
    return norm(builder, elementwise.subtract(builder, rows, columns, out=out), order, -1, out=out)


def _argmax(mode: Any, builder: Builder, x: Operand, axis: int | None, keep: bool) -> Operand:
    if axis is not None and x.ndim:
        return ordering.argmax(mode, builder, builder.variable(x), axis=axis, keepdims=keep)
    y = _argmax(mode, builder, reshaped(builder, x, [prod(x.shape)]), 0, False)
    return reshaped(builder, y, [1] * (x.ndim * keep))


def _extreme(mode: str, builder: Builder, x: Operand, axis: int, keep: bool) -> list[Operand]:
    return [
        reduced(mode, builder, x, axis, keep, out=x.dtype),
        _argmax(mode, builder, x, axis, keep),
    ]


for _name in "Max", "Min":
    aten(f"arg{_name.lower()}")(partial(_argmax, _name))
    aten(f"{_name.lower()}.dim")(partial(_extreme, _name))


@aten("topk")
def top_k(builder: Builder, x: Variable, k: Any, axis: int, largest: bool, *_: Any) -> Any:
    return ordering.top_k(builder, x, vector([k]), axis=axis, largest=largest)


@aten("sort.default")
def sort(builder: Builder, x: Variable, axis: int, descending: bool) -> Any:
    return top_k(builder, x, x.shape[axis], axis, descending)


@aten("sort.stable")
def stable_sort(builder: Builder, x: Variable, *, dim: int, descending: bool) -> Any:
    return sort(builder, x, dim, descending)


@aten("kthvalue.default")
def ranked(builder: Builder, x: Variable, k: Any, axis: int, keep: bool) -> list[Operand]:
    last = [section(builder, y, axis, -1, None) for y in top_k(builder, x, k, axis, False)]
    return last if keep else [squeezed(builder, y, [axis]) for y in last]


@aten("median.dim")
def median(builder: Builder, x: Variable, axis: int, keep: bool) -> list[Operand]:
    """The lower of two middle values, or the first NaN."""
    middle = ranked(builder, x, (x.shape[axis] + 1) // 2, axis, keep)
    highest = _extreme("Max", builder, x, axis, keep)
    is_nan = elementwise.differs(builder, highest[0], highest[0])
    return [elementwise.where(builder, is_nan, a, b, out=b.dtype) for a, b in zip(highest, middle)]


def _running(name: str, builder: Builder, x: Operand, axis: int, *, out: DType) -> Any:
    x = typed(builder, x, out)
    return OPERATORS[name](builder, x, np.array(axis)) if x.ndim else x


aten("cumsum.default")(partial(_running, "CumSum"))
aten("cumprod.default")(partial(_running, "CumProd"))
