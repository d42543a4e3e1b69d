"""Numbers as people write them in a table, with a decimal point or comma."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from layerbook.errors import FormatError
from layerbook.inference.inputs.tables import Cells

_SIMPLE = re.compile(r"[0-9eE.+\-]*")
_GAPS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # between thousands
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # as 1,234, which has two readings
_FORMS = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_TRUTHS = {"true": 1, "false": 0}


def _tidied(cell: str) -> str:
    return _GAPS.sub("", cell.replace("\u2212", "-"))


def number(cell: str, decimal: str = ".") -> float | None:
    """An int if it is written as one. `decimal` matters only where there are two readings."""
    text = _tidied(cell)
    for mark in decimal, ".", ",":
        if len(text) < 400 and _FORMS[mark].fullmatch(text):
            digits = text.replace("," if mark == "." else ".", "").replace(mark, ".")
            return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return _TRUTHS.get(text.lower())


def numbers(cells: Sequence[str], decimal: str, names: Sequence[str]) -> list[float]:
    """Of a row, whose columns have these names."""
    if decimal == "." and _SIMPLE.fullmatch("".join(cells)):
        with suppress(ValueError):
            return [int(cell) if cell.isdigit() else float(cell) for cell in cells]
    found = [number(cell, decimal) for cell in cells]
    for name, cell, value in zip(names, cells, found):
        if value is None:
            raise FormatError(
                f"{name} needs a number, " + (f"got {cell:.40}" if cell else "and is empty")
            )
    return found  # type: ignore[return-value]


def decimal_mark(rows: Iterable[Cells], delimiter: str) -> str:
    """As the numbers with only one reading show it, or else as is usual with this delimiter."""
    shown: set[str] = set()
    unclear: dict[str, tuple[int, str]] = {}
    for line, cells in rows:
        for text in map(_tidied, cells):
            if either := _EITHER.fullmatch(text):
                unclear.setdefault(either[1], (line, text))
            elif len(fitting := [mark for mark in ".," if _FORMS[mark].fullmatch(text)]) == 1:
                shown.update(fitting)
    usual = "," if delimiter == ";" else "."
    mark = next(iter(shown)) if len(shown) == 1 else usual
    for own, (line, text) in unclear.items():
        # A point parts thousands only where commas are free to be decimal marks.
        is_grouped = bool(shown) and (own == "," or usual == ",")
        if len(shown) > 1 or not (own == mark or is_grouped):
            raise FormatError(
                f"{text} on line {line} could be {text.replace(own, '')} or "
                f"{text.replace(own, '.')}; name the decimal mark with --decimal . or --decimal ,"
            )
    return mark
