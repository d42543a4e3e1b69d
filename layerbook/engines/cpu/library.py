"""The kernel cache: Numba compiles each kernel on first use, and its object code is saved.

Numba's own cache is not used. It misses changes in files that a kernel calls into, it cannot safely
tell generated kernels apart, and importing Numba takes longer than twenty runs of ResNet-50. When
every kernel is cached, Numba is never imported.
"""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from layerbook.engines.cache import cache_folder
from layerbook.engines.cpu import backend, compiler, target

_DIGEST = 32  # each file starts with a SHA-256, since corrupt code would crash the process
_addresses: dict[tuple[Hashable, ...], int] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # never fork in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def address(name: str, *settings: Hashable) -> int:
    """The address of the kernel `kernels.<name>(*settings)`, compiled or loaded if needed."""
    key = (name, *settings)
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _load(name, settings)
    return _addresses[key]


def _load(name: str, settings: tuple[Hashable, ...]) -> int:
    digest = hashlib.sha256(repr((_build_key(), name, settings)).encode()).hexdigest()
    symbol = f"{name.replace('.', '_')}_{digest[:24]}"
    path = cache_folder() / "kernels" / symbol
    code = _read(path)
    if code is None:
        _announce()
        code = compiler.compiled(name, settings, symbol)
        _write(path, code)
    loader = _loader()
    loader.add_object_file(binding.ObjectFileRef.from_data(code))
    loader.finalize_object()
    return int(loader.get_function_address(symbol))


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
