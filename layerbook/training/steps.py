"""A step of training as two graphs: the loss, and then its gradients with the update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from layerbook.errors import WeightsError
from layerbook.layers.cudnn.convolution import ConvolvingLayer
from layerbook.layers.tree import Tap, Tree
from layerbook.ops.elementwise import full
from layerbook.ops.graph import Graph, Value, made_by, ordered, placeholder, replayed
from layerbook.ops.movement import transpose
from layerbook.program import Call, Program
from layerbook.training.optimizers import Optimizer, update

Orders = Mapping[str, tuple[int, ...]]
"""By key, the order of a weight's axes in the trainer's state, where that is not the model's."""


def filter_orders(tree: Tree) -> Orders:
    """Holds each convolution's weight as (*window, inputs, outputs)."""
    return {
        key: (*range(2, tensor.ndim), 1, 0)
        for key, tensor in tree.tensors().items()
        if isinstance(tree.layers[tree.holders[key]], ConvolvingLayer) and tensor.ndim > 2
    }


def restoring(order: Sequence[int]) -> list[int]:
    """The transposition that undoes one."""
    return [*map(int, np.argsort(order))]


class StateProgram(Program):
    """A program whose variable weights arrive as the trainer holds them."""

    def __init__(self, tree: Tree, orders: Orders, taps: Sequence[Tap], call: Call) -> None:
        super().__init__(tree, call, None, taps)
        self.orders, graph = orders, self.graph
        held = {x: self.held(key, x) for key, x in self.variables.items()}
        results = replayed(graph.results, {x: own for x, (_, own) in held.items()})
        inputs = tuple(held[x][0] if x in held else x for x in graph.inputs)
        self.graph = Graph(inputs, results[: len(graph.outputs)], results[len(graph.outputs) :])
        self.saved = graph.saved  # as `variables` knows them

    def held(self, key: str, weight: Value) -> tuple[Value, Value]:
        """A new placeholder for a weight as it is held, and a view of that in the model's order."""
        order = self.orders.get(key, range(weight.ndim))
        with made_by(weight.origin):
            x = placeholder(tuple(weight.shape[axis] for axis in order), weight.dtype)
            return x, transpose(x, restoring(order))


class StepProgram(StateProgram):
    """Its backward graph takes what was saved, the `Factors`, and the state with the keys `reads`.

    It gives the new state with the keys `writes`. Nothing is changed in place, so a step that is
    interrupted or fails leaves the old state whole.
    """

    def __init__(self, tree: Tree, orders: Orders, settings: Optimizer, call: Call) -> None:
        super().__init__(tree, orders, (), call)
        # An output that has no target leaves its own weights as they are, even by weight decay.
        used = set(ordered(self.outputs))
        if used.isdisjoint(self.trained.values()):
            raise WeightsError(
                "there is nothing to train: the model has no weights that are not frozen"
            )
        *stand_ins, seed = self.backward.inputs
        given = {seed: full(seed.shape, 1 / seed.size, seed.dtype)}
        keys, saved = {x: key for key, x in self.variables.items()}, []
        held = {key: self.held(key, x) for key, x in self.variables.items()}
        for own, value, stand_in in zip(self.saved, self.graph.saved, stand_ins):
            if own in keys:  # saving a weight would copy it, so it is read from the state
                given[stand_in] = held[keys[own]][1]
            else:
                saved.append((value, stand_in))
        gradients = [
            (key, transpose(gradient, orders.get(key, range(gradient.ndim))))
            for key, gradient in zip(self.trained, replayed(self.backward.outputs, given))
            if self.trained[key] in used
        ]
        weights = {key: x for key, (x, _) in held.items()}
        # From the last layer to the first, so that each gradient is used while it is in the cache.
        step = update(settings, weights, dict(reversed(gradients)))
        state = weights | step.moments
        self.reads, self.writes = tuple(state), tuple(step.after)
        self.graph = replace(self.graph, saved=tuple(x for x, _ in saved), learns=True)
        inputs = (*(x for _, x in saved), *step.factors, *state.values())
        self.backward = Graph(inputs, tuple(step.after.values()), learns=True)
