"""What the page's script needs to draw: each box's text and colour, and each network's grid."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, split_text

from layerbook.layers import ConstantLayer, ParameterLayer
from layerbook.ops.graph import Shape
from layerbook.summary.layout import arrange
from layerbook.summary.rows import Row, shape_text, terse
from layerbook.summary.wiring import Wiring
from layerbook.text import counted, printable, rounded

TIMES = "\N{MULTIPLICATION SIGN}"
_LETTERS = 40  # that fit across a box

# The colour of a layer, by the module that defines it.
_FAMILIES = {
    **dict.fromkeys(["convolution", "linear"], "product"),
    **dict.fromkeys(["pooling", "band_reducer", "resizing"], "pooling"),
    **dict.fromkeys(["attention", "recurrent"], "sequence"),
    "embedding": "table",
    **{name: name for name in ["normalization", "activation", "arithmetic"]},
}


def family(row: Row) -> str:
    if isinstance(row.layer, ParameterLayer | ConstantLayer):
        return "table"
    module = type(row.layer).__module__
    ours = module.startswith("layerbook.")
    return _FAMILIES.get(module.rpartition(".")[2], "other") if ours else "other"


def label(row: Row) -> list[str]:
    """The text in the corners of a layer's box: name, output, class and parameters."""
    letters = _LETTERS - 3 * bool(row.inside)  # a block has a button to fold it
    shape = _shapes(row.outputs or ())
    count = f"{rounded(row.parameters)} param{'s' * (row.parameters > 1)}" if row.parameters else ""
    kind, room = row.kind, letters + 2 - len(count)
    if row.inside and row.layer.is_container:
        kind = f"{terse(kind)} of {counted(row.layers, 'layer')}"
    elif len(kind) > room:
        kind = terse(kind)
    # A position says little alone, so it comes with the name before it, as in "layer1.0".
    name = ".".join(row.path.rsplit(".", 2)[-2:]) if row.name.isdecimal() else ""
    name = _fitted(name or row.name, letters - 1 - len(shape))
    return [name, shape, _fitted(kind, room), count]


def grid(around: Row, wires: Wiring, framed: bool) -> dict[str, Any]:
    """The cell and the sources of each box: the inputs, then the layers, then the outputs."""
    names, last = zip(*wires.outputs)
    sources = [*[()] * len(wires.inputs), *wires.sources, *last]
    cells = arrange(sources, len(wires.inputs), len(names))
    return {
        "inputs": _ends(wires.inputs, around.inputs, framed),
        "outputs": _ends(names, around.outputs, framed),
        "cells": [[*cell, feeding] for cell, feeding in zip(cells, sources)],
    }


def _ends(names: Sequence[str], shapes: Sequence[Shape] | None, framed: bool) -> list[Any]:
    """A network's inputs or outputs. In a frame, a lone one is only a point on the frame."""
    if framed and len(names) == 1:
        return [None]
    # A name may stand for several values. Only if none does, or it is alone, are its shapes known.
    shapes, ends = shapes or (), []
    for i, name in enumerate(names):
        own = shapes[i : i + 1] if len(shapes) == len(names) else ()
        shape = _shapes(shapes if len(names) == 1 else own)
        text = _fitted(name, _LETTERS - cell_len(shape))
        letters = cell_len(text) + len(shape) + bool(shape)
        ends.append({"name": printable(name), "text": text, "shape": shape, "letters": letters})
    return ends


def _shapes(shapes: Sequence[Shape]) -> str:
    text = ", ".join(shape_text(shape, TIMES) for shape in shapes)
    return _fitted(text, _LETTERS * 3 // 5)


def _fitted(text: str, letters: int) -> str:
    """With the middle left out if need be: imported names tend to differ at their ends."""
    if cell_len(text := printable(text)) <= letters:
        return text
    head = letters // 3
    start, _ = split_text(text, head)
    _, end = split_text(text, cell_len(text) - (letters - head - 1))
    return f"{start}\N{HORIZONTAL ELLIPSIS}{end}"
