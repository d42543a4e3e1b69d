"""Finding sizes that meet a model's constraints, or showing that there are none."""

from collections.abc import Iterator, Sequence
from math import inf, lcm, prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.dims.algebra import Length, lowest, named, names_in, substituted, terms_of
from layerbook.dims.facts import Constraint, Facts, known_equal

# Constraints on one name are made of divisions by strides, so past its least value they repeat
# with the network's total stride. This many values cover every stride up to that.
_PERIOD = 1 << 18
_QUICK = 1 << 9  # values of each name that are tried first, and nearly always suffice
_MOST_COMBINATIONS = 1 << 22
_MOST_REMAINDERS = 512


class Solution(NamedTuple):
    """Either sizes, or constraints that no sizes meet, or neither if the search gave up."""

    sizes: dict[str, int] | None = None
    conflict: tuple[Constraint, ...] = ()


def solve(facts: Facts, names: Sequence[str] = (), near: Any = 1) -> Solution:
    """Values for these names and all that are constrained, from `near` upwards if possible.

    `near` is a number, or a dict of them by name.
    """
    sizes: dict[str, int] = {}
    gave_up = False
    with facts.active():
        for group, constraints in _independent(facts.constraints, names):
            starts = {n: near.get(n, 1) if isinstance(near, dict) else near for n in group}
            for start, count in (starts, _QUICK), (starts, _PERIOD), ({}, _PERIOD):
                try:
                    found = _search(group, constraints, start, count)
                except OverflowError:  # of NumPy's integers, far past any size that could be run
                    found = Solution()
                if found.sizes is not None:
                    sizes |= found.sizes
                    break
            else:
                if found.conflict:
                    return found
                gave_up = True
    return Solution(None if gave_up else sizes)


def _independent(
    constraints: Sequence[Constraint], names: Sequence[str]
) -> Iterator[tuple[list[str], list[Constraint]]]:
    """Groups of names that no constraint joins, each with its constraints."""
    used = [names_in(each.difference) for each in constraints]
    groups: list[set[str]] = []
    for joined in *({name} for name in names), *used:
        touched = [group for group in groups if group & joined]
        groups = [group for group in groups if not group & joined] + [joined.union(*touched)]
    for group in groups:
        yield sorted(group), [each for each, own in zip(constraints, used) if own & group]


def _search(
    names: list[str], constraints: list[Constraint], start: dict[str, int], count: int
) -> Solution:
    candidates, is_whole = {}, True
    for name in names:
        own = [each for each in constraints if names_in(each.difference) == {name}]
        low, high = max(int(lowest(named(name))), start.get(name, 1)), _highest(name, constraints)
        values = np.arange(low, min(low + count, high + 1), dtype=np.int64)
        for i, each in enumerate(own):
            if not len(values := values[holds(each, {name: values})]):
                return Solution(conflict=tuple(own[: i + 1]))
        candidates[name], is_whole = values, is_whole and high < low + count
    if prod(map(len, candidates.values())) > min(count**2, _MOST_COMBINATIONS):
        share = int(min(count**2, _MOST_COMBINATIONS) ** (1 / len(names)))
        candidates, is_whole = {name: values[:share] for name, values in candidates.items()}, False
    grid = dict(zip(names, (axis.ravel() for axis in np.meshgrid(*candidates.values()))))
    joint = [each for each in constraints if len(names_in(each.difference)) > 1]
    for each in joint:
        kept = holds(each, grid)
        grid = {name: values[kept] for name, values in grid.items()}
    if not len(grid[names[0]]):
        return Solution(conflict=tuple(joint) if is_whole else ())
    best = np.argmin(sum(grid.values()))
    return Solution({name: int(values[best]) for name, values in grid.items()})


def _highest(name: str, constraints: list[Constraint]) -> float:
    """A power of two that the name is proved to stay below, or its known bound, or infinity."""
    known = -lowest(-named(name))
    joint = [each for each in constraints if len(names_in(each.difference)) > 1]
    for bits in range(1, 13) if joint and known == inf else ():
        larger = Facts(least={name: 1 << bits})
        with larger.active():
            if any(larger.proved(each.difference, each.relation) is False for each in joint):
                return 1 << bits
    return known


def always_equal(a: Length, b: Length) -> bool:
    """A stronger and slower `known_equal`, which sees that H//2 + (H + 1)//2 is H.

    If divisions repeat with period P, it proves the equality for each remainder of H modulo P.
    """
    difference = a - b
    if known_equal(a, b) or len(names := names_in(difference)) != 1:
        return known_equal(a, b)
    (name,), period = names, _period(difference)
    least, k = int(lowest(named(name))), named("k#") - 1
    return period <= _MOST_REMAINDERS and all(
        known_equal(substituted(difference, {name: period * k + first}), 0)
        for first in range(least, least + period)
    )


def _period(length: Length) -> int:
    periods = []
    for atom in {atom for monomial in terms_of(length) for atom in monomial}:
        if atom.kind == "//" and isinstance(atom.arguments[1], int):
            periods.append(_period(atom.arguments[0]) * atom.arguments[1])
        elif atom.kind in ("min", "max"):
            periods += map(_period, atom.arguments)
    return lcm(*periods)


def holds(constraint: Constraint, values: dict[str, Any]) -> Any:
    with np.errstate(all="ignore"):
        difference = substituted(constraint.difference, values)
    return {"==": np.equal, "!=": np.not_equal, ">=": np.greater_equal}[constraint.relation](
        difference, 0
    )
