"""Convolution and pooling, as ONNX's own operators where they fit and else cell by cell."""

import functools
from collections.abc import Iterator, Sequence
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.errors import ShapeError
from layerbook.ops.graph import DOUBLE, FLOAT, Array, DType
from layerbook.ops.indexing import Gather, Scatter
from layerbook.ops.linear import Convolution, TransposedConvolution
from layerbook.ops.pooling import SCALED_MODES, ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.unfolding import Unfold
from layerbook.ops.windows import AxisPadding, Sliding, Windows, split
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.vocabulary import SAME
from layerbook.serialization.onnx.writing.primitives import reduced, require_float, sliced
from layerbook.serialization.onnx.writing.writer import (
    Length,
    NeedsFixedSize,
    Wire,
    Writer,
    at_least,
    writes,
)


class Rule(NamedTuple):
    """How regular windows lie on an axis of any length."""

    first: Sliding  # in the first probe
    padding: AxisPadding
    ceil: bool

    @property
    def reach(self) -> tuple[int, int]:
        """The padding that gives the same windows without `ceil`."""
        size = self.first
        after = min(size.after + size.stride - 1, size.span - 1) if self.ceil else size.after
        return size.before, after


def _rules(w: Writer, by_probe: Sequence[tuple[Sliding, ...]]) -> list[Rule]:
    # Where the probes that a model accepts cannot tell two rules apart, the layer's fields do.
    layer = w.tree.layers.get(w.path)
    hint, ceil = getattr(layer, "padding", None), getattr(layer, "ceil", False) is True
    rules = []
    for axes in zip(*by_probe):
        first = axes[0]
        size, stride, dilation = w.agreed([(a.size, a.stride, a.dilation) for a in axes])
        free = stride > 1 and not the_same([a.length for a in axes])
        paddings: list[Any] = [(first.before, first.after), *SAME]
        paddings.sort(key=lambda padding: not (free and padding == hint))
        for padding, rounding in product(paddings, (free and ceil, not (free and ceil))):
            placement = size, stride, dilation, padding, rounding, first.count_padding
            if all(_gives(axis, placement) for axis in axes):
                rules.append(Rule(first, padding, rounding))
                break
        else:
            raise NeedsFixedSize(w.where)
    return rules


def _gives(axis: Sliding, placement: tuple[Any, ...]) -> bool:
    try:
        return Sliding.fit(axis.length, *placement) == axis
    except ShapeError:
        return False


def _geometry(rules: Sequence[Rule]) -> dict[str, Any]:
    axes = [rule.first for rule in rules]
    return {
        "kernel_shape": [axis.size for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [a.dilation for a in axes] if any(a.dilation > 1 for a in axes) else None,
    }


def flat(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    """ONNX lists all the amounts before, then all those after."""
    return [pair[side] for side in (0, 1) for pair in pairs]


def _padding(rules: Sequence[Rule]) -> dict[str, Any] | None:
    """The attribute that pads as these rules do, if there is one that runtimes agree on."""
    words = {rule.padding for rule in rules if isinstance(rule.padding, str)}
    if not words:
        return {"pads": flat([rule.reach for rule in rules])}
    word = words.pop()
    for first, padding, ceil in rules:
        implied = first.stride == 1 and padding == split(first.span - 1, word)
        if (
            not (padding == word or implied)
            or ceil
            or first.dilation > 1
            or first.size < first.stride
        ):
            return None
    return {"auto_pad": SAME[word]}


def padded(w: Writer, x: Wire, name: str, pairs: dict[int, Any], fill: float | str) -> str:
    """`name`, which has x's rank and type, padded on some axes with a number or by a mode."""
    if all(tuple(pair) == (0, 0) for pair in pairs.values()):
        return name
    # Pad could take just these axes, but ONNX Runtime then moves transposes past it wrongly.
    pads = w.vector(flat([pairs.get(axis, (0, 0)) for axis in range(x.ndim)]))
    if isinstance(fill, str):
        return w.node("Pad", name, pads, mode=fill)
    return w.node("Pad", name, pads, w.constant(fill, x.dtype))


def same_padding(length: Length | int, span: int, stride: int) -> Any:
    """The cells to add in all, for ceil(length / stride) windows to fit."""
    return at_least(-length % stride + (span - stride), 0)


def _margins(w: Writer, x: Wire, rules: dict[int, Rule]) -> dict[int, Any]:
    """The padding of each axis after which the windows need no more."""
    return {
        axis: split(
            same_padding(w.length(x, axis), rule.first.span, rule.first.stride), rule.padding
        )
        if isinstance(rule.padding, str)
        else rule.reach
        for axis, rule in rules.items()
    }


def _taps(w: Writer, name: str, axis: int, windows: Sliding) -> list[str]:
    """For each cell of the window, what it meets along one axis."""
    starts = range(0, windows.span, windows.dilation)
    if windows.span == windows.stride == 1:
        return [name]
    return [sliced(w, name, axis, s, s + 1 - windows.span or None, windows.stride) for s in starts]


# Convolution


@writes(Convolution)
def convolution(w: Writer, y: Wire, x: Wire, weight: Wire) -> str:
    rules, groups = _rules(w, [op.windows for op in y.ops]), w.agreed([op.groups for op in y.ops])
    padding = _padding(rules) if y.dtype == FLOAT else None
    margins = {} if padding else _margins(w, x, dict(enumerate(rules, 2)))
    data = padded(w, x, w.name(x), margins, 0)
    if y.dtype == DOUBLE and weight.constant:
        return _as_products(w, data, weight.array(), rules, groups)
    require_float(w, y, "Conv")
    return w.node("Conv", data, weight, group=groups, **_geometry(rules), **padding or {})


def _as_products(w: Writer, name: str, weight: Array, rules: list[Rule], groups: int) -> str:
    """ONNX Runtime has no Conv in double precision, but it has MatMul."""
    rank, bands, results = weight.ndim, weight.shape[1], []
    last = w.node("Transpose", name, perm=[0, *range(2, rank), 1])
    for group, filters in enumerate(np.split(weight, groups)):
        cells = [sliced(w, last, -1, group * bands, (group + 1) * bands) if groups > 1 else last]
        for axis, rule in enumerate(rules, 1):
            cells = [tap for each in cells for tap in _taps(w, each, axis, rule.first)]
        matrix = np.moveaxis(filters, (0, 1), (-1, -2)).reshape(-1, len(filters))
        patches = w.node("Concat", *cells, axis=-1)
        results.append(w.node("MatMul", patches, w.constant(matrix, DOUBLE)))
    joined = w.node("Concat", *results, axis=-1) if groups > 1 else results[0]
    return w.node("Transpose", joined, perm=[0, rank - 1, *range(1, rank - 1)])


@writes(TransposedConvolution)
def transposed_convolution(w: Writer, y: Wire, x: Wire, weight: Wire) -> str:
    require_float(w, y, "ConvTranspose")

    def ends(axis: Sliding) -> tuple[int, int, int]:
        """The padding before and after, and the output padding."""
        after = (axis.count - 1) * axis.stride + axis.span - axis.before - axis.length
        return axis.before, max(after, 0), max(-after, 0)

    found = w.agreed([[ends(axis) for axis in op.forward.windows] for op in y.ops])
    rules = [Rule(axis, (0, 0), False) for axis in y.op.forward.windows]
    extra = [each[2] for each in found]
    if any(cells >= rule.first.stride for cells, rule in zip(extra, rules)):
        raise w.refusal("its output_padding must be less than its stride")
    placement = {"pads": flat(found), "output_padding": extra, **_geometry(rules)}
    return w.node("ConvTranspose", x, weight, group=y.op.forward.groups, **placement)


# Pooling


@writes(Pool)
def pool(w: Writer, y: Wire, x: Wire) -> str:
    mode, whole = w.agreed([op.mode for op in y.ops]), all(op.whole for op in y.ops)
    if whole and mode == "Max" and y.dtype == FLOAT:
        return w.node("GlobalMaxPool", x)
    if whole and mode in ("Max", "Sum", "Avg"):
        return reduced(w, x, mode, tuple(range(2, x.ndim)))
    if whole or mode in SCALED_MODES:
        return w.lowered([op.definition(*each.inputs) for op, each in zip(y.ops, y.values)])
    by_probe = [op.windows for op in y.ops]
    regular = all(isinstance(axis, Sliding) for axis in by_probe[0])
    if regular and (name := _pool_operator(w, x, mode, _rules(w, by_probe))):
        return name
    pooled = _by_cells(w, x, w.name(x), mode, by_probe)
    return w.node("Div", pooled, _divisors(w, x, by_probe)) if mode == "Avg" else pooled


@writes(Unfold)
def unfold(w: Writer, y: Wire, x: Wire) -> str:
    axis, (rule,) = y.op.axis, _rules(w, [(op.windows,) for op in y.ops])
    name = padded(w, x, w.name(x), _margins(w, x, {axis: rule}), 0)
    column = w.node("Unsqueeze", name, w.constant([axis + 1]))
    return w.node("Concat", *_taps(w, column, axis, rule.first), axis=axis + 1)


def _pool_operator(w: Writer, x: Wire, mode: str, rules: list[Rule]) -> str | None:
    counted = rules[0].first.count_padding
    padding = _padding(rules)
    if padding is None or mode == "MaxAbs" or (x.dtype == DOUBLE and mode != "Max"):
        return None
    if any(rule.ceil for rule in rules) and mode != "Sum":
        # Runtimes differ on whether a window may start past the data, so leave none that could.
        unclear = any(rule.first.after + rule.first.stride > rule.first.span for rule in rules)
        if not unclear and all(rule.ceil or rule.first.stride == 1 for rule in rules):
            pads = flat([(rule.first.before, rule.first.after) for rule in rules])
            padding = {"pads": pads, "ceil_mode": 1}
        elif counted:
            return None
    if any(n >= rule.first.size for n, rule in zip(padding.get("pads", ()), rules * 2)):
        return None  # ONNX Runtime refuses that
    if mode == "Max":
        return w.node("MaxPool", x, **_geometry(rules), **padding)
    counting = int(counted or mode == "Sum")
    mean = w.node("AveragePool", x, count_include_pad=counting, **_geometry(rules), **padding)
    cells = prod(rule.first.size for rule in rules)
    return mean if mode == "Avg" else w.node("Mul", mean, w.constant(cells, x.dtype))


def _by_cells(w: Writer, x: Wire, name: str, mode: str, by_probe: list[tuple[Any, ...]]) -> str:
    """Pool one axis at a time, from the last, so that of equal values the first in a row wins."""
    fill = -inf if mode == "Max" else 0
    for axis, windows in reversed(list(enumerate(zip(*by_probe), 2))):
        if isinstance(windows[0], Sliding):
            (rule,) = _rules(w, [(each,) for each in windows])
            cells = _taps(
                w, padded(w, x, name, _margins(w, x, {axis: rule}), fill), axis, rule.first
            )
        else:
            cells = list(_gathered(w, name, axis, x, w.agreed(windows), fill))
        if mode == "MaxAbs":
            name = functools.reduce(functools.partial(_larger, w), cells)
        else:
            name = functools.reduce(functools.partial(w.node, "Max" if fill else "Add"), cells)
    return name


def _larger(w: Writer, a: str, b: str) -> str:
    return w.node("Where", w.node("Greater", w.node("Abs", b), w.node("Abs", a)), b, a)


def _gathered(
    w: Writer, name: str, axis: int, x: Wire, windows: Windows, fill: float
) -> Iterator[str]:
    """For each t, cell t of every window, weighted."""

    def table(values: Array, dtype: DType | type) -> str:
        return w.constant(values.reshape(-1, *[1] * (x.ndim - 1 - axis)), dtype)

    first, cells, step, weights = windows.runs()
    for t in range(max(cells.max(), 1)):
        real = t < cells
        tap = w.node("Gather", name, w.constant(np.where(real, first + t * step, 0)), axis=axis)
        if weights is not None:
            tap = w.node("Mul", tap, table(weights[:, t], x.dtype))
        yield (
            tap
            if real.all()
            else w.node("Where", table(real, bool), tap, w.constant(fill, x.dtype))
        )


def _divisors(w: Writer, x: Wire, by_probe: list[tuple[Any, ...]]) -> str:
    distinct = [[np.unique(axis.divisors()).tolist() for axis in each] for each in by_probe]
    if the_same(distinct) and all(len(values) == 1 for values in distinct[0]):
        return w.constant(np.prod(distinct[0]), x.dtype)
    if the_same(by_probe):
        table = functools.reduce(np.multiply.outer, (axis.divisors() for axis in by_probe[0]))
        return w.constant(table, x.dtype)
    if any(getattr(axis, "count_padding", False) for axis in by_probe[0]):
        raise NeedsFixedSize(w.where)
    return _by_cells(w, x, w.node("Pow", x, w.constant(0, x.dtype)), "Sum", by_probe)


# Moving picked cells. A pick has no rule of its own, as ONNX numbers cells in another way.


@writes(Scatter)
def scatter(w: Writer, y: Wire, x: Wire, positions: Wire) -> str:
    require_float(w, y, "MaxUnpool")
    if not isinstance(positions.op, ArgPool) or positions.op.mode != "Max":
        raise w.refusal("it can put values back only where a maximum came from")
    (source,), rules = positions.inputs, _rules(w, [op.windows for op in positions.ops])
    overlap = any(rule.first.stride < rule.first.span for rule in rules)
    pooled = _pool_operator(w, source, "Max", rules)
    if pooled is None or overlap > y.op.overwrite:
        raise w.refusal("it has no operator that puts values back from such windows")
    geometry = _geometry(rules) | {"dilations": None}
    return w.node(
        "MaxUnpool", x, w.nodes.second_output(pooled), w.node("Shape", source), **geometry
    )


@writes(Gather)
def gather(w: Writer, y: Wire, x: Wire, positions: Wire) -> str:
    if not isinstance(positions.op, ArgPoolInRegions) or positions.inputs[0] is not x:
        raise w.refusal("it has no operator that takes picked cells")
    _, bands, height, width = (w.agreed(x.lengths(a)) if a else 0 for a in range(4))
    starts = positions.inputs[1:]
    if not all(each.constant for each in starts):
        raise NeedsFixedSize(w.where)
    rows, columns = (each.array()[0].astype(np.int64) for each in starts)
    corners = (np.arange(bands)[:, None] * height + rows)[..., None] * width + columns[:, None]
    cells, places = w.node("Flatten", x), np.ndindex(positions.op.size)
    taps = [w.node("Gather", cells, w.constant(corners + i * width + j), axis=1) for i, j in places]
    return w.node("Max", *taps)
