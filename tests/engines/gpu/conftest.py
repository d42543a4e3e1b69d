import ctypes
import sys
from types import SimpleNamespace

import pytest

from layerbook import DeviceError, devices
from layerbook.engines.gpu import library, probe, vectors
from layerbook.engines.gpu.driver import has_driver
from tests.helpers.standin_cudnn import Libraries
from tests.helpers.standin_cupy import CuPy
from tests.helpers.wheels import wheel


@pytest.fixture(scope="session")
def cudnn_wheel():
    return wheel("nvidia-cudnn-cu13", "nvidia-cudnn-cu12")


@pytest.fixture
def standin(cudnn_wheel, opencl, monkeypatch, tmp_path):
    """A machine with two GPUs, whose CUDA has not been probed yet."""
    cupy = CuPy(opencl)
    machine = SimpleNamespace(cupy=cupy, cudnn=Libraries(cupy))
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setattr(ctypes, "CDLL", machine.cudnn)
    for name in "DEVICE", "CUDNN", "TF32":
        monkeypatch.delenv(f"LAYERBOOK_{name}", raising=False)
    kept = {key: found for key, found in probe._verdicts.items() if "opencl" in key[0].__name__}
    monkeypatch.setattr(probe, "_verdicts", kept)
    monkeypatch.setattr(probe, "_users", {})
    monkeypatch.setattr(library, "_timings", {})
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    has_driver.cache_clear()
    devices._say_once.cache_clear()
    yield machine
    has_driver.cache_clear()
    assert machine.cudnn.faults == []


@pytest.fixture
def small_vectors(monkeypatch):
    """Lets kernels take lanes however small their arrays are."""
    monkeypatch.setattr(vectors, "LEAST_ELEMENTS", 0)


@pytest.fixture
def real_cupy():
    try:
        return probe.cuda_runtime().cupy
    except DeviceError as error:
        if has_driver() and "cupy" in sys.modules and sys.modules["cupy"].is_available():
            raise  # a GPU that fails the probe is a finding
        pytest.skip(f"needs an NVIDIA GPU: {error}")


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy with a working CUDA engine: once the stand-in, and once a real GPU."""
    if request.param == "standin":
        return request.getfixturevalue("standin").cupy
    return request.getfixturevalue("real_cupy")
