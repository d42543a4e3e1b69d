"""What cannot be read in a file, said once for each operator, with a count and a remedy."""

import re

from layerbook.serialization.onnx.reading.graphs import DOMAINS, Node, shown

_LACK = re.compile(r"supported|must be a constant|at most|export the model|depends on|intricate")
_CUT = "cut the graph before it with onnx.utils.extract_model, and do the rest in your own code"
_SIZE = "the size of its output depends on the data"
_RANDOM = [
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
]  # fmt: skip
_REMEDIES = {
    "NonZero": f"{_SIZE}; export a mask with torch.where in the place of x[mask], or {_CUT}",
    "Unique": f"{_SIZE}; {_CUT}",
    "NonMaxSuppression": f"{_SIZE}; export the detector without this last step, or {_CUT}",
    "Loop": "export the model with its loop unrolled, or export one step and repeat that yourself",
    **dict.fromkeys(
        _RANDOM, "it draws random numbers; export the model with its noise as an input"
    ),
}


def unsupported(node: Node) -> str:
    """The problem with a node whose operator cannot be read."""
    proto = node.proto
    if proto.domain not in DOMAINS:
        return (
            f"this operator of the domain {shown(proto.domain)} is not supported: "
            "export the model with standard operators alone, and without a runtime's optimiser"
        )
    remedy = _REMEDIES.get(proto.op_type, f"export the model without it, or {_CUT}")
    return f"this operator is not supported: {remedy}"


class Problems:
    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str], dict[Node, None]] = {}  # by operator and problem
        self._others: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._nodes or self._others)

    def add(self, node: Node | None, *problems: str) -> None:
        for problem in problems:
            if node is None:
                self._others[problem] = None
            else:
                self._nodes.setdefault((node.proto.op_type, problem), {})[node] = None

    def update(self, other: "Problems") -> None:
        for key, nodes in other._nodes.items():
            self._nodes.setdefault(key, {}).update(nodes)
        self._others |= other._others

    def are_of_support(self) -> bool:
        """Whether any is a lack of ours, and not a node that cannot work on what it is given."""
        return any(_LACK.search(problem) for problem in self.reasons())

    def reasons(self) -> list[str]:
        """The problems without their nodes' names, for nodes that the file itself does not have."""
        return [*(f"{operator}: {problem}" for operator, problem in self._nodes), *self._others]

    def lines(self) -> list[str]:
        lines = []
        for (operator, problem), (first, *rest) in self._nodes.items():
            name = shown(first.proto.name) if first.proto.name else first.position
            kind = f"({shown(operator)[1:-1]})"
            where = f"{len(rest) + 1} nodes {kind}, first {name}" if rest else f"node {name} {kind}"
            lines.append(f"{where}: {problem}")
        return [*lines, *self._others]
