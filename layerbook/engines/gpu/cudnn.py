"""A ctypes binding of cuDNN 9's pooling and convolution, which CuPy 14 no longer wraps."""

import ctypes
import weakref
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from enum import IntEnum
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any

from layerbook.errors import DeviceError
from layerbook.ops.graph import DOUBLE, FLOAT, HALF

MOST_ELEMENTS = 2**31 - 1  # in one tensor
MOST_SAMPLES = 65535  # descriptors accept more, but pooling then fails


class CudnnError(DeviceError):
    """A call of cuDNN failed. Our kernels may still work."""


class CudnnEnum(IntEnum):
    """Named as in the headers, after CUDNN_."""

    TENSOR_NCHW = 0
    TENSOR_NHWC = 1
    PROPAGATE_NAN = 1
    POOLING_AVERAGE_COUNT_INCLUDE_PADDING = 1
    POOLING_AVERAGE_COUNT_EXCLUDE_PADDING = 2
    POOLING_MAX_DETERMINISTIC = 3
    CROSS_CORRELATION = 1
    TENSOR_OP_MATH = 1  # which for float32 means TF32
    FMA_MATH = 3
    ACTIVATION_RELU = 1
    ACTIVATION_IDENTITY = 5


DATA_TYPES = {FLOAT: 0, DOUBLE: 1, HALF: 2}

# Only algorithms that are deterministic and keep a NaN within the windows that contain it, which
# Winograd and FFT do not. Without autotuning, the first that works is used.
ALGORITHMS = {
    "Forward": {
        "FWD_ALGO_IMPLICIT_PRECOMP_GEMM": 1,
        "FWD_ALGO_IMPLICIT_GEMM": 0,
        "FWD_ALGO_GEMM": 2,
    },
    "BackwardData": {"BWD_DATA_ALGO_1": 1},
    "BackwardFilter": {"BWD_FILTER_ALGO_1": 1},
}

# Each kind of descriptor, and the function that sets one for any number of axes.
_KINDS = {
    "Tensor": "cudnnSetTensorNdDescriptorEx",
    "Filter": "cudnnSetFilterNdDescriptor",
    "Pooling": "cudnnSetPoolingNdDescriptor",
    "Convolution": "cudnnSetConvolutionNdDescriptor",
    "Activation": "cudnnSetActivationDescriptor",
}
_INTS = POINTER(c_int)
_CONVOLVE = [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3]
_MEASURE = [*[c_void_p] * 5, c_int, POINTER(c_size_t)]

# Each function's result and arguments. Handles and descriptors are pointers, and enums are ints.
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetCudartVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
    "cudnnCreate": (c_int, [POINTER(c_void_p)]),
    "cudnnSetStream": (c_int, [c_void_p, c_void_p]),
    **{f"cudnnCreate{kind}Descriptor": (c_int, [POINTER(c_void_p)]) for kind in _KINDS},
    **{f"cudnnDestroy{kind}Descriptor": (c_int, [c_void_p]) for kind in _KINDS},
    _KINDS["Tensor"]: (c_int, [c_void_p, *[c_int] * 3, _INTS]),
    _KINDS["Filter"]: (c_int, [c_void_p, *[c_int] * 3, _INTS]),
    _KINDS["Pooling"]: (c_int, [c_void_p, *[c_int] * 3, *[_INTS] * 3]),
    _KINDS["Convolution"]: (c_int, [c_void_p, c_int, *[_INTS] * 3, c_int, c_int]),
    _KINDS["Activation"]: (c_int, [c_void_p, c_int, c_int, c_double]),
    "cudnnSetConvolutionGroupCount": (c_int, [c_void_p, c_int]),
    "cudnnSetConvolutionMathType": (c_int, [c_void_p, c_int]),
    "cudnnPoolingForward": (c_int, [c_void_p] * 8),
    "cudnnPoolingBackward": (c_int, [c_void_p] * 12),
    **{f"cudnnConvolution{way}": (c_int, _CONVOLVE) for way in ALGORITHMS},
    "cudnnConvolutionBiasActivationForward": (c_int, [*_CONVOLVE, *[c_void_p] * 5]),
    **{f"cudnnGetConvolution{way}WorkspaceSize": (c_int, _MEASURE) for way in ALGORITHMS},
}

# libcudnn only dispatches to these, and aborts the process if it needs one that will not load.
_PARTS = "graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"


def _folder() -> Path:
    """The library folder of NVIDIA's wheel, or an empty path to use the system's search."""
    for wheel in "nvidia-cudnn-cu13", "nvidia-cudnn-cu12":
        with suppress(PackageNotFoundError):
            return Path(str(distribution(wheel).locate_file("nvidia/cudnn/lib")))
    return Path()


class Cudnn:
    """The loaded library. Raises OSError if any part of it that we need will not load."""

    def __init__(self) -> None:
        folder = _folder()
        for part in _PARTS:
            ctypes.CDLL(str(folder / f"libcudnn_{part}.so.9"))
        library = ctypes.CDLL(str(folder / "libcudnn.so.9"))
        self._functions = {name: library[name] for name in SIGNATURES}
        for name, function in self._functions.items():
            function.restype, function.argtypes = SIGNATURES[name]

    def load_cublas(self) -> None:
        """cuDNN loads cuBLASLt in the middle of a call, and aborts the process if it cannot."""
        name = f"libcublasLt.so.{self._functions['cudnnGetCudartVersion']() // 1000}"
        wheels = _folder().parent.parent
        beside = wheels.glob(f"*/lib/{name}") if wheels.is_absolute() else ()
        ctypes.CDLL(str(min(beside, default=name)))

    @property
    def version(self) -> tuple[int, int, int]:
        number = self._functions["cudnnGetVersion"]()
        return number // 10000, number // 100 % 100, number % 100

    def __str__(self) -> str:
        return "cuDNN {}.{}.{}".format(*self.version)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            detail = ctypes.create_string_buffer(500)
            self._functions["cudnnGetLastErrorString"](detail, len(detail))
            words = b"%s %s" % (self._functions["cudnnGetErrorString"](status), detail.value)
            raise CudnnError(f"{name} failed: {words.decode(errors='replace').strip()}")

    def descriptor(self, kind: str, *settings: int | tuple[int, ...]) -> c_void_p:
        """A descriptor that is destroyed with the object returned. It lives in host memory."""
        descriptor = c_void_p()
        self.call(f"cudnnCreate{kind}Descriptor", byref(descriptor))
        destroy = self._functions[f"cudnnDestroy{kind}Descriptor"]
        weakref.finalize(descriptor, destroy, descriptor.value).atexit = False
        given = ((c_int * len(x))(*x) if isinstance(x, tuple) else x for x in settings)
        self.call(_KINDS[kind], descriptor, *given)
        return descriptor
