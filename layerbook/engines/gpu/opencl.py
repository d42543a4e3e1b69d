"""The runtime on PyOpenCL. Users' arrays are NumPy's, copied in and out on each call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from threading import Lock
from typing import Any

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines.gpu.runtime import THREADS, Runtime
from layerbook.errors import DeviceError
from layerbook.ops.graph import Array, DType, Shape


def ranked_devices(cl: Any) -> list[Any]:
    """GPUs first. A simulator claims to be of every type at once, and comes last."""
    kinds = cl.device_type
    rank = {kinds.GPU: 0, kinds.ACCELERATOR: 1, kinds.CPU: 2}
    found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return sorted(found, key=lambda device: rank.get(device.type & ~kinds.DEFAULT, 3))


@dataclass(frozen=True)
class DeviceArray:
    """An array in OpenCL's memory, which is copied out only when NumPy asks for it."""

    runtime: "OpenCl"
    memory: Any
    shape: Shape
    dtype: DType

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        with self.runtime.active():
            return np.asarray(self.runtime.as_output(self.memory, self.shape, self.dtype), dtype)

    def astype(self, dtype: DType, copy: bool) -> Any:
        return self if dtype == self.dtype else np.asarray(self, dtype)

    def item(self) -> Any:
        return np.asarray(self).item()


class OpenCl(Runtime):
    returns_numpy = True

    def __init__(self, name: str, cl: Any, device: Any) -> None:
        super().__init__(name)
        self.cl, self.device = cl, device
        self.most_parameter_bytes = device.max_parameter_size
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]

    def describe(self) -> str:
        return f"{self.device.name.strip()}, {self.device.platform.name}"

    @contextmanager
    def active(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except (self.cl.MemoryError, MemoryError) as error:
            raise self.out_of_memory(error) from error
        except self.cl.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from error

    def build(self, source: str) -> Callable[[int, Sequence[Any]], None]:
        program = self.cl.Program(self._context, source).build(self._options)
        kernel, lock = self.cl.Kernel(program, "run"), Lock()

        def launch(groups: int, arguments: Sequence[Any]) -> None:
            with lock:  # a kernel holds its arguments until it is queued
                for i, argument in enumerate(arguments):
                    kernel.set_arg(i, argument)
                self.cl.enqueue_nd_range_kernel(self._queue, kernel, [groups * THREADS], [THREADS])

        return launch

    def adopt(self, array: Any) -> Any:
        return array if isinstance(array, DeviceArray) else to_host(array)

    def as_state(self, memory: Any, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(self, memory, shape, dtype)

    def to_device(self, array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return array.memory
        if not isinstance(array, np.ndarray):
            return array
        memory = self.empty(array.shape, array.dtype)
        if array.size:
            self.cl.enqueue_copy(self._queue, memory, np.ascontiguousarray(array))
        return memory

    def empty(self, shape: Shape, dtype: DType) -> Any:
        size, most = max(prod(shape), 1) * dtype.itemsize, self.device.max_mem_alloc_size
        if size > most:
            raise MemoryError(f"It needs {size:,} bytes in one piece, and allows {most:,}")
        return self.cl.Buffer(self._context, self.cl.mem_flags.READ_WRITE, size)

    def as_output(self, memory: Any, shape: Shape, dtype: DType) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            self.cl.enqueue_copy(self._queue, array, memory)
        return array
