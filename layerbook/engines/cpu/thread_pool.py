"""The process-wide thread pool. Workers run only machine code, and never take the GIL."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library
from layerbook.ops.graph import Array

MOST_THREADS = 1024
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_NAME, _FAST_CALL = ctypes.create_string_buffer(b"run_plan"), 0x80  # METH_FASTCALL
# All in Python's stable ABI. Its locks are portable, and work without the GIL.
_PYTHON_FUNCTIONS = {
    at.LOCK: "PyThread_acquire_lock",
    at.UNLOCK: "PyThread_release_lock",
    at.RELEASE_GIL: "PyEval_SaveThread",
    at.ACQUIRE_GIL: "PyEval_RestoreThread",
    at.MAKE_INTEGER: "PyLong_FromLongLong",
}


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python(name: str, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


def _builtin(address: int, first: Array) -> Callable[..., int]:
    """Wrap machine code as a builtin with `first` as its self, avoiding ctypes' call overhead."""
    name, definition = ctypes.addressof(_NAME), _immortal(4)  # a PyMethodDef
    definition[:3] = name, address, _FAST_CALL
    types = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    make = ctypes.PYFUNCTYPE(*types)(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(definition.ctypes.data, first, None)  # type: ignore[no-any-return]


def _immortal(words: int) -> Array:
    """Zeroed words that are never freed, since workers read them until the process exits."""
    address = _python("PyMem_Calloc", ctypes.c_size_t, ctypes.c_size_t)(words, 8)
    return np.asarray((ctypes.c_int64 * words).from_address(address))


class ThreadPool:
    def __init__(self) -> None:
        self.words = _immortal(at.WORKERS + MOST_THREADS * at.LINE)
        library.address("thread_pool.worker_loop")  # so that both are compiled together
        self.run_plan = _builtin(library.entry_point("thread_pool.run_plan"), self.words)
        self._worker_loop = _KERNEL(library.entry_point("thread_pool.worker_loop"))
        self.reset()

    def reset(self) -> None:
        """Start with no workers. Also called after a fork, whose child has no threads."""
        self.words[:] = 0
        if sys.platform == "win32":
            self.words[at.YIELD] = _address_of(ctypes.windll.kernel32.SwitchToThread)
        else:
            self.words[at.YIELD] = _address_of(ctypes.CDLL(None).sched_yield)
        for place, name in _PYTHON_FUNCTIONS.items():
            self.words[place] = _address_of(ctypes.pythonapi[name])
        self.threads, self._growing = 1, threading.Lock()

    def grow(self, threads: int) -> None:
        with self._growing:
            for worker in range(self.threads, threads):
                sleep_lock = _python("PyThread_allocate_lock")()
                _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(sleep_lock, 1)
                self.words[at.WORKERS + worker * at.LINE + at.SLEEP_LOCK] = sleep_lock
                arguments, name = (self.words.ctypes.data, worker, 0), f"layerbook-{worker}"
                with contextlib.suppress(RuntimeError):  # if it cannot start, others steal its work
                    threading.Thread(None, self._worker_loop, name, arguments, daemon=True).start()
            self.threads = max(self.threads, threads)


@cache
def thread_pool() -> ThreadPool:
    made = ThreadPool()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=made.reset)
    return made
