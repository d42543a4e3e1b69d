"""How rows are written as CSV, JSON Lines and .npy, and read back from a file that may be cut."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import prod
from typing import IO, Any

import numpy as np
import orjson
from numpy.lib import format as npy

from layerbook.inference.rows import Layout, Row, shortest
from layerbook.ops.graph import FLOAT, Array

_NUMBER = re.compile(rb"(?<=[,:\[])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Format(ABC):
    """A header, and then rows. Reading a file of another kind raises a ValueError."""

    counts_rows = False  # Whether the header has the number of rows in it.

    def header(self, count: int) -> bytes:
        """For a file of `count` rows. Its length does not depend on the count."""
        return b""

    def read_header(self, file: IO[bytes]) -> bool:
        """Move to the first row. False if the file ends inside the header."""
        header = self.header(0)
        if not header.startswith(found := file.read(len(header))):
            raise ValueError("its columns differ, as with another model or top_k")
        return found == header

    @abstractmethod
    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        """The whole rows that follow the header."""


class RowFormat(Format):
    """The format of a file of results."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abstractmethod
    def encode(self, row: Row) -> bytes: ...

    def identify(self, data: bytes) -> tuple[str, bool]:
        """A row's input, and whether it failed."""
        raise TypeError(f"the rows of {type(self).__name__} have no names")

    def objection(self, values: Array) -> str | None:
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


class JsonLines(RowFormat):
    def __init__(self, layout: Layout) -> None:
        super().__init__(Layout(layout.top_k, (), FLOAT))  # A line holds values of any shape.

    def objection(self, values: Array) -> None:
        return None

    def encode(self, row: Row) -> bytes:
        result: dict[str, Any]
        if self.layout.top_k:
            result = {"predictions": [prediction._asdict() for prediction in row.predictions]}
        else:
            result = {"values": None if row.values is None else _numbers(row.values)}
        return orjson.dumps({"input": row.input, **result, "error": row.error}) + b"\n"

    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        for line in file:
            if line.endswith(b"\n"):
                yield line
            elif not b'{"input":'.startswith(line.rstrip(b"\0")[:9]):  # A power cut leaves zeros.
                raise ValueError("a line is not a row")

    def identify(self, data: bytes) -> tuple[str, bool]:
        match orjson.loads(data):
            case {"input": str(name), "error": error}:
                return name, error is not None
        raise ValueError("a line is not a row")


class Csv(RowFormat):
    @cached_property
    def columns(self) -> list[str]:
        if not self.layout.top_k:
            return [f"value_{i}" for i in range(prod(self.layout.shape))]
        ranks = range(1, self.layout.top_k + 1)
        return [f"{field}_{rank}" for rank in ranks for field in ("index", "label", "score")]

    @cached_property
    def _header(self) -> bytes:
        return ",".join(["input", *self.columns, "error"]).encode() + b"\r\n"

    def header(self, count: int) -> bytes:
        return self._header

    def encode(self, row: Row) -> bytes:
        if row.error is not None:
            cells = [b""] * len(self.columns)
        elif row.values is not None:
            cells = [str(number).encode() for number in _numbers(row.values.reshape(-1))]
        else:
            cells = [
                b"%d,%b,%a" % (p.index, _label_cell(p.label), p.score) for p in row.predictions
            ]
        return b",".join([_name_cell(row.input), *cells, _cell(row.error)]) + b"\r\n"

    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        row, quotes = b"", 0
        for line in file:
            row, quotes = row + line, quotes + line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:  # Otherwise the break is inside a name.
                yield row
                row = b""

    def identify(self, data: bytes) -> tuple[str, bool]:
        try:
            name, *_, error = next(csv.reader([data.decode()]))
        except (csv.Error, ValueError):
            raise ValueError("a line is not a row") from None
        return name.removeprefix("./"), bool(error)


class Npy(RowFormat):
    """One array, with NaN or else 0 for an input that failed. The table `NAMES` names its rows."""

    counts_rows = True

    def header(self, count: int) -> bytes:
        """NumPy pads it so that its length stays the same as the first axis grows."""
        shape, text = (count, *self.layout.shape), io.BytesIO()
        fields = {"descr": self.layout.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(text, fields)
        return text.getvalue()

    def objection(self, values: Array) -> str | None:
        if values.dtype != self.layout.dtype and not np.can_cast(values.dtype, self.layout.dtype):
            return f"the output is {values.dtype}, but the file {self.layout.dtype}; set precision"
        return super().objection(values)

    def encode(self, row: Row) -> bytes:
        failed = np.nan if self.layout.dtype.kind == "f" else 0
        values = np.full(self.layout.shape, failed) if row.values is None else row.values
        return values.astype(self.layout.dtype, copy=False).tobytes()

    def agrees(self, data: bytes, row: Row) -> bool:
        if len(data) != len(encoded := self.encode(row)):
            return False
        old, new = (np.frombuffer(raw, self.layout.dtype) for raw in (data, encoded))
        return _close(old, new, scores=False)

    def read_header(self, file: IO[bytes]) -> bool:
        header = self.header(0)
        found, before_shape = file.read(len(header)), header.partition(b"(")[0]
        if len(found) < len(header) and before_shape.startswith(found[: len(before_shape)]):
            return False
        # Only the number of rows may differ, and with it the padding.
        if len({re.sub(rb"\(\d+| ", b"", text) for text in (found, header)}) > 1:
            shape, dtype = self.layout.shape, self.layout.dtype
            raise ValueError(f"it is not an array of {dtype} whose rows have shape {shape}")
        return True

    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        """The header's count is not needed, and is out of date if a job was killed."""
        size = prod(self.layout.shape) * self.layout.dtype.itemsize
        while size and len(data := file.read(size)) == size:
            yield data


class Names(Csv):
    """The table beside an array, which has only each row's input and error."""

    def encode(self, row: Row) -> bytes:
        return b"%b,%b\r\n" % (_name_cell(row.input), _cell(row.error))


FORMATS: dict[str, type[RowFormat]] = {".csv": Csv, ".jsonl": JsonLines, ".npy": Npy}
NAMES = Names(Layout(0, (0,), FLOAT))


def _cell(text: str | None, guard: str = "'") -> bytes:
    """Always quoted, for locales that split at semicolons, and never read as a formula."""
    if not text:
        return b""
    text = guard + text if _FORMULA.match(text) else text
    return b'"%b"' % text.replace('"', '""').encode()


def _name_cell(name: str) -> bytes:
    return _cell(name, "./")  # With this guard, a name is still a path to the same file.


_label_cell = lru_cache(2**15)(_cell)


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
