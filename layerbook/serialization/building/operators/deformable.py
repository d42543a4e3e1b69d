"""DeformConv and RoiAlign."""

from typing import Literal

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.operators.windows import (
    Ints,
    weight_fields,
    window_fields,
    with_other_bias,
)
from layerbook.serialization.building.values import Operand, Variable
from layerbook.serialization.shorthand import compact


@operator("DeformConv")
def deformable_convolution(
    builder: Builder,
    x: Variable,
    weight: Operand,
    offsets: Variable,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    group: int = 1,
    offset_group: int = 1,
) -> Variable:
    fields, computed = weight_fields(builder, weight, bias, kernel_shape)
    fields |= window_fields(x, list(weight.shape[2:]), strides, dilations, pads, "NOTSET")
    layer = L.DeformableConvolutionLayer(
        bands=weight.shape[0], groups=group, offset_groups=offset_group, **fields
    )
    masks = [] if mask is None else [builder.variable(mask)]
    return with_other_bias(builder, builder.add(layer, x, *computed, offsets, *masks), bias)


@operator("RoiAlign")
def region_align(
    builder: Builder,
    x: Variable,
    boxes: Variable,
    images: Variable,
    *,
    mode: Literal["avg", "max"] = "avg",
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Variable:
    if sampling_ratio < 1:
        raise FormatError(
            "without a sampling_ratio, its work depends on the boxes' sizes; export it with one"
        )
    layer = L.RegionAlignLayer(
        mode="Avg" if mode == "avg" else "Max",
        output_size=compact([output_height, output_width]),
        samples=sampling_ratio,
        scale=spatial_scale,
        aligned=builder.opset >= 16 and coordinate_transformation_mode == "half_pixel",
    )
    return builder.add(layer, x, boxes, images, dtype=x.dtype)
