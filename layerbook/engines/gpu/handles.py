"""cuDNN on one GPU, with a handle for each thread."""

import threading
import weakref
from ctypes import byref, c_void_p
from typing import Any

from layerbook.engines.gpu.cuda import Cuda
from layerbook.engines.gpu.cudnn import Cudnn


class _Loan:
    """A thread's hold on a handle, which ends when the thread does."""

    def __init__(self, handle: c_void_p, spare: list[c_void_p]) -> None:
        self.handle = handle
        weakref.finalize(self, spare.append, handle).atexit = False


class Handles:
    """A lock around each call would not do: cuDNN has streams of its own in a handle, and a capture
    draws them in until it ends. No handle is destroyed, since a captured graph may rely on it.
    """

    def __init__(self, runtime: Cuda, cudnn: Cudnn) -> None:
        self.runtime, self.cudnn = runtime, cudnn
        self._spare: list[c_void_p] = []
        self._loans = threading.local()
        with runtime.active():
            self._handle()

    def call(self, function: str, *arguments: Any) -> None:
        """Queue a call on this thread's current stream."""
        handle, stream = self._handle(), self.runtime.cupy.cuda.get_current_stream()
        self.cudnn.call("cudnnSetStream", handle, stream.ptr)
        self.cudnn.call(function, handle, *arguments)

    def _handle(self) -> c_void_p:
        loan: _Loan | None = getattr(self._loans, "loan", None)
        if loan is None:
            try:
                handle = self._spare.pop()
            except IndexError:
                self.cudnn.call("cudnnCreate", byref(handle := c_void_p()))
            loan = self._loans.loan = _Loan(handle, self._spare)
        return loan.handle
