"""Our own definitions, in standard nodes, of operators that today's ONNX does not have."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from pydantic import TypeAdapter, ValidationError

from layerbook.errors import FormatError
from layerbook.serialization.building.values import Operand
from layerbook.serialization.onnx.reading.graphs import Names, shown

OPSET = 23  # of the nodes that stand for them
_DEFINITIONS: dict[tuple[str, str], Callable[..., str | list[str]]] = {}


class Body:
    """Makes nodes. Tensors are names, an absent one is "", and anything else is a constant."""

    def __init__(self, inputs: Mapping[str, Operand], names: Names) -> None:
        self.inputs, self._names = inputs, names
        self.graph = onnx.GraphProto()

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """The outputs of a node that has so many."""
        given: list[Any] = [
            x if isinstance(x, str | bytes) else self("Constant", value=_tensor(x)) for x in inputs
        ]
        outputs = [self._names.new(operator) for _ in range(count)]
        self.graph.node.append(helper.make_node(operator, given, outputs, **attributes))
        return outputs

    def plus(self, x: str, *terms: str) -> str:
        """x and the terms that are not absent."""
        for term in filter(None, terms):
            x = self("Add", x, term)
        return x

    def like(self, x: str, value: float) -> np.ndarray:
        """A number in the type of one of the node's inputs."""
        return np.array(value, self.inputs[x].dtype)


_validator: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _tensor(values: Any) -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(values))


def definition(name: str, domain: str) -> Callable[[Any], Any]:
    """Registers a function of a Body, the names of the inputs and, by keyword, the attributes."""
    return lambda function: _DEFINITIONS.setdefault((domain, name), function)


def defines(node: onnx.NodeProto, opset: int) -> bool:
    if (node.domain, node.op_type) not in _DEFINITIONS:
        return False
    return bool(node.domain) or not onnx.defs.has(node.op_type, opset)


def in_standard_operators(
    node: onnx.NodeProto, wanted: Sequence[str], inputs: Mapping[str, Operand], names: Names
) -> onnx.GraphProto:
    """The nodes that stand for one. An output that is not wanted, or not given, has no name."""
    function, body = _DEFINITIONS[node.domain, node.op_type], Body(inputs, names)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    slots = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    taken = {each.name: each.annotation for each in parameters[len(slots) :]}
    for name, value in attributes.items():
        if name not in taken:
            raise FormatError(f"attribute {shown(name)} is not supported")
        try:
            _validator(taken[name]).validate_python(value, strict=True)
        except ValidationError:
            raise FormatError(f"{name} {value!r:.60} is not supported") from None
    count = len(node.input) if slots[-1].kind == slots[-1].VAR_POSITIONAL else len(slots)
    if extra := [name for name in node.input[count:] if name]:
        raise FormatError(f"its input {shown(extra[0])} is not supported")
    results = function(body, *node.input[:count], **attributes)
    for name, own in zip(node.output, results if isinstance(results, list) else [results]):
        body.graph.output.add(name=own if name in wanted else "")
    return body.graph
