"""Recurrent layers, as LSTM, GRU and RNN nodes."""

from collections.abc import Sequence
from typing import Any

from layerbook.ops.graph import Value
from layerbook.ops.linear import matmul
from layerbook.ops.movement import concat, narrow, swap_last
from layerbook.ops.recurrence import Cell, Outcome, Recurrence
from layerbook.serialization.building.vocabulary import (
    CELL_ACTIVATIONS,
    DIRECTIONS,
    GATE_ORDERS,
    PEEPHOLE_ORDER,
)
from layerbook.serialization.onnx.writing.elementwise import require_float
from layerbook.serialization.onnx.writing.writer import Writer, writes


@writes(Recurrence)
def recurrence(w: Writer, op: Recurrence, y: Value, *inputs: Value) -> str:
    """Gives the handle of the node's first output, through which `outcome` finds the others."""
    cell, given = op.cell, op.named(inputs)
    require_float(w, y, cell.kind)
    if "weight_hr" in given:
        if "hidden" in given:
            raise w.refusal("its LSTM has no projection, and a first state cannot do without one")
        # The node's state is that before the projection, which `outcome` applies.
        given["weight_hh"] = matmul(given["weight_hh"], given["weight_hr"])

    def reordered(name: str, order: Sequence[int] = GATE_ORDERS[cell.kind]) -> Value:
        return concat([narrow(given[name], 1, i * cell.units, cell.units) for i in order], 1)

    operands = [
        given["x"],
        reordered("weight_ih"),
        reordered("weight_hh"),
        concat([reordered("bias_ih"), reordered("bias_hh")], 1) if "bias_ih" in given else "",
        given.get("lengths", ""),
        given.get("hidden", ""),
        given.get("cell", ""),
        reordered("peephole", PEEPHOLE_ORDER) if "peephole" in given else "",
    ]
    while isinstance(operands[-1], str) and not operands[-1]:
        operands.pop()
    return w.node(
        cell.kind,
        *operands,
        hidden_size=cell.units,
        direction=DIRECTIONS[op.direction],
        clip=cell.clip,
        input_forget=1 if cell.coupled else None,
        linear_before_reset=int(cell.reset_after) if cell.kind == "GRU" else None,
        **_activations(w, cell, y.shape[0]),
    )


def _activations(w: Writer, cell: Cell, directions: int) -> dict[str, Any]:
    used = {
        "LSTM": [cell.gate, cell.candidate, cell.output],
        "GRU": [cell.gate, cell.candidate],
        "RNN": [cell.candidate],
    }[cell.kind]
    if (cell.gate.name, cell.candidate.name, cell.output.name) == ("Sigmoid", "Tanh", "Tanh"):
        return {}
    attributes: dict[str, list[Any]] = {"activations": []}
    for function in used * directions:
        mode, numbers = function.name, function.settings
        if mode == "Identity":
            mode, numbers = "Linear", (1.0, 0.0)
        if mode not in CELL_ACTIVATIONS:
            raise w.refusal(f"its {cell.kind} has no activation {mode}")
        name, settings = CELL_ACTIVATIONS[mode]
        attributes["activations"].append(name)
        for setting, number in zip(settings.values(), numbers, strict=True):
            attributes.setdefault(f"activation_{setting.attribute}", []).append(float(number))
    return attributes


@writes(Outcome)
def outcome(w: Writer, op: Outcome, y: Value, states: Value, *lengths: Value) -> str:
    assert isinstance(states.op, Recurrence)
    handle = w.nodes.output(w.handle(states), ["sequence", "hidden", "cell"].index(op.part))
    projection = states.op.named(states.inputs).get("weight_hr")
    if projection is not None and op.part != "cell":
        handle = w.node("MatMul", handle, swap_last(projection))
    return w.node("Transpose", handle, perm=[0, 2, 1, 3]) if op.part == "sequence" else handle
