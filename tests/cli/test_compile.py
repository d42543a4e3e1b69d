"""`layerbook compile` fills the kernel cache, so that later runs compile nothing."""

import layerbook as lb
from layerbook.engines.cpu import library
from tests.engines.cpu.test_engine import python

LATER = """
import sys, numpy as np, layerbook as lb
model = lb.load(sys.argv[1])
for shape in (1, 4, 1, 1), (3, 4, 9, 1), (2, 4, 77, 130), (40, 4, 64, 64):
    for threads in 1, 2:
        assert model.compile("cpu", threads)(np.ones(shape, "f")).size == shape[0] * 3
print("numba" in sys.modules)
"""


def test_later_runs_at_other_sizes_never_import_numba(tmp_path):
    layers = [lb.layers.ConvolutionLayer(bands=3, window=1), lb.layers.BandReducerLayer()]
    model = lb.layers.PipelineNetwork(layers=layers, input_shape=(4, None, None))
    lb.save(model.initialized(), file := tmp_path / "model.json")
    said = python("-m", "layerbook", "compile", file, LAYERBOOK_CACHE=tmp_path)
    assert said.startswith(f"{len([*(tmp_path / 'kernels').iterdir()])} kernels for ")
    assert python("-c", LATER, file, LAYERBOOK_CACHE=tmp_path) == "False"


def test_a_cache_that_cannot_be_written_is_an_error(command, monkeypatch, tmp_path):
    lb.save(lb.layers.ActivationLayer(input_shape=(4,)), file := tmp_path / "model.json")
    monkeypatch.setattr(library, "folder", lambda: file / "kernels")
    status, _, errors = command("compile", file)
    assert status == 2 and "cannot write kernels" in errors


def test_bad_settings_are_errors(command, tmp_path):
    lb.save(lb.layers.PoolingLayer(), file := tmp_path / "model.json")
    assert "--input-shape" in command("compile", file)[2]
    assert "precision must be" in command("compile", "digits", "--precision", "Quarter")[2]
