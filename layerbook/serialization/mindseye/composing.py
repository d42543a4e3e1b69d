"""Putting our layers together, with no more of them than a translation needs."""

from collections.abc import Sequence
from itertools import groupby

from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.serialization.mindseye.source import Ranks, Source, common_rank
from layerbook.serialization.shorthand import needed_links

IDENTITY = L.ActivationLayer(mode="Identity")


def chain(*layers: Layer | None) -> Layer:
    """The layers in a row, without those that are None."""
    present = [layer for layer in layers if layer is not None]
    if len(present) > 1:
        return L.PipelineNetwork(layers=tuple(present))
    return present[0] if present else IDENTITY


def wired(inputs: Sequence[str], /, **steps: tuple[Layer, *tuple[str, ...]]) -> Layer:
    """A network from `name=(layer, *its inputs)`. The last is the output."""
    layers = [step[0].replace(name=name) for name, step in steps.items()]
    links = needed_links(inputs, layers, {name: step[1:] for name, step in steps.items()})
    return L.DAGNetwork(inputs=tuple(inputs), layers=tuple(layers), links=links)


def by_remainder(axis: int, layers: Sequence[Layer]) -> Layer:
    """`layers[n % len(layers)]`, for the length n of an axis."""
    runs = [(layer, list(run)) for layer, run in groupby(range(len(layers)), layers.__getitem__)]
    if len(runs) == 1:
        return layers[0]
    return L.SwitchLayer(
        axis=axis,
        modulus=len(layers),
        ranges=tuple((run[0], run[-1]) for _, run in runs),
        layers=tuple(layer for layer, _ in runs),
    )


def each(source: Source, layer: Layer) -> Layer:
    return layer if source.ranks and len(source.ranks) == 1 else L.EachLayer(layer=layer)


def flat(source: Source, layer: Layer) -> Layer:
    """A layer that is written for flat samples, on samples of any shape."""
    return layer if source.rank == 2 else L.FlatLayer(layer=layer)


def flattened(source: Source) -> Layer | None:
    return None if source.rank == 2 else each(source, L.FlattenLayer())


_RANK_KEEPING = (
    L.ActivationLayer, L.BandReducerLayer, L.BiasLayer, L.BinaryLayer, L.ConcatLayer, L.CropLayer,
    L.FlatLayer, L.LocalResponseNormalizationLayer, L.PaddingLayer, L.ProductLayer, L.ScaleLayer,
    L.SliceLayer, L.SoftmaxLayer, L.StraightThroughLayer, L.SumLayer, L.TransposeLayer,
)  # fmt: skip


def rank_after(layer: Layer, ranks: Ranks) -> int | None:
    """The rank of a translation's output, if it is sure. It only serves to leave layers out."""
    match layer:
        case L.ConvolutionLayer() | L.FilterBankLayer() | L.PoolingLayer():
            return 4
        case L.FullyConnectedLayer() | L.FlattenLayer():
            return 2
        case L.ReshapeLayer():
            return len(layer.shape)
        case L.ExpandLayer():
            return layer.rank or (ranks[-1] if ranks else None)
        case L.EachLayer():
            return rank_after(layer.layer, (common_rank(ranks),))
        case L.SwitchLayer():
            return common_rank(tuple(rank_after(branch, ranks) for branch in layer.layers))
        case L.PipelineNetwork():
            for child in layer.layers:
                ranks = (rank_after(child, ranks),)
        case L.DAGNetwork() if not layer.outputs:
            known = dict(zip(layer.inputs, ranks or ()))
            for name, child in layer.children():
                taken = tuple(map(known.get, layer.links[name])) if name in layer.links else ranks
                known[name] = rank_after(child, taken)
                ranks = (known[name],)
        case L.ReductionLayer() if layer.keep_axes:
            pass
        case _ if not isinstance(layer, _RANK_KEEPING):
            return None
    return common_rank(ranks)
