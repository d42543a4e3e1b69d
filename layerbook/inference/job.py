"""A job: every check first, then rows, written as they finish."""

import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from layerbook import devices
from layerbook.errors import DeviceError, LayerbookError, listing
from layerbook.inference import files, threads
from layerbook.inference.config import RunConfig, Source, resolved
from layerbook.inference.files import Input
from layerbook.inference.outputs import Output, Written, check_output
from layerbook.inference.predictor import Predictor
from layerbook.inference.rows import Batch, Row
from layerbook.layers import Layer
from layerbook.layers.networks import stated_preprocessing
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
    """What the folders and globs hold that is hidden, or neither an image nor an array."""
    rows: list[Row] = field(default_factory=list, repr=False)
    """The results, if `run` was given no output file."""


class Job:
    """Takes what `run` takes, and checks all of it. Iterate over `batches()` to do the work."""

    def __init__(self, config_or_path: Source = None, **overrides: Any) -> None:
        model = overrides.get("model")
        if isinstance(model, Layer):
            overrides["model"] = model.name or type(model).__name__
        config, folder = resolved(config_or_path, overrides)
        self.config = config
        device = _checking_device(config)

        path = Path(os.path.expanduser(config.output)) if config.output else None
        resuming = path is not None and config.resume and os.path.exists(path)
        kind = check_output(path, config.overwrite or resuming) if path else None
        found, passed_over = files.find(config.inputs, folder, [path] if path else [])
        if not isinstance(model, Layer):
            model = load(os.path.expanduser(config.model))
        self.predictor = Predictor(model, config, found, device)
        self._has_images = not all(file.is_array for file in found)
        self.report = Report(passed_over=passed_over)
        self.remaining = self.predictor.count

        self._on_ray = _ray_executor() if config.executor == "ray" else None
        self._devices: set[str] = set()
        self._finished: Counter[str] = Counter()
        self._output = None
        if path and kind:
            self._output = kind(path, self.predictor.layout, config.overwrite or resuming)
            if resuming:
                self._resume(self._output)

    @property
    def guesses_preprocessing(self) -> bool:
        """Whether there are images, and neither the model nor the config says how to scale them."""
        stated = self.config.preprocessing or stated_preprocessing(self.predictor.model)
        return not stated and self._has_images

    def batches(self) -> Iterator[list[Row]]:
        """The rows that are still to do, in order. Each batch is in the output file by then."""
        output = self._output
        try:
            with closing(self._execute()) as batches:
                for rows, device in batches:
                    if output:
                        rows = [_fitted(row, output) for row in rows]
                        output.write(rows)
                    self._count(rows, device)
                    yield rows
            if output:
                output.write([])  # a resumed file may lack no row, and yet end in part of one
        finally:
            if output:
                output.close()

    def _execute(self) -> Generator[Batch, None, None]:
        if self._on_ray and self.remaining:
            return self._on_ray(self.predictor, self._unfinished(), self.remaining)
        return threads.execute(self.predictor, self._unfinished())

    def _count(self, rows: list[Row], device: str | None) -> None:
        self.remaining -= len(rows)
        self.report.done += len(rows)
        self.report.failed += sum(row.error is not None for row in rows)
        if device:
            self._devices.add(device)
            self.report.device = ", ".join(sorted(self._devices))

    def _unfinished(self) -> Iterator[Input]:
        finished = self._finished.copy()
        for item in self.predictor.inputs():
            if finished[item.name]:
                finished[item.name] -= 1
            else:
                yield item

    def _resume(self, output: Output) -> None:
        """Keep the file's rows, if running the last good one again shows them to be this job's."""
        good: set[str] = set()
        last: Written | None = None
        try:
            for written in output.earlier():
                self._finished[written.input] += 1
                self.report.failed += written.failed
                if not written.failed:
                    good.add(written.input)
                    last = written
        except (ValueError, OSError) as error:
            raise _cannot_resume(output, f"it is not this job's output ({error})") from None
        if strangers := good.difference(item.name for item in self.predictor.inputs()):
            names = listing(sorted(strangers), 3)
            raise _cannot_resume(output, f"it has rows for {names}, not among this job's inputs")
        if last:
            again = next(item for item in self.predictor.inputs() if item.name == last.input)
            (row,) = self.predictor.rows(self.predictor.load([again]))
            if not output.agrees(last.data, _fitted(row, output)):
                reason = "the file, the model or the settings have changed"
                raise _cannot_resume(output, f"{last.input} gives another result now, so {reason}")
        self.report.done = self.report.kept = self._finished.total()
        self.remaining = sum(1 for _ in self._unfinished())


def _checking_device(config: RunConfig) -> str | None:
    """Where this process runs the model. With Ray that is only to check it, and needs no GPU."""
    if config.executor == "local":
        return config.device
    name = devices.chosen(config.device)
    if re.fullmatch("cuda:0*[1-9][0-9]*", name):
        raise DeviceError(f"Ray gives each worker its GPU, so the device must be cuda, not {name}")
    return "cpu" if re.fullmatch("auto|(cuda|opencl)(:[0-9]+)?", name) else config.device


def _ray_executor() -> Callable[[Predictor, Iterable[Input], int], Generator[Batch, None, None]]:
    try:
        from layerbook.inference.ray_data import execute
    except ImportError as error:
        raise LayerbookError(
            f'the executor ray needs Ray Data ({error}): pip install "layerbook[ray]"'
        ) from None
    return execute


def _fitted(row: Row, output: Output) -> Row:
    misfit = None if row.values is None else output.misfit(row.values)
    return Row(row.input, error=misfit) if misfit else row


def _cannot_resume(output: Output, reason: str) -> LayerbookError:
    return LayerbookError(f"cannot resume {output.path}: {reason}; --overwrite starts afresh")


def run(config_or_path: Source = None, **overrides: Any) -> Report:
    """Do the job in a run config: a file, a dict or a RunConfig. Keywords replace its fields.

    `model` may also be a layer. An input that fails gets a row with an error; anything that
    stops the whole job raises a LayerbookError.
    """
    job = Job(config_or_path, **overrides)
    rows = [row for batch in job.batches() if not job.config.output for row in batch]
    return replace(job.report, rows=rows)
