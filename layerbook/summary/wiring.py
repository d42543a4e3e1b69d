"""What feeds what, among the layers directly inside one layer. It needs no shapes."""

from typing import NamedTuple

from layerbook.layers import DAGNetwork, PipelineNetwork
from layerbook.layers.networks import split_source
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
        return _linked(layer)
    if isinstance(layer, PipelineNetwork):
        return in_a_row(count)
    if layer.is_container:  # each of its layers stands between its input and its output
        return Wiring(["input"], [[0]] * count, [("output", list(range(1, count + 1)))])
    return None


def in_a_row(count: int) -> Wiring:
    return Wiring(["input"], [[i] for i in range(count)], [("output", [count])])


def _linked(network: DAGNetwork) -> Wiring:
    sources = network.sources()
    order = {name: i for i, name in enumerate([*network.inputs, *sources])}

    def positions(*names: str) -> list[int]:
        return [order[split_source(name, order)[0]] for name in names]

    named = [(name, positions(name)) for name in network.outputs or ()]
    outputs = named or [("output", positions(*network.output_sources()))]
    return Wiring(list(network.inputs), [positions(*each) for each in sources.values()], outputs)
