"""A job: every check first, then rows, written as they finish."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

from layerbook import devices
from layerbook.errors import DeviceError, LayerbookError
from layerbook.inference import files, threads
from layerbook.inference.config import RunConfig, Source, resolved
from layerbook.inference.files import Input
from layerbook.inference.inputs import npy
from layerbook.inference.outputs import (
    Output,
    check_layout,
    check_output,
    has_record,
    own_files,
    picture_folder,
    rows_file,
)
from layerbook.inference.pictures import Pictures, is_written
from layerbook.inference.predictor import Predictor
from layerbook.inference.record import Recipe
from layerbook.inference.resuming import Earlier
from layerbook.inference.rows import Batch, Row, log_note
from layerbook.inference.sources import Sources
from layerbook.layers import Layer
from layerbook.serialization import load


@dataclass
class Report:
    """How a job has gone. The counts include the rows that a resumed job kept."""

    done: int = 0
    failed: int = 0
    kept: int = 0
    device: str | None = None
    """Where the model ran, once it has. Several devices are joined by commas."""
    passed_over: list[str] = field(default_factory=list)
    """What the folders and globs hold that is hidden, or of no kind that the model takes."""
    rows: list[Row] = field(default_factory=list, repr=False)
    """The results, if `run` was given no output file."""
    outdated: int = 0
    """The results that a resumed job found in the file, and could not show to be still right."""
    batch_size: int = 1
    """The most samples that are run at once."""
    notes: list[str] = field(default_factory=list)
    """The defaults that the job took where the model states and proves nothing."""
    truncated: int = 0
    """The texts that reached `max_tokens`, past which any more was cut."""


class Job:
    """Takes what `run` takes, and checks all of it. Iterate over `batches()` to do the work.

    No other job can have its output until the batches end, or the job is closed or dropped.
    """

    def __init__(
        self, config_or_path: Source = None, *, label_column: str | None = None, **overrides: Any
    ) -> None:
        model = overrides.get("model")
        if isinstance(model, Layer):
            overrides["model"] = model.name or type(model).__name__
        config, folder = resolved(config_or_path, overrides)
        self.config = config
        device = _checking_device(config)

        given = Path(os.path.expanduser(config.output)) if config.output else None
        path = given and rows_file(given)
        if path and path == given:
            check_output(path, config)
        # A file among the inputs is passed over as an earlier output, unless that would lose it.
        is_ours = path and (not config.overwrite or has_record(path))
        written = own_files(path)[0 if is_ours else 1 :] if path else []
        matches = files.search(config.inputs, folder, written)
        if not isinstance(model, Layer):
            model = load(os.path.expanduser(config.model))
        predictor = Predictor(model, config, keeps_checksums=bool(path)).compiled_on(device, config)
        among = picture_folder(given, predictor.task, config)
        found, passed_over = files.chosen(
            matches, predictor.intake.wanted(), lambda file: bool(among and is_written(file, among))
        )
        self.sources = sources = Sources(found, predictor, config, folder, label_column)
        self.predictor = predictor = predictor.settled(
            sources.usual, sources.count, sources.is_free
        )
        check_layout(given, predictor.layout, predictor.follows_length)
        for file in own_files(path) if path else ():
            self.check_unread(file)
        if config.draw:
            layout = predictor.decoder.layout
            predictor.decoder.layout = layout._replace(fields=(*layout.fields, "output"))
        self._pictures = (
            None
            if among is None
            else Pictures(among, sources.sample_counts(), [m.root for m in matches], config)
        )
        if path and path != given:
            check_output(path, config)
        self.report = Report(
            passed_over=passed_over,
            batch_size=predictor.batches.size,
            notes=[*sources.notes, *predictor.notes(sources.count)],
        )
        self.remaining = sources.count

        self._on_ray = _ray_executor() if config.executor == "ray" else None
        self._devices: set[str] = set()
        self._output: Output | None = None
        self._earlier: Earlier | None = None
        if path:
            self._output = output = Output(path, Recipe.of(self.predictor), config.overwrite)
            with ExitStack() as on_error:
                on_error.callback(self.close)
                output.lock()
                check_output(path, config)  # Another job may have written it in the meantime.
                if config.resume and os.path.exists(path):
                    self._earlier = earlier = Earlier(
                        output, self._pictures, predictor, sources, folder
                    )
                    self.report.done = self.report.kept = earlier.kept
                    self.report.outdated = earlier.outdated
                    self.remaining -= earlier.kept
                on_error.pop_all()

    def close(self) -> None:
        """Let other jobs have the output."""
        if self._output:
            self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_unread(self, path: str | Path) -> None:
        """Refuse to write over a file that the job reads."""
        config = self.config
        named = [config.model, config.tokenizer, config.labels, *self.sources.columns]
        read = [*named, *(file.path for file in self.sources.files())]
        for name in read if os.path.exists(path) else ():
            with suppress(OSError):
                if isinstance(name, str) and os.path.samefile(os.path.expanduser(name), path):
                    raise LayerbookError(f"{path} is read by this job; choose another output")

    def batches(self) -> Iterator[list[Row]]:
        """The rows that are still to do, in order. Each batch is in the output file by then."""
        output, earlier = self._output, self._earlier
        if output and not output.is_locked:
            raise LayerbookError(f"this job no longer has {output.path}; make a new Job to resume")
        with self, closing(self._execute()) as batches:
            for batch in batches:
                rows, checksums = self._checked(batch), batch.checksums
                if pictures := self._pictures:
                    rows = list(map(pictures.write, rows))
                    checksums = [pictures.checksum(r.input, c) for r, c in zip(rows, checksums)]
                if earlier:
                    self.report.kept += earlier.write(rows, checksums)
                elif output:
                    output.append(list(map(output.encode, rows, checksums)))
                self._count(rows, batch.device)
                yield rows
            if earlier:
                earlier.finish()

    def _checked(self, batch: Batch) -> list[Row]:
        """The rows, with errors for arrays that have changed and values that the file cannot hold.

        Changes are looked for here, since a worker's copy of a file may have other times.
        """
        changed = set(filter(self.sources.has_changed, set(batch.paths)))
        rows = [
            Row(row.input, error=npy.CHANGED) if path in changed else row
            for row, path in zip(batch.rows, batch.paths)
        ]
        return list(map(self._output.fitted, rows)) if self._output else rows

    def _execute(self) -> Generator[Batch, None, None]:
        if self._on_ray and self.remaining:
            return self._on_ray(self.predictor, self._unfinished(), self.config, self.remaining)
        return threads.execute(self.predictor, self._unfinished(), self.config)

    def _count(self, rows: list[Row], device: str | None) -> None:
        self.remaining -= len(rows)
        self.report.done += len(rows)
        self.report.failed += sum(row.error is not None for row in rows)
        self.report.truncated += sum(row.is_truncated for row in rows)
        for row in rows:
            if row.note:
                log_note(row.input, row.note)
        if device:
            self._devices.add(device)
            self.report.device = ", ".join(sorted(self._devices))

    def _unfinished(self) -> Iterator[Input]:
        inputs = self.sources.inputs()
        return compress(inputs, self._earlier.to_run) if self._earlier else inputs


def _checking_device(config: RunConfig) -> str | None:
    """Where this process runs the model. With Ray that is only to check it, and needs no GPU."""
    if config.executor == "local":
        return config.device
    device = devices.parsed(config.device)
    if device.needs_cuda and device.number:
        raise DeviceError(
            f"Ray gives each worker its GPU, so the device must be cuda, not {device.name}"
        )
    return "cpu" if device.may_use_gpu else config.device


def _ray_executor() -> Callable[
    [Predictor, Iterable[Input], RunConfig, int], Generator[Batch, None, None]
]:
    try:
        from layerbook.inference.ray_data import execute
    except ImportError as error:
        raise LayerbookError(
            f'the executor ray needs Ray Data ({error}): pip install "layerbook[ray]"'
        ) from None
    return execute


def run(config_or_path: Source = None, **overrides: Any) -> Report:
    """Do the job in a run config: a file, a dict or a RunConfig. Keywords replace its fields.

    `model` may also be a layer. An input that fails gets a row with an error; anything that
    stops the whole job raises a LayerbookError.
    """
    job = Job(config_or_path, **overrides)
    rows = [row for batch in job.batches() if not job.config.output for row in batch]
    return replace(job.report, rows=rows)
