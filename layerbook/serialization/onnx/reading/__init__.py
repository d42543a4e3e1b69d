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
from layerbook.serialization.building.values import Variable
from layerbook.serialization.onnx.reading import (  # noqa: F401 (they register their operators)
    contrib,
    contrib_attention,
    quantized,
)
from layerbook.serialization.onnx.reading.file import ModelFile
from layerbook.serialization.onnx.reading.provenance import export_symbols
from layerbook.serialization.onnx.reading.walk import Walk


def read(path: Path) -> Layer:
    """The network in an ONNX file. Raises a FormatError that lists all that is unsupported."""
    file = ModelFile(Path(path))
    is_ours = file.model.producer_name == "layerbook"
    names = InputNames(file.inputs(), is_ours, export_symbols(file.model.graph))

    def walked(batch: int | None, equal: dict[str, str]) -> tuple[Walk, list[Variable]]:
        walk = Walk(file, IdiomBuilder(names.ports(equal), batch, file.opset, file.stored))
        return walk, walk.outputs()

    def network(batch: int | None) -> Layer:
        walk, outputs = walked(batch, {})
        if equal := names.presumed() if walk.problems else names.tied(walk.builder):
            walk, outputs = walked(batch, equal)
        if walk.problems:
            raise FormatError(*walk.problems.lines())
        stated = signature(walk.builder, file.graph.outputs, outputs)
        return assembled(walk.builder, outputs, file.metadata() | {"signature": stated})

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
