"""What the nodes prove of inputs whose rank or channels a file does not declare."""

from collections.abc import Mapping

from layerbook.ops.graph import Array
from layerbook.serialization.building.vocabulary import ACTIVATIONS
from layerbook.serialization.onnx.reading.graphs import Graph

_RANKS = {"Gemm": 2, "LSTM": 3, "GRU": 3, "RNN": 3, "DepthToSpace": 4, "SpaceToDepth": 4}
_CONVOLUTIONS = "Conv", "ConvTranspose", "FusedConv", "ConvInteger"
_KEEP_RANK = {name for name, _ in ACTIVATIONS.values()} | {
    "Identity", "Cast", "Clip", "Dropout", "Pad", "Resize", "Slice", "Softmax", "LogSoftmax",
    "BatchNormalization", "InstanceNormalization", "LayerNormalization", "QuantizeLinear",
    "DequantizeLinear", "GlobalAveragePool", "GlobalMaxPool",
}  # fmt: skip
_BROADCASTING = "Add", "Sub", "Mul", "Div"


def proved_ranks(
    graph: Graph, weights: Mapping[str, Array], declared: Mapping[str, int]
) -> dict[str, int]:
    """Ranks by tensor, followed back from those declared and from nodes that take only one."""
    ranks = dict(declared)
    for node in (each.proto for each in reversed(graph.nodes) if each.proto.input):
        lists = {each.name: len(each.ints) for each in node.attribute}
        source, after = node.input[0], ranks.get(node.output[0])
        constants = [weights[name].ndim for name in node.input if name in weights]
        rank = _RANKS.get(node.op_type, after if node.op_type in _KEEP_RANK else None)
        if node.op_type in _CONVOLUTIONS and node.input[1:] and node.input[1] in weights:
            rank = weights[node.input[1]].ndim
        elif "kernel_shape" in lists:
            rank = lists["kernel_shape"] + 2
        elif node.op_type == "Transpose":
            rank = lists.get("perm", after)
        elif node.op_type in _BROADCASTING and after and max(constants, default=after) < after:
            source, rank = node.input[-1] if source in weights else source, after
        if rank is not None:
            ranks.setdefault(source, rank)
    return ranks


def proved_channels(graph: Graph, weights: Mapping[str, Array]) -> dict[str, int]:
    """By tensor. A file may leave them free, although its first convolution does not."""
    channels = {}
    for node in (each.proto for each in graph.nodes if each.proto.op_type in ("Conv", "FusedConv")):
        if node.input[1:] and (weight := weights.get(node.input[1])) is not None:
            groups = next((each.i for each in node.attribute if each.name == "group"), 1)
            if weight.ndim > 2:
                channels[node.input[0]] = max(weight.shape[1] * groups, 0)
    return channels
