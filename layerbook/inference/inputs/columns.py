"""What a model takes from a text file or a table: texts, numbers, or the paths of other files."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from layerbook.errors import FormatError, listing
from layerbook.inference.config import RunConfig
from layerbook.inference.files import Input
from layerbook.inference.inputs import numbers, tables
from layerbook.inference.inputs.intake import Intake
from layerbook.inference.inputs.tables import Cells, Table
from layerbook.text import counted

_PATH = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{1,4}", re.DOTALL)
_TEXT_COLUMN = "text"


class Columns:
    """Making one reads the whole file, so that its faults show before the job begins."""

    def __init__(
        self,
        file: Input,
        intake: Intake,
        config: RunConfig,
        label: str | None,
        earlier: Sequence[str] = (),
    ) -> None:
        """`label` names a column that has the right answers, and so is no input.

        `earlier` is the `names` of the job's first table of numbers, which this one must follow.
        """
        self.file, self._intake, self._config = file, intake, config
        self.notes: list[str] = []
        self.table: Table | None = None
        self.holds: Literal["texts", "numbers", "paths"] = "texts" if intake.text else "paths"
        self._chosen, self._decimal = [0], "."
        first = next(tables.filled_lines(file.path, config.encoding), None)
        if first is None:
            raise FormatError("the file is empty")
        by_lines = file.suffix == ".txt" and not (config.column or label)
        if not (by_lines and (intake.text or intake.takes_media or _PATH.fullmatch(first))):
            self._choose((label,) if label else (), earlier, first)
        self.count, has_commas, blanks, blanks_between = 0, False, 0, 0
        for _, cells in self._rows_and_blanks():
            if cells:
                self.count, blanks_between = self.count + 1, blanks
                has_commas = has_commas or any("," in cells[i] for i in self._chosen)
            elif self.count:
                blanks += 1
        if not self.count:
            raise FormatError("it has a header, and no rows")
        if blanks_between:
            left_out = counted(blanks_between, "blank row")
            self.notes.append(f"{file.name} has {left_out}, which the results' numbers leave out")
        if self.table and self.holds == "numbers" and (has_commas or self.table.delimiter == ";"):
            chosen = (Cells(n, [cells[i] for i in self._chosen]) for n, cells in self._rows())
            self._decimal = config.decimal or numbers.decimal_mark(chosen, self.table.delimiter)
        elif config.decimal:
            self._decimal = config.decimal

    @property
    def names(self) -> list[str]:
        """Of the columns that are read, if they are numbers under a header."""
        names = self.table.names if self.table and self.holds == "numbers" else ()
        return [names[i] for i in self._chosen] if names else []

    def inputs(self) -> Iterator[Input]:
        """One for each row, with its content."""
        file, table = self.file, self.table
        names = [
            f"column {table.names[i] if table and table.names else i + 1}" for i in self._chosen
        ]
        width = table.width if table else 1
        for i, (line, cells) in enumerate(self._rows()):
            try:
                if any(cells[width:]):
                    raise FormatError(
                        f"there are more cells than the {counted(width, 'column')}; "
                        "a cell that has the delimiter in it needs quotes"
                    )
                content, problem = self._content([cells[j] for j in self._chosen], names), None
            except FormatError as error:
                content, problem = None, f"line {line}: {error}"
            yield Input(f"{file.name}[{i}]", file.path, i, problem, content)

    def cells(self, column: str) -> Iterator[str]:
        """Of another column, one for each of the inputs."""
        assert self.table
        position = self.table.column(column)
        return (cells[position] for _, cells in self._rows())

    def _rows(self) -> Iterator[Cells]:
        return (row for row in self._rows_and_blanks() if row.cells)

    def _rows_and_blanks(self) -> Iterator[Cells]:
        if self.table:
            return self.table.rows()
        lines = map(str.strip, tables.lines(self.file.path, self._config.encoding))
        return (Cells(0, [line] if line else []) for line in lines)

    def _content(self, cells: list[str], names: Sequence[str]) -> Any:
        if self.holds == "numbers":
            return numbers.numbers(cells, self._decimal, names)
        if "" in cells:
            raise FormatError(f"{names[cells.index('')]} is empty")
        return tuple(cells) if cells[1:] else cells[0]

    def _choose(self, label: tuple[str, ...], earlier: Sequence[str], first: str) -> None:
        config, intake = self._config, self._intake
        named = config.column or intake.columns
        implied = (_TEXT_COLUMN,) if intake.text else intake.names if intake.names[1:] else ()
        wanted = () if config.header is False else named or label or implied
        table = Table.open(self.file.path, config.encoding, wanted, self._plain_delimiter(first))
        if not table.first:
            raise FormatError("it has no rows")
        top = {*map(tables.plain, table.first[0].cells)}
        if not named and implied and top >= {*map(tables.plain, implied)}:
            named = implied
        if len(named) == 1 and "," in named[0] and tables.plain(named[0]) not in top:
            named = tuple(map(str.strip, named[0].split(",")))
        if config.header is False and not all(map(str.isdecimal, named if config.column else ())):
            raise FormatError("without a header, choose columns by their numbers, from 1")
        if config.header or (config.header is None and (named or label or self._has_header(table))):
            table = table.with_header()
        self.table = table
        try:
            others = {table.column(name) for name in label}
        except FormatError as error:
            raise FormatError(f"{error}; name the labels' column with --label-column") from None
        is_named = bool(named and (table.names or config.column))
        self._chosen = [*map(table.column, named)] if is_named else self._by_default(table, others)
        if not intake.text and not (len(self._chosen) == 1 and self._are_paths(self._chosen[0])):
            self.holds = "numbers"
            self._check_not_text(table)
            if table.names and not is_named:
                self._follow(table, earlier, implied)
        self._check_count(table)
        if table.names and not is_named:
            taken = ", ".join(table.names[i] for i in self._chosen)
            self.notes.append(f"reading {taken:.200} from {self.file.name}")

    def _plain_delimiter(self, first: str) -> str:
        """A space, if that parts the line into the model's numbers, as NumPy's savetxt has them."""
        values = [numbers.number(word) for word in re.split(" +", first)]
        fits = values[1:] and len(values) == self._intake.number_count and None not in values
        return " " if fits and "," not in first else ""

    def _follow(self, table: Table, earlier: Sequence[str], inputs: Sequence[str]) -> None:
        """Columns are taken by position only where no name says otherwise."""
        own = {*map(tables.plain, table.names)}
        if own & {*map(tables.plain, inputs)}:
            missing = [name for name in inputs if tables.plain(name) not in own]
            raise FormatError(
                f"some columns have the names of the model's inputs, but none is {listing(missing)}"
                "; give all of them with --column, in the inputs' order"
            )
        if earlier and self.names != earlier:
            try:
                self._chosen = [*map(table.column, earlier)]
            except FormatError as error:
                raise FormatError(f"it needs the first table's columns, but {error}") from None

    def _check_not_text(self, table: Table) -> None:
        takes_tokens = any("input_ids" in name for name in self._intake.names)
        cells = (cell for row in table.first for cell in row.cells if cell)
        if takes_tokens and (not table.first or None in map(numbers.number, cells)):
            raise FormatError("the model takes tokens, and has no tokenizer; give --tokenizer")

    def _has_header(self, table: Table) -> bool:
        cells = [cell for cell in table.first[0].cells if cell]
        if self._intake.text:
            is_unclear = len(cells) == 1 and not re.fullmatch(r"[\w\-]+", cells[0])
        else:  # pandas numbers the columns that have no names
            is_unclear = len(cells) > 1 and cells == [str(i) for i in range(len(cells))]
        if is_unclear:
            raise FormatError(
                f"its first row, {','.join(cells):.40}, could be a header or a sample; "
                "say which with --header or --no-header"
            )
        is_data = [numbers.number(cell) is not None or _PATH.fullmatch(cell) for cell in cells]
        # Names such as Sepal.Length look like paths, but numbers then follow them.
        below = [cell for row in table.first[1:2] for cell in row.cells if cell]
        are_names = below and not any(numbers.number(cell) is not None for cell in cells)
        if are_names and not any(map(_PATH.fullmatch, below)):
            return True
        if any(is_data) and not self._intake.text:
            self.notes.append(f"{self.file.name} has no header, so its first row is a sample")
            return False
        return True

    def _by_default(self, table: Table, others: set[int]) -> list[int]:
        """Every column that has a name, or of those, the one that has paths."""
        every = [i for i in range(table.width) if not table.names or table.names[i]]
        chosen = [i for i in every if i not in others]
        if self._intake.text:
            if len(chosen) != 1:
                raise FormatError(f"name the text's column with --column; it has {table.listed()}")
        elif len(paths := [i for i in chosen if self._are_paths(i)]) == 1:
            chosen = paths
        return chosen

    def _are_paths(self, column: int) -> bool:
        rows = self.table.first if self.table else ()
        cell = next((c for row in rows for c in row.cells[column : column + 1] if c), "")
        return os.path.splitext(cell)[1].lower() in self._intake.SUFFIXES

    def _check_count(self, table: Table) -> None:
        given, needed = len(self._chosen), self._intake.number_count
        if self.holds == "texts" and given > 2:
            raise FormatError(f"a text is one column, or two for a pair, got {given}")
        if self.holds == "numbers" and needed not in (None, given):
            raise FormatError(
                f"the model takes {counted(needed or 0, 'number')} for a sample, and this gives "
                f"{given}; choose columns with --column among {table.listed()}"
            )
