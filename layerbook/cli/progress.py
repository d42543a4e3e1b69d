"""A job on the terminal: its table on standard output, and all else on standard error."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.cells import cell_len, set_cell_size

from layerbook.cli.app import report, say
from layerbook.errors import listing
from layerbook.inference import Job, Row
from layerbook.text import counted, printable

_WIDEST = 60  # of a column; a longer name pushes its own line along, and is never cut
_TEXT_WIDTH = 40  # of the beginning of a text, which stands for its name
_HEADINGS = {"predictions": ["label", "score"], "detections": ["label", "score", "box"]}
_MOST_ERRORS = 20  # shown of those that an output file also has


def follow(job: Job, take: Callable[[list[Row]], None] | None = None) -> None:
    """Do the job, showing its rows unless they go to a file, or to `take`."""
    warnings.filterwarnings("ignore", module="PIL")  # of odd tags and sizes, which rows cover
    if passed := [printable(name) for name in job.report.passed_over]:
        report(f"passed over, as hidden or of another kind: {listing(passed, 5)}")
    if job.report.outdated:
        results = counted(job.report.outdated, "earlier result")
        report(f"not keeping {results}: changed since, or with no record of how they were made")
    is_shown = not (job.config.output or take)
    take, errors, started = _Table(job).show if is_shown else take, 0, time.monotonic()
    notes = list(job.report.notes)
    with _resumable(job), _bar(job.remaining) as advance:
        for rows in job.batches():
            if take:
                take(rows)
            while notes:  # once there are results for them to explain
                report(notes.pop(0))
            for row in () if is_shown else rows:
                if row.error is not None and (errors := errors + 1) <= _MOST_ERRORS:
                    report(printable(f"{row.input}: {row.error}"))
            advance(len(rows))
    report(_summary(job, time.monotonic() - started))


def _summary(job: Job, seconds: float) -> str:
    tally = job.report
    parts = [counted(tally.done - tally.failed, "result")]
    if tally.failed:
        parts.append(counted(tally.failed, "error"))
    if tally.truncated and (text := job.predictor.intake.text):
        parts.append(f"{counted(tally.truncated, 'text')} cut at {text.limit} tokens")
    if tally.kept:
        parts.append(f"{counted(tally.kept, 'row')} kept from before")
    if tally.device:
        parts.append(f"{seconds:.1f} s on {tally.device}")
    return ", ".join(parts) + (f"; written to {job.config.output}" if job.config.output else "")


@contextmanager
def _resumable(job: Job) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if job.config.output and job.report.done:
            rows = counted(job.report.done, "row")
            report(f"stopped after {rows}; use --resume to finish {job.config.output}")
        raise


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int], None]]:
    """A function that moves a progress bar, which only a terminal gets."""
    if not sys.stderr.isatty() or total <= 1:
        yield lambda count: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[rate]:,.1f}/s"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # a piped table must stay in its pipe
    ) as bar:
        task = bar.add_task("", total=total, rate=0)
        yield lambda count: bar.update(task, advance=count, rate=bar.tasks[0].speed or 0)


class _Table:
    """Printed a batch at a time, so its columns are measured beforehand."""

    def __init__(self, job: Job) -> None:
        self.job, self.widths = job, (0, 0, 0)

    def show(self, rows: list[Row]) -> None:
        lines = [] if any(self.widths) else [self._begin()]
        for row in rows:
            name = (
                row.input if row.text is None else set_cell_size(printable(row.text), _TEXT_WIDTH)
            )
            answers = _answers(row)
            lines += (self._line("" if i else name, *cells) for i, cells in enumerate(answers))
        say("\n".join(lines))

    def _begin(self) -> str:
        predictor, field = self.job.predictor, self.job.predictor.layout.fields[0]
        counts = self.job.sources.sample_counts()
        names = [printable(f"{file.name}[{n - 1}]" if n else file.name) for file, n in counts]
        first = _TEXT_WIDTH if predictor.intake.text else max(map(cell_len, names))
        labels = max(map(cell_len, predictor.decoder.labels or ["class 1000"]))
        self.widths = min(max(first, 5), _WIDEST), min(max(labels, 5), _WIDEST), 5
        return self._line("input", *_HEADINGS.get(field, [field]))

    def _line(self, *cells: str) -> str:
        *first, last = map(printable, cells)
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(first, self.widths))
        return "  ".join([*padded, last])


def _answers(row: Row) -> list[tuple[str, ...]]:
    """The cells of each of a row's lines."""
    if row.error is not None:
        return [(f"error: {row.error}",)]
    if isinstance(row.values, dict):
        return [(f"{name}: {_preview(values)}",) for name, values in row.values.items()]
    if row.values is not None:
        return [(_preview(row.values),)]
    lines = [
        (
            label or f"class {index}",
            f"{score:.3f}",
            *(" ".join(f"{round(x)}" for x in b) for b in box),
        )
        for index, label, score, *box in row.predictions or row.detections
    ]
    return lines or [("none",)]


def _preview(values: np.ndarray) -> str:
    shown = " ".join(format(n, ".6g" if values.dtype.kind == "f" else "") for n in values.flat[:8])
    rest = " ..." if values.size > 8 else ""
    return shown + rest + (f"  shape {values.shape}" if rest or values.ndim > 1 else "")
