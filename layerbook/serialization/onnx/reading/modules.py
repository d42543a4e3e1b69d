"""Which module of the original program each node came from, as far as its exporter tells."""

import re

import onnx


class Modules:
    def __init__(self, graph: onnx.GraphProto) -> None:
        # Keras starts every name with the model's, and PyTorch's TorchScript exporter with "/".
        names = [str(node.name) for node in graph.node]
        firsts = {name.partition("/")[0] for name in names if name.count("/") > 1}
        self._root = f"{firsts.pop()}/" if len(firsts) == 1 else "/"

    def of(self, node: onnx.NodeProto) -> str | None:
        """The node /layer1/layer1.0/conv1/Conv is from layer1.0.conv1. None if nothing tells."""
        for each in node.metadata_props:
            if each.key == "pkg.torch.onnx.name_scopes":  # the modules around it, then its own name
                return str(["", *re.findall(r"'([^']*)'", str(each.value))[:-1]][-1])
        name = str(node.name).partition(";")[0]  # TensorFlow Lite joins those of fused nodes
        if "/" not in name:
            return None
        parts = name.removeprefix(self._root).split("/")[:-1]
        # An element of a list repeats the list's name.
        return ".".join(
            part for part, after in zip(parts, [*parts[1:], ""]) if not after.startswith(f"{part}.")
        )


def label(node: onnx.NodeProto, weight: str) -> str:
    """A path for a node's layer, from the name of its weight or a plain name of its own."""
    owner, _, field = weight.rpartition(".")
    if owner and field == "weight":
        return owner
    # Exporters number the nodes that they have no name for: Conv_12, node_relu_3, n7.
    name = str(node.name)
    is_numbered = re.fullmatch(rf"node_.*|(n|{re.escape(str(node.op_type))})?_*\d*", name)
    return "" if is_numbered or "/" in name else name
