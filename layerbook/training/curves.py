"""A run's curves, laid out once as lines and texts, and drawn as SVG or as PNG."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from math import ceil, floor, isfinite, log10
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from layerbook.errors import LayerbookError
from layerbook.serialization import disk
from layerbook.serialization.files import naming

if TYPE_CHECKING:
    from layerbook.training.history import Epoch

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 460, 320, 56, 40, 440, 276  # of one chart
_INK, _GRID, _TRAINING, _VALIDATION = "#333333", "#e3e3e3", "#0072b2", "#d55e00"
_FONT_SIZE = 12
_OVERSAMPLING = 4  # Pillow does not smooth lines, so they are drawn large and scaled down


class _Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str
    width: int = 1


class _Text(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "middle"  # as SVG names it
    colour: str = _INK


def check_destination(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise LayerbookError(f"{os.fspath(path)}: the name for curves must end in .png or .svg")


def write(epochs: Sequence[Epoch], best: Epoch | None, path: str | os.PathLike[str]) -> None:
    check_destination(path)
    if not epochs:
        raise LayerbookError("there are no epochs to draw; give this history to fit first")
    is_svg = Path(path).suffix.lower() == ".svg"
    with naming(path):
        content = svg(epochs, best).encode() if is_svg else _png(epochs, best)
        disk.replace(disk.followed(Path(path).expanduser()), content)


def svg(epochs: Sequence[Epoch], best: Epoch | None) -> str:
    width, marks = _layout(epochs, best)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="{_FONT_SIZE}" stroke-linecap="round">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for mark in marks:
        if isinstance(mark, _Line):
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in mark.points)
            style = f'fill="none" stroke="{mark.colour}" stroke-width="{mark.width}"'
            parts.append(f'<polyline points="{points}" {style}/>')
        else:
            style = f'text-anchor="{mark.anchor}" fill="{mark.colour}"'
            parts.append(f'<text x="{mark.x:.1f}" y="{mark.y:.1f}" {style}>{mark.text}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _png(epochs: Sequence[Epoch], best: Epoch | None) -> bytes:
    (width, marks), scale = _layout(epochs, best), _OVERSAMPLING
    image = Image.new("RGB", (width * scale, _HEIGHT * scale), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT_SIZE * scale)
    for mark in marks:
        if isinstance(mark, _Line):
            points = [(x * scale, y * scale) for x, y in mark.points]
            pen.line(points, mark.colour, mark.width * scale)
            for point in points:
                pen.circle(point, mark.width * scale / 2 - 1, mark.colour)
        else:
            anchor = {"start": "ls", "middle": "ms", "end": "rs"}[mark.anchor]
            pen.text((mark.x * scale, mark.y * scale), mark.text, mark.colour, font, anchor)
    image.reduce(scale // 2).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _layout(epochs: Sequence[Epoch], best: Epoch | None) -> tuple[int, list[_Line | _Text]]:
    def curve(field: str, scale: int = 1) -> dict[int, float]:
        values = {epoch.number: getattr(epoch, field) for epoch in epochs}
        return {n: y * scale for n, y in values.items() if y is not None and isfinite(y)}

    charts = [("Loss", {"training": curve("loss"), "validation": curve("validation_loss")})]
    if accuracy := curve("validation_accuracy", 100):
        charts.append(("Accuracy, %", {"validation": accuracy}))
    marks = [
        mark
        for i, (title, curves) in enumerate(charts)
        for mark in _chart(i * _WIDTH, title, curves, epochs[-1].number, best)
    ]
    return len(charts) * _WIDTH, marks


def _chart(
    offset: int, title: str, curves: dict[str, dict[int, float]], last: int, best: Epoch | None
) -> Iterator[_Line | _Text]:
    values = [y for curve in curves.values() for y in curve.values()]
    levels = _ticks(min([0, *values]), max(values, default=1))
    left, right = offset + _LEFT, offset + _RIGHT

    def at(number: float, y: float) -> tuple[float, float]:
        up = (y - levels[0]) / (levels[-1] - levels[0])
        return left + (right - left) * number / last, _BOTTOM - (_BOTTOM - _TOP) * up

    yield _Text(left, _TOP - 16, title, "start")
    for level in levels:
        yield _Line([at(0, level), at(last, level)], _GRID)
        yield _Text(left - 8, at(0, level)[1] + 4, f"{level:g}", "end")
    for number in _ticks(0, last):
        if 0 < number <= last and number == int(number):
            yield _Text(at(number, 0)[0], _BOTTOM + 18, f"{number:g}")
    yield _Text((left + right) / 2, _BOTTOM + 36, "epoch")
    for i, (name, curve) in enumerate(reversed([item for item in curves.items() if item[1]])):
        colour, points = (
            _TRAINING if name == "training" else _VALIDATION,
            [*map(at, curve, curve.values())],
        )
        yield _Line(points if points[1:] else points * 2, colour, 2 if points[1:] else 6)
        yield _Text(right - 72 * i, _TOP - 16, name, "end", colour)
    if best and best.number in (curve := curves["validation"]):
        yield _Line([at(best.number, curve[best.number])] * 2, _VALIDATION, 9)


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span a range."""
    high = high if high > low else low + 1
    unit = 10.0 ** floor(log10((high - low) / 5))
    step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= (high - low) / 6)
    return [i * step for i in range(floor(low / step), ceil(high / step) + 1)]
