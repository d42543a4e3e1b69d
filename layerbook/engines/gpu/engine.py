"""The CUDA engine: the forward pass of pooling, and the arithmetic that goes with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerbook.arrays import float_type, on_gpu
from layerbook.engines import Plan
from layerbook.engines.gpu.pooling import pooling_step
from layerbook.engines.gpu.runtime import Runtime
from layerbook.errors import DeviceError
from layerbook.ops.elementwise import Cast, Function
from layerbook.ops.graph import Graph, Input, Scalar, Value, ordered, readers
from layerbook.ops.passes import expanded
from layerbook.ops.pooling import Pool

# What alpha and Lp pooling are written in. CuPy has them under the same names.
FUNCTIONS = frozenset({"absolute", "equal", "multiply", "power", "sqrt", "where"})


class CudaEngine:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.name = runtime, runtime.name

    def adopt(self, array: Any) -> Any:
        with self.runtime.active() as number:
            if on_gpu(array) and array.device.id != number:
                # A copy between GPUs would not wait for the stream that is making the array.
                raise DeviceError(
                    f"an input is on cuda:{array.device.id}, but the layer runs on cuda:{number}; "
                    f'move the array, or compile with device="cuda:{array.device.id}"'
                )
            return self.runtime.cupy.asarray(array, float_type(array.dtype), order="C")

    def prepare(self, graph: Graph, forward: Plan | None = None) -> Plan:
        self.runtime.check_process()
        if forward is not None:
            raise self._refusal("gradients", "it has no backward pass")
        graph = expanded(graph)
        users = readers(ordered(graph.results))
        functions = {}
        for value in users:
            if not isinstance(value.op, Input):
                try:
                    functions[value] = self._function(value)
                except DeviceError as error:
                    raise self._refusal(value.origin or "this layer", str(error)) from None
        if not any(isinstance(value.op, Pool) for value in users):
            raise self._refusal("this layer", "there is no pooling in it")
        last = {x: after[-1] for x, after in users.items() if x not in graph.results}
        steps = [
            (value, function, [x for x in set(value.inputs) if last.get(x) is value])
            for value, function in functions.items()
        ]
        return _Plan(self.runtime, graph, steps)

    def _function(self, value: Value) -> Callable[..., Any]:
        """From the arrays of a value's inputs to its own, which is a new one."""
        op, dtype = value.op, value.dtype
        if dtype.kind == "f" and isinstance(op, Scalar):
            with np.errstate(over="ignore"):
                number = dtype.type(op.number)
            return lambda: number
        if dtype.kind == "f" and not value.constant:
            if isinstance(op, Pool):
                return pooling_step(self.runtime, op, value.inputs[0])
            if isinstance(op, Cast):
                return lambda x: x.astype(dtype)
            if isinstance(op, Function) and op.name in FUNCTIONS:
                function = getattr(self.runtime.cupy, op.name)
                return lambda *arrays: function(*arrays).astype(dtype, copy=False)
        name = op.name if isinstance(op, Function) else type(op).__name__
        raise DeviceError(f"it has no {name} op")

    def _refusal(self, what: str, reason: str) -> DeviceError:
        return DeviceError(
            f"{self.name} cannot run {what}: {reason}. It runs the forward pass of PoolingLayer "
            'and BandReducerLayer; device="auto" takes the CPU for the rest'
        )


@dataclass(frozen=True)
class _Plan:
    runtime: Runtime
    graph: Graph
    steps: list[tuple[Value, Callable[..., Any], list[Value]]]  # with the inputs last read there

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = dict(zip(self.graph.inputs, inputs))
        with self.runtime.active():
            for value, function, finished in self.steps:
                arrays[value] = function(*(arrays[x] for x in value.inputs))
                for x in finished:
                    del arrays[x]
            taken, results = set(self.graph.inputs), []
            for value in self.graph.results:  # no result may share memory with an input or another
                shared = value in taken or value.constant
                results.append(self.runtime.cupy.array(arrays[value]) if shared else arrays[value])
                taken.add(value)
        return results
