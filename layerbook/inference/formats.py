"""How rows are written as CSV, JSON Lines and .npy, and read back from a file that may be cut."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from math import prod
from typing import IO, Any

import numpy as np
import orjson
from numpy.lib import format as npy

from layerbook.inference.rows import Detection, Layout, Prediction, Row, shortest
from layerbook.ops.graph import Array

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

    def objection(self, values: Any) -> str | None:
        """Why this file cannot hold these values, if it cannot."""
        needed = [shape for _, shape in self.layout.parts] or [self.layout.shape]
        for array, shape in zip(_arrays(values), needed):
            if array.shape != shape:
                return (
                    f"the output has shape {array.shape}, but the file's rows have {shape}; "
                    "give the inputs one size, or write .jsonl"
                )
        return None

    def agrees(self, data: bytes, row: Row) -> bool:
        """Whether a row is what the file has, but for the rounding of another device."""
        texts = data, self.encode(row)
        old, new = (np.array(_NUMBER.findall(text), float) for text in texts)
        same_words = _NUMBER.sub(b"", texts[0]) == _NUMBER.sub(b"", texts[1])
        return same_words and _close(old, new, scores=bool(row.predictions))


class JsonLines(RowFormat):
    def __init__(self, layout: Layout) -> None:
        super().__init__(Layout(layout.fields, layout.top_k))  # A line holds values of any shape.

    def objection(self, values: Any) -> None:
        return None

    def encode(self, row: Row) -> bytes:
        result = {field: _as_json(getattr(row, field)) for field in self.layout.fields}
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
    """A line for each row, or for each of its detections, of which `found` gives the number."""

    @cached_property
    def columns(self) -> list[bytes]:
        layout = self.layout
        ranks, arrays = range(1, layout.top_k + 1), layout.parts or (("value", layout.shape),)
        names = {
            "predictions": (f"{name}_{rank}" for rank in ranks for name in Prediction._fields),
            "values": (f"{name}_{i}" for name, shape in arrays for i in range(prod(shape))),
            "detections": ("found", "index", "label", "score", "left", "top", "right", "bottom"),
            "output": ("output",),
        }
        every = (name for field in layout.fields for name in names[field])
        return [name.encode() if name.isidentifier() else _cell(name) for name in every]

    @cached_property
    def _header(self) -> bytes:
        return b",".join([b"input", *self.columns, b"error"]) + b"\r\n"

    def header(self, count: int) -> bytes:
        return self._header

    def encode(self, row: Row) -> bytes:
        last = [_name_cell(row.output)] * ("output" in self.layout.fields) + [_cell(row.error)]
        name, width = _name_cell(row.input), len(self.columns) + 1 - len(last)
        return b"".join(
            b",".join([name, *cells, *[b""] * (width - len(cells)), *last]) + b"\r\n"
            for cells in self._lines(row)
        )

    def _lines(self, row: Row) -> list[list[bytes]]:
        """The cells of each, which may stop short of the last columns."""
        if row.error is not None:
            return [[]]
        if row.values is not None:
            return [[str(n).encode() for x in _arrays(row.values) for n in _numbers(x.reshape(-1))]]
        if "detections" in self.layout.fields:
            found = b"%d" % len(row.detections)
            lines = [[found, *_class_cells(d), *(b"%a" % x for x in d.box)] for d in row.detections]
            return lines or [[found]]
        return [[cell for prediction in row.predictions for cell in _class_cells(prediction)]]

    def read_rows(self, file: IO[bytes]) -> Iterator[bytes]:
        if "detections" not in self.layout.fields:
            return _whole_lines(file)
        return _whole_detections(_whole_lines(file))

    def identify(self, data: bytes) -> tuple[str, bool]:
        name, *_, error = _cells(data)
        return name.removeprefix("./"), bool(error)


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    row, quotes = b"", 0
    for line in file:
        row, quotes = row + line, quotes + line.count(b'"')
        if line.endswith(b"\n") and quotes % 2 == 0:  # Otherwise the break is inside a name.
            yield row
            row = b""


def _whole_detections(lines: Iterator[bytes]) -> Iterator[bytes]:
    """The lines of each input together. The last input's are left out unless all are there."""
    held: list[bytes] = []
    earlier = None
    for line in lines:
        name, found, *_ = ["", ""] if line.isspace() else _cells(line)
        if held and name != earlier:  # Someone has removed a line, as the checksum will show.
            yield b"".join(held)
            held = []
        held, earlier = [*held, line], name
        if not found.isdecimal() or len(held) >= int(found):
            yield b"".join(held)
            held = []


def _cells(data: bytes) -> list[str]:
    """Of the first line."""
    with suppress(csv.Error, ValueError):
        if len(cells := next(csv.reader(io.StringIO(data.decode(), newline="")))) > 1:
            return cells
    raise ValueError("a line is not a row")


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
NAMES = Names(Layout(()))


def _cell(text: str | None, guard: str = "'") -> bytes:
    """Always quoted, for locales that split at semicolons, and never read as a formula."""
    if not text:
        return b""
    text = guard + text if _FORMULA.match(text) else text
    return b'"%b"' % text.replace('"', '""').encode()


def _name_cell(name: str | None) -> bytes:
    return _cell(name, "./")  # With this guard, a name is still a path to the same file.


_label_cell = lru_cache(2**15)(_cell)


def _class_cells(found: Prediction | Detection) -> list[bytes]:
    return [b"%d" % found.index, _label_cell(found.label), b"%a" % found.score]


def _arrays(values: Any) -> Iterable[Array]:
    return values.values() if isinstance(values, dict) else [values]


def _as_json(value: Any) -> Any:
    """Any field of a row."""
    if isinstance(value, tuple):
        return [each._asdict() for each in value]
    if isinstance(value, dict):
        return {name: _numbers(array) for name, array in value.items()}
    return _numbers(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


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
