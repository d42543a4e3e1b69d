"""From an ONNX file to a network of ordinary layers."""

from contextlib import suppress
from pathlib import Path

from layerbook import dims
from layerbook.dims.algebra import names_in
from layerbook.errors import FormatError, ShapeError
from layerbook.layers.base import Layer
from layerbook.layers.lowering import Trace
from layerbook.layers.shapes import symbolic_inputs
from layerbook.layers.signature import BATCH
from layerbook.layers.tree import Tree
from layerbook.ops.batching import keeps_samples_apart
from layerbook.ops.graph import FLOAT
from layerbook.serialization.building.assembly import assembled
from layerbook.serialization.building.idioms import IdiomBuilder
from layerbook.serialization.building.ports import InputNames, signature
from layerbook.serialization.onnx.reading.file import ModelFile
from layerbook.serialization.onnx.reading.nodes import Translation


def read(path: Path) -> Layer:
    """The network in an ONNX file. Raises a FormatError that lists all that is unsupported."""
    file = ModelFile(Path(path))
    weights = {tensor.name: file.array(tensor) for tensor in file.model.graph.initializer}
    stored = sum(array.size for array in weights.values())
    names = InputNames(file.inputs(), trusted=file.model.producer_name == "layerbook")

    def translated(batch: int | None, equal: dict[str, str]) -> Translation:
        builder = IdiomBuilder(names.ports(equal), batch, file.opset, stored)
        return Translation(file, builder, weights)

    def network(batch: int | None) -> Layer:
        result = translated(batch, {})
        if equal := names.presumed() if result.problems else names.tied(result.builder):
            result = translated(batch, equal)
        if result.problems:
            raise FormatError(*result.problems)
        stated = signature(result.builder, file.output_names, result.outputs)
        return assembled(result.builder, result.outputs, file.metadata() | {"signature": stated})

    if names.batch:
        with suppress(FormatError, ShapeError, ArithmeticError):
            if _suits_any_batch(model := network(names.batch)):
                return model.check()
    try:
        return network(None).check()
    except (ShapeError, ArithmeticError) as error:
        raise FormatError(str(error)) from None


def _suits_any_batch(model: Layer) -> bool:
    """Whether a model requires nothing of its batch size, and computes each sample on its own."""
    with dims.Facts().active() as facts:
        inputs = symbolic_inputs(model.input_ports())
        outputs = Trace(Tree(model)).lower(inputs, FLOAT)
        is_free = not any(BATCH in names_in(each.difference) for each in facts.constraints)
        return is_free and keeps_samples_apart(inputs, outputs)
