"""A model's op graph for each probe, with the layers that ONNX has operators for kept whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from layerbook.errors import ShapeError
from layerbook.layers import ActivationLayer, Layer, SwitchLayer
from layerbook.layers.fields import PRECISIONS, SampleShape, per_axis
from layerbook.layers.linear import AffineLayer
from layerbook.layers.lowering import Scope, Trace
from layerbook.layers.tree import Tree, transformed
from layerbook.ops.graph import FLOAT, Op, Shape, Value
from layerbook.program import Call, Program
from layerbook.serialization.onnx.probes import BATCHES, SIZES, SMALL, Probe

# How to write a layer as its twin among the operators. A subclass may differ, so it has none.
TWINS: dict[type[Layer], Callable[..., str | None]] = {}


@dataclass(eq=False)
class Whole(Op):
    """A layer as one op, of its inputs and then its weights. `lowered` is the same in plain ops."""

    layer: Layer
    lowered: Value


@dataclass
class Lowering(Trace):
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    # What each choice between layers went by. It is made once, for every input of the file.
    choices: list[tuple[str, object]] = field(default_factory=list)


class _Scope(Scope):
    trace: Lowering

    def enter(self, layer: Layer, path: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return _Scope(self.trace, layer, path, self.precision, self).run(inputs)

    def _finished(self, y: Value) -> Value:
        layer = self.layer
        if isinstance(layer, SwitchLayer) and layer.layers[1:]:
            samples = [x.shape[1:] for x in self.inputs]
            lengths = self.inputs[0].shape[layer.axis] if layer.mode == "Length" else samples
            self.trace.choices.append((self.where, lengths))
        if type(layer) in TWINS:
            weights = [self.weight(f, self.held_shape(f) or ()) for f in layer.weight_fields()]
            y = Value(Whole(layer, y), (*map(self.cast, self.inputs), *weights), y.shape, y.dtype)
        return super()._finished(y)


def input_choices(model: Layer) -> Iterator[list[Lowering]]:
    """The lowerings for each input shape that the file might have, the freest first."""
    tree = Tree(transformed(model, _activation_as_layer))
    tree.check_references()
    declared, found, errors = model.input_shapes(), False, list[ShapeError]()
    for samples in [declared] if declared else _guesses(tree):
        if lowerings := _lowerings(tree, samples, errors):
            found = True
            yield lowerings
            break
    if (image := _preprocessed(model)) and (lowerings := _lowerings(tree, image, errors)):
        found = True
        yield lowerings
    if found:
        return
    if declared and not any(None in shape for shape in declared):
        raise errors[0]
    raise ShapeError(
        "ONNX needs the input's shape, and the layers do not tell it; give the model an "
        "input_shape, without the batch, with every length that the layers depend on"
    )


def _activation_as_layer(path: str, layer: Layer) -> dict[str, Any]:
    mode: Any = getattr(layer, "activation", None)
    named = isinstance(layer, AffineLayer) and isinstance(mode, str)
    return {"activation": ActivationLayer(mode=mode)} if named else {}


def _lowerings(
    tree: Tree, samples: Sequence[SampleShape], errors: list[ShapeError]
) -> list[Lowering]:
    """One for each probe that the model accepts."""
    dtype = PRECISIONS.get(tree.root.precision, FLOAT)

    def lowered(probes: Sequence[Probe]) -> Iterator[Lowering]:
        for probe in probes:
            call = Call(tuple((shape, dtype) for shape in probe.shapes(samples)))
            try:
                trace = Lowering(tree, inputs=tuple(Program(tree, call, None).data))
            except ShapeError as error:
                errors.append(error)
                continue
            trace.outputs = _Scope(trace, tree.root, tree.root.root_path, dtype).run(trace.inputs)
            yield trace

    if any(None in shape for shape in samples):
        return list(lowered((*BATCHES, *SIZES)))
    return list(lowered(BATCHES)) or list(lowered(SMALL[:1]))


def _guesses(tree: Tree) -> Iterator[Sequence[SampleShape]]:
    """Sample shapes to try for a model that declares none: images, then signals, then rows."""
    counts = tree.root.input_counts()
    if len(counts) > 2 and not isinstance(tree.root, SwitchLayer):
        return  # any number of inputs
    held = [tensor.shape for tensor in islice(tree.tensors().values(), 4)]
    groups = next((n for layer in tree.layers.values() if (n := getattr(layer, "groups", 0))), 1)
    bands = dict.fromkeys([None, *(n * g for s in held for n in s[1::-1] for g in (groups, 1))])
    shapes = [(n, *[None] * rank) for rank in (2, 1, 0) for n in bands]
    for shape in *shapes, *held[:1]:
        yield [shape] * counts[0]


def _preprocessed(model: Layer) -> list[Shape] | None:
    """The one shape that the model's own preprocessing gives."""
    steps = getattr(model, "preprocessing", None)
    if steps is None or not (steps.crop or isinstance(steps.resize, tuple)):
        return None
    return [(steps.band_count, *per_axis(steps.crop or steps.resize, 2, "crop"))]
