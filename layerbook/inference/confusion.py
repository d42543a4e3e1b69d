"""A confusion matrix as a picture."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from layerbook.errors import LayerbookError
from layerbook.serialization import disk
from layerbook.serialization.files import naming
from layerbook.text import printable

MOST_CLASSES = 40  # that are drawn, since no more can be read
_CELL, _MARGIN = 34, 12
_RIGHT, _WRONG = (31, 119, 180), (214, 39, 40)
_OTHERS = "(others)"


def check_name(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".png":
        raise LayerbookError(f"{path}: the picture's name must end in .png")


def write(
    counts: Counter[tuple[str, str]], classes: Sequence[str], path: str | os.PathLike[str]
) -> None:
    check_name(path)
    content = io.BytesIO()
    picture(counts, classes).save(content, "PNG")
    with naming(path):
        target = disk.followed(Path(path).expanduser())
        target.parent.mkdir(parents=True, exist_ok=True)
        disk.replace(target, content.getvalue())


def picture(counts: Counter[tuple[str, str]], classes: Sequence[str]) -> Image.Image:
    """A row for each expected class, with each cell shaded by its share of the row."""
    names = _shown(counts, classes)
    places = {name: i for i, name in enumerate(names)}
    cells, totals = Counter[tuple[int, int]](), Counter[int]()
    for pair, count in counts.items():
        row, column = (places.get(name, len(names)) for name in pair)
        # Among the others, a right answer could not be told from a wrong one.
        if row < len(names):
            cells[row, column] += count
            totals[row] += count
    columns = [*names, *[_OTHERS] * any(column == len(names) for _, column in cells)]
    font, small = ImageFont.load_default(14), ImageFont.load_default(11)
    texts = [f"{printable(name):.28}" for name in columns]
    edge = round(max(70, *map(font.getlength, texts))) + 2 * _MARGIN
    size = edge + _CELL * len(columns) + _MARGIN, edge + _CELL * len(names) + _MARGIN
    image, top = Image.new("RGB", size, "white"), Image.new("RGB", (edge, size[0]), "white")
    pen = ImageDraw.Draw(image)
    for i, text in enumerate(texts):
        middle = edge + _CELL * i + _CELL // 2
        ImageDraw.Draw(top).text((_MARGIN // 2, middle), text, "black", font, "lm")
        pen.text((edge - _MARGIN // 2, middle), text if i < len(names) else "", "black", font, "rm")
    image.paste(top.transpose(Image.Transpose.ROTATE_90))
    pen.text((_MARGIN, _MARGIN), "rows: expected\ncolumns:\n  predicted", "grey", small)
    for row in range(len(names)):
        for column in range(len(columns)):
            count, left, upper = cells[row, column], edge + _CELL * column, edge + _CELL * row
            share = 0.15 + 0.85 * count / totals[row] if count else 0
            ink = _RIGHT if row == column else _WRONG
            fill = tuple(round(255 + (level - 255) * share) for level in ink)
            pen.rectangle((left, upper, left + _CELL, upper + _CELL), fill, "gainsboro")
            centre, text = (left + _CELL / 2, upper + _CELL / 2), str(count or "")
            pen.text(centre, text, "white" if share > 0.6 else "black", small, "mm")
    return image


def _shown(counts: Counter[tuple[str, str]], classes: Sequence[str]) -> list[str]:
    """The classes that occur or, of too many, those in the most mistakes."""
    mistakes: Counter[str] = Counter()
    for (expected, predicted), count in counts.items():
        wrong = count * (expected != predicted)
        mistakes.update({expected: 2 * wrong})
        mistakes.update({predicted: wrong})
    chosen = dict(mistakes.most_common(MOST_CLASSES))
    return [name for name in classes if name in chosen]
