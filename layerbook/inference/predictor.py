"""The step from inputs to rows, which knows nothing of threads, order or output files."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import NamedTuple, Self

import numpy as np

from layerbook.errors import FormatError, LayerbookError, ShapeError
from layerbook.inference import checksums, images, npy, reading
from layerbook.inference.classes import NOT_FINITE, TOP_K, Classes
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.rows import Layout, Row
from layerbook.layers import Layer, Preprocessing
from layerbook.layers.batching import Batching, stated_batch, with_free_batch
from layerbook.layers.image_input import ImageInput
from layerbook.ops.graph import Array, DType, Graph, Shape
from layerbook.program import Call, Program
from layerbook.serialization.disk import Version

_BATCH_VALUES = 16 * 3 * 224 * 224  # in a batch of the default size
_LARGEST_BATCH = 256  # by default, so that rows keep coming


class Sample(NamedTuple):
    """An input as the model takes it, or else the reason why it cannot."""

    name: str
    path: str
    array: Array | None = None
    error: str | None = None
    checksum: int = 0
    note: str | None = None


class Kind(NamedTuple):
    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, array: Array) -> "Kind":
        return cls(array.shape, array.dtype)


class Predictor:
    """A model set up for a job's files. `rows(load(inputs))` is all that an executor calls.

    Making one checks the model against its inputs, labels and `device`, which need not be the
    config's where others do the work. Both steps are thread-safe.
    """

    def __init__(
        self, model: Layer, config: RunConfig, found: Sequence[Input], device: str | None
    ) -> None:
        self.model, self.config, self._device = model, config, device
        self.image_input = ImageInput.of(model, config.preprocessing)
        self.steps = self.image_input.steps
        self.has_images = not all(file.is_array for file in found)
        if self.has_images:
            self.image_input.check()
        self.load_model()

        self._usual = self._first_kind(found)
        result = self._result(self._usual)
        self.classes = Classes.of(self._program(1, self._usual).trace)
        top_k = 0
        if not config.wants_values and (config.top_k or self.classes.suit(*result)):
            self.classes.check(result.shape)
            top_k = min(config.top_k or TOP_K, prod(result.shape))
        self.layout = Layout(top_k, *result)

        self._versions: dict[str, Version] = {}
        self._files = [self._examined(file) for file in found]
        self.count = sum(samples or 1 for _, samples in self._files)
        self.batch_size = min(config.batch_size or self._default_batch(), self.count)
        if not self._takes_batch(self._usual):
            self.batch_size = 1

    def notes(self) -> Iterator[str]:
        """The defaults that stand in for what the model neither states nor proves."""
        if self.has_images and self.image_input.doubt:
            yield self.image_input.doubt
        if self.layout.top_k and self.classes.scores is None:
            yield 'the model states no "scores", so its outputs are taken as logits'
        if self.count > 1 and not self._batching(self._usual.shape).is_safe:
            yield "running one sample at a time, since a batch might change the model's answers"

    def load_model(self) -> None:
        config = self.config
        outputs = [config.features] if config.features else None
        model = with_free_batch(self.model)  # `_batching` decides whether to use that freedom
        self.compiled = model.compile(self._device, config.threads, config.precision, outputs)
        self._batching = lru_cache(256)(partial(_batching, self.model, config.features))
        self._arrays = npy.Reader()
        self._output = lru_cache(256)(self._lowered)

    def for_worker(self, device: str, threads: int) -> Self:
        """A copy to pickle, without the list of files. It needs `load_model` once it arrives."""
        other = copy(self)
        other.config, other._device, other._files = self.config.replace(threads=threads), device, []
        other._versions = {}
        del other.compiled, other._arrays, other._output, other._batching
        return other

    def inputs(self) -> Iterator[Input]:
        """One for each row: an array file that holds a batch gives one for each sample."""
        for file, samples in self._files:
            if samples is None:
                yield file
            else:
                yield from (Input(f"{file.name}[{i}]", file.path, i) for i in range(samples))

    def file_names(self) -> set[str]:
        return {file.name for file, _ in self._files}

    def has_changed(self, path: str) -> bool:
        """Whether this is an array file that has been written since its samples were counted."""
        return path in self._versions and not self._versions[path].is_current(path)

    def graph(self) -> Graph:
        """The model's ops for one sample of the usual shape."""
        return self._program(1, self._usual).graph

    def load(self, inputs: Iterable[Input]) -> list[Sample]:
        samples: list[Sample] = []
        for path, group in groupby(inputs, lambda item: item.path):
            items = list(group)
            try:
                loaded = self._read(items, self.steps)
                self._check(Kind.of(loaded[0][0]))
                samples += [
                    Sample(item.name, path, x, None, checksum, note)
                    for item, (x, checksum, note) in zip(items, loaded)
                ]
            except (FormatError, ShapeError) as error:
                samples += [Sample(item.name, path, error=str(error)) for item in items]
        return samples

    def current_checksums(self, inputs: Iterable[Input]) -> list[int]:
        """What `load` would give as the inputs' checksums, without decoding any image."""
        found: list[int] = []
        for path, group in groupby(inputs, lambda item: item.path):
            items = list(group)
            try:
                if items[0].is_array:
                    found += [checksum for _, checksum, _ in self._read(items, self.steps)]
                else:
                    with reading.opened(path) as file:
                        checksum = checksums.of_file(file)
                    found += [checksum] * len(items)
            except FormatError:
                found += [0] * len(items)
        return found

    def rows(self, samples: Sequence[Sample]) -> list[Row]:
        """A row for each of at most `batch_size` samples, in their order."""
        rows = {i: Row(s.name, error=s.error) for i, s in enumerate(samples) if s.array is None}
        alike: dict[Kind, dict[int, Array]] = {}
        for i, sample in enumerate(samples):
            if sample.array is not None:
                alike.setdefault(Kind.of(sample.array), {})[i] = sample.array
        for kind, arrays in alike.items():
            names = [samples[i].name for i in arrays]
            rows |= zip(arrays, self._rows_of_one_kind(kind, names, list(arrays.values())))
        rows |= {i: replace(rows[i], note=s.note) for i, s in enumerate(samples) if s.note}
        return [rows[i] for i in range(len(samples))]

    def _rows_of_one_kind(self, kind: Kind, names: list[str], arrays: list[Array]) -> list[Row]:
        try:
            outputs = self._run(kind, arrays)
        except LayerbookError as error:
            # A sample that the model refuses, as for an index out of range, costs only its own row.
            if str(error) not in dict(self._program(1, kind).trace.checks):
                raise
            if len(arrays) == 1:
                return [Row(names[0], error=str(error))]
            return [self._rows_of_one_kind(kind, [n], [x])[0] for n, x in zip(names, arrays)]
        if not self.layout.top_k:
            return [Row(name, values=y) for name, y in zip(names, outputs)]
        ranked = zip(names, self.classes.best(outputs, self.layout.top_k))
        return [Row(name, best, error=None if best else NOT_FINITE) for name, best in ranked]

    def _run(self, kind: Kind, arrays: list[Array]) -> Array:
        # Each shape of batch is planned anew, so a short one is padded, and odd samples go alone.
        spare = self.batch_size - len(arrays)
        if kind == self._usual or (not spare and self._takes_batch(kind)):
            outputs: Array = self.compiled(np.stack(arrays + arrays[:1] * spare))
            return outputs[: len(arrays)]
        return np.concatenate([self.compiled(array[None]) for array in arrays])

    def _read(
        self, items: Sequence[Input], steps: Preprocessing
    ) -> list[tuple[Array, int, str | None]]:
        """The array, checksum and note of each of these inputs, which are all in one file."""
        first = items[0]
        if first.problem:
            raise FormatError(first.problem)
        if first.is_array:
            arrays = self._arrays.read(first.path, [item.position for item in items])
            return [
                (x, checksum, None) for x, checksum in zip(arrays, checksums.of_samples(arrays))
            ]
        with reading.opened(first.path) as file:
            image = images.decode(file, self.config.max_pixels)
            checksum = checksums.of_file(file) if self.config.output else 0
        array = images.preprocessed(image, steps, self.config.max_pixels, self.image_input.dtype)
        return [(array, checksum, image.note)] * len(items)

    # What the model takes and gives, found from shapes alone

    def _program(self, batch: int, kind: Kind) -> Program:
        return self.compiled.program(Call((((batch, *kind.shape), kind.dtype),)))

    def _lowered(self, batch: int, kind: Kind) -> Kind:
        try:
            outputs = self._program(batch, kind).outputs
        except ShapeError:
            self._batching(kind.shape).check_one_at_a_time()
            raise
        if (stated_batch(self.model) or 1) > 1:
            self._batching(kind.shape).check_one_at_a_time()
        if len(outputs) != 1:
            raise LayerbookError(f"there are {len(outputs)} outputs; name one layer with features")
        if outputs[0].shape[:1] != (batch,):
            raise ShapeError(
                f"needs an output for each sample, but a batch of {batch} gives {outputs[0].shape}"
            )
        return Kind(outputs[0].shape[1:], outputs[0].dtype)

    def _result(self, kind: Kind) -> Kind:
        return self._output(1, kind)

    def _check(self, kind: Kind) -> None:
        shape = self._result(kind).shape
        if self.layout.top_k and shape != self.layout.shape:
            raise ShapeError(f"needs scores of shape {self.layout.shape}, but this gives {shape}")

    def _takes_batch(self, kind: Kind) -> bool:
        if self.batch_size == 1 or not self._batching(kind.shape).is_safe:
            return False
        try:
            return self._output(self.batch_size, kind) == self._result(kind)
        except ShapeError:  # an array would be too large
            return False

    def _split(self, array: npy.Header) -> tuple[Kind, int | None]:
        """An array is a batch if the model takes it so, and otherwise one sample."""
        shape_errors = []
        for shape, samples in (array.shape[1:], array.shape[0]), (array.shape, None):
            try:
                self._result(Kind(shape, array.dtype))
                return Kind(shape, array.dtype), samples
            except ShapeError as error:
                shape_errors.append(error)
        raise ShapeError(
            f"an array of shape {array.shape} fits neither as a batch nor as one sample. "
            f"As a batch, a sample at a time: {shape_errors[0]}"
        )

    def _first_kind(self, found: Sequence[Input]) -> Kind:
        """The shape and type of the first sample that the model can take."""
        first_error = None
        for file in found:
            if self.steps.size and not file.is_array:
                return Kind(self.steps.sample_shape(*self.steps.size), self.image_input.dtype)
            try:
                if file.is_array:
                    return self._split(npy.header(file.path))[0]
                # Only the shape is needed here, so a deep image's unclear white must not fail it.
                kind = Kind.of(self._read([file], self.steps.replace(white=255.0))[0][0])
                self._result(kind)
                return kind
            except (FormatError, ShapeError) as error:
                first_error = first_error or f"{file.name}: {error}"
        raise LayerbookError(f"no input can be run. {first_error}")

    def _examined(self, file: Input) -> tuple[Input, int | None]:
        """A file, and how many samples it has if it is a batch."""
        if not file.is_array or file.problem:
            return file, None
        try:
            header = npy.header(file.path)
            self._versions[file.path] = header.version
            return file, self._split(header)[1]
        except (FormatError, ShapeError) as error:
            return file._replace(problem=str(error)), None

    def _default_batch(self) -> int:
        if self.has_images and not self.steps.size:
            return 1  # the next image may be of any size
        return min(max(_BATCH_VALUES // prod(self._usual.shape), 1), _LARGEST_BATCH)


def _batching(model: Layer, features: str | None, shape: Shape) -> Batching:
    return Batching.of(model, [shape], features)
