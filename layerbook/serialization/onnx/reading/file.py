"""What an ONNX file holds, checked: its opset, inputs, tensors and metadata."""

import os
from copy import copy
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
from layerbook.serialization.building.builder import MOST_MADE
from layerbook.serialization.building.ports import GraphInput
from layerbook.serialization.onnx.metadata import JSON_METADATA, TEXT_METADATA
from layerbook.serialization.onnx.reading import functions, ultralytics
from layerbook.serialization.onnx.reading.dequantizing import dequantize_first
from layerbook.serialization.onnx.reading.graphs import Names, ordered, shown, subgraphs
from layerbook.serialization.onnx.reading.ranks import proved_channels, proved_ranks

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_MOST_NAMES = 4096  # of inputs, outputs and free lengths together
_WHOLE_TYPES = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_TYPES = {
    TensorProto.DataType.Value(t) for t in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", *_WHOLE_TYPES)
}
# The bits of uint4, int4, uint2 and int2, which only the quantising operators take.
_PACKED_BITS = {21: 4, 22: 4, 25: 2, 26: 2}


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


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.folder, self.unpacked, self._filled = path.parent, 0, 0
        with disk.opened(path, "the file", limits.MOST_FILE_BYTES) as file:
            try:
                self.model = onnx.ModelProto.FromString(file.read())
            except DecodeError:
                raise FormatError(
                    "this is not an ONNX file, or it is cut short or damaged"
                ) from None
        self.opset = self._rewritten_opset()
        graph = self.model.graph
        self.names = Names(graph)
        dequantize_first(graph, self.names)
        tensors = {
            name: tensor
            for each in (graph, *subgraphs(graph.node))
            for name, tensor in _initializers(each).items()
        }
        self._initializers = set(tensors)
        self.weights = {n: self.array(tensors[n]) for n in ordered(graph).takes if n in tensors}
        # Protobuf frees memory only with a whole message, so one without the data takes its place.
        for tensor in (each for each in tensors.values() if isinstance(each, TensorProto)):
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
        self.model = copy(self.model)
        self.graph = ordered(self.model.graph)
        self.stored = max(sum(array.size for array in self.weights.values()) - self._filled, 0)

    def _rewritten_opset(self) -> int:
        """The opset, once the file's functions are inlined and an old opset is converted."""
        model, newest = self.model, min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if not model.graph.output or not model.opset_import:
            raise FormatError("an ONNX file needs a graph with an output, and an opset")
        stated = (functions.opset_of(each) for each in (model, *model.functions))
        opset = next((each for each in stated if each is not None), newest)
        if not 1 <= opset <= newest:
            raise FormatError(
                f"this is opset {opset}, and opsets 1 to {newest} can be read; "
                "export the model again with one of those"
            )
        if (
            sum(len(x.node) for x in (model.graph, *subgraphs(model.graph.node)))
            > limits.MOST_LAYERS
        ):
            raise FormatError(f"a graph may have {limits.MOST_LAYERS:,} nodes at most")
        if model.functions:
            functions.inline_functions(model)
        if opset < OLDEST_OPSET:
            functions.convert_opset(model, OLDEST_OPSET)
        return max(opset, OLDEST_OPSET)

    def inputs(self) -> list[GraphInput]:
        """An input that has an initializer is a weight, as old files list them."""
        graph = self.model.graph
        declared = {
            x.name: len(x.type.tensor_type.shape.dim)
            for x in (*graph.value_info, *graph.output)
            if x.type.tensor_type.HasField("shape")
        }
        ranks = proved_ranks(self.graph, self.weights, declared)
        channels = proved_channels(self.graph, self.weights)
        inputs = [
            _input(x, ranks.get(x.name), channels.get(x.name))
            for x in graph.input
            if x.name not in self._initializers
        ]
        free = sum(isinstance(n, str) for x in inputs for n in x.shape)
        if len(inputs) + len(graph.output) + free > _MOST_NAMES:
            raise FormatError(f"a graph may have {_MOST_NAMES} inputs, outputs and free lengths")
        return inputs

    def array(self, tensor: TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        what = f"tensor {shown(tensor.name)}"
        bits, shape = _PACKED_BITS.get(tensor.data_type), tuple(tensor.dims)
        dtype = (
            onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if bits
            else _stored_type(tensor.data_type, what)
        )
        size = limits.tensor_values(what, shape) * dtype.itemsize
        self.unpacked += size
        limits.check_size("all the tensors' data", self.unpacked, limits.MOST_UNPACKED_BYTES)
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                array = numpy_helper.to_array(tensor)
            else:
                place = {each.key: each.value for each in tensor.external_data}
                if bits:
                    data = self._external(place, -(-size * bits // 8))
                    array = numpy_helper.to_array(
                        TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data)
                    )
                else:
                    array = np.frombuffer(
                        self._external(place, size), dtype.newbyteorder("<")
                    ).reshape(shape)
            return array.astype(_widened(dtype), copy=False)
        except (ValueError, TypeError) as error:
            raise FormatError(f"{what} is damaged: {error}") from None

    def _dense(self, tensor: onnx.SparseTensorProto) -> Array:
        what = f"sparse tensor {shown(tensor.values.name)}"
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        self._filled += (size := limits.tensor_values(what, shape := tuple(tensor.dims)))
        if self._filled > MOST_MADE["weights"]:
            raise FormatError(f"sparse tensors may have {MOST_MADE['weights']:,} values at most")
        dense = np.zeros(size, values.dtype)
        try:  # an index is a row of coordinates, or a position in the flattened tensor
            rows, lengths = (indices.T, shape) if indices.ndim == 2 else ([indices], (size,))
            if values.shape != indices.shape[:1]:
                raise ValueError("it needs one index for each value")
            dense[np.ravel_multi_index(tuple(rows), lengths)] = values
        except (ValueError, TypeError) as error:
            raise FormatError(f"{what} is damaged: {error}") from None
        return dense.reshape(shape)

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
        if all(fields[field] is None for field in JSON_METADATA):
            fields |= ultralytics.fields(held, self.model.graph)
        return fields | {"description": self.model.doc_string or None}


def _initializers(graph: onnx.GraphProto) -> dict[str, TensorProto | onnx.SparseTensorProto]:
    dense = {each.name: each for each in graph.initializer}
    return {**dense, **{each.values.name: each for each in graph.sparse_initializer}}


def _input(declared: onnx.ValueInfoProto, rank: int | None, channels: int | None) -> GraphInput:
    what, tensor = f"input {shown(declared.name)}", declared.type.tensor_type
    if not declared.type.HasField("tensor_type"):
        raise FormatError(f"{what} must be a tensor, and not a sequence, a map or an optional")
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else str(each.dim_param)
        for each in tensor.shape.dim
    )
    if not tensor.HasField("shape"):
        if rank is None or rank > limits.MOST_AXES:
            raise FormatError(
                f"{what} has no declared rank, and the graph does not prove one; "
                "give it a shape in the file, whose lengths may all be free"
            )
        shape = ("",) * rank
    if channels is not None and shape[1:] and isinstance(shape[1], str):
        shape = (shape[0], channels, *shape[2:])
    limits.tensor_values(what, [n for n in shape if isinstance(n, int)])
    return GraphInput(declared.name, _widened(_stored_type(tensor.elem_type, what)), shape)
