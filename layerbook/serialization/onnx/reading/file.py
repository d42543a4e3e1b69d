"""What an ONNX file holds, checked: its opset, inputs, tensors and metadata."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, numpy_helper

from layerbook import jsontext
from layerbook.errors import FormatError, WeightsError
from layerbook.ops.graph import Array, DType
from layerbook.ops.types import FLOAT, named
from layerbook.serialization import disk, limits
from layerbook.serialization.building.ports import GraphInput
from layerbook.serialization.onnx.metadata import JSON_METADATA, TEXT_METADATA

OLDEST_OPSET, NEWEST_OPSET = 7, 29
DOMAINS = "", "ai.onnx"
_MOST_NAMES = 4096  # of inputs, outputs and free lengths together
_WHOLE_TYPES = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_TYPES = {
    TensorProto.DataType.Value(t) for t in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", *_WHOLE_TYPES)
}


def dtype_of(code: int, what: str) -> DType:
    if code not in _TYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise FormatError(f"{what} has type {name}, which is not supported")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def _stored_type(code: int, what: str) -> DType:
    """The type of an input or a tensor, which may also be bfloat16."""
    return named("bfloat16") if code == TensorProto.BFLOAT16 else dtype_of(code, what)


def _widened(dtype: DType) -> DType:
    return FLOAT if dtype.name == "bfloat16" else dtype


def shown(name: str | bytes) -> str:
    """A name from the file, fit for a message. Protobuf gives bytes where it is not UTF-8."""
    return f"{name!r:.100}"


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.folder, self.unpacked = path.parent, 0
        with disk.opened(path, "the file", limits.MOST_FILE_BYTES) as file:
            try:
                self.model = onnx.ModelProto.FromString(file.read())
            except DecodeError:
                raise FormatError(
                    "this is not an ONNX file, or it is cut short or damaged"
                ) from None
        graph = self.model.graph
        versions = [each.version for each in self.model.opset_import if each.domain in DOMAINS]
        if not graph.output or not versions:
            raise FormatError("an ONNX file needs a graph with an output, and an opset")
        self.opset: int = versions[0]
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if not OLDEST_OPSET <= self.opset <= newest:
            raise FormatError(
                f"this is opset {self.opset}, and opsets {OLDEST_OPSET} to {newest} can be read; "
                "export the model again with one of those"
            )
        if len(graph.node) > limits.MOST_LAYERS:
            raise FormatError(f"a graph may have {limits.MOST_LAYERS:,} nodes at most")
        self.output_names = [output.name for output in graph.output]
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")

    def inputs(self) -> list[GraphInput]:
        """An input that has an initializer is a weight, as old files list them."""
        graph = self.model.graph
        weights = {tensor.name: tensor.dims for tensor in graph.initializer}
        channels = {}  # a file may leave them free, although its first convolution does not
        for node in graph.node:
            if node.op_type == "Conv" and node.input[1:] and weights.get(node.input[1], ())[2:]:
                groups = next((each.i for each in node.attribute if each.name == "group"), 1)
                channels[node.input[0]] = max(weights[node.input[1]][1] * groups, 0)
        inputs = [_input(x, channels.get(x.name)) for x in graph.input if x.name not in weights]
        free = sum(isinstance(n, str) for x in inputs for n in x.shape)
        if len(inputs) + len(graph.output) + free > _MOST_NAMES:
            raise FormatError(f"a graph may have {_MOST_NAMES} inputs, outputs and free lengths")
        return inputs

    def array(self, tensor: TensorProto) -> Array:
        what = f"tensor {shown(tensor.name)}"
        dtype, shape = _stored_type(tensor.data_type, what), tuple(tensor.dims)
        size = limits.tensor_values(what, shape) * dtype.itemsize
        self.unpacked += size
        limits.check_size("all the tensors' data", self.unpacked, limits.MOST_UNPACKED_BYTES)
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                array = numpy_helper.to_array(tensor)
            else:
                data = self._external({each.key: each.value for each in tensor.external_data}, size)
                array = np.frombuffer(data, dtype.newbyteorder("<")).reshape(shape)
            return array.astype(_widened(dtype), copy=False)
        except (ValueError, TypeError) as error:
            raise FormatError(f"{what} is damaged: {error}") from None

    def _external(self, place: dict[str, str], size: int) -> bytes:
        name, offset = place.get("location", ""), int(place.get("offset", 0))
        if offset < 0 or int(place.get("length", size)) != size:
            raise ValueError(f"its offset or length does not fit its {size:,} bytes")
        path, what = disk.beside(self.folder, name), f"the data file {shown(name)}"
        with disk.opened(path, what, limits.MOST_UNPACKED_BYTES, WeightsError) as file:
            if (end := file.seek(0, os.SEEK_END)) < offset + size:
                raise WeightsError(
                    f"{what} is truncated: it has {end:,} bytes of {offset + size:,}"
                )
            file.seek(offset)
            return file.read(size)

    def metadata(self) -> dict[str, Any]:
        """The fields of the network that the file carries."""
        held = {each.key: each.value for each in self.model.metadata_props}
        fields: dict[str, Any] = {f: held[key] for f, key in TEXT_METADATA.items() if key in held}
        for field, key in JSON_METADATA.items():
            try:
                fields[field] = jsontext.parse_unique(held.get(key, "null"))
            except FormatError as error:
                raise FormatError(f"metadata {key}: {error}") from None
        return fields | {"description": self.model.doc_string or None}


def _input(declared: onnx.ValueInfoProto, channels: int | None) -> GraphInput:
    what, tensor = f"input {shown(declared.name)}", declared.type.tensor_type
    if not tensor.HasField("shape"):
        raise FormatError(f"{what} must be a tensor of a declared rank")
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else str(each.dim_param)
        for each in tensor.shape.dim
    )
    if channels is not None and shape[1:] and isinstance(shape[1], str):
        shape = (shape[0], channels, *shape[2:])
    limits.tensor_values(what, [n for n in shape if isinstance(n, int)])
    return GraphInput(declared.name, _widened(_stored_type(tensor.elem_type, what)), shape)
