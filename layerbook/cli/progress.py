"""A job on the terminal: its table on standard output, and all else on standard error."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.cells import cell_len

from layerbook.cli.app import report, say
from layerbook.errors import listing
from layerbook.inference import Job, Row
from layerbook.text import counted, printable

_WIDEST = 60  # of a column; a longer name pushes its own line along, and is never cut
_MOST_ERRORS = 20  # shown of those that an output file also has


def follow(job: Job) -> None:
    """Do the job, showing its rows unless they go to a file."""
    warnings.filterwarnings("ignore", module="PIL")  # of odd tags and sizes, which rows cover
    if passed := [printable(name) for name in job.report.passed_over]:
        report(f"passed over, as hidden or not images or arrays: {listing(passed, 5)}")
    if job.guesses_preprocessing:
        scaled = "only scaled to 0-1" if job.predictor.steps.divisor == 255 else "left at 0-255"
        report(f"the model states no preprocessing, so pixels are {scaled}")
    if job.report.outdated:
        results = counted(job.report.outdated, "earlier result")
        report(f"not keeping {results}: changed since, or with no record of how they were made")
    table, errors, started = _Table(job), 0, time.monotonic()
    notes = list(job.report.notes)
    with _resumable(job), _bar(job.remaining) as advance:
        for rows in job.batches():
            if not job.config.output:
                table.show(rows)
            while notes:  # once there are results for them to explain
                report(notes.pop(0))
            for row in rows if job.config.output else ():
                if row.error is not None and (errors := errors + 1) <= _MOST_ERRORS:
                    report(printable(f"{row.input}: {row.error}"))
            advance(len(rows))
    report(_summary(job, time.monotonic() - started))


def _summary(job: Job, seconds: float) -> str:
    tally = job.report
    parts = [counted(tally.done - tally.failed, "result")]
    if tally.failed:
        parts.append(counted(tally.failed, "error"))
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
        self.job, self.widths = job, (0, 0)

    def show(self, rows: list[Row]) -> None:
        lines = [] if any(self.widths) else [self._begin()]
        for row in rows:
            if row.error is not None:
                lines.append(self._line(row.input, f"error: {row.error}"))
            elif row.values is not None:
                lines.append(self._line(row.input, _preview(row.values)))
            for rank, (index, label, score) in enumerate(row.predictions):
                name = "" if rank else row.input
                lines.append(self._line(name, label or f"class {index}", f"{score:.3f}"))
        say("\n".join(lines))

    def _begin(self) -> str:
        predictor = self.job.predictor
        names = max(cell_len(printable(item.name)) for item in predictor.inputs())
        labels = max(map(cell_len, predictor.classes.labels or ["class 1000"]))
        self.widths = min(max(names, 5), _WIDEST), min(max(labels, 5), _WIDEST)
        return self._line("input", *(["label", "score"] if predictor.layout.top_k else ["values"]))

    def _line(self, *cells: str) -> str:
        *first, last = map(printable, cells)
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(first, self.widths))
        return "  ".join([*padded, last])


def _preview(values: np.ndarray) -> str:
    shown = " ".join(format(n, ".6g" if values.dtype.kind == "f" else "") for n in values.flat[:8])
    rest = " ..." if values.size > 8 else ""
    return shown + rest + (f"  shape {values.shape}" if rest or values.ndim > 1 else "")
