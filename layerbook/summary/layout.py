"""The grid that boxes and edges stand on, in time and space that grow as the graph does.

Boxes stand in ranks, from the top down, and in columns. An edge bends only in the gap between
two ranks. It passes a rank in its source's column, if that can be kept clear, or else in a lane
between columns, which all the edges from that source share. So no edge crosses a box.

The grid holds whatever the boxes' sizes are. Those change as blocks fold, so web/layout.js turns
the grid into coordinates.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_LANES_TRIED = 64  # before opening another, which keeps the search short

Sources = Sequence[Sequence[int]]  # for each box, the positions of the earlier boxes that feed it


class Cell(NamedTuple):
    rank: int
    column: int
    lane: int | None  # to the right of the column, for the edges that leave this box


def arrange(boxes: Sources, inputs: int, outputs: int) -> list[Cell]:
    """The first `inputs` boxes go at the top, and the last `outputs` at the bottom."""
    ranks = _ranks(boxes, inputs, outputs)
    reaches: list[set[int]] = [set() for _ in boxes]  # the ranks that each box's edges go to
    for sources, rank in zip(boxes, ranks):
        for source in sources:
            reaches[source].add(rank)
    columns = _columns(boxes, ranks, reaches)
    lanes = _lanes(ranks, columns, reaches)
    return [Cell(ranks[i], columns[i], lanes.get(i)) for i in range(len(boxes))]


def _ranks(boxes: Sources, inputs: int, outputs: int) -> list[int]:
    ranks = [0] * inputs
    for sources in boxes[inputs:]:
        ranks.append(1 + max((ranks[source] for source in sources), default=0))
    inner = len(boxes) - outputs
    ranks[inner:] = [max(ranks[:inner], default=0) + 1] * outputs
    needed: dict[int, int] = {}
    for sources, rank in zip(boxes, ranks):
        for source in sources:
            needed[source] = min(needed.get(source, rank), rank)
    for i, rank in needed.items():
        if i >= inputs and not boxes[i]:  # a constant goes just above its first use
            ranks[i] = rank - 1
    return ranks


def _columns(boxes: Sources, ranks: list[int], reaches: list[set[int]]) -> list[int]:
    """Each box goes under its leftmost source, or as little to the right as there is room for."""
    by_rank = defaultdict(list)
    for i, rank in enumerate(ranks):
        by_rank[rank].append(i)
    columns, free_from = [0] * len(boxes), defaultdict[int, int](int)
    for rank, members in sorted(by_rank.items()):
        wishes = {i: min((columns[s] for s in boxes[i]), default=0) for i in members}
        column = 0
        for i in sorted(members, key=lambda i: (not boxes[i], wishes[i])):
            column = max(column, wishes[i])
            while free_from[column] > rank:
                column += 1
            columns[i] = column
            free_from[column] = min(reaches[i]) if len(reaches[i]) == 1 else rank + 1
    return columns


def _lanes(ranks: list[int], columns: list[int], reaches: list[set[int]]) -> dict[int, int]:
    """A lane for each box whose edges go to several ranks. Shorter ones lie nearer the column."""
    spans = sorted((max(to), -ranks[i], i) for i, to in enumerate(reaches) if len(to) > 1)
    lanes, gutters = {}, defaultdict[int, list[int]](list)
    for last, _, i in spans:
        ends = gutters[columns[i]]
        free = (lane for lane, end in enumerate(ends[:_LANES_TRIED]) if end <= ranks[i] + 1)
        lanes[i] = lane = next(free, len(ends))
        ends[lane : lane + 1] = [last]
    return lanes
