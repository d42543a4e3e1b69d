"""Which values stay in float32 between the layers of a Half network, as in PyTorch's autocast.

A normalisation that is spelt out in layers squares, sums and divides. Its result fits float16, but
the values on the way do not: 256 squared is already too large. So powers, products and sums are
passed on unrounded, and so is all that is worked out from them. They are rounded where they enter
a convolution or a matrix product, and where they leave the model.

Layers are known here by their classes' names, because every layer's module imports this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import TYPE_CHECKING

from layerbook.ops.elementwise import Cast
from layerbook.ops.graph import HALF, Value
from layerbook.ops.movement import Reshape, reshape

if TYPE_CHECKING:
    from layerbook.layers.base import Layer

_POWERS = {"Square", "Power", "Exp", "Reciprocal"}
_WIDENING = {
    "BandReducerLayer", "ConstantLayer", "CumulativeSumLayer",
    "GramianLayer", "LossLayer", "MatMulLayer",
    "MeanPoolingLayer", "ProductLayer", "ReductionLayer",
}  # fmt: skip
_MATRIX_PRODUCTS = {
    "AffineLayer", "AttentionLayer", "FilterBankLayer", "GramianLayer", "MatMulLayer",
    "RecurrentLayer",
}  # fmt: skip
_NORMALIZING = {
    "BatchNormalizationLayer", "LayerNormalizationLayer", "LocalResponseNormalizationLayer",
    "GroupNormalizationLayer", "InstanceNormalizationLayer", "RMSNormalizationLayer",
    "SoftmaxLayer",
}  # fmt: skip


class Kind(Enum):
    POWER = auto()  # even a convolution takes it unrounded, since that may be a sum of squares
    OTHER = auto()


class Autocast:
    """The values of one lowering that are passed on unrounded."""

    def __init__(self) -> None:
        self._kinds: dict[Value, Kind] = {}

    @property
    def is_idle(self) -> bool:
        return not self._kinds

    def unrounded(self, x: Value) -> Value:
        """What x was before it was rounded to float16, if that is one of these values, or x."""
        if not self._kinds:
            return x
        if x.dtype == HALF and isinstance(x.op, Cast) and x.inputs[0] in self._kinds:
            return x.inputs[0]
        if x.dtype == HALF and isinstance(x.op, Reshape):  # by a layer that only routes values
            inner = self.unrounded(x.inputs[0])
            if kind := self._kinds.get(inner):
                self._kinds[x := reshape(inner, x.shape)] = kind
        return x

    def taken_by(self, layer: Layer, x: Value) -> Value | None:
        """The unrounded value that a layer takes in the place of its input x, if any."""
        if not self._kinds:
            return None
        kind = self._kinds.get(x := self.unrounded(x))
        return x if kind is Kind.POWER or (kind and not _is(layer, _MATRIX_PRODUCTS)) else None

    def hand_on(self, layer: Layer, inputs: Sequence[Value], values: Sequence[Value]) -> None:
        """A layer that took unrounded inputs does not round the values for a layer inside it."""
        if self._kinds and any(self.taken_by(layer, x) is not None for x in inputs):
            self._kinds.update({x: self._kinds.get(x, Kind.OTHER) for x in values})

    def note(self, layer: Layer, inputs: Sequence[Value], y: Value, in_half: bool) -> None:
        """Record whether a layer's result y, from these inputs, is to be passed on unrounded."""
        if not (in_half or self._kinds):
            return
        taken = [self.taken_by(layer, x) for x in dict.fromkeys(inputs)]
        kinds = [self._kinds[x] for x in taken if x is not None]
        if in_half and _raises_to_a_power(layer, inputs):
            self._kinds[y] = Kind.POWER
        elif kinds and not _is(layer, _NORMALIZING):
            same = len(taken) == 1 and not _is(layer, _MATRIX_PRODUCTS)
            self._kinds[y] = kinds[0] if same else Kind.OTHER
        elif in_half and (_is(layer, _WIDENING) or _sums_windows(layer)):
            self._kinds[y] = Kind.OTHER


def _is(layer: Layer, classes: set[str]) -> bool:
    return not classes.isdisjoint(_class_names(type(layer)))


@lru_cache(1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__)


def _raises_to_a_power(layer: Layer, inputs: Sequence[Value]) -> bool:
    if _is(layer, {"ProductLayer"}):
        return len(set(inputs)) < len(inputs)
    last = getattr(layer, "activation", None) or layer
    return (last if isinstance(last, str) else getattr(last, "mode", None)) in _POWERS


def _sums_windows(layer: Layer) -> bool:
    return _is(layer, {"PoolingLayer"}) and layer.mode in ("Sum", "Lp")
