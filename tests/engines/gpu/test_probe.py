"""Each way in which CUDA can be absent or half there, and what users are told."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import layerbook as lb
from layerbook import devices
from layerbook.cli.devices import app
from layerbook.engines.gpu import cudnn
from layerbook.layers import BandReducerLayer, PipelineNetwork, PoolingLayer, TransposeLayer
from tests.helpers import standin_cudnn
from tests.helpers.checks import assert_engines_agree
from tests.helpers.standin_cupy import CUDARuntimeError, RawKernel


def listing():
    result = CliRunner().invoke(app, ["devices"], catch_exceptions=False)
    assert result.exit_code == 0
    return dict(line.split(maxsplit=1) for line in result.output.splitlines())


def assert_falls_back(reason):
    layer, run = PoolingLayer(), PoolingLayer().compile("auto")
    assert run(np.array([[[1.0, 2.0]]])).tolist() == [[[2.0]]] and run.device == "cpu"
    with pytest.raises(lb.DeviceError, match=r"^cuda is not available: ") as caught:
        layer.compile("cuda")
    rows = listing()
    assert reason in str(caught.value) and reason in rows["cuda"]
    assert rows["auto"] == "cpu, the compatibility layer"


def raising(error):
    def function(*arguments):
        raise error

    return function


def python(code, **environment):
    environment = {**os.environ, "LAYERBOOK_DEVICE": "", **environment}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_a_working_machine(standin):
    assert [engine.name for engine in devices.engines(None, None)] == ["cuda", "cpu"]
    rows = listing()
    assert list(rows)[:4] == ["cpu", "cuda:0", "cuda:1", "opencl:0"]
    assert rows["cuda:1"].startswith("Stand-in 1, CuPy 14.0.0, cuDNN 9.")
    assert rows["auto"] == "cuda" and "our kernels" not in rows["cuda:0"]


def test_the_probe_runs_once_however_many_ask(standin):
    with ThreadPoolExecutor(8) as threads:
        found = set(threads.map(lambda _: devices.engines("cuda", None)[0].runtime, range(8)))
    assert len(found) == len(standin.cudnn.handles) == 1


def test_no_cupy(standin, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_falls_back("CuPy is not installed (install layerbook[cuda13]")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (r"raise ImportError('\n====\nno libcudart\n====')", "(ImportError: no libcudart)"),
        ("import cupy_backends_that_are_missing", "(ModuleNotFoundError: No module named 'cupy_b"),
        ("raise RuntimeError('two CuPys')", "(RuntimeError: two CuPys)"),
        ("", "(AttributeError: module 'cupy' has no attribute 'cuda')"),
    ],
)
def test_broken_cupy(standin, monkeypatch, tmp_path, source, reason):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["cupy"]
    assert_falls_back(f"CuPy is broken {reason}")


def test_no_driver(standin):
    standin.cudnn.missing = "libcuda"
    assert_falls_back("no NVIDIA driver")


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (35, "the NVIDIA driver is for CUDA 12.4, too old for this CuPy"),
        (100, "the NVIDIA driver finds no device (CUDA_VISIBLE_DEVICES is '')"),
        (3, "a GPU does not work in a process forked after it was first used"),
        (803, "CUDA does not start (CUDARuntimeError: cudaError 803)"),
    ],
)
def test_cuda_does_not_start(standin, monkeypatch, status, reason):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    standin.cupy.cuda.runtime.getDeviceCount = raising(CUDARuntimeError(status))
    standin.cupy.cuda.runtime.driverGetVersion = lambda: 12040
    assert_falls_back(reason)


def test_no_cudnn(standin, monkeypatch, tmp_path):
    monkeypatch.setattr(cudnn, "_folder", lambda: tmp_path)
    assert_falls_back("cuDNN 9 does not load")


def test_no_cublas_without_which_cudnn_would_abort(standin):
    standin.cudnn.missing = "libcublasLt"
    assert_falls_back("cuDNN 9 does not load (libcublasLt.so.1")
    assert standin.cudnn.handles == []


def test_cudnn_does_not_start(standin):
    standin.cudnn.status["cudnnCreate"] = 1001
    assert_falls_back("cudnnCreate failed: CUDNN_STATUS_NOT_INITIALIZED")


def test_kernels_do_not_compile(standin):
    standin.cupy.RawKernel = raising(RuntimeError("Failed to find CUDA headers"))
    assert_falls_back("CuPy is broken (RuntimeError: Failed to find CUDA headers)")


def test_a_kernel_gives_wrong_values(standin, monkeypatch):
    monkeypatch.setattr(RawKernel, "run", lambda *arguments: None)
    assert_falls_back("a kernel gave wrong values")


def test_pooling_gives_wrong_values(standin, monkeypatch):
    monkeypatch.setattr(standin_cudnn, "pool", lambda *arguments: 0)
    assert_falls_back("a cuDNN pooling gave wrong values")


def test_pooling_fails(standin):
    standin.cudnn.status["cudnnPoolingForward"] = 5000
    assert_falls_back("cudnnPoolingForward failed: CUDNN_STATUS_EXECUTION")


def test_a_convolution_that_breaks_cuda_for_good(standin):
    def crash(*arguments):
        standin.cudnn.status["cudnnPoolingForward"] = 5000
        return 5000

    standin.cudnn.cudnnConvolutionForward = crash
    assert_falls_back("CUDNN_STATUS_EXECUTION")


def test_auto_says_once_why_it_took_the_cpu(standin, caplog):
    standin.cudnn.status["cudnnCreate"] = 1001
    for _ in range(2):
        PoolingLayer().compile("auto")
    (message,) = caplog.messages
    assert "cudnnCreate failed" in message and "Running on the CPU" in message


@pytest.mark.parametrize(
    ("quirk", "doubts"),
    [
        ("starts from the lowest number", "band maxima, maxima, ties"),
        ("ignores NaN", "band maxima, maxima, ties"),
        ("takes the last tie", "ties"),
        ("adds one by one", "long sums"),
    ],
)
def test_our_kernels_replace_cudnn_where_it_differs(standin, quirk, doubts):
    standin.cudnn.quirks.add(quirk)
    ties = np.float32([[[1, 1, -np.inf, -np.inf, 2, np.nan]]])
    assert_engines_agree(PoolingLayer(), [ties], "cuda")
    assert_engines_agree(
        BandReducerLayer(mode="Avg"), [np.full((1, 1, 300, 300), 0.1, "f")], "cuda"
    )
    assert listing()["cuda:0"].endswith(f"our kernels replace cuDNN for {doubts}")


@pytest.mark.parametrize(
    ("quirk", "quirky", "dtype"),
    [
        ("ignores NaN", "float64", "float64"),
        ("ignores NaN", "float16", "float16"),
        ("adds in half", "float16", "float16"),
        ("starts from the lowest number", "bands last", "float32"),
        ("takes the last tie", "bands last", "float32"),
    ],
)
def test_each_type_and_layout_is_checked_for_itself(standin, monkeypatch, quirk, quirky, dtype):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    standin.cudnn.quirks, standin.cudnn.quirky = {quirk}, quirky
    x = np.array([6e4, 6e4, -np.inf, -np.inf, 2, np.nan], dtype).repeat(2).reshape(1, 6, 2)
    for mode in "Max", "Avg":
        layers = [TransposeLayer(axes=(0, 2, 1)), PoolingLayer(mode=mode)]
        assert_engines_agree(PipelineNetwork(layers=layers), [x], "cuda")
    assert "our kernels" not in listing()["cuda:0"]


def test_a_full_gpu(standin):
    standin.cupy.largest_allocation = 0
    assert_falls_back("cuda is out of memory")


def test_cudnn_without_its_parts_does_not_abort_the_process(cudnn_wheel, tmp_path):
    folder = tmp_path / "nvidia/cudnn/lib"
    folder.mkdir(parents=True)
    library = cudnn_wheel.locate_file("nvidia/cudnn/lib/libcudnn.so.9")
    (folder / library.name).write_bytes(library.read_bytes())
    (tmp_path / "nvidia_cudnn_cu13-9.0.dist-info").mkdir()
    (tmp_path / "nvidia_cudnn_cu13-9.0.dist-info/METADATA").write_text("Name: nvidia-cudnn-cu13")
    code = """
from layerbook.engines.gpu.cudnn import Cudnn
try:
    Cudnn().version
except OSError as error:
    print(error)
"""
    assert "libcudnn_graph.so.9" in python(code, PYTHONPATH=str(tmp_path))


def test_without_a_driver_auto_never_imports_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('CuPy was imported')")
    code = """
import layerbook.engines.gpu.driver as driver
from layerbook.layers import PoolingLayer
driver.has_driver = lambda: False
print(PoolingLayer().compile().device)
"""
    assert python(code, PYTHONPATH=str(tmp_path)) == "cpu\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:2", "cuda:2 is not available: there is no such device; the last is cuda:1"),
        ("cdua", "unknown device 'cdua'; did you mean cuda?"),
        ("gpu", "unknown device 'gpu'; did you mean cuda or opencl?"),
        ("cuda:-1", "unknown device 'cuda:-1'"),
        ("mps", "unknown device 'mps'; choose from auto, cpu, cuda, opencl, reference, cuda:N and"),
    ],
)
def test_names_that_are_refused(standin, name, message):
    with pytest.raises(lb.DeviceError) as caught:
        PoolingLayer().compile(name)
    assert str(caught.value).startswith(message)


def test_the_environment_sets_the_default(standin, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "CUDA:1")
    assert PoolingLayer().compile().device == "cuda:1"
    assert PoolingLayer().compile("reference").device == "reference"
    assert listing()["default"] == "cuda:1, from LAYERBOOK_DEVICE"
    monkeypatch.setenv("LAYERBOOK_DEVICE", "fastest")
    with pytest.raises(lb.DeviceError, match="unknown device 'fastest' in LAYERBOOK_DEVICE"):
        PoolingLayer().compile()
