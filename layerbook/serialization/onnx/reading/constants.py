"""Constants, and the arithmetic on shapes that exporters put before a Reshape."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from layerbook.errors import FormatError
from layerbook.layers import ActivationLayer
from layerbook.ops.graph import Array, DType
from layerbook.serialization import limits
from layerbook.serialization.onnx.reading.draft import (
    Draft,
    Flow,
    Known,
    Operand,
    Sized,
    shape_at,
    values_in,
)
from layerbook.serialization.onnx.reading.file import dtype_of
from layerbook.serialization.onnx.reading.nodes import Unusable, operator


def whole_numbers(values: Array | Sequence[int]) -> list[int]:
    """A tensor or an attribute that has a few numbers for each axis."""
    array = np.asarray(values)
    if array.size > 2 * limits.MOST_AXES or (array.size and array.dtype.kind not in "iu"):
        raise FormatError(f"needs a few whole numbers, got {array.size} of type {array.dtype}")
    return [int(n) for n in array.flat]


def elementwise(draft: Draft, function: Callable[..., Any], *operands: Known) -> Known:
    def checked(*arrays: Array) -> Any:
        draft.allow(np.broadcast_shapes(*(array.shape for array in arrays)))
        return function(*arrays)

    return draft.worked_out(checked, *operands)


def stretched(array: Array, shape: Sequence[int]) -> Array:
    """A view that takes no memory."""
    values_in(shape)
    return np.broadcast_to(array, tuple(shape))


@operator("Constant")
def constant(
    draft: Draft,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    if value is not None:
        return value
    for given in value_float, value_floats:
        if given is not None:
            return np.array(given, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape")
def constant_of_shape(draft: Draft, shape: Known, *, value: Array | None = None) -> Known:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return draft.worked_out(lambda lengths: stretched(fill, whole_numbers(lengths)), shape)


@operator("Range")
def steps(draft: Draft, start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Known:
    def numbers(first: Array, stop: Array, step: Array) -> Array:
        count = max(int(np.ceil((stop.item() - first.item()) / step.item())), 0)
        draft.allow([count])
        return np.asarray(first.item() + np.arange(count) * step.item(), first.dtype)

    return draft.worked_out(numbers, start, limit, delta)


@operator("CumSum")
def running_sum(
    draft: Draft, x: Known, axis: Array, *, exclusive: Literal[0] = 0, reverse: Literal[0] = 0
) -> Known:
    return elementwise(draft, lambda array: np.cumsum(array, axis.item(), array.dtype), x)


@operator("Shape", any_type=True)
def shape_of(draft: Draft, x: Operand, *, start: int = 0, end: int | None = None) -> Sized:
    return Sized({p: np.array(shape_at(x, p)[start:end], np.int64) for p in draft.probes})


@operator("Size", any_type=True)
def size_of(draft: Draft, x: Operand) -> Sized:
    return Sized({p: np.array(prod(shape_at(x, p)), np.int64) for p in draft.probes})


@operator("Identity", any_type=True)
def identity(draft: Draft, x: Operand) -> Operand:
    # This is how PyTorch stores weights that are separate but happen to be equal.
    return x if isinstance(x, Flow) else elementwise(draft, np.copy, x)


@operator("Dropout")
def dropout(
    draft: Draft,
    x: Operand,
    share: Known | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Operand | Unusable]:
    if (
        training is not None
        and training.any()
        and not (isinstance(share, np.ndarray) and share == 0)
    ):
        raise FormatError("training mode is not supported")
    return [x, Unusable("the mask of a Dropout")]


def _converted(draft: Draft, x: Operand, dtype: DType) -> Operand:
    if x.dtype == dtype:
        return x
    if not isinstance(x, Flow):
        return elementwise(draft, lambda array: array.astype(dtype), x)
    if dtype.kind != "f":
        raise FormatError(f"casts data to {dtype}, but layers give floats")
    return draft.add(ActivationLayer(mode="Identity"), x, dtype=dtype)


# `saturate` and `round_mode` are only for 8-bit floats, which `dtype_of` refuses.
@operator("Cast", any_type=True)
def cast(draft: Draft, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "") -> Operand:
    return _converted(draft, x, dtype_of(to, "its output"))


@operator("CastLike", any_type=True)
def cast_like(
    draft: Draft, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = ""
) -> Operand:
    return _converted(draft, x, like.dtype)


@operator("Mod")
def modulo(draft: Draft, a: Known, b: Known, *, fmod: int = 0) -> Known:
    return elementwise(draft, np.fmod if fmod else np.mod, a, b)


def _unary(function: np.ufunc, draft: Draft, x: Known) -> Known:
    return elementwise(draft, function, x)


def _binary(function: np.ufunc, draft: Draft, a: Known, b: Known) -> Known:
    return elementwise(draft, function, a, b)


operator("Floor")(functools.partial(_unary, np.floor))
operator("Ceil")(functools.partial(_unary, np.ceil))
operator("Round")(functools.partial(_unary, np.rint))
operator("Not")(functools.partial(_unary, np.logical_not))
operator("And")(functools.partial(_binary, np.logical_and))
operator("Or")(functools.partial(_binary, np.logical_or))
