"""The walk that offers each step to some rules, and then drops the steps that are left unused."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from layerbook import layers as L
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.values import Variable, maker

Rule = Callable[["Rewriter", Variable], Variable | None]  # gives what replaces a step, if anything
_AFFINE = L.ConvolutionLayer, L.TransposedConvolutionLayer, L.FullyConnectedLayer


class Rewriter:
    def __init__(self, builder: Builder, outputs: Sequence[Variable]) -> None:
        self.builder, self.outputs = builder, list(outputs)
        self._uses: Counter[Variable] = Counter()
        self._made: dict[Hashable, Variable] = {}
        self._tidy()

    def is_single(self, *steps: Variable) -> bool:
        """Whether each of these is used only once, and so may go into the layer that uses it."""
        return all(self._uses[x] == 1 and x.layer for x in steps)

    def uses(self, x: Variable) -> int:
        return self._uses[x]

    def once(self, key: Hashable, make: Callable[[], Variable]) -> Variable:
        """What several steps need alike, made for the first of them."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def as_part_of(self, step: Variable) -> Builder:
        """The builder, set to put its next layers where this step is."""
        self.builder.module, self.builder.label = step.module, step.name
        return self.builder

    def apply(self, rules: Sequence[Rule]) -> None:
        builder, new = self.builder, dict[Variable, Variable]()
        steps, builder.variables, self._made = builder.variables, [], {}
        for step in steps:
            step.inputs = tuple(new.get(x, x) for x in step.inputs)
            for rule in rules if step.layer else ():
                self.as_part_of(step)
                if (better := rule(self, step)) is not None:
                    new[step] = better
                    self._uses[better] += self._uses[step]
                    break
            else:
                builder.variables.append(step)
        self.outputs = [new.get(y, y) for y in self.outputs]
        self._tidy()

    def _tidy(self) -> None:
        """Keep the steps that the outputs need, with each bias and activation in the one before."""
        uses = self._uses = Counter(self.outputs)
        for step in reversed(self.builder.variables):
            uses.update(step.inputs if uses[step] else ())
        _drop_unused_states(self.builder.variables, uses)
        steps, absorbed = [], dict[Variable, Variable]()
        for step in filter(uses.get, self.builder.variables):
            step.inputs = tuple(absorbed.get(x, x) for x in step.inputs)
            x = step.inputs[0] if len(step.inputs) == 1 else None
            if x and step.layer and uses[x] == 1 and (both := _joined(x, step.layer)):
                x.layer, absorbed[step], uses[x] = both, x, uses[step]
            else:
                steps.append(step)
        self.builder.variables = steps
        self.outputs = [absorbed.get(y, y) for y in self.outputs]


def _drop_unused_states(variables: Sequence[Variable], uses: Counter[Variable]) -> None:
    """A recurrent layer of which only the sequence or the last state is used gives only that."""
    for y in filter(uses.get, variables):
        step = maker(y)
        if y.position in (0, 1) and uses[step] == 1 and isinstance(step.layer, L.RecurrentLayer):
            y.layer = step.layer.replace(returns="Last" if y.position else "Sequence")
            y.name, y.inputs, y.position, uses[step] = step.name, step.inputs, None, 0


def _joined(x: Variable, then: L.Layer) -> L.Layer | None:
    first = x.layer
    if not isinstance(first, _AFFINE) or first.activation or first.precision != then.precision:
        return None
    if first.alpha != 1 or then.alpha != 1:
        return None
    if isinstance(then, L.ActivationLayer) and then.mode not in ("PReLU", "Linear"):
        plain = then == L.ActivationLayer(mode=then.mode)
        return first.replace(activation=then.mode if plain else then)
    if isinstance(then, L.BiasLayer) and first.bias is False and first.frozen == then.frozen:
        if isinstance(first, L.FullyConnectedLayer) and x.ndim > 2:
            fits = then.mode == "Element" and then.parameters()["bias"].shape == (first.outputs,)
        else:
            fits = then.mode == "Band"
        return first.replace(bias=then.bias) if fits else None
    return None
