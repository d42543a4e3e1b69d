"""What feeds what, among the layers directly inside one layer. It needs no shapes."""

from typing import NamedTuple

from layerbook.layers import DAGNetwork, PipelineNetwork
from layerbook.summary.rows import Row


class Wiring(NamedTuple):
    """Sources are positions in the list of the inputs and then the layers."""

    inputs: list[str]
    sources: list[list[int]]  # of each layer
    outputs: list[tuple[str, list[int]]]


def wiring(row: Row) -> Wiring | None:
    """None for a layer that may do work of its own between the layers in it."""
    layer, count = row.layer, len(row.inside)
    if isinstance(layer, DAGNetwork):
        return _linked(layer, row)
    if isinstance(layer, PipelineNetwork):
        return in_a_row(count)
    if layer.routes_only:  # each of its layers stands between its input and its output
        return Wiring(["input"], [[0]] * count, [("output", list(range(1, count + 1)))])
    return None


def in_a_row(count: int) -> Wiring:
    return Wiring(["input"], [[i] for i in range(count)], [("output", [count])])


def _linked(network: DAGNetwork, row: Row) -> Wiring:
    names = [*network.inputs, *(inner.name for inner in row.inside)]
    positions = {name: i for i, name in enumerate(names)}

    def position(source: str) -> int:
        return positions[source if source in positions else source.rpartition(":")[0]]

    sources, latest = [], list(range(len(network.inputs)))
    for inner in row.inside:
        if inner.name in network.links:
            latest = [position(source) for source in network.links[inner.name]]
        sources.append([] if inner.layer.input_counts() == range(1) else latest)
        latest = [positions[inner.name]]
    outputs = [(name, [position(name)]) for name in network.outputs or ()]
    return Wiring(list(network.inputs), sources, outputs or [("output", latest)])
