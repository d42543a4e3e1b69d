"""Dim: an integer expression over named lengths, kept in one canonical form.

A Dim is a polynomial whose variables are atoms: names, and the results of //, min, max and
scaling. Whatever folds to a number becomes a plain int, so code need not care which it has.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from fractions import Fraction
from functools import reduce
from itertools import product
from math import gcd, inf, prod
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from layerbook.errors import ShapeError

_MOST_TERMS, _LONGEST_ATOM = 256, 1000  # so that no file can make an expression explode
_LARGEST = 2**100  # of a coefficient or a divisor, so that bounds stay within a float's range
_DEEPEST_CASES = 4  # minima and maxima that a bound looks into, each of which doubles its work


class UndecidedError(ShapeError):
    """What a layer does depends on a length that is not known yet. The model may well be valid."""


class Atom(str):
    """A variable of a polynomial. It is its own text, by which it is compared and sorted."""

    kind: Literal["name", "//", "min", "max", "scaled", "scaled32"]
    arguments: tuple[Any, ...]


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class Oracle(Protocol):
    """What is known of the lengths, beyond that each name is at least 1: see `facts.Facts`."""

    least: dict[str, int]  # by the text of an expression
    where: str  # the layer that is being lowered, if one is
    ranges: dict[str, tuple[float, float]]  # of atoms, as worked out since `least` last changed

    def decide(self, difference: Length, relation: Literal["==", ">="]) -> bool: ...

    def value_of(self, length: Dim) -> int: ...


class _Current:
    """The facts of the lowering in progress, or else `default`, which `facts` supplies."""

    variable: ContextVar[Oracle] = ContextVar("facts")
    default: Oracle

    def get(self) -> Oracle:
        return self.variable.get(self.default)


oracle = _Current()


def _arithmetic(exact: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any]) -> Any:
    """An operator and its reflection. With a float, a length must first become a number."""

    def apply(self: Dim, other: Any, swap: bool = False) -> Any:
        step = -1 if swap else 1
        if exact and isinstance(other, Dim | int | np.integer):
            return exact(*(self, other if isinstance(other, Dim) else int(other))[::step])
        if isinstance(other, Dim | int | float | np.generic | np.ndarray):
            return plain(*(int(self), int(other) if isinstance(other, Dim) else other)[::step])
        return NotImplemented

    return apply, lambda self, other: apply(self, other, True)


def _sum(a: Length, b: Length) -> Length:
    return polynomial([*terms_of(a).items(), *terms_of(b).items()])


def _product(a: Length, b: Length) -> Length:
    pairs = product(terms_of(a).items(), terms_of(b).items())
    return polynomial((tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs)


def _floor_quotient(a: Length, b: Length) -> Length:
    if isinstance(b, Dim):
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        for whole in 0, -1:  # as for a shift that is taken modulo a longer axis
            if lowest(a - whole * b) >= 0 and lowest((whole + 1) * b - a) >= 1:
                return whole
        return _atom("//", a, b)
    if b <= 0:
        return -a // -b if b else 1 // b
    if max((c for m, c in terms_of(a).items() if m and c % b), default=0) < 0:
        return -((b - 1 - a) // b)  # so that -(-H // 4) has the one usual form, (H + 3) // 4
    # Whole multiples of b come out, which leaves coefficients from 0 to b - 1.
    whole = polynomial((m, c // b) for m, c in terms_of(a).items())
    rest = {m: c % b for m, c in terms_of(a).items() if c % b}
    common = gcd(b, *(c for m, c in rest.items() if m))
    inside, b = polynomial((m, c // common) for m, c in rest.items()), b // common
    if b == 1 or not isinstance(inside, Dim):
        return whole + inside // b
    for atom, coefficient in _linear_atoms(inside):
        if coefficient == 1 and atom.kind == "//" and isinstance(atom.arguments[1], int):
            top, bottom = atom.arguments  # (top // bottom + r) // b is one division
            return whole + (top + (inside - _dim(atom)) * bottom) // (bottom * b)
    return whole + _atom("//", inside, b)


def _comparison(relation: Literal["==", ">="], sign: int, negated: bool = False) -> Any:
    def compare(self: Dim, other: Any) -> Any:
        if isinstance(other, float):
            if not other.is_integer():
                return compare_number(int(self), other)
            other = int(other)
        if not isinstance(other, Dim | int | np.integer):
            return NotImplemented
        return oracle.get().decide((self - other) * sign, relation) != negated

    def compare_number(a: int, b: float) -> bool:
        return ((a - b) * sign >= 0 if relation == ">=" else a == b) != negated

    return compare


class Dim:
    """A length that is not a number yet.

    A comparison gives True or False if that holds for every size, and otherwise raises an
    UndecidedError, as does anything that needs the number itself.
    """

    __slots__ = ("_text", "terms")
    __array_priority__ = 1  # so that NumPy's numbers defer to these operators

    def __init__(self, terms: Terms) -> None:
        self.terms, self._text = terms, ""

    __add__, __radd__ = _arithmetic(_sum, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _sum(a, -b), operator.sub)
    __mul__, __rmul__ = _arithmetic(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_quotient, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), divmod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __eq__, __ne__ = _comparison("==", 1), _comparison("==", 1, negated=True)
    __ge__, __lt__ = _comparison(">=", 1), _comparison(">=", 1, negated=True)
    __le__, __gt__ = _comparison(">=", -1), _comparison(">=", -1, negated=True)

    def __neg__(self) -> Dim:
        return Dim({m: -c for m, c in self.terms.items()})

    def __abs__(self) -> Length:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return oracle.get().value_of(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __hash__(self) -> int:
        # In a layer, `length in {8, 12}` must not come out false merely because this is a symbol.
        return hash(int(self) if oracle.get().where else repr(self))

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        """Text that `parsing.evaluated` reads back."""
        if not self._text:
            ranked = sorted(self.terms.items(), key=lambda t: (t[1] < 0, not t[0], t[0]))
            text = " + ".join(_term_text(*term) for term in ranked)
            self._text = text.replace(" + -", " - ")
        return self._text


Length: TypeAlias = Any  # an int, or a Dim wherever lengths may be free


def _term_text(monomial: Monomial, coefficient: int) -> str:
    alone = len(monomial) == 1 and coefficient == 1
    factors = [f"({atom})" if atom.kind == "//" and not alone else atom for atom in monomial]
    number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
    return "-" * (coefficient < 0) + "*".join([*number, *factors])


def terms_of(length: Length) -> Terms:
    """Each product of atoms, with its coefficient. The constant's is the empty product."""
    return length.terms if isinstance(length, Dim) else {(): length} if length else {}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Length:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    sums = {m: c for m, c in sums.items() if c}
    if len(sums) > _MOST_TERMS or any(abs(c) > _LARGEST for c in sums.values()):
        raise UndecidedError("the lengths have become too intricate to follow")
    return Dim(sums) if any(sums) else sums.get((), 0)


def _dim(atom: Atom) -> Dim:
    return Dim({(atom,): 1})


def _atom(kind: Any, *arguments: Any) -> Dim:
    if kind == "//":
        text = "//".join(t if t.isalnum() else f"({t})" for t in map(repr, arguments))
    else:
        text = arguments[0] if kind == "name" else f"{kind}({', '.join(map(repr, arguments))})"
    if len(text) > _LONGEST_ATOM or any(isinstance(x, int) and x > _LARGEST for x in arguments):
        raise UndecidedError("the lengths have become too intricate to follow")
    atom = Atom(text)
    atom.kind, atom.arguments = kind, arguments
    return _dim(atom)


def _linear_atoms(length: Dim) -> list[tuple[Atom, int]]:
    """The atoms that are terms by themselves, each before any that it contains."""
    found = [(m[0], c) for m, c in length.terms.items() if len(m) == 1]
    return sorted(found, key=lambda pair: (-len(pair[0]), pair[0]))


def named(name: str) -> Dim:
    """A free length, which is at least 1."""
    return _atom("name", name)


def maximum(a: Length, b: Length) -> Length:
    if lowest(a - b) >= 0:
        return a
    if lowest(b - a) >= 0:
        return b
    for one, other in (a, b), (b, a):
        if (plainer := _without_lower_case(one, other)) is not None:
            return maximum(plainer, other)
    return _atom("max", *sorted((a, b), key=repr))


def _without_lower_case(length: Length, bound: Length) -> Length | None:
    """If a length is the larger of two cases, and one of them never passes a bound, the other.

    Without this, each slice such as x[1:-1] would double the expression of a length.
    """
    for atom, c in _linear_atoms(length) if isinstance(length, Dim) else ():
        if atom.kind == ("max" if c > 0 else "min"):
            cases = [length + c * (x - _dim(atom)) for x in atom.arguments]
            for lower, other in cases, cases[::-1]:
                if lowest(bound - lower) >= 0:
                    return other
    return None


def minimum(a: Length, b: Length) -> Length:
    if lowest(a - b) >= 0:
        return b
    return a if lowest(b - a) >= 0 else _atom("min", *sorted((a, b), key=repr))


def scaled(length: Length, scale: float, in_float32: bool = False) -> Length:
    """floor(length * scale), with the product rounded to float64 or float32 as resizing does."""
    kind = np.float32 if in_float32 else np.float64
    if not isinstance(length, Dim):
        result = np.floor(kind(length) * kind(scale))
        return result.astype(np.int64) if result.ndim else int(result)
    exact = Fraction(float(kind(scale)))
    if exact.numerator < 256:  # then the product needs no rounding
        return length * exact.numerator // exact.denominator
    return _atom("scaled32" if in_float32 else "scaled", length, float(scale))


def exact_quotient(a: Length, b: Length) -> Length | None:
    """a / b, if b divides a as a polynomial."""

    def leading(length: Length) -> tuple[Monomial, int]:
        return max(terms_of(length).items(), key=lambda term: (len(term[0]), term[0]))

    (atoms, coefficient), quotient = leading(b), 0
    while terms_of(a):
        top, factor = leading(a)
        if factor % coefficient or Counter(atoms) - Counter(top):
            return None
        left = tuple(sorted((Counter(top) - Counter(atoms)).elements()))
        term = polynomial([(left, factor // coefficient)])
        quotient, a = quotient + term, a - term * b
    return quotient


def names_in(length: Length) -> set[str]:
    atoms = {atom for monomial in terms_of(length) for atom in monomial}
    inner = (x for atom in atoms for x in atom.arguments if isinstance(x, Dim))
    return {str(atom) for atom in atoms if atom.kind == "name"}.union(*map(names_in, inner))


def substituted(length: Length, values: Mapping[str, Any]) -> Any:
    """The length with these values for its names: numbers, other Dims, or arrays of numbers."""

    def value(atom: Atom) -> Any:
        if atom.kind == "name":
            return values.get(atom, _dim(atom))
        if atom.kind.startswith("scaled"):
            inner, scale = atom.arguments
            return scaled(substituted(inner, values), scale, atom.kind == "scaled32")
        a, b = (substituted(x, values) for x in atom.arguments)
        if atom.kind == "//":
            return a // b
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            return np.minimum(a, b) if atom.kind == "min" else np.maximum(a, b)
        return minimum(a, b) if atom.kind == "min" else maximum(a, b)

    return sum(c * prod(map(value, m)) for m, c in terms_of(length).items())


def normalized(length: Dim) -> tuple[int, Dim, int]:
    """The length as factor * body + constant, where the factor is positive and the largest."""
    factor = gcd(*(c for m, c in length.terms.items() if m))
    body = Dim({m: c // factor for m, c in length.terms.items() if m})
    return factor, body, length.terms.get((), 0)


def lowest(length: Length, cases: int = _DEEPEST_CASES) -> float:
    """A number that the length is proved never to be below. It may be -inf."""
    if not isinstance(length, Dim):
        return length  # type: ignore[no-any-return]
    factor, body, constant = normalized(length)
    bound = sum(min(c * end for end in _range(m)) for m, c in body.terms.items())
    bound = max(bound, oracle.get().least.get(repr(body), -inf))
    if len(body.terms) > 1:  # the terms may rise and fall together, as in H - 2*(H//2)
        bound = max(bound, _lowest_by_cases(body, cases))
    return factor * bound + constant


def _lowest_by_cases(length: Dim, cases: int) -> float:
    """A bound from writing the outermost atom in terms of its arguments."""
    for atom, c in _linear_atoms(length):
        rest = length - c * _dim(atom)
        if atom.kind == "//" and isinstance(atom.arguments[1], int):
            top, bottom = atom.arguments  # the quotient lies within (bottom - 1) / bottom of exact
            bound = lowest(rest * bottom + c * top - max(c, 0) * (bottom - 1), cases)
            return -(-bound // bottom) if bound > -inf else bound
        if atom.kind in ("min", "max") and cases:
            either = min if (atom.kind == "min") == (c > 0) else max
            return either(lowest(rest + c * x, cases - 1) for x in atom.arguments)
    return -inf


def _range(monomial: Monomial) -> tuple[float, float]:
    def times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
        ends = [x * y if x and y else 0 for x, y in product(a, b)]
        return min(ends), max(ends)

    return reduce(times, map(_atom_range, monomial))


def _atom_range(atom: Atom) -> tuple[float, float]:
    facts, low, high = oracle.get(), 1.0, inf
    if atom in facts.ranges:
        return facts.ranges[atom]
    if atom.kind != "name":
        (a, b), (c, d) = ((lowest(x, 0), -lowest(-x, 0)) for x in atom.arguments)
        if atom.kind in ("min", "max"):
            low, high = (min(a, c), min(b, d)) if atom.kind == "min" else (max(a, c), max(b, d))
        elif atom.kind == "//" and isinstance(atom.arguments[1], int):
            low, high = (end // c if abs(end) < inf else end for end in (a, b))
        else:
            low, high = 0 if a >= 0 and c >= 0 else -inf, inf
    least, negated = facts.least, _term_text((atom,), -1)
    bounds = max(low, least.get(atom, -inf)), min(high, -least.get(negated, -inf))
    facts.ranges[atom] = bounds
    return bounds
