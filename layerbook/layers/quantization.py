"""The layer that rounds floats to a few evenly spaced values, as quantised networks do."""

from math import isfinite
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import PlainValidator, model_validator

from layerbook import dims, ops
from layerbook.errors import ShapeError
from layerbook.layers.base import Layer, register
from layerbook.layers.fields import Axis, Count, Values
from layerbook.layers.lowering import Scope
from layerbook.layers.records import differs
from layerbook.ops import Value
from layerbook.ops.movement import axis_of, narrow, with_length
from layerbook.ops.quantization import (
    DynamicScale,
    DynamicZeroPoint,
    Quantization,
    dequantize,
    fake_quantize,
    quantize,
)
from layerbook.ops.types import DType, is_float
from layerbook.tensor import Tensor

QuantizedType: TypeAlias = Literal[
    "uint8", "int8", "uint16", "int16", "int32", "uint4", "int4", "uint2", "int2"
]


def _read_numbers(value: Any) -> float | Tensor:
    if type(value) is float and not isfinite(value):
        raise ValueError(f"needs a finite number, got {value}")
    if type(value) is int and abs(value) >= 2**63:
        raise ValueError("needs a number that fits 64 bits")
    return value if type(value) in (int, float) else Tensor.read(value)


Numbers: TypeAlias = Annotated[
    float | Tensor, PlainValidator(_read_numbers, json_schema_input_type=Values)
]


def _bits(name: str) -> int:
    return int(name.rpartition("t")[2])


def held_in(name: str) -> DType:
    """The type of an array of quantised values. Those of fewer than 8 bits take a byte each."""
    return np.dtype(name if _bits(name) >= 8 else f"{name[:-1]}8")


def quantized_range(name: str) -> tuple[int, int]:
    least = 0 if name.startswith("u") else -(2 ** (_bits(name) - 1))
    return least, least + 2 ** _bits(name) - 1


@register
class QuantizationLayer(Layer):
    """Goes between floats x and the integers q that stand for them: x = (q - zero_point) * scale.

    Quantize rounds to the nearest integer, with ties to even, and stops at the ends of `dtype`.
    Dequantize goes back. Fake does both, and passes gradients on wherever it did not stop at an
    end. These three may take the scale and the zero point as further inputs.

    The Dynamic modes choose both so that uint8 just spans 0 and the values of the whole batch, so
    a sample's output depends on the others. DynamicQuantize also gives them, as further outputs.
    """

    mode: Literal["Fake", "Quantize", "Dequantize", "DynamicFake", "DynamicQuantize"] = "Fake"
    dtype: QuantizedType = "uint8"
    """Integers of fewer than 8 bits are given as int8 or uint8."""
    scale: Numbers = 1.0
    """A number; one for each position along `axis`; or one for each block."""
    zero_point: Numbers = 0
    """The integer that stands for 0, in any of the same forms."""
    axis: Axis = 1
    block_size: Count | None = None
    """So many neighbours along `axis` share a scale. The scales then have all the input's axes."""
    output_scale: float | None = None
    """What Fake dequantises with, if not `scale`."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        static = "Fake", "Quantize", "Dequantize"
        fields = dict.fromkeys(("scale", "zero_point", "axis", "block_size"), static)
        self.only_in_modes(**fields, dtype=static[:2], output_scale=["Fake"])
        if self.mode != "Dequantize" and not _holds(self.dtype, self.zero_point):
            raise ValueError(f"zero_point needs whole numbers that {self.dtype} holds")
        return self

    def input_counts(self) -> range:
        is_given = differs(self.scale, 1) or differs(self.zero_point, 0)
        is_stated = self.mode.startswith("Dynamic") or is_given
        return range(1, 2) if is_stated else range(1, 4, 2)

    def keeps_integers(self) -> bool:
        return True

    def takes_as_is(self, position: int) -> bool:
        return True  # Half could hold neither a small scale nor a large integer

    def lower(self, scope: Scope, x: Value, *given: Value) -> Value | tuple[Value, ...]:
        if self.mode == "Dequantize":
            is_own = not is_float(x.dtype) and not given and x.dtype.kind != "b"
            dtype = x.dtype if is_own and _holds(x.dtype.name, self.zero_point) else scope.dtype
            return Quantization(dequantize)(x, *self._grid(scope, x, given, dtype))
        x = scope.operand(x) if is_float(x.dtype) else ops.cast(x, scope.dtype)
        if self.mode.startswith("Dynamic"):
            scale = DynamicScale()(x)
            zero_point = DynamicZeroPoint()(x, scale)
        else:
            scale, zero_point = self._grid(scope, x, given, held_in(self.dtype))
        ends = quantized_range(self.dtype)
        if self.mode.endswith("Fake"):
            back = scale if self.output_scale is None else ops.full((), self.output_scale, x.dtype)
            return Quantization(fake_quantize, ends)(x, scale, zero_point, back)
        y = Quantization(quantize, ends)(x, scale, zero_point)
        return y if self.mode == "Quantize" else (y, scale, zero_point)

    def _grid(self, scope: Scope, x: Value, given: tuple[Value, ...], dtype: DType) -> list[Value]:
        """The scale, and the zero point in this type, both shaped to broadcast with x."""
        grid = []
        for i, (field, own) in enumerate({"scale": scope.dtype, "zero_point": dtype}.items()):
            if isinstance(value := given[i] if given else getattr(self, field), Tensor):
                value = ops.constant(value.array)
            value = ops.cast(value, own) if isinstance(value, Value) else ops.full((), value, own)
            grid.append(self._spread(field, value, x))
        return grid

    def _spread(self, field: str, values: Value, x: Value) -> Value:
        if dims.known_equal(values.size, 1):
            return ops.reshape(values, ())
        axis, block = axis_of(x, self.axis), self.block_size
        length = x.shape[axis]
        shape = with_length(x.shape, axis, -(-length // block)) if block else (length,)
        if not dims.expect_same_shape(values.shape, shape):
            raise ShapeError(
                f"{field} has shape {values.shape}, but an input of shape {x.shape} needs {shape}"
            )
        if not block:
            return ops.along(values, axis, x.ndim)
        before, after, block = shape[: axis + 1], shape[axis + 1 :], dims.minimum(block, length)
        copies = ops.broadcast(ops.reshape(values, (*before, 1, *after)), (*before, block, *after))
        repeated = ops.reshape(copies, with_length(shape, axis, shape[axis] * block))
        return narrow(repeated, axis, 0, length)


def _holds(name: str, zero_point: float | Tensor) -> bool:
    (least, most), values = quantized_range(name), np.asarray(zero_point, np.float64)
    return bool(((values >= least) & (values <= most) & (values == np.floor(values))).all())
