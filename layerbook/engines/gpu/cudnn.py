"""A ctypes binding of cuDNN 9's pooling, which CuPy 14 no longer wraps. It knows only addresses."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from importlib.metadata import PackageNotFoundError, distribution
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from layerbook.errors import DeviceError
from layerbook.ops.graph import DOUBLE, FLOAT, DType, Shape

MOST_ELEMENTS = 2**31 - 1  # in one tensor
MOST_SAMPLES = 65535  # a descriptor takes more, but the pooling then fails


class Mode(IntEnum):
    """cudnnPoolingMode_t."""

    AVERAGE_COUNT_INCLUDE_PADDING = 1
    AVERAGE_COUNT_EXCLUDE_PADDING = 2
    MAX_DETERMINISTIC = 3


DATA_TYPES = {FLOAT: 0, DOUBLE: 1}
TENSOR_NCHW = 0
PROPAGATE_NAN = 1

# Each function's result and arguments. Handles and descriptors are pointers, and enums are ints.
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
    "cudnnCreate": (c_int, [POINTER(c_void_p)]),
    "cudnnSetStream": (c_int, [c_void_p, c_void_p]),
    "cudnnCreateTensorDescriptor": (c_int, [POINTER(c_void_p)]),
    "cudnnSetTensor4dDescriptor": (c_int, [c_void_p, *[c_int] * 6]),
    "cudnnDestroyTensorDescriptor": (c_int, [c_void_p]),
    "cudnnCreatePoolingDescriptor": (c_int, [POINTER(c_void_p)]),
    "cudnnSetPooling2dDescriptor": (c_int, [c_void_p, *[c_int] * 8]),
    "cudnnDestroyPoolingDescriptor": (c_int, [c_void_p]),
    "cudnnPoolingForward": (c_int, [c_void_p] * 8),
}

# libcudnn only dispatches to these, and aborts the process if it needs one that will not load.
_PARTS = "graph", "ops", "heuristic", "engines_precompiled", "engines_runtime_compiled"


def _folder() -> Path:
    """Where NVIDIA's wheel has the libraries. Without it, no folder: the system's loader looks."""
    for wheel in "nvidia-cudnn-cu13", "nvidia-cudnn-cu12":
        with suppress(PackageNotFoundError):
            return Path(str(distribution(wheel).locate_file("nvidia/cudnn/lib")))
    return Path()


class Cudnn:
    """The loaded library. Raises OSError if any part of it that pooling needs will not load."""

    def __init__(self) -> None:
        folder = _folder()
        for part in _PARTS:
            ctypes.CDLL(str(folder / f"libcudnn_{part}.so.9"))
        library = ctypes.CDLL(str(folder / "libcudnn.so.9"))
        self._functions = {name: library[name] for name in SIGNATURES}
        for name, function in self._functions.items():
            function.restype, function.argtypes = SIGNATURES[name]
        self._idle_handles: defaultdict[int, list[c_void_p]] = defaultdict(list)

    @property
    def version(self) -> str:
        number = self._functions["cudnnGetVersion"]()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            detail = ctypes.create_string_buffer(500)
            self._functions["cudnnGetLastErrorString"](detail, len(detail))
            words = b"%s %s" % (self._functions["cudnnGetErrorString"](status), detail.value)
            raise DeviceError(f"{name} failed: {words.decode(errors='replace').strip()}")

    def descriptor(self, kind: str, setter: str, *settings: int) -> c_void_p:
        """A descriptor that is destroyed with the object returned. It lives in host memory."""
        descriptor = c_void_p()
        self.call(f"cudnnCreate{kind}Descriptor", byref(descriptor))
        destroy = self._functions[f"cudnnDestroy{kind}Descriptor"]
        weakref.finalize(descriptor, destroy, descriptor.value).atexit = False
        self.call(setter, descriptor, *settings)
        return descriptor

    def tensor(self, shape: Shape, dtype: DType) -> c_void_p:
        """The descriptor of a contiguous (N, C, H, W) array."""
        settings = TENSOR_NCHW, DATA_TYPES[dtype], *shape
        return self.descriptor("Tensor", "cudnnSetTensor4dDescriptor", *settings)

    @contextmanager
    def handle(self, device: int, stream: int) -> Iterator[c_void_p]:
        """The loan of a handle for the current device, whose work goes to this stream.

        No two threads may use a handle at once. Lending them, rather than giving each thread its
        own, spares short-lived threads from making one, and none is ever destroyed after a fork.
        """
        idle = self._idle_handles[device]
        try:
            handle = idle.pop()
        except IndexError:
            self.call("cudnnCreate", byref(handle := c_void_p()))
        try:
            self.call("cudnnSetStream", handle, stream)
            yield handle
        finally:
            idle.append(handle)


class Axis(NamedTuple):
    """Windows as cuDNN places them: no dilation, and the same padding at both ends."""

    length: int
    window: int
    padding: int
    stride: int

    @property
    def padded(self) -> int:
        return self.length + 2 * self.padding

    @property
    def pooled(self) -> int:
        return (self.padded - self.window) // self.stride + 1


class Pooling:
    """`y = alpha * pool(x)` on contiguous arrays, in as many calls as cuDNN's limits require."""

    def __init__(
        self,
        cudnn: Cudnn,
        mode: Mode,
        batch: Shape,
        axes: tuple[Axis, Axis],
        dtype: DType,
        alpha: float = 1,
    ) -> None:
        # cuDNN accepts a window of nothing but padding, and answers with nonsense.
        assert all(0 <= axis.padding < axis.window for axis in axes)
        if (cells := prod(axis.padded for axis in axes)) > MOST_ELEMENTS:
            raise DeviceError(
                f"cuDNN takes {MOST_ELEMENTS} cells in a band at most, and this one needs {cells}"
            )
        self._cudnn = cudnn
        lengths, window, padding, stride = zip(*axes)
        pooled = tuple(axis.pooled for axis in axes)
        settings = mode, PROPAGATE_NAN, *window, *padding, *stride
        self._descriptor = cudnn.descriptor("Pooling", "cudnnSetPooling2dDescriptor", *settings)
        # These are read as the tensors' type; a double 1.0 read as a float is 0.
        scalar = c_double if dtype == DOUBLE else c_float
        self._alpha, self._beta = byref(scalar(alpha)), byref(scalar(0))
        self._pieces = [
            [
                (cudnn.tensor((*shape, *plane), dtype), first * prod(plane) * dtype.itemsize)
                for plane in (lengths, pooled)
            ]
            for first, shape in _pieces(batch, MOST_ELEMENTS // cells)
        ]

    def __call__(self, handle: c_void_p, x: int, y: int) -> None:
        for (x_descriptor, x_offset), (y_descriptor, y_offset) in self._pieces:
            source = self._alpha, x_descriptor, x + x_offset
            target = self._beta, y_descriptor, y + y_offset
            self._cudnn.call("cudnnPoolingForward", handle, self._descriptor, *source, *target)


def _pieces(batch: Shape, most_planes: int) -> Iterator[tuple[int, Shape]]:
    """Each call's first plane and (samples, bands). Planes are pooled apart, so any cut will do."""
    first, planes = 0, prod(batch)
    while first < planes:
        room = min(planes - first, most_planes)
        bands = min(batch[1], room, MOST_SAMPLES)  # no limit is published; assume the same
        samples = min(room // bands, MOST_SAMPLES)
        yield first, (samples, bands)
        first += samples * bands
