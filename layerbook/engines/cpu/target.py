"""The processor that kernels are compiled for, and the vector and tile sizes that follow."""

import os
import platform
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import binding

from layerbook.engines.cores import cores as cores
from layerbook.engines.cores import within_quota
from layerbook.ops.graph import DType
from layerbook.text import counted

X86 = platform.machine().lower() in ("x86_64", "amd64")

# The LLVM features that each x86 code path needs. The last one in each selects that path.
_SSE = ("64bit", "cmov", "sse", "sse2")
_F16C = (*_SSE, "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "f16c")
_AVX2 = (*_F16C, "fma", "avx2")
_AVX512 = (*_AVX2, "avx512bw", "avx512dq", "avx512vl", "avx512f")


def _host_features() -> dict[str, bool]:
    # LLVM does not report Arm's dot product on Linux. NumPy asks the system for it.
    simd: Any = np.show_config("dicts").get("SIMD Extensions", {})
    has_it = any("ASIMDDP" in simd.get(key, ()) for key in ("baseline", "found"))
    features = {"dotprod": True} if has_it else {}
    with suppress(RuntimeError):  # LLVM detects none on some systems; the CPU name implies them
        features |= binding.get_host_cpu_features()
    return features


def _chosen_features(asked: str, host: dict[str, bool], generic: bool = False) -> dict[str, bool]:
    """Parse a list such as "+avx2,-fma" into a consistent set that this processor can run.

    Features that the processor lacks are turned off, even if a CPU name implies them. A code path
    gets all of its features, or is dropped for a narrower one.
    """
    items = [item.strip().lower() for item in asked.split(",")]
    chosen = {item.lstrip("+-"): not item.startswith("-") for item in items}
    features = {name: on for name, on in chosen.items() if name in host}
    features |= {name: False for name, has in host.items() if not has}
    if X86:
        features |= dict.fromkeys(_SSE, True)
        for path in _AVX512, _AVX2, _F16C:
            if features.get(path[-1]):
                whole = all(features.get(name, True) for name in path)
                features |= dict.fromkeys(path, True) if whole else {path[-1]: False}
    # A generic processor implies nothing, so all that have these features can share its kernels.
    return {name: on for name, on in features.items() if on or name in chosen or not generic}


def _flattened(features: dict[str, bool]) -> str:
    """Sorted so that "-" comes last: LLVM applies these in order, and "+" enables implied ones."""
    return ",".join(sorted(f"{'+' if on else '-'}{name}" for name, on in features.items()))


# Numba's environment variables select another target, so one machine can test every code path. As
# in Numba, a name alone keeps this processor's features, unless it is "generic".
_NAME = os.environ.get("NUMBA_CPU_NAME", "").strip().lower()
_ASKED = os.environ.get("NUMBA_CPU_FEATURES", "" if _NAME == "generic" else None)
_FEATURES = _host_features()
if _ASKED is not None:
    _FEATURES = _chosen_features(_ASKED, _FEATURES, _NAME == "generic")

IS_CHOSEN = bool(_NAME) or _ASKED is not None
NAME: str = _NAME or binding.get_host_cpu_name()
FEATURES = _flattened(_FEATURES)

AVX512 = _FEATURES.get("avx512f", False)
AVX2 = _FEATURES.get("avx2", False)
VNNI = _FEATURES.get("avx512vnni" if AVX512 else "avxvnni", False) and AVX2
DOT_PRODUCT = _FEATURES.get("dotprod", False)
CONVERTS_HALF = AVX2 or _FEATURES.get("f16c", False) or not X86

VECTOR_BYTES = 64 if AVX512 else 32 if AVX2 else 16
REGISTERS = 16 if X86 and not AVX512 else 32

# The GEMM's accumulator tile must fit in registers, with one row of B and one value of A.
TILE_ROWS = 6
TILE_VECTORS = (REGISTERS - 1) // (TILE_ROWS + 1)

# Zen 5 has two full-width adders beside its two multipliers: see pairing.py.
SPARE_ADDERS = AVX512 and NAME == "znver5"


def lanes(dtype: DType) -> int:
    return VECTOR_BYTES // max(dtype.itemsize, 4)  # float16 is widened before any arithmetic


def describe() -> str:
    vectors = "AVX-512" if AVX512 else "AVX2" if AVX2 else "SSE" if X86 else "NEON"
    return f"{NAME}, {vectors}, {counted(within_quota(cores()), 'core')}"
