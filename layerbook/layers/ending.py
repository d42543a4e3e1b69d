"""How a network ends, which tells what its outputs mean."""

from collections.abc import Iterator

from layerbook.layers.base import Layer
from layerbook.layers.networks import DAGNetwork, Network
from layerbook.layers.pooling import DropoutLayer
from layerbook.layers.shaping import FlattenLayer, ReshapeLayer

KEEP_VALUES = (Network, FlattenLayer, ReshapeLayer, DropoutLayer)


def from_the_end(layer: Layer) -> Iterator[Layer]:
    """A layer, then those inside it that its output has come through, latest first."""
    yield layer
    if isinstance(layer, Network) and layer.layers:
        inside = dict(layer.children())
        before = dict(zip(inside, ["", *inside]))
        name = list(inside)[-1]
        if isinstance(layer, DAGNetwork):
            before |= {user: sources[0] for user, sources in layer.links.items() if sources}
            name = layer.outputs[0] if layer.outputs else name
        while name in inside:
            yield from from_the_end(inside[name])
            name = before[name]
