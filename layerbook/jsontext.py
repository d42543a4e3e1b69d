"""JSON text: reading it strictly, and writing it with one layer a line."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from layerbook.errors import FormatError

# JSON has no infinities, so they are written as these strings.
INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}


class _Object(dict[str, Any]):
    repeated: Sequence[str] = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = _Object(pairs)
    if len(found) < len(pairs):
        found.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]
    return found


def parse(text: str | bytes) -> tuple[Any, list[str]]:
    """The data in JSON text, and a problem for each key that an object repeats."""
    try:
        # orjson's reader would hide repeated keys and refuse byte-order marks and UTF-16.
        raw = text.encode() if isinstance(text, str) else text
        data = json.loads(raw, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise FormatError(f"{where}: not valid JSON: {error.msg}") from None
    except ValueError as error:
        raise FormatError(f"not JSON text: {error}") from None
    except RecursionError:
        raise FormatError("the JSON is nested too deeply") from None
    return data, list(_repeats(data))


def _repeats(data: Any) -> Iterator[str]:
    stack: list[tuple[tuple[int | str, ...], Any]] = [((), data)]
    while stack:
        place, item = stack.pop()
        for key in getattr(item, "repeated", ()):
            yield f"{json_path((*place, key))}: this key is given more than once"
        if isinstance(item, dict | list):
            parts = item.items() if isinstance(item, dict) else enumerate(item)
            stack += [((*place, k), part) for k, part in parts if isinstance(part, dict | list)]


def json_path(place: Sequence[int | str]) -> str:
    """For example `layers[2].stride`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return "".join(steps).removeprefix(".")


def render(document: dict[str, Any]) -> str:
    """Strict JSON. A network has a line for each top-level field, layer and link."""
    if not any(_spreads(key, value) for key, value in document.items()):
        return _inline(document, "") + "\n"
    fields = [_field(key, value, "  ") for key, value in document.items()]
    return _block("{}", fields, "") + "\n"


def _spreads(key: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(item, dict) for item in value)
    return key == "links" and isinstance(value, dict) and bool(value)


def _field(key: str, value: Any, indent: str) -> str:
    deeper = indent + "  "
    if not _spreads(key, value):
        text = _inline(value, indent)
    elif isinstance(value, dict):
        text = _block("{}", [_field(name, item, deeper) for name, item in value.items()], indent)
    else:
        text = _block("[]", [_inline(item, deeper) for item in value], indent)
    return f"{_inline(key, '')}: {text}"


def _block(brackets: str, lines: list[str], indent: str) -> str:
    body = ",\n".join(f"{indent}  {line}" for line in lines)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"


def _inline(value: Any, indent: str) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_field(key, item, indent) for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_inline(item, indent) for item in value) + "]"
    if isinstance(value, float) and math.isinf(value):
        value = "Infinity" if value > 0 else "-Infinity"
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return text.replace(",", ", ") if isinstance(value, np.ndarray) else text
