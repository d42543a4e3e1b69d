"""The engine on CUDA. Tests that take `cupy` run on the stand-in, and again on any GPU."""

import inspect
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu import library
from layerbook.engines.gpu.probe import cuda_engine
from layerbook.engines.gpu.trials import Trial
from layerbook.ops.graph import FLOAT, Graph, placeholder
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding
from layerbook.program import Call
from tests.cases import CASES
from tests.cases.case import Case
from tests.helpers.checks import assert_close, assert_engines_agree, outputs
from tests.helpers.gpu_samples import DTYPES, SAMPLES, check, plans, small_network, step_names
from tests.helpers.standin_cupy import CUDARuntimeError, RawKernel

PLAIN = "cuDNN convolution fwd algo implicit precomp gemm"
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


def test_every_windowed_case_agrees_with_reference_unverified(standin, monkeypatch):
    """A trial would hide a mistake in how we call cuDNN, by taking our kernel in its place."""
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    monkeypatch.setattr(Trial, "difference", lambda *arguments: None)
    for case in CASES:
        if isinstance(case.architecture, WINDOWED):
            assert_engines_agree(case.layer, case.inputs(np.float32), "cuda", **case.options)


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


@pytest.mark.parametrize("precision", DTYPES)
def test_cudnn_takes_3d_windows_whole(standin, monkeypatch, precision):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    layers = [
        L.ConvolutionLayer(bands=4, window=(3, 2, 3), stride=(2, 1, 1), padding=1, bias=False),
        L.PoolingLayer(),
        L.PoolingLayer(mode="Avg", window=(1, 2, 2), stride=1),
    ]
    case = Case(L.PipelineNetwork(layers=layers, precision=precision), (2, 3, 4, 4, 6))
    inputs = case.inputs(DTYPES[precision])
    assert_engines_agree(case.layer, inputs, "cuda")
    found = plans(case.layer.compile("cuda"), *inputs, gradients=True)
    assert [plan.schedule.cudnn_calls for plan in found] == [3, 4]
    assert {len(call.out.shape) for call in standin.cudnn.calls} == {5}


def test_a_network_is_replayed_on_the_callers_stream_with_no_copy_to_the_host(standin):
    cupy, run = standin.cupy, small_network().compile("cuda")
    with cupy.cuda.Stream() as first:
        run(x := cupy.asarray(IMAGES))
    cupy.downloads = 0
    with cupy.cuda.Stream() as second:
        y = run(x)
    assert isinstance(y, cupy.ndarray) and cupy.downloads == 0
    assert second.log == ["ConvolutionBiasActivationForward", "graph", "PoolingForward"]
    assert second.followed == [first]  # they share the arena


def test_other_libraries_arrays_go_in_without_a_copy(standin):
    cupy, run = standin.cupy, L.PoolingLayer().compile("cuda")
    cells = cupy.asarray(IMAGES).cells
    foreign = SimpleNamespace(__dlpack__=lambda stream: cells, __dlpack_device__=lambda: (2, 0))
    run(foreign)
    cupy.largest_allocation = IMAGES.nbytes // 4
    assert_close(run(foreign).get(), L.PoolingLayer().compile("reference")(IMAGES))


def test_no_case_needs_the_host_but_to_count_failed_checks(standin, monkeypatch):
    """An index out of range must raise, so the count of those is read. Seeds go the other way."""
    cupy = standin.cupy
    cuda_engine(cudnn="never")  # the probe needs real values; the rest are checked on OpenCL
    monkeypatch.setattr(RawKernel, "run", lambda *arguments: None)
    monkeypatch.setattr(cupy.ndarray, "item", lambda failures: failures.get().size * 0)
    for case in filter(lambda case: case.shapes, CASES):
        run, given = case.layer.compile("cuda", cudnn="never"), case.inputs(np.float32)
        call = Call(tuple((x.shape, x.dtype) for x in given), bool(case.options), gradients=True)
        trace, inputs = run.prepared(call).program.trace, [cupy.asarray(x) for x in given]
        cupy.uploads = cupy.downloads = 0
        y, backward = run.vjp(*inputs, **case.options)
        gradients = backward(*outputs(y))
        assert all(isinstance(x, cupy.ndarray) for x in (*outputs(y), *gradients.inputs)), case
        assert (cupy.uploads, cupy.downloads) == (len(trace.streams), len(trace.checks)), case


@pytest.mark.parametrize(
    ("precision", "tf32", "math", "band_stride"),
    [("Float", None, 3, 24), ("Float", True, 1, 1), ("Double", True, 3, 24), ("Half", False, 1, 1)],
)
def test_tensor_cores_serve_half_and_tf32(standin, precision, tf32, math, band_stride):
    run = CONVOLUTION.compile("cuda", precision=precision, cudnn="always", tf32=tf32)
    assert step_names(run, IMAGES.astype(DTYPES[precision])).count(PLAIN) == 1
    call = standin.cudnn.calls[-1]
    expected = math, DTYPES[precision], band_stride
    assert (call.math, call.out.dtype, call.out.strides[1]) == expected


def test_arguments_outweigh_the_environment_and_survive_pickling(standin, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "Never")
    monkeypatch.setenv("LAYERBOOK_TF32", "1")
    assert step_names(CONVOLUTION.compile("cuda"), IMAGES) == ["convolution"]
    for tf32, math in (None, 1), (False, 3):
        run = pickle.loads(pickle.dumps(CONVOLUTION.compile("auto", cudnn="always", tf32=tf32)))
        assert PLAIN in step_names(run, IMAGES) and standin.cudnn.calls[-1].math == math


def test_like_carries_every_argument_of_compile(standin):
    given = {"device": "cuda:1", "threads": 1, "precision": "Half", "outputs": ["a"]}
    given |= {"cudnn": "always", "tf32": True}
    assert ["self", *given] == [*inspect.signature(lb.Layer.compile).parameters]
    network = L.PipelineNetwork(layers=[CONVOLUTION.replace(name="a"), L.PoolingLayer(name="b")])
    run = network.compile(**given)
    assert run.like(network, [])._settings._asdict() == given
    assert run.like(network, ["b"])._settings._asdict() == given | {"outputs": ["b"]}


def test_settings_that_are_refused(standin, monkeypatch):
    with pytest.raises(
        lb.LayerbookError, match='cudnn must be "timed", "always" or "never", got F'
    ):
        CONVOLUTION.compile("cpu", cudnn=False)
    with pytest.raises(lb.LayerbookError, match="tf32 must be True or False, got '0'"):
        CONVOLUTION.compile("cuda", tf32="0")
    monkeypatch.setenv("LAYERBOOK_TF32", "yes")
    with pytest.raises(lb.DeviceError, match="LAYERBOOK_TF32 must be 0 or 1, got 'yes'"):
        CONVOLUTION.compile("cuda")
    monkeypatch.setenv("LAYERBOOK_CUDNN", "often")
    with pytest.raises(lb.DeviceError, match="LAYERBOOK_CUDNN must be timed, always or never"):
        CONVOLUTION.compile("cuda")


def test_a_wait_for_the_device_in_another_thread_only_costs_the_capture(standin):
    cupy, network = standin.cupy, small_network()

    def wait():
        with suppress(CUDARuntimeError):
            cupy.cuda.Device().synchronize()

    run, expected = network.compile("auto"), network.compile("reference")(IMAGES)
    cupy.faults.while_capturing = wait  # in timing the candidates, and in the first call
    with cupy.cuda.Stream() as stream:
        for _ in range(2):
            assert_close(run(IMAGES), expected)
        assert cupy.cuda.get_current_stream() is stream
    assert run.device == "cuda" and "graph" not in stream.log and PLAIN in str(*plans(run, IMAGES))
    assert not (library.cache_folder() / "timings").exists()  # they include Python's time


def test_a_handle_is_not_shared_with_a_capture_and_outlives_its_thread(standin):
    first, second = (small_network().compile("cuda", cudnn="always") for _ in range(2))
    expected, results = second(IMAGES), []

    def interrupt():
        standin.cupy.faults.while_capturing = lambda: None
        for _ in range(3):
            thread = Thread(target=lambda: results.append(second(IMAGES)))
            thread.start()
            thread.join()

    standin.cupy.faults.while_capturing = interrupt
    np.testing.assert_array_equal([first(IMAGES), *results], [expected] * 4)
    assert len(standin.cudnn.handles) == 2


def test_a_numbered_gpu_and_the_current_one(standin):
    cupy, layer = standin.cupy, L.PoolingLayer(mode="Sum")
    first, second = layer.compile("cuda"), layer.compile("cuda:1")
    assert (first.device, second.device) == ("cuda", "cuda:1")
    with cupy.cuda.Device(1):
        x = cupy.asarray((IMAGES * 9).astype(np.int32))
        assert layer.compile("cuda")(x).device.id == 1
    assert second(x).device.id == 1  # converted to floats on its own GPU, while 0 is current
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


def test_out_of_memory_in_converting_an_input(standin):
    run = L.PoolingLayer().compile("cuda", cudnn="never")
    x = standin.cupy.asarray(np.ones(IMAGES.shape, np.uint8))
    standin.cupy.largest_allocation = IMAGES.size
    with pytest.raises(lb.DeviceError, match="cuda:0 is out of memory; use a smaller batch"):
        run(x)
