"""Reading a text file by lines, or a CSV file by rows, as editors and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Self
from unicodedata import normalize

from layerbook.errors import FormatError, listing, suggestion
from layerbook.inference import reading

SUFFIXES = ".txt", ".csv", ".tsv"
MOST_CHARACTERS = 2**24  # in a line or a cell
_DELIMITERS = "\t;|,"  # A comma comes last, since it may also be a decimal mark.
_NO_DELIMITER = "\0"  # for a single column, in which Excel leaves other locales' delimiters bare
_FIRST_ROWS = 30  # from which the delimiter and the header are found
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]|"")*"')
_UNDECODED = re.compile("[\udc80-\udcff\0]")


class Cells(NamedTuple):
    line: int
    """Where the row begins, from 1."""
    cells: list[str]
    """Empty for a blank row."""


def lines(path: str, encoding: str | None) -> Iterator[str]:
    """Each line, whichever way it ends. Without an encoding, the file is UTF-8 or UTF-16."""
    with reading.opened(path) as file:
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            for number, line in enumerate(iter(partial(text.readline, MOST_CHARACTERS + 1), ""), 1):
                if len(line) > MOST_CHARACTERS:
                    raise FormatError(f"line {number} has more than {MOST_CHARACTERS:,} characters")
                if _UNDECODED.search(line):
                    raise _not_text(f"line {number}", encoding)
                yield line.removeprefix("\ufeff")  # Files that were joined have a mark each.
        except UnicodeError:
            raise _not_text("this", encoding) from None


def _not_text(what: str, encoding: str) -> FormatError:
    return FormatError(
        f"{what} is not text in {encoding.upper().removesuffix('-SIG')}; save the file as UTF-8, "
        "or name its encoding, as in --encoding cp1252"
    )


def filled_lines(path: str, encoding: str | None) -> Iterator[str]:
    return filter(None, map(str.strip, lines(path, encoding)))


@dataclass(frozen=True)
class Table:
    path: str
    encoding: str | None
    delimiter: str
    first: tuple[Cells, ...] = ()
    """The first rows after any title, and after the header if that has been taken."""
    names: tuple[str, ...] = ()
    """Of the columns. Empty if there is no header."""
    has_title: bool = False
    has_quoting: bool = True

    @classmethod
    def open(
        cls, path: str, encoding: str | None, wanted: Sequence[str] = (), delimiter: str = ""
    ) -> Self:
        """Split so that a row near the top has the wanted names, or else into even rows.

        The header is still among its rows: see `with_header`.
        """
        if _has_bare_quotes(lines(path, encoding)):
            return cls(path, encoding, "\t", has_quoting=False)._sampled(False)
        top = next(filled_lines(path, encoding), "")
        stated = re.fullmatch(r'"?sep=(.?)"?', top)  # as Excel reads it
        delimiters = [stated[1] or "\t"] if stated else delimiter or _DELIMITERS + _NO_DELIMITER
        readings = [cls(path, encoding, each)._sampled(bool(stated)) for each in delimiters]
        if named := [found for each in readings if wanted and (found := each._headed_by(wanted))]:
            return max(reversed(named), key=lambda table: len(table.first[0].cells))
        untitled = (table._untitled() for table in readings)
        return max(untitled, key=lambda table: table._evenness())

    def with_header(self) -> Self:
        return replace(self, first=self.first[1:], names=tuple(self.first[0].cells))

    @property
    def width(self) -> int:
        """Without the empty columns that a spreadsheet may leave at the end."""
        rows = [self.names] if self.names else [row.cells for row in self.first]
        return max((i + 1 for cells in rows for i, cell in enumerate(cells) if cell), default=0)

    def column(self, name: str) -> int:
        """Its position. Letter case and spacing count only if they tell two columns apart.

        Without a header, the columns' names are their numbers, from 1.
        """
        if not self.names:
            return replace(self, names=self._numbers()).column(name)
        alike = [i for i, own in enumerate(self.names) if plain(own) == plain(name)]
        found = [i for i in alike if self.names[i] == name] or alike
        if len(found) == 1:
            return found[0]
        if found:
            raise FormatError(f"{len(found)} columns have the name {name:.80}")
        hint = suggestion(name, self.names) or f", only {self.listed()}"
        raise FormatError(f"there is no column {name:.80}{hint}")

    def listed(self) -> str:
        return listing([f"{name:.40}" for name in self.names or self._numbers() if name], 12)

    def _numbers(self) -> tuple[str, ...]:
        return tuple(str(i + 1) for i in range(max(self.width, 1)))

    def rows(self) -> Iterator[Cells]:
        """Each that is not blank has a cell for every column."""
        start, width = self.first[0].line if self.first else None, self.width
        for row in self._rows(strict=True) if start else ():
            if start and row.line >= start:
                row.cells.extend([""] * (width - len(row.cells)) if row.cells else ())
                yield row

    def _rows(self, strict: bool) -> Iterator[Cells]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
        last = ""
        reader = csv.reader(
            (last := text for text in lines(self.path, self.encoding)),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        line = 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                # In a single column, this is how writers tell a missing value from a blank row.
                is_missing = strict and last.strip() == '""'
                yield Cells(line, cells if any(cells) or is_missing else [])
                line = reader.line_num + 1
        except csv.Error as error:
            raise FormatError(
                f"the row at line {line} has a quote that is unclosed or not doubled ({error})"
            ) from None

    def _sampled(self, skip_one: bool) -> Self:
        filled = (row for row in self._rows(strict=False) if row.cells)
        return replace(self, first=tuple(islice(filled, skip_one, _FIRST_ROWS)))

    def _headed_by(self, wanted: Sequence[str]) -> Self | None:
        """From the row that has these names, if only a title's narrower rows come before it."""
        for i, row in enumerate(self.first):
            if {*map(plain, wanted)} <= {*map(plain, row.cells)}:
                is_header = all(_filled(title) < _filled(row) for title in self.first[:i])
                return replace(self, first=self.first[i:]) if is_header else None
        return None

    def _untitled(self) -> Self:
        """A title has words in its first cell alone, above rows that have several cells."""
        for i, row in enumerate(self.first):
            if _filled(row) > 1:
                return replace(self, first=self.first[i:], has_title=i > 0)
            if not re.search(r"[^\W\d]{2}", row.cells[0]):
                break
        return self

    def _evenness(self) -> float:
        """The share of rows that are as wide as the first. Undivided rows rank below most."""
        widths = [len(row.cells) for row in self.first]
        if not widths or widths[0] == 1:
            return 0.5 if self.delimiter == _NO_DELIMITER else 0.0
        share = round(widths.count(widths[0]) / len(widths), 1)
        # What looks like a title may be the start of a single column, with a comma further down.
        is_doubtful = self.has_title and (share < 0.9 or len(widths) < 2)
        return 0.4 if is_doubtful else share


def _has_bare_quotes(text: Iterator[str]) -> bool:
    """Whether each line is a row of as many tabs, and a quote stands where quoting leaves none.

    Many programs write tabs with no quoting, and a quote would then swallow the rows below it.
    """
    tabs, is_bare = 0, False
    for line in (line for line in text if not line.isspace()):
        if not (tabs := tabs or line.count("\t")) or line.count("\t") != tabs:
            return False
        if not is_bare and '"' in line:
            is_bare = not all(_WELL_QUOTED.fullmatch(cell.strip()) for cell in line.split("\t"))
    return is_bare


def plain(name: str) -> str:
    """A name, whatever its letter case and the way that its words are joined."""
    return " ".join(normalize("NFKC", name).casefold().replace("_", " ").split())


def _filled(row: Cells) -> int:
    return sum(map(bool, row.cells))
