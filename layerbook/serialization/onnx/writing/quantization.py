"""Quantisation, as ONNX's operators where this opset has them: for bytes, and without blocks."""

from layerbook.dims import known_equal
from layerbook.ops.elementwise import broadcast
from layerbook.ops.graph import Value
from layerbook.ops.movement import reshape
from layerbook.ops.quantization import (
    DynamicScale,
    DynamicZeroPoint,
    Quantization,
    dequantize,
    quantize,
)
from layerbook.ops.types import FLOAT, limits
from layerbook.serialization.onnx.writing.writer import Writer, writes


@writes(DynamicScale)
def dynamic_scale(w: Writer, op: DynamicScale, y: Value, x: Value) -> str | None:
    if x.dtype != FLOAT:
        return None
    node = w.node("DynamicQuantizeLinear", x)
    w.nodes.output(node, 2)  # the operator needs all of its outputs
    return w.nodes.output(node, 1)


@writes(DynamicZeroPoint)
def dynamic_zero_point(
    w: Writer, op: DynamicZeroPoint, y: Value, x: Value, scale: Value
) -> str | None:
    outputs = _dynamic_outputs(w, x, scale)
    return outputs[2] if outputs else None


def _dynamic_outputs(w: Writer, x: Value, scale: Value) -> list[str]:
    """Those of the node that chose this scale for x, if one did."""
    is_own = isinstance(scale.op, DynamicScale) and scale.inputs[0] is x
    node = w.nodes.maker(w.handle(scale).rpartition(":")[0]) if is_own else None
    return node.outputs if node else []


@writes(Quantization)
def quantization(
    w: Writer, op: Quantization, y: Value, x: Value, scale: Value, zero_point: Value, *back: Value
) -> str | None:
    grid, dtype = (scale, zero_point), zero_point.dtype
    axes = {a for each in grid for a, n in enumerate(each.shape) if not known_equal(n, 1)}
    if scale.dtype != FLOAT or dtype.itemsize > 1 or len(axes) > 1:
        return None
    if x.dtype != dtype if op.body is dequantize else op.settings != limits(dtype):
        return None
    axis = axes.pop() if axes else None
    shape = () if axis is None else (x.shape[axis],)

    def node(kind: str, source: Value | str, step: Value) -> str:
        flat = (reshape(each, shape if each.ndim else ()) for each in (step, zero_point))
        return w.node(kind, source, *(broadcast(each, shape) for each in flat), axis=axis)

    if op.body is dequantize:
        integers: Value | str = x
    else:
        integers = next(iter(_dynamic_outputs(w, x, scale)), "") or node("QuantizeLinear", x, scale)
        if op.body is quantize:
            return w.handle(integers)
    # ONNX Runtime would quantise the float weights of a convolution or a product that takes its
    # input straight from a DequantizeLinear. A sum of one term hides that from it.
    return w.node("Sum", node("DequantizeLinear", integers, back[0] if back else scale))
