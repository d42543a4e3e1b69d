"""The file's inputs and outputs: their names, types and shapes."""

from collections.abc import Sequence

import onnx
from onnx import helper

from layerbook.dims import Dim, Length, known_equal
from layerbook.layers import DAGNetwork, Layer
from layerbook.layers.signature import Port, numbered
from layerbook.ops.graph import Value
from layerbook.serialization.onnx.writing.lengths import settled
from layerbook.serialization.onnx.writing.lowering import stated_signature

# For the free lengths that no signature names.
_AXES = {3: ("batch", "bands", "length"), 4: ("batch", "bands", "height", "width")}


def stated_inputs(model: Layer, many: int) -> Sequence[Port]:
    names = model.inputs if isinstance(model, DAGNetwork) else numbered("input", many)
    return stated_signature(model, 0).inputs or [Port(name=name) for name in names]


def stated_outputs(model: Layer, many: int) -> Sequence[Port]:
    ports = stated_signature(model, -1).outputs
    return ports if len(ports) == many else [Port(name=name) for name in numbered("output", many)]


def declare(
    graph: onnx.GraphProto, inputs: dict[Value, Port], outputs: Sequence[tuple[Value, Port]]
) -> None:
    """A free length has its name in the signature, or else that of an input's equal length."""
    names: dict[str, Length] = {}
    for x, port in inputs.items():
        names |= {name: n for name, n in zip(port.shape or (), x.shape) if isinstance(name, str)}

    def name_of(length: Length) -> str | None:
        return next((name for name, n in names.items() if known_equal(n, length)), None)

    def declared(x: Value, port: Port) -> onnx.ValueInfoProto:
        stated = port.shape if port.shape and len(port.shape) == x.ndim else [None] * x.ndim
        shape = [
            n if isinstance(n, int) else name if isinstance(name, str) else name_of(n)
            for n, name in zip(map(settled, x.shape), stated)
        ]
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        return helper.make_tensor_value_info(port.name, element, shape)

    for x, port in inputs.items():
        words = _AXES.get(x.ndim, ("batch", "bands"))
        for axis, length in enumerate(x.shape):
            if isinstance(length, Dim) and not name_of(length):
                word = words[axis] if axis < len(words) else f"axis{axis}"
                names[f"{port.name}_{word}" if word in names else word] = length
    graph.input.extend(declared(*pair) for pair in inputs.items())
    graph.output.extend(declared(*pair) for pair in outputs)
