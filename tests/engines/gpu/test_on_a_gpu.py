"""What is too much for the stand-in, and the scripts that are meant for a machine with a GPU."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.cases import CASES
from tests.helpers import strategies
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.gpu_samples import DTYPES, SAMPLES, VECTOR_SAMPLES, check

SCRIPTS = Path(__file__).parents[3] / "benchmarks/gpu"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
def test_samples_without_cudnn(real_cupy, monkeypatch, small_vectors, precision):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "never")
    for case in *SAMPLES.values(), *VECTOR_SAMPLES.values():
        check(case, precision, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_case_agrees_with_reference(real_cupy, monkeypatch, case, precision):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    layer = case.layer.replace(precision=precision)
    assert_engines_agree(layer, case.inputs(DTYPES[precision]), "cuda", **case.options)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [strategies.pooling, strategies.convolution])
def test_ties_nan_and_infinities(real_cupy, monkeypatch, make):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shape = strategies.image_shape(rng)
        layer = strategies.fitting(rng, make, shape).initialized(seed, shape[1:])
        assert_engines_agree(layer, [strategies.awkward_array(rng, shape, "float32")], "cuda")


@pytest.mark.gpu
def test_a_pytorch_tensor_goes_in(real_cupy):
    torch, layer = pytest.importorskip("torch"), L.PoolingLayer()
    x = torch.randn(2, 3, 4, 4)
    assert_close(layer.compile("cuda")(x.cuda()).get(), layer.compile("reference")(x.numpy()))


@pytest.mark.gpu
def test_out_of_memory_is_an_error_after_which_the_model_works(real_cupy):
    run, column = L.MatMulLayer().compile("cuda"), np.ones((1, 2**18, 1), np.float32)
    with pytest.raises(lb.DeviceError, match="cuda is out of memory"):
        run(column, column.mT)
    assert run(column[:, :2], column[:, :2].mT).tolist() == [[[1, 1], [1, 1]]]


def test_the_behaviour_script(standin, tmp_path, capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(SCRIPTS / "behaviour.py"))["main"](tmp_path / "saved.npz", side=50)
    saved = np.load(tmp_path / "saved.npz")
    assert saved["dx of overlapping ties, mode 3, NHWC"][0, 1, :, 0].tolist() == [5, 7, 0]
    assert saved["convolution error, float64"] < 1e-14
    relu = saved["fused ReLU of NaN, inf, -inf and 8, float16"].ravel()
    np.testing.assert_array_equal(relu, [np.nan, np.inf, 0, 8])
    assert "batch 65536: cudnnPoolingForward failed" in capsys.readouterr().out


def test_the_speed_script_whose_twins_must_agree_with_us(standin, monkeypatch, tmp_path, capsys):
    pytest.importorskip("torch")
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    script = runpy.run_path(str(SCRIPTS / "speed.py"))
    del script["PRECISIONS"]["Half"], script["PRECISIONS"]["TF32"]
    bench = script["Bench"](tmp_path, "cpu", duration=0)
    bench.pooling((2, 3, 8, 8))
    bench.networks("resnet18", script["untrained"]("resnet18"), [1], side=8)
    assert capsys.readouterr().out.count(", Float |") == 6 and bench.wrong == []
    assert "cuDNN convolution" in (tmp_path / "plan of resnet18, batch 1, Float.txt").read_text()
