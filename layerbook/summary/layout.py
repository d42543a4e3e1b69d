"""Where boxes and edges go, in time and space that grow as the graph does.

Boxes stand in ranks, from the top down, and in columns. An edge bends only in the gap between
two ranks. It passes a rank in its source's column, if that can be kept clear, or else in a lane
between columns, which all the edges from that source share. So no edge crosses a box.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_GAP, _WIDEST_GAP = 20, 64  # between ranks; an edge that goes far sideways gets more
_MARGIN = 20  # beside a column
_LANE = 9
_ARRIVALS = 16  # between the edges into one box
_LANES_TRIED = 64  # before opening another, which keeps the search short

Point = tuple[int, int]


class Box(NamedTuple):
    """Edges meet a box on its axis, which is `left` from one side and `right` from the other."""

    left: int
    right: int
    height: int
    sources: Sequence[int] = ()  # positions of earlier boxes


class Edge(NamedTuple):
    """From each point to the next is straight down, or a bend within one gap."""

    source: int
    target: int
    points: list[Point]


@dataclass
class Layout:
    """The first column's axis is at x = 0."""

    places: list[Point]  # of the top of each box's axis
    edges: list[Edge]
    left: int
    right: int
    height: int


def arrange(boxes: Sequence[Box], inputs: int, outputs: int) -> Layout:
    """The first `inputs` boxes go at the top, and the last `outputs` at the bottom."""
    ranks = _ranks(boxes, inputs, outputs)
    reaches: list[set[int]] = [set() for _ in boxes]  # the ranks that each box's edges go to
    for box, rank in zip(boxes, ranks):
        for source in box.sources:
            reaches[source].add(rank)
    columns = _columns(boxes, ranks, reaches)
    lanes = _lanes(ranks, columns, reaches)

    lefts, rights, gutters = ([0] * (max(columns) + 1) for _ in range(3))
    for i, (box, column) in enumerate(zip(boxes, columns)):
        lefts[column], rights[column] = max(lefts[column], box.left), max(rights[column], box.right)
        gutters[column] = max(gutters[column], _MARGIN + lanes[i] * _LANE if i in lanes else 0)
    steps = (r + g + _MARGIN + left for r, g, left in zip(rights, gutters, lefts[1:]))
    axes = list(accumulate(steps, initial=0))
    xs = [axes[column] for column in columns]
    via = {i: xs[i] + rights[columns[i]] + _MARGIN + lane * _LANE for i, lane in lanes.items()}

    def x_above(source: int, target: int) -> int:
        """Where an edge is as it enters the gap above its target."""
        return via[source] if source in via and ranks[target] > ranks[source] + 1 else xs[source]

    heights, sideways = [0] * (max(ranks) + 1), [0] * (max(ranks) + 1)
    for i, (box, rank) in enumerate(zip(boxes, ranks)):
        heights[rank] = max(heights[rank], box.height)
        for source in box.sources:
            x, first = x_above(source, i), ranks[source]
            sideways[first] = max(sideways[first], abs(x - xs[source]))
            sideways[rank - 1] = max(sideways[rank - 1], abs(x - xs[i]))
    gaps = (min(_GAP + distance // 12, _WIDEST_GAP) for distance in sideways[:-1])
    tops = list(accumulate((height + gap for height, gap in zip(heights, gaps)), initial=0))
    bottoms = [top + height for top, height in zip(tops, heights)]

    edges = []
    for i, (box, rank) in enumerate(zip(boxes, ranks)):
        arriving = sorted((x_above(source, i), source) for source in box.sources)
        ends = _spread([x for x, _ in arriving], xs[i], min(box.left, box.right))
        for (x, source), end in zip(arriving, ends):
            first = ranks[source]
            points = [(xs[source], tops[first] + boxes[source].height)]
            points.append((xs[source], bottoms[first]))
            if rank > first + 1:
                points += [(x, tops[first + 1]), (x, bottoms[rank - 1])]
            edges.append(Edge(source, i, list(dict.fromkeys([*points, (end, tops[rank])]))))
    places = [(x, tops[rank]) for x, rank in zip(xs, ranks)]
    return Layout(places, edges, lefts[0], axes[-1] + rights[-1] + gutters[-1], bottoms[-1])


def _ranks(boxes: Sequence[Box], inputs: int, outputs: int) -> list[int]:
    ranks = [0] * inputs
    for box in boxes[inputs:]:
        ranks.append(1 + max((ranks[source] for source in box.sources), default=0))
    inner = len(boxes) - outputs
    ranks[inner:] = [max(ranks[:inner], default=0) + 1] * outputs
    needed: dict[int, int] = {}
    for box, rank in zip(boxes, ranks):
        for source in box.sources:
            needed[source] = min(needed.get(source, rank), rank)
    for i, rank in needed.items():
        if i >= inputs and not boxes[i].sources:  # a constant goes just above its first use
            ranks[i] = rank - 1
    return ranks


def _columns(boxes: Sequence[Box], ranks: list[int], reaches: list[set[int]]) -> list[int]:
    """Each box goes under its leftmost source, or as little to the right as there is room for."""
    by_rank = defaultdict(list)
    for i, rank in enumerate(ranks):
        by_rank[rank].append(i)
    columns, free_from = [0] * len(boxes), defaultdict[int, int](int)
    for rank, members in sorted(by_rank.items()):
        wishes = {i: min((columns[s] for s in boxes[i].sources), default=0) for i in members}
        column = 0
        for i in sorted(members, key=lambda i: (not boxes[i].sources, wishes[i])):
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


def _spread(xs: list[int], axis: int, room: int) -> list[int]:
    """Where edges from these ascending places end. One that comes straight down stays straight."""
    middle = xs.index(axis) if axis in xs else (len(xs) - 1) / 2
    step = min(_ARRIVALS, room * 0.9 / max(len(xs), 1))
    return [axis + round((i - middle) * step) for i in range(len(xs))]
