"""Scan over an axis of a fixed length, unrolled. Its steps share the body's weights."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.serialization.building.operators.movement import concat, unsqueezed
from layerbook.serialization.building.operators.slicing import gather
from layerbook.serialization.building.values import FIX_SIZE, axis_in, is_fixed
from layerbook.serialization.onnx.reading.graphs import Node, ordered

if TYPE_CHECKING:
    from layerbook.serialization.onnx.reading.walk import Walk

_MOST_STEPS = 256


def unrolled(walk: "Walk", node: Node) -> list[Any] | None:
    """The outputs of a Scan, or None after a problem."""
    proto, builder = node.proto, walk.builder
    if builder.opset < 9:
        raise FormatError("it is supported from opset 9 on; export the model again with that")
    if any(walk.values.get(name, True) is None for name in node.takes()):
        return None
    given = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    inputs, body = [*map(walk.tensor, proto.input)], given["body"]
    kept = len(inputs) - given["num_scan_inputs"]
    if "body" not in node.graphs or not 0 <= kept < len(inputs) or len(body.output) < kept:
        raise FormatError("it needs an input to scan, and a body that gives each state")
    states, sequences = inputs[:kept], inputs[kept:]

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        """An axis, and whether it is gone through backwards, for each scanned input or output."""
        lists = (given.get(f"scan_{side}_{what}", [0] * count) for what in ("axes", "directions"))
        return [(axis, back) for axis, back, _ in zip(*lists, range(count), strict=True)]

    reading = [*zip(sequences, settings("input", len(sequences)))]
    count, *others = (x.shape[axis_in(x.ndim, axis)] for x, (axis, _) in reading)
    if not is_fixed(count) or not 1 <= count <= _MOST_STEPS:
        raise FormatError(f"it is supported for 1 to {_MOST_STEPS} steps, not {count}; {FIX_SIZE}")
    if not all(dims.expect_equal(n, count) for n in others):
        raise FormatError(f"its inputs have lengths {[count, *others]}, which must be equal")
    steps = []
    for step in range(count):
        elements = [
            gather(builder, x, np.array(count - 1 - step if back else step), axis=axis)
            for x, (axis, back) in reading
        ]
        outputs = _through_a_copy(walk, body, [*states, *elements])
        if any(y is None for y in outputs):
            return None
        states = outputs[:kept]
        steps.append(outputs[kept:])
    stacks = []
    for parts, (axis, back) in zip(zip(*steps), settings("output", len(steps[0]))):
        slices = [unsqueezed(builder, y, [axis]) for y in (parts[::-1] if back else parts)]
        stacks.append(concat(builder, *slices, axis=axis))
    return walk.padded(proto, [*states, *stacks])


def _through_a_copy(walk: "Walk", body: onnx.GraphProto, inputs: list[Any]) -> list[Any]:
    """Each step needs tensors with names of their own, since a walk knows constants by name."""
    copy = onnx.GraphProto(node=body.node, input=body.input, output=body.output)
    walk.file.names.make_unique(copy)
    walk.provenance.add(copy)
    walk.values.update(zip((each.name for each in copy.input), inputs, strict=True))
    return walk.through(ordered(copy))
