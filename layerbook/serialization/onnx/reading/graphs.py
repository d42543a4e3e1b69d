"""A graph as it is walked: the nodes that its outputs need, each after those that it takes from."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import onnx

from layerbook.errors import FormatError
from layerbook.ops.graph import Array

DOMAINS = "", "ai.onnx"


def shown(name: str | bytes) -> str:
    """A name from the file, fit for a message. Protobuf gives bytes where it is not UTF-8."""
    return f"{name!r:.100}"


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    position: int  # in the file, for messages about a node that has no name
    graphs: dict[str, "Graph"]  # by attribute, such as the branches of an If
    used: list[str] = field(default_factory=list)  # the outputs that something needs
    tensors: dict[str, Array] = field(default_factory=dict)  # its attributes, once they are read

    def takes(self) -> list[str]:
        """Its inputs, and what its graphs take from around them."""
        inner = (name for graph in self.graphs.values() for name in graph.takes)
        return [name for name in (*self.proto.input, *inner) if name]


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    outputs: list[str]
    takes: list[str]  # what it uses and no node of its own gives: inputs, weights, outer tensors


def ordered(graph: onnx.GraphProto) -> Graph:
    """Nodes keep the file's order as far as they can, and those that no output needs are gone."""
    nodes = [
        Node(node, position, {a.name: ordered(a.g) for a in node.attribute if a.HasField("g")})
        for position, node in enumerate(graph.node)
    ]
    makers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.proto.output):
            if makers.setdefault(name, node) is not node:
                raise FormatError(f"two nodes give {shown(name)}")
    outputs = [output.name for output in graph.output]
    needed = _after_their_sources([makers[name] for name in outputs if name in makers], makers)
    nodes = _after_their_sources(sorted(needed, key=lambda node: node.position), makers)
    used = dict.fromkeys([*(name for node in nodes for name in node.takes()), *outputs])
    for node in nodes:
        node.used = [name for name in node.proto.output if name in used]
    return Graph(nodes, outputs, [name for name in used if name not in makers])


def _after_their_sources(nodes: Sequence[Node], makers: dict[str, Node]) -> list[Node]:
    """These nodes and all that they depend on. It does not recurse, since a chain may be long."""
    done: dict[Node, None] = {}
    for root in nodes:
        path = {} if root in done else {root: iter(root.takes())}
        while path:
            node, names = path.popitem()
            name = next((n for n in names if n in makers and makers[n] not in done), None)
            if name is None:
                done[node] = None
                continue
            path[node] = names
            if makers[name] in path:
                raise FormatError(f"the graph has a cycle: {shown(name)} is computed from itself")
            path[makers[name]] = iter(makers[name].takes())
    return list(done)


def subgraphs(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The graphs in these nodes' attributes, at any depth."""
    for graph in (each.g for node in nodes for each in node.attribute if each.HasField("g")):
        yield graph
        yield from subgraphs(graph.node)


class Names:
    """Makes tensors' names unique in a whole file. ONNX lets two branches use the same ones."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken, self._numbers = set(_defined(graph)), count(1)
        self._rename_inside(graph.node, ChainMap())

    def make_unique(self, graph: onnx.GraphProto, outer: ChainMap[str, str] | None = None) -> None:
        """Rename what a graph inside the file's own defines, where those names are taken."""
        names = (ChainMap() if outer is None else outer).new_child(
            {name: self.new(name) for name in _defined(graph)}
        )
        sparse = (each.values for each in graph.sparse_initializer)
        for each in *graph.input, *graph.output, *graph.initializer, *sparse:
            if names.get(each.name, each.name) != each.name:
                each.name = names[each.name]
        for listed in (each for node in graph.node for each in (node.input, node.output)):
            for position, name in enumerate(listed):
                if names.get(name, name) != name:
                    listed[position] = names[name]
        self._rename_inside(graph.node, names)

    def _rename_inside(self, nodes: Sequence[onnx.NodeProto], names: ChainMap[str, str]) -> None:
        for each in (each for node in nodes for each in node.attribute if each.HasField("g")):
            self.make_unique(each.g, names)

    def new(self, name: str) -> str:
        new = name
        while new in self._taken:
            new = f"{next(self._numbers)}/{name}"  # its end may say that it is a weight
        self._taken.add(new)
        return new


def _defined(graph: onnx.GraphProto) -> list[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    given = (each.name for each in (*graph.input, *graph.initializer, *sparse))
    made = (name for node in graph.node for name in node.output)
    return [name for name in dict.fromkeys([*given, *made]) if name]
