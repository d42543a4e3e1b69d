"""Weights, sums, products, reductions and losses. The `java` classes match values by position."""

from math import prod
from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.layers import Layer
from layerbook.ops.graph import Array
from layerbook.serialization.mindseye.composing import chain, each, flat, flattened, wired
from layerbook.serialization.mindseye.formulas import function, nonzero
from layerbook.serialization.mindseye.source import Source
from layerbook.tensor import Tensor

_COLUMN = L.ReshapeLayer(shape=(0, 1))
_IMAGE = L.ExpandLayer(rank=4)


def constant(items: list[Array]) -> Layer:
    return L.ConstantLayer(value=Tensor.adopt(np.stack(items)))


def constants(source: Source) -> Layer:
    items = source.tensor_list("values")
    if len({item.shape for item in items}) > 1:
        source.refuse("values", "needs tensors of one shape")
    return constant(items)


def fully_connected(source: Source, inputs_first: bool) -> Layer:
    """The cuDNN class declares the same shape as the others, but reads it as (inputs, outputs)."""
    shape = source.shape("outputDims")
    outputs, inputs = prod(shape), prod(source.shape("inputDims"))
    weight = source.tensor("weights", outputs * inputs)
    if inputs_first:
        weight = weight.reshape(inputs, outputs).T
    elif weight.shape != (outputs, inputs):
        source.refuse("weights", f"needs shape {(outputs, inputs)}, got {weight.shape}")
    layer = L.FullyConnectedLayer(outputs=outputs, weight=Tensor.adopt(weight), bias=False)
    return chain(layer, L.ReshapeLayer(shape=(0, *shape)) if len(shape) > 1 else None)


def vector(source: Source) -> Tensor:
    return Tensor.adopt(source.tensor("bias").reshape(-1))


def bias(source: Source) -> Layer:
    values = vector(source)
    layer = L.BiasLayer(mode="Element", bias=values)
    return layer if values.shape == (1,) else flat(source, layer)


def softmax(source: Source) -> Layer:
    modes: dict[str, Any] = {"ACCURATE": "Softmax", "FAST": "Softmax", "LOG": "Log"}
    layer = L.SoftmaxLayer(mode=source.choice("algorithm", modes))
    if source.choice("mode", {"INSTANCE": False, "CHANNEL": True}):
        return layer
    return layer.replace(axis=(1, 2, 3)) if source.rank == 4 else flat(source, layer)


def l1_normalization(source: Source) -> Layer:
    quotient = L.ProductLayer(mode="Quotient"), "x", "nonzero"
    return flat(source, wired(["x"], sum=(L.ReductionLayer(), "x"), **nonzero("sum"), y=quotient))


def binary_sum(source: Source) -> Layer:
    factors = source.number("leftFactor"), source.number("rightFactor")
    total = L.SumLayer(factors=None if factors == (1, 1) else factors)
    return chain(None if source.rank == 4 else each(source, _IMAGE), total)


def stretched(source: Source, layer: Layer, strict: bool = False) -> Layer:
    """`layer(a, b)` in the shape of a. Unless `strict`, images may broadcast either way."""
    if source.rank == 4 and not strict:
        return layer
    return wired(["a", "b"], stretched=(L.ExpandLayer(), "b", "a"), y=(layer, "a", "stretched"))


def product(source: Source) -> Layer:
    if not source.flag("bypassOnError"):
        return stretched(source, L.ProductLayer())
    bypass = L.DAGNetwork(inputs=("a", "b"), outputs=("a",), layers=())
    return L.SwitchLayer(mode="Fit", layers=(stretched(source, L.ProductLayer(), True), bypass))


def image_reducer(source: Source, mode: Literal["Sum", "Avg"]) -> Layer:
    return chain(L.ReductionLayer(mode=mode), None if source.rank in (None, 4) else _IMAGE)


def reducer(source: Source, mode: Literal["Sum", "Avg"]) -> Layer:
    if source.ranks and len(source.ranks) == 1:
        return chain(flattened(source), L.ReductionLayer(mode=mode))
    return chain(each(source, L.ReductionLayer(mode=mode, keep_axes=False)), L.SumLayer(), _COLUMN)


def mean_square_loss(source: Source) -> Layer:
    return chain(flattened(source), L.LossLayer(mode="MeanSquare"), _COLUMN)


def entropy_loss(source: Source) -> Layer:
    loss = wired(
        ["prediction", "target"],
        capped=(function("Clip", cap=1), "prediction"),
        positive=(function("ReLU"), "target"),
        loss=(L.LossLayer(mode="ProbabilityCrossEntropy"), "capped", "positive"),
    )
    # MindsEye takes a lone value too. A second class that is never the target costs nothing.
    two_classes = L.EachLayer(layer=L.PaddingLayer(size=2, axis=1))
    return chain(flattened(source), two_classes, loss, _COLUMN)


def with_first(layer: Layer, axis: int) -> Layer:
    """`layer(a, b)` with only the first of b along an axis."""
    first = L.SliceLayer(axis=axis, stop=1)
    return wired(["a", "b"], first=(first, "b"), y=(layer, "a", "first"))


def over_batch(source: Source, mode: Literal["Sum", "Avg"], threshold: str) -> Layer:
    """A batch of at most `threshold` samples gets the stored result, if there is one."""
    layer, most = L.ReductionLayer(mode=mode, axis=0), source.whole(threshold)
    if not source.has("lastResult") or most < 0:
        return layer
    stored = wired(["x"], stored=(constant([source.tensor("lastResult")]),))
    return L.SwitchLayer(axis=0, ranges=((0, most),), layers=(stored, layer))
