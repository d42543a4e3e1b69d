"""Compiled kernels: built by Numba when first needed, and kept on disk as machine code.

Numba's own cache would not do. It misses a change in a file that a kernel calls into, it cannot
tell generated kernels apart safely, and merely importing Numba takes longer than running ResNet-50
twenty times. With every kernel cached, this module never imports it.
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
from layerbook.engines.cpu import compiler, target

_DIGEST = 32  # bytes of SHA-256 that lead each file, since damaged code would crash the process
_addresses: dict[tuple[Hashable, ...], int] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is in mid-step
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def address(name: str, *settings: Hashable) -> int:
    """Where the kernel that `kernels.<name>(*settings)` defines is in memory."""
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
    """All that machine code depends on, but for the kernel's own settings."""
    here = Path(__file__).parent
    names = "arguments.py", "compiler.py", "library.py", "target.py"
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
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)


@cache
def _announce() -> None:
    message = "layerbook: compiling kernels for this processor; later runs will reuse them"
    logging.getLogger("layerbook").warning(message)


@cache
def _loader() -> Any:
    """Lives as long as the process, as it must: helper threads wait inside its code."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), compiler.target_machine())
