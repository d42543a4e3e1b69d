"""Convolution, pooling and resizing."""

from functools import partial
from math import prod
from typing import Any

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS, pooling, resizing, windows
from layerbook.serialization.building.operators.arithmetic import scaled
from layerbook.serialization.building.operators.movement import squeezed, unsqueezed
from layerbook.serialization.building.values import Operand, Variable, is_fixed
from layerbook.serialization.pytorch.operators.table import aten, called, stored, vector
from layerbook.serialization.shorthand import compact


def _batched(function: Any, rank: int, builder: Builder, x: Variable, *rest: Any) -> Any:
    """Applies an operator with `rank` spatial axes, for which PyTorch also takes a bare sample."""
    if x.ndim == rank + 2:
        return function(builder, x, *rest)
    y = function(builder, builder.variable(unsqueezed(builder, x, [0])), *rest)
    if isinstance(y, list):
        return [squeezed(builder, each, [0]) for each in y]
    return squeezed(builder, y, [0])


def _each(x: Variable, given: list[int]) -> list[int]:
    """One number stands for all spatial axes."""
    return [int(n) for n in given] * (x.ndim - 2 if len(given) == 1 else 1)


def _placement(x: Variable, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    fields = {"strides": _each(x, stride), "dilations": _each(x, dilation)}
    if isinstance(padding, str):
        return fields | {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    return fields | {"pads": _each(x, padding) * 2}


def _convolution(builder: Builder, x: Variable, weight: Any, bias: Any, *rest: Any) -> Operand:
    *placement, groups = rest
    weights = stored(builder, weight), stored(builder, bias)
    return windows.convolution(builder, x, *weights, group=groups, **_placement(x, *placement))


def _transposed(builder: Builder, x: Variable, weight: Any, bias: Any, *rest: Any) -> Operand:
    stride, padding, extra, groups, dilation = rest
    weights = stored(builder, weight), stored(builder, bias)
    fields = _placement(x, stride, padding, dilation)
    fields["output_padding"] = _each(x, extra)
    return windows.transposed_convolution(builder, x, *weights, group=groups, **fields)


@aten("convolution _convolution")
def convolution(builder: Builder, x: Variable, weight: Any, bias: Any, *rest: Any) -> Operand:
    stride, padding, dilation, transposed, extra, groups, *_ = rest
    if transposed:
        return _transposed(builder, x, weight, bias, stride, padding, extra, groups, dilation)
    return _convolution(builder, x, weight, bias, stride, padding, dilation, groups)


def _max_pool(builder: Builder, x: Variable, window: list[int], *rest: Any, count: int) -> Any:
    stride, padding, dilation, ceil = rest
    fields = _placement(x, stride or window, padding, dilation)
    fields |= {"kernel_shape": _each(x, window), "output_count": count, "numbering": "Band"}
    return pooling.pooling("Max", builder, x, ceil_mode=ceil, **fields)


def _average_pool(builder: Builder, x: Variable, window: list[int], *rest: Any) -> Operand:
    stride, padding, ceil, counts_padding, divisor, *_ = *rest, None
    fields = _placement(x, stride or window, padding, [1])
    fields["kernel_shape"] = _each(x, window)
    pool = partial(pooling.pooling, "Sum" if divisor else "Avg", builder, x, **fields)
    y: Any = pool(ceil_mode=ceil, count_include_pad=counts_padding)[0]
    return scaled(builder, y, 1 / (divisor or 1))


def _unpool(
    builder: Builder, x: Variable, indices: Operand, size: list[Length], *_: Any
) -> Operand:
    places = builder.variable(unsqueezed(builder, indices, range(x.ndim - indices.ndim)))
    return pooling.unpooled(builder, x, places, size, "Band")


def _fold(builder: Builder, x: Variable, size: list[Length], window: list[int], *rest: Any) -> Any:
    dilation, padding, stride = rest
    fields = {"strides": stride, "dilations": dilation, "pads": padding * 2}
    return OPERATORS["Col2Im"](builder, x, vector(size), vector(window), **fields)


aten("col2im")(partial(_batched, _fold, 1))


def _adaptive_pool(mode: Any, builder: Builder, x: Variable, size: list[Length]) -> Operand:
    if dims.same_shape(size, x.shape[2:]):
        return x
    if dims.known_equal(prod(size), 1):
        return builder.add(L.BandReducerLayer(mode=mode), x)
    if is_fixed(*size):
        return builder.add(L.AdaptivePoolingLayer(mode=mode, output_size=compact(size)), x)
    changed = [a for a, n in enumerate(size, 2) if not dims.known_equal(n, x.shape[a])]
    if not all(dims.known_equal(size[axis - 2], 1) for axis in changed):
        raise FormatError("along a free length, each axis must keep its length or come down to 1")
    return builder.add(L.ReductionLayer(mode=mode, axis=compact(changed)), x)


def _adaptive_max_pool(builder: Builder, x: Variable, size: list[Length]) -> list[Any]:
    return [_adaptive_pool("Max", builder, x, size)]


for _rank in 1, 2, 3:
    for _names, _function in {
        "conv#": _convolution,
        "conv_transpose#": _transposed,
        "max_pool#": partial(_max_pool, count=1),
        "max_pool#_with_indices": partial(_max_pool, count=2),
        "max_unpool#": _unpool,
        "avg_pool#": _average_pool,
        "adaptive_avg_pool# _adaptive_avg_pool#": partial(_adaptive_pool, "Avg"),
        "adaptive_max_pool#": _adaptive_max_pool,
    }.items():
        aten(_names.replace("#", f"{_rank}d"))(partial(_batched, _function, _rank))


aten("col2im")(partial(_batched, _fold, 1))


def _resize(fields: Any, builder: Builder, x: Variable, size: Any, *rest: Any) -> Operand:
    """After the size come align_corners, unless this is nearest, and the scales."""
    if fields["mode"] != "Nearest":
        corners, *rest = rest  # type: ignore[assignment]
        fields = fields | ({"alignment": "Corners"} if corners else {})
    scales = rest[0] if isinstance(rest[0], list) else rest
    wanted = dict(enumerate(map(float, scales) if all(scales) else size, 2))
    return resizing.resized(builder, x, wanted, {}, fields, "PyTorch")


_SMOOTHED = {"antialias": True, "edges": "Exclude"}
for _names, _fields in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": {"mode": "Nearest"},
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": {
        "mode": "Nearest", "alignment": "HalfPixel", "rounding": "HalfUp",
    },
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": {"mode": "Linear"},
    "upsample_bicubic2d": {"mode": "Cubic"},
    "_upsample_bilinear2d_aa": {"mode": "Linear", **_SMOOTHED},
    "_upsample_bicubic2d_aa": {"mode": "Cubic", "coefficient": -0.5, **_SMOOTHED},
}.items():  # fmt: skip
    aten(_names)(partial(_resize, _fields))


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(
    builder: Builder, x: Variable, grid: Variable, mode: int, padding: int, corners: bool
) -> Any:
    words = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    settings = dict(zip(("mode", "padding_mode"), words), align_corners=corners)
    return OPERATORS["GridSample"](builder, x, grid, **settings)


@aten("affine_grid_generator")
def affine_grid(builder: Builder, matrices: Variable, shape: list[Length], corners: bool) -> Any:
    return OPERATORS["AffineGrid"](builder, matrices, vector(shape), align_corners=corners)


@aten("torchvision::deform_conv2d")
def deformable_convolution(builder: Builder, x: Variable, weight: Operand, *rest: Any) -> Any:
    offsets, mask, bias, *sizes, groups, offset_groups, has_mask = rest
    fields = _placement(x, sizes[:2], sizes[2:4], sizes[4:])
    fields |= {"group": groups, "offset_group": offset_groups}
    operands = stored(builder, weight), offsets, stored(builder, bias), mask if has_mask else None
    return called(OPERATORS["DeformConv"], builder, x, *operands, **fields)
