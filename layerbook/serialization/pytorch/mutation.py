"""Writes in place. One to a view changes the tensor that it is a view of, and all other views."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx

from layerbook import dims
from layerbook.errors import FormatError
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators.movement import reshaped
from layerbook.serialization.pytorch.graphs import example_of, writes
from layerbook.serialization.pytorch.operators import creation, indexing, movement

_RESHAPING = {
    movement.reshape, movement.reshape_as, movement.flatten, movement.unflatten, movement.squeeze,
    movement.unsqueeze, creation.same, creation.detached,
}  # fmt: skip
_SPLITTING = movement.split, movement.split_by, movement.chunk, movement.unbind
_COPYING_OR_NOT = "reshape", "reshape_as", "flatten", "contiguous"  # as the strides require
_DROPOUTS = "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"


def base_of(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result shares, if any."""
    target: Any = node.target
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):
        return None
    if target is operator.getitem:
        return source if base_of(source) else None
    if writes(target) or getattr(target, "_opname", "") in _DROPOUTS:
        return source
    if not getattr(target, "is_view", False):
        return None
    if target._opname not in (*_COPYING_OR_NOT, "to"):
        return source
    args, kwargs = example_of((node.args, node.kwargs))
    with args[0].fake_mode:
        return source if torch._C._is_alias_of(target(*args, **kwargs), args[0]) else None


def views_of(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that share this one's memory, each after the one that it is a view of."""
    for user in node.users:
        if base_of(user) is node:
            yield user
            yield from views_of(user)


def doubtful_bases(node: fx.Node) -> list[fx.Node]:
    """The nodes whose memory this copy would share if one of their free lengths were 1."""
    source: Any = node.args[0] if node.args else None
    if getattr(node.target, "_opname", "") not in _COPYING_OR_NOT:
        return []
    if not any(isinstance(n, torch.SymInt) for n in example_of(source).shape):
        return []
    while base := base_of(source):
        source = base
    return [source, *views_of(source)]


def is_same_tensor(node: fx.Node) -> bool:
    """Whether a view has just the values of its base."""
    target: Any = node.target
    is_write = writes(target) and torch.Tag.inplace_view not in target.tags
    return is_write or getattr(target, "_opname", "") in _DROPOUTS


def written_back(
    builder: Builder, node: fx.Node, function: Callable[..., Any] | None, new: Any, *args: Any
) -> Any:
    """The base of a view, once the view has new values. `args` are those that made the view."""
    base, *rest = args
    if node.target is operator.getitem:
        return [new if position == rest[0] else part for position, part in enumerate(base)]
    if is_same_tensor(node):
        return new
    if function in _RESHAPING or (
        dims.same_shape(base.shape, getattr(new, "shape", [-1]))
        and function in (movement.expand, movement.expand_as)
    ):
        return reshaped(builder, new, base.shape)
    if function is movement.transpose:
        return movement.transpose(builder, new, *rest)
    if function is movement.permute:
        return movement.permute(builder, new, np.argsort(np.mod(rest[0], base.ndim)).tolist())
    if function is movement.section:
        return movement.with_section(builder, base, new, *rest)
    if function is movement.narrow:
        return movement.with_section(builder, base, new, rest[0], rest[1], None, 1)
    if function is movement.select:
        return movement.with_selected(builder, base, new, *rest)
    if function is indexing.diagonal:
        return indexing.with_diagonal(builder, base, new, *rest)
    if function in _SPLITTING:
        join = movement.stack if function is movement.unbind else movement.concat
        return join(builder, new, rest[-1], out=base.dtype)
    raise FormatError(f"it writes in place to a view made by {node.target}; write to a clone")
