"""Resizing. Runtimes work in float32, so Resize is written only where that changes nothing."""

import numpy as np

from layerbook import dims, ops
from layerbook.dims import Length
from layerbook.dims.algebra import exact_quotient
from layerbook.ops.graph import Value
from layerbook.ops.resizing import Resize
from layerbook.ops.types import FLOAT, INT64
from layerbook.serialization.building.vocabulary import ALIGNMENTS, ROUNDINGS
from layerbook.serialization.onnx.writing.lengths import is_symbolic
from layerbook.serialization.onnx.writing.writer import Writer, writes


@writes(Resize)
def resize(w: Writer, op: Resize, y: Value, x: Value) -> str | None:
    cubic = op.cubic is not None
    if y.dtype != FLOAT or op.regions or op.fit != "Stretch" or (cubic and x.ndim != 4):
        return None
    if op.as_pytorch and op.scales:  # whose rules for lengths that stay are not ONNX's
        return None
    if not op.in_float32:
        if not all(map(_is_exact, x.shape[2:], op.scales or ())):
            return None
        if op.rounding and _may_misround(op, y, x):
            is_free = is_symbolic((x.shape[2:], y.shape[2:]))
            return _nearest_by_index(w, op, y, x) if is_free else None
    attributes = {
        "mode": "nearest" if op.rounding else "cubic" if cubic else "linear",
        "coordinate_transformation_mode": ALIGNMENTS[op.alignment],
        "nearest_mode": op.rounding and ROUNDINGS[op.rounding],
        "antialias": 1 if op.antialias else None,
        "exclude_outside": 1 if not op.repeat_edges and (cubic or op.antialias) else None,
        "cubic_coeff_a": op.cubic,
    }
    if op.scales:
        return w.node("Resize", x, "", w.constant([1, 1, *op.scales], FLOAT), **attributes)
    return w.node("Resize", x, "", "", w.vector(y.shape), **attributes)


def _is_exact(length: Length, scale: float) -> bool:
    """Whether runtimes get our length. They also copy an input whose length a scale leaves."""
    agrees = dims.known_equal(dims.scaled(length, scale, True), dims.scaled(length, scale))
    return agrees and float(np.float32(scale)) == scale and not 1 < scale < 1.5


def _may_misround(op: Resize, y: Value, x: Value) -> bool:
    """Whether a position could lie on the border between two elements, and float32 miss that."""
    for axis, (n, m) in enumerate(zip(x.shape[2:], y.shape[2:])):
        if op.alignment == "Corners":
            is_exact = dims.known_at_least(2**24, n * m)
        elif op.scales:  # which are exact, but HalfPixelCentred also uses the rounded length
            p, q = op.scales[axis].as_integer_ratio()
            is_exact = op.alignment != "HalfPixelCentred" or dims.known_equal(n * p, m * q)
        else:
            is_exact = isinstance(exact_quotient(256 * m, n), int)
        if not is_exact and (is_symbolic((x.shape[2:], y.shape[2:])) or _has_ties(op, x, axis)):
            return True
    return False


def _has_ties(op: Resize, x: Value, axis: int) -> bool:
    windows = op.windows(x.shape[2:])[axis]
    halves = 2 * windows.position(np.arange(1, windows.count))
    return bool(np.isclose(halves, np.rint(halves)).any())


def _nearest_by_index(w: Writer, op: Resize, y: Value, x: Value) -> str:
    """Nearest resizing of free lengths, with each position as an exact fraction."""
    handle = w.handle(x)
    for axis in reversed(range(2, x.ndim)):
        n, m = x.shape[axis], y.shape[axis]
        p, q = op.scales[axis - 2].as_integer_ratio() if op.scales else (m, n)
        # With a scale of p / q, output j lies at (j * slope + offset) / unit.
        slope, offset, unit = {
            "Asymmetric": (q, 0, p),
            "Corners": (n - 1, 0, dims.maximum(m - 1, 1)),
            "HalfPixel": (2 * q, q - p, 2 * p),
            "HalfPixelCentred": (2 * q, q - p + n * p - m * q, 2 * p),
            "HalfPixelOrFirst": (2 * q, (q - p) * dims.minimum(m - 1, 1), 2 * p),
        }[op.alignment]
        up = {"Floor": 0, "Ceil": unit - 1, "HalfUp": unit // 2, "HalfDown": (unit - 1) // 2}
        scaled = ops.count((m,), INT64) * slope + (offset + up[op.rounding or "Floor"])
        indices = ops.clip(ops.truncate_divide(scaled, unit), 0, n - 1)
        if op.as_pytorch and not op.scales:
            step = ops.full((), n, FLOAT) / ops.full((), m, FLOAT)
            places = (ops.count((m,), FLOAT) + (op.alignment == "HalfPixel") / 2) * step
            indices = ops.clip(ops.cast(places, INT64), 0, n - 1)
        handle = w.node("Gather", handle, indices, axis=axis)
    return handle
