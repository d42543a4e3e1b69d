"""Attention, where it is spelt out as two matrix products with a softmax between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.ops.graph import Shape
from layerbook.ops.types import BOOL
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import arithmetic
from layerbook.serialization.building.operators.attention import attended
from layerbook.serialization.building.operators.movement import reshaped, swapped
from layerbook.serialization.building.patterns.masks import SWAMPING, negated, single_number
from layerbook.serialization.building.patterns.rewriting import Rewriter
from layerbook.serialization.building.patterns.views import unscaled
from layerbook.serialization.building.values import Variable, axis_in, layer_of

_MOST_STEPS = 12  # between the first product and the softmax


def _regroups(x: Variable) -> bool:
    """Whether a step passes matrices on as they are, in another float type or batch shape."""
    if isinstance(x.layer, L.ReshapeLayer | L.FlattenLayer):
        return min(x.ndim, x.inputs[0].ndim) > 1 and dims.same_shape(
            x.shape[-2:], x.inputs[0].shape[-2:]
        )
    is_cast = isinstance(x.layer, L.CastLayer) and x.inputs[0].dtype.kind == x.dtype.kind == "f"
    return is_cast or isinstance(x.layer, L.DropoutLayer)


class _Mask(NamedTuple):
    condition: Variable
    keeps: bool  # whether the scores stay where the condition is true
    fill: float


@dataclass
class _Scores:
    """What is done to the products of queries and keys, found from the softmax backwards."""

    product: Variable
    batch: Shape  # the leading axes, as the last mask or bias sees them
    scale: float = 1.0
    cap: float | None = None
    changes: tuple[Any, ...] = ()  # in order: masks, and biases as variables or a weight's array


def _scores(rewriter: Rewriter, x: Variable, found: _Scores, depth: int) -> _Scores | None:
    if not depth or not rewriter.is_single(x) or layer_of(x).alpha != 1:
        return None
    back = partial(_scores, rewriter, depth=depth - 1)
    if isinstance(x.layer, L.MatMulLayer):
        return replace(found, product=x)
    if _regroups(x):
        return back(x.inputs[0], found)
    if (source := unscaled(x))[0] is not x:
        return back(source[0], replace(found, scale=found.scale * source[1]))
    if x.layer == L.ActivationLayer(mode="Tanh") and not found.cap and found.scale > 0:
        return back(x.inputs[0], replace(found, cap=found.scale))
    if found.cap:
        return None

    def with_(shape: Shape, change: Any) -> _Scores | None:
        """An earlier mask or bias must fit the batch shape that the later ones have."""
        batch = found.batch if found.changes else x.shape[:-2]
        own = shape[:-2]
        while own and dims.known_equal(own[0], 1):
            own = own[1:]
        if own and not dims.same_shape(batch[-len(own) :], x.shape[:-2][-len(own) :]):
            return None
        if len(shape) > len(batch) + 2:
            return None
        return replace(found, batch=batch, changes=(change, *found.changes))

    options: list[tuple[Variable, _Scores | None]] = []
    match x.layer, x.inputs:
        case L.SumLayer(mode="Sum", factors=None), [a, b] if found.scale == 1:
            options = [(s, with_(t.shape, t)) for s, t in ((a, b), (b, a))]
        case L.BiasLayer(mode="Element", frozen=False) as layer, [s] if found.scale == 1:
            (bias,) = layer.parameters().values()
            options = [(s, with_(bias.shape, bias.array))]
        case L.SelectLayer(), [condition, a, b] if condition.dtype == BOOL and 0 < found.scale <= 1:
            for s, other, keeps in (a, b, True), (b, a, False):
                if (fill := single_number(other)) is not None:
                    mask = _Mask(condition, keeps, fill * found.scale)
                    if mask.fill < SWAMPING or _are_one_mask([mask, *found.changes]):
                        options.append((s, with_(condition.shape, mask)))
    fitting = ((s, more) for s, more in options if more and dims.same_shape(s.shape, x.shape))
    return next(filter(None, (back(s, more) for s, more in fitting)), None)


def _are_one_mask(changes: Sequence[Any]) -> bool:
    return all(isinstance(each, _Mask) and each.fill == changes[-1].fill for each in changes[::-1])


def _softmax_before(rewriter: Rewriter, x: Variable) -> Variable | None:
    while _regroups(x) and rewriter.is_single(x):
        x = x.inputs[0]
    uses = 1
    match x.layer, x.inputs:
        # This is how exporters give 0 for a query that has no key to attend to.
        case L.SelectLayer(), [Variable(layer=L.ComparisonLayer(mode="IsNaN")) as test, zero, y]:
            if test.inputs == (y,) and single_number(zero) == 0 and rewriter.is_single(x, test):
                x, uses = y, 2
    match x.layer:
        case L.SoftmaxLayer(mode="Softmax", alpha=1, axis=int(axis)) if rewriter.uses(x) == uses:
            return x if axis_in(x.ndim, axis) == x.ndim - 1 else None
    return None


def spelt_out(rewriter: Rewriter, y: Variable) -> Variable | None:
    if not isinstance(y.layer, L.MatMulLayer) or y.layer.alpha != 1:
        return None
    if not (softmax := _softmax_before(rewriter, y.inputs[0])):
        return None
    found = _scores(rewriter, softmax.inputs[0], _Scores(y, y.shape[:-2]), _MOST_STEPS)
    if found is None:
        return None
    (query, a), (keys, b) = map(unscaled, found.product.inputs)
    if isinstance(keys.layer, L.TransposeLayer) and unscaled(keys.inputs[0])[1] != 1:
        source, factor = unscaled(keys.inputs[0])
        keys, b = rewriter.as_part_of(keys).add(keys.layer, source), b * factor
    sequences, batch = [query, keys, y.inputs[1]], found.batch
    is_regrouped = not all(dims.same_shape(x.shape[:-2], batch) for x in sequences)
    if not all(dims.known_equal(prod(x.shape[:-2]), prod(batch)) for x in (*sequences, y)):
        # They broadcast, as when heads share their keys, which must then be all that they do.
        steps = found.product, softmax, y.inputs[0], y
        if not all(dims.same_shape(x.shape[:-2], batch) for x in steps):
            return None
        if any(x.ndim != y.ndim for x in sequences):
            return None
        is_regrouped = False
    if not isinstance(query.shape[-1], int) or not query.shape[-1]:
        return None
    builder = rewriter.as_part_of(softmax)
    builder.label = ""
    operands: list[Any] = [query, swapped(builder, keys), y.inputs[1]]
    if is_regrouped:
        operands = [reshaped(builder, x, (*batch, *x.shape[-2:])) for x in operands]
    fields = _masking(builder, found)
    fields |= {"scale": found.scale * a * b, "cap": found.cap}
    result = attended(builder, *operands, **fields)
    return builder.cast(builder.variable(reshaped(builder, result, y.shape)), y.dtype)


def _masking(builder: Builder, found: _Scores) -> dict[str, Any]:
    """The mask and the bias of an AttentionLayer that does all that was found."""
    changes, fields = found.changes, dict[str, Any]()
    # The last masks become the layer's own. Earlier ones put their fill in the bias so far.
    last = next(i for i in range(len(changes) + 1) if _are_one_mask(changes[i:]))
    bias: Any = None
    for change in changes[:last]:
        if isinstance(change, _Mask):
            zero, fill = (np.array(n, found.product.dtype) for n in (0, change.fill))
            both = [zero if bias is None else bias, fill][:: 1 if change.keeps else -1]
            bias = arithmetic.where(builder, change.condition, *both)
        else:
            term = builder.weight_as_data(change) if isinstance(change, np.ndarray) else change
            bias = term if bias is None else arithmetic.add(builder, bias, term)
    if masks := [c if keeps else negated(builder, c) for c, keeps, _ in changes[last:]]:
        mask = reduce(partial(builder.add, L.LogicLayer(mode="And"), dtype=BOOL), masks)
        fields = {"mask": mask, "masked_score": changes[-1].fill}
    return fields | {"bias": bias}
