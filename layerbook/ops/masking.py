"""Proving from a graph that zeros added to the end of a sequence do not change its answers.

Each value of the padded call holds the exact call's, followed by filler along its axes of that
length. Filler must never reach a real position. Attention must mask it or be causal, and a sum over
the sequence must add only zeros.

Both multiply filler by 0, which gives NaN if the filler is not finite. So the proof also requires
that such a NaN would reach an output, where the caller can see it.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple

from layerbook.dims import Length
from layerbook.ops.attention import Attention
from layerbook.ops.axes import mentions, result_axes, same
from layerbook.ops.cumulative import CumulativeSum
from layerbook.ops.elementwise import Broadcast, Cast, Elementwise, multiply
from layerbook.ops.graph import Value, ordered
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import Concat, Iota, Reshape, Slice, Transpose, View
from layerbook.ops.normalization import LayerNormalization, RMSNormalization
from layerbook.ops.reduction import Detach, Reduce, Softmax
from layerbook.ops.types import is_float

# Where one of these reads a NaN, its result is either NaN or what it would have been anyway.
_KEEP_NAN = (
    *(View, Broadcast, Concat, Detach, MatMul, Attention),
    *(Reduce, Softmax, LayerNormalization, RMSNormalization),
)
_KEEP_ZEROS = Cast, Broadcast, Reshape, Transpose


class _Filler(NamedTuple):
    zeros: frozenset[int] = frozenset()  # the axes along which it is 0
    may_be_nan: bool = False  # whether it may have turned any element, real or not, into NaN


def ignores_padding(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    length: Length,
    keeps_nan: Callable[[Value, int], bool],
) -> bool:
    """Whether the outputs of a padded call, cut to `length`, are the exact call's or hold NaN.

    `keeps_nan(y, i)` says whether the elementwise y is NaN where its input i is.
    """
    fillers = {x: _Filler(frozenset(padded_axes(x, length))) for x in inputs}
    for y in ordered(outputs, leaves=fillers):
        if y in fillers:
            continue
        if (filler := _filler(y, length, [fillers[x] for x in y.inputs])) is None:
            return False
        for i in (i for i, x in enumerate(y.inputs) if fillers[x].may_be_nan):
            is_kept = isinstance(y.op, _KEEP_NAN) or (
                isinstance(y.op, Elementwise) and is_float(y.dtype) and keeps_nan(y, i)
            )
            if not is_kept:
                return False
            filler = filler._replace(may_be_nan=True)
        fillers[y] = filler
    return True


def padded_axes(x: Value, length: Length) -> list[int]:
    return [axis for axis, n in enumerate(x.shape) if same(n, length)]


def _filler(y: Value, length: Length, given: list[_Filler]) -> _Filler | None:
    """What the op makes of its inputs' filler. None if that may reach a real position."""
    op, axes = y.op, padded_axes(y, length)
    if sum(mentions(n, length) for n in y.shape) != len(axes):
        return None
    if isinstance(op, Iota) or (isinstance(op, CumulativeSum) and not op.reverse):
        return _Filler()
    if isinstance(op, Attention):
        return _attended(y, op, length, given)
    if isinstance(op, Slice):  # counted from the start, so it takes the same positions
        return _Filler() if not mentions((op.start, op.step), length) and op.step > 0 else None
    if mentions(op, length) and not isinstance(op, Reshape | Broadcast):
        return None
    reached, zeros = set(), set()
    for i, (x, filler) in enumerate(zip(y.inputs, given)):
        own = padded_axes(x, length)
        moves = _reshaped(x, y, length) if isinstance(op, Reshape) else result_axes(op, y, i)
        summed = filler.zeros if isinstance(op, Reduce) and op.mode == "Sum" else ()
        if not all(moves[axis] in axes if axis in moves else axis in summed for axis in own):
            return None
        reached |= {moves[axis] for axis in own if axis in moves}
        zeros |= {moves[axis] for axis in filler.zeros if axis in moves}
    if reached != set(axes) and not isinstance(op, Broadcast):
        return None
    if op is multiply:
        return _Filler(frozenset(zeros), bool(zeros) and is_float(y.dtype))
    return _Filler(frozenset(zeros if isinstance(op, _KEEP_ZEROS) else ()))


def _reshaped(x: Value, y: Value, length: Length) -> dict[int, int]:
    """Where each padded axis of x is in y, if it is neither split nor merged."""
    pairs = zip(padded_axes(x, length), padded_axes(y, length))
    return {old: new for old, new in pairs if same(prod(x.shape[:old]), prod(y.shape[:new]))}


def _attended(y: Value, op: Attention, length: Length, given: list[_Filler]) -> _Filler | None:
    query, key, value = y.inputs[:3]
    if mentions((op, y.shape[:-2], key.shape[-1], value.shape[-1]), length):
        return None
    if not mentions(key.shape[-2], length):
        return _Filler()
    is_masked = op.masked and op.masked_score == -inf and y.ndim - 1 in given[3].zeros
    is_causal = op.causal and mentions(query.shape[-2], length)
    return _Filler(may_be_nan=True) if is_masked or is_causal else None
