"""The simplest form of an attention's mask and bias, which is also the smallest in memory."""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.ops.graph import Shape
from layerbook.ops.types import BOOL
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.building.patterns.positions import margin
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.values import Variable, number

SWAMPING = -1e30  # added to any score, a number below this leaves only itself


def unbroadcast(x: Variable) -> Variable:
    while isinstance(x.layer, L.BroadcastLayer):
        x = x.inputs[0]
    return x


def single_number(x: Variable) -> float | None:
    """The number that x is throughout, if any."""
    if not isinstance(layer := unbroadcast(x).layer, L.ConstantLayer) or not layer.value.array.size:
        return None
    first = layer.value.array.flat[0]
    return number(first) if (layer.value.array == first).all() else None


def negated(builder: Builder, x: Variable) -> Variable:
    if x.layer == L.LogicLayer(mode="Not") and x.inputs[0].dtype == BOOL:
        return x.inputs[0]
    return builder.add(L.LogicLayer(mode="Not"), x, dtype=BOOL)


def plain_mask(rewriter: Rewriter, y: Variable) -> Variable | None:
    layer, builder = y.layer, rewriter.builder
    if not isinstance(layer, L.AttentionLayer) or layer.mode != "Separate" or layer.heads:
        return None
    sequences = y.inputs[:3]
    if layer.mask == "Keys" or not dims.same_shape(sequences[0].shape[:-2], y.shape[:-2]):
        return None  # then it is the mask that has the whole batch
    mask, fill = y.inputs[3] if layer.mask else None, layer.masked_score
    bias = unbroadcast(y.inputs[-1]) if layer.bias else None
    if bias and not mask and (found := _as_mask(rewriter, bias)):
        (mask, fill), bias = found, None
    if bias and single_number(bias) == 0:
        bias = None
    fields: dict[str, Any] = {"bias": bias is not None, "mask": None, "masked_score": -inf}
    if mask:
        scores = *y.shape[:-1], sequences[1].shape[-2]
        terms = [x for x in _terms(mask) if not _is_always_true(builder, x, scores)]
        others = [x for x in terms if not _is_causal(builder, x, scores)]
        # With a finite fill, a query attends to later keys too if all its own are masked, which a
        # bias can do as well.
        is_only_mask = fill < SWAMPING and not (others or bias)
        if len(others) < len(terms) and (fill == -inf or is_only_mask):
            fields["causal"], terms = True, others
        mask = None if not terms else unbroadcast(mask) if terms[1:] else terms[0]
        if mask:
            by_key = _by_key(mask, scores)
            fields |= {"mask": "Keys" if by_key else "Pairs", "masked_score": fill}
            mask = by_key or mask
    inputs = *sequences, *filter(None, (mask, bias))
    return builder.append(layer.replace(**fields), inputs, y.dtype)


def _as_mask(rewriter: Rewriter, bias: Variable) -> tuple[Variable, float] | None:
    """The mask and the masked score that a bias of 0 and a vast negative number stands for."""
    builder = rewriter.builder
    if isinstance(bias.layer, L.ReshapeLayer):
        source = bias.inputs[0]
        found = None if isinstance(source.layer, L.ReshapeLayer) else _as_mask(rewriter, source)
        if found and dims.same_shape(found[0].shape, source.shape):
            mask = partial(reshaped, builder, found[0], bias.shape)
            return rewriter.once(("mask", bias), lambda: builder.variable(mask())), found[1]
    elif isinstance(bias.layer, L.ConstantLayer) and (values := bias.layer.value.array).size:
        if (fill := number(values.min())) < SWAMPING and np.isin(values, (0, values.min())).all():
            return rewriter.once(("mask", bias), lambda: builder.variable(values == 0)), fill
    elif isinstance(bias.layer, L.SelectLayer) and (condition := bias.inputs[0]).dtype == BOOL:
        a, b = map(single_number, bias.inputs[1:])
        if a == 0 and b and b < SWAMPING:
            return condition, b
        if b == 0 and a and a < SWAMPING:
            return rewriter.once(("mask", bias), lambda: negated(builder, condition)), a
    return None


def _terms(mask: Variable, depth: int = 6) -> Iterator[Variable]:
    """The masks that are all true just where this one is."""
    mask = unbroadcast(mask)
    if depth and isinstance(mask.layer, L.LogicLayer) and mask.layer.mode == "And":
        for x in mask.inputs:
            yield from _terms(x, depth - 1)
    else:
        yield mask


def _is_always_true(builder: Builder, mask: Variable, scores: Shape) -> bool:
    found = margin(builder, mask, scores)
    is_rising = found and all(dims.known_at_least(n, 0) for n in (found.first, *found.steps))
    return bool(is_rising or single_number(mask))


def _is_causal(builder: Builder, mask: Variable, scores: Shape) -> bool:
    if found := margin(builder, mask, scores):
        return dims.same_shape((found.first, *found.steps), (*[0] * (len(scores) - 1), 1, -1))
    if not dims.same_shape(mask.shape[-2:], scores[-2:]):
        return False
    if isinstance(mask.layer, L.ConstantLayer):
        return bool(((mask.layer.value.array != 0) == np.tri(mask.shape[-2], mask.shape[-1])).all())
    return _is_triangle(mask)


def _is_triangle(x: Variable) -> bool:
    """Whether x is nonzero just on and below its diagonal, by way of `tril` or `triu`."""
    is_inverted = False
    while True:
        match x.layer, x.inputs:
            case L.TriangleLayer(mode=mode, diagonal=diagonal), [ones]:
                wanted = ("Upper", 1) if is_inverted else ("Lower", 0)
                return (mode, diagonal) == wanted and bool(single_number(ones))
            case L.LogicLayer(mode="Not"), [source]:
                is_inverted = not is_inverted
            case L.ComparisonLayer(mode="Equal"), [source, zero] if single_number(zero) == 0:
                is_inverted = not is_inverted
            case L.CastLayer(dtype="bool") | L.ReshapeLayer(), [source, *_]:
                pass
            case _:
                return False
        if not dims.same_shape(source.shape[-2:], x.shape[-2:]):
            return False
        x = source


def _by_key(mask: Variable, scores: Shape) -> Variable | None:
    """The matrix of shape (batch, keys) that a mask is a reshape of."""
    spread = scores[0], *[1] * (len(scores) - 2), scores[-1]
    if len(scores) < 3 or not dims.same_shape(mask.shape, spread):
        return None
    found = None
    while isinstance(mask.layer, L.ReshapeLayer | L.FlattenLayer) or (
        isinstance(mask.layer, L.CastLayer) and mask.dtype == BOOL
    ):
        mask = mask.inputs[0]
        found = mask if dims.same_shape(mask.shape, (scores[0], scores[-1])) else found
    return found
