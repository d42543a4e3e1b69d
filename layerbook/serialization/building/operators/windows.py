"""Convolution and pooling."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.layers.fields import per_axis, per_side
from layerbook.ops.graph import Array
from layerbook.ops.windows import split
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import unsqueezed
from layerbook.serialization.building.operators.normalization import rescaled
from layerbook.serialization.building.operators.padding import pairs
from layerbook.serialization.building.operators.table import Unsupported, operator
from layerbook.serialization.building.values import (
    Operand,
    Static,
    Variable,
    integers,
    is_fixed,
)
from layerbook.serialization.building.vocabulary import SAME, ours
from layerbook.serialization.shorthand import amounts, compact

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints: TypeAlias = list[int] | None


def _each_axis(x: Variable, name: str, given: Ints, default: int = 1) -> list[int]:
    if x.ndim not in (3, 4, 5):
        raise FormatError(f"needs an input of rank 3, 4 or 5, got one of rank {x.ndim}")
    if given and len(given) != x.ndim - 2:
        raise FormatError(f"{name} has {len(given)} numbers for {x.ndim - 2} axes")
    return given or [default] * (x.ndim - 2)


def _placement(
    x: Variable, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> dict[str, Any]:
    explicit = pads and auto_pad == "NOTSET" and amounts(pairs(pads, x.ndim - 2))
    return {
        "window": compact(_each_axis(x, "the window", window)),
        "stride": compact(_each_axis(x, "strides", strides)),
        "dilation": compact(_each_axis(x, "dilations", dilations)),
        "padding": ours(SAME).get(auto_pad) or explicit or 0,
    }


def _weights(builder: Builder, weight: Array, bias: Array | None, window: Ints) -> dict[str, Any]:
    if weight.ndim < 3 or (window and tuple(window) != weight.shape[2:]):
        raise FormatError(f"a weight of shape {weight.shape} does not fit kernel_shape {window}")
    learnt_bias = bias is not None and builder.is_learnt(bias) and builder.parameter(bias)
    field = "weight" if builder.is_learnt(weight) else "fixed_weight"
    return {field: builder.parameter(weight), "bias": learnt_bias}


def _with_fixed_bias(builder: Builder, y: Variable, bias: Array | None) -> Variable:
    if bias is None or builder.is_learnt(bias):
        return y
    return rescaled(builder, y, None, bias)


@operator("Conv")
def convolution(
    builder: Builder,
    x: Variable,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Variable:
    fields = _weights(builder, weight, bias, kernel_shape)
    fields |= _placement(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    layer = L.ConvolutionLayer(bands=len(weight), groups=group, **fields)
    if layer.padding == 0 and (padding := _own_padding(x, layer)):
        layer, (x,) = layer.replace(padding=padding), x.inputs
    return _with_fixed_bias(builder, builder.add(layer, x), bias)


def _own_padding(x: Variable, convolution: L.ConvolutionLayer) -> Any:
    """The padding of a convolution that would do the work of the layer before it."""
    before, rank = x.layer, x.ndim - 2
    if not isinstance(before, L.PaddingLayer) or before.axis is not None:
        return None
    if (before.mode, before.value) != ("Constant", 0):
        return None
    if before.padding is not None:
        sides = [n for pair in per_side(before.padding, rank) for n in pair]
        is_plain = all(isinstance(n, int) and n >= 0 for n in sides)
        return before.padding if is_plain else None
    size, dilation = (np.array(getattr(convolution, field)) for field in ("window", "dilation"))
    spans = np.broadcast_to(dilation * (size - 1) + 1, rank)
    if (
        per_axis(before.window, rank, "window") != tuple(spans)
        or before.stride != convolution.stride
    ):
        return None
    return {"Centre": "SameUpper", "CentreUp": "SameLower"}.get(before.align)


@operator("ConvTranspose")
def transposed_convolution(
    builder: Builder,
    x: Variable,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Variable:
    fields = _weights(builder, weight, bias, kernel_shape)
    fields |= _placement(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    extra = _each_axis(x, "output_padding", output_padding, 0)
    layer = L.TransposedConvolutionLayer(
        bands=weight.shape[1] * group, groups=group, output_padding=compact(extra), **fields
    )
    if not output_shape:
        return _with_fixed_bias(builder, builder.add(layer, x), bias)
    if not is_fixed(*x.shape[2:]):
        raise FormatError("output_shape is supported only for an input of a fixed size")
    unpadded = builder.lowered(layer.replace(padding=0), [x]).shape
    spare = np.subtract(unpadded[2:], _each_axis(x, "output_shape", output_shape)).tolist()
    side = "SameUpper" if auto_pad == "SAME_UPPER" else "SameLower"
    padding = amounts([split(max(n, 0), side) for n in spare])
    extra = [given - min(n, 0) for given, n in zip(extra, spare)]
    y = builder.add(layer.replace(padding=padding, output_padding=compact(extra)), x)
    return _with_fixed_bias(builder, y, bias)


@dataclass
class Maxima(Unsupported):
    """Where a pooling found its maxima, which only unpooling can use."""

    pooled_from: Variable
    placement: dict[str, Any]


def pooling(
    mode: Any,
    builder: Builder,
    x: Variable,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    p: int = 2,
) -> list[Variable | Maxima]:
    fields = _placement(x, kernel_shape, strides, dilations, pads, auto_pad)
    fields["ceil"] = bool(ceil_mode) and auto_pad == "NOTSET"
    if fields["stride"] == fields["window"]:
        del fields["stride"]
    counted = bool(count_include_pad and fields["padding"])
    y = builder.add(L.PoolingLayer(mode=mode, count_padding=counted, p=p, **fields), x)
    return [y] if storage_order else [y, Maxima("the indices of a MaxPool", x, fields)]


def _global_pooling(mode: Any, builder: Builder, x: Variable, *, p: int = 2) -> Operand:
    layer = L.BandReducerLayer(mode=mode, p=p)
    if x.ndim <= 5:
        return builder.add(layer, x)
    pooled = builder.add(layer, builder.add(L.FlattenLayer(axis=2), x))
    return unsqueezed(builder, pooled, range(3, x.ndim))


for _mode, _name in {"Max": "MaxPool", "Avg": "AveragePool", "Lp": "LpPool"}.items():
    operator(_name)(functools.partial(pooling, _mode))
    operator(f"Global{_name}")(functools.partial(_global_pooling, _mode))


@operator("MaxUnpool")
def unpooling(
    builder: Builder,
    x: Variable,
    maxima: Maxima,
    shape: Static | None = None,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Variable:
    if not isinstance(maxima, Maxima):
        raise FormatError("its indices must come straight from a MaxPool")
    if shape is None:
        fields = _placement(x, kernel_shape, strides, None, pads, "NOTSET")
        spread = L.TransposedConvolutionLayer(bands=x.shape[1], **fields)
        lengths = list(builder.lowered(spread, [x]).shape)
    else:
        lengths = [*map(builder.for_any_batch, integers(shape), maxima.pooled_from.shape)]
    if not dims.same_shape(lengths, maxima.pooled_from.shape):
        raise FormatError("its output must have the shape of the input of its MaxPool")
    return builder.add(L.UnpoolingLayer(**maxima.placement), x, maxima.pooled_from)
