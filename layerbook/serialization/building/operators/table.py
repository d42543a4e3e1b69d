"""The table of operators, by their names in ONNX.

An operator is a function of the builder, the node's inputs and, by keyword, its attributes. So its
signature says what is supported: any other attribute is reported, as is a word outside a Literal.
An input that is annotated as an Array must be a constant, one that is Static may also follow from
free lengths, and one that is a Variable is made the output of a layer. An attribute that is a
DType is given in a file as ONNX's number for that type.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Operator = TypeVar("Operator", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def with_attributes_of(other: Callable[..., Any]) -> Callable[[Operator], Operator]:
    """Says that an operator's **keywords are the attributes of another, to which it hands them."""

    def decorate(function: Any) -> Any:
        own, theirs = (inspect.signature(each).parameters.values() for each in (function, other))
        kept = [each for each in own if each.kind != each.VAR_KEYWORD]
        added = [each for each in theirs if each.kind == each.KEYWORD_ONLY]
        function.__signature__ = inspect.Signature([*kept, *added])
        return function

    return decorate


@dataclass
class Unsupported:
    """An optional output that no layer gives. It does no harm until it is used."""

    what: str
