"""Tests once per process whether a GPU is usable and gives right answers, and if not, why."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from layerbook.arrays import to_host
from layerbook.engines.gpu.cuda import Cuda
from layerbook.engines.gpu.cudnn import Cudnn
from layerbook.engines.gpu.driver import has_driver
from layerbook.engines.gpu.engine import GpuEngine
from layerbook.engines.gpu.handles import Handles
from layerbook.engines.gpu.library import Library
from layerbook.engines.gpu.opencl import OpenCl, ranked_devices
from layerbook.engines.gpu.runtime import AFTER_FORK, Runtime
from layerbook.errors import DeviceError
from layerbook.ops.graph import FLOAT, Graph, placeholder
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding

T = TypeVar("T")

_INSTALL = "install layerbook[cuda13], or layerbook[cuda12] for a CUDA 12 driver"
_INITIALIZATION_ERROR, _INSUFFICIENT_DRIVER, _NO_DEVICE = 3, 35, 100  # of cudaError_t
_TURING = 7, 5  # the least compute capability for CUDA 13, and for cuDNN from 9.11

_locks: dict[int, Lock] = {}  # by process id: a fork could inherit a held lock
_verdicts: dict[tuple[Any, ...], Any] = {}  # each probe's result or error message
_users: dict[str, int] = {}  # the process that first used each package


def cuda_runtime(number: int | None = None) -> Cuda:
    """A GPU, by default the caller's current one. Raises with the reason if it is no use."""
    cupy = _once("CuPy", _started_cupy)
    if number is None:
        return _once("CuPy", _cuda, cupy, "cuda", cupy.cuda.runtime.getDevice())
    return _once("CuPy", _cuda, cupy, f"cuda:{number}", number)


def cudnn_handles(runtime: Cuda) -> Handles:
    """cuDNN on a GPU. Raises with the reason if it is no use."""
    return _once("cuDNN", _cudnn, runtime)


def cuda_engine(number: int | None = None, cudnn: str = "timed", tf32: bool = False) -> GpuEngine:
    runtime = cuda_runtime(number)
    if cudnn == "never":
        return GpuEngine(runtime)
    try:
        return GpuEngine(runtime, Library(cudnn_handles(runtime), cudnn == "timed", tf32))
    except DeviceError as error:
        return GpuEngine(runtime, note=f"cuDNN is not used: {error}")


def opencl_devices() -> list[Any]:
    return _once("OpenCL", _opencl_devices)


def opencl_engine(number: int | None = None) -> GpuEngine:
    found = opencl_devices()
    if number is not None and number >= len(found):
        raise DeviceError(f"there is no such device; the last is opencl:{len(found) - 1}")
    name = "opencl" if number is None else f"opencl:{number}"
    return GpuEngine(_once("OpenCL", _opencl, name, found[number or 0]))


def _once(package: str, probe: Callable[..., T], *arguments: Any) -> T:
    key, process = (probe, *arguments), os.getpid()
    if _users.get(package, process) != process:
        raise DeviceError(AFTER_FORK)
    with _locks.setdefault(process, Lock()):
        if key not in _verdicts:
            try:
                _verdicts[key] = probe(*arguments)
                _users[package] = process
            except DeviceError as error:
                _verdicts[key] = str(error)
            except Exception as error:  # a half-working install can raise anything, anywhere
                _verdicts[key] = f"{package} is broken ({_gist(error)})"
    verdict: T | str = _verdicts[key]
    if isinstance(verdict, str):
        raise DeviceError(verdict)
    return verdict


def _opencl_devices() -> list[Any]:
    try:
        cl = import_module("pyopencl")
    except ModuleNotFoundError:
        raise DeviceError("PyOpenCL is not installed (install layerbook[opencl])") from None
    try:
        found = ranked_devices(cl)
    except cl.LogicError:  # how a loader says that it has no platform
        found = []
    if not found:
        raise DeviceError("there is no OpenCL device; install your GPU maker's OpenCL driver")
    return found


def _opencl(name: str, device: Any) -> OpenCl:
    _try_a_kernel(runtime := OpenCl(name, import_module("pyopencl"), device))
    return runtime


def _cuda(cupy: Any, name: str, number: int) -> Cuda:
    if number >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise DeviceError(f"there is no such device; the last is cuda:{count - 1}")
    runtime = Cuda(name, cupy, number)
    if runtime.capability < _TURING and cupy.cuda.nvrtc.getVersion()[0] >= 13:
        raise DeviceError(
            f"{runtime.gpu} is too old for CUDA 13, which starts at sm_75; install "
            'layerbook[cuda12] and "nvidia-cudnn-cu12<9.11" in its place'
        )
    _try_a_kernel(runtime)
    return runtime


def _try_a_kernel(runtime: Runtime) -> None:
    x = placeholder((1, 1, 5), FLOAT)
    plan = GpuEngine(runtime).prepare(Graph((x,), (Pool("Avg", (Sliding.fit(5, 2, 1),))(x),)))
    if to_host(plan([np.array([[[1, 3, 7, 9, 2]]], FLOAT)])[0]).tolist() != [[[2, 5, 8, 5.5]]]:
        raise DeviceError("a kernel gave wrong values")


def _started_cupy() -> Any:
    if sys.platform != "linux":
        raise DeviceError("the CUDA engine needs Linux")
    problems = [] if has_driver() else ["no NVIDIA driver (libcuda.so.1 does not load)"]
    try:
        cupy = import_module("cupy")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            problems.append(f"CuPy is not installed ({_INSTALL})")
        else:  # CuPy wraps the reason in a page of advice
            problems.append(f"CuPy is broken ({_gist(error.__cause__ or error)})")
    if problems:
        raise DeviceError(", and ".join(problems))
    _check_driver(cupy)
    return cupy


def _check_driver(cupy: Any) -> None:
    cuda = cupy.cuda.runtime
    try:
        count = cuda.getDeviceCount()
    except cuda.CUDARuntimeError as error:
        # A stub libcuda gives this status too, but with version 0.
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


def _cudnn(runtime: Cuda) -> Handles:
    try:
        cudnn = Cudnn()
        cudnn.load_cublas()
    except (OSError, AttributeError) as error:
        raise DeviceError(f"cuDNN 9 does not load ({error}); {_INSTALL}") from error
    if runtime.capability < _TURING and cudnn.version >= (9, 11):
        raise DeviceError(
            f'{runtime.gpu} is too old for {cudnn}; install "nvidia-cudnn-cu12<9.11", which is the '
            "last for GPUs before sm_75"
        )
    return Handles(runtime, cudnn)


def _gist(error: BaseException) -> str:
    """An error's text on one line, without the separator lines that CuPy adds."""
    words = " ".join(word for word in str(error).split() if word.strip("=-"))
    return f"{type(error).__name__}: {words:.400}"
