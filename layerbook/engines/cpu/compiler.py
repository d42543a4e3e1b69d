"""Compiles a kernel to an object file, always with Numba's default settings.

Numba's settings are process-wide, and some are fixed at import. Many would break or slow our
kernels, such as NUMBA_DISABLE_JIT, NUMBA_OPT and NUMBA_BOUNDSCHECK. If the user may have changed
any, a subprocess compiles instead, and the user's own Numba is left alone.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from layerbook.engines.cpu import backend, target
from layerbook.errors import DeviceError

# Numba's settings, recorded if this module was the first to import it.
_default_settings: dict[str, Any] = {}


def compiled(name: str, settings: tuple[Hashable, ...], symbol: str) -> bytes:
    """An object file that defines `symbol`. Only one thread may call this at a time."""
    with _without_garbage_collection():
        if _numba_is_at_its_defaults():
            return _compiled_here(name, settings, symbol)
    return _compiled_by_helper(name, settings, symbol)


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


def _compiled_here(name: str, settings: tuple[Hashable, ...], symbol: str) -> bytes:
    module_name, factory = name.split(".")
    module = importlib.import_module(f"{__package__}.kernels.{module_name}")
    modules = getattr(module, factory)(*settings)
    return backend.object_code(modules, symbol, target.NAME, target.FEATURES)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes so many short-lived objects that collecting took an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compiled_by_helper(*request: Any) -> bytes:
    helper = None
    try:
        helper = _helper(os.getpid())
        assert helper.stdin and helper.stdout
        helper.stdin.write(pickle.dumps(request))
        helper.stdin.flush()
        return bytes(pickle.load(helper.stdout))
    except BaseException as error:
        # Discard the subprocess. After Ctrl-C, its late answer would be read as the answer to the
        # next request.
        _helper.cache_clear()
        if helper:
            _stop(helper)
        if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
            raise DeviceError(
                f"the process that compiles kernels failed on {request[0]} for {target.NAME}: "
                f"{error}; unset any NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, or use device reference"
            ) from error
        raise


@cache
def _helper(owner: int) -> "subprocess.Popen[bytes]":
    """The compiler subprocess, cached by process id so that a fork does not share its pipes."""
    here = Path(__file__).parent
    folders = [str(here.parents[2]), *filter(None, sys.path)]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in folders)
    if target.IS_CHOSEN:
        environment |= {"NUMBA_CPU_NAME": target.NAME, "NUMBA_CPU_FEATURES": target.FEATURES}
    helper = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        cwd=here,  # a folder with no .numba_config.yaml
        start_new_session=True,  # so that Ctrl-C reaches only the user's process
    )
    atexit.register(lambda: _stop(helper) if os.getpid() == owner else None)
    return helper


def _stop(helper: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), helper:  # leaving it closes the pipes and waits
        helper.kill()


def serve() -> None:
    """The compiler subprocess's main loop: answer requests until the parent exits."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            answers.write(pickle.dumps(_compiled_here(*pickle.load(sys.stdin.buffer))))
            answers.flush()
