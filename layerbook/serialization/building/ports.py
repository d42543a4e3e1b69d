"""The signature of an imported model, and the names of its free lengths.

ONNX Runtime does not check that lengths with one name are equal, and files use that freedom: two
images of different sizes may both be [n, 3, h, w]. So every free length starts with a name of its
own, and gets the file's name back where the graph itself ties it to its namesake. First axes
get it back unless the graph gives them different parts to play, as a matrix of all pairs does.

The symbols of torch.export, such as s21, are different: it gives two lengths one symbol only where
the module needs them to be equal.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from layerbook import dims
from layerbook.dims.algebra import names_in, substituted
from layerbook.dims.parsing import is_name
from layerbook.layers import Port, Signature
from layerbook.layers.signature import BATCH, axis_letters, with_every_length_named
from layerbook.ops.types import DType
from layerbook.serialization.building.builder import Builder
from layerbook.serialization.building.patterns.positions import left_over
from layerbook.serialization.building.values import Unranked, Variable, is_fixed


class GraphInput(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # with the batch; a free length is its name, which may be empty


class InputNames:
    """A name for each free length of the inputs. With `trusted`, samples keep the file's names.

    `symbols` are those of torch.export, which are trusted too, and get plainer names.
    """

    def __init__(
        self, inputs: Sequence[GraphInput], trusted: bool, symbols: Container[str] = ()
    ) -> None:
        first_axes = [x.shape[0] for x in inputs if x.shape]
        is_batch_fixed = all(isinstance(n, int) for n in first_axes)
        self.batch: Any = first_axes[0] if first_axes and is_batch_fixed else None
        taken = {BATCH} if self.batch else set()
        stated = dict.fromkeys(n for x in inputs for n in x.shape if isinstance(n, str))
        own = {
            n: _unique(identifier(n), taken) for n in stated if identifier(n) and n not in symbols
        }
        for x in inputs:
            for n, letter in zip(x.shape, usual_names(x.shape, x.dtype)):
                if isinstance(n, str) and n in symbols and n not in own:
                    own[n] = _unique(letter, taken)
        self._namesakes: dict[str, str] = {}  # by name, the first that the file names alike
        self._batches: list[str] = []  # the names of first axes

        def name(axis: int, declared: Any) -> Any:
            if isinstance(declared, int):
                return declared
            if axis and declared not in own:
                return None  # it is named below, as any model's unnamed length is
            first = new = own.get(declared) or _unique(BATCH, taken)
            if first in self._namesakes and not ((trusted and axis) or declared in symbols):
                new = _unique(first, taken)
            self._namesakes[new] = first
            if axis == 0 and new not in self._batches:
                self._batches.append(new)
            return new

        shapes = [tuple(name(*each) for each in enumerate(x.shape)) for x in inputs]
        names = _unique_names((x.name for x in inputs), "input")
        self._inputs = list(zip(names, inputs, with_every_length_named(shapes)))

    def ports(self, equal: Mapping[Any, str]) -> list[Port]:
        """The inputs, with some lengths renamed to those that they equal."""
        return [_port(name, x, [equal.get(n, n) for n in shape]) for name, x, shape in self._inputs]

    def tied(self, builder: Builder) -> dict[str, str]:
        """The namesakes that are one length, judging by a translation that kept them apart."""
        equal: dict[str, str] = {}
        for each in builder.facts.constraints:
            difference = substituted(each.difference, {n: dims.named(m) for n, m in equal.items()})
            names = [n for n in self._namesakes if n in names_in(difference)]
            if each.relation == "==" and len(names) == 2:
                first, second = names
                met = dims.known_equal(substituted(difference, {second: dims.named(first)}), 0)
                if met and self._namesakes[first] == self._namesakes[second]:
                    equal = _merged(equal, second, first)
        # A mask that is indexed by the positions of other inputs is meant to have their lengths.
        presumed = self.presumed()
        for rest in (rest for y in builder.variables for rest in left_over(builder, y)):
            same = {n: presumed[n] for n in sorted(names_in(rest) & presumed.keys())}
            if dims.known_equal(substituted(rest, {n: dims.named(same[n]) for n in same}), 0):
                for old, new in same.items():
                    equal = _merged(equal, old, equal.get(new, new))
        together = [set().union(*map(names_in, x.shape)) for x in builder.variables]
        for name in self._batches:
            first = self._namesakes[name]
            is_open = first != name and first in self._batches and name not in equal
            if is_open and not any({first, name} <= names for names in together):
                equal = _merged(equal, name, first)
        return equal

    def presumed(self) -> dict[str, str]:
        """All namesakes, and all first axes, for a graph that cannot be read with them apart."""
        batches = dict.fromkeys(self._batches, next(iter(self._batches), ""))
        equal = {n: batches.get(m, m) for n, m in self._namesakes.items()}
        return {n: m for n, m in equal.items() if n != m}


def usual_names(shape: Sequence[Any], dtype: DType) -> str:
    """The customary letter for each axis of an input whose fixed lengths are ints."""
    is_text = len(shape) == 2 and dtype.kind != "f"
    if is_text or (len(shape) == 3 and isinstance(shape[2], int) and not isinstance(shape[1], int)):
        return "NTC"
    return axis_letters([n if isinstance(n, int) else None for n in shape])


def _merged(equal: dict[str, str], old: str, new: str) -> dict[str, str]:
    return {n: new if m == old else m for n, m in equal.items()} | {old: new}


def signature(builder: Builder, names: Sequence[str], outputs: Sequence[Variable]) -> Signature:
    def stated(axis: int, length: dims.Length) -> Any:
        # Built again, min(T, 512) becomes T if a later node has required that.
        length = substituted(length, {}) if axis else builder.as_declared(length)
        is_in_range = not is_fixed(length) or length < 2**31
        return builder.field(length) if builder.is_brief(length) and is_in_range else None

    with builder.facts.active():
        ports = [
            _port(
                name,
                y,
                None if isinstance(y, Unranked) else [stated(*n) for n in enumerate(y.shape)],
            )
            for name, y in zip(_unique_names(names, "output"), outputs)
        ]
    return Signature(
        inputs=(*builder.ports,),
        outputs=(*ports,),
        any_batch=bool(builder.batch),
        requires=(*builder.requires,),
    )


def _port(name: str, x: GraphInput | Variable, shape: list[Any] | None) -> Port:
    return Port.model_validate({"name": name, "dtype": x.dtype.name, "shape": shape})


def identifier(text: str) -> str:
    """A length's name as an expression can have it. Empty for one like "?", "-1" or "None"."""
    name = re.sub(r"\W+", "_", text[:40], flags=re.ASCII).strip("_")
    if not re.search("[A-Za-z]", name) or name.lower() in ("none", "null"):
        return ""
    return name if is_name(name) else f"_{name}"


def _unique(name: str, taken: set[str]) -> str:
    new = (
        name
        if name not in taken
        else next(n for i in count(2) if (n := f"{name}_{i}") not in taken)
    )
    taken.add(new)
    return new


def _unique_names(names: Iterable[str], default: str) -> list[str]:
    taken: set[str] = set()
    return [_unique(str(name) or default, taken) for name in names]
