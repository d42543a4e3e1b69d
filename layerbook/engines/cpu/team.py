"""The process's helper threads. They live in machine code, and never need the interpreter."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import library

MOST_THREADS = 1024
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python(name: str, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


class Team:
    def __init__(self) -> None:
        # Never freed, since helpers read it until the process ends.
        words = at.SEATS + MOST_THREADS * at.LINE
        self.address: int = _python("PyMem_Calloc", ctypes.c_size_t, ctypes.c_size_t)(words, 8)
        self._words = (ctypes.c_int64 * words).from_address(self.address)
        self.lead: Callable[[int, int, int], None] = _KERNEL(library.address("team.lead"))
        self.reset()

    def reset(self) -> None:
        """Start with no helpers, as the child of a fork must."""
        ctypes.memset(self.address, 0, ctypes.sizeof(self._words))
        if sys.platform == "win32":
            self._words[at.YIELD] = _address_of(ctypes.windll.kernel32.SwitchToThread)
        else:
            self._words[at.YIELD] = _address_of(ctypes.CDLL(None).sched_yield)
        # Python's own locks are portable, and work without the interpreter.
        self._words[at.LOCK] = _address_of(ctypes.pythonapi.PyThread_acquire_lock)
        self._words[at.UNLOCK] = _address_of(ctypes.pythonapi.PyThread_release_lock)
        # NumPy's ABI puts the address of an array's data straight after the object's header.
        self._words[at.DATA_OFFSET] = object.__basicsize__
        self.threads, self._growing = 1, threading.Lock()

    def grow(self, threads: int) -> None:
        follow = _KERNEL(library.address("team.follow"))
        with self._growing:
            for seat in range(self.threads, threads):
                bed = _python("PyThread_allocate_lock")()
                _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(bed, 1)
                self._words[at.SEATS + seat * at.LINE + at.BED] = bed
                arguments, name = (self.address, seat, 0), f"layerbook-{seat}"
                with contextlib.suppress(RuntimeError):  # with no thread to be had, others do more
                    threading.Thread(target=follow, args=arguments, name=name, daemon=True).start()
            self.threads = max(self.threads, threads)


@cache
def team() -> Team:
    made = Team()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=made.reset)
    return made
