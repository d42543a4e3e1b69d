"""A model lowered for one kind of call, and the arrays that its graph takes and gives."""

import os
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layerbook.arrays import numeric, to_host
from layerbook.dims import are_numbers
from layerbook.errors import LayerbookError, ShapeError, WeightsError, listing
from layerbook.layers.fields import PRECISIONS
from layerbook.layers.lowering import Trace
from layerbook.layers.needs import at_its_source, unneeded
from layerbook.layers.repeats import CopyingScope
from layerbook.layers.tree import Tap, Tree
from layerbook.ops.elementwise import cast
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import (
    DOUBLE,
    FLOAT,
    HALF,
    Array,
    DType,
    Graph,
    Shape,
    ordered,
    placeholder,
)
from layerbook.ops.indexing import Indexing, index_check
from layerbook.ops.random import random_key
from layerbook.ops.types import float_type, is_float, named

MOST_VALUES = 2**36  # in one array


class Call(NamedTuple):
    """All about a call that its graph depends on."""

    inputs: tuple[tuple[Shape, DType], ...]
    training: bool = False
    draws: frozenset[str] = frozenset()
    gradients: bool = False
    variable: bool = False  # weights arrive with each call, as in `fit`
    inner: tuple[str, ...] = ()  # layers whose outputs are wanted too, with their gradients


def auto_precision(tree: Tree, inputs: Sequence[DType]) -> DType:
    """The widest float among the inputs, but Half only if every weight is float16 too."""
    ports = tree.root.signature.inputs if tree.root.signature else ()
    exact = {i for i, port in enumerate(ports) if port.exact_type is not None}
    floats = [float_type(t) for i, t in enumerate(inputs) if is_float(t) and i not in exact]
    weights = (tensor.dtype for tensor in tree.tensors().values())
    if not floats or any(is_float(dtype) and dtype != HALF for dtype in weights):
        floats.append(FLOAT)
    return np.result_type(*floats)


class Program:
    """The graph takes data, random keys, draws and any variable weights, in that order.

    It gives the outputs, the count of failures of each check, the outputs of the call's `inner`
    layers, and any updated statistics.
    """

    def __init__(
        self, tree: Tree, call: Call, precision: str | None, taps: Sequence[Tap] = ()
    ) -> None:
        if not taps:
            _require_weights(tree.missing())
        for i, (_, dtype) in enumerate(call.inputs):
            numeric(np.empty(0, dtype), f"input {i}")
        self.paths = {name: tree.path_of(name) for name in call.draws}
        supplied = frozenset(self.paths.values())
        forced, is_int8 = PRECISIONS.get(precision or "Auto"), precision == "Int8"
        self.trace = trace = Trace(tree, call.training, forced, is_int8, supplied, call.variable)
        taps, watched = [at_its_source(tree, tap) for tap in taps], [*map(tree.tap, call.inner)]
        if taps:
            trace.skipped = unneeded(tree, [tap.path for tap in (*taps, *watched)])
        trace.watched = frozenset(tap.path for tap in watched)
        auto = auto_precision(tree, [dtype for _, dtype in call.inputs])
        top = PRECISIONS.get(precision or tree.root.precision, auto)
        # Outside Half, a float16 input is widened first, so that its gradient cannot overflow.
        least = HALF if top == HALF else FLOAT
        self.data = [
            placeholder(shape, np.result_type(float_type(dtype), least))
            for shape, dtype in call.inputs
        ]
        trace.given = {
            x: placeholder(shape, named(dtype.name))
            for x, (shape, dtype) in zip(self.data, call.inputs)
            if not is_float(dtype)
        }
        is_inference = not (call.training or call.variable or call.draws or call.inner)
        copies = is_inference and are_numbers(*(x.shape for x in self.data))
        self.outputs = trace.lower(self.data, auto, CopyingScope if copies else None)
        trace.originals.clear()
        self.input_names = tree.root.input_names(len(self.data))
        self.output_names = tree.root.output_names(len(self.outputs))
        if taps:
            _require_weights([key for key in tree.missing() if key in trace.slots])
            chosen = (item for tap in taps for item in tap.chosen(trace.results).items())
            self.output_names, self.outputs = zip(*chosen)
            trace.outputs = trace.outputs or self.outputs
        inner = {
            name + key.removeprefix(tap.name): y
            for name, tap in zip(call.inner, watched)
            for key, y in tap.chosen(trace.results).items()
        }
        self.inner_names = tuple(inner)
        for value in ordered(self.outputs):
            if prod(value.shape) > MOST_VALUES:
                raise ShapeError(
                    f"{value.origin or 'the layer'} would make an array of shape {value.shape}, "
                    f"and one may hold {MOST_VALUES:,} values at most"
                )
            if isinstance(value.op, Indexing) and (check := index_check(value)):
                trace.checks.append((f"{value.origin or 'the layer'}: {check[0]}", check[1]))
        if unused := [name for name, path in self.paths.items() if path not in trace.draws]:
            when = "" if call.training else " unless training=True"
            raise LayerbookError(f"draws were given for {listing(unused)}, which takes none{when}")

        self.variables = {
            k: slot.value for k, slot in trace.slots.items() if not slot.value.constant
        }
        self.updates = {k: x for k, x in trace.updates.items() if k in self.variables}
        exact = trace.exact_inputs
        self.data = [exact.get(x, x) for x in self.data]
        draws = [trace.draws[path] for path in self.paths.values()]
        checks = [failures for _, failures in trace.checks]
        self._inner = slice(first := len(self.outputs) + len(checks), first + len(inner))
        self.graph = Graph(
            (*self.data, *trace.streams.values(), *draws, *self.variables.values()),
            (*self.outputs, *checks, *inner.values(), *self.updates.values()),
        )
        if exact:  # other layers may still take the same input as floats
            self.graph = self.graph.rewritten(
                lambda x: cast(exact[x], x.dtype) if x in exact else None
            )
        self.trained = {key: slot.value for key, slot in trace.slots.items() if slot.trainable}
        if call.gradients:
            data = [] if call.variable else self.data
            wanted = [*data, *self.graph.outputs[self._inner], *self.trained.values()]
            self.graph, self.backward = differentiate(self.graph, len(self.outputs), wanted)

    def random_inputs(self, seed: int | None, draws: Mapping[str, Any]) -> list[Array]:
        if seed is None:
            seed = int.from_bytes(os.urandom(8)) if self.trace.streams else 0
        arrays = [random_key(seed, stream) for stream in self.trace.streams]
        for name, path in self.paths.items():
            array = to_host(numeric(draws[name], f"draws[{name!r}]")).astype(DOUBLE)
            needed = self.trace.draws[path].shape
            if array.shape not in (needed, (1, *needed)):
                raise ShapeError(f"draws[{name!r}] needs shape {needed}, got {array.shape}")
            arrays.append(array.reshape(needed))
        return arrays

    def inner_outputs(self, results: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inner_names, results[self._inner]))

    def split(self, results: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any], Sequence[Any]]:
        """Outputs, updated statistics and saved values. Raises if a check failed."""
        outputs, saved = len(self.outputs), len(self.graph.outputs)
        if outputs == saved:
            return results[:outputs], {}, results[saved:]
        for (message, _), failures in zip(self.trace.checks, results[outputs:]):
            if failures.item():
                raise LayerbookError(message)
        updates = dict(zip(self.updates, results[saved - len(self.updates) : saved]))
        return results[:outputs], updates, results[saved:]


def _require_weights(missing: Sequence[str]) -> None:
    if missing:
        raise WeightsError(
            f"these weights are missing: {listing(missing)}. Load a model with its weights, or "
            "ask for random ones with initialized(seed=0) or `layerbook init`"
        )
