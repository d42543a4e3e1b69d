"""Following code that branches on free lengths down each way that it can go."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from layerbook.dims.algebra import Dim, names_in, substituted
from layerbook.dims.facts import Constraint, Facts
from layerbook.dims.solving import solve

Result = TypeVar("Result")


@dataclass
class Case(Facts):
    """The facts along one path. A branch follows `answers`, and adds its own past their end."""

    answers: list[bool] = field(default_factory=list)
    near: Any = 1  # from where the values of a free length are counted: see `solve`
    specialized: bool = False  # whether code needed a free length's number, and was given one
    _asked: int = 0

    def branch(self, difference: Dim, relation: Literal["==", ">="]) -> bool:
        # The way that large sizes go comes first, since most models are meant for those.
        large = dict.fromkeys(names_in(difference), 2**20)
        return self._answer(
            difference, relation, relation == ">=" and substituted(difference, large) >= 0
        )

    def specialize(self, length: Dim) -> int:
        """One case for each value that the length can have."""
        while (sizes := solve(self, sorted(names_in(length)), self.near).sizes) is not None:
            self.specialized, number = True, int(substituted(length, sizes))
            if self._answer(length - number, "==", True):
                return number
        return super().specialize(length)

    def _answer(self, difference: Dim, relation: Literal["==", ">="], first: bool) -> bool:
        if self._asked == len(self.answers):
            self.answers.append(first)
        holds, self._asked = self.answers[self._asked], self._asked + 1
        if holds:
            self.assume(Constraint(difference, relation, f"{difference} {relation} 0", self.where))
        elif relation == "==":
            self.assume(Constraint(difference, "!=", f"{difference} != 0", self.where))
        else:
            self.assume(Constraint(-difference - 1, ">=", f"{difference} < 0", self.where))
        return holds


def each_case(run: Callable[[], Result], near: Any = 1) -> Iterator[tuple[Case, Result]]:
    """Runs a function once for each path through it. There may be no end to them."""
    pending: list[list[bool]] = [[]]
    while pending:
        case = Case(answers=pending.pop(), near=near)
        given = len(case.answers)
        with case.active():
            result = run()
        answers = case.answers
        pending += ([*answers[:i], not answers[i]] for i in range(given, len(answers)))
        yield case, result
