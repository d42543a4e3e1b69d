"""Kernels compile in the background, and whatever interrupts that, none is left unfinished."""

import ctypes
import sys
from itertools import count

import pytest

from layerbook.engines.cpu import backend, compiler, library, target

_NUMBERS = count()


def returning(number):
    return [f"define i64 @{backend.ENTRY}() {{\n ret i64 {number}\n}}"]


def called(slot):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(ctypes.c_int64.from_address(slot).value)()


@pytest.fixture
def numbers(monkeypatch, tmp_path):
    """Settings of kernels that no cache has. Each kernel returns its number, and needs no Numba."""
    monkeypatch.setenv("LAYERBOOK_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "lowered", lambda name, settings: returning(*settings))
    monkeypatch.setattr(compiler, "_WORTH_A_HELPER", 0)
    monkeypatch.setattr(compiler, "_can_compile_in_parallel", lambda: True)
    library.link()
    return [next(_NUMBERS) for _ in range(4)]


def test_a_helper_makes_the_same_machine_code(numbers, monkeypatch):
    expected = backend.object_code(returning(7), "seven", target.NAME, target.FEATURES)
    (backlog := compiler.Backlog()).add("test.number", (7,), "seven")
    backlog._unclaimed.put(None)
    backlog._thread.join()
    monkeypatch.delattr(backend, "object_code")
    assert backlog.objects() == {"seven": expected}


def test_kernels_are_compiled_here_if_the_helper_cannot_start(numbers, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    slots = [library.address("test.number", number) for number in numbers]
    library.link()
    assert [*map(called, slots)] == numbers


def test_kernels_that_were_interrupted_are_compiled_again(numbers, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    library.address("test.number", numbers[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library, "_write", interrupt)
        library.link()
    slot = library.address("test.number", numbers[0])
    library.link()
    assert called(slot) == numbers[0]


def test_processors_with_the_chosen_features_share_generic_kernels(monkeypatch):
    monkeypatch.setattr(target, "X86", True)
    wide = dict.fromkeys(target._AVX512, True)
    narrow = {name: not name.startswith("avx512") for name in wide}
    first, second = (target._chosen_features("+avx2", host, True) for host in (wide, narrow))
    assert first == second and first["fma"]
    assert not target._chosen_features("+avx512f", narrow, True)["avx512f"]
