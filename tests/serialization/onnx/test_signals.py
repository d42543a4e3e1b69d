"""Fourier transforms in the forms that the onnx package's own tests leave out."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, runtime


def in_parts(z):
    return np.float32(np.stack([z.real, z.imag], -1))


@pytest.mark.parametrize("size", [5, 8, 11])
@pytest.mark.parametrize(
    ("settings", "parts", "function"),
    [
        ("inverse=0", 2, np.fft.fft),
        ("inverse=1", 2, np.fft.ifft),
        ("onesided=1", 1, np.fft.rfft),
        ("inverse=1, onesided=1", 2, np.fft.irfft),
    ],
)
def test_a_transform_crops_or_pads_its_signal(size, settings, parts, function, tmp_path):
    text = f"(float[n, 7, t, {parts}] x) => (y) {{ y = DFT<{settings}>(x, size, axis) }}"
    network, x = loaded(graph(text, 20, size=size, axis=1), tmp_path), noise(2, 7, 3, parts)
    expected = in_parts(function(x @ [1, 1j] if parts == 2 else x[..., 0], size, 1))
    assert_close(network.compile("reference")(x), expected[..., : 2 - (function is np.fft.irfft)])
    assert not network.parameters()


@pytest.mark.parametrize("window", ["Hann", "Hamming", "Blackman"])
def test_a_spectrogram_takes_any_length(window, tmp_path):
    text = f"(float[n, t, 1] x) => (y) {{ w = {window}Window(size) y = STFT(x, step, w) }}"
    network = loaded(graph(text, size=12, step=5), tmp_path)
    lb.save(network, tmp_path / "again.onnx")
    for name, length in ("model.onnx", 12), ("model.onnx", 41), ("again.onnx", 30):
        assert_same(network, runtime(tmp_path / name), noise(2, length, 1))
