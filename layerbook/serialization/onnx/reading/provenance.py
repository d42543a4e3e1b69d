"""Which of a file's constants are weights, and which uses of one are the same weight.

ONNX has one kind of constant for learnt weights, buffers and literals alike, and exporters merge
those that happen to be equal. What layerbook and PyTorch record of a constant's origin is used
where it is there. Other files are read by the rules in docs/onnx.md.
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from layerbook.ops.graph import Array
from layerbook.serialization.building.values import Variable
from layerbook.serialization.onnx.metadata import FIXED_NOTE, WEIGHT_NOTE
from layerbook.serialization.onnx.reading.graphs import subgraphs

_PRODUCTS = {"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "Einsum"}
_NORMALIZATIONS = {
    "BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization",
    "RMSNormalization",
}  # fmt: skip
_ARITHMETIC = {"Add", "Sub", "Mul", "Sum"}
_RECURRENT = {"LSTM", "GRU", "RNN"}
GATHERS = {"Gather", "GatherElements", "GatherND"}
TAKE_WEIGHTS = _PRODUCTS | _RECURRENT | _NORMALIZATIONS | _ARITHMETIC | GATHERS | {"PRelu"}
# These have no field for a weight, but may take one as data, such as a class token.
TAKE_DATA = {"Concat", "Div", "Expand", "Resize", "Slice", "Tile"}

_WEIGHT_NAME = re.compile(r"(^|[._/])(weight|bias|gamma|beta)$")
_TOKEN_NAME = re.compile(r"(^|[._/])(tokens?|class_embedding)$")
_FILTER_NAME = re.compile(r"(^|[._/])(blur|sobel|gaussian|laplacian|dct|filt)(_[^./]+)?$")
_MASK_NAME = re.compile(r"(^|[._/])masks?\d*$")
_BUFFER_NAME = re.compile(
    r"(^|[._/])(mask|anchor|prior|grid|stride|mean|std|var|eps|epsilon|pe|freq)s?\d*$"
)
_TABLE_NAME = re.compile(  # such as head.anchor_sizes, but not the parameter mask_token
    r"(^|[./])_?(mask|anchor|prior|grid|stride)s?_(?!token|emb|logit)[^./]*$"
)
# What may come between a detector's sigmoid or exponential and the anchors that decode it.
_DECODING = _ARITHMETIC | {
    "Div", "Pow", "Gather", "Slice", "Split", "Reshape", "Transpose", "Squeeze", "Unsqueeze",
}  # fmt: skip


class Use(NamedTuple):
    """How a node uses a constant. Uses with the same `owner` are one weight."""

    learnt: bool
    owner: Hashable = None


FIXED = Use(False, "fixed")


class Provenance:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._makers: dict[str, onnx.NodeProto] = {}
        self._notes: dict[str, str] = {}
        self._sources: dict[str, frozenset[str]] = {}
        self._stores_floats = False
        self.add(graph)
        self._folded = {
            info.name: set(re.findall(r"'([^']*)'", text))
            for info in graph.value_info
            if (text := _property(info, "pkg.onnxscript.optimizer.folded_from"))
        }
        signature = _property(graph, "pkg.torch.export.ExportedProgram.graph_signature")
        found = re.findall(r"^(\w+): (\w+) target='([^'\n]*)'", signature, re.MULTILINE)
        self._targets = {argument: name for argument, _, name in found}
        self._is_parameter = {name: kind == "PARAMETER" for _, kind, name in found}
        self._exported = bool(signature)  # by PyTorch's default exporter
        self._traced = (  # by its TorchScript exporter, which names nodes after modules
            model.producer_name == "pytorch"
            and not signature
            and any(str(node.name).startswith("/") for node in graph.node)
        )
        looked_up = (
            node.input[0] for node in graph.node if node.op_type == "Gather" and node.input
        )
        matrices = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
        self._tables = sorted(matrices.intersection(looked_up))
        self._scopes = {_scope(node) for node in graph.node}

    def add(self, outer: onnx.GraphProto) -> None:
        """Note the nodes and initializers of a graph, and of the graphs inside it."""
        for graph in outer, *subgraphs(outer.node):
            tensors = [*graph.initializer, *(each.values for each in graph.sparse_initializer)]
            self._makers |= {name: node for node in graph.node for name in node.output}
            self._notes |= {tensor.name: tensor.doc_string for tensor in tensors}
            self._sources |= {tensor.name: frozenset([tensor.name]) for tensor in tensors}
            self._stores_floats |= any(map(_is_float, tensors))

    def derive(self, node: onnx.NodeProto, taken: Iterable[str]) -> None:
        """Note a node that was worked out from constants, so that its outputs can be traced."""
        if self._traced and node.op_type == "Identity" and node.input[0] in self._notes:
            # This is an initializer in its own right, which happened to be equal to another.
            self._notes.update(dict.fromkeys(node.output, ""))
            self._sources.update({name: frozenset([name]) for name in node.output})
            return
        none = frozenset[str]()
        sources = none.union(*(self._sources.get(name, none) for name in taken))
        shaping = node.op_type in ("Shape", "Size", "ConstantOfShape")
        self._sources.update(dict.fromkeys(node.output, none if shaping else sources))

    def sources(self, name: str) -> frozenset[str]:
        """The initializers that a constant was worked out from."""
        return self._sources.get(name, frozenset())

    def use(self, node: onnx.NodeProto, position: int, values: Mapping[str, Any]) -> Use:
        """How a node in TAKE_WEIGHTS or TAKE_DATA uses this input, which is an array of floats."""
        name = node.input[position]
        floats = [each for each in self.sources(name) if values[each].dtype.kind == "f"]
        notes = {self._notes[each] for each in floats}
        if node.op_type == "BatchNormalization" and position > 2:
            use = self._from_export(node, position, floats, values) if self._exported else None
            owner = self._owner(node, position, values) if use is None else use.owner
            return Use(True, ("statistic", position, owner))
        if notes & {WEIGHT_NOTE, FIXED_NOTE}:
            return Use(True) if WEIGHT_NOTE in notes else FIXED
        if node.op_type in _RECURRENT:  # exporters rearrange these past recognition
            return FIXED if position in (5, 6) else Use(True, self._owner(node, position, values))
        is_quantized = getattr(self._makers.get(name), "op_type", "") == "DequantizeLinear"
        if is_quantized and node.op_type in _PRODUCTS | {"Gather"}:
            return Use(True)
        if self._exported:
            return self._from_export(node, position, floats, values)
        if node.op_type in TAKE_DATA:
            return Use(True) if any(_TOKEN_NAME.search(str(each)) for each in floats) else FIXED
        if not self._seems_learnt(node, name, floats, values):
            return FIXED
        return Use(True, self._owner(node, position, values))

    def weight_name(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> str:
        """The name of a node's main weight, if that is a constant, from before any merging."""
        position = 0 if node.op_type in GATHERS else 1
        name = str(node.input[position]) if node.input[position:] else ""
        if not isinstance(values.get(name), np.ndarray):
            return ""
        if _call(node)[0] == "embedding":  # a tied table has its projection's name in the file
            return ""
        if self._is_parameter.get(name) and (argument := self._argument(node, position)):
            return str(self._targets.get(argument, ""))
        return name

    def key(self, name: str, use: Use, values: Mapping[str, Any]) -> str:
        """The name of the parameter that a constant was made from."""
        if isinstance(use.owner, str) and self._is_parameter.get(use.owner):
            return use.owner
        floats = (str(each) for each in self.sources(name) if values[each].dtype.kind == "f")
        return min(floats, default="")

    def tied_table(self, name: str, values: Mapping[str, Any]) -> str | None:
        """The table of a lookup, if this constant is the transpose that an exporter made of it."""
        for table in self._tables:
            is_derived = str(name).startswith(("onnx::", f"{table}_"))
            if is_derived and np.array_equal(values[table].T, values[name]):
                return None if _is_uniform(values[name]) else table
        return None

    def lost_bias(self, node: onnx.NodeProto) -> Use | None:
        """The bias that PyTorch's default exporter left out of this node because it was still 0."""
        function, arguments = _call(node)
        biased = node.op_type in ("Conv", "ConvTranspose", "Gemm") and not any(node.input[2:])
        named = re.fullmatch(r"conv(_transpose)?\dd|convolution|linear|.*batch_norm.*", function)
        bias = arguments[2] if biased and named and arguments[2:] else ""
        return Use(True, bias) if bias.startswith("p_") else None

    def repeats(self, name: str, node: onnx.NodeProto, values: Mapping[str, Any]) -> str | None:
        """The constant that this input of a node copies, if the node only runs a module again.

        The TorchScript exporter transposes a weight anew for each call of its module, and names
        the calls `fc`, `fc_1` and so on.
        """
        maker, first_call = self._makers.get(name), re.sub(r"_\d+$", "", _scope(node))
        if not self._traced or maker is None or maker.op_type != "Identity":
            return None
        again = first_call != _scope(node) and first_call in self._scopes
        unnamed = str(name).startswith("onnx::")
        return maker.input[0] if again and unnamed and not _is_uniform(values[name]) else None

    # PyTorch's default exporter

    def _from_export(
        self, node: onnx.NodeProto, position: int, floats: list[str], values: Mapping[str, Any]
    ) -> Use:
        """Each node records its PyTorch call, whose arguments are from before any merging."""
        name, argument = node.input[position], self._argument(node, position)
        array = values[name]
        if argument.startswith("p_"):
            return Use(True, self._targets.get(argument, argument))
        if argument.startswith(("b_", "c_")):
            return Use(False, argument)
        if argument == "None" and node.op_type not in _PRODUCTS and _is_uniform(array):
            return FIXED
        origins = [each for name in floats for each in self._folded.get(name, [name])]
        known = [self._is_parameter[each] for each in origins if each in self._is_parameter]
        # What is made by fusing a batch normalisation into a product has no record of its own.
        unrecorded = not known and self._folded.keys().isdisjoint(floats)
        if any(known) or (
            floats and unrecorded and node.op_type in _PRODUCTS - {"MatMul", "Einsum"}
        ):
            # It is a form of a parameter, such as its transpose, and is one weight with that.
            whole = min((each for each in origins if self._is_parameter.get(each)), default=None)
            return Use(True, (argument or node.output[0]) if _is_uniform(array) else whole)
        return FIXED

    def _argument(self, node: onnx.NodeProto, position: int) -> str:
        """The name in PyTorch's graph of an input: "None" for a literal, or "" if it is unknown."""
        function, arguments = _call(node)
        if not function or (node.op_type == "Gemm" and function != "linear"):
            return ""
        if node.op_type in _PRODUCTS and "batch_norm" in function:  # which was folded into it
            return ""
        if function.endswith("group_norm") and node.op_type == "InstanceNormalization":
            return "None"
        index = position
        if function == "linear" or function.endswith("_norm"):  # which may take several nodes
            index = {"Mul": 1, "Add": 2}.get(node.op_type, position)
        return arguments[index] if arguments[index:] else "None"

    # Other files

    def _seems_learnt(
        self, node: onnx.NodeProto, name: str, floats: list[str], values: Mapping[str, Any]
    ) -> bool:
        array, names = values[name], [str(each).lower() for each in floats]
        if any(map(_WEIGHT_NAME.search, names)):
            return True
        if not floats:  # it is from a Constant node, or worked out from shapes
            filled = getattr(self._makers.get(name), "op_type", "") == "ConstantOfShape"
            if self._traced or (self._stores_floats and not filled):
                return False
        if node.op_type in _NORMALIZATIONS or node.op_type == "PRelu":
            return True
        if node.op_type in _PRODUCTS:
            return not any(_FILTER_NAME.search(each) or _MASK_NAME.search(each) for each in names)
        if any(map(_BUFFER_NAME.search, names)):
            return False
        makers = {getattr(self._makers.get(each), "op_type", "") for each in node.input}
        is_vector = array.ndim > 0 and array.size == max(array.shape)
        if node.op_type == "Add" and makers & _PRODUCTS and is_vector and not _is_mask(array):
            return True
        if not floats or node.op_type == "Sub" or any(map(_TABLE_NAME.search, names)):
            return False
        if array.size == 1:  # a module has no reason to store a 1 or a 0, unless it is to be learnt
            return self._traced and array.item() in (0, node.op_type == "Mul")
        if _is_uniform(array):  # as a weight starts
            return array.flat[0] in (0, 1) or not self._decodes(node, values)
        return not (_is_mask(array) or _is_table(array) or self._decodes(node, values))

    def _decodes(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> bool:
        """Whether a node works on a sigmoid or an exponential that only constants have changed."""
        for _ in range(8):  # further back than any detector's decoding reaches
            data = [each for each in node.input if isinstance(values.get(each), Variable)]
            if len(set(data)) != 1 or node.op_type not in _DECODING or data[0] not in self._makers:
                return False
            node = self._makers[data[0]]
            if node.op_type in ("Sigmoid", "Exp"):
                return True
        return False

    def _owner(self, node: onnx.NodeProto, position: int, values: Mapping[str, Any]) -> Hashable:
        """One number repeated is how weights start, so that is taken to be equal by chance."""
        array = values[node.input[position]]
        sources = self.sources(node.input[position])
        if (
            self._traced
            or not _is_uniform(array)
            or any(self._notes[s] == WEIGHT_NOTE for s in sources)
        ):
            return None
        constants = [each for each in node.input if isinstance(values.get(each), np.ndarray)]
        trained = not all(_is_uniform(values[each]) for each in constants)
        return position, tuple(constants if trained else node.output)


def export_symbols(graph: onnx.GraphProto) -> set[str]:
    """The names that PyTorch's default exporter has made up for free lengths."""
    ranges = _property(graph, "pkg.torch.export.ExportedProgram.range_constraints")
    return set(re.findall(r"\bs\d+\b", ranges))


def _property(holder: Any, key: str) -> str:
    entries = getattr(holder, "metadata_props", ())
    return next((str(each.value) for each in entries if each.key == key), "")


def _call(node: onnx.NodeProto) -> tuple[str, list[str]]:
    """The function that PyTorch recorded for a node, and its tensor arguments, None included."""
    head, _, arguments = _property(node, "pkg.torch.onnx.fx_node").partition("(args = ")
    function = re.search(r"target=torch\.ops\.aten\.(\w+)", head)
    names = re.findall(r"%\w+|\bNone\b", arguments.partition("kwargs = ")[0])
    return (function[1], [name.lstrip("%") for name in names]) if function else ("", [])


def _scope(node: onnx.NodeProto) -> str:
    return str(node.name).rpartition("/")[0]


def _is_float(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.DOUBLE)


def _is_uniform(array: Array) -> bool:
    stored = array[tuple(slice(None if step else 1) for step in array.strides)]  # of a broadcast
    first = stored.flat[:64]  # which is enough to tell for most weights
    return not array.size or bool((first == first[0]).all() and (stored == first[0]).all())


def _is_mask(array: Array) -> bool:
    """Whether the values are varied multiples of one half, which training never leaves."""
    return not _is_uniform(array) and bool((array % 0.5 == 0).all())


def _is_table(array: Array) -> bool:
    """Whether varied values show signs of being typed in or worked out, and not learnt."""
    has_zeros = np.count_nonzero(array) <= 0.99 * array.size
    if array.dtype == np.float16:  # so coarse that learnt values also repeat and look round
        return bool(has_zeros)
    wide = array.astype(np.float64)
    is_typed = np.array_equal(wide.round(3).astype(array.dtype), array)
    return bool(has_zeros or is_typed or len(np.unique(array)) <= min(8, array.size / 2))
