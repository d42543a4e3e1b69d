"""A model's signature in words."""

from layerbook.layers import Layer
from layerbook.layers.batching import stated_batch
from layerbook.layers.shapes import inferred_signature
from layerbook.layers.signature import Port


def described(model: Layer, infer: bool = True) -> tuple[list[str], list[str]]:
    """The signature's inputs and outputs. With `infer`, outputs are as the graph proves them."""
    if (stated := model.signature) is None:
        return [], []
    inferred = inferred_signature(model).outputs if infer else ()
    made_for = stated_batch(model) if stated.any_batch else None
    remark = f", made for a batch of {made_for}" if made_for else ""
    inputs = [_text(port, "float") for port in model.input_ports() or stated.inputs]
    if inputs:
        inputs[0] += remark
    return inputs, [_text(port, "") for port in inferred or stated.outputs]


def _text(port: Port, default_type: str) -> str:
    lengths = ", ".join("?" if n is None else str(n) for n in port.shape or ())
    shape = "" if port.shape is None else f"({lengths})"
    details = f"{port.dtype or default_type} {shape}".strip()
    return f"{port.name}: {details}" if details else port.name
