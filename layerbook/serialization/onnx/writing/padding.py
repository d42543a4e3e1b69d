"""Padding, with a number or with copies of the input."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerbook.dims import Length, known_at_least, known_equal, maximum, minimum
from layerbook.ops.elementwise import full
from layerbook.ops.graph import Value
from layerbook.ops.movement import concat, count, flip, section, with_length
from layerbook.ops.padding import Pad
from layerbook.ops.types import INT64
from layerbook.serialization.building.vocabulary import PADDINGS
from layerbook.serialization.onnx.writing.elementwise import in_type, working_type
from layerbook.serialization.onnx.writing.lengths import is_symbolic, settled
from layerbook.serialization.onnx.writing.writer import Writer, writes

Amounts = Mapping[int, Sequence[Length]]  # before and after, by axis


def flat(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    """ONNX lists all the amounts before, then all those after."""
    return [pair[side] for side in (0, 1) for pair in pairs]


def padded(w: Writer, handle: str, rank: int, amounts: Amounts, *fill: str, **mode: str) -> str:
    """A Pad node, if there is anything to pad."""
    # Pad could take just these axes, but ONNX Runtime then moves transposes past it wrongly.
    pads = flat([amounts.get(axis, (0, 0)) for axis in range(rank)])
    if all(known_equal(n, 0) for n in pads):
        return handle
    return w.node("Pad", handle, w.vector(pads), *fill, **mode)


@writes(Pad)
def pad(w: Writer, op: Pad, y: Value, x: Value) -> Value | str | None:
    amounts = {axis: [*map(settled, pair)] for axis, pair in zip(op.axes, op.amounts)}
    crops = {}
    for axis, pair in amounts.items():
        # ONNX crops before it pads, and we crop after. That matters for copies, and for a crop
        # that reaches past the input.
        left = minimum(x.shape[axis] + minimum(*pair), y.shape[axis])
        if op.mode != "Constant" or not known_at_least(left, 1):
            crops[axis] = [minimum(n, 0) for n in pair]
            amounts[axis] = [maximum(n, 0) for n in pair]
    if _has_operator(op, x, amounts):
        dtype = working_type(x.dtype, "Pad")
        fill = [w.constant(op.value, dtype)] if op.mode == "Constant" else []
        mode = {} if fill else {"mode": PADDINGS[op.mode]}
        handle = padded(w, in_type(w, x, dtype), x.ndim, amounts, *fill, **mode)
        handle = handle if dtype == x.dtype else w.cast(handle, x.dtype)
    elif not is_symbolic([x.shape[axis] for axis in op.axes]):
        return None
    elif op.mode == "Reflect" and op.repeat:
        handle = w.handle(x)
        for axis, (before, after) in amounts.items():
            n = x.shape[axis]
            front = _reflected(w, handle, axis, n, -before, before)
            back = _reflected(w, handle, axis, n, n, after)
            if front or back:
                handle = w.node("Concat", *front, handle, *back, axis=axis)
    else:
        for axis, (before, after) in amounts.items():
            head = [_border(op, x, axis, int(before), False)] if before else []
            tail = [_border(op, x, axis, int(after), True)] if after else []
            x = concat([*head, x, *tail], axis)
        handle = w.handle(x)
    for axis, (before, after) in crops.items():
        if not (known_equal(before, 0) and known_equal(after, 0)):
            stop = (after or None) if isinstance(after, int) else y.shape[axis] - before
            handle = w.sliced(handle, {axis: (-before, stop, 1)})
    return handle


def _has_operator(op: Pad, x: Value, amounts: Amounts) -> bool:
    """ONNX Runtime refuses a reflection that needs more than one copy of the input."""
    spare = [x.shape[axis] - 1 - n for axis, pair in amounts.items() for n in pair]
    fits = all(known_at_least(n, 0) for n in spare)
    return op.mode in PADDINGS and (fits or (op.repeat and op.mode != "Reflect"))


def _reflected(
    w: Writer, handle: str, axis: int, length: Length, start: Length, size: Length
) -> list[str]:
    """`size` elements from `start`, of an axis that is reflected without end. Nothing for 0."""
    if known_equal(size, 0):
        return []
    period = w.vector([maximum(2 * length - 2, 1)])
    phase = w.node("Mod", w.node("Add", count((size,), INT64), w.vector([start])), period)
    indices = w.node("Min", phase, w.node("Sub", period, phase))
    return [w.node("Gather", handle, indices, axis=axis)]


def _border(op: Pad, x: Value, axis: int, size: int, at_end: bool) -> Value:
    """What is added at one end of an axis of any length, even one that is shorter than that."""

    def first(many: int, *parts: Value) -> Value:
        return section(concat(parts, axis), axis, 0, many)

    # The strip runs outwards from that end of x. A reflection leaves out its first element.
    skipped = int(op.mode == "Reflect")
    needed, from_end = size + skipped, at_end != (op.mode == "Wrap")
    strip = section(x, axis, None, -needed - 1, -1) if from_end else first(needed, x)
    if op.repeat:  # Symmetric, as the other modes are written above
        for _ in range((size - 1).bit_length()):
            strip = first(size, strip, flip(strip, axis))
    else:
        shape = with_length(x.shape, axis, size)
        strip = first(size, section(strip, axis, skipped, None), full(shape, op.value, x.dtype))
    return strip if at_end else flip(strip, axis)
