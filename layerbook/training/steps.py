"""A step of training as two graphs: the loss, and then its gradients with the update."""

from dataclasses import replace

from layerbook.errors import WeightsError
from layerbook.layers.tree import Tree
from layerbook.ops.elementwise import full
from layerbook.ops.graph import Graph, ordered, placeholder, replayed
from layerbook.program import Call, Program
from layerbook.training.optimizers import Optimizer, update


class StepProgram(Program):
    """Its backward graph takes what was saved, the `Factors`, and the state with the keys `reads`.

    It gives the new state with the keys `writes`. Nothing is changed in place, so a step that is
    interrupted or fails leaves the old state whole.
    """

    def __init__(self, tree: Tree, settings: Optimizer, call: Call) -> None:
        super().__init__(tree, call, None)
        # An output that has no target leaves its own weights as they are, even by weight decay.
        used = set(ordered(self.outputs))
        if used.isdisjoint(self.trained.values()):
            raise WeightsError(
                "there is nothing to train: the model has no weights that are not frozen"
            )
        *saved, seed = self.backward.inputs
        stand_ins = dict(zip(self.graph.saved, saved))
        weights = {
            key: stand_ins[x] if x in stand_ins else placeholder(x.shape, x.dtype)
            for key, x in self.trained.items()
        }
        # The forward graph would copy a weight to save it, so the backward one reads the state's.
        variables = set(self.variables.values())
        others = {k: stand_ins[x] for k, x in self.variables.items() if x in stand_ins}
        stand_ins = {x: each for x, each in stand_ins.items() if x not in variables}

        mean = {seed: full(seed.shape, 1 / seed.size, seed.dtype)}
        found = zip(self.trained, replayed(self.backward.outputs, mean))
        gradients = [(key, gradient) for key, gradient in found if self.trained[key] in used]
        # From the last layer to the first, so that each gradient is used while it is in the cache.
        step = update(settings, weights, dict(reversed(gradients)))
        state = others | step.before
        self.reads, self.writes = tuple(state), tuple(step.after)
        self.graph = replace(self.graph, saved=tuple(stand_ins), learns=True)
        inputs = (*stand_ins.values(), *step.factors, *state.values())
        self.backward = Graph(inputs, tuple(step.after.values()), learns=True)
