"""The ops other than windows, as ONNX operators."""

import numpy as np
from onnx import helper

from layerbook.ops.elementwise import Broadcast, Cast, CompositeFunction, Function
from layerbook.ops.graph import DOUBLE, FLOAT, DType, Scalar
from layerbook.ops.linear import MatMul
from layerbook.ops.movement import Concat, Iota, Reshape, Slice, Transpose
from layerbook.ops.reduction import Detach, Reduce
from layerbook.serialization.onnx.probes import reshape_rule, the_same
from layerbook.serialization.onnx.vocabulary import REDUCTIONS
from layerbook.serialization.onnx.writing.writer import Length, NeedsFixedSize, Wire, Writer, writes

END = np.iinfo(np.int64).max
_FUNCTIONS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "maximum": "Max", "minimum": "Min", "at_least": "Max", "at_most": "Min", "negative": "Neg",
    "absolute": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos",
    "tanh": "Tanh", "erf": "Erf", "floor": "Floor", "sigmoid": "Sigmoid", "sign": "Sign",
}  # fmt: skip
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


def require_float(w: Writer, y: Wire, what: str) -> None:
    if y.dtype == DOUBLE:
        raise w.refusal(f"ONNX Runtime has no {what} in Double; give the layer precision Float")


def converted(w: Writer, x: Wire | Length | str, dtype: DType) -> str:
    return w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def sliced(
    w: Writer, x: Wire | str, axis: int, start: int | None, stop: int | None, step: int = 1
) -> str:
    """x[start:stop:step] along an axis."""
    first, last = (0, END) if step > 0 else (-1, -END)
    bounds = first if start is None else start, last if stop is None else stop, axis, step
    return w.node("Slice", x, *(w.constant([n]) for n in bounds))


@writes(Function, CompositeFunction)
def function(w: Writer, y: Wire, *inputs: Wire) -> str:
    name, x = y.op.name, inputs[0]
    if name == "add" and (biased := _with_bias(w, y, *inputs)):
        return biased
    if (name, _number(inputs[-1])) in (("add", 0), ("multiply", 1)):
        return w.name(x)
    if (name, _number(inputs[-1])) == ("at_least", 0):
        return w.node("Relu", x)
    if name == "add" and (negated := _negated(inputs[1])):
        return w.node("Sub", x, negated)
    if name == "erf":
        require_float(w, y, "Erf")
    if name in _FUNCTIONS:
        return w.node(_FUNCTIONS[name], *inputs)
    if name in _COMPARISONS:
        return converted(w, w.node(_COMPARISONS[name], *inputs), y.dtype)
    if name == "where":
        if getattr(x.op, "name", None) in _COMPARISONS and (cast := w.nodes.maker(x.name)):
            return w.node("Where", cast.inputs[0], *inputs[1:])
        return w.node("Where", w.node("Equal", x, w.constant(0, x.dtype)), inputs[2], inputs[1])
    if name == "expm1":
        return w.node("Sub", w.node("Exp", x), w.constant(1, x.dtype))
    if name == "log1p":
        return w.node("Log", w.node("Add", x, w.constant(1, x.dtype)))
    if not isinstance(y.op, CompositeFunction):
        if y.values[0].constant:  # which could have been worked out, were it not for its size
            raise NeedsFixedSize(w.where)
        raise w.refusal(f"it has no operator for {name}")
    return w.lowered([op.definition(*value.inputs) for op, value in zip(y.ops, y.values)])


def _number(x: Wire) -> float | None:
    return x.op.number if x.constant and isinstance(x.op, Scalar) else None


def _negated(x: Wire) -> Wire | None:
    is_product = getattr(x.op, "name", None) == "multiply"
    return x.inputs[0] if is_product and _number(x.inputs[1]) == -1 else None


def _with_bias(w: Writer, y: Wire, x: Wire, bias: Wire) -> str | None:
    """A convolution or a product of matrices again, now with its bias."""
    node = w.nodes.maker(x.name)
    if node is None or node.kind not in ("Conv", "ConvTranspose", "Gemm") or node.inputs[2:]:
        return None
    vector = bias.inputs[0] if isinstance(bias.op, Reshape) else bias
    along_bands = (1, x.fixed(1), *[1] * (x.ndim - 2))
    if not bias.constant or vector.ndim != 1 or bias.shapes[0] != along_bands:
        return None
    return w.node(node.kind, *node.inputs, vector, **node.attributes)


@writes(Cast)
def cast(w: Writer, y: Wire, x: Wire) -> str:
    return converted(w, x, y.dtype)


@writes(Detach)
def detach(w: Writer, y: Wire, x: Wire) -> str:
    return w.name(x)


@writes(Scalar)
def scalar(w: Writer, y: Wire) -> str:
    """One that differs between probes, such as the count of cells that a mean divides by."""
    return _as_scalar(w, w.length_of([op.number for op in y.ops]), y.dtype)


def _as_scalar(w: Writer, length: Length | int, dtype: DType) -> str:
    return converted(w, w.node("Squeeze", w.vector([length])), dtype)


@writes(Iota)
def count(w: Writer, y: Wire) -> str:
    stop = _as_scalar(w, w.length_of(y.lengths(0)), np.dtype(np.int64))
    return converted(w, w.node("Range", w.constant(0), stop, w.constant(1)), y.dtype)


@writes(Broadcast)
def broadcast(w: Writer, y: Wire, x: Wire) -> str:
    return w.node("Expand", x, w.vector([w.length_of(y.lengths(a), [x]) for a in range(y.ndim)]))


@writes(Reshape)
def reshape(w: Writer, y: Wire, x: Wire) -> str:
    if y.ndim == 2 and x.ndim > 2 and x.lengths(0) == y.lengths(0):
        return w.node("Flatten", x)
    rule = reshape_rule(x.shapes, y.shapes)
    if rule.count(-1) <= 1:
        return w.node("Reshape", x, w.constant(rule))
    target = [n if n >= 0 else w.length_of(y.lengths(axis), [x]) for axis, n in enumerate(rule)]
    return w.node("Reshape", x, w.vector(target))


@writes(Transpose)
def transpose(w: Writer, y: Wire, x: Wire) -> str:
    return w.node("Transpose", x, perm=w.agreed(y.ops).axes)


@writes(Slice)
def section(w: Writer, y: Wire, x: Wire) -> str:
    axis, step = w.agreed([(op.axis, op.positions.step) for op in y.ops])
    lengths = x.lengths(axis)

    def bound(places: list[int]) -> int | None:
        """Counted from the start if that serves every probe, and else from the end."""
        if the_same(places):
            return places[0] if places[0] >= 0 else None
        return w.agreed([place - n for place, n in zip(places, lengths)]) or None

    start, stop = (bound([getattr(op.positions, end) for op in y.ops]) for end in ("start", "stop"))
    return sliced(w, x, axis, start, stop, step)


@writes(Concat)
def concat(w: Writer, y: Wire, *parts: Wire) -> str:
    return w.node("Concat", *parts, axis=w.agreed(y.ops).axis)


@writes(MatMul)
def matmul(w: Writer, y: Wire, a: Wire, b: Wire) -> str:
    if a.ndim == b.ndim == 2 and b.constant and isinstance(b.op, Transpose):
        return w.node("Gemm", a, b.inputs[0], transB=1)
    return w.node("MatMul", a, b)


@writes(Reduce)
def reduce(w: Writer, y: Wire, x: Wire) -> str:
    op = w.agreed(y.ops)
    return reduced(w, x, op.mode, op.axes)


def reduced(w: Writer, x: Wire, mode: str, axes: tuple[int, ...]) -> str:
    if mode == "Avg" and x.dtype == FLOAT and (x.ndim, axes) in ((3, (2,)), (4, (2, 3))):
        return w.node("GlobalAveragePool", x)
    return w.node(REDUCTIONS[mode], x, w.constant(axes))
