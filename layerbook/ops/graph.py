"""The op graph: values, the contract of an op, and ways to walk and rewrite a graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from math import prod
from numbers import Number
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layerbook.dims import Dim, Length
from layerbook.errors import LayerbookError
from layerbook.ops.types import DOUBLE as DOUBLE
from layerbook.ops.types import FLOAT as FLOAT
from layerbook.ops.types import HALF as HALF
from layerbook.ops.types import DType as DType

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]  # with Dims for free lengths, in a graph that no engine will run
Operand: TypeAlias = "Value | float"
Rule: TypeAlias = Callable[["Value"], "Value | None"]  # a replacement, or None to keep a value
OpKinds: TypeAlias = "type[Op] | tuple[type[Op], ...]"
Gradients: TypeAlias = Sequence["Value | None"]

INDEX, BITS = np.dtype("int32"), np.dtype("uint32")

# The elementwise functions by name. They register here so that Value's operators can reach them.
FUNCTIONS: dict[str, Callable[..., Value]] = {}
METHODS: dict[str, Callable[..., Value]] = {}  # the same for those of `operators.py`

_OP = attrgetter("op")
_origin = ContextVar("origin", default="")
_elementwise_equality = ContextVar("elementwise_equality", default=False)


class _Setting:
    """Sets a variable inside a `with`. Planning enters so many that a generator is too slow."""

    __slots__ = ("token", "value", "variable")

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self.variable, self.value = variable, value

    def __enter__(self) -> None:
        self.token = self.variable.set(self.value)

    def __exit__(self, *error: object) -> None:
        self.variable.reset(self.token)


def made_by(layer: str) -> AbstractContextManager[None]:
    """Attribute new values to a layer, for error messages and printed plans."""
    return _Setting(_origin, layer)


def elementwise_equality(enabled: bool) -> AbstractContextManager[None]:
    """Choose what `==` between two values means.

    A layer's `lower` compares their elements, as NumPy does. Passes and engines keep values in
    lists and tuples, whose `in` and `==` must ask whether two are the same node of the graph.
    """
    return _Setting(_elementwise_equality, enabled)


class NoContentsError(LayerbookError, TypeError):
    """Raised when code reads a value's elements, which exist only when the graph runs."""


class Op:
    """A primitive: a hashable record of settings, with one shape rule and one gradient rule.

    Only casts and ops that move values see float16 and bool. Casts, moves, reductions and the
    functions named in `elementwise.py` work in integers too, and all others in float32 or float64.
    """

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        """The shape and type of the output. Raises ShapeError for inputs that do not fit."""
        raise TypeError(f"{self} has no shape rule")

    def gradient(self, dy: Value, y: Value) -> Gradients:
        """The gradient of each of `y.inputs`, as ops. The caller sums away any broadcast axes."""
        raise TypeError(f"{self} has no gradient rule")

    def differentiable(self, *inputs: Value) -> Value | None:
        """What is differentiated in this op's place, if it has no gradient rule of its own."""
        return None

    def __call__(self, *inputs: Value) -> Value:
        shape, dtype = self.result(*inputs)
        return Value(self, inputs, shape, dtype)


class Composite(Op):
    """An op that carries its own definition in simpler ops.

    An engine or an exporter takes it whole if it has a kernel or an operator for it, and otherwise
    expands it. The shape rule also takes free lengths; the definition may need numbers.
    """

    has_kernels: ClassVar[bool] = False  # in every engine, so that `passes.expanded` leaves it
    # Whether the definition looks at how its inputs were made, and not only at their kinds.
    looks_back: ClassVar[bool] = False

    def definition(self, *inputs: Value) -> Value | None:
        """None only for settings at which an op that `has_kernels` is itself primitive."""
        raise TypeError(f"{self} has no definition")

    def result(self, *inputs: Value) -> tuple[Shape, DType]:
        return inputs[0].shape, inputs[0].dtype

    def differentiable(self, *inputs: Value) -> Value | None:
        return self.definition(*inputs)


def _operator(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: FUNCTIONS[name](b, a) if swap else FUNCTIONS[name](a, b)


def _method(name: str, swap: bool = False) -> Callable[..., Value]:
    def method(*arguments: Any, **options: Any) -> Value:
        return METHODS[name](*arguments[:: -1 if swap else 1], **options)

    return method


class Value:
    """A node of the graph: the array that an op will compute. Arithmetic adds more nodes.

    Comparisons give 1 or 0 in the type of their operands. Outside a layer's `lower`, `==` and `!=`
    between two values go by identity: see `elementwise_equality`.
    """

    __slots__ = ("constant", "dtype", "inputs", "op", "origin", "shape")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Value, ...],
        shape: Shape,
        dtype: DType,
        origin: str | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.origin: str = _origin.get() if origin is None else origin
        for x in inputs:
            if not x.constant:
                self.constant: bool = False
                return
        self.constant = not isinstance(op, Placeholder)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.dtype}{list(self.shape)}>"

    __hash__ = object.__hash__  # by identity, so sets and dicts of values never need `==`

    def __eq__(self, other: object) -> Any:
        return FUNCTIONS["equal"](self, other) if _compares_elements(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return FUNCTIONS["not_equal"](self, other) if _compares_elements(other) else NotImplemented

    def __bool__(self) -> NoReturn:
        raise _no_contents(
            "if, and, or, not, in, max and min", "use ops.where, ops.maximum or ops.minimum"
        )

    def __float__(self) -> NoReturn:
        raise _no_contents("float() and the math module")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _no_contents("NumPy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        """Dispatch a ufunc to our function of that name. `array + value` arrives here too."""
        function = METHODS.get(ufunc.__name__) or FUNCTIONS.get(ufunc.__name__)
        if function is None or method != "__call__" or options:
            raise _no_contents(f"np.{ufunc.__name__}")
        return function(*inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function not in (np.shape, np.ndim, np.size, np.result_type):
            raise _no_contents(f"np.{function.__name__}")
        stand_ins = (
            np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Value) else x
            for x in inputs
        )
        return function(*stand_ins, **options)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __rshift__, __rpow__ = _operator("right_shift"), _operator("power", swap=True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", swap=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", swap=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", swap=True)
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __getitem__, __invert__, __pos__ = _method("getitem"), _method("invert"), _method("positive")

    reshape, transpose, astype = _method("reshape"), _method("transpose"), _method("astype")
    T, mT = property(_method("transpose")), property(_method("swap_last"))
    sum, mean, prod = _method("sum"), _method("mean"), _method("prod")
    max, min = _method("max"), _method("min")

    def __iter__(self) -> Iterator[Value]:
        if not self.shape:
            raise LayerbookError("a value with no axes cannot be unpacked")
        return (self[i] for i in range(self.shape[0]))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise LayerbookError(
            "a value never changes; make a new one with ops.where, ops.scatter or ops.concat"
        )

    def __neg__(self) -> Value:
        return FUNCTIONS["negative"](self)

    def __abs__(self) -> Value:
        return FUNCTIONS["absolute"](self)

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, int | float) and exponent in _CHEAP_POWERS:
            return _CHEAP_POWERS[exponent](self)
        return FUNCTIONS["power"](self, exponent)


def _compares_elements(other: object) -> bool:
    if isinstance(other, (Value, tuple, list)):
        return _elementwise_equality.get()
    return isinstance(other, Number | Dim | np.ndarray | np.generic)


def _no_contents(asker: str, remedy: str = "use the functions in layerbook.ops") -> NoContentsError:
    where = f"{layer}: " if (layer := _origin.get()) else ""
    return NoContentsError(
        f"{where}a value has no contents until the graph runs, so {asker} cannot read it; {remedy}"
    )


_CHEAP_POWERS: dict[float, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    0.5: lambda x: FUNCTIONS["sqrt"](x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


class Placeholder(Op):
    """An input of the graph, supplied on each call."""


class Scalar(Op):
    """A number in a fused expression. Engines pass it at run time, so a new one compiles nothing.

    Where lengths are free, the number may be one of them.
    """

    def __init__(self, number: float | Length) -> None:
        self.number = number


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """An array that never changes. Two are equal if they hold the very same array."""

    array: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.array is self.array

    def __hash__(self) -> int:
        return id(self.array)


def placeholder(shape: Shape, dtype: DType) -> Value:
    return Value(Placeholder(), (), shape, dtype)


def scalar(number: float, dtype: DType) -> Value:
    return Value(Scalar(number), (), (), dtype)


def constant(values: ArrayLike) -> Value:
    """An array that is never trained, in its own type."""
    array = np.asarray(values)
    return Value(Constant(array), (), array.shape, array.dtype)


@dataclass(frozen=True)
class Graph:
    """The inputs and results of a computation, which an engine prepares and runs.

    `saved` values are returned after the outputs, in whatever form suits the engine, to become the
    first inputs of a backward graph.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    saved: tuple[Value, ...] = ()
    learns: bool = False
    """Whether this is half of a step of training. Its rounding is lost in the noise of minibatches,
    and the backward half's outputs are the next step's inputs, so they stay on the device."""

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs + self.saved

    @cached_property
    def values(self) -> list[Value]:
        """All that the results depend on, in topological order."""
        return ordered(self.results)

    @cached_property
    def computed(self) -> list[Value]:
        """Those of `values` that each call works out: neither inputs nor constants."""
        values = self.__dict__.get("values") or ordered(self.results, into_constants=False)
        return [value for value in values if value.inputs and not value.constant]

    @cached_property
    def _op_classes(self) -> set[type[Op]]:
        return set(map(type, map(_OP, self.values)))

    def rewritten(self, rule: Rule, kinds: OpKinds = Op, only_computed: bool = False) -> Graph:
        """The graph with `rule` applied to each value whose op is of these kinds, inputs first."""
        values = self.computed if only_computed else self.values
        classes = set(map(type, map(_OP, values))) if only_computed else self._op_classes
        if not (wanted := {each for each in classes if issubclass(each, kinds)}):
            return self
        new: dict[Value, Value] = {}  # only those that change
        with made_by(""):
            for old in values:
                value = rebuilt(old, new) if old.inputs else old
                if type(old.op) in wanted:
                    _origin.set(old.origin)
                    if (replacement := rule(value)) is not None:
                        value = replacement
                if value is not old:
                    new[old] = value
        return self.replaced(new)

    def replaced(self, new: dict[Value, Value]) -> Graph:
        if not new:
            return self
        outputs, saved = (tuple(map(new.get, part, part)) for part in (self.outputs, self.saved))
        return Graph(self.inputs, outputs, saved, self.learns)


def rebuilt(value: Value, new: dict[Value, Value]) -> Value:
    """`value` with its inputs replaced."""
    inputs, changes = [], False
    for old in value.inputs:
        inputs.append(x := new.get(old, old))
        changes = changes or x is not old
    return (
        Value(value.op, tuple(inputs), value.shape, value.dtype, value.origin) if changes else value
    )


def replayed(results: Sequence[Value], given: dict[Value, Value]) -> tuple[Value, ...]:
    """`results`, computed from other values in the place of some that they depend on."""
    new = dict(given)
    for value in ordered(results, leaves=given):
        if value not in given:
            new[value] = rebuilt(value, new)
    return tuple(new[x] for x in results)


def ordered(
    results: Iterable[Value], leaves: Container[Value] = (), into_constants: bool = True
) -> list[Value]:
    """The values that `results` depend on, in topological order, stopping at `leaves`."""
    done: dict[Value, None] = {}
    # Not recursive: networks are deeper than Python's stack.
    stack, left = [], iter(results)
    while True:
        for x in left:
            if x not in done:
                if x.inputs and x not in leaves and (into_constants or not x.constant):
                    stack.append((x, left))
                    left = iter(x.inputs)
                    break
                done[x] = None
        else:
            if not stack:
                return list(done)
            x, left = stack.pop()
            done[x] = None


def readers(values: Iterable[Value]) -> dict[Value, list[Value]]:
    """The users of each of these topologically ordered values."""
    found: dict[Value, list[Value]] = {}
    for value in values:
        found[value] = []
        for x in dict.fromkeys(value.inputs):
            found[x].append(value)
    return found
