import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from layerbook import DeviceError
from layerbook.cli import main
from layerbook.engines.gpu import probe
from layerbook.ops import verifier

verifier.enabled = True
os.environ["OCLGRIND_DATA_RACES"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The reference data that is kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `layerbook`, and gives its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["layerbook", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def opencl():
    try:
        runtime = probe.opencl_engine().runtime
    except DeviceError as error:
        if "wrong values" in str(error):
            raise
        pytest.skip(f"needs OpenCL, which .ci/gpu-packages installs: {error}")
    if "Oclgrind" in runtime.describe():
        pytest.skip("needs an OpenCL device that is no simulator; .ci/gpu-packages installs one")
    runtime._options.append("-cl-opt-disable")  # hundreds of kernels, each run on a few cells
    return runtime


def _forbid_skipping(report):
    if report.skipped and os.environ.get("CI") and "gpu" not in report.keywords:
        report.outcome = "failed"
        report.longrepr = f"only a missing GPU may skip a test in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    report.keywords = {}
    return _forbid_skipping(report)
