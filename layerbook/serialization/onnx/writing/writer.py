"""Walks the op graphs of all probes in step, and writes each op once, for all sizes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

from layerbook.engines.reference import evaluate
from layerbook.errors import FormatError
from layerbook.layers import DAGNetwork, Layer
from layerbook.ops.graph import (
    Array,
    Composite,
    Constant,
    DType,
    Graph,
    Op,
    Scalar,
    Shape,
    Value,
    ordered,
)
from layerbook.ops.passes import expanded
from layerbook.serialization.onnx.probes import the_same
from layerbook.serialization.onnx.writing.lowering import TWINS, Lowering, Whole
from layerbook.serialization.onnx.writing.nodes import Node, Nodes, numbered

Rule = TypeVar("Rule", bound=Callable[..., str | None])
RULES: dict[type[Op], Callable[..., str | None]] = {}


class NeedsFixedSize(Exception):
    """No one run of nodes serves all the probes. Its text names the layer."""


def writes(*kinds: type[Op] | type[Layer]) -> Callable[[Rule], Rule]:
    """Registers `rule(writer, y, *inputs)`, which gives y's name. A layer's may give None."""

    def register(rule: Rule) -> Rule:
        for kind in kinds:
            if issubclass(kind, Layer):
                TWINS[kind] = rule
            else:
                RULES[kind] = rule
        return rule

    return register


@dataclass(eq=False)
class Wire:
    """One tensor of the file: a value in each probe's graph."""

    values: tuple[Value, ...]
    inputs: tuple["Wire", ...] = ()
    recipe: int | None = None  # equal for equal constants; None unless the same in every probe
    name: str | None = None

    @property
    def op(self) -> Any:
        return self.values[0].op

    @property
    def ops(self) -> list[Any]:
        return [value.op for value in self.values]

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    @property
    def ndim(self) -> int:
        return self.values[0].ndim

    @property
    def shapes(self) -> list[Shape]:
        return [value.shape for value in self.values]

    @property
    def constant(self) -> bool:
        return self.recipe is not None

    def lengths(self, axis: int) -> list[int]:
        return [shape[axis] for shape in self.shapes]

    def fixed(self, axis: int) -> int | None:
        return self.shapes[0][axis] if the_same(self.lengths(axis)) else None

    def array(self) -> Array:
        return evaluate(expanded(Graph((), self.values[:1])).outputs, {})[0]


class Writer:
    def __init__(self, lowerings: Sequence[Lowering]) -> None:
        self.lowerings, self.tree = lowerings, lowerings[0].tree
        self.path = ""  # of the layer being written
        self.nodes = Nodes()
        self._wires: dict[Value, Wire] = {}
        self._recipes: dict[object, int] = {}
        self._constants: dict[object, str] = {}
        self._keys = {id(tensor.array): key for key, tensor in self.tree.tensors().items()}
        self._written: list[Wire] = []

    def write(self, model: Layer, graph: onnx.GraphProto) -> None:
        if streams := self.lowerings[0].streams:
            self.path = next(iter(streams)).rpartition("#")[0]
            raise self.refusal("it draws random numbers in inference")
        for choices in zip(*(each.choices for each in self.lowerings)):
            if not the_same(choices):
                raise NeedsFixedSize(choices[0][0])
        inputs = [Wire(values) for values in zip(*(each.inputs for each in self.lowerings))]
        names = model.inputs if isinstance(model, DAGNetwork) else numbered("input", len(inputs))
        for x, name in zip(inputs, names):
            x.name = self.nodes.reserve(name)
            self._remember(x)
        outputs = self.wires([each.outputs for each in self.lowerings])
        endings = self.nodes.fill(graph, [self.name(y) for y in outputs])
        graph.name = model.name or type(model).__name__
        axes: dict[tuple[int, ...], str] = {}
        graph.input.extend(_declared(self.name(x), x, axes, True) for x in inputs)
        graph.output.extend(_declared(n, y, axes, False) for n, y in zip(endings, outputs))

    # Walking

    def wires(self, results: Sequence[Sequence[Value]]) -> list[Wire]:
        """Write the results of each probe, and all that they need."""
        walks = [ordered(each, leaves=self._wires) for each in results]
        for position in range(max(map(len, walks))):
            values = tuple(walk[min(position, len(walk) - 1)] for walk in walks)
            if values[0] not in self._wires or any(v not in self._wires for v in values):
                outer, self.path = self.path, values[0].origin
                self._write(values)
                self.path = outer
        return self._together(results)

    def lowered(self, values: Sequence[Value]) -> str:
        """Write a value of each probe that is made of other ops."""
        return self.name(self.wires([[value] for value in values])[0])

    def _together(self, lists: Sequence[Sequence[Value]]) -> list[Wire]:
        return list(self.agreed([[self._wires.get(value) for value in each] for each in lists]))

    def _write(self, values: tuple[Value, ...]) -> None:
        self.agreed([(_kind(value.op), value.ndim, value.dtype) for value in values])
        y = Wire(values, tuple(self._together([value.inputs for value in values])))
        if values[0].constant and all(x.constant for x in y.inputs) and not isinstance(y.op, Whole):
            settings = [(_settings(value.op), value.shape, value.dtype) for value in values]
            if the_same(settings):
                key = settings[0], *(x.recipe for x in y.inputs)
                y.recipe = self._recipes.setdefault(key, len(self._recipes))
        if isinstance(y.op, Whole):
            y.name = TWINS[type(y.op.layer)](self, y, *y.inputs)
            y.name = y.name or self.lowered([op.lowered for op in y.ops])
        elif not y.constant and type(y.op) in RULES:
            y.name = RULES[type(y.op)](self, y, *y.inputs)
        elif not y.constant and isinstance(y.op, Composite) and not y.op.has_kernels:
            y.name = self.lowered([op.definition(*x.inputs) for op, x in zip(y.ops, values)])
        self._remember(y)

    def _remember(self, y: Wire) -> None:
        self._wires.update(dict.fromkeys(y.values, y))
        if y.name and not y.values[0].constant:
            self._written.append(y)

    # What rules use

    @property
    def where(self) -> str:
        kind = type(self.tree.layers.get(self.path, self.tree.root)).__name__
        return f"{self.path} ({kind})" if self.path else kind

    def refusal(self, reason: str) -> FormatError:
        return FormatError(f"{self.where}: cannot be written as ONNX: {reason}")

    def agreed(self, settings: Sequence[Any]) -> Any:
        """A setting that must be the same in every probe."""
        if not the_same(settings):
            raise NeedsFixedSize(self.where)
        return settings[0]

    def node(self, kind: str, *inputs: "Wire | Length | str", **attributes: Any) -> str:
        """Add a node, and give the name of its output."""
        given = {key: value for key, value in attributes.items() if value is not None}
        return self.nodes.add(Node(kind, self.path, [self.name(x) for x in inputs], given))

    def name(self, x: "Wire | Length | str") -> str:
        if isinstance(x, str):
            return x
        if isinstance(x, Length):
            return x.name
        if x.constant:
            if x.recipe not in self._constants:
                self._constants[x.recipe] = self.nodes.store(
                    x.array(), self._key(x), self._is_learnt(x)
                )
            return self._constants[x.recipe]
        if x.name is None:
            if x.values[0].constant:
                raise NeedsFixedSize(self.where)
            raise self.refusal(f"it has no operator for {type(x.op).__name__}")
        return x.name

    def constant(self, values: Any, dtype: DType | type = np.int64) -> str:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.nodes.store(array)
        return self._constants[key]

    def _key(self, x: Wire) -> str | None:
        """The key of the weight that a constant is a form of."""
        while len(x.inputs) == 1:
            x = x.inputs[0]
        return self._keys.get(id(x.op.array)) if isinstance(x.op, Constant) else None

    def _is_learnt(self, x: Wire) -> bool:
        """Whether a constant is worked out from any weight."""
        leaves = (value.op for value in ordered(x.values[:1]))
        return any(isinstance(op, Constant) and id(op.array) in self._keys for op in leaves)

    # Lengths that are known only when the file runs

    def length(self, x: Wire, axis: int) -> "Length | int":
        fixed, axis = x.fixed(axis), axis % x.ndim
        return (
            Length(self, self.node("Shape", x, start=axis, end=axis + 1))
            if fixed is None
            else fixed
        )

    def length_of(self, lengths: Sequence[int], near: Sequence[Wire] = ()) -> "Length | int":
        """A number that each probe gives, as the length of some axes of an earlier tensor."""
        if the_same(lengths):
            return lengths[0]
        for x in _ancestry(near), reversed(self._written):
            for wire in filter(lambda each: each.name, x):
                for axes in _runs_of_axes(wire.ndim):
                    if [prod(shape[a] for a in axes) for shape in wire.shapes] == list(lengths):
                        return functools.reduce(
                            lambda a, b: a * b, (self.length(wire, a) for a in axes)
                        )
        raise NeedsFixedSize(self.where)

    def vector(self, lengths: Sequence["Length | int"]) -> str:
        if not any(isinstance(n, Length) for n in lengths):
            return self.constant(lengths)
        parts = [n if isinstance(n, Length) else self.constant([n]) for n in lengths]
        return self.node("Concat", *parts, axis=0) if parts[1:] else self.name(parts[0])


@dataclass(frozen=True)
class Length:
    """A whole number that the file works out as it runs, with Python's arithmetic."""

    writer: Writer
    name: str

    def _with(self, kind: str, other: "Length | int") -> "Length":
        return Length(self.writer, self.writer.node(kind, self, self.writer.vector([other])))

    def __add__(self, other: "Length | int") -> "Length":
        return self._with("Add", other) if other != 0 else self

    def __mul__(self, other: "Length | int") -> "Length":
        return self._with("Mul", other) if other != 1 else self

    def __mod__(self, other: int) -> "Length":
        return self._with("Mod", other)

    def __floordiv__(self, other: int) -> "Length":
        return (self - self % other)._with("Div", other)  # Div alone rounds towards 0

    def __neg__(self) -> "Length":
        return self * -1

    def __sub__(self, other: "Length | int") -> "Length":
        return self._with("Sub", other)

    def __rsub__(self, other: int) -> "Length":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def at_least(n: Length | int, least: int) -> Length | int:
    return n._with("Max", least) if isinstance(n, Length) else max(n, least)


def _kind(op: Op) -> object:
    return op.layer if isinstance(op, Whole) else (type(op), getattr(op, "name", None))


def _settings(op: Op) -> object:
    if isinstance(op, Constant) and op.array.dtype.kind != "f":
        return op.array.tobytes()  # such as a random key, which is made anew for each probe
    return repr(op.number) if isinstance(op, Scalar) else op


def _ancestry(wires: Sequence[Wire]) -> Iterator[Wire]:
    """These and all that they come from, the nearest first."""
    queue, seen = list(wires), set(wires)
    for x in queue:
        yield x
        queue += [each for each in x.inputs if each not in seen]
        seen.update(x.inputs)


def _runs_of_axes(rank: int) -> Iterator[range]:
    return (range(a, a + n) for n in range(1, rank + 1) for a in range(rank - n + 1))


def _declared(
    name: str, x: Wire, axes: dict[tuple[int, ...], str], new: bool
) -> onnx.ValueInfoProto:
    """A free axis is named, and one that is always as long as an input's has the same name."""
    words = ["batch", "bands", *{3: ["length"], 4: ["height", "width"]}.get(x.ndim, [])]
    dims: list[int | str | None] = []
    for axis in range(x.ndim):
        lengths = tuple(x.lengths(axis))
        if new and not the_same(lengths) and lengths not in axes:
            word = words[axis] if axis < len(words) else f"axis{axis}"
            axes[lengths] = f"{name}_{word}" if word in axes.values() else word
        dims.append(lengths[0] if the_same(lengths) else axes.get(lengths))
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)
