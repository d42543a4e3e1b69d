"""A job's files, as the inputs that each get a row."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from layerbook.errors import FormatError, LayerbookError, ShapeError
from layerbook.inference import files, reading
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.images.picture import Picture
from layerbook.inference.inputs import npy, npz, sounds, tables
from layerbook.inference.inputs.columns import Columns
from layerbook.inference.predictor import Predictor
from layerbook.inference.samples import Kind, kind_of
from layerbook.serialization.disk import Version


class Source(NamedTuple):
    file: Input
    samples: int | None = None
    """How many it has, unless it is itself one."""
    read: Callable[[], Iterator[Input]] | None = None
    """For a file that is read in order, here. Others are read where the model runs."""
    kind: Kind | None = None
    """Of its samples, if its header tells."""


class Sources:
    """Making one examines every array and table, and finds the usual kind of sample."""

    def __init__(
        self,
        found: Sequence[Input],
        predictor: Predictor,
        config: RunConfig,
        folder: Path,
        label_column: str | None = None,
    ) -> None:
        self._label_column = label_column
        self._predictor, self._intake, self._config = predictor, predictor.intake, config
        self._versions: dict[str, Version] = {}
        self._column_names: list[str] = []
        self.notes: list[str] = []
        self.columns: dict[str, Columns] = {}
        """By the path of each table."""
        self._sources = [source for file in found for source in self._examined(file, folder)]
        self.count = sum(source.samples or 1 for source in self._sources)
        media = (s.file for s in self._sources if not s.read and not s.file.is_array)
        suffixes = {
            file.suffix for file in media if file.suffix not in (*files.ARRAYS, *tables.SUFFIXES)
        }
        self.has_sounds = not self._intake.takes_images and bool(
            suffixes if self._intake.audio else suffixes & {*sounds.SUFFIXES}
        )
        self.has_images = bool(suffixes) and not self.has_sounds and not self._intake.text
        if self.has_images:
            self._intake.image_input.check()
        self.usual = self._first_kind()
        intake = self._intake
        has_length = bool(intake.audio and intake.audio.length)
        self.is_free = (self.has_images and not intake.steps.size) or (
            self.has_sounds and not has_length
        )
        """Whether the next sample may be of any size."""
        if self.has_images:
            self.notes += intake.image_input.notes()
        if intake.usual_rate:
            self.notes.append(
                f'the model states no "audio" rate, so recordings keep theirs, {intake.usual_rate}'
            )

    def inputs(self) -> Iterator[Input]:
        """One for each row: a table, or an array that holds a batch, gives one for each sample."""
        for file, samples, read, _ in self._sources:
            if read:
                yield from _exactly(read(), file, samples)
            elif samples is None:
                yield file
            else:
                yield from (Input(f"{file.name}[{i}]", file.path, i) for i in range(samples))

    def files(self) -> list[Input]:
        return [source.file for source in self._sources]

    def sample_counts(self) -> list[tuple[Input, int | None]]:
        return [(source.file, source.samples) for source in self._sources]

    def has_changed(self, path: str) -> bool:
        """Whether this is a file that has been written since its samples were counted."""
        return path in self._versions and not self._versions[path].is_current(path)

    def _examined(self, file: Input, folder: Path | None) -> Iterator[Source]:
        """`folder` is None for a file in a list, which may not be another list."""
        if file.problem or file.suffix not in (*files.ARRAYS, *(tables.SUFFIXES if folder else ())):
            yield Source(file)
            return
        try:
            with reading.opened(file.path) as opened:
                self._versions[file.path] = opened.version()
            if file.suffix in files.ARRAYS:
                yield self._arrays(file)
                return
            self.columns[file.path] = columns = Columns(
                file, self._intake, self._config, self._label_column, self._column_names
            )
        except (FormatError, ShapeError) as error:
            yield Source(file._replace(problem=str(error)))
            return
        self.notes += columns.notes
        self._column_names = self._column_names or columns.names
        if columns.holds != "paths":
            yield Source(file, columns.count, columns.inputs)
        elif folder:
            del self._versions[file.path]
            for listed in files.listed(file, list(columns.inputs()), folder):
                yield from self._examined(listed, None)

    def _arrays(self, file: Input) -> Source:
        """They are a batch if the model takes them so, and otherwise one sample."""
        names = self._intake.names
        if file.is_array:
            header = npy.header(file.path)
            whole = [(header.shape, header.dtype)]
        else:
            whole = npz.kinds(file.path, names)
        counts = {shape[0] for shape, _ in whole if shape}
        sliced = tuple(((1, *shape[1:]) if shape else (), dtype) for shape, dtype in whole)
        readings: list[tuple[Kind, int | None]] = (
            [(sliced, min(counts))] if len(counts) == 1 else []
        )
        readings.append((tuple(((1, *shape) if shape else (), t) for shape, t in whole), None))
        if whole[1:]:  # A recurrent state has its batch on another axis than the first.
            readings.append((tuple(whole), None))
        shape_errors = []
        for kind, samples in readings:
            try:
                self._predictor.check(kind)
            except ShapeError as error:
                shape_errors.append(error)
                continue
            read = None if file.is_array else partial(_in_archive, file, names, kind, samples)
            return Source(file, samples, read, kind)
        shapes = " and ".join(str(shape) for shape, _ in whole)
        raise ShapeError(
            f"{'arrays of shapes' if whole[1:] else 'an array of shape'} {shapes} "
            f"fit{'' if whole[1:] else 's'} neither as a batch nor as one sample. "
            f"As a batch, a sample at a time: {shape_errors[0]}"
        )

    def _first_kind(self) -> Kind:
        """The shapes and types of the first sample that the model can take."""
        intake, first_error = self._intake, None
        for file, samples, read, kind in self._sources:
            if kind:
                return kind
            if (
                intake.steps.size
                and self.has_images
                and not (read or file.suffix in (*files.ARRAYS, *tables.SUFFIXES))
            ):
                shape = 1, *intake.steps.sample_shape(*intake.steps.size)
                return ((shape, intake.image_input.dtype),)
            for item in _exactly(read(), file, samples) if read else [file]:
                try:
                    self._predictor.check(kind := self._kind(item))
                    return kind
                except (FormatError, ShapeError) as error:
                    first_error = first_error or f"{item.name}: {error}"
                    if isinstance(error, ShapeError):
                        break
        raise LayerbookError(f"no input can be run. {first_error}")

    def _kind(self, item: Input) -> Kind:
        intake, content = self._intake, item.content
        if item.problem:
            raise FormatError(item.problem)
        if intake.text and content is not None:
            return self._predictor.text_kind()
        if content is None:
            with reading.opened(item.path) as file:
                content = intake.decode(file, item.suffix)
        if isinstance(content, Picture):
            # Only the shape is needed here, so a deep image's unclear white must not fail it.
            return kind_of(intake.of_picture(content, intake.steps.replace(white=255.0)).arrays)
        if isinstance(content, sounds.Sound) and not (intake.audio and intake.audio.rate):
            intake.usual_rate = content.rate
        return kind_of(intake.of_content(content).arrays)


def _in_archive(
    file: Input, names: Sequence[str], kind: Kind, samples: int | None
) -> Iterator[Input]:
    for i, arrays in enumerate(npz.samples(file.path, names, samples)):
        content = {name: x.reshape(shape) for name, x, (shape, _) in zip(names, arrays, kind)}
        yield Input(f"{file.name}[{i}]" if samples else file.name, file.path, i, None, content)


def _exactly(inputs: Iterator[Input], file: Input, samples: int | None) -> Iterator[Input]:
    """As many as were counted, with errors for those that can no longer be read."""
    given, problem = 0, npy.CHANGED
    try:
        for given, item in enumerate(islice(inputs, samples or 1), 1):  # noqa: B007
            yield item
    except (FormatError, ValueError) as error:
        problem = str(error)
    for i in range(given, samples or 1):
        yield Input(f"{file.name}[{i}]" if samples else file.name, file.path, i, problem)
