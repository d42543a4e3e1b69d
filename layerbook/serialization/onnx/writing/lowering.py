"""A model's op graph for each probe, with the layers that ONNX has operators for kept whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from layerbook.errors import ShapeError, WeightsError, listing
from layerbook.layers import ActivationLayer, Layer, SwitchLayer
from layerbook.layers.fields import PRECISIONS, SampleShape
from layerbook.layers.linear import AffineLayer
from layerbook.layers.lowering import Scope, Trace
from layerbook.layers.tree import Tree, transformed
from layerbook.ops.graph import FLOAT, Composite, Shape, Value, placeholder
from layerbook.serialization.onnx.probes import (
    BATCHES,
    DIVISIBLE,
    MIDDLING,
    SIZES,
    SMALL,
    Probe,
    unit_of,
    varied,
)
from layerbook.tensor import Tensor

# How to write a layer as its twin among the operators. A subclass may differ, so it has none.
TWINS: dict[type[Layer], Callable[..., str | None]] = {}


@dataclass(eq=False)
class Whole(Composite):
    """A layer as one op, of its inputs and then its weights. `lowered` is the same in plain ops."""

    layer: Layer
    lowered: Value

    def definition(self, *inputs: Value) -> Value:
        return self.lowered


@dataclass
class Lowering(Trace):
    # What each choice between layers went by. It is made once, for every input of the file.
    choices: list[tuple[str, object]] = field(default_factory=list)


class _Scope(Scope):
    trace: Lowering

    def _finished(self, y: Value) -> Value:
        layer = self.layer
        if isinstance(layer, SwitchLayer) and layer.layers[1:]:
            samples = [x.shape[1:] for x in self.inputs]
            lengths = self.inputs[0].shape[layer.axis] if layer.mode == "Length" else samples
            self.trace.choices.append((self.where, lengths))
        if type(layer) in TWINS:
            inputs = *map(self.operand, self.inputs), *map(self._weight, layer.weight_fields())
            y = Value(Whole(layer, y), inputs, y.shape, y.dtype)
        return super()._finished(y)

    def _weight(self, field: str) -> Value:
        """A weight as the layer read it, which for a running statistic is unrounded."""
        return self.weight(field, self.held_shape(field) or (), 0, not field.startswith("running"))


def input_choices(model: Layer) -> Iterator[list[Lowering]]:
    """The lowerings for each input shape that the file might have, the freest first."""
    tree = Tree(transformed(model, _for_export))
    if missing := tree.missing():
        raise WeightsError(
            f"an ONNX file needs every weight, and these are missing: {listing(missing)}"
        )
    tree.check_references()
    declared, errors = model.input_shapes(), list[ShapeError]()
    free = _lowerings(tree, declared, errors) if declared else _guessed(tree)
    if free:
        yield free
    image = _preprocessed(model)
    if fixed := image and _lowerings(tree, [image], errors):
        yield fixed
    if free or fixed:
        return
    if declared and not any(None in shape for shape in declared):
        raise errors[0]
    raise ShapeError(
        "ONNX needs the input's shape, and the layers do not tell it; give the model an "
        "input_shape, without the batch, with every length that the layers depend on "
        "(on the command line, as in --input-shape 3,224,224)"
    )


def _for_export(path: str, layer: Layer) -> dict[str, Any]:
    """An activation as a layer, and each tensor as its own array, even if two layers hold it."""
    fields = {f: Tensor.adopt(held.array.view()) for f, held in layer if isinstance(held, Tensor)}
    mode: Any = getattr(layer, "activation", None)
    named = isinstance(layer, AffineLayer) and isinstance(mode, str)
    return fields | ({"activation": ActivationLayer(mode=mode)} if named else {})


def _lowerings(
    tree: Tree, samples: Sequence[SampleShape], errors: list[ShapeError]
) -> list[Lowering]:
    """One for each probe that the model accepts."""
    dtype = PRECISIONS.get(tree.root.precision, FLOAT)

    def lowered(probes: Iterable[Probe]) -> dict[Probe, Lowering]:
        traces = {}
        for probe in probes:
            inputs = tuple(placeholder(shape, dtype) for shape in probe.shapes(samples))
            trace = Lowering(tree, inputs=inputs)
            try:
                trace.outputs = trace.lower(inputs, dtype, _Scope)
                traces[probe] = trace
            except ShapeError:
                errors.extend(trace.shape_errors)
        return traces

    if not any(None in shape for shape in samples):
        return list((lowered(BATCHES) or lowered(SMALL[:1])).values())
    found = lowered(varied(samples))
    if not found.keys() >= set(SIZES) and (unit := unit_of(lowered(DIVISIBLE))) > 1:
        found |= lowered(probe.times(unit) for probe in (*MIDDLING, *SIZES))
    return list(found.values())


def _guessed(tree: Tree) -> list[Lowering]:
    """For a model that declares no shape: images if it takes them, else signals, else rows."""
    counts = tree.root.input_counts()
    if len(counts) > 2:  # any number of inputs
        return []
    held = [tensor.shape for tensor in islice(tree.tensors().values(), 4)]
    groups = next((n for layer in tree.layers.values() if (n := getattr(layer, "groups", 0))), 1)
    bands = {1, 2, 3, *(n * factor for shape in held for n in shape[:2] for factor in (1, groups))}
    for rank in 2, 1, 0:
        for choices in [None], sorted(bands):
            tried = (_lowerings(tree, [(n, *[None] * rank)] * counts[0], []) for n in choices)
            if fitting := list(islice(filter(None, tried), 2)):
                return [] if fitting[1:] else fitting[0]
    return []


def _preprocessed(model: Layer) -> Shape | None:
    """The one shape that the model's own preprocessing gives."""
    steps = getattr(model, "preprocessing", None)
    return (steps.band_count, *steps.size) if steps and steps.size else None
