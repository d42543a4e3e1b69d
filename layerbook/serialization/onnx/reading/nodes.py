"""Applying one of the builder's operators to a node: its attributes, inputs and weights."""

import inspect
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Literal, get_args, get_origin

import numpy as np
import onnx

from layerbook.errors import FormatError
from layerbook.layers import ConstantLayer
from layerbook.ops.graph import Array, DType
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS
from layerbook.serialization.building.operators.sequences import TensorList
from layerbook.serialization.building.operators.table import Unsupported
from layerbook.serialization.building.values import ShapeTensor, Static, Variable, number
from layerbook.serialization.onnx.reading.file import ModelFile, dtype_of
from layerbook.serialization.onnx.reading.graphs import Node, shown
from layerbook.serialization.onnx.reading.modules import Modules, label
from layerbook.serialization.onnx.reading.provenance import TAKE_DATA, TAKE_WEIGHTS, Provenance, Use

_CONSTANT, _STATIC = (Array, Array | None), (Static, Static | None)


class NodeReader:
    def __init__(self, file: ModelFile, builder: Builder) -> None:
        self.file, self.builder = file, builder
        # Each tensor so far, or None after a problem, so that it is reported once.
        self.values: dict[str, Any] = {**file.weights, **{x.name: x for x in builder.inputs}}
        self.provenance = Provenance(file.model)
        self._modules = Modules(file.model.graph)
        self._first_owners: dict[Hashable, Hashable] = {}
        self._matrices: dict[Use, Array] = {}
        self._copies: dict[Hashable, Array] = {}

    def applied(self, node: Node) -> list[Any] | None:
        """One result for each output, or None if an earlier problem keeps an input back."""
        attributes = self._attributes(node.proto, node.tensors)
        if self.has_inputs(node.proto):
            return self.padded(node.proto, self._applied(node.proto, attributes))
        self._inputs(node.proto)  # those that did arrive may have problems of their own
        return None

    def has_inputs(self, node: onnx.NodeProto) -> bool:
        return all(self.values.get(name, True) is not None for name in node.input)

    def padded(self, node: onnx.NodeProto, results: list[Any]) -> list[Any]:
        missing = range(len(results), len(node.output))
        return [*results, *(Unsupported(f"output {i} of {node.op_type!s:.40}") for i in missing)]

    def has_unknown_word(self, node: onnx.NodeProto) -> bool:
        """Whether a text attribute is not among the words that the operator's function lists."""
        taken = _parameters(OPERATORS[node.op_type])
        return any(
            each.s.decode(errors="replace") not in get_args(taken[each.name].annotation)
            for each in node.attribute
            if each.type == each.STRING and each.name in taken
        )

    def _attributes(self, node: onnx.NodeProto, tensors: dict[str, Array]) -> dict[str, Any]:
        """Raises all that can be seen to be unsupported without knowing the node's inputs."""
        defined = _attribute_types(node.op_type, self.builder.opset)
        taken = _parameters(OPERATORS[node.op_type])
        attributes, problems = {}, []
        for each in node.attribute:
            if each.name not in taken or int(defined.get(each.name, -1)) != each.type:
                problems.append(f"attribute {shown(each.name)} is not supported")
                continue
            value = attributes[each.name] = self._attribute(each, tensors)
            allowed = taken[each.name].annotation
            if allowed in (DType, DType | None):
                attributes[each.name] = dtype_of(value, "its output")
            elif get_origin(allowed) is Literal and value not in get_args(allowed):
                choices = ", ".join(map(str, get_args(allowed)))
                problems.append(f"{each.name} {shown(value)} is not supported, only {choices}")
        data = self.values.get(node.input[0]) if node.input else None
        if attributes.get("training_mode") and not isinstance(data, np.ndarray):
            problems.append("training mode is not supported")
        if problems:
            raise FormatError(*problems)
        return attributes

    def _attribute(self, attribute: onnx.AttributeProto, tensors: dict[str, Array]) -> Any:
        match value := onnx.helper.get_attribute_value(attribute):
            case onnx.TensorProto() | onnx.SparseTensorProto():
                if attribute.name not in tensors:  # a graph may be walked several times
                    tensors[attribute.name] = self.file.array(value)
                return tensors[attribute.name]
            case bytes():
                return value.decode(errors="replace")
            case float():
                return number(np.float32(value))
        return value

    def _applied(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> list[Any]:
        function, builder = OPERATORS[node.op_type], self.builder
        if "output_count" in _parameters(function):
            attributes["output_count"] = len(node.output)
        builder.module = self._modules.of(node)
        builder.label = label(node, self.provenance.weight_name(node, self.values))
        results = function(builder, *self._inputs(node), **attributes)
        return [_unwrapped(y) for y in (results if isinstance(results, list) else [results])]

    def _inputs(self, node: onnx.NodeProto) -> list[Any]:
        parameters = _parameters(OPERATORS[node.op_type]).values()
        slots = [each for each in parameters if each.kind != each.KEYWORD_ONLY][1:]
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        if slots and slots[-1].kind == slots[-1].VAR_POSITIONAL:
            slots += slots[-1:] * len(names)
        if len(names) > len(slots):
            raise FormatError(f"takes {len(slots)} inputs at most, got {len(names)}")
        self.builder.learnt = []
        data = self._weights_as_data(node) if node.op_type in TAKE_DATA else {}
        inputs = [
            data[position] if position in data else self._input(node, name, slot)
            for position, (name, slot) in enumerate(zip(names, slots))
        ]
        on_data = any(isinstance(self.values.get(name), Variable) for name in names)
        return (
            self._as_weights(node, inputs) if on_data and node.op_type in TAKE_WEIGHTS else inputs
        )

    def _weights_as_data(self, node: onnx.NodeProto) -> dict[int, Any]:
        """By position, the weights among the operands of a node that cannot be folded."""
        given, found = [self.values.get(name) for name in node.input], {}
        if not any(isinstance(x, Variable | ShapeTensor) for x in given):
            return {}
        operands = given if node.op_type in ("Concat", "Div") else given[:1]
        for position, (name, x) in enumerate(zip(node.input, operands)):
            if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size):
                continue
            use = self.provenance.use(node, position, self.values)
            if use.learnt and np.isfinite(x).all():
                array, key = self._owned(name, use), self.provenance.key(name, use, self.values)
                if node.op_type == "Concat":  # which sees whether every sample has the same
                    self.builder.learnt.append(array)
                    self.builder.name_weight(array[:1], key)
                self.builder.name_weight(array, key)
                found[position] = (
                    array if node.op_type == "Concat" else self.builder.weight_as_data(array)
                )
        return found

    def _as_weights(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Any]:
        """The inputs, with an array of its own for each weight, which the builder is told of."""
        for position, (name, x) in enumerate(zip(node.input, inputs)):
            if isinstance(x, np.ndarray) and x is self.values[name] and x.dtype.kind == "f":
                use = self.provenance.use(node, position, self.values)
                name = self.provenance.repeats(name, node, self.values) or name
                table = node.op_type == "MatMul" and self.provenance.tied_table(name, self.values)
                inputs[position] = self._owned(table, use).T if table else self._owned(name, use)
                if use.learnt:
                    self.builder.learnt.append(inputs[position])
        if (bias := self.provenance.lost_bias(node)) and isinstance(inputs[1], np.ndarray):
            zeros = np.zeros(_output_channels(node, inputs[1]), inputs[1].dtype)
            inputs[2:] = [self._copies.setdefault((bias, zeros.shape), zeros)]
            self.builder.learnt.append(inputs[2])
        return inputs

    def _owned(self, name: str, use: Use) -> Array:
        """The array of a constant's owner. The exporter may have stored its transpose as well."""
        array = self._separate(name, self.values[name], use)
        if not isinstance(use.owner, str) or array.ndim != 2:
            return array
        first = self._matrices.setdefault(use, array)
        return first.T if first is not array and np.array_equal(first.T, array) else array

    def _separate(self, name: str, array: Array, use: Use) -> Array:
        """A constant itself for its first owner, and a copy for each other."""
        if self._first_owners.setdefault(self.provenance.sources(name) or name, use) == use:
            return array
        if (name, use) not in self._copies:
            self.builder.allow(array.shape, "weights")
            self._copies[name, use] = array.copy(order="K")
        return self._copies[name, use]

    def _input(self, node: onnx.NodeProto, name: str, slot: inspect.Parameter) -> Any:
        if not name:
            if slot.default is not None:
                raise FormatError(f"its input {slot.name} is missing")
            return None
        if type(self.values.get(name)) is slot.annotation is not Variable:
            return self.values[name]  # such as a MaxPool's indices, which MaxUnpool takes
        if (x := self.tensor(name)) is None:
            return None
        if slot.annotation is TensorList:
            raise FormatError(f"its input {shown(name)} must be a sequence")
        if slot.annotation in _CONSTANT and not isinstance(x, np.ndarray):
            raise FormatError(f"its input {shown(name)} must be a constant")
        if slot.annotation in _STATIC and isinstance(x, Variable):
            raise FormatError(
                f"its input {shown(name)} must be a constant, or an expression in lengths"
            )
        return self.builder.variable(x) if slot.annotation is Variable else x

    def tensor(self, name: str) -> Any:
        if isinstance(x := self.value(name), TensorList):
            raise FormatError(f"{shown(name)} is a sequence, which is not supported here")
        return x

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise FormatError(f"nothing before it gives {shown(name)}")
        if isinstance(x := self.values[name], Unsupported):
            raise FormatError(f"uses {x.what}, which is not supported")
        return x


def _output_channels(node: onnx.NodeProto, weight: Array) -> int:
    numbers = {each.name: each.i for each in node.attribute}
    if node.op_type == "ConvTranspose":
        return int(weight.shape[1] * numbers.get("group", 1))
    return int(weight.shape[node.op_type == "Gemm" and not numbers.get("transB")])


def _unwrapped(y: Any) -> Any:
    """The output of a ConstantLayer as an array, so that later nodes can fold it."""
    if isinstance(y, Variable) and isinstance(y.layer, ConstantLayer):
        return y.layer.value.array.astype(y.dtype, copy=False)
    return y


@cache
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def schema_of(node: onnx.NodeProto, opset: int) -> Any:
    """ONNX's description of a node's operator. None if it has no such operator."""
    if not isinstance(node.op_type, str) or not onnx.defs.has(node.op_type):
        return None
    return _schema(node.op_type, opset)


@cache
def _schema(name: str, opset: int) -> Any:
    if not onnx.defs.has(name, opset):
        raise FormatError(f"opset {opset} has no such operator")
    return onnx.defs.get_schema(name, opset)


@cache
def _attribute_types(name: str, opset: int) -> dict[str, Any]:
    attributes = _schema(name, opset).attributes
    return {name: attribute.type for name, attribute in attributes.items()}
