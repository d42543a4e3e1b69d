"""Detects the NVIDIA driver, so that machines without one import no more of the engine."""

import ctypes
from functools import cache


@cache
def has_driver() -> bool:
    """A quick first test, which neither imports CuPy nor starts CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
