"""Sample inputs, from arrays or from files, as calls that are read one at a time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

from layerbook.arrays import numeric, to_host
from layerbook.errors import FormatError, LayerbookError, ShapeError, suggestion
from layerbook.inference import Job
from layerbook.inference.files import Input
from layerbook.inference.inputs.intake import Intake
from layerbook.inference.rows import log_note
from layerbook.inference.samples import kind_of
from layerbook.layers import Layer
from layerbook.layers.batching import Batching
from layerbook.naming import in_order
from layerbook.ops.graph import FLOAT, Array
from layerbook.ops.types import is_float

Inputs: TypeAlias = tuple[Array, ...]  # of one call

MOST_SAMPLES = 1000  # more would take longer, and hardly change the choice
_READING = (
    *("column", "header", "decimal", "encoding"),
    *("preprocessing", "max_pixels", "audio", "tokenizer", "max_tokens"),
)


@dataclass(frozen=True)
class Samples:
    """Each is the inputs of one call: one sample, unless the model needs its batch whole."""

    sources: Sequence[Any]
    read: Callable[[Any], Inputs]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[Inputs]:
        for source in self.sources:
            yield tuple(x.astype(FLOAT) if is_float(x.dtype) else x for x in self.read(source))

    def spread(self, most: int) -> Self:
        """So many at most, evenly spaced, since samples are often sorted by class."""
        return self.split(min(most, len(self)))[0]

    def split(self, many: int) -> tuple[Self, Self]:
        """So many, evenly spaced, and the others."""
        chosen = {i * len(self) // many for i in range(many)}
        taken = [self.sources[i] for i in sorted(chosen)]
        others = [source for i, source in enumerate(self.sources) if i not in chosen]
        return replace(self, sources=taken), replace(self, sources=others)


def samples_of(
    model: Layer, given: Sequence[Any], device: str | None, reading: Mapping[str, Any]
) -> Samples:
    """From the arguments that follow the model in `quantize`."""
    if len(given) == 1 and isinstance(given[0], list | tuple | Iterator):
        items = list(given[0])
        if all(isinstance(x, str | os.PathLike | Mapping) or hasattr(x, "shape") for x in items):
            given = items
    if not given:
        raise LayerbookError("quantize needs samples: arrays, a dict of them, or files and folders")
    are_files = all(isinstance(item, str | os.PathLike) for item in given)
    for name in reading:
        if name not in _READING:
            raise LayerbookError(f"quantize has no setting {name}{suggestion(name, _READING)}")
        if not are_files:
            raise LayerbookError(f"{name} says how files are read, and these samples are arrays")
    if are_files:
        return _from_files(model, given, device, reading)
    are_inputs = len(given) in model.input_counts() and not isinstance(given[0], Mapping)
    calls = [_arrays(model, call) for call in ([tuple(given)] if are_inputs else given)]
    sources = [(call, rows) for call in calls for rows in _rows(model, call)]

    def read(source: tuple[Inputs, slice | None]) -> Inputs:
        call, rows = source
        return call if rows is None else tuple(x[rows] for x in call)

    return Samples(sources, read).spread(MOST_SAMPLES)


def _arrays(model: Layer, call: Any) -> Inputs:
    if isinstance(call, Mapping):
        call = in_order(call, model.input_names(len(call)), "input")
    arrays = call if isinstance(call, tuple) else (call,)
    return tuple(to_host(numeric(x, f"input {i}")) for i, x in enumerate(arrays))


def _rows(model: Layer, call: Inputs) -> Sequence[slice | None]:
    """The parts of a batch that can be run by themselves. None stands for the whole call."""
    if not any(x.size for x in call):
        raise ShapeError(f"quantize needs samples, got an array of shape {call[0].shape}")
    if not all(x.ndim and len(x) == len(call[0]) for x in call):
        return [None]
    count, (is_safe, fixed) = len(call[0]), Batching.of(model, [x.shape[1:] for x in call])
    size = 1 if is_safe else fixed
    if not size or count % size:
        return [None]
    return [slice(start, start + size) for start in range(0, count, size)]


def _from_files(
    model: Layer, paths: Sequence[Any], device: str | None, reading: Mapping[str, Any]
) -> Samples:
    """As a job reads them. A file that it would give an error row is passed over with a warning."""
    job = Job(model=model, inputs=paths, raw=True, device=device, **reading)
    intake = job.predictor.intake
    for note in job.sources.notes:
        log_note("quantize", note)
    chosen = {i * job.sources.count // MOST_SAMPLES for i in range(MOST_SAMPLES)}
    usable = []
    for item in (item for i, item in enumerate(job.sources.inputs()) if i in chosen):
        try:
            job.predictor.check(kind_of(_loaded(intake, item)))
            usable.append(item)
        except (FormatError, ShapeError) as error:
            log_note(item.name, f"passed over: {error}")
    if not usable:
        raise LayerbookError("none of the samples can be read")
    return Samples(usable, partial(_loaded, intake))


def _loaded(intake: Intake, item: Input) -> Inputs:
    (sample,) = intake.load([item])
    if sample.error is not None:
        raise FormatError(sample.error)
    return sample.arrays
