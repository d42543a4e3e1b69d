"""Resize, and Upsample, which it replaced."""

from math import log2, prod
from typing import Any, Literal

import numpy as np

from layerbook import dims
from layerbook.dims import Length
from layerbook.dims.algebra import exact_quotient
from layerbook.errors import FormatError
from layerbook.layers import ResizeLayer
from layerbook.ops.types import float_type
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.lengths import Ratio
from layerbook.serialization.building.operators.movement import reshaped, transpose
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    FIX_SIZE,
    Operand,
    ShapeTensor,
    Static,
    Variable,
    axis_in,
    integers,
    is_fixed,
    number,
)
from layerbook.serialization.building.vocabulary import ALIGNMENTS, FITS, ROUNDINGS, ours
from layerbook.serialization.shorthand import compact

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("Resize", "Upsample")
def resize(
    builder: Builder,
    x: Variable,
    roi: Static | None = None,
    factors: Static | None = None,
    sizes: Static | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: NearestMode = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: list[int] | None = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
    scales: list[float] | None = None,
) -> Operand:
    coordinates: str = coordinate_transformation_mode
    if builder.opset < 11:
        factors = np.array(scales, np.float32) if scales else roi
        coordinates, nearest_mode = "asymmetric", "floor"
        if mode == "nearest" and builder.opset == 10 and factors is not None:
            nearest_mode = _old_rounding(factors)
    if coordinates == "tf_half_pixel_for_nn":
        if (mode, nearest_mode) != ("nearest", "floor"):
            raise FormatError(f"{coordinates} is supported only for nearest, rounded by floor")
        coordinates, nearest_mode = "half_pixel", "round_prefer_ceil"

    fields: dict[str, Any] = {"mode": mode}
    if mode == "nearest":
        fields["rounding"] = ours(ROUNDINGS)[nearest_mode]
    else:
        fields |= {
            "antialias": bool(antialias),
            "edges": "Exclude" if exclude_outside else "Repeat",
        }
    if mode == "cubic":
        fields["coefficient"] = cubic_coeff_a
    along = [axis_in(x.ndim, axis) for axis in axes or range(x.ndim)]
    regions = {}
    if coordinates == "tf_crop_and_resize":
        if not isinstance(roi, np.ndarray):
            raise FormatError(f"{coordinates} needs a constant roi")
        ends = roi.reshape(2, len(along)).T
        regions = {axis: (number(start), number(stop)) for axis, (start, stop) in zip(along, ends)}
        fields["value"] = extrapolation_value
    elif coordinates != ("asymmetric" if mode == "nearest" else "half_pixel"):
        fields["alignment"] = ours(ALIGNMENTS)[coordinates]

    wanted: dict[int, Any]
    if sizes is not None and 0 not in sizes.shape:
        fields["fit"] = ours(FITS)[keep_aspect_ratio_policy]
        given = zip(along, integers(sizes), strict=True)
        wanted = {axis: builder.for_any_batch(n, x.shape[axis]) for axis, n in given}
    elif isinstance(factors, ShapeTensor):
        ratios = (Ratio.of(each, factors.dtype) for each in factors.elements)
        wanted = {a: _scaled_length(x.shape[a], r) for a, r in zip(along, ratios, strict=True)}
    elif factors is not None:
        wanted = {axis: number(s) for axis, s in zip(along, factors, strict=True) if s != 1}
    else:
        raise FormatError("needs scales or sizes")
    if fields.get("fit", "Stretch") == "Stretch":
        wanted = {
            a: n
            for a, n in wanted.items()
            if isinstance(n, float) or not dims.known_equal(n, x.shape[a])
        }
    if mode == "nearest" and x.dtype.kind != "f" and x.dtype.itemsize <= 4 and not regions:
        exact = builder.cast(x, float_type(x.dtype))  # which holds every such integer
        y = resized(builder, exact, wanted, regions, fields)
        return builder.cast(builder.variable(y), x.dtype)
    return resized(builder, x, wanted, regions, fields)


def _old_rounding(factors: Static) -> NearestMode:
    """In opset 10, positions round down when enlarging and up when shrinking."""
    if isinstance(factors, ShapeTensor):
        ratios = [Ratio.of(each, factors.dtype) for each in factors.elements]
        changes = [each.top - each.bottom for each in ratios]
    else:
        changes = np.sign(factors - 1).astype(int).tolist()
    if all(dims.known_at_least(n, 0) for n in changes):
        return "floor"
    if all(dims.known_at_least(0, n) for n in changes):
        return "ceil"
    raise FormatError("resizing that may both enlarge and shrink needs opset 11 or later")


def _scaled_length(length: Length, scale: Ratio) -> Length:
    """Old opsets resize to a size by dividing that by the input's."""
    if (
        scale.scale is None
        and (size := exact_quotient(length * scale.top, scale.bottom)) is not None
    ):
        return size
    raise FormatError(f"scales that depend on the input's size must give whole lengths; {FIX_SIZE}")


def resized(
    builder: Builder,
    x: Variable,
    wanted: dict[int, Any],
    regions: dict[int, Any],
    fields: dict[str, Any],
    arithmetic: str = "Float",
) -> Operand:
    """`wanted` has a scale for each axis that changes, or else its new length."""
    moving = sorted({*wanted, *(axis for axis, ends in regions.items() if ends != (0, 1))})
    if not moving:
        return x
    if len(moving) > 3:
        raise FormatError(f"resizing {len(moving)} axes at once is not supported, only 1 to 3")
    # An axis that stays must not have a say in the aspect ratio.
    is_plain = moving[0] >= 2 and x.ndim <= 5 and fields.get("fit", "Stretch") == "Stretch"
    spatial = list(range(2, x.ndim)) if is_plain else moving
    others = [axis for axis in range(x.ndim) if axis not in spatial]
    if regions:
        fields["region"] = [regions.get(axis, (0.0, 1.0)) for axis in spatial]
    target, like = _target(builder, x, spatial, wanted)
    order = [*others, *spatial]

    def arranged(data: Variable) -> Variable:
        """With the other axes as batch and band."""
        moved = transpose(builder, data, perm=order)
        batch, *bands = [1] * (2 - len(others)) + [data.shape[axis] for axis in others]
        shape = batch, prod(bands), *moved.shape[len(others) :]
        return builder.variable(reshaped(builder, moved, shape))

    layer = ResizeLayer(**fields, **target)
    if _depends_on_float32(layer):
        layer = layer.replace(arithmetic=arithmetic)
    inputs = tuple(map(arranged, [x, *like]))
    if layer.fit == "Stretch" or is_fixed(*(n for each in inputs for n in each.shape[2:])):
        y = builder.add(layer, *inputs, dtype=x.dtype)
    else:  # the lengths that keep the aspect ratio have no expression
        shape: Any = *inputs[0].shape[:2], *(builder.new_length(1) for _ in spatial)
        y = builder.append(layer, inputs, x.dtype, shape)
    restored = reshaped(builder, y, (*(x.shape[axis] for axis in others), *y.shape[2:]))
    return transpose(builder, restored, perm=np.argsort(order).tolist())


def _depends_on_float32(layer: ResizeLayer) -> bool:
    """Whether working in float32, as ONNX Runtime does, might give other lengths or elements."""
    if layer.scale:
        return not all(s.is_integer() or log2(s).is_integer() for s in np.ravel(layer.scale))
    return layer.mode == "Nearest" or layer.fit != "Stretch"


def _target(
    builder: Builder, x: Variable, spatial: list[int], wanted: dict[int, Any]
) -> tuple[dict[str, Any], list[Variable]]:
    """The field that gives the new size, or else a second input that has it."""
    if any(isinstance(each, float) for each in wanted.values()):
        return {"scale": compact([wanted.get(axis, 1.0) for axis in spatial])}, []
    sizes = {axis: wanted.get(axis, x.shape[axis]) for axis in spatial}
    if not is_fixed(*sizes.values()):
        if (like := builder.alike(sizes)) and like.ndim == x.ndim:
            return {}, [like]
        scales = [exact_quotient(256 * n, x.shape[axis]) for axis, n in sizes.items()]
        whole = [n for n in scales if isinstance(n, int) and n > 0]
        if len(whole) == len(spatial):
            return {"scale": compact([n / 256 for n in whole])}, []
    return {"size": compact(builder.field([*sizes.values()]))}, []
