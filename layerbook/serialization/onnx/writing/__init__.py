"""From any model to an ONNX file that computes what it does in inference."""

import onnx
import orjson
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from layerbook.errors import FormatError
from layerbook.layers.base import Layer, require_finite
from layerbook.layers.ending import check_label_count, class_count, own_scores
from layerbook.layers.networks import Network
from layerbook.serialization import limits
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.vocabulary import JSON_METADATA, TEXT_METADATA
from layerbook.serialization.onnx.writing import primitives, twins, windows  # noqa: F401 (tables)
from layerbook.serialization.onnx.writing.lowering import input_choices
from layerbook.serialization.onnx.writing.writer import NeedsFixedSize, Writer

# ONNX Runtime has run these since 1.17. The onnx package's own defaults are often too new for it.
OPSET, IR_VERSION = 20, 9


def to_bytes(model: Layer) -> bytes:
    """The content of an ONNX file. A layer that ONNX cannot hold is named in a FormatError."""
    weights = model.parameters()
    require_finite(weights)
    size = sum(tensor.array.nbytes for tensor in weights.values())
    limits.check_size("an ONNX file of these weights", size, limits.MOST_FILE_BYTES - 1)
    file = onnx.ModelProto(ir_version=IR_VERSION, producer_name="layerbook")
    file.opset_import.add(domain="", version=OPSET)
    _write_graph(model, file.graph)
    if isinstance(model, Network):
        _check_labels(model, file.graph)
        _write_metadata(model, file)
    elif scores := own_scores(model):
        onnx.helper.set_model_props(file, {TEXT_METADATA["scores"]: scores})
    try:
        return bytes(file.SerializeToString())
    except EncodeError:
        raise FormatError("the model does not fit in the 2 GiB of an ONNX file") from None


def _write_graph(model: Layer, graph: onnx.GraphProto) -> None:
    for lowerings in input_choices(model):
        try:
            return Writer(lowerings).write(model, graph)
        except NeedsFixedSize as error:
            failure = error
    if the_same([[x.shape[1:] for x in each.inputs] for each in lowerings]):
        raise FormatError(
            f"{failure}: cannot be written as ONNX: it depends on the size of the batch"
        )
    raise FormatError(
        f"{failure}: can be written as ONNX only for a fixed size; give the model an input_shape "
        "with no nulls"
    )


def _check_labels(network: Network, graph: onnx.GraphProto) -> None:
    """The file states its output's shape, even where the model has no `input_shape`."""
    shapes = [tuple(n.dim_value for n in y.type.tensor_type.shape.dim[1:]) for y in graph.output]
    if len(shapes) == 1 and (classes := class_count(*shapes)):  # a free length reads as 0
        check_label_count(network.labels, classes)


def _write_metadata(network: Network, file: onnx.ModelProto) -> None:
    held = {field: value for field, value in network if value is not None}
    entries = {key: held[field] for field, key in TEXT_METADATA.items() if field in held}
    for field, key in JSON_METADATA.items():
        if field in held:
            entries[key] = orjson.dumps(held[field], default=dict).decode()
    onnx.helper.set_model_props(file, entries)
    file.doc_string = network.description or ""
