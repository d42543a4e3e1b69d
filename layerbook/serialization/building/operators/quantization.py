"""Operators that quantise and dequantise. A pair of them becomes one layer that stays in floats."""

from typing import Any, Literal

import numpy as np

from layerbook import layers as L
from layerbook.errors import FormatError
from layerbook.layers.quantization import held_in
from layerbook.layers.records import differs
from layerbook.ops.graph import Array, DType
from layerbook.ops.types import BYTE, FLOAT
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.table import operator
from layerbook.serialization.building.values import Operand, Variable, maker, number
from layerbook.tensor import Tensor

# By ONNX's numbers for them. The 8-bit and 4-bit floats are not among them.
_INTEGER_TYPES = {
    2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 21: "uint4", 22: "int4",
    25: "uint2", 26: "int2",
}  # fmt: skip
_FLOAT_TYPES = {1: "float32", 10: "float16"}


def _unpacked(x: Operand) -> Operand:
    """A constant of fewer than 8 bits as bytes."""
    is_narrow = isinstance(x, np.ndarray) and x.dtype.name in ("int4", "uint4", "int2", "uint2")
    return np.asarray(x, held_in(x.dtype.name)) if is_narrow else x


def _numbers(values: Array) -> float | Tensor:
    if values.size != 1:
        return Tensor(values)
    return number(values) if values.dtype.kind == "f" else int(values.item())


def _layer(
    scale: Operand, zero_point: Operand | None, axis: int, block_size: int, **fields: Any
) -> tuple[L.QuantizationLayer, list[Operand]]:
    """A layer, and the inputs that it needs after its first."""
    zero_point = _unpacked(np.zeros((), BYTE) if zero_point is None else zero_point)
    inputs = [scale, zero_point]
    if isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray):
        if zero_point.size and (zero_point == zero_point.flat[0]).all():
            zero_point = np.asarray(zero_point.flat[0])
        fields |= {"scale": _numbers(scale), "zero_point": _numbers(zero_point)}
        inputs = []
    if any(n != 1 for each in (scale, zero_point) for n in each.shape):
        fields |= {"axis": axis, "block_size": block_size or None}
    return L.QuantizationLayer(**fields), inputs


def _applied(
    builder: Builder, layer: L.Layer, x: Operand, rest: list[Operand], dtype: DType
) -> Operand:
    if isinstance(x, np.ndarray) and not rest:  # as a rule it is a weight, and may be as large
        builder.allow(x.shape, "weights")
        return np.asarray(layer.compile("reference")(x.astype(FLOAT)), dtype)
    return builder.add(layer, *map(builder.variable, (x, *rest)), dtype=dtype)


@operator("QuantizeLinear")
def quantize(
    builder: Builder,
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,  # integers always do
) -> Operand:
    name = _INTEGER_TYPES.get(output_dtype or 2) if zero_point is None else zero_point.dtype.name
    if name is None or name not in _INTEGER_TYPES.values():
        raise FormatError("it is supported only for integers of 2, 4, 8, 16 or 32 bits")
    layer, rest = _layer(scale, zero_point, axis, block_size, mode="Quantize", dtype=name)
    return _applied(builder, layer, x, rest, held_in(name))


@operator("DynamicQuantizeLinear")
def quantize_dynamically(builder: Builder, x: Variable) -> list[Variable]:
    layer = L.QuantizationLayer(mode="DynamicQuantize")
    return builder.add_several(layer, x, dtypes=[BYTE, x.dtype, BYTE])


@operator("DequantizeLinear")
def dequantize(
    builder: Builder,
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Operand:
    dtype = np.dtype(_FLOAT_TYPES.get(output_dtype, scale.dtype))
    layer, rest = _layer(scale, zero_point, axis, block_size, mode="Dequantize")
    if isinstance(x, Variable):
        step = maker(x)
        if (both := _undoing(step, layer, [x, *rest])) and step.inputs[0].dtype == dtype:
            return _added_once(builder, both, step)
    return _applied(builder, layer, _unpacked(x), rest, dtype)


def _undoing(step: Variable, last: L.QuantizationLayer, inputs: list[Operand]) -> L.Layer | None:
    """One layer for a step that quantises and the layer that dequantises its result."""
    first = step.layer
    if not isinstance(first, L.QuantizationLayer) or first.alpha != 1:
        return None
    if first.mode == "DynamicQuantize":
        positions = [x.position for x in inputs if isinstance(x, Variable) and x.inputs == (step,)]
        return first.replace(mode="DynamicFake") if positions == [0, 1, 2] else None
    if first.mode != "Quantize" or [*map(id, step.inputs[1:])] != [*map(id, inputs[1:])]:
        return None
    if any(
        differs(getattr(first, f), getattr(last, f)) for f in ("zero_point", "axis", "block_size")
    ):
        return None
    if not differs(first.scale, last.scale):
        return first.replace(mode="Fake")
    if isinstance(last.scale, Tensor):
        return None
    return first.replace(mode="Fake", output_scale=last.scale)


def _added_once(builder: Builder, layer: L.Layer, step: Variable) -> Variable:
    """A layer in the place of a step. Several nodes may dequantise the same integers."""
    for earlier in reversed(builder.variables):
        if earlier is step:
            break
        if earlier.inputs == step.inputs and earlier.layer == layer:
            return earlier
    y = builder.append(layer, step.inputs, step.inputs[0].dtype)
    # It goes beside the layer whose output it rounds, and not in the module of one that takes it.
    source = maker(step.inputs[0])
    path = "" if source.layer is None else source.name or source.module
    y.name, y.module = (f"{path}_quantized", path.rpartition(".")[0]) if path else ("", None)
    return y
