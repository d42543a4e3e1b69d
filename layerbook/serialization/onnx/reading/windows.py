"""Convolution and pooling."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.layers.fields import per_axis, per_side
from layerbook.ops.graph import Array
from layerbook.ops.windows import split
from layerbook.serialization.onnx.reading.borders import pairs
from layerbook.serialization.onnx.reading.constants import whole_numbers
from layerbook.serialization.onnx.reading.draft import Draft, Flow, Known, Operand, at
from layerbook.serialization.onnx.reading.movement import unsqueezed
from layerbook.serialization.onnx.reading.nodes import Unusable, operator
from layerbook.serialization.onnx.reading.normalization import rescaled
from layerbook.serialization.onnx.vocabulary import SAME, ours
from layerbook.serialization.shorthand import amounts, compact

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints: TypeAlias = list[int] | None


def _each_axis(x: Flow, name: str, given: Ints, default: int = 1) -> list[int]:
    if x.ndim not in (3, 4):
        raise FormatError(f"needs an input of rank 3 or 4, got one of rank {x.ndim}")
    if given and len(given) != x.ndim - 2:
        raise FormatError(f"{name} has {len(given)} numbers for {x.ndim - 2} axes")
    return given or [default] * (x.ndim - 2)


def _placement(
    x: Flow, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> dict[str, Any]:
    explicit = pads and auto_pad == "NOTSET" and amounts(pairs(pads, x.ndim - 2))
    return {
        "window": compact(_each_axis(x, "the window", window)),
        "stride": compact(_each_axis(x, "strides", strides)),
        "dilation": compact(_each_axis(x, "dilations", dilations)),
        "padding": ours(SAME).get(auto_pad) or explicit or 0,
    }


def _weights(draft: Draft, weight: Array, bias: Array | None, window: Ints) -> dict[str, Any]:
    if weight.ndim < 3 or (window and tuple(window) != weight.shape[2:]):
        raise FormatError(f"a weight of shape {weight.shape} does not fit kernel_shape {window}")
    learnt_bias = bias is not None and draft.is_learnt(bias) and draft.parameter(bias)
    field = "weight" if draft.is_learnt(weight) else "fixed_weight"
    return {field: draft.parameter(weight), "bias": learnt_bias}


def _with_fixed_bias(draft: Draft, y: Flow, bias: Array | None) -> Flow:
    if bias is None or draft.is_learnt(bias):
        return y
    return rescaled(draft, y, None, bias)


@operator("Conv")
def convolution(
    draft: Draft,
    x: Flow,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Flow:
    fields = _weights(draft, weight, bias, kernel_shape)
    fields |= _placement(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    layer = L.ConvolutionLayer(bands=len(weight), groups=group, **fields)
    if layer.padding == 0 and (padding := _own_padding(x, layer)):
        layer, (x,) = layer.replace(padding=padding), x.inputs
    return _with_fixed_bias(draft, draft.add(layer, x), bias)


def _own_padding(x: Flow, convolution: L.ConvolutionLayer) -> Any:
    """The padding of a convolution that would do the work of the layer before it."""
    before, rank = x.layer, x.ndim - 2
    if not isinstance(before, L.PaddingLayer) or before.axis is not None:
        return None
    if (before.mode, before.value) != ("Constant", 0):
        return None
    if before.padding is not None:
        return before.padding if np.min(per_side(before.padding, rank)) >= 0 else None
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
    draft: Draft,
    x: Flow,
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
) -> Flow:
    fields = _weights(draft, weight, bias, kernel_shape)
    fields |= _placement(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    extra = _each_axis(x, "output_padding", output_padding, 0)
    layer = L.TransposedConvolutionLayer(
        bands=weight.shape[1] * group, groups=group, output_padding=compact(extra), **fields
    )
    if not output_shape:
        return _with_fixed_bias(draft, draft.add(layer, x), bias)
    if None in [draft.fixed(x, axis) for axis in range(2, x.ndim)]:
        raise FormatError("output_shape is supported only for an input of a fixed size")
    unpadded = layer.replace(padding=0).output_shape(draft.shapes(x)[0])
    spare = np.subtract(unpadded[2:], _each_axis(x, "output_shape", output_shape)).tolist()
    side = "SameUpper" if auto_pad == "SAME_UPPER" else "SameLower"
    padding = amounts([split(max(cells, 0), side) for cells in spare])
    extra = [given - min(cells, 0) for given, cells in zip(extra, spare)]
    y = draft.add(layer.replace(padding=padding, output_padding=compact(extra)), x)
    return _with_fixed_bias(draft, y, bias)


@dataclass
class Maxima(Unusable):
    """Where a pooling found its maxima, which only unpooling can use."""

    pooled_from: Flow
    placement: dict[str, Any]


def _pooling(
    mode: Any,
    draft: Draft,
    x: Flow,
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
) -> list[Flow | Maxima]:
    fields = _placement(x, kernel_shape, strides, dilations, pads, auto_pad)
    fields["ceil"] = bool(ceil_mode) and auto_pad == "NOTSET"
    if fields["stride"] == fields["window"]:
        del fields["stride"]
    counted = bool(count_include_pad and fields["padding"])
    y = draft.add(L.PoolingLayer(mode=mode, count_padding=counted, p=p, **fields), x)
    return [y] if storage_order else [y, Maxima("the indices of a MaxPool", x, fields)]


def _global_pooling(mode: Any, draft: Draft, x: Flow, *, p: int = 2) -> Operand:
    layer = L.BandReducerLayer(mode=mode, p=p)
    if x.ndim <= 4:
        return draft.add(layer, x)
    pooled = draft.add(layer, draft.add(L.FlattenLayer(axis=2), x))
    return unsqueezed(draft, pooled, range(3, x.ndim))


for _mode, _name in {"Max": "MaxPool", "Avg": "AveragePool", "Lp": "LpPool"}.items():
    operator(_name)(functools.partial(_pooling, _mode))
    operator(f"Global{_name}")(functools.partial(_global_pooling, _mode))


@operator("MaxUnpool")
def unpooling(
    draft: Draft,
    x: Flow,
    maxima: Maxima,
    shape: Known | None = None,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Flow:
    if not isinstance(maxima, Maxima):
        raise FormatError("its indices must come straight from a MaxPool")
    if shape is None:
        fields = _placement(x, kernel_shape, strides, None, pads, "NOTSET")
        spread = L.TransposedConvolutionLayer(bands=draft.lengths(x, 1)[0], **fields)
        shapes = [spread.output_shape(each) for each in draft.shapes(x)]
    else:
        shapes = [tuple(whole_numbers(at(shape, probe))) for probe in draft.probes]
    if shapes != draft.shapes(maxima.pooled_from):
        raise FormatError("its output must have the shape of the input of its MaxPool")
    return draft.add(L.UnpoolingLayer(**maxima.placement), x, maxima.pooled_from)
