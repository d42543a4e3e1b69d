"""Layers that are written whole, as the operators that viewers and runtimes know them by.

Each rule may give None, and then the layer is written from its ops, like any other.
"""

from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.layers.fields import per_axis, per_side
from layerbook.layers.padding import border_axes, sides
from layerbook.ops.graph import DOUBLE
from layerbook.ops.movement import along, axes_of
from layerbook.serialization.onnx.vocabulary import (
    ACTIVATIONS,
    ALIGNMENTS,
    PADDINGS,
    ROUNDINGS,
)
from layerbook.serialization.onnx.writing.primitives import sliced
from layerbook.serialization.onnx.writing.windows import padded, same_padding
from layerbook.serialization.onnx.writing.writer import Wire, Writer, at_least, writes

# The modes that are a Clip, with the bounds that are not fields.
_BOUNDS: dict[str, tuple[float, ...]] = {
    "ReLU6": (0, 6),
    "HardTanh": (-1, 1),
    "ClippedReLU": (0,),
    "Clip": (),
}
_OTHERS: dict[str, tuple[str, dict[str, str]]] = {
    "SELU": ("Selu", {}),
    "GELU": ("Gelu", {}),
    "GELUTanh": ("Gelu", {"approximate": "tanh"}),
}


@writes(L.ActivationLayer)
def activation(w: Writer, y: Wire, x: Wire, weight: Wire | None = None) -> str | None:
    layer = y.op.layer
    settings = layer.settings()
    if layer.mode in _BOUNDS:
        bounds = *_BOUNDS[layer.mode], *settings.values()
        return w.node("Clip", x, *(w.constant(bound, x.dtype) for bound in bounds))
    if y.dtype == DOUBLE:  # in which ONNX Runtime lacks most of these
        return None
    if weight is not None:
        slopes = [along(value, 0, max(x.ndim - 1, 1)) for value in weight.values]
        return w.node("PRelu", x, w.lowered(slopes))
    if layer.mode in _OTHERS:
        return w.node(_OTHERS[layer.mode][0], x, **_OTHERS[layer.mode][1])
    if layer.mode not in ACTIVATIONS:
        return None
    kind, fields = ACTIVATIONS[layer.mode]
    return w.node(kind, x, **{each.attribute: settings[f] for f, each in fields.items()})


@writes(L.SoftmaxLayer)
def softmax(w: Writer, y: Wire, x: Wire) -> str | None:
    axis, *more = axes_of(x.values[0], y.op.layer.axis)
    kind = "Softmax" if y.op.layer.mode == "Softmax" else "LogSoftmax"
    return None if more else w.node(kind, x, axis=axis)


@writes(L.BatchNormalizationLayer)
def batch_normalization(w: Writer, y: Wire, *inputs: Wire) -> str | None:
    layer = y.op.layer
    if y.dtype == DOUBLE:  # attributes are float32
        return None
    x, *weights = inputs
    plain = (
        [] if layer.affine else [w.constant(np.full(x.shapes[0][1], n), x.dtype) for n in (1, 0)]
    )
    settings = {"epsilon": layer.epsilon, "momentum": 1.0 - layer.momentum}
    return w.node("BatchNormalization", x, *plain, *weights, **settings)


@writes(L.LayerNormalizationLayer)
def layer_normalization(w: Writer, y: Wire, x: Wire, *weights: Wire) -> str | None:
    if y.dtype == DOUBLE:
        return None
    axes = sorted(axes_of(x.values[0], y.op.layer.axis))
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved = order != sorted(order)
    last = w.node("Transpose", x, perm=order) if moved else x
    if not weights and not all(x.fixed(axis) for axis in axes):
        return None
    given = weights or [w.constant(np.ones([x.shapes[0][axis] for axis in axes]), x.dtype)]
    name = w.node("LayerNormalization", last, *given, axis=-len(axes), epsilon=y.op.layer.epsilon)
    return w.node("Transpose", name, perm=np.argsort(order).tolist()) if moved else name


@writes(L.LocalResponseNormalizationLayer)
def local_response_normalization(w: Writer, y: Wire, x: Wire) -> str | None:
    layer = y.op.layer
    usual = x.ndim == 4 and layer.window % 2 and min(layer.scale, layer.exponent) > 0
    if y.dtype == DOUBLE or not usual:  # ONNX Runtime takes no other
        return None
    settings = {"alpha": layer.scale, "beta": layer.exponent, "bias": layer.offset}
    return w.node("LRN", x, size=layer.window, **settings)


@writes(L.SliceLayer)
def section(w: Writer, y: Wire, x: Wire) -> str:
    layer = y.op.layer
    return sliced(w, x, layer.axis, layer.start, layer.stop, layer.step)


def _by_axis(layer: L.Layer, count: int, *fields: str) -> list[tuple[Any, ...]]:
    return list(zip(*(per_axis(getattr(layer, field), count, field) for field in fields)))


@writes(L.PaddingLayer)
def padding(w: Writer, y: Wire, x: Wire) -> str | None:
    layer = y.op.layer
    axes = border_axes(x.values[0], layer.axis)
    pairs: dict[int, Any] = dict(zip(axes, per_side(layer.padding or 0, len(axes))))
    rules = _by_axis(layer, len(axes), "size", "multiple", "remainder", "window", "stride")
    for axis, (size, multiple, remainder, window, stride) in zip(axes, rules):
        n: Any = w.length(x, axis)
        if window:
            pairs[axis] = sides(same_padding(n, window, stride), layer.align)
        elif size or multiple:
            change: Any = at_least(size - n, 0) if size else (remainder - n) % multiple
            pairs[axis] = sides(change, layer.align)
    if layer.mode == "Constant":
        return padded(w, x, w.name(x), pairs, layer.value)
    if name := _copying(w, x, layer, pairs):
        return name
    w.agreed([[shape[axis] for axis in axes] for shape in x.shapes])
    return None


def _copying(w: Writer, x: Wire, layer: L.PaddingLayer, pairs: dict[int, Any]) -> str | None:
    """ONNX copies cells only as far as one copy of the input goes, and it crops before it pads."""
    known = {axis: pair for axis, pair in pairs.items() if isinstance(pair[0] + pair[1], int)}
    if layer.mode != "Edge" and any(max(pair) >= min(x.lengths(a)) for a, pair in known.items()):
        return None
    grown = pairs | {axis: [max(n, 0) for n in pair] for axis, pair in known.items()}
    if layer.mode == "Symmetric" and known == pairs:
        name = _mirrored(w, w.name(x), grown)
    elif layer.mode in PADDINGS and (layer.repeat or layer.mode == "Reflect"):
        name = padded(w, x, w.name(x), grown, PADDINGS[layer.mode])
    else:
        return None
    for axis, (before, after) in known.items():
        if min(before, after) < 0:
            name = sliced(w, name, axis, max(-before, 0), min(after, 0) or None)
    return name


def _mirrored(w: Writer, name: str, pairs: dict[int, list[int]]) -> str:
    """Symmetric padding. Gather refuses an input that is too small, which Slice would not."""
    for axis, (before, after) in pairs.items():
        head, tail = (
            [w.node("Gather", name, w.constant(cells), axis=axis)] if cells else []
            for cells in (range(before - 1, -1, -1), range(-1, -1 - after, -1))
        )
        name = w.node("Concat", *head, name, *tail, axis=axis)
    return name


@writes(L.CropLayer)
def crop(w: Writer, y: Wire, x: Wire, like: Wire | None = None) -> str:
    layer = y.op.layer
    axes, starts, stops = border_axes(x.values[0], layer.axis), [], []
    rules = _by_axis(layer, len(axes), "size", "multiple", "remainder")
    for axis, (size, multiple, remainder) in zip(axes, rules):
        n: Any = w.length(x, axis)
        size = w.length(like, axis) if like else size or n - (n - remainder) % multiple
        starts.append(-sides(size - n, layer.align)[0])
        stops.append(starts[-1] + size)
    return w.node("Slice", x, w.vector(starts), w.vector(stops), w.constant(axes))


@writes(L.ResizeLayer)
def resize(w: Writer, y: Wire, x: Wire, like: Wire | None = None) -> str | None:
    layer, plane = y.op.layer, range(2, x.ndim)
    nearest, cubic = layer.mode == "Nearest", layer.mode == "Cubic"
    if y.dtype == DOUBLE or layer.region or layer.fit != "Stretch" or (cubic and x.ndim != 4):
        return None
    attributes = {
        "mode": layer.mode.lower(),
        "coordinate_transformation_mode": ALIGNMENTS[layer.aligned_by],
        "nearest_mode": ROUNDINGS[layer.rounding] if nearest else None,
        "antialias": 1 if layer.antialias else None,
        "exclude_outside": 1 if layer.edges == "Exclude" and (cubic or layer.antialias) else None,
        "cubic_coeff_a": layer.coefficient if cubic else None,
    }
    fixed = all(each.fixed(axis) for each in (x, y) for axis in plane)
    in_double = layer.arithmetic == "Double"
    if in_double and fixed and nearest and _has_ties(layer, x, like):
        return None
    if layer.scale:
        scales = per_axis(layer.scale, len(plane), "scale")
        # Runtimes differ on the length that an inexact scale gives, and on whether a scale that
        # leaves the length as it is does anything.
        if in_double and any(float(np.float32(s)) != s or 1 < s < 1.5 for s in scales):
            return None
        return w.node("Resize", x, "", w.constant([1, 1, *scales], np.float32), **attributes)
    sizes = [w.length(like, a) for a in plane] if like else per_axis(layer.size, len(plane), "size")
    target = w.vector([w.length(x, 0), w.length(x, 1), *sizes])
    return w.node("Resize", x, "", "", target, **attributes)


def _has_ties(layer: L.ResizeLayer, x: Wire, like: Wire | None) -> bool:
    """Whether a runtime, which works out positions in float32, might round to the other cell."""
    for axis in layer.op(like.shapes[0][2:] if like else layer.size, x.ndim - 2).windows(
        x.shapes[0][2:]
    ):
        scale = axis.stretched / axis.length
        halves = 2 * axis.position(np.arange(1, axis.count))
        if float(np.float32(scale)) != scale and np.isclose(halves, np.rint(halves)).any():
            return True
    return False
