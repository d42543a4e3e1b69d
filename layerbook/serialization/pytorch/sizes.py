"""PyTorch's symbolic sizes as lengths, and its relations between them as conditions."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import count, permutations
from typing import Any

import numpy as np
import sympy
import torch

from layerbook import dims
from layerbook.dims import Length
from layerbook.dims.algebra import names_in, polynomial, terms_of
from layerbook.dims.facts import Relation
from layerbook.dims.solving import always_equal
from layerbook.errors import FormatError
from layerbook.layers import Port
from layerbook.layers.signature import with_every_length_named
from layerbook.ops.types import BOOL, DOUBLE, INT64
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.operators import OPERATORS
from layerbook.serialization.building.ports import identifier, usual_names
from layerbook.serialization.building.values import Operand, Variable, elements_of, static
from layerbook.serialization.pytorch.examples import Axes
from layerbook.serialization.pytorch.tensors import dtype_of

FIX_SIZE = "leave that length out of dynamic_shapes"
# SymPy's functions and PyTorch's additions to them, by their classes' names.
_WHOLE: dict[str, Callable[[Length, Length], Length]] = {
    "Add": operator.add, "Mul": operator.mul, "Max": dims.maximum, "Min": dims.minimum,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod,
}  # fmt: skip
_REAL = {
    "Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Abs": "Abs", "FloatTrueDiv": "Div",
    "IntTrueDiv": "Div", "Pow": "Pow", "FloatPow": "Pow", "PowByNatural": "Pow", "floor": "Floor",
    "FloorToInt": "Floor", "ceiling": "Ceil", "CeilToInt": "Ceil", "RoundToInt": "Round",
    "ToFloat": "Identity", "TruncToInt": "Identity", "Identity": "Identity",
    "OpaqueUnaryFn_sqrt": "Sqrt", "OpaqueUnaryFn_exp": "Exp", "OpaqueUnaryFn_log": "Log",
    "Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual", "And": "And", "Or": "Or",
    "Not": "Not",
}  # fmt: skip


def expression(size: Any) -> Any:
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if is_symbolic else sympy.sympify(size)


def ports_for(inputs: dict[str, torch.Tensor], free: Sequence[Axes]) -> list[Port]:
    """The inputs' ports. Lengths share a name if they are one Dim, or were found to be equal."""
    sizes = [[expression(n) for n in x.shape] for x in inputs.values()]
    names: dict[Any, str] = {}
    for shape, axes in zip(sizes, free):
        for axis, length in axes.items():
            if name := not hasattr(length, "root") and identifier(getattr(length, "__name__", "")):
                names.setdefault(shape[axis], name)
    for x, shape in zip(inputs.values(), sizes):
        letters = usual_names([int(n) if n.is_number else n for n in shape], dtype_of(x.dtype))
        if letters[1] == "T" and not shape[1].is_number:
            unused = (f"T{i if i > 1 else ''}" for i in count(1))
            names.setdefault(shape[1], next(n for n in unused if n not in names.values()))
        stated = tuple(int(n) if n.is_number else names.get(n) for n in shape)
        *_, own = with_every_length_named([tuple(names.values()), stated])
        names = {n: str(name) for n, name in zip(shape, own) if not n.is_number} | names
    return [
        Port.model_validate(
            {
                "name": name,
                "dtype": dtype_of(x.dtype).name,
                "shape": [names.get(n) or int(n) for n in shape],
            }
        )
        for (name, x), shape in zip(inputs.items(), sizes)
    ]


class Sizes:
    """Translates sizes, and collects the `conditions` that calls must meet."""

    def __init__(self, builder: Builder, inputs: Sequence[torch.Tensor]) -> None:
        self.builder = builder
        self.conditions: list[str] = []
        self._known: dict[Any, Any] = {}
        self._zeros: dict[str, bool] = {}
        self._examples: dict[Any, int] = {}
        axes = [
            (n, length)
            for x, ours in zip(inputs, builder.inputs)
            for n, length in zip(x.shape, ours.shape)
            if expression(n).free_symbols
        ]
        for n, length in sorted(axes, key=lambda pair: not expression(pair[0]).is_Symbol):
            self._bind(expression(n), length, n.node.hint)

    def _bind(self, size: Any, length: Length, example: int) -> None:
        """Learns a symbol from an input's length, which is a symbol or a multiple of one."""
        for symbol in size.free_symbols - self._known.keys():
            factor, offset = int(size.coeff(symbol)), int(size.subs(symbol, 0))
            self._known[symbol] = (length - offset) // factor
            self._examples[symbol] = example and (example - offset) // factor
        self.require(length - self.length(size), "==")

    def keep_to(self, free: Sequence[Axes]) -> None:
        """Requires what the Dims say: their ranges, and how they follow from one another."""
        roots: dict[str, Length] = {}
        stated = [
            (n, x.shape[a]) for x, axes in zip(self.builder.inputs, free) for a, n in axes.items()
        ]
        for dim, length in sorted(stated, key=lambda pair: hasattr(pair[0], "root")):
            if name := getattr(getattr(dim, "root", dim), "__name__", None):
                derive = getattr(dim, "fn", lambda n: n)
                root = roots.setdefault(name, (length - derive(0)) // (derive(1) - derive(0)))
                self.require(length - derive(root), "==")
            self.keep_within(length, dim.min, dim.max)

    def keep_within(self, length: Length, least: Any, most: Any) -> None:
        if least is not None and least > 2:  # PyTorch, too, lets 1 pass for a least length of 2
            self.require(length - int(least), ">=")
        if most is not None and most < 2**31:
            self.require(int(most) - length, ">=")

    def define(self, number: Any, value: Operand) -> None:
        """Gives a value to the symbol of a number that depends on the data."""
        self._known[expression(number)] = value

    def length(self, size: Any) -> Length:
        if isinstance(value := self.value(size), Variable):
            raise FormatError(f"it needs a length that no expression gives; {FIX_SIZE}")
        return value

    def value(self, size: Any) -> Any:
        """A whole size as a length if an expression gives it, and any other as an operand."""
        if (size := expression(size)) not in self._known:
            self._known[size] = self._worked_out(size)
        return self._known[size]

    def _worked_out(self, size: Any) -> Any:
        kind, is_whole = type(size).__name__, getattr(size, "is_integer", False)
        if not size.free_symbols:
            return (int if is_whole else float if size.is_number else bool)(size)
        if size.is_Symbol:
            raise FormatError("it needs a number that depends on the data")
        if kind == "Unequality":
            return OPERATORS["Not"](self.builder, self.value(sympy.Not(size)))
        parts = [self.value(each) for each in size.args]
        if all(isinstance(n, int | dims.Dim) for n in parts):
            if kind in _WHOLE:
                return reduce(_WHOLE[kind], parts)
            if kind in ("Pow", "PowByNatural") and size.args[1] in range(9):
                return reduce(operator.mul, [parts[0]] * parts[1], 1)
        if kind not in _REAL:
            raise FormatError(f"the size {size} is not supported; {FIX_SIZE}")
        function = partial(OPERATORS[_REAL[kind]], self.builder)
        operands = [self._real(each) for each in parts]
        y = reduce(function, operands) if operands[1:] else function(*operands)
        if not is_whole:
            return y
        y = OPERATORS["Cast"](self.builder, y, to=INT64)
        return y if isinstance(y, Variable) else elements_of(y).item()

    def _real(self, value: Any) -> Operand:
        x: Operand = value if hasattr(value, "dtype") else static([value], (), DOUBLE)
        return x if x.dtype == BOOL else OPERATORS["Cast"](self.builder, x, to=DOUBLE)

    def assume(self, relation: Any) -> None:
        """Requires a SymPy relation. One that has no expression fixes the lengths in it."""
        if not relation.free_symbols <= self._examples.keys():
            return  # it is about the data
        try:
            for difference, kind in list(self._differences(relation)):
                self.require(difference, kind)
        except FormatError:
            for symbol in relation.free_symbols:
                self.require(self._known[symbol] - self._examples[symbol], "==")

    def _differences(self, relation: Any) -> Iterator[tuple[Length, Relation]]:
        if isinstance(relation, sympy.And):
            for each in relation.args:
                yield from self._differences(each)
        elif relation.is_Relational and all(each.is_integer for each in relation.args):
            gap, sign = self.length(relation.lhs) - self.length(relation.rhs), relation.rel_op
            if sign in ("==", "!="):
                yield gap, sign
            else:
                yield (gap if ">" in sign else -gap) - ("=" not in sign), ">="
        elif isinstance(truth := self.value(relation), Variable):
            raise FormatError("no expression gives it")
        else:
            yield (
                elements_of(np.asarray(truth) if isinstance(truth, bool) else truth).item() - 1,
                ">=",
            )

    def require(self, difference: Length, relation: Relation) -> None:
        """Makes it a condition that a difference stands in a relation to 0, unless it is proved."""
        facts = self.builder.facts
        if relation != ">=" and dims.known_at_least(0, difference):
            difference = -difference
        if relation == "!=" and dims.known_at_least(difference, 0):
            difference, relation = difference - 1, ">="
        if facts.proved(difference, relation) or (relation == "==" and self._is_zero(difference)):
            return
        if relation == "==" and (bound := _as_bound(difference)) is not None:
            difference, relation = bound, ">="
        terms = terms_of(difference).items()
        above, below = (polynomial((m, c * s) for m, c in terms if c * s > 0) for s in (1, -1))
        text = f"{above} {relation} {below}"
        if not names_in(above):
            text = f"{below} {relation.replace('>', '<')} {above}"
        text = re.sub(r"^(\w+) == (\d+)\*\(\1//\2\)$", r"\1 % \2 == 0", text)
        if not facts.expect(difference, relation, lambda: text):
            raise FormatError(f"it needs {text}, which can never hold")
        if text not in self.conditions:
            self.conditions.append(text)

    def _is_zero(self, difference: Length) -> bool:
        """By a slower proof, for lengths that PyTorch merely writes in another way."""
        if (text := repr(difference)) not in self._zeros:
            self._zeros[text] = always_equal(difference, 0)
        return self._zeros[text]

    def confirm(self, shape: Sequence[Length], believed: Sequence[Any]) -> None:
        """Requires a tensor to have the shape that PyTorch went on with.

        It may have assumed something to get that, such as that a slice ends inside its axis.
        """
        for ours, theirs in zip(shape, believed, strict=True):
            if not isinstance(other := self.value(theirs), Variable):
                gap = ours - other
                if not any(name.startswith("_L") for name in names_in(gap)):
                    self.require(gap, "==")


def _as_bound(difference: Length) -> Length | None:
    """What must be at least 0 for a difference such as T - min(T, 512) to be 0."""
    for atoms in terms_of(difference):
        if len(atoms) == 1 and atoms[0].kind in ("min", "max"):
            extreme = polynomial([(atoms, 1)])
            for kept, other in permutations(atoms[0].arguments):
                if repr(difference) in (repr(kept - extreme), repr(extreme - kept)):
                    return other - kept if atoms[0].kind == "min" else kept - other
    return None
