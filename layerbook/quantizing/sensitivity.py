"""What each layer in Int8 would add to the outputs' error, from one backward pass for all layers.

Each product y becomes y + t * e, where e is what rounding its inputs and weights does to it. At
t = 0, the gradient of an output for t is that layer's part of the output's error, to first order.
The inputs are rounded here by ops, so the result holds whether or not this device rounds them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil

import numpy as np

from layerbook import ops
from layerbook.compiled import CompiledLayer, Prepared
from layerbook.engines import Plan
from layerbook.ops.gradient import differentiate
from layerbook.ops.graph import (
    FLOAT,
    Array,
    Graph,
    Value,
    ordered,
    placeholder,
    rebuilt,
    replayed,
)
from layerbook.ops.linear import Convolution
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding
from layerbook.quantizing import graphs
from layerbook.quantizing.promises import Promise, judged_values
from layerbook.quantizing.samples import Samples

_PROBES = 24  # backward passes for each promise; few samples are each probed several times


def costs(
    run: CompiledLayer, samples: Samples, promises: Sequence[Promise], rounded: Mapping[str, Array]
) -> dict[str, float]:
    """By path, the share of the allowed squared error that a layer takes with a `rounded` weight.

    Where there are several promises, the shares of all are added.
    """
    samples, generator = samples.spread(_PROBES), np.random.default_rng(0)
    probes = ceil(_PROBES / len(samples))
    planned, squares = graphs.for_each_shape(partial(_planned, rounded)), np.zeros(len(rounded))
    for inputs in samples:
        prepared = graphs.prepared_for(run, inputs)
        forward, backward, count = planned(prepared)
        adopt = prepared.engine.adopt
        zeros = [adopt(np.zeros((), FLOAT)) for _ in rounded]
        results = forward([*graphs.graph_inputs(prepared, inputs), *zeros])
        values = graphs.on_host(list, results[:count])
        for promise in promises:
            for probe in range(probes):
                seeds = [np.zeros_like(y) for y in values]
                seeds[promise.position][...] = promise.direction(
                    values[promise.position], probe, generator
                )
                parts = graphs.on_host(backward, [*results[count:], *map(adopt, seeds)])
                squares += np.square(np.array(parts, float))
    shares = np.nan_to_num(squares / (probes * len(samples)), nan=np.inf, posinf=np.inf)
    return dict(zip(rounded, shares.tolist()))


def _planned(rounded: Mapping[str, Array], prepared: Prepared) -> tuple[Plan, Plan, int]:
    """The forward and the backward plan, and how many values the first gives to be judged."""
    program = prepared.program
    trace, products = program.trace, graphs.products(program)
    factors = {path: placeholder((), FLOAT) for path in rounded}
    ends, new = judged_values(program), dict[Value, Value]()
    for old in ordered(ends):
        new[old] = y = rebuilt(old, new)
        if old in products and (path := products[old]) in rounded:
            stored = trace.slots[trace.tree.key(path, "weight")].value
            (weight,) = replayed([old.inputs[1]], {stored: ops.constant(rounded[path])})
            error = y.op(_in_255_steps(ops.detach(y.inputs[0]), y), weight) - y
            new[old] = y + factors[path] * ops.detach(error)
    graph = Graph((*program.graph.inputs, *factors.values()), tuple(new[y] for y in ends))
    graph, backward = differentiate(graph, len(ends), [*factors.values()])
    forward = prepared.engine.prepare(graph)
    return forward, prepared.engine.prepare(backward, forward), len(ends)


def _in_255_steps(x: Value, product: Value) -> Value:
    """x rounded as Int8 may round it: on a grid that spans 0 and each pixel or token."""
    op = product.op
    ends = [ops.reduce("Max", each, 1 if isinstance(op, Convolution) else -1) for each in (x, -x)]
    if isinstance(op, Convolution) and any(axis.size > 1 for axis in op.windows):
        # One grid serves a whole window, so the neighbours widen it.
        around = tuple(Sliding.fit(axis.length, 3, 1, 1, (1, 1)) for axis in op.windows)
        ends = [Pool("Max", around)(end) for end in ends]
    step = ops.maximum((ops.relu(ends[0]) + ops.relu(ends[1])) / 254, 1e-30)
    return ops.rint(x / step) * step
