"""An attention takes in the steps that split and join its heads, and then its projections."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from layerbook import dims
from layerbook import layers as L
from layerbook.serialization.building.operators.attention import split_heads, stated_scale
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.paths import wanted_path
from layerbook.serialization.building.patterns.movement import before_product, on_rows
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.patterns.views import Run, View, merged, same_runs, unscaled
from layerbook.serialization.building.values import Variable, is_fixed

_AS_IT_IS = L.ActivationLayer(mode="Identity")  # for `qkv`, until a projection takes its place


class _Heads(NamedTuple):
    """Heads that were split from some columns of rows of tokens."""

    tokens: View  # (..., tokens, all the base's columns)
    heads: int
    columns: range


def _heads(x: Variable) -> _Heads | None:
    view, depth = View.of(x), x.shape[-1]
    if not view.steps or x.ndim < 3 or not is_fixed(width := view.base.shape[-1], depth):
        return None
    if not same_runs(view.axes[-1], [Run(depth, 1)]) or not is_fixed(view.offset):
        return None
    # The heads are the innermost part of the axis before the tokens, which may hold the batch too.
    *batch, last = view.axes[:-2]
    count = 1
    if last and is_fixed(*last[-1]) and last[-1].stride == depth < width:
        last, count = last[:-1], last[-1].size
    batch += [last] if last or not batch else []
    tokens = replace(view, axes=(*batch, view.axes[-2], merged([Run(width, 1)])), offset=0)
    columns = range(view.offset, view.offset + count * depth)
    is_rows = tokens.rebased(view.base, width) is not None
    return _Heads(tokens, count, columns) if is_rows and columns.stop <= width else None


def joined(rewriter: Rewriter, y: Variable) -> Variable | None:
    """An attention on split heads becomes one on (batch, tokens, width)."""
    layer, builder = y.layer, rewriter.builder
    if not isinstance(layer, L.AttentionLayer) or layer.heads or layer.mode != "Separate":
        return None
    (query, factor), others = unscaled(y.inputs[0]), list(y.inputs[3:])
    parts = [part for x in (query, *y.inputs[1:3]) if (part := _heads(x))]
    if len(parts) < 3 or parts[1].heads != parts[2].heads or parts[0].heads % parts[1].heads:
        return None
    batch, heads = parts[0].tokens.shape[:-2], parts[0].heads
    if not all(dims.same_shape(part.tokens.shape[:-2], batch) for part in parts):
        return None
    if not dims.known_equal(prod(y.shape[:-2]), prod(batch) * heads):
        return None
    if not dims.same_shape(y.shape[:-2], (*batch, heads)):  # the heads were merged with the batch
        if layer.mask == "Keys" or y.ndim != len(batch) + 2:
            return None
        for i, x in enumerate(others):
            if x.ndim > 2:
                split = (1, 1) if dims.known_equal(x.shape[-3], 1) else (batch[-1], heads)
                shape = *x.shape[:-3], *split, *x.shape[-2:]
                others[i] = builder.variable(reshaped(builder, x, shape))
    fields: dict[str, Any] = {"heads": heads}
    if parts[1].heads != heads:
        fields["key_heads"] = parts[1].heads
    sources = [_tokens(rewriter, part) for part in parts]
    ends = [end for part in parts for end in (part.columns.start, part.columns.stop)]
    is_packed = ends[0] == 0 and ends[1::2] == [*ends[2::2], sources[0].shape[-1]]
    if is_packed and len(set(sources)) == 1 and len(parts[1].columns) == len(parts[2].columns):
        fields, sources = fields | {"mode": "Self", "qkv": _AS_IT_IS}, sources[:1]
    else:
        sources = [_columns(rewriter, x, part.columns) for x, part in zip(sources, parts)]
        sources[0], more = unscaled(sources[0])
        factor *= more
    scale = (query.shape[-1] ** -0.5 if layer.scale is None else layer.scale) * factor
    fields["scale"] = stated_scale(scale, query.shape[-1])
    builder = rewriter.as_part_of(y)
    result = builder.append(layer.replace(**fields), (*sources, *others), y.dtype)
    return builder.variable(reshaped(builder, split_heads(builder, result, heads), y.shape))


def _tokens(rewriter: Rewriter, heads: _Heads) -> Variable:
    """Where a product made the tokens in another order, its input is reordered instead."""
    view = heads.tokens

    def made() -> Variable:
        layer = on_rows(view.base) if view.recipe() else None
        if layer and (x := before_product(rewriter, view)):
            return rewriter.as_part_of(view.base).add(layer, x)
        return view.made(rewriter.builder)

    return rewriter.once(("tokens", view.base, repr(view.axes)), made)


def _columns(rewriter: Rewriter, x: Variable, columns: range) -> Variable:
    if len(columns) == x.shape[-1]:
        return x
    layer = L.SliceLayer(axis=-1, start=columns.start or None, stop=columns.stop)
    return rewriter.builder.add(layer, x)


def _projection(
    rewriter: Rewriter, x: Variable, y: Variable, beside: Iterable[Any]
) -> L.Layer | None:
    """The layer that makes x, to go inside an attention. Its name is its whole path for now."""
    layer = on_rows(x)
    if layer is None or y.layer is None or layer.precision != y.layer.precision:
        return None
    name = wanted_path(x, rewriter.builder.key_of) or x.module or None
    is_taken = any(isinstance(other, L.Layer) and other.name == name for other in beside)
    return layer.replace(name=None if is_taken else name)  # one node may make several


def with_projections(rewriter: Rewriter, y: Variable) -> Variable | None:
    layer = y.layer
    if not isinstance(layer, L.AttentionLayer) or not layer.heads:
        return None
    names = ["qkv"] if layer.qkv == _AS_IT_IS else ["query", "key", "value"]
    if names[1:] and (layer.mode != "Separate" or any(layer.children())):
        return None
    fields: dict[str, Any] = {}
    inputs = list(y.inputs)
    for i, name in enumerate(names):
        if rewriter.is_single(x := inputs[i]) and (
            projection := _projection(rewriter, x, y, fields.values())
        ):
            fields[name], inputs[i] = projection, x.inputs[0]
    if names[1:] and inputs[1] is inputs[2]:
        fields["mode"] = "Self" if inputs[0] is inputs[1] else "Cross"
        del inputs[1 : 3 if inputs[0] is inputs[1] else 2]
    return rewriter.builder.append(layer.replace(**fields), tuple(inputs), y.dtype)


def with_output(rewriter: Rewriter, y: Variable) -> Variable | None:
    """The product after an attention goes inside it, and any reordering of tokens comes after."""
    if not on_rows(y):
        return None
    view = View.of(y.inputs[0])
    x, layer = view.base, view.base.layer
    if not isinstance(layer, L.AttentionLayer) or not layer.heads or layer.output:
        return None
    projection = _projection(rewriter, y, x, vars(layer).values())
    if not (projection and rewriter.is_single(x, *view.steps) and view.rebased(x, x.shape[-1])):
        return None
    builder = rewriter.as_part_of(x)
    result = builder.append(layer.replace(output=projection), x.inputs, y.dtype)
    rows = view.rebased(result, x.shape[-1])
    assert rows is not None
    return rows.made(builder)
