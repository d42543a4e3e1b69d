"""From an ONNX file to a network of ordinary layers."""

from pathlib import Path

import numpy as np
import onnx

from layerbook.errors import FormatError
from layerbook.layers.base import Layer
from layerbook.serialization.onnx.reading import (  # noqa: F401 (they register their operators)
    arithmetic,
    borders,
    constants,
    movement,
    normalization,
    resizing,
    windows,
)
from layerbook.serialization.onnx.reading.assembly import assembled
from layerbook.serialization.onnx.reading.draft import Operand
from layerbook.serialization.onnx.reading.file import ModelFile
from layerbook.serialization.onnx.reading.idioms import TidyDraft
from layerbook.serialization.onnx.reading.nodes import Translation


def read(path: Path) -> Layer:
    """The network in an ONNX file. Raises a FormatError that lists all that is unsupported."""
    file = ModelFile(Path(path))
    graph: onnx.GraphProto = file.model.graph
    weights = {tensor.name: file.array(tensor) for tensor in graph.initializer}
    draft = TidyDraft(file.inputs(), file.opset, sum(array.size for array in weights.values()))
    values: dict[str, Operand] = {**weights, **{x.name: x for x in draft.inputs}}
    translation = Translation(file, draft, values)
    with np.errstate(all="ignore"):
        for position, node in enumerate(graph.node):
            translation.translate(node, position)
        outputs = translation.outputs([output.name for output in graph.output])
    if translation.problems:
        raise FormatError(*translation.problems)
    return assembled(draft, outputs, file.metadata())
