"""The runtime on CuPy. All work goes to the caller's current stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from layerbook.arrays import on_gpu
from layerbook.engines.gpu.runtime import THREADS, WORD, Runtime, Work
from layerbook.errors import DeviceError
from layerbook.ops.graph import DType, Shape

OPTIONS = ("--fmad=false",)
_REPEATS, _ROUNDS = 4, 3


class Timing(NamedTuple):
    seconds: float
    was_captured: bool  # if not, the time includes Python's


class Cuda(Runtime):
    returns_numpy = False
    most_parameter_bytes = 4096

    def __init__(self, name: str, cupy: Any, number: int) -> None:
        super().__init__(name)
        self.cupy, self.number = cupy, number
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.gpu = properties["name"].decode()
        self.capability: tuple[int, int] = properties["major"], properties["minor"]

    def describe(self) -> str:
        return "{} (sm_{}{}), CuPy {}".format(self.gpu, *self.capability, self.cupy.__version__)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.check_process()
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.number):
                yield
        except cuda.memory.OutOfMemoryError as error:
            raise self.out_of_memory(error) from error
        except (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.compiler.CompileException,
        ) as error:
            raise DeviceError(f"{self.name} failed: {error}") from error

    def build(self, source: str) -> Callable[[int, Sequence[Any]], None]:
        kernel = self.cupy.RawKernel(source, "run", OPTIONS)
        kernel.compile()
        return lambda groups, arguments: kernel((groups,), (THREADS,), arguments)

    def adopt(self, array: Any) -> Any:
        if not on_gpu(array):
            return array
        if array.device.id != self.number:
            # A copy between GPUs would not wait for the stream that is making the array.
            raise DeviceError(
                f"an input is on cuda:{array.device.id}, but the layer runs on cuda:{self.number}; "
                f'move the array, or compile with device="cuda:{array.device.id}"'
            )
        return array

    def to_device(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.cupy.asarray(array, order="C", blocking=True)
        suits = array.flags.c_contiguous and array.data.ptr % WORD == 0
        return array if suits else array.copy("C")

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self.cupy.empty(shape, dtype)

    def as_output(self, memory: Any, shape: Shape, dtype: DType) -> Any:
        return memory

    def record_event(self) -> Any:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record(self.cupy.cuda.get_current_stream())
        return event

    def wait_event(self, event: Any) -> None:
        self.cupy.cuda.get_current_stream().wait_event(event)

    def synchronize(self, event: Any) -> None:
        event.synchronize()

    def captured(self, work: Work) -> Work:
        # Capture on a private stream: the default stream cannot be captured, and other threads may
        # be using the caller's. Restore it by hand, since leaving `with stream` would forget a
        # stream that the caller chose with `use`.
        callers = self.cupy.cuda.get_current_stream()
        try:
            with self.active():
                stream = self.cupy.cuda.Stream(non_blocking=True)
                stream.begin_capture()
                try:
                    stream.use()
                    work()
                finally:
                    callers.use()
                    graph = stream.end_capture()
        except DeviceError:
            # Any thread that waits for the whole device spoils a capture. Nothing has run.
            return work
        replay: Work = graph.launch
        return replay

    def timing(self, work: Work) -> Timing:
        """The GPU time of some work, measured on a CUDA graph to exclude Python's overhead."""

        def repeated() -> None:
            for _ in range(_REPEATS):
                work()

        cuda, replay, times = self.cupy.cuda, self.captured(repeated), []
        for _ in range(_ROUNDS):
            start, stop = cuda.Event(), cuda.Event()
            start.record(cuda.get_current_stream())
            replay()
            stop.record(cuda.get_current_stream())
            stop.synchronize()
            times.append(float(cuda.get_elapsed_time(start, stop)))
        return Timing(min(times) / _REPEATS / 1000, replay is not repeated)
