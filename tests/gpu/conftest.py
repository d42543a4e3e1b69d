import ctypes
import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest

from layerbook import DeviceError
from layerbook.engines.gpu import probe
from tests.gpu.standin_cudnn import Libraries
from tests.gpu.standin_cupy import CuPy


def forget_probe():
    for cached in probe.has_driver, probe._verdict, probe._cudnn:
        cached.cache_clear()


@pytest.fixture(scope="session")
def cudnn_wheel():
    for name in "nvidia-cudnn-cu13", "nvidia-cudnn-cu12":
        for wheel in distributions(name=name):
            return wheel
    pytest.skip("needs cuDNN: pip install --no-deps nvidia-cudnn-cu13")


@pytest.fixture
def standin(cudnn_wheel, monkeypatch):
    """A machine with two GPUs, whose CUDA has not been probed yet."""
    machine = SimpleNamespace(cupy=CuPy(), cudnn=Libraries())
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setattr(ctypes, "CDLL", machine.cudnn)
    monkeypatch.delenv("LAYERBOOK_DEVICE", raising=False)
    forget_probe()
    yield machine
    forget_probe()
    assert machine.cudnn.faults == []


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy with a working CUDA engine: once the stand-in, and once a real GPU."""
    if request.param == "standin":
        return request.getfixturevalue("standin").cupy
    try:
        return probe.cuda_engine().runtime.cupy
    except DeviceError as error:
        if probe.has_driver() and "cupy" in sys.modules and sys.modules["cupy"].is_available():
            raise  # a GPU that fails the probe is a finding
        pytest.skip(f"needs an NVIDIA GPU: {error}")
