"""Running torch.export so that its graph holds at as many sizes as can be proved."""

import builtins
import dataclasses
import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from layerbook.errors import FormatError
from layerbook.serialization.pytorch.branches import Branches
from layerbook.serialization.pytorch.examples import Example
from layerbook.serialization.pytorch.shape_rules import keeping_lengths_free

aten = torch.ops.aten


class Traced(NamedTuple):
    program: ExportedProgram
    conditions: list[Any]  # SymPy relations between lengths, under which the graph is the module


class _Export(NamedTuple):
    program: ExportedProgram
    branches: Branches

    def settled(self, relation: Any) -> Any:
        """Export may find a symbol to equal another, or a number, after code has compared it."""
        return shape_env_of(self.program).replace(relation)

    def equalities(self) -> int:
        """How many conditions single out a size other than 1."""
        conditions = self.branches.conditions
        return sum(isinstance(c, sympy.Eq | sympy.Ne) and c.rhs not in (0, 1) for c in conditions)


def traced(module: torch.nn.Module, example: Example) -> Traced:
    export = partial(_exported, module, example)
    first = export()
    if first.equalities():
        # Libraries leave out their short cuts for particular sizes if they see a tracer.
        with suppress(FormatError):
            if (general := export(as_jit=True)).equalities() < first.equalities():
                first, export = general, partial(export, as_jit=True)
    needless = _needless(export, first)
    kept = [each for each in first.branches.conditions if each not in needless]
    return Traced(first.program, kept)


def shape_env_of(program: ExportedProgram) -> Any:
    """PyTorch's record of a program's symbols, if it has any."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return getattr(torch._guards.detect_fake_mode(examples), "shape_env", None)


def _needless(export: Any, first: _Export) -> Collection[Any]:
    """The conditions that a length is not 1, where the module makes the same graph without them.

    That is so for code such as `length > 1 and is_causal`.
    """
    lengths = {
        condition: first.settled(condition.lhs)
        for condition in first.branches.conditions
        if isinstance(condition, sympy.Ne | sympy.StrictGreaterThan) and condition.rhs == 1
    }
    symbols = dict.fromkeys(n for n in lengths.values() if n.is_Symbol)
    apart = [{c: n for c, n in lengths.items() if n == symbol} for symbol in symbols]
    for chosen in filter(None, [lengths, *(each for each in apart if each != lengths)]):
        with suppress(FormatError):
            if _is_same(first, export(untrue=chosen), {*chosen.values()}):
                return chosen
    return ()


def _is_same(first: _Export, second: _Export, ones: set[Any]) -> bool:
    """Whether two exports do the same where these lengths are 1."""
    a, b = first.branches, second.branches
    constants = (each.program.constants.values() for each in (first, second))
    return (
        (len(ones) == 1 or a.comparisons == b.comparisons)  # or one may be 1 and another not
        and b.conditions.keys() <= a.conditions.keys() - b.untrue
        and _steps(first.program, ones) == _steps(second.program, ones)
        and all(map(torch.equal, *constants))
    )


def _steps(program: ExportedProgram, ones: set[Any]) -> list[str]:
    """What a program does where these lengths are 1, as text."""
    steps = []
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            args, kwargs = node.args, node.kwargs
            if node.target is aten.scaled_dot_product_attention.default:
                keys = args[1].meta["val"].shape[-2]
                if isinstance(keys, torch.SymInt) and keys.node.expr in ones:
                    # A single key is never hidden, so `is_causal` makes no difference.
                    args = (*args, *(None, 0.0)[len(args) - 3 :])[:5]
            steps.append(f"{node.name} = {node.target}{args}{kwargs}")
    return steps


def _exported(
    module: torch.nn.Module, example: Example, untrue: Collection[Any] = (), as_jit: bool = False
) -> _Export:
    branches = Branches(untrue)
    with ExitStack() as stack:
        stack.enter_context(_in_inference(module))
        stack.enter_context(branches.active())
        stack.enter_context(keeping_lengths_free())
        stack.enter_context(_with_free_len(module))
        stack.enter_context(module.register_forward_hook(lambda _, __, y: _plain(y)))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Export's ranges go unused, and it fails to work them out for arguments in **kwargs.
        stack.enter_context(patch("torch.export._trace._get_range_constraints", return_value={}))
        if as_jit:
            stack.enter_context(patch("torch.jit.is_tracing", lambda: True))
        try:
            return _Export(_program(module, example), branches)
        except Exception as error:  # the module's own code may raise anything
            reason = str(error).strip().partition("\n\n")[0][:1000]
            raise FormatError(
                f"torch.export cannot trace {type(module).__name__} on these inputs: "
                f"{type(error).__name__}: {reason}"
            ) from error


def _program(module: torch.nn.Module, example: Example) -> ExportedProgram:
    def export() -> ExportedProgram:
        args, kwargs, shapes = example.for_export()
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)

    try:
        with torch.enable_grad():  # or the module's own no_grad would leave no mark
            return export()
    except RuntimeError as error:
        if not re.search("in-?place", str(error)):
            raise
    with torch.no_grad():  # autograd forbids some writes that are fine in inference
        return export()


def _plain(output: Any) -> Any:
    """An output without the objects that torch.export refuses, such as a language model's cache."""

    def leaf(x: Any) -> Any:
        if dataclasses.is_dataclass(x):
            return {field.name: _plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
        if isinstance(x, Mapping):
            return _plain(dict(x))
        return x if isinstance(x, torch.Tensor | torch.SymInt | int | float) else None

    return pytree.tree_map(leaf, output)


@contextmanager
def _in_inference(module: torch.nn.Module) -> Iterator[None]:
    """Also turns off the fused kernels of PyTorch's transformers, which hide their modules."""
    modes = {each: each.training for each in module.modules()}
    was_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for each in modes:
            each.training = False
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        for each, mode in modes.items():
            each.training = mode


@contextmanager
def _with_free_len(module: torch.nn.Module) -> Iterator[None]:
    """Python's `len` must give a number, so `x.view(len(x), -1)` would fix the batch.

    It is hidden in the files that define the forward methods, as export itself hides `max`.
    """

    def free_len(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else builtins.len(x)

    forwards = {inspect.unwrap(type(each).forward) for each in module.modules()}
    with ExitStack() as stack:
        for names in (getattr(each, "__globals__", {}) for each in forwards):
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = free_len
                stack.callback(names.pop, "len")
        yield
