"""Opening an input file, which another program may truncate or rewrite at any moment."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from layerbook.errors import FormatError
from layerbook.serialization import disk

_MOST_IN_MEMORY = 2**26  # bytes


class InputFile(io.BufferedReader):
    """A file that keeps its descriptor from decoders.

    libtiff maps a file if it has the descriptor, and truncating it then causes SIGBUS. Without
    one, Pillow reads the whole file, so a large file gives the descriptor of a private copy.
    """

    def __init__(self, raw: io.FileIO, copies: ExitStack) -> None:
        super().__init__(raw)
        self._copies = copies
        self._copy: IO[bytes] | None = None

    def version(self) -> disk.Version:
        return disk.Version.of(os.fstat(super().fileno()))

    def fileno(self) -> int:
        if self.version().size <= _MOST_IN_MEMORY:
            raise io.UnsupportedOperation("fileno")
        if self._copy is None:
            copy = self._copies.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            position = self.tell()
            self.seek(0)
            shutil.copyfileobj(self, copy)
            self.seek(position)
            copy.seek(0)
            self._copy = copy
        return self._copy.fileno()


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[InputFile]:
    """An input file to read. Whatever goes wrong with it is a FormatError, fit for its row."""
    try:
        with disk.regular_file(path, "the input") as raw, ExitStack() as copies:
            file = InputFile(raw, copies)
            yield file
    except OSError as error:
        raise FormatError(f"cannot read the file: {error.strerror or error}") from None
