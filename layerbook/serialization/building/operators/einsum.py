"""Einsum, as transposes, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from layerbook import dims
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import products
from layerbook.serialization.building.operators.arithmetic import multiply
from layerbook.serialization.building.operators.constants import steps
from layerbook.serialization.building.operators.movement import reshaped, transpose
from layerbook.serialization.building.operators.slicing import gather
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable, is_fixed, static

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_MOST_OPERANDS = 32
_TYPICAL_LENGTH = 64  # for a free one, in choosing which product to take first


class _Term(NamedTuple):
    x: Operand
    labels: Sequence[str]  # one for each axis

    def lengths(self) -> dict[str, Length]:
        return dict(zip(self.labels, self.x.shape))


@operator("Einsum")
def einsum(builder: Builder, *operands: Operand, equation: str) -> Operand:
    given, output = _parsed(equation, operands)
    terms = _without_stretched_axes(builder, [_diagonal(builder, term) for term in given])
    while True:
        uses = Counter([*output, *(label for term in terms for label in term.labels)])
        terms = [_summed(builder, term, [n for n in term.labels if uses[n] == 1]) for term in terms]
        if len(terms) == 1:
            return _arranged(builder, terms[0], output)
        i, j = _cheapest(terms, uses)
        terms[i] = _product(builder, terms[i], terms[j], _closed(terms[i], terms[j], uses))
        del terms[j]


def _parsed(equation: str, operands: Sequence[Operand]) -> tuple[list[_Term], list[str]]:
    """The axes of an ellipsis get numbers as labels, counted from its end, since they broadcast."""
    match = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    if not match or match[1].count(",") + 1 != len(operands) or len(operands) > _MOST_OPERANDS:
        raise FormatError(f"{equation!r:.80} is no equation for {len(operands)} operands")

    def labels(text: str, unnamed: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(str(n) for n in range(unnamed, 0, -1) if dots), *after]

    terms = []
    for text, x in zip(match[1].split(","), operands):
        terms.append(_Term(x, labels(text, x.ndim - len(text.replace("...", "")))))
        if len(terms[-1].labels) != x.ndim:
            raise FormatError(f"{text!r:.80} does not fit an operand of rank {x.ndim}")
    uses = Counter(label for term in terms for label in term.labels)
    alone = "".join(sorted(n for n, count in uses.items() if count == 1 and n.isalpha()))
    output = labels(f"...{alone}" if match[2] is None else match[2], sum(map(str.isdigit, uses)))
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise FormatError(f"the output of {equation!r:.80} repeats a label, or has a new one")
    return terms, output


def _arranged(builder: Builder, term: _Term, order: Sequence[str]) -> Operand:
    axes = [term.labels.index(label) for label in order]
    return term.x if axes == sorted(axes) else transpose(builder, term.x, perm=axes)


def _diagonal(builder: Builder, term: _Term) -> _Term:
    """A term in which no label is repeated."""
    x, labels = term
    for i, j in combinations(range(x.ndim), 2):
        if labels[i] == labels[j]:
            if not dims.expect_equal(n := x.shape[i], x.shape[j]):
                raise ValueError(f"a diagonal needs equal lengths, got {n} and {x.shape[j]}")
            others = [axis for axis in range(x.ndim) if axis not in (i, j)]
            square = transpose(builder, x, perm=[*others, i, j])
            flat = reshaped(builder, square, (*square.shape[:-2], n * x.shape[j]))
            count, step = (static([each], (), INT64) for each in (n, n + 1))
            places = multiply(builder, steps(builder, np.array(0), count, np.array(1)), step)
            y = gather(builder, flat, places, axis=-1)
            return _diagonal(builder, _Term(y, [labels[axis] for axis in (*others, i)]))
    return term


def _without_stretched_axes(builder: Builder, terms: list[_Term]) -> list[_Term]:
    """An axis of length 1 broadcasts against a longer one, as if it were not there."""
    own = [term.lengths() for term in terms]
    long = {label for each in own for label, n in each.items() if not dims.known_equal(n, 1)}
    kept = [
        {label: n for label, n in each.items() if label not in long or not dims.known_equal(n, 1)}
        for each in own
    ]
    return [
        _Term(reshaped(builder, term.x, [*each.values()]), [*each])
        for term, each in zip(terms, kept)
    ]


def _summed(builder: Builder, term: _Term, labels: Sequence[str]) -> _Term:
    if not labels:
        return term
    y = products.summed(builder, term.x, [*map(term.labels.index, labels)])
    return _Term(y, [label for label in term.labels if label not in labels])


def _closed(a: _Term, b: _Term, uses: Counter[str]) -> list[str]:
    """The labels that only these two terms have, over which their product sums."""
    return [label for label in a.labels if label in b.labels and uses[label] == 2]


def _cheapest(terms: Sequence[_Term], uses: Counter[str]) -> tuple[int, int]:
    """The places of the two terms whose product is the smallest."""

    def size(pair: tuple[int, int]) -> int:
        a, b = (terms[place] for place in pair)
        summed = _closed(a, b, uses)
        lengths = (n for label, n in (a.lengths() | b.lengths()).items() if label not in summed)
        return prod(n if is_fixed(n) else _TYPICAL_LENGTH for n in lengths)

    return min(combinations(range(len(terms)), 2), key=size)


def _product(builder: Builder, a: _Term, b: _Term, summed: Sequence[str]) -> _Term:
    if isinstance(b.x, Variable) and not isinstance(a.x, Variable):
        a, b = b, a  # a weight that comes second makes a fully connected layer
    batch = [label for label in a.labels if label in b.labels and label not in summed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    lengths, labels = a.lengths() | b.lengths(), [*batch, *rows, *columns]

    def merged(term: _Term, *groups: Sequence[str]) -> Operand:
        """With one axis for each group of labels, which has length 1 if the term lacks them."""
        own = term.lengths()
        x = _arranged(builder, term, [label for group in groups for label in group if label in own])
        return reshaped(builder, x, [prod(own.get(label, 1) for label in g) for g in groups])

    if not summed:
        each = [[label] for label in labels]
        return _Term(multiply(builder, merged(a, *each), merged(b, *each)), labels)
    if not dims.expect_same_shape(*([x.lengths()[label] for label in summed] for x in (a, b))):
        raise ValueError(f"cannot sum over {summed} of shapes {a.x.shape} and {b.x.shape}")
    outer = [[label] for label in batch]
    down = [[label] for label in rows] if rows and not batch else [rows]
    y = products.matmul(
        builder, merged(a, *outer, *down, summed), merged(b, *outer, summed, columns)
    )
    shape = *y.shape[: len(batch)], *(lengths[label] for label in (*rows, *columns))
    return _Term(reshaped(builder, y, shape), labels)
