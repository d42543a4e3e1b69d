"""The table of ATen's operators, and what their functions share.

A function takes the builder and then the operator's arguments, in its schema's order and with
defaults filled in. Of the keyword-only ones it gets those that it names, and `out` is the type of
the result. A tensor is an operand, which is made a variable if it is annotated as one. A parameter
is a variable too, so any operator can take one; `stored` gives its array to a layer that holds it.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from layerbook import layers as L
from layerbook.dims import Dim, Length
from layerbook.ops.graph import DType
from layerbook.ops.types import INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.constants import cast
from layerbook.serialization.building.operators.table import Operator
from layerbook.serialization.building.values import Operand, Static, Variable, static

ATEN: dict[str, Callable[..., Any]] = {}


def aten(names: str) -> Callable[[Operator], Operator]:
    """Registers a function under names such as "add", for all overloads, or "max.dim"."""

    def register(function: Operator) -> Operator:
        ATEN.update(dict.fromkeys(names.split(), function))
        return function

    return register


def function_for(target: Any) -> Callable[..., Any] | None:
    if not hasattr(target, "_schema") or any(each.is_out for each in target._schema.arguments):
        return None
    if target.namespace != "aten":
        return ATEN.get(target._schema.name)
    return ATEN.get(target.__name__) or ATEN.get(target._opname)


def typed(builder: Builder, x: Any, dtype: DType) -> Operand:
    """A tensor, a number or a length as an operand of some type."""
    if isinstance(x, bool | int | float):
        return np.array(x).astype(dtype)
    return cast(builder, static([x], (), INT64) if isinstance(x, Dim) else x, to=dtype)


def vector(lengths: Sequence[Length]) -> Static:
    return static(lengths, (len(lengths),), INT64)


def stored(builder: Builder, x: Any) -> Any:
    """A parameter's array, for a layer to hold as its weight. Any other operand stays as it is."""
    if isinstance(x, Variable) and isinstance(x.layer, L.ParameterLayer):
        (weight,) = x.layer.parameters().values()
        if builder.is_learnt(weight.array):
            return weight.array
    return x


@cache
def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def called(function: Callable[..., Any], builder: Builder, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator's function, with a variable for each operand that must be one."""
    slots = [*parameters_of(function).values()][1:]
    wanted = [slot.annotation is Variable for slot in slots if slot.kind != slot.KEYWORD_ONLY]
    wanted += wanted[-1:] * len(args)  # for a function that takes any number
    given = (builder.variable(x) if is_wanted else x for x, is_wanted in zip(args, wanted))
    return function(builder, *given, **kwargs)
