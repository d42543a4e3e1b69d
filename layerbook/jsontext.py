"""JSON text: reading it strictly, and writing it with one layer a line."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from layerbook.errors import FormatError

# JSON has no infinities, so they are written as these strings.
INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}

MOST_LAYERS = 200_000  # in a file, and as run: sharing lets a small file describe a vast network
DEEPEST = 64  # layers inside layers
_DEEPEST_JSON = 4 * DEEPEST  # lists and objects inside each other
_FEW_LINKS = 4
_TOO_DEEP = f"the JSON is nested more than {_DEEPEST_JSON} deep"
_HALF_PAIR = re.compile("[\ud800-\udfff]")  # JSON can spell one, but it is not text

# What people write where the reader stops, and what to tell them.
_HABITS = {
    r"//|/\*|#": "JSON has no comments",
    "['\u201c\u201d]": 'text goes in plain double quotes, "like this"',
    r"(None|True|False)\b": "Python's None, True and False are written null, true and false",
    r"\(": "a list goes in square brackets, [like this]",
    r"-?\.[0-9]": "a number needs a digit on each side of its point, as in 0.5",
    "```": "remove the lines of backticks around it",
}


class _Object(dict[str, Any]):
    repeated: Sequence[str] = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        found = _Object(found)
        found.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]
    return found


def parse(text: str | bytes) -> tuple[Any, list[str]]:
    """The data in JSON text, and a problem for each key that an object repeats."""
    if not isinstance(text, str | bytes | bytearray):
        raise FormatError(f"needs JSON text, got a {type(text).__name__}")
    try:
        # orjson's reader would hide repeated keys and refuse byte-order marks and UTF-16.
        raw = text.encode() if isinstance(text, str) else text
        data = json.loads(raw, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        where = _line_and_column(error.doc, error.pos)
        raise FormatError(f"{where}: not valid JSON: {_syntax_problem(error)}") from None
    except UnicodeError as error:
        raise FormatError(f"not JSON text in UTF-8 or UTF-16: {error}") from None
    except ValueError:
        raise FormatError("not valid JSON: a number has too many digits") from None
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None
    return data, check_structure(data)


def parse_unique(text: str | bytes) -> Any:
    """The data in JSON text, where a repeated key is an error at once."""
    data, repeats = parse(text)
    if repeats:
        raise FormatError(*repeats)
    return data


def _line_and_column(text: str, position: int) -> str:
    line, start = text.count("\n", 0, position) + 1, text.rfind("\n", 0, position)
    return f"line {line}, column {position - start}"


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not after or error.msg.startswith("Unterminated"):
        return "the text ends too soon, so it may be truncated" if before else "there is no text"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"remove the trailing comma at {_line_and_column(error.doc, len(before) - 1)}"
    if error.msg.startswith("Invalid \\"):
        return "a backslash in text is written twice; in a path, / will also do"
    for habit, advice in _HABITS.items():
        if re.match(habit, after):
            return advice
    if not before:
        return f"it should start with {{, but starts with {after[:20]!r}"
    if after[0].isalpha() and before.endswith(("{", "[", ",", ":")):
        return 'names and text go in double quotes, "like this"'
    return error.msg.removesuffix(" at")


def check_structure(data: Any) -> list[str]:
    """Refuse what is past the limits, or is not text, early. Gives the repeated keys."""
    repeats, layers = [], 0
    stack: list[tuple[tuple[int | str, ...], int, Any]] = [((), 0, data)]
    while stack:
        place, around, item = stack.pop()
        if len(place) > _DEEPEST_JSON:
            raise FormatError(_TOO_DEEP)
        if isinstance(item, str):
            if _HALF_PAIR.search(item):
                where = json_path(place).encode(errors="backslashreplace").decode()
                raise FormatError(f"{where}: {item!r:.40} has half of a UTF-16 surrogate pair")
        elif isinstance(item, list):
            if not {int, float}.issuperset(map(type, item)):  # the long lists hold only numbers
                stack += [((*place, i), around, v) for i, v in enumerate(item) if _needs_a_look(v)]
        elif isinstance(item, dict):
            if "class" in item:
                layers, around = layers + 1, around + 1
                if around > DEEPEST + 1:
                    raise FormatError(f"layers are nested more than {DEEPEST} deep")
                if layers > MOST_LAYERS:
                    raise FormatError(f"a model may have {MOST_LAYERS} layers at most")
            repeats += [json_path((*place, key)) for key in getattr(item, "repeated", ())]
            stack += [((*place, k), around, v) for k, v in item.items() if _needs_a_look(v)]
            stack += [((*place, key), around, key) for key in item if not key.isascii()]
    return [f"{path}: this key is given more than once" for path in reversed(repeats)]


def _needs_a_look(value: Any) -> bool:
    return not value.isascii() if isinstance(value, str) else isinstance(value, list | dict)


def json_path(place: Sequence[int | str]) -> str:
    """For example `layers[2].stride`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return "".join(steps).removeprefix(".")


def render(document: dict[str, Any]) -> str:
    """Strict JSON. A network has a line for each top-level field, layer and link.

    A model with a signature, as every imported one has, may have hundreds of layers. It is written
    densely: a few links or ports share a line, and an inner network ends on its last layer's.
    """
    dense = "signature" in document
    if not any(_spreads(key, value, dense) for key, value in document.items()):
        return inline(document, "", dense) + "\n"
    fields = [_field(key, value, "  ", dense) for key, value in document.items()]
    return _block("{}", fields, "") + "\n"


def _spreads(key: str, value: Any, dense: bool) -> bool:
    """Whether each item in a field gets a line."""
    if isinstance(value, list | tuple):
        records = [item for item in value if isinstance(item, dict)]
        return len(records) > dense or any("class" in item for item in records)
    return key == "links" and isinstance(value, dict) and len(value) > dense * _FEW_LINKS


def _field(key: str, value: Any, indent: str, dense: bool) -> str:
    deeper = indent + "  "
    if not _spreads(key, value, dense):
        text = inline(value, indent, dense)
    elif isinstance(value, dict):
        lines = [_field(name, item, deeper, dense) for name, item in value.items()]
        text = _block("{}", lines, indent)
    else:
        text = _block("[]", [inline(item, deeper, dense) for item in value], indent)
    return f"{inline(key)}: {text}"


def _block(brackets: str, lines: list[str], indent: str) -> str:
    body = ",\n".join(f"{indent}  {line}" for line in lines)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"


def inline(value: Any, indent: str = "", dense: bool = False) -> str:
    """A value on one line, but for any layers and links in it."""
    if isinstance(value, dict):
        fields = [_field(key, item, indent, dense) for key, item in value.items()]
        if dense and "class" in value:  # what takes one line goes on the first
            fields.sort(key=lambda text: "\n" in text)
            if fields[-1].endswith(closing := f"\n{indent}]"):
                fields[-1] = fields[-1].removesuffix(closing) + "]"
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(inline(item, indent, dense) for item in value) + "]"
    if isinstance(value, float) and math.isinf(value):
        value = "Infinity" if value > 0 else "-Infinity"
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    except orjson.JSONEncodeError as error:
        raise FormatError(f"{value!r:.60} cannot be written as JSON: {error}") from None
    return text.replace(",", ", ") if isinstance(value, np.ndarray) else text
