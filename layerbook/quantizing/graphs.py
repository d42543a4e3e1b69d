"""The Float model's op graph, and other graphs made from it to look inside."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import TypeVar

from layerbook.arrays import to_host
from layerbook.compiled import CompiledLayer, Prepared
from layerbook.engines import Plan
from layerbook.layers import ConvolutionLayer, FullyConnectedLayer, Layer
from layerbook.layers.linear import LEAST_INT8_INPUTS
from layerbook.ops.graph import FLOAT, Array, Value, ordered
from layerbook.ops.linear import Convolution, MatMul
from layerbook.program import Call, Program
from layerbook.quantizing.samples import Inputs
from layerbook.tensor import Tensor

_PLANS = 4  # kept at once, for samples of different shapes
_Made = TypeVar("_Made")


def prepared_for(run: CompiledLayer, inputs: Inputs) -> Prepared:
    return run.prepared(Call(tuple((x.shape, x.dtype) for x in inputs)))


def for_each_shape(plan: Callable[[Prepared], _Made]) -> Callable[[Prepared], _Made]:
    """The function, keeping its latest results."""
    cached: Callable[..., _Made] = lru_cache(_PLANS)(plan)
    return cached


def outputs_of(run: CompiledLayer, inputs: Inputs) -> list[Array]:
    y = run(*inputs, seed=0)
    return [to_host(each) for each in (y if isinstance(y, tuple) else (y,))]


def graph_inputs(prepared: Prepared, inputs: Inputs) -> list[Array]:
    arrays = [*inputs, *prepared.program.random_inputs(0, {})]
    return prepared.adopted(arrays, prepared.program.graph.inputs)


def results_of(program: Program) -> Sequence[Value]:
    return program.graph.outputs[: len(program.outputs)]


def on_host(plan: Plan, arrays: Sequence[Array]) -> list[Array]:
    return [to_host(result) for result in plan(arrays)]


def by_output(layer: Layer, weight: Array) -> Array:
    """A weight with its outputs on the first axis. It is its own inverse."""
    return weight.T if isinstance(layer, FullyConnectedLayer) and layer.transposed else weight


def products(program: Program) -> dict[Value, str]:
    """Each product that could be Int8, with its layer's path. A shared layer has several."""
    tree = program.trace.tree
    tied = {
        tree.owner(path, field)
        for path, layer in tree.layers.items()
        for field in layer.weight_fields()
        if tree.owner(path, field) != tree.key(path, field)
    }

    def is_eligible(path: str) -> bool:
        layer = tree.layers.get(path)
        if type(layer) not in (ConvolutionLayer, FullyConnectedLayer) or layer is None:
            return False
        held = tree.weights.get(key := tree.key(path, "weight"))
        if not isinstance(held, Tensor) or key in tied or not held.array.size:
            return False
        is_wide = by_output(layer, held.array).shape[1] >= LEAST_INT8_INPUTS
        return is_wide and held.dtype == FLOAT

    return {
        y: y.origin
        for y in ordered(results_of(program))
        if isinstance(y.op, Convolution | MatMul)
        and y.size
        and not y.constant
        and is_eligible(y.origin)
    }


def cycles_saved(y: Value) -> float:
    """Roughly what Int8 saves on Half in one product, on a processor with VNNI.

    Only the ratios between layers matter, so one choice serves every device.
    """
    weight = y.inputs[1]
    terms = prod(weight.shape[1:]) if isinstance(y.op, Convolution) else weight.shape[-2]
    windows = y.op.windows if isinstance(y.op, Convolution) else ()
    # In Half such a layer has Winograd's tiles, which save nearly as much arithmetic as Int8 does.
    has_tiles = [(axis.size, axis.stride, axis.dilation) for axis in windows] == [(3, 1, 1)] * 2
    arithmetic = y.size * terms / 128 * (0.15 if has_tiles else 1)
    return arithmetic + 0.1 * weight.size  # a byte less to fetch, and to store, for each weight
