"""The graph as SVG: a box for each layer, and a labelled frame around each network."""

import html
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rich.cells import cell_len, split_text

from layerbook.layers.networks import Network
from layerbook.ops.graph import Shape
from layerbook.summary.layout import Box, Edge, arrange
from layerbook.summary.rows import Row, shape_text
from layerbook.summary.wiring import Wiring, in_a_row, wiring
from layerbook.text import printable, rounded

TIMES = "\N{MULTIPLICATION SIGN}"
_HALF, _HEIGHT = 160, 42  # of a layer's box
_END_HEIGHT = 26
_PADDING = 14  # inside a frame
_BORDER = 28  # around the drawing
_LETTER = 7.3  # a letter's width in page.css's monospaced 12px
_LETTERS = 40  # that fit across a box

# The colour of a layer, by the module that defines it.
_FAMILIES = {
    **dict.fromkeys(["convolution", "linear"], "product"),
    **dict.fromkeys(["pooling", "band_reducer", "resizing"], "pooling"),
    **{name: name for name in ["normalization", "activation", "arithmetic"]},
}


class _Figure(NamedTuple):
    """SVG whose origin is the top of its box's axis."""

    box: Box
    svg: list[str]
    row: Row | None = None


def family(row: Row) -> str:
    module = type(row.layer).__module__
    ours = module.startswith("layerbook.")
    return _FAMILIES.get(module.rpartition(".")[2], "other") if ours else "other"


def draw(root: Row, numbers: dict[Row, int]) -> str:
    """Each layer's element has its row's number, as has each edge to or from it."""
    if isinstance(root.layer, Network):
        rows, wires = root.inside, wiring(root)
    else:
        rows, wires = (root,), in_a_row(1)
    assert wires is not None
    (left, right, height, _), svg, _ = _graph(root, rows, wires, numbers, framed=False)
    width, height = left + right + 2 * _BORDER, height + 2 * _BORDER
    return "\n".join(
        [
            f'<svg id="graph" role="group" aria-label="Layers" width="{width}" height="{height}" '
            f'viewBox="{-left - _BORDER} {-_BORDER} {width} {height}">',
            *svg,
            "</svg>",
        ]
    )


def _graph(
    around: Row, rows: Sequence[Row], wires: Wiring, numbers: dict[Row, int], framed: bool
) -> _Figure:
    names, sources = zip(*wires.outputs)
    inputs = _ends(wires.inputs, around.inputs, framed)
    outputs = _ends(names, around.outputs, framed)
    figures = [*inputs, *(_layer(row, numbers) for row in rows), *outputs]
    feeds = [*[()] * len(inputs), *wires.sources, *sources]
    boxes = [figure.box._replace(sources=feed) for figure, feed in zip(figures, feeds)]
    layout = arrange(boxes, len(inputs), len(outputs))
    svg = []
    for edge in layout.edges:
        ends = (figures[edge.source].row or around, figures[edge.target].row or around)
        svg.append(_edge(edge, [numbers[row] for row in ends], bool(boxes[edge.target].height)))
    for figure, (x, y) in zip(figures, layout.places):
        svg += _moved(figure.svg, x, y)
    below = _PADDING if framed and len(outputs) > 1 else 0
    return _Figure(Box(layout.left, layout.right, layout.height + below), svg)


def _ends(names: Sequence[str], shapes: Sequence[Shape] | None, framed: bool) -> list[_Figure]:
    """A network's inputs or outputs. In a frame, a lone one is only a point on the frame."""
    if framed and len(names) == 1:
        return [_Figure(Box(0, 0, 0), [])]
    # A name may stand for several values. Only if none does, or it is alone, are its shapes known.
    shapes, figures = shapes or (), []
    for i, name in enumerate(names):
        own = shapes[i : i + 1] if len(shapes) == len(names) else ()
        shape = _shapes(shapes if len(names) == 1 else own)
        label = _fitted(name, _LETTERS - cell_len(shape))
        half = round((cell_len(label) + len(shape) + bool(shape)) * _LETTER / 2) + 14
        svg = (
            f'<g class="end"><title>{html.escape(printable(name))}</title>'
            f'<rect x="{-half}" width="{2 * half}" height="{_END_HEIGHT}" rx="13"/><text y="17">'
            f'{html.escape(label)} <tspan class="soft">{shape}</tspan></text></g>'
        )
        figures.append(_Figure(Box(half, half, _END_HEIGHT), [svg]))
    return figures


def _layer(row: Row, numbers: dict[Row, int]) -> _Figure:
    if not row.inside:
        return _Figure(Box(_HALF, _HALF, _HEIGHT), [_label(row, numbers, _HALF, _HALF)], row)
    wires = wiring(row)
    inner = _graph(row, row.inside, wires, numbers, True) if wires else _stack(row.inside, numbers)
    top = _HEIGHT + (_PADDING if not wires or len(wires.inputs) != 1 else 0)
    left, right = (max(side, _HALF) + _PADDING for side in inner.box[:2])
    height = top + inner.box.height
    svg = [
        f'<rect class="frame" x="{-left}" width="{left + right}" height="{height}" rx="9"/>',
        _label(row, numbers, left, right),
        *_moved(inner.svg, 0, top),
    ]
    return _Figure(Box(left, right, height), svg, row)


def _stack(rows: Sequence[Row], numbers: dict[Row, int]) -> _Figure:
    """Layers with no edges between them."""
    svg, left, right, y = [], 0, 0, 0
    for figure in (_layer(row, numbers) for row in rows):
        svg += _moved(figure.svg, 0, y)
        left, right = max(left, figure.box.left), max(right, figure.box.right)
        y += figure.box.height + _PADDING
    return _Figure(Box(left, right, y), svg)


def _label(row: Row, numbers: dict[Row, int], left: int, right: int) -> str:
    """A layer's box, or the head of its frame."""
    shape = _shapes(row.outputs or ())
    count = f"{rounded(row.parameters)} param{'s' * (row.parameters > 1)}" if row.parameters else ""
    name = _fitted(row.name, _LETTERS - 1 - len(shape))
    kind = _fitted(row.kind, _LETTERS + 2 - len(count))
    start, end = 16 - left, right - 11
    return (
        f'<g class="layer {"group" if row.inside else family(row)}" id="layer-{numbers[row]}" '
        f'role="button" tabindex="-1"><title>{html.escape(printable(row.name))}</title>'
        f'<rect class="box" x="{-left}" width="{left + right}" height="{_HEIGHT}" rx="8"/>'
        f'<path class="mark" d="M{8 - left} 10v22"/>'
        f'<text class="name" x="{start}" y="18">{html.escape(name)}</text>'
        f'<text class="last" x="{end}" y="18">{shape}</text>'
        f'<text class="soft small" x="{start}" y="33">{html.escape(kind)}</text>'
        f'<text class="soft small last" x="{end}" y="33">{count}</text></g>'
    )


def _edge(edge: Edge, ends: Sequence[int], arrow: bool) -> str:
    x, y = edge.points[0]
    path = f"M{x} {y}{''.join(_steps(edge, 5 * arrow))}{'v5m-3.5-5l3.5 4.5 3.5-4.5' * arrow}"
    return f'<path class="edge" data-ends="{ends[0]} {ends[1]}" d="{path}"/>'


def _steps(edge: Edge, short: int) -> Iterator[str]:
    """Stopping short of the end leaves a straight piece for the arrow's head."""
    *points, (last_x, last_y) = edge.points
    for (x0, y0), (x, y) in pairwise([*points, (last_x, last_y - short)]):
        yield f"V{y}" if x == x0 else f"C{x0} {y} {x} {y0} {x} {y}"


def _moved(svg: list[str], x: int, y: int) -> list[str]:
    return [f'<g transform="translate({x} {y})">', *svg, "</g>"] if svg else []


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
