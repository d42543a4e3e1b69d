"""The walk that applies an operator to each of a graph's nodes, and collects the problems."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import fx
from torch.utils import _pytree as pytree

from layerbook import dims
from layerbook import layers as L
from layerbook.errors import FormatError, LayerbookError
from layerbook.serialization.building.operators.table import Unsupported
from layerbook.serialization.building.values import ShapeTensor, Variable
from layerbook.serialization.pytorch import mutation
from layerbook.serialization.pytorch.graphs import (
    SYMBOLIC,
    example_of,
    functional,
    module_of,
    writes,
)
from layerbook.serialization.pytorch.operators import creation, indexing, movement
from layerbook.serialization.pytorch.operators.table import (
    called,
    function_for,
    parameters_of,
    typed,
)
from layerbook.serialization.pytorch.sizes import Sizes, expression
from layerbook.serialization.pytorch.state import Parameter, State
from layerbook.serialization.pytorch.tensors import array_of, dtype_of

_UNKNOWN = "this operator is not supported; write that step with others, or do it outside the model"
_BY_DATA = "the size of its result depends on the data; do that step outside the model"
_RANDOM = "it draws random numbers in inference; pass them in as an input"


class Translation:
    """A flat graph, added to a builder. `problems` has the nodes that each one was met at."""

    def __init__(self, sizes: Sizes, state: State, inputs: dict[fx.Node, Any]) -> None:
        self.builder, self.sizes, self.state = sizes.builder, sizes, state
        # Each node's result so far, or None after a problem, so that it is reported once.
        self.values = dict(inputs)
        self._stale: set[fx.Node] = set()  # views of a tensor that has since been written to
        self._problems: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)

    def problems(self) -> list[str]:
        """One line for each operator and reason."""
        lines = []
        for (name, reason), (first, *others) in self._problems.items():
            place = module_of(first) or "the top module"
            count = f"{len(others) + 1} uses, the first" if others else "1 use,"
            lines.append(f"{name} ({count} in {place}): {reason}")
        return lines

    def walk(self, graph: fx.Graph, outputs: Sequence[fx.Node]) -> None:
        needed = _needed(graph, outputs)
        for node in graph.nodes:
            if node in needed and node.op == "call_function":
                self.values[node] = None
                with self._reporting(node):
                    self.values[node] = y = self._result(node)
                    if y is not None and writes(node.target) and mutation.is_same_tensor(node):
                        self._write(node, y, outputs)

    @contextmanager
    def _reporting(self, node: fx.Node) -> Iterator[None]:
        try:
            yield
            return
        except ValidationError as error:
            reason = "; ".join(
                f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()
            )
        except LayerbookError as error:
            reason = str(error)
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            reason = f"it is not supported with these arguments: {error}"
        name = str(node.meta.get("part_of", node.target)).removesuffix(".default")
        self._problems[name, reason].append(node)

    def value(self, node: fx.Node) -> Any:
        if isinstance(size := node.meta.get("val"), SYMBOLIC) and not _depends_on_data(size):
            return self.sizes.value(size)
        if node in self._stale:
            self._stale.remove(node)
            base: Any = node.args[0]
            is_same = mutation.is_same_tensor(node)
            self.values[node] = self.value(base) if is_same else self._result(node)
        x = self.values[node]
        return self.state.as_data(x) if isinstance(x, Parameter) else x

    def _write(self, write: fx.Node, new: Any, outputs: Sequence[fx.Node]) -> None:
        """Gives a tensor new values, and so the one whose memory it shares."""
        node, changed = write, {write: new}
        while base := mutation.base_of(node):
            if (args := self._arguments(node)) is None:
                return
            function = function_for(functional(node.target))
            changed[base] = new = mutation.written_back(self.builder, node, function, new, *args[0])
            node = base
        if node.op == "placeholder" and self.state.holds(node):
            raise FormatError("it changes the module's own state; pass that in and out instead")
        for other in mutation.doubtful_bases(node):
            if other in outputs or any(user > write for user in other.users):
                raise FormatError(
                    f"it writes in place to the result of {node.target}, which is a view at some "
                    "sizes and a copy at others, and the original is read again; write to a clone"
                )
        self._stale |= self.values.keys() & mutation.views_of(node)
        self._stale -= changed.keys()
        self.values |= changed

    def _arguments(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]] | None:
        """By position and by keyword, with the defaults. None if one of them had a problem."""
        if any(self.value(each) is None for each in node.all_input_nodes):
            return None
        args, kwargs = _plain(fx.node.map_arg((node.args, node.kwargs), self.value))
        if isinstance(node.target, torch._ops.OpOverload):
            for each in node.target._schema.arguments[len(args) :]:
                given = kwargs.pop(each.name, each.default_value)
                if each.kwarg_only:
                    kwargs[each.name] = given
                else:
                    args.append(given)
        return args, kwargs

    def _result(self, node: fx.Node) -> Any:
        target, builder = functional(node.target), self.builder
        examples = pytree.tree_leaves(node.meta.get("val"))
        function = function_for(target)
        if isinstance(node.meta.get("val"), SYMBOLIC):
            return self._number(node)
        if any(map(_depends_on_data, examples)):
            if self._arguments(node) is not None:
                raise FormatError(_BY_DATA)
            return None
        if not function and torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise FormatError(_RANDOM)
        arguments = self._arguments(node)
        if arguments is None and not (function or target is operator.getitem):
            raise FormatError(_UNKNOWN)
        if arguments is None:
            return None
        args, kwargs = arguments
        if target is operator.getitem:
            return args[0][args[1]] if args[1] < len(args[0]) else Unsupported("its later outputs")
        leaves = pytree.tree_leaves(arguments)
        is_constant = not any(isinstance(x, _NOT_CONSTANT) for x in leaves)
        if is_constant and _is_worth_running(target, function):
            return _computed(target, node, args, kwargs)
        if not function:
            raise FormatError(_UNKNOWN)
        parameters = [
            x for x in map(self.values.get, node.all_input_nodes) if isinstance(x, Parameter)
        ]
        builder.module = self.state.home(node, parameters)
        with self.state.holding(parameters):
            results = self._applied(node, function, args, kwargs)
        finished = [self._finished(node, y, example) for y, example in zip(results, examples)]
        return finished[0] if isinstance(node.meta["val"], torch.Tensor) else finished

    def _number(self, node: fx.Node) -> Any:
        """A Python number that `item` takes from a tensor, or that is worked out from such."""
        if (arguments := self._arguments(node)) is None:
            return None
        if getattr(node.target, "_opname", "") in ("item", "_local_scalar_dense"):
            x = creation.detached(self.builder, movement.reshape(self.builder, arguments[0][0], []))
            self.sizes.define(node.meta["val"], x)
        return self.sizes.value(node.meta["val"])

    def _applied(self, node: fx.Node, function: Any, args: list[Any], kwargs: Any) -> list[Any]:
        taken, examples = parameters_of(function), pytree.tree_leaves(node.meta["val"])
        kwargs |= {"out": dtype_of(examples[0].dtype), "count": len(examples)}
        if writes(node.target) and kwargs["out"].kind == "f":  # it is worked out in the wider type
            floats = (x.dtype for x in args if getattr(x, "ndim", 0) and x.dtype.kind == "f")
            kwargs["out"] = np.result_type(kwargs["out"], *floats)
        for x in pytree.tree_leaves(args):
            if isinstance(x, Unsupported):
                raise FormatError(f"it uses {x.what}, which is not supported")
        self._settle_rank(node, function, args)
        kwargs = {name: value for name, value in kwargs.items() if name in taken}
        results = called(function, self.builder, *args, **kwargs)
        return results if isinstance(results, list) else [results]

    def _settle_rank(self, node: fx.Node, function: Any, args: list[Any]) -> None:
        """Some operators give other axes, or other parts, at other lengths. Those are refused."""
        if function is movement.squeeze:
            shape = example_of(node.args[0]).shape
            for axis in movement.squeezable(*args):
                is_one = getattr(getattr(shape[axis], "node", None), "hint", shape[axis]) == 1
                self.sizes.require(args[0].shape[axis] - 1, "==" if is_one else "!=")
        if function is indexing.as_strided:
            x = example_of(node.args[0])
            if (
                not x.is_contiguous()
                or x.storage_offset()
                or mutation.base_of(node.all_input_nodes[0])
            ):
                raise FormatError(
                    "its input is a view of another tensor; give it a contiguous clone"
                )
        if function in (movement.split, movement.chunk):
            length, count = args[0].shape[args[2]], len(node.meta["val"])
            size = args[1] if function is movement.split else -(-length // args[1])
            self.sizes.require(size * count - length, ">=")
            self.sizes.require(length - size * (count - 1) - (count > 1), ">=")

    def _finished(self, node: fx.Node, y: Any, example: torch.Tensor) -> Any:
        if isinstance(y, Unsupported):
            return y
        y = typed(self.builder, y, dtype_of(example.dtype))
        self.sizes.confirm(y.shape, example.shape)
        if isinstance(y, Variable) and isinstance(y.layer, L.ConstantLayer):
            return y.layer.value.array.astype(y.dtype, copy=False)
        return creation.detached(self.builder, y) if _ends_no_grad(node) else y


_NOT_CONSTANT = Variable, ShapeTensor, dims.Dim, Unsupported


def _ends_no_grad(node: fx.Node) -> bool:
    """Whether a result that was made under no_grad is used outside it."""
    users = [
        u
        for user in node.users
        for u in (user.users if user.target is operator.getitem else [user])
    ]
    is_inside = bool(users) and all(user.meta.get("no_grad") for user in users)
    return bool(node.meta.get("no_grad")) and not is_inside


def _needed(graph: fx.Graph, outputs: Sequence[fx.Node]) -> set[fx.Node]:
    """The tensors that the outputs, or any write, follow from. Sizes are worked out on demand."""
    needed = {*outputs, *(node for node in graph.nodes if writes(node.target))}
    for node in reversed(graph.nodes):
        size = node.meta.get("val")
        if isinstance(size, SYMBOLIC) and not _depends_on_data(size):
            needed.discard(node)
        elif node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _depends_on_data(example: Any) -> bool:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    symbols = (s for n in sizes if isinstance(n, SYMBOLIC) for s in expression(n).free_symbols)
    return any(symbol.name.startswith(("u", "zuf")) for symbol in symbols)


def _plain(argument: Any) -> Any:
    """With ordinary lists and dicts in the place of the graph's immutable ones."""
    if isinstance(argument, list | tuple):
        return [*map(_plain, argument)]
    return {k: _plain(v) for k, v in argument.items()} if isinstance(argument, dict) else argument


def _is_worth_running(target: Any, function: Callable[..., Any] | None) -> bool:
    """Whether to let PyTorch work out an operator on constants. Moving them needs no copy."""
    module = getattr(getattr(function, "func", function), "__module__", None)
    is_moving = module in (creation.__name__, movement.__name__) and function is not creation.arange
    return isinstance(target, torch._ops.OpOverload) and not is_moving


def _computed(target: Any, node: fx.Node, args: Any, kwargs: Any) -> Any:
    def in_torch(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return torch.tensor(x.copy())
        is_widened = isinstance(x, torch.dtype) and x == torch.bfloat16
        return (
            torch.device("cpu")
            if isinstance(x, torch.device)
            else torch.float32
            if is_widened
            else x
        )

    args, kwargs = pytree.tree_map(in_torch, (args, kwargs))
    try:
        results = target(*args, **kwargs)
    except RuntimeError as error:
        raise FormatError(str(error)) from error
    if writes(node.target):
        results = results.to(args[0].dtype)
    return pytree.tree_map_only(torch.Tensor, array_of, results)
