"""One self-contained page: a model's layers as data, and the script in web/ that draws them."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

import orjson

from layerbook import jsontext
from layerbook.layers import Layer
from layerbook.layers.fields import Record, Shared
from layerbook.layers.networks import Network
from layerbook.layers.records import written
from layerbook.layers.signature import Signature
from layerbook.layers.tree import join
from layerbook.ops.graph import Shape
from layerbook.summary import drawing
from layerbook.summary.drawing import TIMES
from layerbook.summary.origins import Origin, origins
from layerbook.summary.rows import Held, Row, shape_text
from layerbook.summary.wiring import Wiring, in_a_row, wiring
from layerbook.tensor import Tensor
from layerbook.text import printable, rounded

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="layerbook">'  # how a page begins
_SCRIPTS = "model", "layout", "drawing", "view", "panels", "page"  # each uses those before it
_MOST_ITEMS = 12  # shown of a list, such as the labels


def render(root: Row, name: str, totals: Sequence[str]) -> str:
    style = _read("page.css")
    script = "\n".join(_read(f"{part}.js") for part in _SCRIPTS)
    figures = {"layer": root.layers, "parameter": root.parameters}
    figures["multiply-add"] = root.multiply_adds
    return Template(_read("page.html")).substitute(
        signature=SIGNATURE,
        title=html.escape(printable(name)),
        figures="".join(_figure(n, thing) for thing, n in figures.items() if n),
        totals="".join(f"<p>{html.escape(printable(line))}</p>" for line in totals),
        # With no "<" in it, nothing in the data can end its element.
        model=orjson.dumps(_model(root, name)).decode().replace("<", "\\u003c"),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("web", name).read_text("utf-8")


def _figure(number: int, thing: str) -> str:
    text = f"{number:,}" if number < 10_000 else rounded(number)
    return f"<li><b>{text}</b> {thing}{'s' * (number != 1)}</li>"


def _model(root: Row, name: str) -> dict[str, Any]:
    """The data that the script reads. Layers are numbered in reading order, from the model's 0."""
    numbers = {row: i for i, row in enumerate(root.walk())}
    takes, gives = origins(root)

    def named(origin: Origin) -> int | str:
        return printable(origin) if isinstance(origin, str) else numbers[origin]

    is_boxed = not isinstance(root.layer, Network)  # a network that is the model needs no frame
    top = (root,) if is_boxed else root.inside
    layers = []
    for row in numbers:
        wires = wiring(row) if row.inside else None
        is_framed = wires and (is_boxed or row is not root)
        layers.append(
            _details(row)
            | {
                "inside": [numbers[inner] for inner in row.inside],
                "isNetwork": bool(row.inside) and isinstance(row.layer, Network),
                "grid": drawing.grid(row, wires, True) if wires and is_framed else None,
                "takes": [named(origin) for origin in takes.get(row, ())],
            }
        )
    layers[0]["name"] = printable(name)
    return {
        "path": printable(root.path),  # the others follow from it and the names
        "layers": layers,
        "top": [numbers[row] for row in top],
        "grid": drawing.grid(root, _outermost(root, is_boxed), False),
        "gives": [(printable(output), named(origin)) for output, origin in gives],
    }


def _outermost(root: Row, is_boxed: bool) -> Wiring:
    """With the names that a caller knows the inputs and outputs by, where there is one for each."""
    wires = (None if is_boxed else wiring(root)) or in_a_row(1)
    signature = root.layer.signature or Signature()
    if len(signature.inputs) == len(wires.inputs):
        wires = wires._replace(inputs=[port.name for port in signature.inputs])
    if len(signature.outputs) == len(wires.outputs):
        named = zip(signature.outputs, wires.outputs)
        wires = wires._replace(outputs=[(port.name, sources) for port, (_, sources) in named])
    return wires


def _hash(text: str) -> str:
    """How a Content-Security-Policy names the one style sheet or script that it allows."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _details(row: Row) -> dict[str, Any]:
    facts = {
        "input": _shapes(row.inputs),
        "output": _shapes(row.outputs),
        "parameters": f"{row.parameters:,}" if row.parameters else "",
        "multiply-adds": f"{row.multiply_adds:,}" if row.multiply_adds else "",
    }
    if row.inside and row.multiply_adds:
        own = row.multiply_adds - sum(inner.multiply_adds or 0 for inner in row.inside)
        facts["of them its own"] = f"{own:,}" if own else ""
    weights = {held.field: _weight(held, row.path) for held in row.weights}
    drawn = {"links", *row.layer.mapped_children(lambda _, child: child)} if row.inside else set()
    given = dict(written(row.layer))
    fields = {
        name: printable(_shown(value))
        for name, value in written(row.layer, defaults=True)
        if name not in {"name", *drawn, *weights}
    }
    return {
        "name": printable(row.name),
        "class": type(row.layer).__name__,
        "kind": printable(row.kind),
        "family": drawing.family(row),
        "label": drawing.label(row),
        "work": _cost(row.multiply_adds),
        "parameters": _cost(row.parameters),
        "facts": [fact for fact in facts.items() if fact[1]],
        "weights": list(weights.items()),
        "fields": [field for field in fields.items() if field[0] in given],
        "defaults": [field for field in fields.items() if field[0] not in given],
    }


def _weight(held: Held, path: str) -> str:
    """Its key is given only where that is not the usual one."""
    shape = "?" if held.shape is None else shape_text(held.shape, TIMES)
    key = "" if held.key == join(path, held.field) else f", stored as {printable(held.key)}"
    return f"{shape}, {held.role}{key}"


def _cost(count: int | None) -> tuple[float, str]:
    """A float to sort by, since JSON's integers are limited, and the text to show."""
    return (float(count), rounded(count)) if count else (0, "")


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
