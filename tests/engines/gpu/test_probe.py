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
from layerbook.cli import self_test
from layerbook.cli.devices import app
from layerbook.engines.gpu import cudnn
from layerbook.layers import PoolingLayer
from tests.helpers.gpu_samples import plans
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
    assert rows["auto"] == "cpu, since cuda is not available"


def assert_runs_without_cudnn(reason):
    run, x = PoolingLayer().compile("auto"), np.array([[[1.0, 2.0]]])
    assert run(x).tolist() == [[[2.0]]] and run.device == "cuda"
    assert reason in str(*plans(run, x)) and reason in listing()["cuda:0"]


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
    assert rows["cuda:1"].startswith(
        "Stand-in 1 (sm_90), CuPy 14.0.0, driver for CUDA 13.0, cuDNN 9."
    )
    assert rows["auto"] == "cuda" and "our own kernels" not in rows["cuda:0"]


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
        ("raise ImportError('advice ' * 99) from OSError('no nvrtc')", "(OSError: no nvrtc)"),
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
    assert_runs_without_cudnn("cuDNN 9 does not load")


def test_no_cublas_without_which_cudnn_would_abort(standin):
    standin.cudnn.missing = "libcublasLt"
    assert_runs_without_cudnn("cuDNN 9 does not load (libcublasLt.so.1")
    assert standin.cudnn.handles == []


def test_cudnn_does_not_start(standin):
    standin.cudnn.status["cudnnCreate"] = 1001
    assert_runs_without_cudnn("cudnnCreate failed: CUDNN_STATUS_NOT_INITIALIZED")


def test_never_does_not_even_load_cudnn(standin, caplog):
    run = PoolingLayer().compile("cuda", cudnn="never")
    assert run(np.array([[[1.0, 2.0]]])).tolist() == [[[2.0]]]
    assert not hasattr(standin.cudnn, "real") and not caplog.messages


def test_volta_with_cuda_13(standin):
    standin.cupy.capability = 7, 0
    assert_falls_back('too old for CUDA 13, which starts at sm_75; install layerbook[cuda12] and "')


def test_volta_with_a_recent_cudnn(standin):
    standin.cupy.capability, standin.cupy.nvrtc = (7, 0), (12, 9)
    assert_runs_without_cudnn('; install "nvidia-cudnn-cu12<9.11"')


def test_kernels_do_not_compile(standin):
    standin.cupy.RawKernel = raising(RuntimeError("Failed to find CUDA headers"))
    assert_falls_back("CuPy is broken (RuntimeError: Failed to find CUDA headers)")


def test_a_kernel_gives_wrong_values(standin, monkeypatch):
    monkeypatch.setattr(RawKernel, "run", lambda *arguments: None)
    assert_falls_back("a kernel gave wrong values")


@pytest.mark.parametrize(
    ("missing", "told"), [("libcublasLt", 'cudnn="never" takes'), (None, "Running on the CPU")]
)
def test_auto_says_once_what_it_does_without(standin, caplog, missing, told):
    standin.cudnn.missing = missing
    standin.cupy.largest_allocation *= bool(missing)
    for _ in range(2):
        PoolingLayer().compile("auto")
    (message,) = caplog.messages
    assert told in message


def test_the_self_test(standin, command):
    status, report, _ = command("devices", "--check", "--device", "cuda:1")
    assert status == 0 and report.endswith("\n10 of 10 checks passed\n")
    assert f"numpy {np.__version__}" in report and "Stand-in 1 (sm_90)" in report
    assert report.count("cuDNN call") == 10 and "skipped" not in report


def test_the_self_test_reports_what_was_skipped_and_what_is_wrong(standin, monkeypatch, command):
    monkeypatch.setattr(self_test, "checks", lambda every=self_test.checks: every()[2:3])
    standin.cudnn.quirks.add("ignores NaN")
    status, report, _ = command("devices", "--check", "--device", "cuda")
    assert status == 0 and "skipped cuDNN pooling forward: on NaN and infinities" in report
    monkeypatch.setattr(RawKernel, "run", lambda *arguments: None)
    standin.cudnn.status["cudnnSetStream"] = 5000
    status, report, _ = command("devices", "--check", "--device", "cuda")
    assert status == 1 and report.count(" FAILED ") == 2 and "0 of 2 checks passed" in report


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
