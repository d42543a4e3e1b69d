"""What the onnx library rewrites for us: old opsets, and functions, a file's own or ONNX's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import onnx
import onnx.inliner
from onnx import helper

from layerbook.errors import FormatError
from layerbook.serialization import limits
from layerbook.serialization.building.values import Operand, is_fixed
from layerbook.serialization.onnx.reading import old
from layerbook.serialization.onnx.reading.graphs import DOMAINS, ordered, shown, subgraphs

_MOST_INLINED_BYTES = 2**28  # on top of 16 times those of the functions themselves
_MOST_SHAPING_VALUES = 64  # of an initializer that could be a shape, which the converter may read


def opset_of(holder: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    return next((each.version for each in holder.opset_import if each.domain in DOMAINS), None)


def inline_functions(model: onnx.ModelProto) -> None:
    """Put the nodes of the file's own functions in the place of their calls."""
    _check_inlined_size(model)
    with _reported("its functions cannot be inlined"):
        _take_nodes(model, _inlined(_without_weights(model), model.functions))


def _inlined(model: onnx.ModelProto, functions: Iterable[onnx.FunctionProto]) -> onnx.ModelProto:
    """The library's inliner ignores the defaults of attributes, so each call first gets them here.

    A call inside a function may lack an attribute only once that function is inlined. So each
    round inlines one level of calls: those that are renamed to match the renamed functions.
    """
    renamed = {(each.domain, each.name, each.overload): copy(each) for each in functions}
    for function in renamed.values():
        function.name = f"{function.name} (inlined)"
    while calls := [node for node in _all(model.graph.node) if _callee(node) in renamed]:
        for node in calls:
            function, given = renamed[_callee(node)], {each.name for each in node.attribute}
            node.attribute.extend(x for x in function.attribute_proto if x.name not in given)
            node.op_type = function.name
        model.ClearField("functions")
        model.functions.extend(renamed.values())
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    return model


def _all(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [*nodes, *(node for graph in subgraphs(nodes) for node in graph.node)]


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def convert_opset(model: onnx.ModelProto, opset: int) -> None:
    light = _without_weights(model)
    nodes = [node.proto for node in ordered(model.graph).nodes]  # as the converter needs them
    light.graph.ClearField("node")
    light.graph.node.extend(nodes)
    light.opset_import.add(domain=old.DOMAIN, version=1)
    for node in light.graph.node:
        if node.domain in DOMAINS and node.op_type in old.OPERATORS:
            node.domain = old.DOMAIN
    with _reported(f"it cannot be converted from opset {opset_of(model)} to {opset}"):
        _take_nodes(model, onnx.version_converter.convert_version(light, opset))


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with inputs for its weights. The library copies all that it is given several times."""
    graph = model.graph
    inputs = {each.name: each for each in graph.input}
    sparse = [(each.values, each.dims) for each in graph.sparse_initializer]
    for tensor, shape in [*((each, each.dims) for each in graph.initializer), *sparse]:
        inputs[tensor.name] = helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
    small = [
        each
        for each in graph.initializer
        if len(each.dims) < 2 and sum(each.dims) <= _MOST_SHAPING_VALUES and not each.external_data
    ]
    light = helper.make_graph(graph.node, "graph", [*inputs.values()], graph.output, small)
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        graph=light,
    )


def _take_nodes(model: onnx.ModelProto, rewritten: onnx.ModelProto) -> None:
    graph, known = model.graph, {each.name for each in model.graph.initializer}
    graph.ClearField("node")
    graph.node.extend(rewritten.graph.node)
    graph.initializer.extend(x for x in rewritten.graph.initializer if x.name not in known)


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except (
        RuntimeError,
        ValueError,
        LookupError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ) as error:
        reason = str(error).rpartition("failed: ")[2]  # what comes before is a place in C++
        raise FormatError(f"{what}: {' '.join(reason.split()):.300}") from None


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """A few functions that each call the next twice would otherwise make any number of nodes."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    sizes: dict[Any, tuple[int, int]] = {}

    def size(nodes: Sequence[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes these become, and the bytes of the functions that are copied for them."""
        count = length = 0
        for node in _all(nodes):
            key = _callee(node)
            if key in functions and key not in sizes:
                if depth == limits.DEEPEST:
                    raise FormatError(
                        f"function {shown(node.op_type)} calls itself, or calls go more than "
                        f"{limits.DEEPEST} deep"
                    )
                inner = size(functions[key].node, depth + 1)
                sizes[key] = inner[0] + 1, inner[1] + functions[key].ByteSize()
            own = sizes.get(key, (1, 0))
            if key in functions:  # each node inside may refer to the attributes of the call
                attributes = *node.attribute, *functions[key].attribute_proto
                if any(each.HasField("g") or each.graphs for each in attributes):
                    raise FormatError(f"function {shown(node.op_type)} cannot be given a graph")
                length += own[0] * sum(each.ByteSize() for each in attributes)
            count, length = count + own[0], length + own[1]
        return count, length

    count, length = size(model.graph.node, 0)
    if count > limits.MOST_LAYERS:
        raise FormatError(f"a graph may have {limits.MOST_LAYERS:,} nodes at most, once inlined")
    most = _MOST_INLINED_BYTES + 16 * sum(each.ByteSize() for each in model.functions)
    limits.check_size("the graph, once inlined,", length, min(most, limits.MOST_FILE_BYTES))


# The functions by which ONNX defines many of its operators


def has_definition(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(
    schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Operand | None]
) -> onnx.FunctionProto:
    """ONNX's own function for a node, in the opset nearest to the file's."""
    versions = schema.all_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    with _reported("ONNX's definition of it does not apply"):
        if version in schema.context_dependent_function_opset_versions:
            types = [_type_of(x).SerializeToString() for x in inputs]
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        else:
            data = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise FormatError("ONNX has no definition of it for these inputs and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def _type_of(x: Operand | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [n if is_fixed(n) else repr(n) for n in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def called(
    function: onnx.FunctionProto, node: onnx.NodeProto, wanted: Sequence[str]
) -> onnx.GraphProto:
    """The nodes of a function, on a node's inputs and with its attributes."""
    function.domain, function.name = "call", "Call"
    call = helper.make_node("Call", node.input, node.output, domain="call")
    call.attribute.extend(node.attribute)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
        for names in (node.input, wanted)
    )
    model = helper.make_model(
        helper.make_graph([call], "call", inputs, outputs),
        opset_imports=[*function.opset_import, helper.make_opsetid("call", 1)],
    )
    with _reported("its inputs or attributes do not fit"):
        graph = _inlined(model, [function]).graph
    graph.ClearField("input")  # they are tensors of the graph around it
    return graph
