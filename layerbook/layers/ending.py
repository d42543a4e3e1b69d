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
    if isinstance(layer, DAGNetwork):
        inside, sources = dict(layer.children()), layer.sources()
        names = layer.output_sources()
        while names and names[0] in inside:
            yield from from_the_end(inside[names[0]])
            names = sources[names[0]]
    elif isinstance(layer, Network):
        for inner in reversed(layer.layers):
            yield from from_the_end(inner)
