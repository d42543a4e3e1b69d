"""From an ONNX file to a network of ordinary layers."""

from collections.abc import Callable, Sequence
from pathlib import Path

from layerbook.errors import FormatError
from layerbook.layers.base import Layer
from layerbook.layers.fields import SampleShape
from layerbook.serialization.onnx.probes import (
    BATCHES,
    DIVISIBLE,
    MIDDLING,
    SIZES,
    SMALL,
    Probe,
    unit_of,
    varied,
)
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
from layerbook.serialization.onnx.reading.file import ModelFile
from layerbook.serialization.onnx.reading.idioms import TidyDraft
from layerbook.serialization.onnx.reading.nodes import Translation


def read(path: Path) -> Layer:
    """The network in an ONNX file. Raises a FormatError that lists all that is unsupported."""
    file = ModelFile(Path(path))
    weights = {tensor.name: file.array(tensor) for tensor in file.model.graph.initializer}
    inputs, stored = file.inputs(), sum(array.size for array in weights.values())

    def translated(probes: Sequence[Probe]) -> Translation:
        return Translation(file, TidyDraft(inputs, probes, file.opset, stored), weights)

    if any(None in x.shape[1:] for x in inputs):
        translation = _at_free_sizes(translated, [x.shape[1:] for x in inputs])
    elif any(None in x.shape for x in inputs):
        translation = translated((*BATCHES, SMALL[0]))
    else:
        translation = translated(BATCHES[:1])
    if translation.problems:
        raise FormatError(*translation.problems)
    return assembled(translation.draft, translation.outputs, file.metadata())


def _at_free_sizes(
    translated: Callable[[Sequence[Probe]], Translation], samples: Sequence[SampleShape]
) -> Translation:
    probes = *varied(samples), *MIDDLING, *SMALL
    first = translated(probes)
    if not first.problems and {probes[i] for i in first.draft.probes if i >= 0} >= set(SIZES):
        return first
    trial = translated(DIVISIBLE)
    unit = unit_of(DIVISIBLE[i] for i in trial.draft.probes if i >= 0)
    if trial.problems or unit == 1:
        return first
    return translated([*(probe.times(unit) for probe in (*MIDDLING, *SIZES, *SMALL)), *probes])
