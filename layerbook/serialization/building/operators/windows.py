"""Convolution, and the placing of windows that it shares with pooling."""

from typing import Any, Literal, TypeAlias, cast

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.layers.fields import per_axis, per_side
from layerbook.ops.graph import Array
from layerbook.ops.windows import split
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.normalization import rescaled
from layerbook.serialization.building.operators.padding import pairs
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    FIX_SIZE,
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


def window_fields(
    x: Variable, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> dict[str, Any]:
    explicit = pads and auto_pad == "NOTSET" and amounts(pairs(pads, x.ndim - 2))
    return {
        "window": compact(_each_axis(x, "the window", window)),
        "stride": compact(_each_axis(x, "strides", strides)),
        "dilation": compact(_each_axis(x, "dilations", dilations)),
        "padding": ours(SAME).get(auto_pad) or explicit or 0,
    }


def weight_fields(
    builder: Builder, weight: Operand, bias: Operand | None, window: Ints
) -> tuple[dict[str, Any], list[Variable]]:
    """The layer's fields for its weight and bias, and its second input if it needs one."""
    if weight.ndim < 3 or (window and tuple(window) != weight.shape[2:]):
        raise FormatError(f"a weight of shape {weight.shape} does not fit kernel_shape {window}")
    if not is_fixed(*weight.shape):
        raise FormatError(f"its weight needs a fixed shape, and has {weight.shape}; {FIX_SIZE}")
    learnt_bias = isinstance(bias, np.ndarray) and builder.is_learnt(bias)
    fields: dict[str, Any] = {"bias": learnt_bias and builder.parameter(cast(Array, bias))}
    if not isinstance(weight, np.ndarray):
        return fields | {"weight_input": True}, [builder.variable(weight)]
    field = "weight" if builder.is_learnt(weight) else "fixed_weight"
    return fields | {field: builder.parameter(weight)}, []


def with_other_bias(builder: Builder, y: Variable, bias: Operand | None) -> Variable:
    """Adds a bias that is fixed or computed. A learnt one is in the layer."""
    if bias is None or (isinstance(bias, np.ndarray) and builder.is_learnt(bias)):
        return y
    return rescaled(builder, y, None, bias)


@operator("Conv")
def convolution(
    builder: Builder,
    x: Variable,
    weight: Operand,
    bias: Operand | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Variable:
    fields, computed = weight_fields(builder, weight, bias, kernel_shape)
    fields |= window_fields(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    layer = L.ConvolutionLayer(bands=weight.shape[0], groups=group, **fields)
    if layer.padding == 0 and (padding := _own_padding(x, layer)):
        layer, (x,) = layer.replace(padding=padding), x.inputs
    return with_other_bias(builder, builder.add(layer, x, *computed), bias)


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
    weight: Operand,
    bias: Operand | None = None,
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
    fields, computed = weight_fields(builder, weight, bias, kernel_shape)
    fields |= window_fields(x, list(weight.shape[2:]), strides, dilations, pads, auto_pad)
    extra = _each_axis(x, "output_padding", output_padding, 0)
    layer = L.TransposedConvolutionLayer(
        bands=weight.shape[1] * group, groups=group, output_padding=compact(extra), **fields
    )
    if not output_shape:
        return with_other_bias(builder, builder.add(layer, x, *computed), bias)
    if not is_fixed(*x.shape[2:]):
        raise FormatError("output_shape is supported only for an input of a fixed size")
    unpadded = builder.lowered(layer.replace(padding=0), [x, *computed]).shape
    spare = np.subtract(unpadded[2:], _each_axis(x, "output_shape", output_shape)).tolist()
    side = "SameUpper" if auto_pad == "SAME_UPPER" else "SameLower"
    padding = amounts([split(max(n, 0), side) for n in spare])
    extra = [given - min(n, 0) for given, n in zip(extra, spare)]
    y = builder.add(layer.replace(padding=padding, output_padding=compact(extra)), x, *computed)
    return with_other_bias(builder, y, bias)


@operator("Col2Im")
def columns_to_image(
    builder: Builder,
    x: Variable,
    image_shape: Static,
    block_shape: Array,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Variable:
    size = integers(image_shape)
    image = Variable((*x.shape[:2], *size), x.dtype, "")
    fields = window_fields(image, integers(block_shape), strides, dilations, pads, "NOTSET")
    return builder.add(L.FoldLayer(size=builder.field(size), **fields), x)
