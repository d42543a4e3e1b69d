"""A row for each layer of a model, with the rows of the layers inside it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

from layerbook.layers import (
    AttentionLayer,
    ConvolutionLayer,
    EmbeddingLayer,
    Layer,
    PoolingLayer,
    RecurrentLayer,
    SharedLayer,
    TransposedConvolutionLayer,
)
from layerbook.layers.fields import Shared, choices, per_axis
from layerbook.layers.linear import AffineLayer
from layerbook.layers.records import default_values
from layerbook.layers.tree import Tree, join
from layerbook.ops.graph import Shape
from layerbook.summary.measuring import Measures
from layerbook.tensor import Tensor
from layerbook.text import counted

Role = Literal["trainable", "frozen", "statistics"]


class Held(NamedTuple):
    """A weight that a layer owns. One that is still to be initialized may have no known shape."""

    field: str
    key: str
    role: Role
    shape: Shape | None


@dataclass(frozen=True, eq=False)
class Row:
    """A layer. Its counts include the layers inside it, and are None where they are unknown."""

    path: str
    name: str
    depth: int
    layer: Layer = field(repr=False)
    inputs: tuple[Shape, ...] | None
    outputs: tuple[Shape, ...] | None
    parameters: int | None
    multiply_adds: int | None
    weights: tuple[Held, ...] = field(repr=False)
    inside: tuple["Row", ...] = field(repr=False)

    def walk(self) -> Iterator["Row"]:
        yield self
        for row in self.inside:
            yield from row.walk()

    @property
    def layers(self) -> int:
        """How many layers this row stands for, however deep they lie. Networks do not count."""
        is_network = self.inside and self.layer.is_container
        return sum(row.layers for row in self.inside) if is_network else 1

    @property
    def kind(self) -> str:
        """The class, and the little that most sets this layer apart from others of it."""
        layer, kind = self.layer, type(self.layer)
        words = [kind.__name__]
        if isinstance(layer, SharedLayer):
            words.append(f"of {layer.layer}")
        # The usual mode of a layer with weights goes without saying, unless it is LSTM.
        has_weights = layer.weight_fields() or isinstance(layer, AttentionLayer)
        is_default = layer.mode == default_values(kind)["mode"]
        usual = has_weights and is_default and not isinstance(layer, RecurrentLayer)
        usual = usual or layer.mode == "Standard"
        if len(choices(kind, "mode")) > 1 and not usual and f"{layer.mode}Layer" != kind.__name__:
            words.append(str(layer.mode))
        return " ".join([*words, *self._particulars()])

    def _particulars(self) -> Iterator[str]:
        layer = self.layer
        sliding = ConvolutionLayer | TransposedConvolutionLayer | PoolingLayer
        if isinstance(layer, sliding) and self.inputs:
            yield shape_text(per_axis(layer.window, len(self.inputs[0]) - 2, "window"))
        if isinstance(layer, AffineLayer) and (then := getattr(layer, "activation", None)):
            yield str(getattr(then, "mode", then))
        if isinstance(layer, EmbeddingLayer):
            yield shape_text((layer.entries, layer.outputs))
        if isinstance(layer, RecurrentLayer) and layer.direction != "Forward":
            yield layer.direction
        if isinstance(layer, AttentionLayer):
            if layer.causal:
                yield "causal"
            if layer.heads:
                yield counted(layer.heads, "head")
        if layer.precision == "Int8":
            yield layer.precision


def terse(kind: str) -> str:
    """A row's kind without the word that ends every class's name."""
    return re.sub(r"\B(Layer|Network)\b", "", kind, count=1)


def shape_text(shape: Shape, times: str = "x") -> str:
    return times.join(map(str, shape)) or "scalar"


def size(weights: list[Held]) -> int | None:
    return _total([None if held.shape is None else prod(held.shape) for held in weights])


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def outline(tree: Tree, measures: Measures) -> Row:
    """The row of the whole model."""

    def held(path: str, name: str, frozen: bool) -> Held:
        key = tree.key(path, name)
        value = tree.weights[key]
        shape = value.shape if isinstance(value, Tensor) else measures.shapes.get(key)
        # Only a layer that is lowered says which weights are statistics. Otherwise names must do.
        lowered = key in measures.shapes
        if key in measures.statistics if lowered else name.startswith("running_"):
            return Held(name, key, "statistics", shape)
        frozen = frozen or tree.scale_of(key) is not None  # integers are never trained
        return Held(name, key, "frozen" if frozen else "trainable", shape)

    def row(layer: Layer, path: str, name: str, depth: int, frozen: bool) -> Row:
        frozen = frozen or layer.frozen
        children = layer.children() if _is_a_group(layer) else ()
        inside = tuple(row(child, join(path, n), n, depth + 1, frozen) for n, child in children)
        own = [f for f in layer.weight_fields() if not isinstance(getattr(layer, f), Shared)]
        weights = tuple(held(path, f, frozen) for f in own)
        learnt = size([each for each in weights if each.role != "statistics"])
        runs = measures.runs.get(path, [])
        return Row(
            path,
            name,
            depth,
            layer,
            inputs=tuple(shape for run in runs for shape in run.inputs) if runs else None,
            outputs=tuple(shape for run in runs for shape in run.outputs) if runs else None,
            parameters=_total([learnt, *(each.parameters for each in inside)]),
            multiply_adds=sum(run.multiply_adds for run in runs) if measures.runs else None,
            weights=weights,
            inside=inside,
        )

    root = tree.root
    return row(root, root.root_path, root.name or type(root).__name__, 0, False)


def _is_a_group(layer: Layer) -> bool:
    """Whether the layers in it get rows. A convolution's plain activation is only a field."""
    return layer.is_container or any(
        child.weight_fields() or any(child.children()) for _, child in layer.children()
    )
