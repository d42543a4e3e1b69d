"""Constants and shapes: the operators that make them, and constant folding."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.elementwise import broadcast_shapes
from layerbook.ops.graph import Array, DType
from layerbook.ops.types import BOOL, INT64
from layerbook.serialization import limits
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.lengths import Ratio, converted, symbolic
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import (
    FIX_SIZE,
    MOST_SYMBOLIC,
    Operand,
    ShapeTensor,
    Static,
    Variable,
    elements_of,
    integers,
    is_fixed,
    static,
)


def folded(builder: Builder, function: Callable[..., Any], *operands: Operand) -> Operand | None:
    """An elementwise NumPy function, computed now. None if it takes a layer to compute it."""
    values = [unbroadcast(x) for x in operands]
    known = [x for x in values if not isinstance(x, Variable)]
    if len(known) < len(values):
        return None
    if any(isinstance(x, ShapeTensor) for x in known):
        result = symbolic(function, *known)
    else:
        builder.allow(np.broadcast_shapes(*(x.shape for x in known)))
        result = builder.folded(function, *known)
    for x in operands:
        if result is not None and isinstance(x, Variable):
            result = broadcast(builder, result, x.shape)  # type: ignore[assignment]
    return result


def unbroadcast(x: Operand) -> Operand:
    """The constant that a variable is or repeats along free axes, if any, and else x."""
    if not isinstance(x, Variable) or not isinstance(x.layer, L.BroadcastLayer):
        return x
    source = x.inputs[0].layer
    return source.value.array if isinstance(source, L.ConstantLayer) else x


def stretched(array: Array, shape: Sequence[int]) -> Array:
    """A view that takes no memory."""
    limits.tensor_values("a constant", shape)
    return np.broadcast_to(array, tuple(shape))


def broadcast(builder: Builder, x: Operand, lengths: Sequence[Length]) -> Operand:
    """x and a shape broadcast together, by NumPy's rule."""
    if is_fixed(*x.shape, *lengths):
        shape = broadcast_shapes(x.shape, tuple(lengths))
        limits.tensor_values("its output", shape)
        if isinstance(x, np.ndarray) or (
            isinstance(x, ShapeTensor) and prod(shape) <= MOST_SYMBOLIC
        ):
            return builder.folded(lambda array: stretched(array, shape), x)
    own = (*[1] * len(lengths), *x.shape)[x.ndim :]
    new = [1 if dims.known_equal(n, m) else n for n, m in zip(lengths, own)]
    if len(new) <= x.ndim and all(dims.known_equal(n, 1) for n in new):
        return x
    if not all(map(builder.is_brief, new)) and (like := builder.alike(dict(enumerate(lengths)))):
        return builder.add(L.BroadcastLayer(), builder.variable(x), like, dtype=x.dtype)
    return builder.add(L.BroadcastLayer(shape=builder.field(new)), builder.variable(x))


@operator("Constant")
def constant(
    builder: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    for tensor in value, sparse_value:
        if tensor is not None:
            return tensor
    for given in value_float, value_floats:
        if given is not None:
            return np.array(given, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape")
def constant_of_shape(builder: Builder, shape: Static, *, value: Array | None = None) -> Operand:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return broadcast(builder, fill, integers(shape))


@operator("Range")
def steps(
    builder: Builder, start: Static, limit: Static, delta: Array, *, stash_type: int = 1
) -> Operand:
    if any(prod(x.shape) != 1 for x in (start, limit, delta)):
        raise FormatError("its inputs must be single numbers")
    first, stop, step = (elements_of(x).item() for x in (start, limit, delta))
    if isinstance(start, np.ndarray) and isinstance(limit, np.ndarray):
        count = max(int(np.ceil((stop - first) / step)), 0)
        builder.allow([count])
        return np.asarray(first + np.arange(count) * step, start.dtype)
    ratios = [Ratio.of(n, start.dtype) for n in (first, stop, step)]
    if not all(each.is_exact and each.bottom == 1 for each in ratios):
        raise FormatError(f"a range of a free length must be of whole numbers; {FIX_SIZE}")
    first, stop, step = builder.field([each.top for each in ratios])
    y = builder.append(L.RangeLayer(start=first, stop=stop, step=step), (), INT64)
    return builder.cast(y, start.dtype)


@operator("Shape")
def shape_of(builder: Builder, x: Operand, *, start: int = 0, end: int | None = None) -> Static:
    lengths = x.shape[start:end]
    return static(lengths, (len(lengths),), INT64)


@operator("Size")
def size_of(builder: Builder, x: Operand) -> Static:
    return static([prod(x.shape)], (), INT64)


@operator("Identity")
def identity(builder: Builder, x: Operand) -> Operand | None:
    # A copy, since this is how PyTorch stores weights that are separate but happen to be equal.
    return folded(builder, np.copy, x) if isinstance(x, np.ndarray) else x


@operator("Dropout")
def dropout(
    builder: Builder,
    x: Operand,
    share: Static | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    output_count: int = 1,
) -> list[Operand]:
    if (
        training is not None
        and training.any()
        and not (isinstance(share, np.ndarray) and share == 0)
    ):
        raise FormatError("training mode is not supported")
    has_mask = output_count > 1 and builder.opset >= 12  # before that, inference leaves it unfilled
    return [x, broadcast(builder, np.ones((), BOOL), x.shape)] if has_mask else [x]


def _converted(builder: Builder, x: Operand, dtype: DType) -> Operand:
    if x.dtype == dtype:
        return x
    y = folded(builder, converted, x, np.ones((), dtype))
    return builder.cast(builder.variable(x), dtype) if y is None else y


# `saturate` and `round_mode` are only for 8-bit floats, which are refused.
@operator("Cast")
def cast(
    builder: Builder, x: Operand, *, to: DType, saturate: int = 1, round_mode: str = ""
) -> Operand:
    return _converted(builder, x, to)


@operator("CastLike")
def cast_like(
    builder: Builder, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = ""
) -> Operand:
    return _converted(builder, x, like.dtype)
