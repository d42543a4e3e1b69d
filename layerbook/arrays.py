"""Users' arrays on their way in and out. CuPy is recognised without being imported."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from layerbook.errors import DeviceError, LayerbookError
from layerbook.ops.graph import Array
from layerbook.ops.types import DType, is_float

_DLPACK_CUDA = 2, 13  # a GPU's own memory, and managed memory


def on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(array, getattr(cupy, "ndarray", ()))


def to_host(array: Any) -> Array:
    if not on_gpu(array):
        return np.asarray(array)
    with array.device:  # so that the copy waits for the current stream of the array's own GPU
        return np.asarray(array.get())


def converted(array: Any, dtype: DType) -> Any:
    """The array in this type, on the device where it is."""
    if not on_gpu(array):
        return array.astype(dtype, copy=False)
    try:
        with array.device:
            return array.astype(dtype, copy=False)
    except MemoryError as error:  # CuPy's own
        name = f"cuda:{array.device.id}"
        raise DeviceError(f"{name} is out of memory; use a smaller batch. {error}") from error


def like_inputs(array: Any, gpu: bool) -> Any:
    """A result as a CuPy array if the inputs were, and otherwise as a NumPy array."""
    if not gpu:
        return array if type(array) is np.ndarray else to_host(array)
    # CuPy's `asarray` would move a result that is on another GPU to the current one.
    return array if on_gpu(array) else sys.modules["cupy"].asarray(array)


def numeric(array: Any, what: str) -> Any:
    """Anything array-like as a NumPy or CuPy array of real numbers."""
    if isinstance(array, np.ma.MaskedArray):
        raise LayerbookError(f"{what} is a masked array; fill it first, or the mask would be lost")
    try:
        array = array if type(array) is np.ndarray else _wrapped(array)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise LayerbookError(f"{what} is not an array of numbers: {error}") from error
    if not (array.dtype.kind in "biu" or is_float(array.dtype)) or array.dtype.itemsize > 8:
        raise LayerbookError(f"{what} must hold integers or floats, got {array.dtype}")
    return array


def _wrapped(array: Any) -> Any:
    if on_gpu(array):
        return array
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] not in _DLPACK_CUDA:
        return np.asarray(array)
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise LayerbookError(
            "an array on a GPU needs CuPy; install layerbook[cuda13], or move the array to the host"
        ) from error
    return cupy.from_dlpack(array)
