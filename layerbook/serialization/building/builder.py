"""The network under construction: its layers so far, and what they require of free lengths."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from math import prod
from typing import Any, Self, cast

import numpy as np

from layerbook import dims
from layerbook import layers as L
from layerbook.dims import Dim, Length
from layerbook.dims.algebra import lowest, names_in, substituted
from layerbook.dims.parsing import LONGEST, MOST_CHARACTERS
from layerbook.errors import FormatError, ShapeError
from layerbook.layers import Layer, Port, Signature
from layerbook.layers.fields import PRECISIONS
from layerbook.layers.lowering import Trace
from layerbook.layers.signature import BATCH, numbered
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, HALF, Array, DType, Shape, Value, placeholder
from layerbook.ops.types import INT64
from layerbook.serialization import limits
from layerbook.serialization.building.lengths import Ratio
from layerbook.serialization.building.values import (
    FIX_SIZE,
    MOST_SYMBOLIC,
    Operand,
    ShapeTensor,
    Static,
    Variable,
    elements_of,
    is_fixed,
    static,
)
from layerbook.tensor import Tensor

# How many values a graph may compute while it is read, on top of 16 times as many as it stores.
# Weights have their own limit, because some files fill them with ConstantOfShape.
MOST_MADE = {"constant values": 2**25, "weights": 2**28}
PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items() if name != "Int8"}
_SHARED_BY_FORKS = "_allowance", "_parameters", "_reordered", "_keys", "_least"
_NEW_NAME = re.compile(
    r"\b_L\d+\b"
)  # no name from a file starts with an underscore and a capital L


class Builder:
    """Adds layers and works out their shapes. Use it while its `facts` are active.

    With a `batch`, the inputs that are declared with that first axis get the free length N there.
    """

    def __init__(self, ports: Sequence[Port], batch: int | None, opset: int, stored: int) -> None:
        self.ports, self.batch, self.opset = ports, batch, opset
        self.facts = dims.Facts()
        self.variables: list[Variable] = []
        self.requires: list[str] = []  # conditions on lengths that no layer checks for itself
        self.module: str | None = None  # the path of the module that ran the current node
        self.label = ""  # a path for the node's layers, if the file has a better one than that
        self.learnt: list[Array] = []  # the operands of the current node that are weights
        self._allowance = {kind: most + 16 * stored for kind, most in MOST_MADE.items()}
        self._parameters: dict[object, tuple[Array, Tensor]] = {}
        self._reordered: dict[object, tuple[Array, Array]] = {}
        self._keys: dict[object, tuple[Array, str]] = {}
        self._as_data: dict[object, Variable] = {}
        self._lowerings: dict[object, tuple[Value, ...]] = {}
        self._renamed: dict[str, Length] = {}  # by the text of a long expression
        self._least: dict[str, int] = {}  # by new name, whether its length starts at 0 or 1
        self._named_axes: dict[str, tuple[Variable, int]] = {}  # the first to have each name
        self._lengths: dict[str, Length] = {}
        self.inputs = [self._input(port) for port in ports]
        floats = [x.dtype for x in self.inputs if x.dtype.kind == "f"]
        self.dtype: DType = np.result_type(*floats) if floats else FLOAT

    def _input(self, port: Port) -> Variable:
        stated: Any = port.shape
        if stated[:1] == (self.batch,):
            stated = BATCH, *stated[1:]
        self._lengths |= {n: dims.named(n) for n in stated if isinstance(n, str)}
        shape = tuple(self._lengths.get(n, n) for n in stated)
        return Variable(shape, np.dtype(port.dtype), port.name)

    def forked(self) -> Self:
        """A builder that goes on from here, and may be dropped. It shares weights and limits."""
        fork, facts = copy(self), self.facts
        for name, value in vars(self).items():
            if isinstance(value, dict | list) and name not in _SHARED_BY_FORKS:
                setattr(fork, name, copy(value))
        fork.facts = dims.Facts([*facts.constraints], {**facts.least})
        return fork

    def adopt(self, fork: Self) -> None:
        """Go on from where a fork has got to."""
        vars(self.facts).update(vars(fork.facts))  # in place, since they are active
        vars(self).update(vars(fork), facts=self.facts)

    # Lengths

    def as_declared(self, length: Length) -> Length:
        """A length at the batch size that the file declares."""
        return substituted(length, {BATCH: self.batch}) if self.batch else length

    def for_any_batch(self, given: Length, actual: Length) -> Length:
        """A length that the file gives as a number is `actual`, if it is at the declared batch."""
        return actual if dims.known_equal(given, self.as_declared(actual)) else given

    def is_brief(self, length: Length) -> bool:
        """Whether a length is a short expression in the inputs' own lengths."""
        return names_in(length) <= self._lengths.keys() and len(repr(length)) <= LONGEST

    def field(self, value: Any) -> Any:
        """A length, or nested lists of them, as a layer's field has it: a number or text."""
        if isinstance(value, list | tuple):
            return tuple(map(self.field, value))
        if not isinstance(value, Dim):
            return value
        # In a field, a new name is the axis's length itself, which may be 0.
        text = _NEW_NAME.sub(lambda m: m[0] if self._least[m[0]] else f"({m[0]} + 1)", repr(value))
        if len(text) > MOST_CHARACTERS:
            raise FormatError(f"it needs a length that no expression gives; {FIX_SIZE}")
        return text

    def length(self, text: str) -> Length | None:
        """What an expression in a field stands for, if it is in the inputs' own lengths."""
        return None if _NEW_NAME.search(text) else dims.evaluated(text, self._lengths.__getitem__)

    def new_length(self, least: int) -> Length:
        """A length of at least 0 or 1 that goes by a new name. Give it to the next variable."""
        name = f"_L{len(self._least) + 1}"
        self._least[name] = least
        return dims.named(name) - 1 + least  # every name is at least 1

    def _simplified(self, length: Length) -> Length:
        """A number if only one is possible, and a new name in place of a very long expression."""
        if is_fixed(length) or lowest(length) == -lowest(-length):
            return int(length)
        if len(text := repr(length)) > LONGEST // 2 and text not in self._renamed:
            self._renamed[text] = self.new_length(int(lowest(length) >= 1))
        return self._renamed.get(text, length)

    def _with_new_names(
        self, layer: Layer, inputs: tuple[Variable, ...]
    ) -> tuple[Layer, tuple[Variable, ...]]:
        """A layer whose fields use new names goes in a network whose signature defines them."""
        names = sorted(set(_NEW_NAME.findall(repr(layer)))) if self._least else []
        if not names:
            return layer, inputs
        ports = [Port(name=name) for name in numbered("input", len(inputs))]
        links = {"layer": tuple(port.name for port in ports)}
        for name in names:
            x, axis = self._named_axes[name]
            shape = tuple(name if each == axis else None for each in range(x.ndim))
            ports.append(Port(name=f"like{name}", shape=shape))
            inputs = *inputs, x
        network = L.DAGNetwork(
            inputs=tuple(port.name for port in ports),
            layers=(layer.replace(name="layer"),),
            links=links,
            signature=Signature(inputs=tuple(ports)),
        )
        return network, inputs

    def alike(self, lengths: Mapping[int, Length]) -> Variable | None:
        """The earliest variable that has these lengths, by axis."""
        texts = {axis: repr(n) for axis, n in lengths.items()}
        for x in *self.inputs, *self.variables:
            if x.ndim > max(texts) and all(repr(x.shape[a]) == n for a, n in texts.items()):
                return x
        return None

    # Constants

    def folded(self, function: Callable[..., Any], *operands: Static) -> Static:
        """A NumPy function of constants. One that only moves elements may get shape tensors too."""
        if not any(isinstance(x, ShapeTensor) for x in operands):
            result = np.asarray(function(*operands))
            if any(self.is_learnt(cast(Array, x)) for x in operands):
                self.learnt.append(result)
            return result
        moved = function(*(elements_of(_small(x)) for x in operands))
        if not isinstance(moved, np.ndarray):  # NumPy gives a single element bare
            return static([moved], (), operands[0].dtype)
        return static(_small(moved).flat, moved.shape, operands[0].dtype)

    def allow(self, shape: Sequence[int], kind: str = "constant values") -> None:
        """Call this before making an array: a few nodes could otherwise ask for any amount."""
        if (count := limits.tensor_values("a constant", shape)) > self._allowance[kind]:
            raise FormatError(f"a graph may make {MOST_MADE[kind]:,} {kind} at most")
        self._allowance[kind] -= count

    def parameter(self, array: Array) -> Tensor:
        """The tensor for a weight: the very same one for each use of the same stored values."""
        if not self.holds(array):
            self.allow(array.shape, "weights")
            whole = array.flags.c_contiguous and array.flags.aligned
            tensor = Tensor.adopt(array.view()) if whole else Tensor(array)
            self._parameters[_identity(array)] = array, tensor
        return self._parameters[_identity(array)][1]

    def reordered(self, array: Array, order: Sequence[int]) -> Array:
        """Equal parts of a weight in another order. Each use of one weight gets the same array."""
        if (key := (_identity(array), *order)) not in self._reordered:
            self.allow(array.shape, "weights")
            parts = np.split(array, len(order))
            self._reordered[key] = array, np.concatenate([parts[i] for i in order])
        return self._reordered[key][1]

    def name_weight(self, array: Array, key: str) -> None:
        """Have the weight that is made from just this array get a key, as in a state_dict."""
        self._keys.setdefault(_identity(array), (array, key))

    def key_of(self, array: Array) -> str | None:
        return self._keys.get(_identity(array), (array, None))[1]

    def _has_named_weight(self, layer: Layer) -> bool:
        """Such a layer is kept even on constants, as is a lookup of positions in a learnt table."""
        return bool(self._keys) and any(self.key_of(t.array) for t in layer.parameters().values())

    def is_learnt(self, array: Array) -> bool:
        """Whether an operand of the current node, or a view of one, is a weight."""
        return any(np.may_share_memory(array, each) for each in self.learnt)

    def holds(self, array: Array) -> bool:
        return _identity(array) in self._parameters

    # Layers

    def variable(self, x: Operand) -> Variable:
        """Any operand as the output of a layer."""
        if isinstance(x, Variable):
            return x
        if isinstance(x, ShapeTensor):
            return self._computed(x)
        self.allow(x.shape)
        return self.append(L.ConstantLayer(value=Tensor(x)), (), x.dtype)

    def _computed(self, x: ShapeTensor) -> Variable:
        def of_lengths(lengths: list[Length]) -> Variable:
            layer = L.LengthLayer(value=self.field(lengths if x.ndim else lengths[0]))
            return self.cast(self.append(layer, (), INT64), x.dtype)

        ratios = [Ratio.of(element, x.dtype) for element in x.elements.flat]
        y = of_lengths([each.top for each in ratios])
        if not all(dims.known_equal(each.bottom, 1) for each in ratios):
            bottoms = of_lengths([each.bottom for each in ratios])
            y = self.add(L.ProductLayer(mode="Quotient"), y, bottoms)
        if any(each.scale for each in ratios):
            scales = np.array([each.scale or 1 for each in ratios], x.dtype).reshape(y.shape)
            y = self.add(L.ProductLayer(), y, self.variable(scales))
        return self.add(L.ReshapeLayer(shape=x.shape), y) if x.ndim > 1 else y

    def fixed_operand(self, array: Array) -> Variable:
        """A constant that stands where a weight could, and so may be as large as one."""
        return self.append(L.ConstantLayer(value=self.parameter(array)), (), array.dtype)

    def weight_as_data(self, array: Array) -> Variable:
        """A weight that no layer has a field for, such as a class token."""
        if _identity(array) not in self._as_data:
            layer = L.ParameterLayer(shape=array.shape, weight=self.parameter(array))
            self._as_data[_identity(array)] = self.append(layer, (), array.dtype)
        return self._as_data[_identity(array)]

    def cast(self, x: Variable, dtype: DType) -> Variable:
        layer = L.CastLayer(dtype=cast(Any, dtype.name))
        return x if x.dtype == dtype else self.add(layer, x, dtype=dtype)

    def add(self, layer: Layer, *inputs: Variable, dtype: DType | None = None) -> Variable:
        """The output of a layer, by default in its last input's type. Constants are folded."""
        return self.add_several(layer, *inputs, dtypes=[dtype or inputs[-1].dtype])[0]

    def append(
        self, layer: Layer, inputs: tuple[Variable, ...], dtype: DType, shape: Shape | None = None
    ) -> Variable:
        """The output of exactly this layer. `shape` is for one that has no symbolic shape rule."""
        return self._appended(layer, inputs, [dtype], shape)[0]

    def add_several(
        self, layer: Layer, *inputs: Variable, dtypes: Sequence[DType]
    ) -> list[Variable]:
        """The outputs of a layer that has one for each of these types."""
        values = [x.layer.value.array for x in inputs if isinstance(x.layer, L.ConstantLayer)]
        outputs = self._appended(layer, inputs, dtypes)
        is_constant = len(values) == len(inputs) and not self._has_named_weight(layer)
        if not (is_constant and all(is_fixed(*y.shape) for y in outputs)):
            return outputs
        for y in outputs:
            self.allow(y.shape)
        # The signature keeps integers exact.
        ports = [Port(name=str(i), dtype=cast(Any, x.dtype.name)) for i, x in enumerate(inputs)]
        model = L.PipelineNetwork(layers=(layer,), signature=Signature(inputs=tuple(ports)))
        # The steps of one operator, such as a norm's squares, may not fit float16.
        precision = "Float" if HALF in dtypes else None
        try:
            results = model.compile("reference", precision=precision)(*values)
        except ShapeError:  # a field names a free length
            return outputs
        return [
            self.append(L.ConstantLayer(value=Tensor(result)), (), HALF)
            if dtype == HALF
            else self.variable(np.asarray(result, dtype))
            for result, dtype in zip(results if dtypes[1:] else [results], dtypes)
        ]

    def _appended(
        self,
        layer: Layer,
        inputs: tuple[Variable, ...],
        dtypes: Sequence[DType],
        shape: Shape | None = None,
    ) -> list[Variable]:
        floats = (each for each in (*dtypes, *(x.dtype for x in inputs)) if each.kind == "f")
        working = next(floats, self.dtype)  # a comparison works in the type of its operands
        layer, inputs = self._with_new_names(layer, inputs)
        lowered = self._outputs(layer, inputs) if shape is None else [placeholder(shape, *dtypes)]
        if working != self.dtype and type(layer) is not L.CastLayer:
            layer = layer.replace(precision=PRECISION_NAMES[working])
        outputs = []
        for value, dtype in zip(lowered, dtypes, strict=True):
            if dtype.kind != "f" and value.dtype.kind == "f":
                raise FormatError(f"it is supported for floats, not for {dtype}")
            own = dtype if dtype.kind == "f" else value.dtype  # a sum of integers is widened
            lengths = tuple(map(self._simplified, value.shape))
            outputs.append(Variable(lengths, own, ""))
        return [*map(self.cast, self.placed(layer, inputs, outputs), dtypes)]

    def placed(
        self, layer: Layer, inputs: tuple[Variable, ...], like: Sequence[Variable]
    ) -> list[Variable]:
        """The outputs of a layer, which is taken on trust to give variables like these."""
        own: dict[str, Any] = {"layer": layer, "inputs": inputs, "module": self.module}
        outputs = [replace(y, name=self.label, position=None, **own) for y in like]
        if outputs[1:]:
            self.variables.append(step := replace(outputs[0], shape=()))
            outputs = [
                replace(y, name="", layer=None, inputs=(step,), position=position)
                for position, y in enumerate(outputs)
            ]
        self.variables += outputs
        for y in outputs:
            for axis, length in enumerate(y.shape):
                for name in names_in(length):
                    self._named_axes.setdefault(name, (y, axis))
        return outputs

    def lowered(self, layer: Layer, inputs: Sequence[Variable]) -> Value:
        """A layer's output as an op. What it requires of free lengths joins the facts."""
        return self._outputs(layer, inputs)[0]

    def _outputs(self, layer: Layer, inputs: Sequence[Variable]) -> tuple[Value, ...]:
        # Networks repeat themselves, and shapes do not depend on the weights' values.
        key = _structure(layer), repr([(x.shape, x.dtype.char) for x in inputs])
        if key not in self._lowerings:
            trace = Trace(Tree(layer), lengths=self._lengths)
            outputs = trace.lower([placeholder(x.shape, x.dtype) for x in inputs], FLOAT)
            self._lowerings[key] = tuple(placeholder(y.shape, y.dtype) for y in outputs)
        return self._lowerings[key]


def _structure(value: Any) -> Hashable:
    """All about a layer but the values in its tensors."""
    if isinstance(value, Layer):
        return type(value), *map(_structure, vars(value).values())
    return (value.shape, value.dtype) if isinstance(value, Tensor) else value


def _small(x: Any) -> Any:
    if prod(x.shape) > MOST_SYMBOLIC:
        raise FormatError(f"a tensor of free lengths may have {MOST_SYMBOLIC} elements at most")
    return x


def _identity(array: Array) -> object:
    """The same for two views of the same memory in the same order."""
    strides = [stride for stride, length in zip(array.strides, array.shape) if length > 1]
    return array.__array_interface__["data"][0], array.shape, array.dtype, *strides
