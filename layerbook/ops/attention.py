"""Scaled dot-product attention, in memory that grows with the length and not with its square.

Long inputs are taken a block of queries at a time. Their gradient works the scores out again, as in
FlashAttention-2 (Dao, 2023): by blocks of queries for the queries, and of keys for the rest.
"""

import operator
from dataclasses import dataclass
from functools import reduce as fold
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

from layerbook import dims
from layerbook.errors import ShapeError
from layerbook.ops.elementwise import broadcast, broadcast_shapes, equal, exp, maximum, tanh, where
from layerbook.ops.graph import Composite, DType, Gradients, Shape, Value
from layerbook.ops.linear import matmul
from layerbook.ops.movement import concat, count, narrow, pad, section, swap_last
from layerbook.ops.reduction import detach, reduce, sum_to
from layerbook.ops.types import INT64

MOST_SCORES = 1 << 22  # in one block, over all samples and heads
_STEP = 48  # a block has a multiple of this many rows, which fills the products' register tiles


class Span(NamedTuple):
    """A run of queries or of keys."""

    start: int
    stop: int

    def of(self, x: Value, axis: int = -2) -> Value:
        return narrow(x, x.ndim + axis, self.start, self.stop - self.start)


class Operands(NamedTuple):
    query: Value
    key: Value
    value: Value
    mask: Value | None
    bias: Value | None


@dataclass(frozen=True)
class Attention(Composite):
    """softmax(scale * query @ key.T) @ value, or 0 for a query whose scores are all -inf.

    Inputs, all of one rank: queries (..., T, D), keys (..., S, D), values (..., S, E), and then a
    mask and a bias, if it has them, which broadcast to (..., T, S). The scores are capped, biased
    and masked in that order.
    """

    scale: float
    causal: bool = False
    masked: bool = False
    biased: bool = False
    cap: float | None = None
    masked_score: float = -inf

    def operands(self, *inputs: Value) -> Operands:
        mask, bias = inputs[3] if self.masked else None, inputs[-1] if self.biased else None
        return Operands(inputs[0], inputs[1], inputs[2], mask, bias)

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        query, key, value, *others = inputs
        (rows, depth), (columns, key_depth) = query.shape[-2:], key.shape[-2:]
        if not dims.expect_equal(depth, key_depth):
            raise ShapeError(f"queries of width {depth} cannot meet keys of width {key_depth}")
        if not dims.expect_equal(columns, value.shape[-2]):
            raise ShapeError(f"needs a value for each of {columns} keys, got {value.shape[-2]}")
        for x in others:
            if not dims.expect_same_shape(
                broadcast_shapes(x.shape[-2:], (rows, columns)), (rows, columns)
            ):
                raise ShapeError(
                    f"a mask or a bias of shape {x.shape} is not for {rows} queries and "
                    f"{columns} keys"
                )
        batch = broadcast_shapes(*(x.shape[:-2] for x in inputs))
        return (*batch, rows, value.shape[-1]), query.dtype

    def scores(self, given: Operands, rows: Span, columns: Span) -> Value:
        return self._finished(self._capped(given, rows, columns), given, rows, columns)

    def _capped(self, given: Operands, rows: Span, columns: Span) -> Value:
        products = matmul(rows.of(given.query), swap_last(columns.of(given.key)))
        if self.cap:
            return tanh(products * (self.scale / self.cap)) * self.cap
        return products if self.scale == 1 else products * self.scale

    def _finished(self, scores: Value, given: Operands, rows: Span, columns: Span) -> Value:
        if given.bias is not None:
            scores = scores + _block(given.bias, rows, columns)
        if given.mask is not None:
            scores = where(_block(given.mask, rows, columns), scores, self.masked_score)
        if self.causal and not dims.known_at_least(rows.start, columns.stop - 1):
            queries = count((rows.stop - rows.start, 1), INT64) + (rows.start - columns.start)
            scores = where(count((columns.stop - columns.start,), INT64) <= queries, scores, -inf)
        return scores

    def _attended(
        self, given: Operands, rows: Span, parts: list[Span]
    ) -> tuple[Value, Value, Value]:
        """The result for some queries, and the largest score and the divisor of their softmax."""
        scores = [self.scores(given, rows, columns) for columns in parts]
        largest = detach(fold(maximum, (reduce("Max", each, -1) for each in scores)))
        largest = where(equal(largest, -inf), 0, largest)
        weights = [exp(each - largest) for each in scores]
        total = _sum([reduce("Sum", each, -1) for each in weights])
        total = where(equal(total, 0), 1, total)
        sums = [matmul(each, columns.of(given.value)) for each, columns in zip(weights, parts)]
        return _sum(sums) / total, largest, total

    def _keys_for(self, rows: Span, keys: int) -> list[Span]:
        """Causal queries skip later keys, and need a mask only where they meet their own."""
        if not self.causal or rows.start >= keys:
            return [Span(0, keys)]
        return _between(0, rows.start, min(rows.stop, keys))

    def _queries_for(self, columns: Span, queries: int) -> list[Span]:
        if not self.causal or columns.start >= queries:
            return [Span(0, queries)]
        return _between(columns.start, min(columns.stop, queries), queries)

    def definition(self, *inputs: Value) -> Value:
        return self.in_blocks(inputs, MOST_SCORES)

    def in_blocks(self, inputs: tuple[Value, ...], most_scores: int) -> Value:
        given, (queries, keys) = self.operands(*inputs), (x.shape[-2] for x in inputs[:2])
        if len(blocks := _blocks(inputs, queries, keys, most_scores)) == 1:
            return self._attended(given, blocks[0], [Span(0, keys)])[0]
        parts = [self._attended(given, rows, self._keys_for(rows, keys))[0] for rows in blocks]
        return concat(parts, -2)

    def differentiable(self, *inputs: Value) -> Value | None:
        """Scores that fit one block are saved for the backward pass, which is faster."""
        is_short = len(_blocks(inputs, inputs[0].shape[-2], inputs[1].shape[-2])) == 1
        return self.definition(*inputs) if is_short else None

    def gradient(self, dy: Value, y: Value) -> Gradients:
        given, (queries, keys) = self.operands(*y.inputs), (x.shape[-2] for x in y.inputs[:2])
        mean, depth = reduce("Sum", dy * y, -1), given.query.shape[-1]

        def slopes(rows: Span, columns: Span, largest: Value, total: Value) -> list[Value]:
            """A block's probabilities, and the gradients of its bias and of its products."""
            capped = self._capped(given, rows, columns)
            shares = exp(self._finished(capped, given, rows, columns) - largest) / total
            dscores = shares * (
                matmul(rows.of(dy), swap_last(columns.of(given.value))) - rows.of(mean)
            )
            if given.mask is not None:
                dscores = where(_block(given.mask, rows, columns), dscores, 0)
            slope = self.scale * (1 - (capped / self.cap) ** 2) if self.cap else self.scale
            return [shares, dscores, dscores * slope]

        # All that a block gives is joined in one value, so that its scores are then done with.
        blocks = []
        for rows in _blocks(y.inputs, queries, keys):
            parts = self._keys_for(rows, keys)
            _, *softmax = self._attended(given, rows, parts)
            dquery = _sum([matmul(slopes(rows, c, *softmax)[2], c.of(given.key)) for c in parts])
            softmax = [broadcast(each, (*dquery.shape[:-1], 1)) for each in softmax]
            blocks.append(concat([dquery, *softmax], -1))
        by_query = concat(blocks, -2)
        softmax = [Span(i, i + 1).of(by_query, -1) for i in (depth, depth + 1)]

        blocks, dbias = [], []
        for columns in _blocks(y.inputs, keys, queries):
            parts = self._queries_for(columns, queries)
            found = [slopes(rows, columns, *map(rows.of, softmax)) for rows in parts]
            dkey = _sum([matmul(swap_last(s[2]), r.of(given.query)) for s, r in zip(found, parts)])
            dvalue = _sum([matmul(swap_last(s[0]), r.of(dy)) for s, r in zip(found, parts)])
            blocks.append(concat([dkey, dvalue], -1))
            if given.bias is not None:
                dscores = pad(concat([s[1] for s in found], -2), -2, parts[0].start, 0)
                dbias.append(sum_to(dscores, (*given.bias.shape[:-1], dscores.shape[-1])))
        by_key = concat(blocks, -2)
        gradients: list[Value | None] = [
            section(by_query, -1, 0, depth),
            section(by_key, -1, 0, depth),
            section(by_key, -1, depth, None),
        ]
        return gradients + [None] * self.masked + ([concat(dbias, -1)] if dbias else [])


def _sum(terms: list[Value]) -> Value:
    return fold(operator.add, terms)


def _between(*ends: int) -> list[Span]:
    return [Span(start, stop) for start, stop in pairwise(ends) if stop > start]


def _block(x: Value, rows: Span, columns: Span) -> Value:
    """The part of a mask or a bias for some queries and keys."""
    for axis, span in (-2, rows), (-1, columns):
        if not isinstance(x.shape[axis], dims.Dim) and x.shape[axis] > 1:
            x = span.of(x, axis)
    return x


def _blocks(inputs: tuple[Value, ...], length: int, others: int, most: int = 0) -> list[Span]:
    """Runs of one side's positions, each with few enough scores against the other side's."""
    row = prod(broadcast_shapes(*(x.shape[:-2] for x in inputs))) * others
    most = most or MOST_SCORES
    if isinstance(scores := row * length, dims.Dim) or scores <= most:
        return [Span(0, length)]
    return _between(*range(0, length, max(most // row // _STEP, 1) * _STEP), length)
