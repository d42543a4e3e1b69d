"""Resize, and Upsample, which it replaced."""

from fractions import Fraction
from math import log2
from typing import Any, Literal

import numpy as np

from layerbook.errors import FormatError
from layerbook.layers import ResizeLayer, SliceLayer
from layerbook.ops.graph import Array
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.reading.constants import whole_numbers
from layerbook.serialization.onnx.reading.draft import (
    FIX_SIZE,
    OTHER_BATCH,
    Draft,
    Flow,
    Known,
    Operand,
    Sized,
    at,
    axis_in,
    number,
)
from layerbook.serialization.onnx.reading.movement import squeezed, transpose, unsqueezed
from layerbook.serialization.onnx.reading.nodes import operator
from layerbook.serialization.onnx.vocabulary import ALIGNMENTS, FITS, ROUNDINGS, ours
from layerbook.serialization.shorthand import compact

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("Resize", "Upsample")
def resize(
    draft: Draft,
    x: Flow,
    roi: Known | None = None,
    factors: Known | None = None,
    sizes: Known | None = None,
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
    if draft.opset < 11:
        factors = np.array(scales, np.float32) if scales else roi
        coordinates, nearest_mode = "asymmetric", _old_rounding(draft, factors)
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

    if sizes is not None and at(sizes, draft.probes[0]).size:
        fields["fit"] = ours(FITS)[keep_aspect_ratio_policy]
        wanted = _sizes(draft, x, along, sizes)
    elif isinstance(factors, Sized):
        wanted = _sizes(draft, x, along, _scaled_lengths(draft, x, along, factors))
    elif factors is not None:
        wanted = {axis: number(s) for axis, s in zip(along, factors, strict=True) if s != 1}
    else:
        raise FormatError("needs scales or sizes")
    if fields.get("fit", "Stretch") == "Stretch":
        wanted = {axis: each for axis, each in wanted.items() if each != draft.lengths(x, axis)}
    return _resized(draft, x, wanted, regions, fields)


def _old_rounding(draft: Draft, factors: Known | None) -> NearestMode:
    """Before opset 11, positions round down when enlarging and up when shrinking."""
    scales = np.ones(1) if factors is None else at(factors, draft.probes[0])
    if scales.min() < 1 < scales.max():
        raise FormatError("enlarging one axis and shrinking another needs opset 11 or later")
    return "ceil" if scales.min() < 1 else "floor"


def _scaled_lengths(draft: Draft, x: Flow, axes: list[int], factors: Sized) -> Sized:
    def lengths(probe: int) -> Array:
        scaled = np.take(x.shapes[probe], axes) * factors.arrays[probe]
        if not np.allclose(scaled, np.rint(scaled), rtol=1e-6):
            raise FormatError("scales that depend on the input's size must give whole lengths")
        return np.asarray(np.rint(scaled), np.int64)

    return Sized(draft.probed(lengths))


def _sizes(draft: Draft, x: Flow, axes: list[int], sizes: Known) -> dict[int, Any]:
    """Each axis's new length in each probe."""

    def lengths(probe: int) -> dict[int, int]:
        new = dict(zip(axes, whole_numbers(at(sizes, probe)), strict=True))
        if min(new.values()) < 1:
            raise ValueError(f"sizes must be 1 or more, got {list(new.values())}")
        if probe == OTHER_BATCH and new.get(0) == x.shapes[0][0]:
            new[0] = x.shapes[probe][0]
        return new

    found = draft.probed(lengths).values()
    return {axis: [each[axis] for each in found] for axis in axes}


def _resized(
    draft: Draft, x: Flow, wanted: dict[int, Any], regions: dict[int, Any], fields: dict[str, Any]
) -> Operand:
    """`wanted` has a scale for each axis that changes, or else its length in each probe."""
    moving = sorted({*wanted, *(axis for axis, ends in regions.items() if ends != (0, 1))})
    if not moving:
        return x
    if len(moving) > 2:
        raise FormatError(f"resizing {len(moving)} axes at once is not supported, only 1 or 2")
    plane = list(range(2, x.ndim)) if moving[0] >= 2 and x.ndim <= 4 else moving
    others = [axis for axis in range(x.ndim) if axis not in plane]
    if len(others) > 2:
        raise FormatError(f"resizing axes {moving} of a tensor of rank {x.ndim} is not supported")
    if regions:
        fields["region"] = [regions.get(axis, (0.0, 1.0)) for axis in plane]
    target, like = _target(draft, x, plane, wanted)
    order, missing = [*others, *plane], range(2 - len(others))

    def arranged(data: Flow) -> Flow:
        return draft.flow(unsqueezed(draft, transpose(draft, data, perm=order), missing))

    layer = ResizeLayer(**fields, **target)
    if _depends_on_float32(layer):
        layer = layer.replace(arithmetic="Float")
    y = draft.add(layer, *map(arranged, [x, *like]), dtype=x.dtype)
    return transpose(draft, squeezed(draft, y, missing), perm=np.argsort(order).tolist())


def _depends_on_float32(layer: ResizeLayer) -> bool:
    """Whether working in float32, as ONNX Runtime does, might give other lengths or cells."""
    if layer.scale:
        return not all(s.is_integer() or log2(s).is_integer() for s in np.ravel(layer.scale))
    return layer.mode == "Nearest" or layer.fit != "Stretch"


def _target(
    draft: Draft, x: Flow, plane: list[int], wanted: dict[int, Any]
) -> tuple[dict[str, Any], list[Flow]]:
    """The field that gives the new size, or else a second input that has it."""
    if any(isinstance(each, float) for each in wanted.values()):
        return {"scale": compact([wanted.get(axis, 1.0) for axis in plane])}, []
    sizes = {axis: wanted.get(axis, draft.lengths(x, axis)) for axis in plane}
    if all(map(the_same, sizes.values())):
        return {"size": compact([each[0] for each in sizes.values()])}, []
    # Another tensor's size comes first: it holds even if every probe makes it a multiple.
    if (like := draft.alike(sizes)) and like.ndim == x.ndim:
        return {}, [like]
    ratios = [list(map(Fraction, sizes[axis], draft.lengths(x, axis))) for axis in plane]
    if all(the_same(each) and each[0] == float(each[0]) for each in ratios):
        return {"scale": compact([float(each[0]) for each in ratios])}, []
    for axis, lengths in sizes.items():
        x = _thinned(draft, x, axis, lengths)
    return {}, [x]


def _thinned(draft: Draft, x: Flow, axis: int, wanted: list[int]) -> Flow:
    """x with one cell in so many along an axis, for lengths that were divided and rounded."""
    lengths = draft.lengths(x, axis)
    step = max(round(max(lengths) / max(wanted)), 1)
    for start in 0, step - 1:
        if [len(range(start, n, step)) for n in lengths] == wanted:
            return draft.add(SliceLayer(axis=axis, start=start, step=step), x)
    raise FormatError(f"its sizes depend on the input's by a rule that no layer has; {FIX_SIZE}")
