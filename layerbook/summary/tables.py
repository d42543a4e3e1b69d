"""The rows as a table: of plain text, and of HTML for a notebook."""

import html
from collections.abc import Sequence
from itertools import zip_longest
from textwrap import TextWrapper

from rich.cells import cell_len

from layerbook.summary.rows import Row, shape_text, terse
from layerbook.text import counted, printable, rounded

_HEADS = ("layer", "class", "output", "params", "mult-adds")
_IS_NUMBER = (False, False, False, True, True)
_GAP = "  "
_WIDEST = 40  # of any column but the names'
_LEAST_FOR_NAMES = 10
_PROSE_WIDTH = 80
_MOST_HTML_ROWS = 500  # a notebook keeps what it shows in its file


def _cells(row: Row, top: int) -> list[list[str]]:
    """The lines of each cell. `top` is the depth that is not indented."""
    parameters = "?" if row.parameters is None else f"{row.parameters:,}"
    return [
        [_GAP * (row.depth - top) + printable(row.name)],
        [printable(row.kind)],
        [shape_text(shape) for shape in row.outputs or ()],
        [parameters if row.parameters != 0 else ""],
        [rounded(row.multiply_adds) if row.multiply_adds else ""],
    ]


def as_text(heading: str, rows: Sequence[Row], totals: Sequence[str], width: int) -> str:
    lines = _lines(rows)
    if sum(max(column) + len(_GAP) for column in _lengths(lines)) - len(_GAP) > width:
        lines = _lines(rows, max((len(type(row.layer).__name__) for row in rows), default=0))
    # Deep nesting takes the room that names need. Shorter classes are worth it if they save lines.
    shorter = [(name, terse(kind), *rest) for name, kind, *rest in lines]
    tables = (_table(each, width) for each in (lines, shorter))
    head, *body = min(tables, key=lambda table: sum(line.count("\n") for line in table))
    rule = "-" * cell_len(head)
    prose = TextWrapper(min(width, _PROSE_WIDTH), break_long_words=False, break_on_hyphens=False)
    first, *last = (prose.fill(printable(text)) for text in (heading, *totals))
    return "\n".join([first, "", head, rule, *body, rule, *last])


def _table(lines: Sequence[Sequence[str]], width: int) -> list[str]:
    names, *others = _lengths(lines)
    widths = [max(n for n in column if n <= _WIDEST) for column in others]
    room = max(width - sum(n + len(_GAP) for n in widths if n), _LEAST_FOR_NAMES)
    widths.insert(0, max(n for n in names if n <= room))
    return [_line(cells, widths) for cells in lines]


def _lines(rows: Sequence[Row], widest_class: int | None = None) -> list[Sequence[str]]:
    """To leave room for names, a class that would be wider than that goes without its details."""
    shaped = any(row.outputs for row in rows)
    lines: list[Sequence[str]] = [_HEADS if shaped else (*_HEADS[:2], "", _HEADS[3], "")]
    for row in rows:
        name, kind, *rest = _cells(row, rows[0].depth)
        if widest_class and len(row.kind) > widest_class:
            kind = [type(row.layer).__name__]
        lines += zip_longest(name, kind, *rest, fillvalue="")
    return lines


def _lengths(lines: Sequence[Sequence[str]]) -> list[list[int]]:
    return [[cell_len(cell) for cell in column] for column in zip(*lines)]


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    """A cell that is too wide is never cut. The rest go on the next line, in their columns."""
    text, reached = "", 0
    for cell, width, is_number in zip(cells, widths, _IS_NUMBER):
        if not width and not cell:
            continue
        spare, reached = width - cell_len(cell), reached + width + len(_GAP)
        text += " " * spare + cell if is_number else cell + " " * spare
        text += _GAP if spare >= 0 else "\n" + " " * reached
    return text.rstrip()


def as_html(heading: str, rows: Sequence[Row], totals: Sequence[str]) -> str:
    """With no script, style sheet or colour, so that it suits any notebook and any theme."""
    lines = [_html_line("th", [[head] for head in _HEADS], True)]
    lines += (
        _html_line("td", _cells(row, rows[0].depth), bool(row.inside))
        for row in rows[:_MOST_HTML_ROWS]
    )
    if (more := len(rows) - _MOST_HTML_ROWS) > 0:
        totals = [f"And {counted(more, 'more layer')}: print(model.summary()) has all.", *totals]
    first, *last = (_escaped(printable(text)) for text in (heading, *totals))
    return (
        f"<div><p><strong>{first}</strong></p>\n"
        '<div style="max-height:32em;overflow:auto;width:fit-content;max-width:100%">'
        f"<table><thead>{lines[0]}</thead><tbody>\n{''.join(lines[1:])}</tbody></table></div>\n"
        f"<p>{'<br>'.join(last)}</p></div>"
    )


def _html_line(tag: str, cells: Sequence[Sequence[str]], bold: bool) -> str:
    parts = []
    for lines, is_number in zip(cells, _IS_NUMBER):
        style = f"text-align:{'right' if is_number else 'left'};white-space:pre"
        text = "<br>".join(map(_escaped, lines))
        parts.append(f'<{tag} style="{style}">{text}</{tag}>')
    weight = ' style="font-weight:600"' if bold else ""
    return f"<tr{weight}>{''.join(parts)}</tr>\n"


def _escaped(text: str) -> str:
    """Notebooks typeset what looks like TeX, except in <code>."""
    return f"<code>{html.escape(text)}</code>" if {"$", "\\"} & set(text) else html.escape(text)
