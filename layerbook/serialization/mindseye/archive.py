"""A zip model: `model.json`, and an entry for each large tensor."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from layerbook.errors import FormatError
from layerbook.serialization.limits import MOST_UNPACKED_BYTES, check_size

MOST_DOCUMENT_BYTES = 2**28  # large tensors have entries of their own, so model.json stays small

# What zipfile raises for a damaged file. RuntimeError is for passwords and unknown versions.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)
_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED  # zipfile unpacks the others without a bound


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._uses = Counter(file.namelist())
        total = sum(entry.file_size for entry in file.infolist())
        check_size("the unpacked zip", total, MOST_UNPACKED_BYTES)

    def document(self) -> bytes:
        entry = self._entry("model.json")
        check_size("model.json", entry.file_size, MOST_DOCUMENT_BYTES)
        return self._unpacked(entry)

    def resource(self, name: str, size: int) -> bytes:
        """An entry that must have this many bytes."""
        entry = self._entry(name)
        if entry.file_size != size:
            raise FormatError(f"needs {size} bytes, and entry {name!r:.60} has {entry.file_size}")
        return self._unpacked(entry)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if self._uses[name] != 1:
            raise FormatError(f"needs one zip entry named {name!r:.60}, got {self._uses[name]}")
        return self._file.getinfo(name)

    def _unpacked(self, entry: zipfile.ZipInfo) -> bytes:
        what = f"zip entry {entry.filename!r:.60}"
        if entry.compress_type not in _METHODS:
            raise FormatError(f"{what} must be stored or deflated, as MindsEye writes them")
        try:
            with self._file.open(entry) as stream:
                content = stream.read(entry.file_size)  # with no size, a false one is no bound
        except (*_DAMAGE, OSError) as error:  # a bad offset fails as a seek
            raise FormatError(f"{what} is damaged: {error}") from None
        if len(content) != entry.file_size:
            raise FormatError(f"{what} is truncated")
        return content


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    try:
        file = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise FormatError(f"the zip is truncated or damaged: {error}") from None
    with file:
        yield Archive(file)
