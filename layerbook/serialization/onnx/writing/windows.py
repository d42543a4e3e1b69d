"""Strided windows as ONNX's attributes, or as slices where no attribute describes them."""

from collections.abc import Sequence
from typing import Any

from layerbook.dims import Length, known_equal, maximum, same_shape
from layerbook.ops.graph import Value
from layerbook.ops.unfolding import Unfold
from layerbook.ops.windows import Sliding, split
from layerbook.serialization.building.vocabulary import SAME
from layerbook.serialization.onnx.writing.lengths import is_symbolic, settled
from layerbook.serialization.onnx.writing.padding import flat, padded
from layerbook.serialization.onnx.writing.writer import Writer, writes


def geometry(windows: Sequence[Sliding]) -> dict[str, Any]:
    dilations = [axis.dilation for axis in windows]
    return {
        "kernel_shape": [int(axis.size) for axis in windows],
        "strides": [int(axis.stride) for axis in windows],
        "dilations": dilations if max(dilations) > 1 else None,
    }


def _overhang(axis: Sliding) -> Length:
    """How far the windows reach past both ends of the axis together."""
    return (axis.count - 1) * axis.stride + axis.span - axis.length


def margins(axis: Sliding) -> tuple[Length, Length]:
    """The padding with which as many windows as fit entirely are exactly these windows."""
    in_ceil_mode = axis.after + axis.stride - 1
    for after in axis.after, in_ceil_mode, axis.span - 1:
        fitting = (axis.length + axis.before + after - axis.span) // axis.stride + 1
        if known_equal(fitting, axis.count):
            return settled(axis.before), settled(after)
    return settled(axis.before), settled(_overhang(axis) - axis.before)


def is_ceil(axis: Sliding) -> bool:
    """Whether the last window may overhang the padding."""
    return not known_equal(margins(axis)[1], axis.after)


def padding_attribute(windows: Sequence[Sliding]) -> dict[str, Any] | None:
    """The attribute that gives these windows, if there is one that runtimes agree on."""
    pads = flat([margins(axis) for axis in windows])
    if not is_symbolic(pads):
        return {"pads": pads}
    for side, word in SAME.items():
        if all(_is_same_padded(axis, side) for axis in windows):
            return {"auto_pad": word}
    return None


def _is_same_padded(axis: Sliding, side: str) -> bool:
    wanted = -(-axis.length // axis.stride), *split(maximum(_overhang(axis), 0), side)
    is_plain = axis.dilation == 1 and axis.size >= axis.stride
    return is_plain and same_shape((axis.count, axis.before, axis.after), wanted)


def taps(w: Writer, handle: str, axis: int, windows: Sliding) -> list[str]:
    """For each element of the window, what it meets along an axis that has its margins."""
    span = int(windows.span)
    if span == windows.stride == 1:
        return [handle]
    starts = range(0, span, windows.dilation)
    return [w.sliced(handle, {axis: (n, n + 1 - span or None, windows.stride)}) for n in starts]


@writes(Unfold)
def unfold(w: Writer, op: Unfold, y: Value, x: Value) -> str:
    handle = padded(w, w.handle(x), x.ndim, {op.axis: margins(op.windows)})
    column = w.node("Unsqueeze", handle, w.constant([op.axis + 1]))
    return w.node("Concat", *taps(w, column, op.axis, op.windows), axis=op.axis + 1)
