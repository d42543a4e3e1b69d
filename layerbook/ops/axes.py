"""Following an axis of free length through ops, for the proofs in `batching` and `masking`."""

from layerbook.dims.algebra import Dim, Length, names_in
from layerbook.ops.attention import Attention
from layerbook.ops.cumulative import CumulativeSum
from layerbook.ops.elementwise import Elementwise
from layerbook.ops.graph import Op, Value
from layerbook.ops.indexing import Gather, Indexing, Lookup
from layerbook.ops.linear import Convolution, MatMul, TransposedConvolution
from layerbook.ops.movement import Concat, Slice, Transpose
from layerbook.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    LocalResponseNormalization,
    RMSNormalization,
)
from layerbook.ops.ordering import ArgMax, ArgSort
from layerbook.ops.padding import Pad
from layerbook.ops.pooling import ArgPool, ArgPoolInRegions, Pool
from layerbook.ops.recurrence import Outcome, Recurrence
from layerbook.ops.reduction import Detach, Reduce, Softmax
from layerbook.ops.resizing import Resize
from layerbook.ops.sampling import GridSample
from layerbook.ops.shuffling import PixelShuffle
from layerbook.ops.unfolding import Unfold
from layerbook.ops.updating import GatherPoints, ScatterElements


def same(a: Length, b: Length) -> bool:
    """Whether two lengths are the same expression, whatever else has been assumed of them."""
    return repr(a) == repr(b)


def mentions(thing: object, length: Length) -> bool:
    """Whether a free length occurs in another, a shape or an op's settings."""
    if isinstance(thing, Dim):
        return not names_in(thing).isdisjoint(names_in(length))
    parts = thing if isinstance(thing, tuple) else getattr(thing, "__dict__", {}).values()
    return any(mentions(part, length) for part in parts)


def result_axes(op: Op, y: Value, index: int) -> dict[int, int]:
    """The axes of an input whose positions the op treats apart, each with its axis in the result.

    An op that is not listed here has none.
    """
    rank = y.inputs[index].ndim
    from_end = {axis: axis + y.ndim - rank for axis in range(rank)}

    def all_but(*used: int) -> dict[int, int]:
        return {axis: new for axis, new in from_end.items() if axis not in used}

    match op:
        case Elementwise() | Detach():
            return from_end
        case Transpose():
            return {old: new for new, old in enumerate(op.axes)}
        case Slice() | Concat() | ArgMax() | CumulativeSum() | ScatterElements():
            return all_but(op.axis)
        case Attention():
            is_by_query = index not in (1, 2) and not op.causal
            return all_but(rank - 1) if is_by_query else all_but(rank - 2, rank - 1)
        case MatMul():
            return all_but(rank - 1 - index)
        case Pool() | ArgPool() | ArgPoolInRegions() | Resize():
            return {0: 0, 1: 1}
        case Gather() if index == 1:
            return from_end
        case Lookup() if index == 1:
            return {axis: axis for axis in range(rank)}
        case GridSample():
            return {0: 0}
        case ArgSort():
            return all_but(rank - 1)
        case GatherPoints() if index == 1:
            return {axis: axis for axis in range(rank - 1)}
        case GatherPoints():
            leading = {axis: axis for axis in range(op.batch_axes)}
            return leading | all_but(*range(op.batch_axes + y.inputs[1].shape[-1]))
        case Indexing():
            leading = {axis: axis for axis in range(op.leading)}
            return leading | all_but(*range(rank - op.trailing))
        case Recurrence():
            batch = {"x": 1, "hidden": 1, "cell": 1, "lengths": 0}.get(op.names[index])
            return {} if batch is None else {batch: 2}
        case Outcome():
            return {0 if index else 2: 1}
        case _ if index > 0:  # the other inputs of the ops below are weights
            return {}
        case Reduce() | Softmax() | LayerNormalization() | RMSNormalization() | Pad():
            return all_but(*op.axes)
        case BatchNormalization():
            return all_but(1)
        case Convolution() | TransposedConvolution() | LocalResponseNormalization():
            return {0: 0}
        case GroupNormalization() | PixelShuffle():
            return {0: 0}
        case Unfold():
            return {axis: axis + (axis > op.axis) for axis in range(rank) if axis != op.axis}
    return {}
