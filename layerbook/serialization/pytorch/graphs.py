"""An exported graph as one flat list of operators that the table has."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from layerbook.serialization.pytorch.operators.table import function_for

_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # where each has its body
_DEEPEST = 8  # decompositions inside one another, since two may be written in terms of each other
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(argument: Any) -> Any:
    """An argument with each node replaced by the fake tensor or the size that it gave."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that a node ran in."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]) if paths else ""


def writes(target: Any) -> bool:
    """Whether an operator changes its first argument in place."""
    arguments = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()
    return bool(arguments and arguments[0].is_write)


@cache
def functional(target: Any) -> Any:
    """The operator that returns what this one writes in place, or else this one."""
    if not writes(target):
        return target
    name = target._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    types = [str(each.type) for each in target._schema.arguments]
    for overload in packet.overloads() if packet else ():
        if [str(each.type) for each in getattr(packet, overload)._schema.arguments] == types:
            return getattr(packet, overload)
    return target


class FlatGraph:
    """A copy of a graph, with regions such as no_grad inlined and other operators decomposed.

    `guards` are what the decompositions assumed of free lengths.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        self.guards: list[Any] = []
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs = [self.graph.node_copy(node) for node in placeholders]
        self.outputs = self._inlined(module, self.inputs, {}, 0)

    def _inlined(self, module: Any, inputs: Sequence[Any], meta: dict[str, Any], depth: int) -> Any:
        """Copies a graph's nodes, each with this metadata, and returns its results."""
        given = iter(inputs)
        copies: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "placeholder":
                copies[node] = next(given)
            elif node.op == "get_attr":
                copies[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return args[0]
            elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                copies[node] = args[0][args[1]]
            elif (at := _REGIONS.get(node.target.__name__)) is not None:
                region = meta | ({"no_grad": not args[0]} if at == 1 else {})
                copies[node] = self._inlined(args[at], args[at + 1 :], region, depth)
            elif node.target is torch.ops.higher_order.cond:
                copies[node] = self._chosen(args, node.meta | meta, depth)
            else:
                copies[node] = self._call(node.target, args, kwargs, node.meta | meta, depth)

    def _chosen(self, args: Any, meta: dict[str, Any], depth: int) -> list[fx.Node]:
        """torch.cond, as a choice between the results of both its branches."""
        truth, *branches, operands = args
        results = (self._inlined(each, operands, _place(meta), depth) for each in branches)
        return [
            self._call(torch.ops.aten.where.self, (truth, a, b), {}, meta | {"val": y}, depth)
            for a, b, y in zip(*results, meta["val"])
        ]

    def _call(self, target: Any, args: Any, kwargs: Any, meta: dict[str, Any], depth: int) -> Any:
        plain = functional(target)
        is_unknown = isinstance(plain, torch._ops.OpOverload) and not function_for(plain)
        is_unknown &= not isinstance(meta.get("val"), SYMBOLIC)
        if is_unknown and depth < _DEEPEST and (body := self._decomposed(plain, args, kwargs)):
            nodes = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, fx.Node)]
            whole = {"part_of": meta.get("part_of", target)}
            result = self._inlined(body, nodes, _place(meta) | whole, depth + 1)
            if plain is target:
                return result
            target, args, kwargs = torch.ops.aten.copy_.default, (args[0], result), {}
        node = self.graph.call_function(target, args, kwargs)
        node.meta = meta
        return node

    def _decomposed(self, target: Any, args: Any, kwargs: Any) -> fx.GraphModule | None:
        """PyTorch's definition of an operator in others, traced for these arguments."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        examples = example_of([x for x in leaves if isinstance(x, fx.Node)])
        mode = torch._guards.detect_fake_mode(examples)
        if mode is None or mode.shape_env is None or not (define := _definition(target)):
            return None

        def call(*inputs: Any) -> Any:
            given = iter(inputs)
            filled = [next(given) if isinstance(x, fx.Node) else x for x in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            return define(*args, **kwargs)

        before = len(mode.shape_env.guards)
        try:
            with mode, torch.no_grad():
                inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
                body: fx.GraphModule = make_fx(call)(*inputs)
        except Exception:  # it does not cover these arguments, so the operator is refused
            return None
        if any(node.target is target for node in body.graph.nodes):
            return None
        body.graph.eliminate_dead_code()
        self.guards += [g.expr for g in mode.shape_env.guards[before:]]
        return body


def _place(meta: dict[str, Any]) -> dict[str, Any]:
    """What the nodes inside a node take over from it."""
    return {key: meta[key] for key in ("nn_module_stack", "no_grad") if key in meta}


@cache
def _definition(target: Any) -> Any:
    if target._can_decompose():
        return target.decompose
    return decomposition_table.get(target)
