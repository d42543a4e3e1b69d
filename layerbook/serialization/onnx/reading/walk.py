"""The walk through a file's nodes, which adds each to a builder and collects the problems."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import onnx
from pydantic import ValidationError

from layerbook.errors import FormatError, LayerbookError
from layerbook.serialization import limits
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS
from layerbook.serialization.building.operators.sequences import TensorList
from layerbook.serialization.building.operators.table import Unsupported
from layerbook.serialization.building.values import FIX_SIZE, Variable
from layerbook.serialization.onnx.reading import branches, definitions, functions, scans
from layerbook.serialization.onnx.reading.file import ModelFile
from layerbook.serialization.onnx.reading.graphs import DOMAINS, Graph, Node, ordered, shown
from layerbook.serialization.onnx.reading.nodes import NodeReader, schema_of
from layerbook.serialization.onnx.reading.problems import Problems, unsupported

_MOST_STEPS = 2 * limits.MOST_LAYERS  # nodes walked, with those of functions and branches
_MOST_FORKS, _MOST_CASES = 512, 16


class Walk(NodeReader):
    """A file's graph, added to a builder. It gives the outputs, unless it meets `problems`."""

    def __init__(self, file: ModelFile, builder: Builder) -> None:
        super().__init__(file, builder)
        self.problems = Problems()
        # What is left of each limit, which forks of a walk share.
        self._steps, self._forks = iter(range(_MOST_STEPS)), iter(range(_MOST_FORKS))
        self._cases = iter(range(_MOST_CASES - 1))

    def outputs(self) -> list[Variable]:
        with np.errstate(all="ignore"), self.builder.facts.active():
            return self._from(0)

    def _from(self, start: int) -> list[Variable]:
        """The graph's outputs, by its nodes from this one on."""
        nodes = self.file.graph.nodes
        for position in range(start, len(nodes)):
            try:
                self.run([nodes[position]])
            except branches.Fork as fork:
                if next(self._cases, None) is None:
                    raise FormatError(
                        f"If nodes may make {_MOST_CASES} cases of the sizes at most; {FIX_SIZE}"
                    ) from None
                return branches.each_way(self, fork.condition, partial(Walk._from, start=position))
        return self._outputs()

    def forked(self, builder: Builder) -> "Walk":
        """A walk that goes on from here with a fork of the builder, and has no problems yet."""
        if next(self._forks, None) is None:
            raise FormatError(f"a graph may have {_MOST_FORKS} branches that calls choose at most")
        fork = copy(self)
        fork.builder, fork.values, fork.problems = builder, dict(self.values), Problems()
        return fork

    def through(self, graph: Graph) -> list[Any]:
        """The outputs of a graph inside the file's own."""
        self.run(graph.nodes)
        return [
            self.value(name) if name else Unsupported("an optional output")
            for name in graph.outputs
        ]

    def _outputs(self) -> list[Variable]:
        variables = []
        for name in self.file.graph.outputs:
            try:
                if self.values.get(name, True) is not None:
                    variables.append(self.builder.variable(self.tensor(name)))
            except (LayerbookError, ValueError) as error:
                self.problems.add(None, f"output {shown(name)}: {error}")
        return variables

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if next(self._steps, None) is None:
                raise FormatError(f"reading a graph may take {_MOST_STEPS:,} nodes at most")
            self._step(node)

    def _step(self, node: Node) -> None:
        results = None
        try:
            results = self._results(node)
        except FormatError as error:
            self.problems.add(node, *error.problems)
        except ValidationError as error:
            found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            self.problems.add(node, *(line.removeprefix(": ") for line in found))
        except (LayerbookError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            # What NumPy and Python say of operands that break an operator's own rules.
            self.problems.add(node, f"its inputs or attributes do not fit: {error}")
        outputs = node.proto.output
        self.values.update(zip(outputs, results or [None] * len(outputs)))
        self.values.pop("", None)
        if any(isinstance(y, np.ndarray | TensorList) for y in results or ()):
            self.provenance.derive(node.proto, node.takes())

    def _results(self, node: Node) -> list[Any] | None:
        """One for each of a node's outputs, or None if an earlier problem keeps an input back."""
        proto = node.proto
        if definitions.defines(proto, self.builder.opset):
            return self._contributed(node) if self.has_inputs(proto) else None
        if proto.domain in DOMAINS and proto.op_type == "If":
            return branches.chosen(self, node)
        if proto.domain in DOMAINS and proto.op_type == "Scan":
            return scans.unrolled(self, node)
        if proto.op_type == "Identity" and isinstance(
            self.values.get(*proto.input[:1]), TensorList
        ):
            return [self.values[proto.input[0]]]
        schema = schema_of(proto, self.builder.opset) if proto.domain in DOMAINS else None
        is_defined = schema is not None and functions.has_definition(schema)
        if schema is not None and proto.op_type in OPERATORS:
            return self._own_or_defined(node, schema) if is_defined else self.applied(node)
        if not is_defined:
            raise FormatError(unsupported(node))
        return self._defined(node, schema, node.used) if self.has_inputs(proto) else None

    def _own_or_defined(self, node: Node, schema: Any) -> list[Any] | None:
        """Our function for an operator. ONNX's definition makes up for what that one lacks."""
        results, refusal = None, None
        try:
            if (results := self.applied(node)) is None:
                return None
        except FormatError as error:
            # A word that we do not know may well mean nothing to the definition either.
            if not self.has_inputs(node.proto) or self.has_unknown_word(node.proto):
                raise
            refusal = error
        own = dict(zip(node.proto.output, results or ()))
        lacking = [n for n in node.used if n not in own or isinstance(own[n], Unsupported)]
        try:
            defined = self._defined(node, schema, lacking) if lacking else []
        except FormatError:
            if refusal:
                raise refusal from None
            return results
        own |= {name: y for name, y in zip(node.proto.output, defined) if name in lacking}
        return [own.get(name) for name in node.proto.output]

    def _defined(self, node: Node, schema: Any, wanted: Sequence[str]) -> list[Any]:
        """The outputs of the function that defines a node's operator, as far as they are wanted."""
        proto = node.proto
        for each in proto.attribute:
            if each.name not in schema.attributes or schema.attributes[each.name].type != each.type:
                raise FormatError(f"attribute {shown(each.name)} is not supported")
        if not schema.min_input <= len(proto.input) <= schema.max_input:
            raise FormatError(f"it cannot take {len(proto.input)} inputs")
        inputs = [self.tensor(name) if name else None for name in proto.input]
        function = functions.definition(schema, proto, self.builder.opset, inputs)
        body = functions.called(function, proto, wanted)
        self.file.names.make_unique(body)
        given = dict(zip(wanted, self._expanded(node, body, functions.opset_of(function))))
        return [given.get(name) for name in proto.output]

    def _contributed(self, node: Node) -> list[Any]:
        proto = node.proto
        inputs = {name: self.tensor(name) for name in proto.input if name}
        body = definitions.in_standard_operators(proto, node.used, inputs, self.file.names)
        return self.padded(proto, self._expanded(node, body, definitions.OPSET))

    def _expanded(self, node: Node, body: onnx.GraphProto, opset: int | None) -> list[Any]:
        """The outputs of the nodes that stand for one of the file's."""
        graph, builder, name = ordered(body), self.builder, str(node.proto.name)
        for inner in body.node:
            # A plain name, such as Attention_0, becomes the module that holds these nodes.
            inner.name = name if "/" in name or not name else f"{name}/{inner.op_type}"
            inner.metadata_props.extend(
                each for each in node.proto.metadata_props if each.key.endswith("name_scopes")
            )
        self.provenance.add(body)
        outer = self.problems, builder.opset
        self.problems, builder.opset = Problems(), opset or builder.opset
        try:
            outputs = self.through(graph)
            reasons = self.problems.reasons()
        finally:
            self.problems, builder.opset = outer
        if reasons:
            raise FormatError(*(f"it is computed with {reason}" for reason in reasons))
        return outputs
