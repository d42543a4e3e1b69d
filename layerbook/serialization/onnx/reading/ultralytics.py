"""What the exporter of Ultralytics' YOLO models records in an ONNX file's metadata."""

import ast
from collections.abc import Mapping
from typing import Any

import onnx

_MOST_CHARACTERS = 2**20


def fields(held: Mapping[str, str], graph: onnx.GraphProto) -> dict[str, Any]:
    """The labels, the preprocessing that the library itself uses, and the task if we have it."""
    names = _literal(held.get("names"))
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not (isinstance(names, dict) and names and set(names) == set(range(len(names)))):
        return {}
    found: dict[str, Any] = {"labels": [str(names[i]) for i in range(len(names))]}
    image, output = (_lengths(ports[0]) if ports else [] for ports in (graph.input, graph.output))
    task = held.get("task", "detect")
    if len(image) != 4:
        return found
    if task == "detect":
        if not (mode := _mode(held, output, len(names))):
            return found
        found["task"] = {"class": "Detect", "mode": mode}
    size = image[2:] if all(image[2:]) else _literal(held.get("imgsz"))
    if image[1] in (0, 1, 3) and isinstance(size, list) and [*map(type, size)] == [int, int]:
        if task == "classify":
            found["preprocessing"] = {
                "resize": size[0] if size[0] == size[1] else size,
                "crop": size,
            }
        elif task in ("detect", "segment", "pose", "obb"):
            found["preprocessing"] = {"letterbox": size, "antialias": False}
    return found


def _mode(held: Mapping[str, str], output: list[int], classes: int) -> str | None:
    if len(output) != 3:
        return None
    settings = _literal(held.get("args"))
    if held.get("end2end") == "True" or (isinstance(settings, dict) and settings.get("nms")):
        return "Rows"
    if output[1] == 4 + classes or (not output[1] and "task" in held):
        return "YOLO"
    return "YOLOv5" if output[2] == 5 + classes else None


def _lengths(port: onnx.ValueInfoProto) -> list[int]:
    """A free length reads as 0."""
    return [each.dim_value for each in port.type.tensor_type.shape.dim]


def _literal(text: str | None) -> Any:
    """Values are spelt as in Python. They are parsed, and never run."""
    try:
        return ast.literal_eval(text) if text and len(text) <= _MOST_CHARACTERS else None
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None
