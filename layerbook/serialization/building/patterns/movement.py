"""Runs of reshapes and transposes that cancel, or that are one layer."""

from math import isqrt
from typing import Any

from layerbook import dims
from layerbook import layers as L
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.patterns.views import View, same_runs
from layerbook.serialization.building.values import Variable, axis_in, is_fixed


def shortest(rewriter: Rewriter, y: Variable) -> Variable | None:
    view = View.of(y)
    if len(view.steps) < 2 or (recipe := view.recipe()) is None:
        return None
    spared = 1  # this step, and those before it that nothing else uses
    while spared < len(view.steps) and rewriter.is_single(view.steps[-1 - spared]):
        spared += 1
    is_brief = all(rewriter.builder.is_brief(run.size) for run in view.runs)
    return view.made(rewriter.builder) if len(recipe) < spared and is_brief else None


def pixel_shuffle(rewriter: Rewriter, y: Variable) -> Variable | None:
    view = View.of(y)
    x = view.base
    if x.ndim != 4 or y.ndim != 4 or not view.steps or not is_fixed(x.shape[1], y.shape[1]):
        return None
    few, many = sorted((x, y), key=lambda each: each.shape[1])
    if not few.shape[1] or (r := isqrt(many.shape[1] // few.shape[1])) < 2:
        return None
    n, c, h, w = many.shape[0], few.shape[1], *many.shape[2:]
    if many.shape[1] != c * r * r or not dims.same_shape(few.shape, (n, c, h * r, w * r)):
        return None
    orders: dict[Any, Any] = {
        "BandsFirst": ((n, c, r, r, h, w), [0, 1, 4, 2, 5, 3]),
        "PixelsFirst": ((n, r, r, c, h, w), [0, 3, 4, 1, 5, 2]),
    }
    for order, (shape, axes) in orders.items():
        if few is x:
            shape, axes = [shape[axis] for axis in axes], [axes.index(i) for i in range(6)]
        parts = View.whole(x).reshaped(shape)
        if parts and same_runs(parts.transposed(axes).runs, view.runs):
            mode: Any = "Unshuffle" if few is x else "Shuffle"
            return rewriter.builder.add(L.PixelShuffleLayer(mode=mode, factor=r, order=order), x)
    return None


def on_rows(x: Variable) -> L.FullyConnectedLayer | None:
    """The layer that makes x, for an input of any rank, if it is a product on the last axis."""
    layer = x.layer
    if not isinstance(layer, L.FullyConnectedLayer):
        return None
    is_pointwise = not isinstance(layer.activation, L.Layer) or not layer.activation.parameters()
    is_on_rows = layer.mode == "LastAxis" or x.inputs[0].ndim == 2
    return layer.replace(mode="LastAxis") if is_on_rows and is_pointwise else None


def before_product(rewriter: Rewriter, view: View) -> Variable | None:
    """For a view of a product's whole rows, the same rearrangement of that product's input."""
    x = view.base.inputs[0]
    if not (rows := view.rebased(x, view.base.shape[-1])):
        return None

    def rearranged() -> Variable:
        y = rows.made(rewriter.builder)
        direct = View.of(y)
        is_shorter = (recipe := direct.recipe()) is not None and len(recipe) < len(direct.steps)
        return direct.made(rewriter.builder) if is_shorter else y

    return rewriter.once((x, repr(rows.axes)), rearranged)


def on_last_axis(rewriter: Rewriter, y: Variable) -> Variable | None:
    """ONNX's Gemm takes matrices, so exporters flatten the tokens before it and restore them."""
    if not isinstance(y.layer, L.ReshapeLayer) or y.ndim < 3:
        return None
    product = y.inputs[0]
    if not (layer := on_rows(product)) or not rewriter.is_single(product):
        return None
    flat = product.inputs[0]
    if not isinstance(flat.layer, L.ReshapeLayer | L.FlattenLayer):
        return None
    x = flat.inputs[0]
    if not dims.same_shape((*x.shape[:-1], layer.outputs), y.shape):
        return None
    return rewriter.as_part_of(product).add(layer, x)


def one_entry(rewriter: Rewriter, y: Variable) -> Variable | None:
    """x[:, 0] arrives as a slice of one entry, and a reshape that drops its axis."""
    if not isinstance(y.layer, L.ReshapeLayer | L.FlattenLayer):
        return None
    match (x := y.inputs[0]).layer:
        case L.SliceLayer(start=int() | None as start, stop=stop, step=1, index=None) as cut:
            axis, index = axis_in(x.ndim, cut.axis), start or 0
            is_dropped = dims.same_shape(y.shape, (*x.shape[:axis], *x.shape[axis + 1 :]))
            if stop == (index + 1 or None) and is_dropped and rewriter.is_single(x):
                return rewriter.builder.add(L.SliceLayer(axis=axis, index=index), *x.inputs)
    return None
