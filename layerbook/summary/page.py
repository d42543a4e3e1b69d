"""One self-contained page: the drawing, each layer's details, and the script that shows them."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

import orjson

from layerbook import jsontext
from layerbook.layers import DAGNetwork, Layer
from layerbook.layers.fields import Record, Shared
from layerbook.layers.records import written
from layerbook.ops.graph import Shape
from layerbook.summary.drawing import TIMES, draw, family
from layerbook.summary.rows import Row, shape_text
from layerbook.summary.wiring import wiring
from layerbook.tensor import Tensor
from layerbook.text import printable, rounded

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="layerbook">'  # how a page begins
_MOST_ITEMS = 12  # shown of a list, such as the labels


def render(root: Row, totals: Sequence[str]) -> str:
    numbers = {row: i for i, row in enumerate(root.walk())}
    details = [_details(row, numbers) for row in numbers]
    for row in numbers:
        if wires := wiring(row):
            names = [*wires.inputs, *(inner.name for inner in row.inside)]
            links = row.layer.links if isinstance(row.layer, DAGNetwork) else {}
            for inner, sources in zip(row.inside, wires.sources):
                takes = ", ".join(links.get(inner.name) or [names[i] for i in sources])
                details[numbers[inner]]["facts"].insert(0, ("takes", printable(takes) or "nothing"))
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(template).substitute(
        signature=SIGNATURE,
        title=html.escape(printable(root.name)),
        totals="".join(f"<p>{html.escape(printable(line))}</p>" for line in totals),
        graph=draw(root, numbers),
        # With no "<" in it, nothing in the data can end its element.
        details=orjson.dumps(details).decode().replace("<", "\\u003c"),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )


def _hash(text: str) -> str:
    """How a Content-Security-Policy names the one style sheet or script that it allows."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _details(row: Row, numbers: dict[Row, int]) -> dict[str, Any]:
    facts = {
        "input": _shapes(row.inputs),
        "output": _shapes(row.outputs),
        "parameters": f"{row.parameters:,}" if row.parameters else "",
        "multiply-adds": f"{row.multiply_adds:,}" if row.multiply_adds else "",
    }
    weights = {
        held.field: f"{_shapes(None if held.shape is None else [held.shape]) or '?'}, {held.role}"
        for held in row.weights
    }
    drawn = {"links", *row.layer.mapped_children(lambda _, child: child)} if row.inside else set()
    given = dict(written(row.layer))
    fields = {
        name: printable(_shown(value))
        for name, value in written(row.layer, defaults=True)
        if name not in {"name", *drawn, *weights}
    }
    return {
        "name": printable(row.name),
        "path": printable(row.path),
        "class": type(row.layer).__name__,
        "family": family(row),
        "inside": [numbers[inner] for inner in row.inside],
        "work": float(row.multiply_adds or 0),
        "roughWork": rounded(row.multiply_adds) if row.multiply_adds else "",
        "facts": [fact for fact in facts.items() if fact[1]],
        "weights": list(weights.items()),
        "fields": [field for field in fields.items() if field[0] in given],
        "defaults": [field for field in fields.items() if field[0] not in given],
    }


def _shapes(shapes: Sequence[Shape] | None) -> str:
    return ", ".join(shape_text(shape, TIMES) for shape in shapes or ())


def _shown(value: Any) -> str:
    """Much as a file has it, but with only the shape of a tensor."""
    match value:
        case str():
            return value
        case Tensor():
            return f"{value.dtype} {shape_text(value.shape, TIMES)}"
        case Shared():
            return f"shared with {value.key}"
        case Layer():
            return f"{type(value).__name__} {_shown(dict(written(value)))}"
        case Record():
            return _shown(dict(written(value)))
        case Mapping():
            return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items()) + "}"
        case tuple() | list():
            more = [f"and {len(value) - _MOST_ITEMS:,} more"] * (len(value) > _MOST_ITEMS)
            return f"[{', '.join([*map(_shown, value[:_MOST_ITEMS]), *more])}]"
        case None | bool() | float():
            return jsontext.inline(value)
    return str(value)
