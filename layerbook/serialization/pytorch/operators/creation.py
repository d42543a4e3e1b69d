"""Operators that make tensors, copy them or change their type."""

from functools import partial
from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.dims import Length
from layerbook.errors import FormatError
from layerbook.ops.graph import DType
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import broadcast, steps
from layerbook.serialization.building.values import Operand, Variable
from layerbook.serialization.pytorch.operators.table import aten, typed


@aten("alias clone contiguous lift_fresh lift_fresh_copy positive resolve_conj resolve_neg")
@aten("to _to_copy type_as scalar_tensor requires_grad_")
def same(builder: Builder, x: Any, *_: Any, out: DType) -> Operand:
    return typed(builder, x, out)


@aten("detach")
def detached(builder: Builder, x: Operand) -> Operand:
    if isinstance(x, Variable) and x.dtype.kind == "f":
        return builder.add(L.DetachLayer(), x)
    return x


def _dropout(mode: Any, builder: Builder, x: Variable, ratio: float, training: bool) -> Operand:
    if training and ratio:
        raise FormatError("it drops values even in inference; pass it training=self.training")
    return builder.add(L.DropoutLayer(mode=mode, ratio=ratio), x) if 0 < ratio < 1 else x


aten("dropout")(partial(_dropout, "Element"))
aten("feature_dropout")(partial(_dropout, "Band"))


@aten("full")
def full(builder: Builder, shape: list[Length], value: Any = 0, *, out: DType) -> Operand:
    return broadcast(builder, typed(builder, value, out), shape)


@aten("full_like fill copy")
def full_like(builder: Builder, x: Operand, value: Any = 0, *_: Any, out: DType) -> Operand:
    value = typed(builder, value, out)
    return full(builder, list(x.shape), value, out=out)


@aten("new_full")
def new_full(
    builder: Builder, _: Operand, shape: list[Length], value: Any = 0, *, out: DType
) -> Operand:
    return full(builder, shape, value, out=out)


aten("zeros empty")(full)
aten("zeros_like empty_like zero")(full_like)
aten("new_zeros new_empty")(new_full)
aten("ones")(partial(full, value=1))
aten("ones_like")(partial(full_like, value=1))
aten("new_ones")(partial(new_full, value=1))


@aten("empty_strided empty_permuted")
def empty(builder: Builder, shape: list[Length], _: Any, *, out: DType) -> Operand:
    return full(builder, shape, out=out)


@aten("arange")
def arange(builder: Builder, *bounds: Any, out: DType) -> Operand:
    start, stop, step = (*bounds, 1)[:3] if bounds[1:] else (0, *bounds, 1)
    is_real = any(isinstance(n, float) or hasattr(n, "dtype") for n in (start, stop, step))
    ends: Any = [
        typed(builder, n, np.dtype(float if is_real else int)) for n in (start, stop, step)
    ]
    if any(isinstance(n, Variable) for n in ends) or not isinstance(ends[2], np.ndarray):
        raise FormatError("its step must be a constant, and its ends must follow from lengths")
    return typed(builder, steps(builder, *ends), out)
