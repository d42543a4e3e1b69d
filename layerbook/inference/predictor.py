"""The step from samples to rows, which knows nothing of threads, order or output files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from operator import eq
from pathlib import Path
from typing import Any, Self

from layerbook import dims
from layerbook.compiled import CompiledLayer
from layerbook.errors import LayerbookError, ShapeError
from layerbook.inference import tasks
from layerbook.inference.batches import Batches
from layerbook.inference.config import RunConfig, Settings
from layerbook.inference.inputs.intake import Intake
from layerbook.inference.rows import Layout, Row
from layerbook.inference.samples import Kind, Sample, kind_of
from layerbook.inference.tasks.decoder import Decoder, Outputs
from layerbook.layers import Layer
from layerbook.layers.batching import Batching, stated_batch, with_free_batch
from layerbook.layers.ending import labels_of
from layerbook.layers.tasks import Embed
from layerbook.ops.graph import Array
from layerbook.program import Call, Program
from layerbook.serialization.named_files import read_labels

_BATCH_VALUES = 16 * 3 * 224 * 224  # in a batch of the default size
_LARGEST_BATCH = 256  # by default, so that rows keep coming
_WINDOW = 2048  # texts that are sorted by length together
_SHORT_WINDOW = 64  # if each token has values of its own, which all wait to be written


class Predictor:
    """A model with a job's settings. `rows(intake.load(inputs))` is all that an executor calls.

    It needs `attach` before it can check a kind of sample, and `settled` before it can give rows.
    Both of the executor's steps are thread-safe.
    """

    decoder: Decoder
    batches: Batches
    window: int
    """How many samples to give `rows` at a time."""

    def __init__(self, model: Layer, config: Settings, keeps_checksums: bool = False) -> None:
        self.model, self.config = model, config
        self.intake = Intake(model, config, keeps_checksums)
        self.task = tasks.chosen_task(model, config)
        self.taps = tasks.tapped(self.task, config)
        labels = config.labels
        if isinstance(labels, str):
            labels = tuple(read_labels(Path(labels).expanduser(), labels))
        self.labels = labels or labels_of(model)

    def attach(self, compiled: CompiledLayer) -> Self:
        """`compiled` is the model with a free batch, and gives the `taps` if there are any."""
        self.compiled = compiled
        self._batching = lru_cache(256)(partial(_batching, self.model, self.taps))
        self._program = lru_cache(8)(partial(_program, compiled))
        return self

    def compiled_on(self, device: str | None, config: RunConfig) -> Self:
        model = with_free_batch(self.model)  # `_batching` decides whether to use that freedom
        return self.attach(model.compile(device, config.threads, config.precision, self.taps))

    def __getstate__(self) -> dict[str, Any]:
        """A worker attaches the model as it has compiled it."""
        return {
            k: v for k, v in vars(self).items() if k not in ("compiled", "_batching", "_program")
        }

    def settled(
        self, usual: Kind, count: int, is_free: bool, prefers_classes: bool = False
    ) -> Self:
        """A copy for so many samples, which have this kind unless their size `is_free`."""
        other, program = object.__new__(type(self)), self.check(usual)
        vars(other).update(vars(self))
        names, steps = program.output_names, self.intake.steps
        outputs = Outputs(
            names,
            program.outputs,
            program.trace,
            self.labels,
            self.config.top_k,
            steps,
            bool(self.taps),
        )
        other.decoder = tasks.decoder_for(self.task, outputs, prefers_classes)
        other.batches, other.window = self._batches(usual, count, is_free)
        return other

    @property
    def layout(self) -> Layout:
        return self.decoder.layout

    @property
    def follows_length(self) -> bool:
        """Whether the shape of a row's values depends on the length of its text."""
        if not self.intake.text or self.batches.usual != self.text_kind():
            return False
        return not self._is_pooled()

    def notes(self, count: int) -> Iterator[str]:
        """The defaults that stand in for what the model neither states nor proves."""
        yield from self.decoder.notes
        if count > 1 and not self._is_safe(self.batches.usual):
            yield "running one sample at a time, since a batch might change the model's answers"

    def text_kind(self, length: int = 8) -> Kind:
        assert self.intake.text
        return kind_of(self.intake.text.blank(min(length, self.intake.text.limit or length)))

    def check(self, kind: Kind) -> Program:
        """The model lowered for one sample. Raises a ShapeError if it cannot take that kind."""
        try:
            program: Program = self._program(kind)
        except ShapeError:
            self._batching(_shapes(kind)).check_one_at_a_time()
            raise
        if (stated_batch(self.model) or 1) > 1:
            self._batching(_shapes(kind)).check_one_at_a_time()
        if (shape := program.outputs[0].shape)[:1] != (1,):
            raise ShapeError(f"needs an output for each sample, but a batch of 1 gives {shape}")
        return program

    def program(self) -> Program:
        return self.check(self.batches.usual)

    def rows(self, samples: Sequence[Sample]) -> list[Row]:
        """A row for each sample, in their order."""
        rows = {i: Row(s.name, error=s.error) for i, s in enumerate(samples) if s.error is not None}
        for numbers, arrays in self.batches.calls(samples, self._is_safe):
            rows |= zip(numbers, self._run([samples[i] for i in numbers], arrays))
        for i, sample in enumerate(samples):
            if sample.note or sample.text:
                rows[i] = replace(
                    rows[i], note=sample.note, text=sample.text, is_truncated=sample.is_truncated
                )
        return [rows[i] for i in range(len(samples))]

    def _run(self, samples: Sequence[Sample], arrays: Sequence[Array]) -> list[Row]:
        """A sample that the model refuses, as for an index out of range, costs only its own row."""
        try:
            outputs = self.compiled(*arrays)
        except LayerbookError as error:
            if not isinstance(error, ShapeError) and str(error) not in dict(
                self._program(kind_of(arrays)).trace.checks
            ):
                raise
            if len(samples) == 1 and kind_of(arrays) == kind_of(samples[0].arrays):
                return [Row(samples[0].name, error=str(error))]
            return [self._run([sample], sample.arrays)[0] for sample in samples]
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # Only a sample that runs alone can have an output that lacks the batch, such as a state.
        batch = outputs[0].shape[:1]
        return self.decoder.rows(samples, [y if y.shape[:1] == batch else y[None] for y in outputs])

    def _batches(self, usual: Kind, count: int, is_free: bool) -> tuple[Batches, int]:
        """And the window."""
        values = sum(prod(shape) for shape, _ in usual)
        default = 1 if is_free else min(max(_BATCH_VALUES // values, 1), _LARGEST_BATCH)
        size = min(self.config.batch_size or default, count)
        size = size if size > 1 and self._takes_batch(usual, size) else 1
        if not (text := self.intake.text) or usual != self.text_kind():
            return Batches(usual, size), size
        is_pooled = self._is_pooled()
        window = 1 if size == 1 else max(size, _WINDOW) if is_pooled else _SHORT_WINDOW
        return Batches(usual, size, text, is_pooled and text.may_pad), window

    def _is_pooled(self) -> bool:
        gives = ([y.shape for y in self.check(self.text_kind(n)).outputs] for n in (8, 7))
        return isinstance(self.task, Embed) or eq(*gives)

    def _takes_batch(self, kind: Kind, size: int) -> bool:
        batch = tuple(((size, *shape[1:]) if shape else (), dtype) for shape, dtype in kind)
        try:
            return self._is_safe(kind) and bool(self._program(batch))
        except ShapeError:  # an array would be too large
            return False

    def _is_safe(self, kind: Kind) -> bool:
        """For text, one proof for every length usually spares one for each."""
        any_length = ((dims.named("tokens"),),) * len(kind)
        is_text = (
            self.intake.text and not self.intake.text.fixed and all(len(s) == 2 for s, _ in kind)
        )
        return (
            bool(is_text and self._batching(any_length).is_safe)
            or self._batching(_shapes(kind)).is_safe
        )


def _shapes(kind: Kind) -> tuple[Any, ...]:
    """Of one sample, as `Batching` takes them."""
    return tuple(shape[1:] if shape else None for shape, _ in kind)


def _batching(model: Layer, taps: Sequence[str], shapes: Sequence[Any]) -> Batching:
    return Batching.of(model, shapes, *taps)


def _program(compiled: CompiledLayer, kind: Kind) -> Program:
    return compiled.program(Call(kind))
