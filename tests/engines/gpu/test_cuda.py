"""The engine on CUDA. Tests that take `cupy` run on the stand-in, and again on any GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu import library
from layerbook.engines.gpu.probe import cuda_engine
from layerbook.ops.graph import FLOAT, Graph, placeholder
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding
from tests.cases import CASES
from tests.cases.case import Case
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.gpu_samples import DTYPES, SAMPLES, check, plans, small_network, step_names

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 6, 8)).astype(np.float32)
WINDOWED = (
    L.PoolingLayer,
    L.BandReducerLayer,
    L.AdaptivePoolingLayer,
    L.UnpoolingLayer,
    L.ConvolutionLayer,
    L.TransposedConvolutionLayer,
)
CONVOLUTION = Case(L.ConvolutionLayer(bands=4, window=3, bias=False), IMAGES.shape).layer


def assert_agrees(layer, x, device="cuda"):
    assert_close(layer.compile(device)(x), layer.compile("reference")(x))


def test_every_windowed_case_agrees_with_reference(cupy):
    for case in CASES:
        if isinstance(case.architecture, WINDOWED):
            assert_engines_agree(case.layer, case.inputs(np.float32), "cuda", **case.options)


@pytest.mark.parametrize("precision", ["Double", "Half"])
def test_cudnn_in_the_other_precisions(cupy, monkeypatch, precision):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    for name in "max", "average", "thin":
        check(SAMPLES[name], precision, "cuda")


def test_a_batch_past_cudnns_limit_and_an_empty_one(cupy, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    for samples in 0, 65536:
        x = np.random.default_rng(0).normal(size=(samples, 1, 4)).astype(np.float32)
        assert_engines_agree(L.PoolingLayer(), [x], "cuda")


def test_inputs_of_any_layout_and_type(cupy):
    layer = L.PoolingLayer(mode="Avg")
    run, reference = layer.compile("cuda"), layer.compile("reference")
    for x in (
        np.asfortranarray(IMAGES),
        np.broadcast_to(IMAGES[:1, :, :1], IMAGES.shape),
        IMAGES.astype(">f8"),
        (IMAGES * 50).astype(np.int8),
        IMAGES > 0,
    ):
        assert_close(run(x), reference(x))
        assert_close(run(cupy.asarray(x)).get(), reference(x))
    odd = IMAGES[:, :, :3, :3].copy()  # its second sample is not aligned
    for part in np.s_[1:], np.s_[:, ::-1, ::2, 1:]:
        assert_close(run(cupy.asarray(odd)[part]).get(), reference(odd[part]))


def test_no_two_results_share_memory(cupy):
    engine, x = cuda_engine(), placeholder(IMAGES.shape, FLOAT)
    y = Pool("Avg", (Sliding.fit(6, 1, 1), Sliding.fit(8, 1, 1)))(x)
    given = cupy.asarray(IMAGES)
    results = engine.prepare(Graph((x,), (y, y, x)))([given])
    assert len({array.data.ptr for array in [given, *results]}) == 4
    np.testing.assert_array_equal([result.get() for result in results], [IMAGES] * 3)


def test_replay_leaves_earlier_results_alone_and_survives_a_larger_batch(cupy):
    network = small_network()
    run, reference = network.compile("cuda"), network.compile("reference")
    inputs = [np.tile(IMAGES, (n, 1, 1, 1)) + i for i, n in enumerate([1, 1, 1, 3, 1, 1, 3])]
    for x, y in zip(inputs, [run(cupy.asarray(x)) for x in inputs]):
        assert_close(y.get(), reference(x))


def test_threads_on_their_own_streams(cupy):
    network = small_network()
    run, reference = network.compile("cuda"), network.compile("reference")

    def work(scale):
        with cupy.cuda.Stream(non_blocking=True):
            return run(cupy.asarray(IMAGES * scale)).get()

    with ThreadPoolExecutor(4) as threads:
        for scale, y in enumerate(threads.map(work, range(40))):
            assert_close(y, reference(IMAGES * scale))


def test_a_stream_chosen_with_use_stays_current(cupy):
    network, before = small_network(), cupy.cuda.get_current_stream()
    stream = cupy.cuda.Stream(non_blocking=True).use()
    try:
        assert_agrees(network, IMAGES)
        assert cupy.cuda.get_current_stream() is stream
    finally:
        before.use()


def test_auto_takes_cuda_for_a_network_and_its_gradients(cupy):
    network = small_network()
    assert_engines_agree(network, [IMAGES], "auto")
    y, backward = (run := network.compile("auto")).vjp(cupy.asarray(IMAGES))
    assert run.device == "cuda" and isinstance(backward(y).inputs[0], cupy.ndarray)


def test_fit_learns_what_the_reference_learns(cupy):
    targets = np.ones((2, 4, 4, 6), np.float32)
    ours, expected = (
        lb.fit(CONVOLUTION, IMAGES, targets, optimizer="SGD", device=device, progress=False)
        for device in ("cuda", "reference")
    )
    assert_close(ours.weight.array, expected.weight.array)


def test_float_is_true_float32(cupy, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    weight = np.eye(64, dtype=np.float32)[..., None, None]
    layer = L.ConvolutionLayer(bands=64, window=1, bias=False, weight=weight)
    x = np.full((8, 64, 16, 16), 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(layer.compile("cuda")(x), x)


def pointwise(kind, **fields):
    weight = np.ones((2, 1, 1) if kind is L.TransposedConvolutionLayer else (1, 2, 1), "f")
    return kind(bands=1, window=1, weight=weight, **fields)


@pytest.mark.parametrize(
    ("layer", "cells", "expected"),
    [
        (pointwise(L.ConvolutionLayer, bias=False, alpha=0.25), [6e4, 6e4], 3e4),
        (pointwise(L.ConvolutionLayer, bias=np.float32([-6e4])), [6e4, 6e4], 6e4),
        (pointwise(L.TransposedConvolutionLayer, bias=np.float32([-2048])), [2048, 0.5], 0.5),
        (L.PoolingLayer(mode="Sum", alpha=0.25), [6e4, 6e4], 3e4),
        (L.PoolingLayer(mode="Avg", alpha=2.0**15), [2**-24, 0], 2**-10),
    ],
)
def test_half_is_rounded_only_after_bias_and_alpha(cupy, monkeypatch, layer, cells, expected):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    x = np.float16(cells).reshape((1, 1, 2) if isinstance(layer, L.PoolingLayer) else (1, 2, 1))
    assert layer.compile("cuda")(x).tolist() == [[[expected]]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_after_a_fork_cuda_gives_the_remedy_and_auto_takes_the_cpu(cupy):
    layer = L.PoolingLayer()
    named, auto = layer.compile("cuda"), layer.compile("auto")
    expected = auto(IMAGES)
    assert auto.device == "cuda"
    if (child := os.fork()) == 0:
        status = 1
        try:
            for use in lambda: named(IMAGES), lambda: layer.compile("cuda"):
                with pytest.raises(lb.DeviceError, match='the "spawn" method'):
                    use()
            for run in auto, layer.compile("auto"):
                assert_close(run(IMAGES), expected)
                assert run.device == "cpu"
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(named(IMAGES), expected)


# What only the stand-in can see, or bring about


@pytest.mark.parametrize(
    ("layer", "calls"),
    [
        (L.PoolingLayer(window=3, stride=2, padding=1), ["pooling forward", "pooling backward"]),
        (L.PoolingLayer(mode="Avg"), ["pooling forward", "pooling backward"]),
        (L.PoolingLayer(mode="Sum"), ["pooling forward", "pooling backward"]),
        (L.BandReducerLayer(mode="Avg"), ["pooling forward", "pooling backward"]),
        (L.BandReducerLayer(mode="Max"), ["pooling forward", "pooling backward"]),
        (L.PoolingLayer(dilation=2), []),
        (L.PoolingLayer(window=3, stride=2, ceil=True), []),
        (
            CONVOLUTION,
            [
                "convolution fwd algo implicit precomp gemm",
                "convolution bwd data algo 1",
                "convolution bwd filter algo 1",
            ],
        ),
    ],
)
def test_cudnn_runs_what_it_can_express_and_the_plan_says_so(standin, layer, calls):
    names = step_names(layer.compile("cuda"), IMAGES, gradients=True)
    assert [name[6:] for name in names if name.startswith("cuDNN ")] == calls


def test_a_network_is_replayed_on_the_callers_stream_with_no_copy_to_the_host(standin):
    cupy, run = standin.cupy, small_network().compile("cuda")
    with cupy.cuda.Stream() as first:
        run(x := cupy.asarray(IMAGES))
    cupy.downloads = 0
    with cupy.cuda.Stream() as second:
        y = run(x)
    assert isinstance(y, cupy.ndarray) and cupy.downloads == 0
    assert second.log == ["kernel", "graph", "PoolingForward"]
    assert second.followed == [first]  # they share the arena


def test_other_libraries_arrays_go_in_without_a_copy(standin):
    cupy, run = standin.cupy, L.PoolingLayer().compile("cuda")
    cells = cupy.asarray(IMAGES).cells
    foreign = SimpleNamespace(__dlpack__=lambda stream: cells, __dlpack_device__=lambda: (2, 0))
    run(foreign)
    cupy.largest_allocation = IMAGES.nbytes // 4
    assert_close(run(foreign).get(), L.PoolingLayer().compile("reference")(IMAGES))


def test_the_fastest_way_is_taken_and_remembered_between_processes(standin):
    def taken(x):
        return step_names(CONVOLUTION.compile("cuda"), x)

    standin.cudnn.costs = {1: 1.5}
    assert taken(IMAGES) == ["cuDNN convolution fwd algo implicit gemm"]
    standin.cupy.kernel_cost = 0.5
    assert taken(IMAGES[:1]) == ["convolution"]
    library._chosen.clear()
    assert taken(IMAGES) == ["cuDNN convolution fwd algo implicit gemm"]


@pytest.mark.parametrize("choice", ["timed", "always"])
@pytest.mark.parametrize("call", ["ConvolutionForward", "GetConvolutionForwardWorkspaceSize"])
def test_what_cudnn_does_not_support_is_ours(standin, monkeypatch, call, choice):
    monkeypatch.setenv("LAYERBOOK_CUDNN", choice)
    run = CONVOLUTION.compile("cuda")
    standin.cudnn.status[f"cudnn{call}"] = 3000
    assert step_names(run, IMAGES) == ["convolution"]


@pytest.mark.parametrize(
    ("precision", "tf32", "math", "band_stride"),
    [("Float", "", 3, 24), ("Float", "1", 1, 1), ("Double", "1", 3, 24), ("Half", "0", 1, 1)],
)
def test_tensor_cores_serve_half_and_tf32(standin, monkeypatch, precision, tf32, math, band_stride):
    monkeypatch.setenv("LAYERBOOK_TF32", tf32)
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    plans(CONVOLUTION.compile("cuda", precision=precision), IMAGES.astype(DTYPES[precision]))
    call = standin.cudnn.calls[-1]
    assert (call.math, call.out.dtype, call.out.strides[1]) == (
        math,
        DTYPES[precision],
        band_stride,
    )


@pytest.mark.parametrize(("bias", "dtype"), [(False, np.float16), (None, np.float32)])
def test_half_stays_on_tensor_cores_before_a_bias_or_a_batch_norm(
    standin, monkeypatch, bias, dtype
):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    layers = [L.ConvolutionLayer(bands=4, window=3, bias=bias), L.BatchNormalizationLayer()]
    network = Case(L.PipelineNetwork(layers=layers, precision="Half"), IMAGES.shape).layer
    assert_agrees(network, IMAGES.astype(np.float16))
    call = standin.cudnn.calls[-1]
    assert (call.math, call.out.dtype, call.out.strides[1]) == (1, dtype, 1)


def test_the_settings(standin, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "Never")
    assert step_names(CONVOLUTION.compile("cuda"), IMAGES) == ["convolution"]
    monkeypatch.setenv("LAYERBOOK_TF32", "yes")
    with pytest.raises(lb.DeviceError, match="LAYERBOOK_TF32 must be 0 or 1, got 'yes'"):
        CONVOLUTION.compile("cuda")
    monkeypatch.setenv("LAYERBOOK_CUDNN", "often")
    with pytest.raises(lb.DeviceError, match="LAYERBOOK_CUDNN must be timed, always or never"):
        CONVOLUTION.compile("cuda")


def test_a_numbered_gpu_and_the_current_one(standin):
    cupy, layer = standin.cupy, L.PoolingLayer(mode="Sum")
    first, second = layer.compile("cuda"), layer.compile("cuda:1")
    assert (first.device, second.device) == ("cuda", "cuda:1")
    with cupy.cuda.Device(1):
        x = cupy.asarray((IMAGES * 9).astype(np.int32))
        assert layer.compile("cuda")(x).device.id == 1
    assert second(x).device.id == 1
    assert_agrees(layer, IMAGES, "cuda:1")
    assert cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(lb.DeviceError, match="input is on cuda:1, but the layer runs on cuda:0"):
        first(x)


@pytest.mark.parametrize("planned", [False, True])
def test_out_of_memory_is_an_error_after_which_the_model_works(standin, planned):
    network, large = small_network(), np.tile(IMAGES, (8, 1, 1, 1))
    run = network.compile("cuda")
    expected = run(IMAGES)
    if planned:
        plans(run, large)
    standin.cupy.largest_allocation = large.nbytes
    with pytest.raises(lb.DeviceError, match="cuda is out of memory; use a smaller batch"):
        run(large)
    np.testing.assert_array_equal(run(IMAGES), expected)


def test_a_cudnn_failure_is_an_error_after_which_the_model_works(standin):
    run = L.PoolingLayer().compile("cuda")
    expected = run(IMAGES)
    standin.cudnn.status["cudnnPoolingForward"] = 5000
    with pytest.raises(lb.DeviceError, match="cudnnPoolingForward failed: CUDNN_STATUS_EXECUTION"):
        run(IMAGES)
    standin.cudnn.status.clear()
    np.testing.assert_array_equal(run(IMAGES), expected)
