"""From the builder's layers to a network that reads as if it had been written by hand."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from layerbook.errors import FormatError
from layerbook.layers import (
    ActivationLayer,
    BiasLayer,
    ConvolutionLayer,
    FullyConnectedLayer,
    Layer,
    RecurrentLayer,
    Shared,
    TransposedConvolutionLayer,
)
from layerbook.layers.tree import join
from layerbook.serialization import limits
from layerbook.serialization.building.builder import PRECISION_NAMES, Builder
from layerbook.serialization.building.nesting import Block, Wiring, grouped
from layerbook.serialization.building.paths import KeyOf, enclosing, named_weights, paths_of, tidied
from layerbook.serialization.building.values import Variable, layer_of, maker

_AFFINE = ConvolutionLayer, TransposedConvolutionLayer, FullyConnectedLayer


def assembled(builder: Builder, outputs: Sequence[Variable], own_fields: dict[str, Any]) -> Layer:
    steps, outputs = _merged(builder.variables, outputs)
    if len(steps) > limits.MOST_LAYERS:
        raise FormatError(f"a model may have {limits.MOST_LAYERS:,} layers at most")
    inputs = _input_names(builder.inputs)
    taken = set(inputs.values())
    found = paths_of(steps, taken, builder.key_of)
    paths = {step: found[step] for step in steps}
    root = grouped(paths, taken)
    layers = _Keys(paths, builder.key_of).settled(root)
    fields = own_fields | {"precision": PRECISION_NAMES[builder.dtype]}
    return Wiring(paths, layers, outputs).network(root, inputs, outputs, fields)


def _merged(
    variables: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """The steps that the outputs need, with each bias and activation in the layer before it."""
    uses = Counter(outputs)
    for step in reversed(variables):
        uses.update(step.inputs if uses[step] else ())
    _drop_unused_states(variables, uses)
    steps: list[Variable] = []
    absorbed: dict[Variable, Variable] = {}
    for step in filter(uses.get, variables):
        alone = len(step.inputs) == 1 and uses[step.inputs[0]] == 1
        step.inputs = tuple(absorbed.get(x, x) for x in step.inputs)
        if step.layer is None:  # one of several outputs
            continue
        if alone and (both := _joined(step.inputs[0], step.layer)):
            step.inputs[0].layer, absorbed[step] = both, step.inputs[0]
        else:
            steps.append(step)
    return steps, [absorbed.get(y, y) for y in outputs]


def _drop_unused_states(variables: Sequence[Variable], uses: Counter[Variable]) -> None:
    """A recurrent layer of which only the sequence or the last state is used gives only that."""
    for y in filter(uses.get, variables):
        step = maker(y)
        if y.position in (0, 1) and uses[step] == 1 and isinstance(step.layer, RecurrentLayer):
            y.layer = step.layer.replace(returns="Last" if y.position else "Sequence")
            y.name, y.inputs, y.position, uses[step] = step.name, step.inputs, None, 0


def _joined(x: Variable, then: Layer) -> Layer | None:
    first = x.layer
    if not isinstance(first, _AFFINE) or first.activation or first.precision != then.precision:
        return None
    if first.alpha != 1 or then.alpha != 1:
        return None
    if isinstance(then, ActivationLayer) and then.mode not in ("PReLU", "Linear"):
        plain = then == ActivationLayer(mode=then.mode)
        return first.replace(activation=then.mode if plain else then)
    if isinstance(then, BiasLayer) and first.bias is False:
        if isinstance(first, FullyConnectedLayer) and x.ndim > 2:
            fits = then.mode == "Element" and then.parameters()["bias"].shape == (first.outputs,)
        else:
            fits = then.mode == "Band"
        return first.replace(bias=then.bias) if fits else None
    return None


def _input_names(inputs: Sequence[Variable]) -> dict[Variable, str]:
    names: dict[str, Variable] = {}
    for position, x in enumerate(inputs):
        name = (tidied(x.name) if inputs[1:] else "") or "input"
        while name in names:
            name = f"{name}_{position}"
        names[name] = x
    return {x: name for name, x in names.items()}


class _Keys:
    """Gives weights the keys that were asked for, and makes each further use a reference."""

    def __init__(self, paths: Mapping[Variable, str], key_of: KeyOf) -> None:
        self._paths, self._key_of = paths, key_of
        self._owners: dict[tuple[int, bool], str] = {}

    def settled(self, root: Block) -> dict[Variable, Layer]:
        parents = _parents(root)
        layers = {step: layer_of(step) for step in parents}
        # A weight goes first to a layer whose own path gives it its key, then to one that can
        # state that key, and last to any.
        for claim in range(3):
            for step, parent in parents.items():
                layers[step] = self._claimed(layers[step], parent, self._paths[step], claim)
        return layers

    def _claimed(self, layer: Layer, parent: str, path: str, claim: int) -> Layer:
        wanted, stated = named_weights(layer, self._key_of), dict(layer.weight_keys or {})
        changes = layer.mapped_children(
            lambda step, child: self._claimed(child, parent, join(path, step), claim)
        )
        for field in layer.weight_fields():
            # A running statistic is never one with a weight that is trained.
            tensor = id(getattr(layer, field)), field.startswith("running")
            key, goal = layer.weight_key(parent, path, field), wanted.get(field)
            if tensor not in self._owners:
                if claim and goal and enclosing(parent, goal) == parent != goal:
                    key, stated[field] = goal, goal[len(parent) + 1 :] if parent else goal
                    changes["weight_keys"] = stated
                if key == goal or claim == 2:
                    self._owners[tensor] = key
            elif claim == 2 and self._owners[tensor] != key:
                changes[field] = Shared(self._owners[tensor])
        return layer.replace(**changes) if changes else layer


def _parents(block: Block) -> dict[Variable, str]:
    """The path of the network that each step is in."""
    found: dict[Variable, str] = {}
    for item in block.items:
        found |= _parents(item) if isinstance(item, Block) else {item: block.path}
    return found
