"""Finds out, once, whether CUDA gives right answers here, and if not, why."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module
from math import inf, nan
from threading import Lock
from typing import Any

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines.gpu.cudnn import Cudnn
from layerbook.engines.gpu.engine import CudaEngine
from layerbook.engines.gpu.runtime import AFTER_FORK, Runtime
from layerbook.errors import DeviceError
from layerbook.ops.graph import FLOAT, Array, Graph, placeholder
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding

_INSTALL = "install layerbook[cuda13], or layerbook[cuda12] for a CUDA 12 driver"
_INITIALIZATION_ERROR, _INSUFFICIENT_DRIVER, _NO_DEVICE = 3, 35, 100  # of cudaError_t

_locks: dict[int, Lock] = {}  # by process: a fork would copy a lock that is held, but no holder


@cache
def has_driver() -> bool:
    """A quick first test, which neither imports CuPy nor starts CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def cuda_engine(number: int | None = None) -> CudaEngine:
    """The engine for a GPU, by default the caller's current one. Raises with the reason."""
    with _locks.setdefault(os.getpid(), Lock()):
        verdict = _verdict(number)
    if isinstance(verdict, str):
        raise DeviceError(verdict)
    verdict.runtime.check_process()
    return verdict


@cache
def _verdict(number: int | None) -> CudaEngine | str:
    try:
        cupy = _cupy()
        _check_device(cupy, number)
        engine = CudaEngine(Runtime(cupy, _cudnn(), number))
        _try_kernel(engine.runtime)
        _try_pooling(engine)
    except DeviceError as error:
        return str(error)
    except Exception as error:  # a half-working install can raise anything, anywhere
        return f"CuPy is broken ({_gist(error)})"
    return engine


def _cupy() -> Any:
    if sys.platform != "linux":
        raise DeviceError("the CUDA engine needs Linux")
    problems = [] if has_driver() else ["no NVIDIA driver (libcuda.so.1 does not load)"]
    try:
        cupy = import_module("cupy")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            problems.append(f"CuPy is not installed ({_INSTALL})")
        else:
            problems.append(f"CuPy is broken ({_gist(error)})")
    if problems:
        raise DeviceError(", and ".join(problems))
    return cupy


def _check_device(cupy: Any, number: int | None) -> None:
    cuda = cupy.cuda.runtime
    try:
        count = cuda.getDeviceCount()
    except cuda.CUDARuntimeError as error:
        # A library that is no driver at all has this status too, and version 0.
        if error.status == _INSUFFICIENT_DRIVER and (version := cuda.driverGetVersion()):
            raise DeviceError(
                f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, too old "
                "for this CuPy; update it, or install the CuPy that matches it"
            ) from error
        if error.status != _NO_DEVICE:
            hint = f". {AFTER_FORK}" if error.status == _INITIALIZATION_ERROR else ""
            raise DeviceError(f"CUDA does not start ({_gist(error)}){hint}") from error
        count = 0
    if count == 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r:.60})"
        raise DeviceError(f"the NVIDIA driver finds no device{hint}")
    if number is not None and number >= count:
        raise DeviceError(f"there is no such device; the last is cuda:{count - 1}")


@cache
def _cudnn() -> Cudnn:
    try:
        return Cudnn()
    except (OSError, AttributeError) as error:
        raise DeviceError(f"cuDNN 9 does not load ({error}); {_INSTALL}") from error


def _try_kernel(runtime: Runtime) -> None:
    """CuPy compiles on first use, so only now does it miss NVRTC or the CUDA headers."""
    with runtime.active():
        x = runtime.cupy.asarray(np.array([1.5, -3], FLOAT))
        _expect("a CuPy kernel", to_host(runtime.cupy.multiply(x, x)), [2.25, 9])


def _try_pooling(engine: CudaEngine) -> None:
    cells = np.array([[[[-4, -2, 1, nan, -inf, -inf], [-1, -3, 2, 3, -inf, -inf]]]], FLOAT)
    x, windows = placeholder(cells.shape, FLOAT), (Sliding.fit(2, 2, 2), Sliding.fit(6, 2, 2))
    plan = engine.prepare(Graph((x,), (Pool("Max", windows)(x), Pool("Sum", windows)(x))))
    results = np.ravel([to_host(y) for y in plan([engine.adopt(cells)])])
    _expect("a cuDNN pooling", results, [-1, nan, -inf, -10, nan, -inf])


def _expect(what: str, actual: Array, expected: list[float]) -> None:
    if not np.allclose(actual, expected, equal_nan=True):
        raise DeviceError(f"{what} gave {actual.tolist()}, not {expected}")


def _gist(error: Exception) -> str:
    """On one line, without the rules that CuPy draws around its import errors."""
    words = " ".join(word for word in str(error).split() if word.strip("=-"))
    return f"{type(error).__name__}: {words:.400}"
