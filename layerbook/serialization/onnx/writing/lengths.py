"""Free lengths as Shape arithmetic, which the file works out as it runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from onnx import TensorProto, helper

from layerbook.dims import Dim, Facts, Length, known_at_least, named
from layerbook.dims.algebra import Atom, Monomial, lowest, substituted
from layerbook.ops.graph import DType, Op, Shape, Value
from layerbook.ops.types import DOUBLE, FLOAT

_BRIEF = 60  # characters; one slice can make an expression ten times as long


def is_symbolic(thing: object) -> bool:
    """Whether a free length occurs in a length, a shape or an op's settings."""
    if isinstance(thing, Dim):
        return True
    parts = thing if isinstance(thing, tuple | list) else getattr(thing, "__dict__", {}).values()
    return any(map(is_symbolic, parts))


def settled(length: Length) -> Length:
    """The length, simplified by all the constraints. It is a number if they leave it one value."""
    length = substituted(length, {})
    least = lowest(length)
    return int(least) if least == -lowest(-length) else length


@dataclass(frozen=True)
class Renamed(Op):
    """Its input, with other expressions for the same lengths."""

    shape: Shape

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return self.shape, inputs[0].dtype


class Measured(NamedTuple):
    """A new name, for 1 more than the excess of a tensor's length over the least that it can be."""

    name: str
    least: int
    tensor: Value
    axis: int


def with_brief_lengths(y: Value, renamed: dict[str, Measured]) -> Value:
    """y with a new name in place of each long expression, so that later ones stay short."""
    shape = list(y.shape)
    for axis, length in enumerate(y.shape):
        if len(text := repr(length)) > _BRIEF:
            least = int(max(lowest(length), 0))
            new = renamed.setdefault(text, Measured(f"L#{len(renamed)}", least, y, axis))
            shape[axis] = named(new.name) - 1 + new.least
    return y if repr(shape) == repr(list(y.shape)) else Renamed(tuple(shape))(y)


class Lengths:
    """Each length is an int64 vector of one element."""

    def __init__(
        self, node: Callable[..., str], constant: Callable[..., str], measured: Iterable[Measured]
    ) -> None:
        self._node, self._constant = node, constant
        self._measured = {each.name: each for each in measured}
        self._handles: dict[str, str] = {}  # by the text of a length

    def add_input(self, tensor: str, shape: Sequence[Length]) -> None:
        """Lengths are read off the inputs where possible, as a Shape node can prevent a fusion."""
        for axis, length in enumerate(shape):
            node = self._node("Shape", tensor, start=axis, end=axis + 1)
            self._handles.setdefault(repr(length), node)

    def vector(self, lengths: Sequence[Length]) -> str:
        lengths = [settled(length) for length in lengths]
        if not is_symbolic(lengths):
            return self._constant(lengths)
        parts = [self._length(length) for length in lengths]
        return self._node("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def _length(self, length: Length) -> str:
        if not isinstance(length, Dim):
            return self._constant([length])
        if (text := repr(length)) not in self._handles:
            self._handles[text] = self._polynomial(length)
        return self._handles[text]

    def _polynomial(self, length: Dim) -> str:
        (atoms, coefficient), *rest = sorted(
            length.terms.items(), key=lambda t: (t[1] < 0, not t[0])
        )
        if not rest and coefficient == 1 == len(atoms):
            return self._atom(atoms[0])
        total = self._term(atoms, coefficient)
        for atoms, coefficient in rest:
            term = self._term(atoms, abs(coefficient))
            total = self._node("Add" if coefficient > 0 else "Sub", total, term)
        return total

    def _term(self, atoms: Monomial, coefficient: int) -> str:
        factors: list[Length] = [Dim({(atom,): 1}) for atom in atoms]
        if coefficient != 1 or not atoms:
            factors.append(coefficient)
        return reduce(partial(self._node, "Mul"), map(self._length, factors))

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "name":  # a new one, since those of the inputs have their handles
            _, least, tensor, axis = self._measured[atom]
            length = self._node("Shape", tensor, start=axis, end=axis + 1)
            return length if least == 1 else self._node("Add", length, self._length(1 - least))
        node, (first, second) = self._node, atom.arguments
        a = self._length(first)
        if atom.kind in ("scaled", "scaled32"):
            dtype = FLOAT if atom.kind == "scaled32" else DOUBLE
            wide = node("Cast", a, to=helper.np_dtype_to_tensor_dtype(dtype))
            product = node("Mul", wide, self._constant([second], dtype))
            return node("Cast", node("Floor", product), to=TensorProto.INT64)
        b = self._length(second)
        if atom.kind != "//":
            return node(atom.kind.title(), a, b)
        # Div rounds towards 0. The sign is proved without the constraints, which a file lacks.
        with Facts().active():
            may_be_negative = not (known_at_least(first, 0) and known_at_least(second, 0))
        if may_be_negative:
            a = node("Sub", a, node("Mod", a, b))
        return node("Div", a, b)
