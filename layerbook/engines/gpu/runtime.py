"""Where CUDA work happens: on which GPU and stream, and in which process."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from layerbook.engines.gpu.cudnn import Cudnn
from layerbook.errors import DeviceError

AFTER_FORK = (
    "CUDA does not work in a process forked after CUDA was started; "
    'start workers with the "spawn" method, or use device="cpu" in them'
)


@dataclass(frozen=True)
class Runtime:
    """CuPy and cuDNN on one GPU or, without a number, on the caller's current GPU."""

    cupy: Any
    cudnn: Cudnn
    number: int | None
    process: int = field(default_factory=os.getpid)

    @property
    def name(self) -> str:
        return "cuda" if self.number is None else f"cuda:{self.number}"

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise DeviceError(AFTER_FORK)

    @contextmanager
    def active(self) -> Iterator[int]:
        """Make the GPU current and give its number. Its failures become DeviceErrors."""
        self.check_process()
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.number) as device:
                yield device.id
        except cuda.memory.OutOfMemoryError as error:
            raise DeviceError(
                f'{self.name} is out of memory; use a smaller batch, or device="cpu". {error}'
            ) from error
        except cuda.runtime.CUDARuntimeError as error:
            raise DeviceError(f"{self.name} failed: {error}") from error

    def cudnn_handle(self) -> AbstractContextManager[c_void_p]:
        """For use while active: a handle that works on the caller's current stream."""
        cuda = self.cupy.cuda
        return self.cudnn.handle(cuda.runtime.getDevice(), cuda.get_current_stream().ptr)

    def describe(self) -> str:
        with self.active() as number:
            gpu = self.cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
        return f"{gpu}, CuPy {self.cupy.__version__}, cuDNN {self.cudnn.version}"
