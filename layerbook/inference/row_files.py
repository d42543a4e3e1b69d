"""One locked file of rows on disk: appending to it, cutting it, and replacing it by a draft."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from itertools import accumulate, islice
from pathlib import Path
from typing import IO

import numpy as np

from layerbook.errors import LayerbookError
from layerbook.inference import locks
from layerbook.inference.formats import Format
from layerbook.ops.graph import Array


def draft_of(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name.removeprefix('.')}.partial")


class RowFile:
    """Whatever goes wrong with it is a LayerbookError that names it, and the `output` it is for."""

    def __init__(self, path: Path, format: Format, output: Path) -> None:
        self.format, self._output = format, output
        self._shown = str(path) if path == output else f"{output} (in {path.name})"
        # Resolved once, so that a draft replaces the file and not a link to it.
        self.real, self.draft = Path(os.path.realpath(path)), draft_of(path)
        self._file: FileIO | None = None
        self._draft_file: FileIO | None = None

    @property
    def is_locked(self) -> bool:
        return self._file is not None and not self._file.closed

    def lock(self, flags: int = 0) -> None:
        with self._naming_errors():
            self.real.parent.mkdir(parents=True, exist_ok=True)
            self._file = locks.acquire(self.real, flags)

    def close(self) -> None:
        for file in self._file, self._draft_file:
            if file:
                locks.release(file)

    @contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        with self._buffered(self._file, "rb") as file:
            file.seek(0)
            yield file

    def rows(self, format: Format) -> Iterator[bytes]:
        """The whole rows in the file, of which there are none if it does not exist."""
        if self.is_locked:
            with self.reading() as file:
                if format.read_header(file):
                    yield from format.read_rows(file)

    def append(self, rows: Iterable[bytes], count: int) -> None:
        """Add rows, which make `count` in all."""
        with self._buffered(self._file, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.writelines(rows)
            if self.format.counts_rows:  # This comes last, so that the count is never too high.
                file.seek(0)
                file.write(self.format.header(count))
            if not locks.is_at(file.fileno(), self.real):  # The rows would be lost unnoticed.
                raise LayerbookError(f"another program has removed or replaced {self._shown}")

    def truncate(self, count: int) -> None:
        """Keep the first `count` rows. With none, the file may have had any content."""
        header = self.format.header(count)
        end = int(self._offsets(count)[-1]) if count else len(header)
        with self._buffered(self._file, "r+b") as file:
            if not count:
                file.truncate(0)
            if not count or self.format.counts_rows:
                file.seek(0)
                file.write(header)
            if file.seek(0, os.SEEK_END) != end:
                file.truncate(end)

    def write_draft(self, order: Sequence[int] | Array) -> None:
        """Copy the rows with these numbers to the draft."""
        offsets = self._offsets(int(np.max(order)) + 1)
        with self._naming_errors():
            self._draft_file = locks.acquire(self.draft, os.O_CREAT | os.O_EXCL)
            shutil.copymode(self.real, self.draft)
        with self.reading() as old, self._buffered(self._draft_file, "r+b") as new:
            new.write(self.format.header(len(order)))
            for number in order:
                old.seek(offsets[number])
                new.write(old.read(offsets[number + 1] - offsets[number]))
            new.flush()
            os.fsync(new.fileno())

    def commit_draft(self) -> None:
        with self._naming_errors():
            self._draft_file = self._draft_file or locks.acquire(self.draft)
            os.replace(self.draft, self.real)
        replaced, self._file, self._draft_file = self._file, self._draft_file, None
        if replaced:
            locks.release(replaced)

    def discard_draft(self) -> None:
        with self._naming_errors():
            self.draft.unlink(missing_ok=True)

    def _offsets(self, count: int) -> Array:
        """Where each of the first `count` rows starts, and where the last one ends."""
        with self.reading() as file:
            self.format.read_header(file)
            start, rows = file.tell(), islice(self.format.read_rows(file), count)
            offsets = np.fromiter(accumulate(map(len, rows), initial=start), np.int64)
        if len(offsets) <= count:
            raise LayerbookError(f"another program has changed {self._shown}; resume the job")
        return offsets

    @contextmanager
    def _buffered(self, file: FileIO | None, mode: str) -> Iterator[IO[bytes]]:
        """No buffer outlives a write, so a forked child has nothing to flush as it closes files."""
        assert file is not None
        with self._naming_errors(), open(file.fileno(), mode, closefd=False) as buffered:
            yield buffered

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise LayerbookError(
                f"another job is writing {self._output}; wait for it, or choose another output"
            ) from None
        except OSError as error:
            raise LayerbookError(
                f"cannot write {self._shown}: {error.strerror or error}; "
                "once that is mended, --resume finishes the job"
            ) from error
