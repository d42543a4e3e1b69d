"""The kernel cache: Numba compiles each kernel on first use, and its object code is saved.

Numba's own cache is not used. It misses changes in files that a kernel calls into, it cannot safely
tell generated kernels apart, and importing Numba takes longer than twenty runs of ResNet-50. When
every kernel is cached, Numba is never imported.
"""

import contextlib
import ctypes
import hashlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from layerbook.engines.cache import cache_folder
from layerbook.engines.cpu import backend, compiler, target
from layerbook.errors import LayerbookError

_DIGEST = 32  # each file starts with a SHA-256, since corrupt code would crash the process
_addresses: dict[tuple[Hashable, ...], int] = {}  # of the kernels that are ready to call
_slots: defaultdict[str, ctypes.c_int64] = defaultdict(ctypes.c_int64)  # by symbol; 0 until loaded
_backlog = compiler.Backlog()
_lock = threading.RLock()


class _Awaited(threading.local):
    def __init__(self) -> None:
        self.kernels: dict[tuple[Hashable, ...], str] = {}  # the symbol of each


_awaited = _Awaited()  # what this thread has asked for since it last called `link`


def address(name: str, *settings: Hashable) -> int:
    """The address of a slot for the entry point of the kernel `kernels.<name>(*settings)`.

    Kernels are called through slots, so that planning can go on while they compile. The same
    thread must call `link` to fill them.
    """
    key = (name, *settings)
    if key in _addresses:
        return _addresses[key]
    with _lock:
        if key not in _awaited.kernels:
            digest = hashlib.sha256(repr((_build_key(), key)).encode()).hexdigest()
            symbol = f"{name.replace('.', '_')}_{digest[:24]}"
            _request(key, symbol)
            _awaited.kernels[key] = symbol
        return ctypes.addressof(_slots[_awaited.kernels[key]])


def link() -> None:
    """Finish every kernel that this thread has asked for."""
    global _backlog
    if not (kernels := _awaited.kernels):
        return
    _awaited.kernels = {}
    with _lock:
        for key, symbol in kernels.items():  # Ctrl-C or an error in another thread may lose some
            _request(key, symbol)
        backlog, _backlog = _backlog, compiler.Backlog()
        for symbol, code in backlog.objects().items():
            _write(folder() / symbol, code)
            _load(symbol, code)
        _addresses.update(
            {key: ctypes.addressof(_slots[symbol]) for key, symbol in kernels.items()}
        )


def entry_point(name: str) -> int:
    """The address of a kernel's machine code, for calling it from Python."""
    slot = address(name)
    link()
    return ctypes.c_int64.from_address(slot).value


def folder() -> Path:
    return cache_folder() / "kernels"


def saved() -> int:
    """How many kernels this process has used. It is an error if the cache lacks any of them."""
    if not all(_read(folder() / symbol) for symbol in _slots):
        raise LayerbookError(
            f"cannot write kernels to {folder()}; set LAYERBOOK_CACHE to a writable folder"
        )
    return len(_slots)


def _request(key: tuple[Any, ...], symbol: str) -> None:
    if _slots[symbol].value or symbol in _backlog:
        return
    if code := _read(folder() / symbol):
        _load(symbol, code)
    else:
        _announce()
        _backlog.add(key[0], key[1:], symbol)


def _load(symbol: str, code: bytes) -> None:
    loader = _loader()
    loader.add_object_file(binding.ObjectFileRef.from_data(code))
    loader.finalize_object()
    _slots[symbol].value = loader.get_function_address(symbol)


def _after_fork() -> None:
    global _backlog
    _backlog = compiler.Backlog()  # the old one's thread and helper are the parent's
    _lock.release()


if hasattr(os, "register_at_fork"):  # never fork in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


@cache
def _build_key() -> str:
    """Everything that a kernel's machine code depends on, apart from its own settings."""
    here = Path(__file__).parent
    names = "arguments.py", "backend.py", "compiler.py", "library.py", "target.py"
    sources = [*sorted(here.glob("kernels/*.py")), *(here / name for name in names)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    machine = binding.get_process_triple(), target.NAME, target.FEATURES
    return repr((digest.hexdigest(), machine, binding.llvm_version_info))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST] else None


def _write(path: Path, code: bytes) -> None:
    # If the cache is read-only, each process compiles for itself.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)


@cache
def _announce() -> None:
    message = "layerbook: compiling kernels for this processor; later runs will reuse them"
    logging.getLogger("layerbook").warning(message)


@cache
def _loader() -> Any:
    """The JIT linker. It is never freed, because idle workers wait inside code that it owns."""
    machine = backend.target_machine(target.NAME, target.FEATURES)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
