"""Multi-head attention."""

from itertools import pairwise
from math import inf
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, PlainValidator, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Bound, Count
from layerbook.layers.linear import FullyConnectedLayer
from layerbook.layers.lowering import Scope
from layerbook.ops import Value
from layerbook.ops.attention import Attention
from layerbook.ops.types import BOOL, DOUBLE, HALF

_USUAL = {"class": "FullyConnectedLayer", "mode": "LastAxis"}
_PROJECTIONS = "qkv", "query", "key", "value", "output"
_SEQUENCES = {"Self": 1, "Cross": 2, "Separate": 3}


def _read_projection(value: Any) -> Layer | None:
    if type(value) is int:
        value = {"outputs": value}
    if isinstance(value, dict) and "class" not in value:
        value = _USUAL | value
    return None if value is None else Layer.model_validate(value)


# A layer on each token: any layer, the fields of a FullyConnectedLayer, or just its `outputs`.
Projection: TypeAlias = Annotated[
    Layer | None,
    PlainValidator(
        _read_projection, json_schema_input_type=Count | FullyConnectedLayer | Layer | None
    ),
]


@register
class AttentionLayer(Layer):
    """Multi-head attention (Vaswani et al., 2017) on sequences of shape (N, tokens, width).

    It takes one, two or three sequences, then any mask, and then any bias. Its memory grows with
    the length, not with its square. A query that may attend to no key gives 0.
    """

    mode: Literal["Self", "Cross", "Separate"] = "Self"
    """Self takes one sequence. Cross takes one for the queries and one for the keys and values.
    Separate takes one for each."""
    heads: Count | None = 1
    """With null, the inputs are split already, as in (N, heads, tokens, width), and so is the
    output. The keys and values may then have fewer heads."""
    key_heads: Count | None = None
    """Fewer heads of keys and values, each shared by a group of consecutive heads of queries."""
    causal: bool = False
    """Query i attends only to keys 0 to i."""
    mask: Literal["Keys", "Pairs"] | None = None
    """A further input that is 0 or false for what is not attended to. For Keys, its shape is
    (N, keys), as for padding. For Pairs, it broadcasts to (N, heads, queries, keys)."""
    masked_score: Bound = -inf
    """What the mask puts in the place of a score."""
    bias: bool = False
    """A last input is added to the scores. It broadcasts to (N, heads, queries, keys)."""
    scale: float | None = None
    """The factor on the products of queries and keys. By default 1 / sqrt(a head's width)."""
    cap: Annotated[float, Field(gt=0)] | None = None
    """Makes each score cap * tanh(score / cap), before the bias."""
    rotary: Literal["Halves", "Interleaved"] | None = None
    """Rotates pairs of each query's and key's elements by its position (Su et al., 2021). Halves
    pairs element i with i + width / 2, and Interleaved pairs neighbours."""
    rotary_base: Annotated[float, Field(gt=0)] = 10000.0
    """Pair i turns by position / rotary_base ** (2 i / width)."""
    rotary_width: Count | None = None
    """How many of a head's first elements are rotated. By default all."""
    qkv: Projection = None
    """In mode Self, one projection that gives the queries, keys and values, in that order."""
    query: Projection = None
    """A projection is a number of outputs, the fields of a FullyConnectedLayer on the last axis,
    or any layer. Without one, its input is used as it is."""
    key: Projection = None
    value: Projection = None
    output: Projection = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.qkv and (self.query or self.key or self.value):
            raise ValueError("takes qkv, or query, key and value, not both")
        if self.key_heads and (not self.heads or self.heads % self.key_heads):
            raise ValueError(f"{self.heads} heads do not divide among {self.key_heads} key_heads")
        if not self.rotary and (self.rotary_width or self.rotary_base != 10000):
            raise ValueError("rotary_base and rotary_width need rotary to be Halves or Interleaved")
        if not self.mask and self.masked_score != -inf:
            raise ValueError("masked_score needs a mask")
        return self.only_in_modes(qkv=["Self"])

    def document(self, defaults: bool = False) -> dict[str, Any]:
        data = super().document(defaults)
        for field in () if defaults else _PROJECTIONS:
            if type(getattr(self, field)) is FullyConnectedLayer:
                data[field] = {k: v for k, v in data[field].items() if _USUAL.get(k, ...) != v}
        return data

    def input_counts(self) -> range:
        many = _SEQUENCES[self.mode] + bool(self.mask) + self.bias
        return range(many, many + 1)

    def takes_as_is(self, position: int) -> bool:
        return position >= _SEQUENCES[self.mode]

    def lower(self, scope: Scope, *inputs: Value) -> Value:
        sequences, others = inputs[: _SEQUENCES[self.mode]], inputs[_SEQUENCES[self.mode] :]
        rank = sequences[0].ndim
        if any(x.ndim != rank for x in sequences) or rank < (3 if self.heads else 2):
            shapes = " and ".join(str(x.shape) for x in sequences)
            raise ShapeError(f"needs sequences of shape (batch, tokens, width), got {shapes}")
        query, key, value = self._projected(scope, sequences)
        if self.heads:
            query = _split(query, self.heads)
            key, value = (_split(x, self.key_heads or self.heads) for x in (key, value))
        if self.rotary:
            query, key = self._rotated(query), self._rotated(key)
        y = self._attended(query, key, value, *self._mask_and_bias(scope, others, key))
        if self.heads:
            y = _swapped(y)
            y = ops.reshape(y, (*y.shape[:-2], y.shape[-2] * y.shape[-1]))
        return scope.apply(self.output, y) if self.output else y

    def _projected(self, scope: Scope, sequences: tuple[Value, ...]) -> list[Value]:
        if not self.qkv:
            sources = (*sequences, sequences[-1], sequences[-1])[:3]
            layers = self.query, self.key, self.value
            return [scope.apply(layer, x) if layer else x for layer, x in zip(layers, sources)]
        packed, heads = scope.apply(self.qkv, sequences[0]), self.heads or 1
        parts = heads + 2 * (self.key_heads or heads)
        if not dims.expect_equal(packed.shape[-1] % parts, 0):
            raise ShapeError(f"qkv gives {packed.shape[-1]} values, which are not {parts} heads")
        ends = [packed.shape[-1] // parts * n for n in (0, heads, (heads + parts) // 2, parts)]
        return [ops.section(packed, -1, start, stop) for start, stop in pairwise(ends)]

    def _mask_and_bias(self, scope: Scope, given: tuple[Value, ...], key: Value) -> list[Value]:
        """With the rank of the scores."""
        others = [ops.cast(given[0], BOOL)] if self.mask else []
        if self.mask == "Keys":
            (mask,) = others
            if (
                mask.ndim != 2
                or key.ndim < 3
                or not dims.expect_equal(mask.shape[1], key.shape[-2])
            ):
                raise ShapeError(
                    f"needs a mask of shape (batch, {key.shape[-2]}), got {mask.shape}"
                )
            others = [ops.reshape(mask, (mask.shape[0], *[1] * (key.ndim - 2), mask.shape[1]))]
        if self.bias:
            bias = ops.cast(given[-1], scope.dtype)
            if scope.precision == HALF:  # in which the usual large negative ones would be infinite
                bias = ops.where(abs(bias) > float(np.finfo(HALF).max), bias, scope.cast(bias))
            others.append(bias)
        if any(x.ndim > key.ndim for x in others):
            raise ShapeError(f"a mask or a bias may have rank {key.ndim} at most")
        return [ops.reshape(x, (1,) * (key.ndim - x.ndim) + x.shape) for x in others]

    def _attended(self, query: Value, key: Value, *others: Value) -> Value:
        scale = max(int(query.shape[-1]), 1) ** -0.5 if self.scale is None else self.scale
        op = Attention(scale, self.causal, bool(self.mask), self.bias, self.cap, self.masked_score)
        heads, groups = (x.shape[-3] if x.ndim > 2 else 1 for x in (query, key))
        if not all(isinstance(n, int) for n in (heads, groups)) or not 1 < groups < heads:
            return op(query, key, *others)
        if heads % groups or query.ndim < 4:
            raise ShapeError(f"{heads} heads of queries cannot share {groups} heads of keys")

        def by_group(x: Value, many: int) -> Value:
            """Keys and values then broadcast within each group, and are not copied."""
            if dims.known_equal(x.shape[-3], 1):
                return ops.reshape(x, (*x.shape[:-2], 1, *x.shape[-2:]))
            if not dims.expect_equal(x.shape[-3], many):
                raise ShapeError(f"needs {many} heads, got an input of shape {x.shape}")
            return ops.reshape(x, (*x.shape[:-3], groups, many // groups, *x.shape[-2:]))

        y = op(*map(by_group, (query, key, *others), (heads, groups, groups, heads, heads)))
        return ops.reshape(y, (*y.shape[:-4], heads, *y.shape[-2:]))

    def _rotated(self, x: Value) -> Value:
        width = self.rotary_width or int(x.shape[-1])
        if width % 2 or width > x.shape[-1]:
            raise ShapeError(f"cannot rotate {width} of a head's {x.shape[-1]} elements in pairs")
        # In float32, the angle at a late position would lose several digits.
        rates = ops.constant(self.rotary_base ** (-np.arange(0, width, 2) / width))
        angles = ops.count((x.shape[-2], 1), DOUBLE) * rates
        cos, sin = (ops.cast(function(angles), x.dtype) for function in (ops.cos, ops.sin))
        return rotated(x, cos, sin, self.rotary == "Interleaved")


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """x with pairs of the first elements of its last axis turned, by one angle for each pair."""
    half = cos.shape[-1]
    if interleaved:
        a, b = (ops.section(x, -1, start, 2 * half, 2) for start in (0, 1))
    else:
        a, b = (ops.section(x, -1, start, start + half) for start in (0, half))
    parts = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        pairs = ops.concat([ops.reshape(part, (*part.shape, 1)) for part in parts], -1)
        parts = [ops.reshape(pairs, (*pairs.shape[:-2], 2 * half))]
    rest = [] if dims.known_equal(2 * half, x.shape[-1]) else [ops.section(x, -1, 2 * half, None)]
    return ops.concat([*parts, *rest], -1)


def _split(x: Value, heads: int) -> Value:
    """(..., tokens, heads * width) as (..., heads, tokens, width)."""
    if not dims.expect_equal(x.shape[-1] % heads, 0):
        raise ShapeError(f"a width of {x.shape[-1]} does not divide into {heads} heads")
    return _swapped(ops.reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads)))


def _swapped(x: Value) -> Value:
    return ops.transpose(x, [*range(x.ndim - 3), -2, -3, -1])


@register
class RotaryLayer(Layer):
    """Turns pairs of elements on the last axis, given the cosine and the sine of each pair's angle.

    Those two inputs broadcast against the pairs. Elements after the last pair stay as they are.
    """

    mode: Literal["Halves", "Interleaved"] = "Halves"
    """Of n pairs, Halves pairs element i with i + n, and Interleaved pairs neighbours."""

    def lower(self, scope: Scope, x: Value, cos: Value, sin: Value) -> Value:
        if not (x.ndim and cos.ndim and dims.expect_at_least(x.shape[-1], 2 * cos.shape[-1])):
            raise ShapeError(f"cosines of shape {cos.shape} are too many for shape {x.shape}")
        return rotated(x, cos, sin, self.mode == "Interleaved")
