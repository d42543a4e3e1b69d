"""The nodes and constants of the file. They are named last, once it is known which are needed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper, numpy_helper

from layerbook.ops.graph import Array
from layerbook.serialization.onnx.metadata import FIXED_NOTE, WEIGHT_NOTE


@dataclass
class Node:
    kind: str
    layer: str  # the path of the layer that it is part of
    inputs: list[str]
    attributes: dict[str, Any]
    outputs: list[str] = field(default_factory=list)


class Nodes:
    """Until `fill`, a tensor is known by a handle. The handle "" omits an optional input."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._arrays: dict[str, tuple[Array, str | None, bool]] = {}
        self._names = {"": ""}
        self._uses: Counter[str] = Counter()

    def reserve(self, name: str) -> str:
        """Add an input, whose handle is its name."""
        name = self._fresh(name)
        self._names[name] = name
        return name

    def add(self, node: Node) -> str:
        node.outputs.append(handle := f"\0node{len(self._nodes)}")
        self._nodes[handle] = node
        return handle

    def output(self, handle: str, position: int) -> str:
        """One of the outputs of the node whose first output has this handle."""
        outputs = self._nodes[handle].outputs
        outputs += [f"{handle}:{i}" for i in range(len(outputs), position + 1)]
        return outputs[position]

    def maker(self, handle: str | None) -> Node | None:
        return self._nodes.get(handle or "")

    def store(self, array: Array, key: str | None = None, learnt: bool = False) -> str:
        self._arrays[handle := f"\0array{len(self._arrays)}"] = array, key, learnt
        return handle

    def fill(self, graph: onnx.GraphProto, outputs: Sequence[tuple[str, str]]) -> list[str]:
        """Add to a graph all that these handles need, and give the names that they have there.

        Each comes with the name that it should have, which it gets unless an input has that.
        """
        names, needed = self._names, set()
        endings = [name if name == handle else self._fresh(name) for handle, name in outputs]
        for (handle, _), ending in zip(outputs, endings):
            if handle != ending and (handle in names or handle not in self._nodes):
                handle = self.add(Node("Identity", "", [handle], {}))
            names[handle] = ending
            needed.add(handle)
        nodes: list[tuple[Node, str]] = []
        for node in reversed(self._nodes.values()):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                # A layer's last node has the layer's own name.
                plain = node.layer and node.layer not in self._uses
                nodes.append((node, self._fresh(node.layer) if plain else ""))
        for node, name in reversed(nodes):
            name = name or self._fresh(f"{node.layer}/{node.kind}".lstrip("/"))
            for handle in node.inputs:
                if handle not in names:
                    array, key, learnt = self._arrays[handle]
                    names[handle] = self._fresh(key or f"{name}/constant")
                    graph.initializer.append(numpy_helper.from_array(array, names[handle]))
                    if array.dtype.kind == "f":
                        graph.initializer[-1].doc_string = WEIGHT_NOTE if learnt else FIXED_NOTE
            for i, handle in enumerate(node.outputs):
                names.setdefault(handle, self._fresh(f"{name}/output{i}") if i else name)
            taken, given = ([names[each] for each in part] for part in (node.inputs, node.outputs))
            graph.node.append(helper.make_node(node.kind, taken, given, name, **node.attributes))
        return endings

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name
