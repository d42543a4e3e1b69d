"""Noting which way a module's Python code goes at each free length, while it is exported.

PyTorch's own guards cannot serve for that. They take every free length to be 2 or more, so a
branch on a batch of 1 leaves no trace in them, and most are about strides, which mean nothing here.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_FROM_PYTHON = "bool_", "expect_true"  # what asks for a truth, unless PyTorch's C++ does
# Modules that only pass a question about lengths on.
_RELAYS = {
    __name__, "torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes",
    "torch._export.non_strict_utils",
}  # fmt: skip


class Branches:
    """The record of one export. The code is told that the conditions in `untrue` do not hold."""

    def __init__(self, untrue: Collection[Any] = ()) -> None:
        self.untrue = untrue
        self.conditions: dict[Any, None] = {}  # SymPy relations that the code relied on, in order
        self.comparisons: list[Any] = []  # each one that the code made, whatever the answer

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._noting_uses())
            stack.enter_context(_without_needless_guards())
            for name in "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__":
                stack.enter_context(self._noting_comparisons(name))
            yield

    def _noting_uses(self) -> Any:
        """Notes each use of a free length as a plain number, or of a comparison as a truth."""
        evaluate = SymNode.evaluate

        def noting(node: SymNode, *args: Any, **kwargs: Any) -> Any:
            asked = node.expr
            value = evaluate(node, *args, **kwargs)
            if asked.free_symbols and _is_in_forward():
                if not node.is_bool():
                    self.conditions[sympy.Eq(asked, value)] = None
                elif sys._getframe(2).f_code.co_name in _FROM_PYTHON and _is_modules_own():
                    self.conditions[asked if value else sympy.Not(asked)] = None
            return value

        return patch.object(SymNode, "evaluate", noting)

    def _noting_comparisons(self, name: str) -> Any:
        compare = getattr(torch.SymInt, name)

        def noting(a: Any, b: Any) -> Any:
            result = compare(a, b)
            if not (isinstance(result, torch.SymBool) and _is_modules_own() and _is_in_forward()):
                return result
            self.comparisons.append(asked := result.node.expr)
            if asked in self.untrue or sympy.Not(asked) in self.untrue:
                return asked not in self.untrue
            return result

        return patch.object(torch.SymInt, name, noting)


def _without_needless_guards() -> Any:
    """Answers questions about sizes from the example, unless they could fix or tie a symbol.

    Trying to prove each one is most of the time that an export takes, and can take minutes.
    """
    evaluate = ShapeEnv.evaluate_sym_node

    def quickly(shape_env: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any) -> Any:
        asked, answer = node.expr, node.hint
        is_equality = isinstance(asked, sympy.Eq if answer else sympy.Ne)
        if isinstance(answer, bool) and not (is_equality and all(map(_is_simple, asked.args))):
            return answer
        return evaluate(shape_env, node, *args, **kwargs)

    return patch.object(ShapeEnv, "evaluate_sym_node", quickly)


def _is_simple(size: Any) -> bool:
    """Whether a size has only sums and products of symbols, so that PyTorch may solve for one."""
    return bool(size.is_Atom or ((size.is_Add or size.is_Mul) and all(map(_is_simple, size.args))))


def _is_in_forward() -> bool:
    """Whether the caller is a module's code, and not the inside of an operator."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("__torch_dispatch__", "_call_impl"):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "_call_impl")


def _is_modules_own() -> bool:
    """False where PyTorch's machinery asks, which only chooses among ways to the same values."""
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")) in _RELAYS:
        frame = frame.f_back
    is_check = name == "torch.nn.functional" and frame.f_code.co_name.startswith("_verify_")
    return not (is_check or name.startswith(("torch._", "torch.fx.", "torch.utils.")))
