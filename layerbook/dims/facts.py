"""What is known and required of free lengths while a model is lowered.

A requirement is proved, refuted, or kept as a constraint. A branch is proved, refuted, or else an
error, unless `cases.each_case` is following every way that it could go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from layerbook.dims.algebra import Dim, Length, UndecidedError, lowest, minimum, normalized, oracle

Relation = Literal["==", "!=", ">="]


class Constraint(NamedTuple):
    """`difference` stands in this relation to 0. `text` says so for people."""

    difference: Dim
    relation: Relation
    text: str
    where: str


@dataclass
class Facts:
    constraints: list[Constraint] = field(default_factory=list)
    least: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    where: str = ""  # the layer that is being lowered
    tentative: bool = False  # while a requirement that fails would only choose another layer
    refutations: int = 0  # of requirements that involve a free length

    @contextmanager
    def active(self) -> Iterator[Facts]:
        token = oracle.variable.set(self)
        try:
            yield self
        finally:
            oracle.variable.reset(token)

    def proved(self, difference: Length, relation: Relation) -> bool | None:
        """Whether the relation to 0 holds at every size, or at none. None if neither is proved."""
        if relation == ">=":
            return True if lowest(difference) >= 0 else False if lowest(-difference) > 0 else None
        if isinstance(difference, Dim):
            factor, _, constant = normalized(difference)
            low, high = lowest(difference), -lowest(-difference)
            if not constant % factor and low <= 0 <= high and not self._excludes(difference):
                return relation == "==" if low == high else None
            return relation == "!="
        return bool(difference == 0) == (relation == "==")

    def _excludes(self, difference: Dim) -> bool:
        texts = repr(difference), repr(-difference)
        return any(c.relation == "!=" and repr(c.difference) in texts for c in self.constraints)

    def expect(self, difference: Length, relation: Relation, text: Callable[[], str]) -> bool:
        """False if the relation can never hold. Otherwise it is taken to hold from now on."""
        holds = self.proved(difference, relation)
        if holds is None and self.tentative and relation != "!=":
            holds = self.branch(difference, relation)
        elif holds is None:
            self.assume(Constraint(difference, relation, text(), self.where))
        self.refutations += holds is False
        return holds is not False

    def assume(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)
        if constraint.relation != "!=":
            self._learn(constraint.difference)
        if constraint.relation == "==":
            self._learn(-constraint.difference)

    def _learn(self, difference: Length) -> None:
        """Note that this is at least 0, and what follows for the lengths inside it."""
        if not isinstance(difference, Dim):
            return
        factor, body, constant = normalized(difference)
        least = -(constant // factor)
        self.ranges.clear()
        self.least[repr(body)] = max(least, self.least.get(repr(body), least))
        ((atom, *others), sign), *more = body.terms.items()
        if others or more:
            return
        if atom.kind == "//" and isinstance(atom.arguments[1], int):
            top, bottom = atom.arguments
            self._learn(top - least * bottom if sign > 0 else (1 - least) * bottom - 1 - top)
        elif atom.kind == ("min" if sign > 0 else "max"):
            for argument in atom.arguments:
                self._learn(sign * argument - least)

    def decide(self, difference: Length, relation: Literal["==", ">="]) -> bool:
        holds = self.proved(difference, relation)
        return self.branch(difference, relation) if holds is None else holds

    def branch(self, difference: Dim, relation: Literal["==", ">="]) -> bool:
        raise UndecidedError(f"what it does depends on whether {difference} {relation} 0")

    def value_of(self, length: Dim) -> int:
        if (low := lowest(length)) == -lowest(-length):
            return int(low)
        return self.specialize(length)

    def specialize(self, length: Dim) -> int:
        raise UndecidedError(f"it needs {length} as a number, and that length is free")


class _NoFacts(Facts):
    """For arithmetic outside any lowering, which has nowhere to keep a constraint."""

    def expect(self, difference: Length, relation: Relation, text: Callable[[], str]) -> bool:
        return self.proved(difference, relation) is not False


def current() -> Facts:
    facts = oracle.get()
    assert isinstance(facts, Facts)
    return facts


oracle.default = _NoFacts()
_ONLY_INTS = {int}.issuperset


@contextmanager
def tentatively() -> Iterator[None]:
    """For code that tries a layer, and takes another if it does not fit. Requirements branch."""
    facts = Facts() if current() is oracle.default else current()
    before, facts.tentative = facts.tentative, True
    try:
        yield
    finally:
        facts.tentative = before


@contextmanager
def supposing(difference: Length) -> Iterator[None]:
    """For reasoning about the sizes at which `difference` is at least 0. Nothing is kept of it."""
    facts = Facts(least=dict(current().least))
    with facts.active():
        facts.expect(difference, ">=", str)
        yield


def expect_equal(a: Length, b: Length) -> bool:
    """Require two lengths to be equal. False if they never are."""
    if not isinstance(a, Dim) and not isinstance(b, Dim):
        return bool(a == b)
    return current().expect(a - b, "==", lambda: f"{a} = {b}")


def expect_at_least(a: Length, b: Length) -> bool:
    """Require a >= b. False if it never is."""
    if not isinstance(a, Dim) and not isinstance(b, Dim):
        return bool(a >= b)
    return current().expect(a - b, ">=", lambda: f"{a} >= {b}")


def expect_broadcast(a: Length, b: Length) -> bool:
    """Require that two lengths, neither known to be 1, are equal or that one is 1.

    Lengths that always differ are refused, though the smaller may be 1 at the very smallest size.
    """
    facts = current()
    if facts.proved(a - b, "==") is False or known_at_least(minimum(a, b), 2):
        return expect_equal(a, b)
    return facts.expect((a - b) * (minimum(a, b) - 1), "==", lambda: f"{a} = {b}")


def are_numbers(*shapes: Sequence[Length]) -> bool:
    """Whether shapes have no free lengths, as in every call, so that nothing needs a proof."""
    return _ONLY_INTS(map(type, chain(*shapes)))


def expect_same_shape(a: Sequence[Length], b: Sequence[Length]) -> bool:
    if are_numbers(a, b):
        return tuple(a) == tuple(b)
    # Numbers go first, so that a mistake in them is never put down to the free lengths.
    pairs = sorted(zip(a, b), key=lambda pair: any(isinstance(n, Dim) for n in pair))
    return len(a) == len(b) and all(expect_equal(*pair) for pair in pairs)


def known_equal(a: Length, b: Length) -> bool:
    """Whether equality is proved. This is for choices that are right either way."""
    if type(difference := a - b) is int:
        return not difference
    return bool(
        current().proved(difference, "==") if isinstance(difference, Dim) else not difference
    )


def known_at_least(a: Length, b: Length) -> bool:
    return lowest(a - b) >= 0


def same_shape(a: Sequence[Length], b: Sequence[Length]) -> bool:
    """Whether two shapes are proved to be the same."""
    return len(a) == len(b) and all(map(known_equal, a, b))
