"""Each cuDNN candidate is timed and compared with our kernels, and skipped with a reason."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu import library
from tests.cases.case import Case
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.gpu_samples import channels_last, plans, small_network, step_names
from tests.helpers.standin_cupy import ILLEGAL_ADDRESS

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 6, 8)).astype(np.float32)
FIRST, SECOND = (f"cuDNN convolution fwd algo implicit {x}gemm" for x in ("precomp ", ""))


def convolution(**fields):
    layer = L.ConvolutionLayer(**{"bands": 4, "window": 3, "bias": False, **fields})
    return Case(layer, IMAGES.shape).layer


def printed(run, x, gradients=False):
    return "\n".join(map(str, plans(run, x, gradients=gradients)))


def as_a_new_process():
    library._timings.clear()


def test_the_fastest_is_taken_and_remembered_between_processes(standin):
    def taken(x):
        return step_names(convolution().compile("cuda"), x)

    standin.cudnn.costs = {1: 1.5}
    assert taken(IMAGES) == [SECOND]
    standin.cupy.kernel_cost = 0.5
    assert taken(IMAGES[:1]) == ["convolution"]
    as_a_new_process()
    assert taken(IMAGES) == [SECOND]


@pytest.mark.parametrize("text", ["", "[1]", '{"our kernels": "fast"}', '{"our kernels": NaN}'])
def test_a_damaged_record_of_times_does_no_harm(standin, text):
    convolution().compile("cuda")(IMAGES)
    (record,) = (library.cache_folder() / "timings").iterdir()
    record.write_text(text)
    as_a_new_process()
    assert step_names(convolution().compile("cuda"), IMAGES) == [FIRST]


@pytest.mark.parametrize("choice", ["timed", "always"])
@pytest.mark.parametrize("call", ["ConvolutionForward", "GetConvolutionForwardWorkspaceSize"])
def test_a_call_that_raises_is_skipped_but_not_for_good(standin, call, choice):
    standin.cudnn.status[f"cudnn{call}"] = 4000
    run = convolution().compile("cuda", cudnn=choice)
    assert step_names(run, IMAGES) == ["convolution"]
    assert f"skipped {FIRST}: cudnn{call} failed: CUDNN_STATUS_INTERNAL" in printed(run, IMAGES)
    standin.cudnn.status.clear()
    as_a_new_process()
    assert step_names(convolution().compile("cuda", cudnn=choice), IMAGES) == [FIRST]


@pytest.mark.parametrize("choice", ["timed", "always"])
@pytest.mark.parametrize(
    ("workspace", "reason"),
    [(2**24, "it does not fit in the GPU's free memory"), (2**31, "it needs a workspace of 2.0 G")],
)
def test_a_workspace_that_does_not_fit_is_skipped(standin, workspace, reason, choice):
    standin.cudnn.workspace, standin.cupy.memory = workspace, 2**20
    run = convolution().compile("cuda", cudnn=choice)
    assert_close(run(IMAGES), convolution().compile("reference")(IMAGES))
    assert step_names(run, IMAGES) == [SECOND]  # which needs none
    assert f"skipped {FIRST}: {reason}" in printed(run, IMAGES)


DIFFERS, MISPLACES = "on random values, it differs", "on NaN and infinities, its NaN"


@pytest.mark.parametrize(
    ("quirk", "quirky", "fields", "skipped"),
    [
        ("is a little out", "algorithm 1", {}, f"{FIRST}: {DIFFERS} from our kernel by 1.0e-02"),
        ("is a little out", "BackwardFilter", {}, f"bwd filter algo 1: {DIFFERS}"),
        ("is a little out", "BackwardData", {}, f"bwd data algo 1: {DIFFERS}"),
        ("is a little out", "float16", {"precision": "Half"}, f"{SECOND}: {DIFFERS}"),
        ("always takes TF32", None, {}, f"{FIRST}: {DIFFERS}"),
        ("spreads NaN", "groups", {"groups": 2}, f"{FIRST}: {MISPLACES}"),
        ("ReLU drops NaN", None, {"activation": "ReLU"}, f"{FIRST}, ReLU: {MISPLACES}"),
        ("writes nothing", None, {}, f"{FIRST}: on random values, its NaN"),
    ],
)
def test_a_convolution_that_differs_is_skipped(
    standin, monkeypatch, quirk, quirky, fields, skipped
):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    standin.cudnn.quirks, standin.cudnn.quirky = {quirk}, quirky
    layer, x = convolution(**fields), IMAGES.copy()
    x[0, 0, 0, 0] = np.nan
    assert_engines_agree(layer, [x], "cuda")
    run = layer.compile("cuda")
    assert skipped in printed(run, x) + printed(run, x, gradients=True)


def test_it_is_the_very_layout_and_math_that_are_compared(standin):
    standin.cudnn.quirks, standin.cudnn.quirky = {"is a little out"}, "bands last"
    assert "skipped" not in printed(convolution().compile("cuda", cudnn="always"), IMAGES)
    standin.cudnn.calls.clear()
    run = convolution().compile("cuda", cudnn="always", tf32=True)
    assert f"skipped {FIRST}: {DIFFERS}" in printed(run, IMAGES)
    assert {(call.math, call.out.strides[1]) for call in standin.cudnn.calls} == {(1, 1)}


def test_a_remembered_winner_is_compared_again(standin):
    assert step_names(convolution().compile("cuda"), IMAGES) == [FIRST]
    as_a_new_process()
    standin.cudnn.quirks, standin.cudnn.quirky = {"is a little out"}, "algorithm 1"
    assert step_names(convolution().compile("cuda"), IMAGES) == [SECOND]


@pytest.mark.parametrize(
    ("quirk", "quirky", "dtype", "data"),
    [
        ("ignores NaN", "float32", "float32", "forward: on NaN and infinities"),
        ("ignores NaN", "float64", "float64", "forward: on NaN and infinities"),
        ("ignores NaN", "float16", "float16", "forward: on NaN and infinities"),
        ("starts from the lowest number", "bands last", "float32", "forward: on windows of -inf"),
        ("takes the last tie", "bands last", "float32", "backward: on ties"),
        ("adds in half", "float16", "float16", "forward: on large values"),
    ],
)
def test_a_pooling_that_differs_is_skipped(standin, monkeypatch, quirk, quirky, dtype, data):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    standin.cudnn.quirks, standin.cudnn.quirky = {quirk}, quirky
    x = np.array([6e4, 6e4, -np.inf, -np.inf, 2, np.nan], dtype).repeat(8).reshape(1, 6, 4, 2)
    layer = channels_last(L.PoolingLayer(mode="Avg" if "adds" in quirk else "Max"), x.shape).layer
    assert_engines_agree(layer, [x], "cuda")
    assert f"skipped cuDNN pooling {data}" in printed(layer.compile("cuda"), x, gradients=True)


def test_a_long_sum_that_drifts_is_skipped(standin):
    standin.cudnn.quirks.add("adds one by one")
    x, layer = np.full((1, 1, 300, 300), 0.1, "f"), L.BandReducerLayer(mode="Avg")
    assert_close((run := layer.compile("cuda"))(x), layer.compile("reference")(x))
    assert "on equal values, it differs" in printed(run, x)


def test_a_3d_window_that_cudnn_refuses_is_ours(standin):
    for call in "ConvolutionForward", "ConvolutionBackwardData", "PoolingBackward":
        standin.cudnn.status[f"cudnn{call}"] = 3000
    layers = [L.ConvolutionLayer(bands=2, window=2, bias=False), L.PoolingLayer()]
    case = Case(L.PipelineNetwork(layers=layers), (2, 3, 5, 3, 5))
    assert_engines_agree(case.layer, case.inputs(np.float32), "cuda")


def test_a_call_that_fails_later_is_replaced_by_our_kernels(standin, caplog):
    run, reference = (small_network().compile(device) for device in ("cuda", "reference"))
    x = IMAGES[:, :3]
    y, backward = run.vjp(x)
    standin.cudnn.status["cudnnSetStream"] = 5000
    assert_close(run.vjp(x)[0], y)
    assert_close(backward(y).inputs[0], reference.vjp(x)[1](y).inputs[0])
    assert not any(name.startswith("cuDNN") for name in step_names(run, x, gradients=True))
    assert "skipped cuDNN: cudnnSetStream failed" in printed(run, x, gradients=True)
    assert "not using cuDNN, since cudnnSetStream failed" in caplog.text


def test_a_workspace_that_no_longer_fits_is_replaced_by_our_kernels(standin):
    standin.cudnn.workspace, run = 2**22, convolution().compile("cuda")
    assert step_names(run, IMAGES) == [FIRST]
    standin.cupy.memory = 2**20
    assert_close(run(IMAGES), convolution().compile("reference")(IMAGES))
    assert "the plan did not fit" in printed(run, IMAGES)


def test_auto_takes_the_cpu_if_a_candidate_breaks_cuda_for_good(standin):
    def crash(*arguments):
        standin.cupy.faults.sticky = ILLEGAL_ADDRESS

    standin.cudnn.cudnnPoolingForward = crash
    auto, named = (L.PoolingLayer().compile(device) for device in ("auto", "cuda"))
    assert_close(auto(IMAGES), L.PoolingLayer().compile("reference")(IMAGES))
    assert auto.device == "cpu"
    with pytest.raises(lb.DeviceError, match="cuda failed: cudaError 700"):
        named(IMAGES)
