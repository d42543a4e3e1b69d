"""The real libcudnn, with NumPy behind the three calls that need a GPU.

Descriptors are made by the real library and read back from it. The arithmetic is what cuDNN's
documents and public reports describe, taking the worst where they leave doubt: a maximum starts
from the lowest finite number, and a sum adds one cell at a time in the tensor's own type.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_void_p
from threading import Lock
from types import SimpleNamespace

import numpy as np

from tests.gpu.standin_cupy import current, get_current_stream

CDLL = ctypes.CDLL
BAD_PARAM, NOT_SUPPORTED, INTERNAL_ERROR = 2000, 3000, 4000


class Libraries:
    """Takes the place of `ctypes.CDLL`, on a machine that has a driver."""

    def __init__(self):
        self.handles, self.poolings, self.faults = [], [], []
        self.status = {}  # by function: the failure that it is to report
        self.adding = Lock()
        self.callbacks = {
            "cudnnCreate": self._callback("cudnnCreate", POINTER(c_void_p)),
            "cudnnSetStream": self._callback("cudnnSetStream", c_void_p, c_void_p),
            "cudnnPoolingForward": self._callback("cudnnPoolingForward", *[c_void_p] * 8),
        }

    def __call__(self, path, *arguments, **options):
        if path == "libcuda.so.1":
            return self
        library = CDLL(path, *arguments, **options)
        if not str(path).endswith("libcudnn.so.9"):
            return library
        self.real = library
        return self

    def __getitem__(self, name):
        if name not in self.callbacks:
            return self.real[name]
        return ctypes.cast(self.callbacks[name], self.real._FuncPtr)  # untyped, like an export

    def _callback(self, name, *argtypes):
        def guarded(*arguments):
            try:
                return self.status.get(name) or getattr(self, name)(*arguments) or 0
            except Exception as fault:  # ctypes would only print it
                self.faults.append(fault)
                return INTERNAL_ERROR

        return CFUNCTYPE(c_int, *argtypes)(guarded)

    def cudnnCreate(self, result):
        with self.adding:
            self.handles.append(SimpleNamespace(device=current.device, stream=0, busy=Lock()))
            result[0] = len(self.handles)

    def cudnnSetStream(self, handle, stream):
        self.handles[handle - 1].stream = stream or 0

    def cudnnPoolingForward(self, handle, pooling, alpha, x_descriptor, x, beta, y_descriptor, y):
        handle = self.handles[handle - 1]
        assert handle.busy.acquire(blocking=False), "two threads share a handle"
        assert (handle.device, handle.stream) == (current.device, get_current_stream().ptr)
        x, y = self._tensor(x_descriptor, x), self._tensor(y_descriptor, y)
        shape = self._read("cudnnGetPooling2dForwardOutputDim", 4, pooling, x_descriptor)
        assert (y.shape, y.dtype) == (tuple(shape), x.dtype)
        alpha, beta = (at(address, (1,), x.dtype)[0] for address in (alpha, beta))
        assert beta == 0
        self.poolings.append(SimpleNamespace(shape=x.shape, dtype=x.dtype, **vars(handle)))
        with np.errstate(all="ignore"):
            y[...] = alpha * pool(x, *self._read("cudnnGetPooling2dDescriptor", 8, pooling))
        handle.busy.release()
        return NOT_SUPPORTED if len(x) > 65535 else 0

    def _read(self, name, count, *descriptors):
        numbers = [c_int() for _ in range(count)]
        assert self.real[name](*map(c_void_p, descriptors), *map(byref, numbers)) == 0
        return [number.value for number in numbers]

    def _tensor(self, descriptor, address):
        kind, *numbers = self._read("cudnnGetTensor4dDescriptor", 9, descriptor)
        _, c, h, w = shape = numbers[:4]
        assert numbers[4:] == [c * h * w, h * w, w, 1]
        return at(address, shape, np.dtype({0: "float32", 1: "float64"}[kind]))


def at(address, shape, dtype):
    memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def pool(x, mode, propagate_nan, height, width, top, left, down, across):
    def cells(array, outside):
        padded = np.pad(array, [(0, 0), (0, 0), (top, top), (left, left)], constant_values=outside)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (height, width), (2, 3))
        windows = windows[:, :, ::down, ::across]
        return windows.reshape(*windows.shape[:4], -1)

    if mode in (0, 3):
        lowest = np.finfo(x.dtype).min
        return (np.maximum if propagate_nan else np.fmax).reduce(
            cells(x, lowest), -1, initial=lowest
        )
    return cells(x, 0).cumsum(-1)[..., -1] / cells(np.ones_like(x[:1, :1]), mode == 1).sum(-1)
