"""A job's output: the file of results, the table of names for an array, and the record."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference import images, record
from layerbook.inference.config import RunConfig
from layerbook.inference.formats import FORMATS, NAMES, RowFormat
from layerbook.inference.record import Recipe, RecordFormat
from layerbook.inference.row_files import RowFile, draft_of
from layerbook.inference.rows import Layout, Row
from layerbook.layers import tasks
from layerbook.ops.graph import Array

_ROWS_IN_FOLDER = "rows.jsonl"
Encoded = tuple[bytes, ...]  # A row, as each of the output's files has it, the record last.


class Written(NamedTuple):
    """A row that is in the output already."""

    input: str
    failed: bool
    encoded: Encoded
    checksum: int | None
    """Of the input that it was made from, or None if the record does not have this row."""


class Output:
    """Between `lock` and `close` no other job can have it. Its rows stay until the first write."""

    def __init__(self, path: Path, recipe: Recipe, overwrite: bool) -> None:
        self.path, self.recipe, self._overwrite = path, recipe, overwrite
        self.format = self.format_for(recipe.layout)
        self.count: int | None = None  # Of the rows in the files, once writing has begun.
        self._names = RowFile(_names_of(path), NAMES, path) if _is_array(path) else None
        self._results = [RowFile(path, self.format, path), *filter(None, [self._names])]
        self._record = RowFile(_record_of(path), RecordFormat(recipe), path)
        self._files = [*self._results, self._record]

    def format_for(self, layout: Layout) -> RowFormat:
        return FORMATS[self.path.suffix.lower()](layout)

    @property
    def is_locked(self) -> bool:
        return self._record.is_locked

    def lock(self) -> None:
        """The record is made now, empty if need be, so that there is always a file to lock."""
        self._record.lock(os.O_CREAT)
        for file in self._results:
            if file.real.exists():
                file.lock()
        self._settle_drafts()

    def close(self) -> None:
        with suppress(OSError):
            if self.is_locked and not self._record.real.stat().st_size:
                self._record.real.unlink()
        for file in self._files:
            file.close()

    def __del__(self) -> None:
        self.close()

    # Reading

    def earlier_recipe(self) -> Recipe | None:
        with self._record.reading() as file:
            return Recipe.read(file)

    def earlier_rows(self, format: RowFormat) -> Iterator[Written]:
        """The whole rows in the files. ValueError if they are not in this format."""
        columns = [self._results[0].rows(format)]
        if self._names:
            if not self._names.is_locked and any(self._results[0].rows(format)):
                raise ValueError(f"{_names_of(self.path)}, which names its rows, is missing")
            columns.append(self._names.rows(NAMES))
        lines = chain(self._record.rows(self._record.format), repeat(b""))
        for parts, line in zip(zip(*columns), lines):
            if parts[-1].isspace():  # An editor's blank line is dropped, as an old error is.
                name, failed = "", True
            else:
                name, failed = (NAMES if self._names else format).identify(parts[-1])
            checksum = record.input_checksum(line, b"".join(parts))
            yield Written(name, failed, (*parts, line), checksum)

    # Writing

    def fitted(self, row: Row) -> Row:
        """The row, or an error in its place if the file cannot hold its values."""
        objection = None if row.values is None else self.format.objection(row.values)
        return Row(row.input, error=objection) if objection else row

    def encode(self, row: Row, checksum: int) -> Encoded:
        data = self.format.encode(row)
        name = NAMES.encode(row) if self._names else b""
        line = record.line(checksum if row.error is None else 0, data + name)
        return (data, name, line) if self._names else (data, line)

    def append(self, rows: Sequence[Encoded]) -> None:
        """Add rows. If nothing has been written or kept yet, they replace what the files held."""
        if self.count is None:
            self.truncate(0)
        self.count = count = (self.count or 0) + len(rows)
        # The record comes first, so that it has a line for every row, wherever a job stops.
        for file, column in reversed(list(zip(self._files, zip(*rows)))):
            file.append(column, count)

    def truncate(self, count: int) -> None:
        """Keep only the first `count` rows."""
        for file in reversed(self._files):
            if not file.is_locked:
                file.lock(os.O_CREAT if self._overwrite else os.O_CREAT | os.O_EXCL)
            file.truncate(count)
        self.count = count

    def rewrite(self, order: Array) -> None:
        """Keep only the rows with these numbers, in this order. A crash leaves old or new whole."""
        try:
            for file in self._files:
                file.write_draft(order)
            self._files[0].commit_draft()
        finally:
            self._settle_drafts()
        self.count = len(order)

    def _settle_drafts(self) -> None:
        """Finish a rewrite if its first draft has been committed, and otherwise undo it."""
        drafted = [file for file in self._files if os.path.lexists(file.draft)]
        if self._files[0] in drafted:
            for file in reversed(drafted):
                file.discard_draft()
        else:
            for file in drafted:
                file.commit_draft()


def rows_file(output: Path) -> Path:
    """An output that is a folder of pictures has its rows in it."""
    return output if output.suffix.lower() in FORMATS else output / _ROWS_IN_FOLDER


def picture_folder(output: Path | None, task: tasks.Task | None, config: RunConfig) -> Path | None:
    """Where the pictures go, if there are any."""
    is_folder = output is not None and rows_file(output) != output
    if config.draw and not isinstance(task, tasks.Detect):
        raise LayerbookError("draw is for the task Detect")
    if not isinstance(task, tasks.OnMap):
        if is_folder:
            raise FormatError(
                f"{output}: the output's name must end in one of {', '.join(FORMATS)}"
            )
        return Path(os.path.expanduser(config.draw)) if config.draw else None
    if output is None or output.suffix.lower() in images.SUFFIXES:
        raise LayerbookError("this task gives pictures; name a folder for them, as in -o results")
    return output if is_folder else output.with_suffix("")


def check_layout(output: Path | None, layout: Layout, follows_length: bool) -> None:
    if output and follows_length and output.suffix.lower() != ".jsonl":
        raise LayerbookError(
            f"{output}: the model gives values for each token, and this file's rows have one size; "
            "write .jsonl, or pool them with --task Embed"
        )
    if output and _is_array(output) and (layout.parts or layout.fields != ("values",)):
        remedy = "name one output with features" if layout.parts else "ask for raw values"
        held = "several outputs" if layout.parts else "this task's rows"
        raise LayerbookError(f"{output}: an array cannot hold {held}; {remedy}, or write .jsonl")


def own_files(path: Path) -> list[Path]:
    """Every file that a job with this output may write."""
    files = [path, *([_names_of(path)] if _is_array(path) else []), _record_of(path)]
    return files + [draft_of(file) for file in files]


def has_record(path: Path) -> bool:
    """Whether a job wrote this output."""
    return _record_of(path).is_file()


def check_output(path: Path, config: RunConfig) -> None:
    """Refuse an output that cannot be written, or would destroy something."""
    for file in own_files(path):
        if os.path.isdir(file):
            raise LayerbookError(f"{file} is a folder; the output must be a file")
        if os.path.exists(file) and not os.path.isfile(file):
            raise LayerbookError(f"{file} is a pipe, socket or device; the output must be a file")
        if os.path.islink(os.path.realpath(file)):
            raise LayerbookError(f"{file} is a loop of links; the output must be a file")
    if not config.overwrite and not (config.resume and os.path.exists(path)):
        # A table of names is no use once its array is gone, but another file of that name may be.
        names = [_names_of(path)] if _is_array(path) and not _names_rows(_names_of(path)) else []
        if existing := [file for file in (path, *names) if os.path.lexists(file)]:
            raise LayerbookError(
                f"{existing[0]} exists; use --overwrite to replace it, or --resume to finish it"
            )
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise LayerbookError(f"cannot write {path}: {nearest} is read-only, or not a folder")


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _names_of(array: Path) -> Path:
    return array.with_name(f"{array.name}.csv")


def _record_of(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}.record")


def _names_rows(table: Path) -> bool:
    """Whether a file is a table of names, or the start of one."""
    if not os.path.isfile(table):
        return False
    header = NAMES.header(0)
    with open(table, "rb") as file:
        return header.startswith(file.read(len(header)))
