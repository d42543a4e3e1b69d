"""The processor that kernels are compiled for. Lanes and tiles follow from it."""

import os
import platform

from llvmlite import binding

from layerbook.ops.graph import DType


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems, and the name then implies them
        return ""


# Numba's own variables choose another processor, so that one machine can try every path.
NAME: str = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else _host_features()
)

_FEATURES = set(FEATURES.split(","))
X86 = platform.machine().lower() in ("x86_64", "amd64")
AVX512 = "+avx512f" in _FEATURES
AVX2 = "+avx2" in _FEATURES
CONVERTS_HALF = AVX2 or "+f16c" in _FEATURES or not X86

VECTOR_BYTES = 64 if AVX512 else 32 if AVX2 else 16
REGISTERS = 16 if X86 and not AVX512 else 32

# A tile of a matrix product stays in registers, beside one row of B and one value of A.
TILE_ROWS = 6
TILE_VECTORS = (REGISTERS - 1) // (TILE_ROWS + 1)

# Zen 5 has two full-width adders beside its two multipliers: see pairing.py.
SPARE_ADDERS = AVX512 and NAME == "znver5"


def lanes(dtype: DType) -> int:
    return VECTOR_BYTES // max(dtype.itemsize, 4)  # float16 is widened before any arithmetic


def cores() -> int:
    """How many this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def describe() -> str:
    vectors = "AVX-512" if AVX512 else "AVX2" if AVX2 else "SSE" if X86 else "NEON"
    return f"{NAME}, {vectors}, {cores()} cores"
