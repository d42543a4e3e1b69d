"""Lowering: one walk over a model, for given input shapes, that builds its op graph."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from layerbook import dims
from layerbook.dims.facts import current
from layerbook.errors import FormatError, LayerbookError, ShapeError, suggestion
from layerbook.jsontext import DEEPEST, MOST_LAYERS
from layerbook.layers.autocast import Autocast
from layerbook.layers.fields import PRECISIONS
from layerbook.layers.signature import Port, bound_lengths
from layerbook.layers.tree import Tree, join
from layerbook.ops.elementwise import Cast, cast, equal, floor, where
from layerbook.ops.graph import (
    BITS,
    DOUBLE,
    FLOAT,
    HALF,
    Array,
    DType,
    Shape,
    Value,
    constant,
    elementwise_equality,
    made_by,
    placeholder,
)
from layerbook.ops.movement import Reshape
from layerbook.ops.random import uniform
from layerbook.ops.reduction import reduce
from layerbook.ops.types import INT64, accumulator, float_type, is_float, limits, promoted
from layerbook.tensor import Tensor

if TYPE_CHECKING:
    from layerbook.layers.base import Layer

# A weight's first values: one number for all, or a function of a generator and the shape.
Initial: TypeAlias = float | Callable[[np.random.Generator, Shape], Array]


@dataclass
class Slot:
    """A weight as the graph reads it."""

    value: Value
    initial: Initial
    trainable: bool


@dataclass
class Trace:
    """The settings of one lowering, and what it finds that the graph needs and gives."""

    tree: Tree
    training: bool = False
    precision: DType | None = None  # overrides that of every layer
    is_int8: bool = False  # whether that is Int8, which is Half but for the products of weights
    supplied: frozenset[str] = frozenset()  # paths of the layers whose draws the caller gives
    variable: bool = False  # whether weights are inputs of the graph; frozen ones never are
    # For each float input that stands for an array of integers, that array in its own type.
    given: Mapping[Value, Value] = field(default_factory=dict)
    skipped: frozenset[str] = frozenset()  # paths of the layers that no wanted output needs
    watched: frozenset[str] = frozenset()  # and of those whose outputs' gradients are wanted

    exact_inputs: dict[Value, Value] = field(default_factory=dict)  # those of `given` that are used
    index_inputs: set[Value] = field(default_factory=set)  # what layers have taken as indices
    slots: dict[str, Slot] = field(default_factory=dict)
    streams: dict[str, Value] = field(default_factory=dict)
    draws: dict[str, Value] = field(default_factory=dict)
    updates: dict[str, Value] = field(default_factory=dict)
    checks: list[tuple[str, Value]] = field(default_factory=list)
    shape_errors: list[ShapeError] = field(default_factory=list)
    results: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    autocast: Autocast = field(default_factory=Autocast)
    layers_run: int = 0
    originals: dict[Hashable, Any] = field(default_factory=dict)  # see `repeats.py`
    lengths: dict[str, dims.Length] = field(
        default_factory=dict
    )  # by name; the signature adds its own
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()

    def lower(
        self, inputs: Sequence[Value], precision: DType, kind: type[Scope] | None = None
    ) -> tuple[Value, ...]:
        """The model's outputs. `precision` is what Auto means at the top.

        Every layer gets a scope of this `kind`, through which a subclass can watch the walk.
        """
        root, self.inputs = self.tree.root, tuple(inputs)
        try:
            self.outputs = (kind or Scope)(self, root, root.root_path, precision).run(inputs)
        except ShapeError as error:
            self.shape_errors.append(error)
        if self.shape_errors:
            raise ShapeError("\n".join(map(str, self.shape_errors)))
        return self.outputs


class Scope:
    """What a layer's `lower` can ask for: its weights, random draws, and other layers."""

    def __init__(
        self, trace: Trace, layer: Layer, path: str, enclosing: DType, outer: Scope | None = None
    ) -> None:
        self.trace, self.layer, self.path, self.outer = trace, layer, path, outer
        self.depth: int = outer.depth + 1 if outer else 0
        # False for a layer that another made on the spot.
        self._is_in_tree = trace.tree.layers.get(path) is layer
        stated = layer.stated_precision()
        own = enclosing if stated is None else stated
        self.precision: DType = own if trace.precision is None else trace.precision
        self.dtype = accumulator(self.precision)  # Half works in float32
        is_inherited = stated is None and outer is not None and outer.is_int8
        is_own = layer.precision == "Int8" or is_inherited
        self.is_int8: bool = is_own if trace.precision is None else trace.is_int8
        self._lengths: dict[str, dims.Length] = outer._lengths if outer else trace.lengths

    @property
    def training(self) -> bool:
        return self.trace.training

    @property
    def frozen(self) -> bool:
        if self._is_in_tree or self.outer is None:
            return self.path in self.trace.tree.frozen
        return self.outer.frozen

    def children(self) -> Iterable[tuple[str, Layer]]:
        """This layer's `children`, which the tree has listed once for all calls."""
        return self.trace.tree.children[self.path] if self._is_in_tree else self.layer.children()

    def skips(self, step: str) -> bool:
        """Whether a network may leave out one of its layers. Nothing then takes its outputs."""
        return self._is_in_tree and join(self.path, step) in self.trace.skipped

    def apply(self, layer: Layer, *inputs: Value) -> Value:
        """The output of a layer that is a field of this one, or of one made on the spot."""
        names = [name for name, child in self.children() if child is layer]
        path = join(self.path, names[0]) if names else self.path
        self.trace.autocast.hand_on(self.layer, self.inputs, inputs)
        (output,) = self.enter(layer, path, inputs)
        if self._keeps(output):
            return output
        return self._widened_half(self.trace.autocast.unrounded(output))

    def enter(self, layer: Layer, path: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """The outputs of the layer at `path`, each in that layer's own precision."""
        if self.depth >= DEEPEST:
            raise FormatError(
                f"{path}: layers are nested more than {DEEPEST} deep, or one shares its own network"
            )
        return type(self)(self.trace, layer, path, self.precision, self).run(inputs)

    def lengths(self, value: Any) -> Any:
        """A field's value with each expression in it, such as "T - 1", worked out.

        Names are those of the signatures of this layer and the networks around it.
        """
        if isinstance(value, tuple):
            return tuple(map(self.lengths, value))
        return dims.evaluated(value, self._length_named) if isinstance(value, str) else value

    def _length_named(self, name: str) -> dims.Length:
        if name not in self._lengths:
            hint = suggestion(name, self._lengths)
            raise ShapeError(f"no input in the model's signature has a length named {name}{hint}")
        return self._lengths[name]

    def cast(self, x: Value) -> Value:
        """Round to this layer's precision, giving the type in which the layer works."""
        if x.dtype is self.precision is self.dtype:
            return x
        return self._widened_half(cast(x, self.precision))

    def _widened_half(self, x: Value) -> Value:
        return Cast(FLOAT, 16)(x) if x.dtype == self.precision == HALF else cast(x, self.dtype)

    def operand(self, x: Value) -> Value:
        """An input as this layer takes it: rounded to its precision, unless autocast spares it."""
        unrounded = self.trace.autocast.taken_by(self.layer, x)
        return self.cast(x) if unrounded is None else cast(unrounded, self.dtype)

    def _keeps(self, x: Value) -> bool:
        """Whether a value is an integer or a boolean that stays one in this layer."""
        return not is_float(x.dtype) and self.layer.keeps_integers()

    def _operands(self, inputs: Sequence[Value]) -> list[Value]:
        """The inputs as `lower` takes them."""
        layer = self.layer
        data = {i: x for i, x in enumerate(inputs) if not layer.takes_as_is(i)}
        if not data:
            return list(inputs)
        if all(map(self._keeps, data.values())):
            dtype = promoted(*(x.dtype for x in data.values()))
            return [cast(x, dtype) if i in data else x for i, x in enumerate(inputs)]
        return [self.operand(x) if i in data else x for i, x in enumerate(inputs)]

    def _as_stated(self, x: Value, port: Port) -> Value:
        """An input in the integer or boolean type that the signature gives it, if it gives one."""
        if (dtype := port.exact_type) is None:
            return x
        if x in self.trace.given:
            self.trace.exact_inputs[x] = self.trace.given[x]
            x = self.trace.given[x]
        if not np.can_cast(x.dtype, dtype):
            message = f"{port.name} must be {dtype}, got values that this type cannot hold"
            self.require(_fits(self.widened(x) if is_float(x.dtype) else x, dtype), message)
        return cast(x, dtype)

    def indices(self, x: Value, length: int, what: str, negative: bool = True) -> Value:
        """An input that was taken as it is, as int64. Calls fail unless it indexes this length."""
        self.trace.index_inputs.add(x)
        if x in self.trace.given:
            x = self.trace.exact_inputs.setdefault(x, self.trace.given[x])
        if x.dtype == HALF and dims.known_at_least(length, 2050):
            raise ShapeError(
                f"float16 cannot tell {length} {what} apart; a signature can make them integers"
            )
        least = -length if negative else 0
        # As floats, a fraction shows, and a large uint64 does not wrap around.
        wide = cast(x, INT64) if np.can_cast(x.dtype, INT64) else self.widened(x)
        fits = (wide >= least) * (wide < length)
        fits = fits * equal(wide, floor(wide)) if is_float(wide.dtype) else fits
        self.require(fits, f"{what} must be whole numbers from {least} to {length - 1}")
        return cast(x, INT64)

    def widened(self, x: Value) -> Value:
        """An input that was taken as it is, in a type that ops work in, with nothing lost."""
        return cast(x, accumulator(float_type(x.dtype)))

    def weight(
        self, field: str, shape: Shape, initial: Initial = 0.0, trainable: bool = True
    ) -> Value:
        """The weight in one of this layer's fields, which must have this shape."""
        trace, tree = self.trace, self.trace.tree
        if not self._is_in_tree:
            raise LayerbookError(
                f"{self.where}: a layer with weights must be a field of the layer that uses it"
            )
        if tree.key(self.path, field) not in tree.weights:
            raise LayerbookError(f"{self.where}: there is no field {field} of type Weight in use")
        key = tree.owner(self.path, field)
        held = tree.weights[key]
        if tree.scale_of(tree.key(self.path, field)) != tree.scale_of(key):
            raise LayerbookError(
                f"{self.where}: a layer that shares {key} must have the same weight_scale as its "
                "owner, or else neither may have one"
            )
        if key not in trace.slots:
            frozen = tree.holders[key] in tree.frozen
            if not isinstance(held, Tensor):
                value = placeholder(shape, self.dtype)
            elif is_float((value := constant(held.array)).dtype):
                wide = promoted(float_type(value.dtype), self.dtype)
                varies = trace.variable and not frozen
                value = placeholder(value.shape, wide) if varies else cast(value, wide)
            trace.slots[key] = Slot(
                value, initial, trainable and not frozen and is_float(value.dtype)
            )
        value = trace.updates.get(key, trace.slots[key].value)
        if not dims.expect_same_shape(value.shape, shape):
            # Carry on, so that every such weight is reported at once.
            error = ShapeError(f"{key} has shape {value.shape}, but {shape} is needed")
            trace.shape_errors.append(self._located(error))
            value = placeholder(shape, self.dtype)
        if self._keeps(value):
            return value
        # Statistics are not rounded to Half, whose range is too small for a variance.
        return self.cast(value) if trainable else cast(value, self.dtype)

    def held_shape(self, field: str) -> Shape | None:
        """The shape of a weight that is present, for a layer that takes more than one shape."""
        tree = self.trace.tree
        key = tree.key(self.path, field)
        held = tree.weights[tree.owner(self.path, field)] if key in tree.weights else None
        return held.shape if isinstance(held, Tensor) else None

    def update(self, field: str, value: Value) -> None:
        """Have `fit` give a weight this value after each step, as for a running mean."""
        self.trace.updates[self.trace.tree.owner(self.path, field)] = value

    def uniform(self, shape: Shape) -> Value:
        """Fresh random numbers in [0, 1), or the draws that the caller gave for this layer."""
        draws = self.given_draws(shape, 1)
        if draws is not None:
            return draws
        self.trace.uses[self.path] += 1
        key = placeholder((2,), BITS)
        self.trace.streams[f"{self.path}#{self.trace.uses[self.path]}"] = key
        return uniform(key, shape)

    def given_draws(self, shape: Shape, limit: int) -> Value | None:
        if self.path not in self.trace.supplied:
            return None
        draws = self.trace.draws.setdefault(self.path, placeholder(shape, DOUBLE))
        if draws.shape != shape:
            raise ShapeError(f"one array of draws cannot have shapes {draws.shape} and {shape}")
        self.require(where(draws >= 0, draws < limit, 0), f"draws must lie in [0, {limit})")
        return draws

    def require(self, condition: Value, message: str) -> None:
        """Make each call fail with this message unless the condition holds everywhere."""
        failures = reduce("Sum", where(condition, 0, 1), range(condition.ndim))
        self.trace.checks.append((f"{self.where}: {message}", failures))

    @property
    def where(self) -> str:
        if self.outer and self.outer.path == self.path:
            return self.outer.where  # the user knows the layer that made this one
        kind = type(self.layer).__name__
        return f"{self.path} ({kind})" if self.path else kind

    def run(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        layer, self.inputs = self.layer, inputs
        self.trace.layers_run += 1
        if self.trace.layers_run > MOST_LAYERS:  # sharing lets a small file describe a vast network
            raise FormatError(f"a model may run {MOST_LAYERS} layers at most")
        facts = current()
        outer, facts.where, self._refutations = facts.where, self.where, facts.refutations
        try:
            outputs = self._outputs(layer, inputs)
        except ShapeError as error:
            raise self._located(error) from None
        finally:
            facts.where = outer
        if layer.output_precision and self.trace.precision is None:
            with made_by(self.path):
                outputs = tuple(_given_as(y, layer.output_precision) for y in outputs)
        if self._is_in_tree and self.path in self.trace.watched:
            # A layer may hand on its very input, whose gradient would count its other uses too.
            outputs = tuple(Reshape(y.shape)(y) for y in outputs)
        if self._is_in_tree:
            self.trace.results.setdefault(self.path, outputs)  # a shared layer's own use is first
        return outputs

    def _outputs(self, layer: Layer, inputs: Sequence[Value]) -> tuple[Value, ...]:
        _check_count(layer, inputs)
        if layer.input_shape is not None or layer.signature:
            own = bound_lengths(
                layer.signature, layer.input_shapes(), [x.shape for x in inputs], self._lengths
            )
            self._lengths = self._lengths | own
        if self.outer is None:
            self.trace.lengths = self._lengths
        if layer.signature and layer.signature.inputs:
            inputs = self.inputs = [*map(self._as_stated, inputs, layer.signature.inputs)]
        data = self._operands(inputs)
        with made_by(self.path), elementwise_equality(True):
            return tuple(map(self._finished, self._as_tuple(self._lowered(data))))

    def _lowered(self, inputs: list[Value]) -> Any:
        try:
            return self.layer.lower(self, *inputs)
        except LayerbookError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
            # A user's layer may take it for granted that lengths are plain integers.
            free = any(isinstance(n, dims.Dim) for x in inputs for n in x.shape)
            if not free or self.layer.is_container:
                raise
        return self.layer.lower(self, *(Reshape(tuple(map(int, x.shape)))(x) for x in inputs))

    def _as_tuple(self, result: Any) -> Sequence[Value]:
        if isinstance(result, Value):
            return (result,)
        outputs = result if isinstance(result, tuple | list) else (result,)
        if not all(isinstance(y, Value) for y in outputs):
            raise LayerbookError(f"{self.where}: lower must return values, got {result!r:.60}")
        return outputs

    def _finished(self, y: Value) -> Value:
        layer, autocast = self.layer, self.trace.autocast
        if self._keeps(y) and layer.alpha == 1:
            return y
        if not is_float(y.dtype):
            y = cast(y, self.dtype)
        # A network leaves a value in the precision of the layer inside that made it.
        made_inside = layer.is_container and y not in set(self.inputs)
        dtype, sources = y.dtype if made_inside else self.precision, self.inputs
        if layer.is_container:
            if layer.alpha == 1:
                return cast(y, dtype)
            sources, y = [y], autocast.unrounded(y)
        if layer.alpha != 1:
            dtype = promoted(dtype, self.precision)  # the product is this layer's own
            y = cast(y, promoted(y.dtype, dtype, FLOAT)) * layer.alpha
        autocast.note(layer, sources, y, dtype == HALF)
        return cast(y, dtype)

    def _located(self, error: ShapeError) -> ShapeError:
        if not error.where:
            sources = dict.fromkeys(
                x.origin for x in self.inputs if x.origin not in ("", self.path)
            )
            error.where = self.where + (f" after {' and '.join(sources)}" if sources else "")
            error.blocks_loading &= current().refutations == self._refutations
        return error


def _given_as(y: Value, precision: str) -> Value:
    """A float output in a wider type, without the rounding to float16 that would come first."""
    if not is_float(y.dtype):
        return y
    return cast(y.inputs[0] if y.op == Cast(HALF) else y, PRECISIONS[precision])


def _fits(x: Value, dtype: DType) -> Value:
    """Where an integer or boolean type holds x exactly."""
    least, most = limits(dtype)
    if is_float(x.dtype):  # which may not hold `most`, but does hold the power of 2 after it
        return equal(x, floor(x)) * (x >= least) * (x < most + 1)
    own_least, own_most = limits(x.dtype)
    return (x >= max(least, own_least)) * (x <= min(most, own_most))


@cache
def input_counts(kind: Any) -> range:
    """How many inputs a class of layer takes, from the signature of its `lower`."""
    inputs = list(inspect.signature(kind.lower).parameters.values())[2:]
    plain = [x for x in inputs if x.kind != x.VAR_POSITIONAL]
    least = sum(x.default is x.empty for x in plain)
    return range(least, MOST_LAYERS if len(plain) < len(inputs) else len(plain) + 1)


def _check_count(layer: Layer, inputs: Sequence[Value]) -> None:
    counts = layer.input_counts()
    if len(inputs) not in counts:
        needs = f"{counts[0]} or more" if len(counts) > 2 else " or ".join(map(str, counts))
        raise ShapeError(f"takes {needs} input{'' if needs == '1' else 's'}, got {len(inputs)}")
