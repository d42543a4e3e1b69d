"""Compiles kernels to object files: Numba lowers each to IR, and then LLVM makes machine code.

The two halves take about as long as each other, so when a model needs many kernels, a subprocess
runs LLVM on one while Numba lowers the next.

Numba's settings are process-wide, and some are fixed at import. Many would break or slow our
kernels, such as NUMBA_DISABLE_JIT, NUMBA_OPT and NUMBA_BOUNDSCHECK. If the user may have changed
any, a subprocess lowers kernels instead, and the user's own Numba is left alone.
"""

import contextlib
import gc
import importlib
import os
import queue
import sys
import threading
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from layerbook.engines.cores import cores, within_quota
from layerbook.engines.cpu import backend, target
from layerbook.engines.cpu.helper import FAILURES, Helper
from layerbook.errors import DeviceError

# Characters of IR that take LLVM about a quarter of a second. A helper starts in a third of it.
_WORTH_A_HELPER = 700_000

# Numba's settings, recorded if this module was the first to import it.
_default_settings: dict[str, Any] = {}


class Backlog:
    """Kernels that are lowered, and wait for LLVM. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[Any, ...]] = {}
        self._objects: dict[str, bytes] = {}
        self._unclaimed: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._size = 0
        self._thread: threading.Thread | None = None

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._requests

    def add(self, name: str, settings: tuple[Hashable, ...], symbol: str) -> None:
        """Start on `kernels.<name>(*settings)`, whose object file will define `symbol`."""
        modules = lowered(name, settings)
        self._requests[symbol] = modules, symbol, target.NAME, target.FEATURES
        self._unclaimed.put(symbol)
        self._size += sum(map(len, modules))
        if not self._thread and self._size > _WORTH_A_HELPER and _can_compile_in_parallel():
            thread = threading.Thread(None, self._feed_helper, "layerbook-llvm", daemon=True)
            with contextlib.suppress(RuntimeError):  # if it cannot start, `objects` does it all
                thread.start()
                self._thread = thread

    def objects(self) -> dict[str, bytes]:
        """Every object file, by symbol. This thread shares what is left, and the helper ends."""
        try:
            with contextlib.suppress(queue.Empty):
                while symbol := self._unclaimed.get_nowait():
                    self._objects[symbol] = backend.object_code(*self._requests[symbol])
        finally:
            self._unclaimed.put(None)
        if self._thread:
            self._thread.join()
        for symbol in self._requests.keys() - self._objects.keys():  # if the helper failed
            self._objects[symbol] = backend.object_code(*self._requests[symbol])
        return self._objects

    def _feed_helper(self) -> None:
        with contextlib.suppress(*FAILURES):
            helper = Helper(backend.object_code, os.environ, quiet=True)
            try:
                while symbol := self._unclaimed.get():
                    self._objects[symbol] = helper(*self._requests[symbol])
            finally:
                helper.stop()


def _can_compile_in_parallel() -> bool:
    # In a frozen application, or a server that embeds Python, the executable is something else.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False) and within_quota(cores()) > 1


def lowered(name: str, settings: tuple[Hashable, ...]) -> list[str]:
    """The modules of LLVM IR of `kernels.<name>(*settings)`."""
    if _numba_is_at_its_defaults():
        return _lowered_here(name, settings)
    return _lowered_by_helper(name, settings)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes so many short-lived objects that collecting took a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def _numba_is_at_its_defaults() -> bool:
    variables = any(name.startswith("NUMBA_") for name in os.environ)
    if variables or target.IS_CHOSEN or os.path.isfile(".numba_config.yaml"):
        return False
    imported_here = "numba" not in sys.modules
    config = importlib.import_module("numba.core.config")
    settings = {name: value for name, value in vars(config).items() if name.isupper()}
    if imported_here:
        _default_settings.update(settings)
    return settings == _default_settings


@_without_garbage_collection()
def _lowered_here(name: str, settings: tuple[Hashable, ...]) -> list[str]:
    module_name, factory = name.split(".")
    module = importlib.import_module(f"layerbook.engines.cpu.kernels.{module_name}")
    modules: list[str] = getattr(module, factory)(*settings)
    return modules


def _lowered_by_helper(name: str, settings: tuple[Hashable, ...]) -> list[str]:
    helper = None
    try:
        helper = _helper(os.getpid())
        return list(helper(name, settings))
    except BaseException as error:
        # Discard the subprocess. After Ctrl-C, its late answer would be read as the answer to the
        # next request.
        _helper.cache_clear()
        if helper:
            helper.stop()
        if isinstance(error, FAILURES):
            raise DeviceError(
                f"the process that compiles kernels failed on {name} for {target.NAME}: "
                f"{error}; unset any NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, or use device reference"
            ) from error
        raise


@cache
def _helper(owner: int) -> Helper:
    """The subprocess that runs Numba, cached by process id so that a fork has its own."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    if target.IS_CHOSEN:
        environment |= {"NUMBA_CPU_NAME": target.NAME, "NUMBA_CPU_FEATURES": target.FEATURES}
    return Helper(_lowered_here, environment)
