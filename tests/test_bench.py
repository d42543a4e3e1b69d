"""`layerbook bench` times each layer, and compares it with what the machine can do."""

import pytest


@pytest.mark.parametrize("batch", [3, 1024])  # the larger is taken in slices
def test_bench_shows_each_layers_kernels_and_time(command, batch):
    status, output, _ = command("bench", "digits", "--batch-size", batch)
    (conv1,) = (line for line in output.splitlines() if line.startswith("conv1"))
    assert status == 0 and "convolution 3x3" in conv1 and "%" in conv1
    assert f"ms for ({batch}, 1, 8, 8)" in output
