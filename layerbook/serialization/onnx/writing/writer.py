"""The walk over an op graph whose shapes hold free lengths. Each op has one rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from layerbook.dims import Length, UndecidedError
from layerbook.engines.reference import evaluate
from layerbook.errors import FormatError, ShapeError
from layerbook.layers import Layer
from layerbook.layers.tree import Tree
from layerbook.ops.graph import (
    Array,
    Composite,
    Constant,
    DType,
    Graph,
    Op,
    Scalar,
    Value,
    made_by,
    ordered,
)
from layerbook.ops.passes import expanded
from layerbook.ops.types import INT64
from layerbook.serialization.onnx.writing.lengths import Lengths, Measured, is_symbolic
from layerbook.serialization.onnx.writing.nodes import Node, Nodes

Cut = tuple[Length | None, Length | None, int]  # a slice's start, stop and step
_END = np.iinfo(np.int64).max
Rule = TypeVar("Rule", bound=Callable[..., Value | str | None])
_RULES: dict[type[Op], Callable[..., Value | str | None]] = {}


def writes(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(writer, op, y, *inputs)`.

    It gives the handle of y, or a value to write in y's place, or None to expand a composite.
    """

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def computed(constant: Value) -> Array:
    return evaluate(expanded(Graph((), (constant,))).outputs, {})[0]


class Writer:
    """Use it while the facts of the lowering are active: rules prove things of lengths."""

    def __init__(self, tree: Tree, measured: Iterable[Measured]) -> None:
        self.tree, self.nodes = tree, Nodes()
        self.path = tree.root.root_path  # of the layer being written
        self._lengths = Lengths(self.node, self.constant, measured)
        self.booleans: dict[str, str] = {}  # for a tensor of 0s and 1s, the same as type bool
        self._handles: dict[Value, str | None] = {}  # None for what has no node of its own
        self._folded: dict[Value, Value] = {}  # for a constant, the first that is equal to it
        self._by_content: dict[object, Value] = {}
        self._initializers: dict[object, str] = {}
        self._keys = {id(tensor.array): key for key, tensor in tree.tensors().items()}

    def add_input(self, x: Value, name: str) -> None:
        handle = self._handles[x] = self.nodes.reserve(name)
        self._lengths.add_input(handle, x.shape)

    def handle(self, x: Value | str) -> str:
        """Write a value and all that it needs, unless that has been done."""
        if isinstance(x, str):
            return x
        outer = self.path
        for value in ordered([x], leaves=self._handles):
            if value not in self._handles:
                self.path = value.origin or outer
                self._handles[value] = None if self._fold(value) else self._written(value)
        self.path = outer
        if x in self._folded:
            return self._initializer(self._folded[x])
        if handle := self._handles[x]:
            return handle
        raise self.lacks(type(x.op).__name__, x)

    def _written(self, y: Value) -> str | None:
        op, rule = y.op, _RULES.get(type(y.op))
        try:
            with made_by(self.path):
                result = rule(self, op, y, *y.inputs) if rule else None
                if result is None and isinstance(op, Composite):
                    result = op.definition(*y.inputs)
            return None if result is None else self.handle(result)
        except ShapeError as error:
            error.where = error.where or self.where
            raise

    # Constants

    def _fold(self, y: Value) -> bool:
        """Note a value if it is the same in every call, and say whether it is."""
        if not (y.constant and all(map(self.is_folded, y.inputs))) or is_symbolic((y.op, y.shape)):
            return False
        op = repr(y.op.number) if isinstance(y.op, Scalar) else y.op
        content = op, y.shape, y.dtype, *(self._folded[x] for x in y.inputs)
        self._folded[y] = self._by_content.setdefault(content, y)
        return True

    def is_folded(self, x: Value) -> bool:
        """Whether a value that has been walked becomes an initializer."""
        return x in self._folded

    def _initializer(self, x: Value) -> str:
        """One that is made from a weight is marked as a weight, and has its key if it is a view."""
        if x not in self._initializers:
            source = x
            while len(source.inputs) == 1:
                (source,) = source.inputs
            learnt = any(map(self._key, ordered([x])))
            self._initializers[x] = self.nodes.store(computed(x), self._key(source), learnt)
        return self._initializers[x]

    def _key(self, x: Value) -> str | None:
        return self._keys.get(id(x.op.array)) if isinstance(x.op, Constant) else None

    def constant(self, values: Any, dtype: DType = INT64) -> str:
        array = np.asarray(values, dtype)
        content = array.dtype, array.shape, array.tobytes()
        if content not in self._initializers:
            self._initializers[content] = self.nodes.store(array)
        return self._initializers[content]

    # What rules use

    def node(self, kind: str, *inputs: Value | str, **attributes: Any) -> str:
        """Add a node, and give the handle of its output. Attributes that are None are left out."""
        given = {key: value for key, value in attributes.items() if value is not None}
        return self.nodes.add(Node(kind, self.path, [self.handle(x) for x in inputs], given))

    def cast(self, x: Value | str, dtype: DType) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def vector(self, lengths: Sequence[Length]) -> str:
        return self._lengths.vector(lengths)

    def sliced(self, x: Value | str, cuts: Mapping[int, Cut]) -> str:
        """x[start:stop:step] along each of these axes."""
        rows = []
        for axis, (start, stop, step) in cuts.items():
            first, last = (0, _END) if step > 0 else (-1, -_END)
            rows.append(
                (first if start is None else start, last if stop is None else stop, axis, step)
            )
        return self.node("Slice", x, *map(self.vector, zip(*rows)))

    @property
    def layer(self) -> Layer:
        return self.tree.layers.get(self.path, self.tree.root)

    @property
    def where(self) -> str:
        kind = type(self.layer).__name__
        return f"{self.path} ({kind})" if self.path else kind

    def refusal(self, reason: str) -> FormatError:
        return FormatError(f"{self.where}: cannot be written as ONNX: {reason}")

    def lacks(self, operator: str, y: Value) -> FormatError | UndecidedError:
        """The error for an op with no operator. At a fixed size, a constant would need none."""
        if y.constant:
            return UndecidedError("it needs a table that depends on a free length")
        return self.refusal(f"it has no operator for {operator}")
