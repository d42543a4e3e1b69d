"""Numba's settings apply to the user's own Numba code, and never to our kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import layerbook as lb
from layerbook.engines.cpu import compiler, target

POOL = """
import sys, layerbook as lb
from layerbook.engines.cpu import target
assert lb.layers.PoolingLayer()([[[1.0, 3.0, 2.0, 0.0]]]).tolist() == [[[3.0, 2.0]]]
"""


def python(code, folder, **variables):
    """Runs in `folder`, with the kernel cache there, and gives what it said on standard error."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    environment |= {"PYTHONPATH": str(Path(lb.__file__).parents[1]), "LAYERBOOK_CACHE": str(folder)}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code],
        env=environment | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return done.stderr


def test_variables_and_the_config_file_are_for_the_users_code(tmp_path):
    (file := tmp_path / ".numba_config.yaml").write_text("disable_jit: 1\ndump_llvm: 1\n")
    own = """
import numba
assert numba.njit(target.cores) is target.cores
assert (numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.ENABLE_AVX) == (0, 1, 0)
"""
    variables = {"OPT": "0", "ENABLE_AVX": "0", "BOUNDSCHECK": "1", "DEBUGINFO": "1"}
    assert "compiling" in python(
        POOL + own, tmp_path, **{f"NUMBA_{k}": variables[k] for k in variables}
    )
    file.unlink()
    assert not any(b".debug" in path.read_bytes() for path in (tmp_path / "kernels").iterdir())
    assert python(POOL, tmp_path) == ""


def test_settings_made_in_code_are_noticed(tmp_path):
    code = """
from layerbook.engines.cpu import compiler
assert compiler._numba_is_at_its_defaults() and compiler._numba_is_at_its_defaults()
import numba
numba.config.DISABLE_JIT = 1
assert not compiler._numba_is_at_its_defaults()
"""
    assert python(code, tmp_path) == ""


@pytest.mark.skipif(not target.X86, reason="names an x86 processor")
def test_a_processors_name_alone(tmp_path):
    check = f"assert (target.NAME, target.VECTOR_BYTES) == ('nocona', {target.VECTOR_BYTES})"
    assert "compiling" in python(POOL + check, tmp_path, NUMBA_CPU_NAME="nocona")


@pytest.mark.parametrize(
    ("asked", "on", "off"),
    [
        ("+avx2", "avx2 fma f16c 64bit", "avx512f"),
        ("+avx2, +AVX512F, +soft-float", "avx2", "avx512f soft-float"),
        ("+avx2,+f16c,-avx", "sse2", "avx2 f16c avx"),
        ("-sse2,nonsense", "sse2", "avx2 nonsense"),
    ],
)
def test_chosen_features_are_ones_that_can_run(asked, on, off, monkeypatch):
    monkeypatch.setattr(target, "X86", True)
    haswell = {name: not name.startswith("avx512") for name in target._AVX512}
    features = target._chosen_features(asked, haswell)
    assert all(features[name] for name in on.split())
    assert not any(features.get(name) for name in off.split())


def test_a_helper_that_fails_is_our_error(monkeypatch):
    monkeypatch.setenv("NUMBA_OPT", "0")
    with pytest.raises(lb.DeviceError, match="compiles kernels failed"):
        compiler.lowered("thread_pool.absent", ())
    assert not compiler._helper.cache_info().currsize
