"""CompiledLayer: where layers meet engines."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from layerbook import devices
from layerbook.arrays import converted, like_inputs, numeric, on_gpu
from layerbook.bucketing import Bucket, Bucketing
from layerbook.engines import Engine, MeasuredPlan, Plan
from layerbook.errors import DeviceError, LayerbookError, ShapeError, out_of_memory
from layerbook.layers.base import Layer, conveniences
from layerbook.layers.fields import PRECISIONS
from layerbook.layers.shapes import FREE_LENGTH, example_shapes
from layerbook.layers.tree import Tree
from layerbook.naming import Arrays, in_order
from layerbook.ops.graph import FLOAT, Constant, DType, Shape, Value, elementwise_equality
from layerbook.ops.types import is_float
from layerbook.plans import LEAST_PLANS, Memory, PlanCache
from layerbook.program import Call, Program

_VALUE_BYTES = 700  # of Python objects that a plan keeps for each value; MiniLM measures 650
_ONLY_NUMPY, _KIND = {np.ndarray}.issuperset, attrgetter("shape", "dtype")


class Prepared(NamedTuple):
    """A program with its plans on one engine."""

    program: Program
    engine: Engine
    forward: Plan
    backward: Plan | None

    def adopted(self, arrays: Sequence[Any], values: Sequence[Value]) -> list[Any]:
        adopted = zip(map(self.engine.adopt, arrays), values, strict=True)
        return [x if x.dtype is v.dtype else converted(x, v.dtype) for x, v in adopted]

    def memory(self) -> Memory | None:
        """What keeping this costs, if the engine can say."""
        values, arrays = self.program.graph.values, dict[int, int]()
        for plan in filter(None, (self.forward, self.backward)):
            if not isinstance(plan, MeasuredPlan):
                return None
            arrays |= plan.held()
        arrays |= {id(x.op.array): x.op.array.nbytes for x in values if type(x.op) is Constant}
        return Memory(len(values) * _VALUE_BYTES, arrays)


def prepare(lower: Callable[[Call], Program], engines: list[Engine], call: Call) -> Prepared:
    """Plan on the first of the engines that can run the whole program."""
    # A layer's `lower` may run another model to work out a constant.
    with elementwise_equality(False):
        return _planned(lower(call), engines, call)


def _planned(program: Program, engines: list[Engine], call: Call) -> Prepared:
    for engine in engines:
        try:
            forward = engine.prepare(program.graph)
            backward = engine.prepare(program.backward, forward) if call.gradients else None
            break
        except MemoryError:
            raise out_of_memory() from None
        except DeviceError as error:
            if engine is engines[-1]:
                raise
            logging.getLogger("layerbook").warning("layerbook: using the CPU, since %s", error)
    return Prepared(program, engine, forward, backward)


@dataclass(frozen=True)
class Gradients:
    inputs: tuple[Any, ...]
    """One for each input, in order or by name."""
    parameters: dict[str, Any]
    """By key, for every weight that training would change."""
    inner: dict[str, Any] = field(default_factory=dict)
    """Those of the outputs of the layers that `vjp` was asked for, by the names it was given."""


class Backward(NamedTuple):
    """Call it with each output's gradient, as often as you like. It keeps its own copies."""

    prepared: Prepared
    saved: Sequence[Any]
    gpu: bool
    inner: dict[str, Any]
    """The outputs of the layers that `vjp` was asked for."""

    def __call__(self, *output_gradients: Any) -> Gradients:
        program, engine, _, plan = self.prepared
        assert plan is not None
        given: Sequence[Any] = output_gradients
        as_needed = _ONLY_NUMPY(map(type, given)) and engine.returns_numpy
        if as_needed and not self.gpu and [*map(_KIND, given)] == [*map(_KIND, program.outputs)]:
            results = plan([*self.saved, *given])
        else:
            results = plan([*self.saved, *self._converted(given)])
            results = [like_inputs(result, self.gpu) for result in results]
        inputs, weights = len(program.data), len(results) - len(program.trained)
        return Gradients(
            Arrays.of(results[:inputs], program.input_names),
            dict(zip(program.trained, results[weights:])),
            dict(zip(program.inner_names, results[inputs:])),
        )

    def _converted(self, given: Sequence[Any]) -> list[Any]:
        outputs = self.prepared.program.outputs
        if len(given) == 1 and isinstance(given[0], Mapping):
            names = self.prepared.program.output_names
            ignored = {
                n: np.zeros(y.shape) for n, y in zip(names, outputs) if not is_float(y.dtype)
            }
            given = in_order({**ignored, **given[0]}, names, "output")
        elif len(outputs) > 1 and len(given) == 1 and isinstance(given[0], tuple | list):
            given = given[0]
        given = [numeric(dy, "a gradient") for dy in given]
        if (got := [dy.shape for dy in given]) != (needed := [y.shape for y in outputs]):
            raise ShapeError(f"needs gradients shaped like the outputs, {needed}, got {got}")
        return self.prepared.adopted(given, outputs)


class _Settings(NamedTuple):
    """The arguments of `compile`, in order."""

    device: str | None
    threads: int | None
    precision: str | None
    outputs: Sequence[str] | None
    cudnn: str | None
    tf32: bool | None


class CompiledLayer:
    """A layer on a device. Safe to call from many threads at once, and after a fork."""

    def __init__(
        self,
        layer: Layer,
        device: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        outputs: Sequence[str] | None = None,
        cudnn: str | None = None,
        tf32: bool | None = None,
    ) -> None:
        self.layer = layer
        self._settings = _Settings(device, threads, precision, outputs, cudnn, tf32)
        self._engines = devices.engines(
            device, int(threads) if isinstance(threads, np.integer) else threads, cudnn, tf32
        )
        tree, names = Tree(layer), [outputs] if isinstance(outputs, str | int) else outputs or []
        taps = [tree.tap(name) for name in names]
        # From a Call to its Program, which checks shapes and weights and plans nothing.
        self.program = partial(Program, tree, precision=_precision(precision), taps=taps)
        self._forget_plans()
        if len(self._engines) > 1:
            _CHOOSING.add(self)

    def _forget_plans(self) -> None:
        self._engine = self._engines[0] if len(self._engines) == 1 else None
        self.prepared = PlanCache(partial(prepare, self.program, self._engines), Prepared.memory)
        is_plain = self._engines[0].name == "reference"
        bucketing = None if is_plain else Bucketing(self.layer, self.program)
        self._route = lru_cache(LEAST_PLANS)(partial(_route, self.prepared, bucketing))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.layer, *self._settings)

    def __repr__(self) -> str:
        return f"<CompiledLayer {self.layer.name or type(self.layer).__name__} on {self.device}>"

    @property
    def device(self) -> str:
        """Where the latest call ran. Before any call, where a batch of images would run."""
        if self._engine is None:
            try:
                shapes = example_shapes(self.layer, 1) or [(1, *[FREE_LENGTH] * 3)]
                inputs = tuple((shape, FLOAT) for shape in shapes)
                return self.prepared(Call(inputs)).engine.name
            except LayerbookError:
                return self._engines[-1].name
        return self._engine.name

    def __call__(
        self,
        *inputs: Any,
        training: bool = False,
        seed: int | None = None,
        draws: Mapping[str, Any] | None = None,
    ) -> Any:
        """The output for these inputs, which come in order or as one dict by name.

        Several outputs are a tuple, which also takes their names.
        """
        if draws is None and len(inputs) == 1 and type(x := inputs[0]) is np.ndarray:
            prepared, direct, bucket = self._route(training, (x.shape, x.dtype))  # the quickest way
        elif draws is None and _ONLY_NUMPY(map(type, inputs := self._in_order(inputs))):
            prepared, direct, bucket = self._route(training, *map(_KIND, inputs))
        else:
            return self._run(inputs, training, seed, draws)[0]
        if bucket:
            return self._run_padded(inputs, bucket, prepared)
        if not direct:
            return self._run(inputs, training, seed, None, prepared=prepared)[0]
        self._engine = prepared.engine
        if training:
            inputs += (*prepared.program.random_inputs(seed, {}),)
        return prepared.forward(inputs)[0]

    def predict(self, inputs: Any, top_k: int | None = None, **settings: Any) -> Any:
        """As `Layer.predict`, on this device and at this precision."""
        return conveniences.inference().predict(self, inputs, top_k, **settings)

    def preprocess(self, inputs: Any, **settings: Any) -> Any:
        return conveniences.inference().preprocess(self, inputs, **settings)

    def like(self, layer: Layer, outputs: Sequence[str]) -> "CompiledLayer":
        """Another layer with these settings, and with other outputs if any are named."""
        settings = self._settings._replace(outputs=outputs) if outputs else self._settings
        return CompiledLayer(layer, *settings)

    def vjp(
        self,
        *inputs: Any,
        training: bool = False,
        seed: int | None = None,
        draws: Mapping[str, Any] | None = None,
        inner: str | Sequence[str] = (),
    ) -> tuple[Any, Backward]:
        """The output, and a function from its gradient to those of the inputs and weights.

        One `seed` gives the same random draws on every device; without one they are fresh.
        `draws` supplies them instead, by layer name. For the layers that `inner` names, the
        function's `inner` has their outputs, and its result's `inner` has their gradients.
        """
        names = (inner,) if isinstance(inner, str) else tuple(dict.fromkeys(map(str, inner)))
        return self._run(inputs, training, seed, draws, gradients=True, inner=names)

    def _in_order(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return in_order(inputs[0], self.layer.input_names(len(inputs[0])), "input")
        return tuple(inputs)

    def _run_padded(self, inputs: Sequence[Any], bucket: Bucket, prepared: Prepared) -> Any:
        """Padding may have caused an error or a NaN, so those are left to the exact call."""
        with suppress(LayerbookError):
            y = self._run(bucket.padded(inputs), False, None, None, prepared=prepared)[0]
            if real := bucket.cut(y if isinstance(y, Arrays) else [y]):
                return Arrays.of(real, y.names) if isinstance(y, Arrays) else real[0]
        return self._run(inputs, False, None, None)[0]

    def _run(
        self,
        inputs: Sequence[Any],
        training: bool,
        seed: int | None,
        draws: Mapping[str, Any] | None,
        gradients: bool = False,
        prepared: Prepared | None = None,
        inner: tuple[str, ...] = (),
    ) -> tuple[Any, Backward]:
        if draws is None:
            draws = {}
        elif not isinstance(draws, Mapping):
            raise LayerbookError('draws needs the name of a layer for each array: {"name": array}')
        arrays, gpu = list(self._in_order(inputs)), False
        if not _ONLY_NUMPY(map(type, arrays)):  # the program checks the types of those
            arrays = [numeric(x, f"input {i}") for i, x in enumerate(arrays)]
            gpu = any(map(on_gpu, arrays))
        kinds = tuple(map(_KIND, arrays))
        call = Call(kinds, training, frozenset(draws), gradients, inner=inner)
        prepared = prepared or self.prepared(call)
        program, self._engine = prepared.program, prepared.engine
        arrays += program.random_inputs(seed, draws)
        results = prepared.forward(prepared.adopted(arrays, program.graph.inputs))
        outputs, _, saved = program.split(results)
        y = [like_inputs(output, gpu) for output in outputs]
        result = y[0] if len(y) == 1 else Arrays.of(y, program.output_names)
        seen = {name: like_inputs(x, gpu) for name, x in program.inner_outputs(results).items()}
        return result, Backward(prepared, saved, gpu, seen)


def on_default_device(model: Layer) -> CompiledLayer:
    """The model compiled for LAYERBOOK_DEVICE, which is kept in a slot of the model's."""
    device = os.environ.get("LAYERBOOK_DEVICE")
    cached: tuple[str | None, CompiledLayer] | None = getattr(model, "_compiled", None)
    if cached is None or cached[0] != device:
        # Of a copy, because a cycle would keep its memory until the next collection.
        cached = device, CompiledLayer(copy(model))
        object.__setattr__(model, "_compiled", cached)
    return cached[1]


# CUDA does not survive a fork, so in a child, what had the choice of device must choose again.
_CHOOSING: WeakSet[CompiledLayer] = WeakSet()


def _choose_again() -> None:
    for compiled in _CHOOSING:
        compiled._forget_plans()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_choose_again)


def _route(
    planner: Callable[[Call], Prepared],
    bucketing: Bucketing | None,
    training: bool,
    *kinds: tuple[Shape, DType],
) -> tuple[Prepared, bool, Bucket | None]:
    """The plan for NumPy arrays, whether they and its output pass as they are, and any padding."""
    if bucketing and not training and (bucket := bucketing.bucket(kinds)):
        with suppress(LayerbookError):  # the exact call's error names the user's own shapes
            return planner(Call(bucket.kinds)), False, bucket
    prepared = planner(Call(kinds, training))
    program = prepared.program
    as_given = all(x.dtype == dtype for x, (_, dtype) in zip(program.data, kinds))
    plain = as_given and len(program.graph.outputs) == 1 and (training or not program.trace.streams)
    return prepared, plain and prepared.engine.returns_numpy, None


def _precision(name: str | None) -> str | None:
    if name is None or str(name).lower() == "auto":
        return None
    if str(name).capitalize() not in PRECISIONS:
        raise LayerbookError(f"precision must be one of {', '.join(PRECISIONS)}, got {name!r:.40}")
    return name.capitalize()
