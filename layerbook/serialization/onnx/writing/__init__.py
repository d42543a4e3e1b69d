"""From any model to an ONNX file that computes what it does in inference."""

from typing import Any

import onnx
import orjson
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from layerbook.dims import UndecidedError
from layerbook.errors import FormatError, LayerbookError, ShapeError
from layerbook.layers import records
from layerbook.layers.base import Layer, require_finite
from layerbook.layers.ending import check_label_count, class_count, own_scores
from layerbook.layers.fields import Record
from layerbook.layers.networks import Network
from layerbook.layers.shapes import conflicts
from layerbook.layers.tasks import Task
from layerbook.serialization import limits
from layerbook.serialization.onnx.metadata import JSON_METADATA, TEXT_METADATA
from layerbook.serialization.onnx.writing import (  # noqa: F401 (these register their rules)
    convolution,
    indexing,
    movement,
    quantization,
    recurrence,
    reductions,
    resizing,
)
from layerbook.serialization.onnx.writing.lengths import is_symbolic
from layerbook.serialization.onnx.writing.lowering import Lowering, lowerings
from layerbook.serialization.onnx.writing.ports import declare, stated_inputs, stated_outputs
from layerbook.serialization.onnx.writing.writer import Writer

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
    failures: list[LayerbookError] = []
    for lowering in lowerings(model):
        try:
            return _write_lowering(model, lowering, graph)
        except UndecidedError as error:
            failures.append(_needs_fixed_size(error, lowering))
        except ShapeError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    raise ShapeError(
        "ONNX needs the input's shape, and the layers do not tell it; give the model an "
        "input_shape, without the batch, with every length that the layers depend on "
        "(on the command line, as in --input-shape 3,224,224)"
    )


def _write_lowering(model: Layer, lowering: Lowering, graph: onnx.GraphProto) -> None:
    trace, writer = lowering.trace, Writer(lowering.trace.tree, lowering.renamed.values())
    if trace.shape_errors:
        raise trace.shape_errors[0]
    if needs := conflicts(lowering.facts):
        raise ShapeError(needs[0])
    if trace.streams:
        writer.path = next(iter(trace.streams)).rpartition("#")[0]
        raise writer.refusal("it draws random numbers in inference")
    inputs = dict(zip(trace.inputs, stated_inputs(model, len(trace.inputs))))
    outputs = stated_outputs(model, len(trace.outputs))
    with lowering.facts.active():
        for x, port in inputs.items():
            writer.add_input(x, port.name)
        handles = [(writer.handle(y), port.name) for y, port in zip(trace.outputs, outputs)]
        names = writer.nodes.fill(graph, handles)
        outputs = [port.replace(name=name) for port, name in zip(outputs, names)]
        declare(graph, inputs, list(zip(trace.outputs, outputs)))
    graph.name = model.name or type(model).__name__


def _needs_fixed_size(error: UndecidedError, lowering: Lowering) -> FormatError:
    if any(is_symbolic(x.shape[1:]) for x in lowering.trace.inputs):
        return FormatError(
            f"{error.where}: can be written as ONNX only for a fixed size, as {error.args[0]}; "
            "give the model an input_shape with no nulls"
        )
    return FormatError(
        f"{error.where}: cannot be written as ONNX: it depends on the size of the batch; "
        "give the model a signature whose first axis is a number"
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
            entries[key] = orjson.dumps(held[field], default=_as_data).decode()
    onnx.helper.set_model_props(file, entries)
    file.doc_string = network.description or ""


def _as_data(record: Record) -> Any:
    return record.document() if isinstance(record, Task) else records.as_data(record, False)
