"""Lengths as text, such as "(T + 1) // 2". The text is parsed, and never run as Python."""

import ast
import keyword
import operator
import re
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

from layerbook.dims.algebra import Length, maximum, minimum, named, scaled
from layerbook.dims.facts import current, expect_at_least
from layerbook.errors import ShapeError

MOST_CHARACTERS = 4000  # of any expression
LONGEST = 400  # of one that is still worth showing
_DEEPEST = 256  # operations inside one another, since they are evaluated by recursion
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_NEEDS = "needs whole numbers and names of lengths, with + - * // % min() and max()"


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


@lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS or not text.isascii():
        raise ValueError(f"a length has up to {MOST_CHARACTERS} ASCII characters, got {text!r:.60}")
    try:
        root = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{_NEEDS}, got {text!r:.60}") from None
    level: list[ast.AST] = [root]
    for _ in range(_DEEPEST):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return root
    raise ValueError(f"a length may be nested {_DEEPEST} deep at most, got {text!r:.60}")


def evaluated(text: str, length_named: Callable[[str], Length] = named) -> Length:
    """The value of an expression. Raises a ValueError if the text is not one."""

    def value(node: ast.expr) -> Length:
        match node:
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return number
            case ast.Name(name):
                return length_named(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                a, b = value(left), value(right)
                if isinstance(symbol, ast.FloorDiv | ast.Mod) and not expect_at_least(b, 1):
                    raise ShapeError(f"the length {text} divides by {b}")
                return _OPERATORS[type(symbol)](a, b)
            case ast.Call(ast.Name("min" | "max" as kind), [_, _, *_] as arguments, []):
                return reduce(minimum if kind == "min" else maximum, map(value, arguments))
            case ast.Call(
                ast.Name("scaled" | "scaled32" as kind), [length, ast.Constant(float(scale))], []
            ) if 0 < scale < 2**31:
                return scaled(value(length), scale, kind == "scaled32")
        raise ValueError(f"{_NEEDS}, got {text!r:.60}")

    return value(_parsed(text))


def parts_of_condition(text: str) -> list[str]:
    """The two expressions of a condition such as "H % 32 == 0", with its sign between them."""
    if len(parts := re.split("(==|!=|<=|>=)", text)) != 3:
        raise ValueError(f"needs two expressions around ==, !=, <= or >=, got {text!r:.60}")
    return parts


def is_met(condition: str, length_named: Callable[[str], Length]) -> bool:
    """False if a condition never holds. Otherwise it is required from now on."""
    left, sign, right = parts_of_condition(condition)
    gap = evaluated(left, length_named) - evaluated(right, length_named)
    relation: Any = sign.replace("<", ">")
    return current().expect(-gap if sign == "<=" else gap, relation, lambda: condition)
