"""`layerbook bench` times each layer, and compares it with what the machine can do."""

from types import SimpleNamespace

import numpy as np
import pytest

from layerbook.cli import bench
from layerbook.engines.cpu import target


@pytest.mark.parametrize("batch", [3, 1024])  # the larger is taken in slices
def test_bench_shows_each_layers_kernels_and_time(command, batch):
    status, output, _ = command("bench", "digits", "--batch-size", batch)
    (conv1,) = (line for line in output.splitlines() if line.startswith("conv1"))
    assert status == 0 and "convolution 3x3" in conv1 and "%" in conv1
    assert f"ms for ({batch}, 1, 8, 8)" in output


def test_other_work_on_the_machine_does_not_lower_the_peak(monkeypatch):
    def profile(model, shapes, threads):
        """Most calls are held up, and threads that must wait for each other always are."""
        seconds = [[4.0], [0.5 if threads == 1 else 4.0], [4.0]]
        return [SimpleNamespace(flops=100)], np.array(seconds)

    monkeypatch.setattr(bench, "_profile", profile)
    monkeypatch.setattr(target, "cores", lambda: 4)
    assert [bench._peak(threads) for threads in (1, 2, None, 64)] == [200, 400, 800, 800]
