"""Rotary positions, and keys that are repeated for groups of heads, as Llama's code has them."""

from typing import Any

from layerbook import dims
from layerbook import layers as L
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.patterns.views import View, same_runs
from layerbook.serialization.building.values import Variable, axis_in, is_fixed


def _joins_last_axis(x: Variable) -> bool:
    is_pair = isinstance(x.layer, L.ConcatLayer) and len(x.inputs) == 2
    return is_pair and axis_in(x.ndim, x.layer.axis) == x.ndim - 1  # type: ignore[union-attr]


def _columns(part: Variable, x: Variable) -> range | None:
    """Which elements of x's last axis a part is."""
    cut: Any = part.layer
    if not isinstance(part.layer, L.SliceLayer) or part.inputs != (x,) or part.ndim != x.ndim:
        return None
    is_plain = not isinstance(cut.start, str) and not isinstance(cut.stop, str)
    is_last = axis_in(x.ndim, cut.axis) == x.ndim - 1
    return range(x.shape[-1])[cut.start : cut.stop : cut.step] if is_plain and is_last else None


def _has_equal_halves(x: Variable) -> bool:
    """Whether the last axis holds the same values twice."""
    while x.inputs and x.ndim and dims.same_shape(x.shape[-1:], x.inputs[0].shape[-1:]):
        is_pointwise = isinstance(x.layer, L.ActivationLayer) and x.layer.mode != "PReLU"
        if not is_pointwise and not isinstance(x.layer, L.ReshapeLayer | L.CastLayer):
            break
        x = x.inputs[0]
    return _joins_last_axis(x) and x.inputs[0] is x.inputs[1]


def rotation(rewriter: Rewriter, y: Variable) -> Variable | None:
    """x * cos + concat(-x2, x1) * sin, where x1 and x2 are the halves of x."""
    if y.layer != L.SumLayer() or [x.layer for x in y.inputs] != [L.ProductLayer()] * 2:
        return None
    if any(len(x.inputs) != 2 for x in y.inputs) or not y.ndim or not is_fixed(y.shape[-1]):
        return None
    (x, cos), (turned, sin) = (term.inputs for term in y.inputs)
    if not dims.same_shape(x.shape, y.shape):
        return None
    if not (_joins_last_axis(turned) and _has_equal_halves(cos) and _has_equal_halves(sin)):
        return None
    (negative, first), width = turned.inputs, y.shape[-1]
    if negative.layer != L.ActivationLayer(mode="Negative"):
        return None
    if not all(dims.known_equal(each.shape[-1], width) for each in (x, cos, sin)):
        return None
    halves = _columns(first, x), _columns(negative.inputs[0], x)
    if halves != (range(width // 2), range(width // 2, width)):
        return None

    def half(table: Variable) -> Variable:
        layer = L.SliceLayer(axis=-1, stop=width // 2)
        return rewriter.once(("half", table), lambda: rewriter.as_part_of(table).add(layer, table))

    tables = half(cos), half(sin)
    return rewriter.as_part_of(y).add(L.RotaryLayer(), x, *tables)


def _unrepeated(builder: Builder, x: Variable) -> Variable | None:
    """What x is, before each of its heads was repeated."""
    view = View.of(x)
    copies = view.base
    if not isinstance(copies.layer, L.BroadcastLayer) or (x.ndim, copies.ndim) != (4, 5):
        return None
    spread, (batch, heads, times, *rest) = copies.inputs[0], copies.shape
    fits = (
        is_fixed(heads, times)
        and same_runs(view.runs, View.whole(copies).runs)
        and dims.same_shape(spread.shape, (batch, heads, 1, *rest))
        and dims.same_shape(x.shape, (batch, heads * times, *rest))
    )
    return builder.variable(reshaped(builder, spread, (batch, heads, *rest))) if fits else None


def grouped_heads(rewriter: Rewriter, y: Variable) -> Variable | None:
    """An attention shares keys and values among its heads itself, with no copies."""
    if not isinstance(y.layer, L.AttentionLayer) or y.layer.heads or y.layer.mode != "Separate":
        return None
    query, key, value = y.inputs[0], *(_unrepeated(rewriter.builder, x) for x in y.inputs[1:3])
    if not (key and value and dims.same_shape(key.shape[:2], value.shape[:2])):
        return None
    if not dims.same_shape(query.shape[:2], y.inputs[1].shape[:2]):
        return None
    return rewriter.builder.append(y.layer, (query, key, value, *y.inputs[3:]), y.dtype)
