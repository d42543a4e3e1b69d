"""Output files, which grow a batch at a time and can be taken up again after a kill."""

import csv
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
from numpy.lib import format as npy

from layerbook.errors import FormatError, LayerbookError
from layerbook.inference.rows import Layout, Row, shortest
from layerbook.ops.graph import Array

_NUMBER = re.compile(rb"(?<=[,:\[])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Written(NamedTuple):
    """A row that is in a file already."""

    input: str
    failed: bool
    data: bytes


class Output(ABC):
    """A file of rows. Nothing is changed on disk until the first `write`."""

    def __init__(self, path: Path, layout: Layout, replace: bool) -> None:
        self.path, self.layout, self.replace = path, layout, replace
        self.kept = 0  # bytes of an earlier run
        self._file: IO[bytes] | None = None

    @abstractmethod
    def header(self) -> bytes: ...

    @abstractmethod
    def encode(self, row: Row) -> bytes: ...

    @abstractmethod
    def earlier(self) -> Iterator[Written]:
        """The whole rows in the existing file, which are then kept. ValueError if it is foreign."""

    def misfit(self, values: Array) -> str | None:
        """Why this file cannot hold these values, if it cannot."""
        if values.shape == self.layout.shape:
            return None
        return (
            f"the output has shape {values.shape}, but the file's rows have {self.layout.shape}; "
            "give the inputs one size, or write .jsonl"
        )

    def agrees(self, data: bytes, row: Row) -> bool:
        """Whether a row is what the file has, but for the rounding of another device."""
        texts = data, self.encode(row)
        old, new = (np.array(_NUMBER.findall(text), float) for text in texts)
        same_words = _NUMBER.sub(b"", texts[0]) == _NUMBER.sub(b"", texts[1])
        return same_words and _close(old, new, scores=bool(row.predictions))

    def write(self, rows: Sequence[Row]) -> None:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            mode = "r+b" if self.kept else "wb" if self.replace else "xb"
            self._file = open(self.path, mode)  # noqa: SIM115
            self._file.truncate(self._file.seek(self.kept))
            self._file.write(b"" if self.kept else self.header())
        self._file.writelines(map(self.encode, rows))
        self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class JsonLines(Output):
    def header(self) -> bytes:
        return b""

    def misfit(self, values: Array) -> None:
        return None

    def encode(self, row: Row) -> bytes:
        result: dict[str, Any]
        if self.layout.top_k:
            result = {"predictions": [prediction._asdict() for prediction in row.predictions]}
        else:
            result = {"values": None if row.values is None else _numbers(row.values)}
        return orjson.dumps({"input": row.input, **result, "error": row.error}) + b"\n"

    def earlier(self) -> Iterator[Written]:
        with open(self.path, "rb") as file:
            for line in file:
                if not line.endswith(b"\n") and b'{"input":'.startswith(line[:9]):
                    return
                match orjson.loads(line):
                    case {"input": str(name), "error": error}:
                        self.kept += len(line)
                        yield Written(name, error is not None, line)
                    case _:
                        raise ValueError("a line is not a row")


class Csv(Output):
    def columns(self) -> list[str]:
        if not self.layout.top_k:
            return [f"value_{i}" for i in range(prod(self.layout.shape))]
        ranks = range(1, self.layout.top_k + 1)
        return [f"{field}_{rank}" for rank in ranks for field in ("index", "label", "score")]

    def header(self) -> bytes:
        return ",".join(["input", *self.columns(), "error"]).encode() + b"\r\n"

    def encode(self, row: Row) -> bytes:
        if row.error is not None:
            cells = [b""] * len(self.columns())
        elif row.values is not None:
            cells = [str(number).encode() for number in _numbers(row.values.reshape(-1))]
        else:
            cells = [b"%d,%b,%a" % (p.index, _cell(p.label), p.score) for p in row.predictions]
        # "./" leaves a name a path to the same file.
        return b",".join([_cell(row.input, "./"), *cells, _cell(row.error)]) + b"\r\n"

    def earlier(self) -> Iterator[Written]:
        with open(self.path, "rb") as file:
            header = self.header()
            if not header.startswith(found := file.read(len(header))):
                raise ValueError("its columns differ, as with another model or top_k")
            self.kept = len(header) if found == header else 0
            record = b""
            for line in file:
                record += line
                if record.endswith(b"\n") and record.count(b'"') % 2 == 0:  # not inside a name
                    name, *_, error = next(csv.reader([record.decode()]))
                    self.kept += len(record)
                    yield Written(name.removeprefix("./"), bool(error), record)
                    record = b""


class Npy(Output):
    """One array, NaN for an input that failed, with a table beside it that names the rows."""

    def __init__(self, path: Path, layout: Layout, replace: bool) -> None:
        super().__init__(path, layout, replace)
        self.names = Csv(_beside(path), layout._replace(shape=(0,)), replace=True)
        self.count = 0

    def header(self) -> bytes:
        """NumPy pads it so that its length stays the same as the first axis grows."""
        shape, text = (self.count, *self.layout.shape), io.BytesIO()
        fields = {"descr": self.layout.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(text, fields)
        return text.getvalue()

    def misfit(self, values: Array) -> str | None:
        if not np.can_cast(values.dtype, self.layout.dtype):
            return f"the output is {values.dtype}, but the file {self.layout.dtype}; set precision"
        return super().misfit(values)

    def encode(self, row: Row) -> bytes:
        values = np.full(self.layout.shape, np.nan) if row.values is None else row.values
        return values.astype(self.layout.dtype, copy=False).tobytes()

    def agrees(self, data: bytes, row: Row) -> bool:
        old, new = (np.frombuffer(raw, self.layout.dtype) for raw in (data, self.encode(row)))
        return _close(old, new, scores=False)

    def write(self, rows: Sequence[Row]) -> None:
        super().write(rows)
        self.names.write([Row(row.input, error=row.error) for row in rows])
        self.count += len(rows)
        assert self._file is not None
        self._file.seek(0)
        self._file.write(self.header())  # last, so that the file is a valid array at any moment
        self._file.seek(0, os.SEEK_END)

    def earlier(self) -> Iterator[Written]:
        if not self.path.stat().st_size:
            return
        with open(self.path, "rb") as file:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            if (shape[1:], dtype, file.tell()) != (*self.layout[1:], len(self.header())):
                raise ValueError(f"it holds {dtype} of shape {shape}")
            size = prod(self.layout.shape) * dtype.itemsize
            names = self.names.earlier()
            while self.count < shape[0] and len(data := file.read(size)) == size:
                if (named := next(names, None)) is None:
                    raise ValueError(f"{self.names.path} does not name all of its rows")
                self.count, self.kept = self.count + 1, file.tell()
                yield named._replace(data=data)

    def close(self) -> None:
        super().close()
        self.names.close()


FORMATS: dict[str, type[Output]] = {".csv": Csv, ".jsonl": JsonLines, ".npy": Npy}


def check_output(path: Path, may_exist: bool) -> type[Output]:
    """The kind of file that a path asks for, if it can be written and would destroy nothing."""
    kind = FORMATS.get(path.suffix.lower())
    if kind is None:
        raise FormatError(f"{path}: the output's name must end in one of {', '.join(FORMATS)}")
    if os.path.isdir(path):
        raise LayerbookError(f"{path} is a folder; the output must be a file")
    # A table of names is no use once its array is gone, but another file of that name may be.
    taken = [path] if kind is not Npy or _names_rows(_beside(path)) else [path, _beside(path)]
    if not may_exist and (existing := [p for p in taken if os.path.lexists(p)]):
        raise LayerbookError(
            f"{existing[0]} exists; use --overwrite to replace it, or --resume to finish it"
        )
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise LayerbookError(f"cannot write {path}: {nearest} is read-only, or not a folder")
    return kind


def _beside(array: Path) -> Path:
    return array.with_name(f"{array.name}.csv")


def _names_rows(table: Path) -> bool:
    if not os.path.isfile(table):
        return False
    with open(table, "rb") as file:
        return file.readline(20) == b"input,error\r\n"


def _cell(text: str | None, guard: str = "'") -> bytes:
    """Always quoted, for locales that split at semicolons, and never read as a formula."""
    if not text:
        return b""
    text = guard + text if _FORMULA.match(text) else text
    return b'"%b"' % text.replace('"', '""').encode()


def _numbers(values: Array) -> Any:
    """Nested lists of the shortest numbers that give the same bits. JSON lacks the others."""
    numbers, given = shortest(values), np.atleast_1d(values)
    if not np.isfinite(given).all():
        cells = np.array(numbers, object)
        cells[np.isnan(given)] = "NaN"
        cells[given == np.inf], cells[given == -np.inf] = "Infinity", "-Infinity"
        numbers = cells.tolist()
    return numbers if values.ndim else numbers[0]


def _close(old: Array, new: Array, scores: bool) -> bool:
    # Sure models all score near 1 and 0, so there the small numbers must agree as well.
    slack = 1e-30 if scores else 1e-3 * float(np.abs(new[np.isfinite(new)]).max(initial=0))
    return bool(np.allclose(old, new, rtol=1e-2, atol=slack, equal_nan=True))
