"""The CUDA engine. Tests that take `cupy` run on the stand-in, and again on any GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu.probe import cuda_engine
from layerbook.ops.graph import FLOAT, Graph, placeholder
from layerbook.ops.pooling import Pool
from layerbook.ops.windows import Sliding
from tests.cases import CASES
from tests.cases.pooling import MODES
from tests.checks import assert_close, outputs

POOLING = [c for c in CASES if type(c.architecture) in (L.PoolingLayer, L.BandReducerLayer)]
DTYPES = {"Double": np.float64, "Float": np.float32, "Half": np.float16}
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 6, 8)).astype(np.float32)


def assert_agrees(layer, x, device="cuda"):
    assert_close(layer.compile(device)(x), layer.compile("reference")(x))


@pytest.mark.parametrize("case", POOLING, ids=repr)
def test_pooling_cases_agree_with_reference(cupy, case):
    for precision, dtype in DTYPES.items():
        assert_agrees(case.layer, *case.inputs(dtype))
        assert_agrees(case.layer.replace(precision=precision, alpha=-1.5), *case.inputs())


def test_every_other_case_is_right_or_refused(cupy):
    for case in CASES:
        layer, inputs = case.layer, case.inputs(np.float32)
        try:
            actual = outputs(layer.compile("cuda")(*inputs, **case.options))
        except lb.DeviceError as error:
            assert case not in POOLING and str(error).startswith("cuda cannot run")
        else:
            expected = outputs(layer.compile("reference")(*inputs, **case.options))
            for pair in zip(actual, expected, strict=True):
                assert_close(*pair)


def random_pooling(rng, mode):
    rank = rng.integers(1, 3)

    def sizes(most):
        return rng.integers(1, most + 1, rank).tolist()

    even, uneven = [[n - 1, n - 1] for n in sizes(3)], rng.integers(0, 3, (rank, 2)).tolist()
    layer = L.PoolingLayer(
        mode=mode,
        window=sizes(4),
        stride=sizes(4),
        dilation=sizes(rng.choice([1, 3])),
        padding=[0, even, uneven, "SameUpper", "SameLower"][rng.integers(5)],
        ceil=bool(rng.integers(2)),
        **{
            "Avg": {"count_padding": bool(rng.integers(2))},
            "Lp": {"p": float(rng.choice([0.5, 1, 1.5, 2, 3]))},
        }.get(mode, {}),
    )
    return layer, (2, 2, *sizes(12))


@pytest.mark.parametrize("mode", MODES)
def test_any_placement_with_ties_nan_and_infinities(cupy, mode):
    rng, tried = np.random.default_rng(1), 0
    while tried < 120:
        layer, shape = random_pooling(rng, mode)
        try:
            layer.output_shape(shape)
        except lb.ShapeError:
            continue
        x = rng.integers(-2, 3, shape).astype(rng.choice(["float32", "float64"]))
        x[1] = np.where(rng.random(shape[1:]) < 0.2, rng.choice([nan, inf, -inf], shape[1:]), x[1])
        x[1, 1][rng.random(shape[2:]) < 0.8] = -inf
        assert_agrees(layer, x)
        tried += 1


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_max_tells_minus_infinity_from_the_lowest_number(cupy, dtype):
    lowest = np.finfo(dtype).min
    x = np.array([[[-inf, -inf, -inf, lowest, nan, -inf]]], dtype)
    np.testing.assert_array_equal(L.PoolingLayer().compile("cuda")(x), [[[-inf, lowest, nan]]])


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_max_gives_a_cell_bit_for_bit(cupy, dtype):
    limits = np.finfo(dtype)
    x = np.array([[[limits.max, limits.tiny * 2, 1 + limits.eps, -0.1, inf]]], dtype)
    assert L.PoolingLayer(window=1).compile("cuda")(x).tobytes() == x.tobytes()


def test_what_ceil_adds_beyond_the_padding_never_counts(cupy):
    layer = L.PoolingLayer(
        mode="Avg", window=3, stride=2, padding=[[1, 0]], ceil=True, count_padding=True
    )
    assert_close(layer.compile("cuda")(np.full((1, 1, 5), 3.0)), np.array([[[2.0, 3.0, 3.0]]]))


def test_max_abs_takes_the_first_row_by_row(cupy):
    x = np.array([[[[1, -3], [3, 2]], [[1, 3], [-3, 2]], [[0, -inf], [inf, 0]]]])
    assert L.BandReducerLayer(mode="MaxAbs").compile("cuda")(x).ravel().tolist() == [-3, 3, -inf]


@pytest.mark.parametrize("mode", ["Avg", "Sum", "Lp"])
@pytest.mark.parametrize("side", [32, 400])
def test_long_sums_stay_within_tolerance(cupy, mode, side):
    assert_agrees(L.BandReducerLayer(mode=mode), np.full((1, 1, side, side), 0.1, np.float32))


def test_pipelines_keep_each_layers_precision_and_alpha(cupy):
    layers = [
        L.PoolingLayer(window=3, stride=1, padding=1, precision="Half", alpha=2.0),
        L.PoolingLayer(mode="Lp", p=3, precision="Double"),
        L.BandReducerLayer(mode="Avg", alpha=-0.5),
    ]
    assert_agrees(L.PipelineNetwork(layers=layers, alpha=3.0), IMAGES)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5), (65537, 1, 3), (1, 65537, 3)])
def test_empty_and_very_long_batches(cupy, mode, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert_agrees(L.PoolingLayer(mode=mode, ceil=True), x)


@pytest.mark.parametrize("mode", ["Max", "Avg", "MaxAbs"])
def test_inputs_of_any_layout_and_type(cupy, mode):
    layer = L.PoolingLayer(mode=mode)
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
    for part in np.s_[1:], np.s_[:, ::-1, ::2, 1:]:
        assert_close(run(cupy.asarray(IMAGES)[part]).get(), reference(IMAGES[part]))


def test_inputs_and_earlier_results_are_left_alone(cupy):
    run, x = L.PoolingLayer(window=1).compile("cuda"), cupy.asarray(IMAGES)
    first = run(x)
    second = run(cupy.negative(x))
    assert isinstance(first, cupy.ndarray) and first.data.ptr != x.data.ptr
    np.testing.assert_array_equal([x.get(), first.get(), -second.get()], [IMAGES] * 3)


def test_no_two_results_share_memory(cupy):
    engine, x = cuda_engine(), placeholder(IMAGES.shape, FLOAT)
    y = Pool("Avg", (Sliding.fit(6, 1, 1), Sliding.fit(8, 1, 1)))(x)
    given = engine.adopt(IMAGES)
    results = engine.prepare(Graph((x,), (y, y, x)))([given])
    assert len({array.data.ptr for array in [given, *results]}) == 4
    np.testing.assert_array_equal([result.get() for result in results], [IMAGES] * 3)


def test_threads_on_their_own_streams(cupy):
    layer = L.PoolingLayer(mode="Avg", window=3, padding="SameUpper")
    run = layer.compile("cuda")

    def work(scale):
        with cupy.cuda.Stream(non_blocking=True):
            return run(cupy.asarray(IMAGES * scale)).get()

    with ThreadPoolExecutor(4) as threads:
        for scale, y in enumerate(threads.map(work, range(100))):
            assert_close(y, layer.compile("reference")(IMAGES * scale))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (L.ActivationLayer(name="squash", mode="Tanh"), "squash: it has no tanh op"),
        (L.AdaptivePoolingLayer(output_size=2), "it has no pooling over Bins windows"),
        (L.StochasticPoolingLayer(), "it has no Positive pooling"),
        (L.DropoutLayer(alpha=2.0), "there is no pooling in it"),
    ],
)
def test_other_layers_are_refused_by_name(cupy, layer, reason):
    with pytest.raises(lb.DeviceError, match=f"^cuda cannot run .*{reason}"):
        layer.compile("cuda")(IMAGES)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_are_refused(cupy, mode):
    for layer in L.PoolingLayer(mode=mode), L.BandReducerLayer(mode=mode):
        with pytest.raises(lb.DeviceError, match="It runs the forward pass"):
            layer.compile("cuda").vjp(IMAGES)


def test_a_band_past_cudnns_limit_is_refused_before_any_work(cupy):
    with pytest.raises(lb.DeviceError, match="cuDNN takes 2147483647 cells in a band at most"):
        L.PoolingLayer(window=2**31 - 1, padding="SameUpper").compile("cuda")(IMAGES)


def test_auto_takes_cuda_for_pooling_and_the_cpu_for_the_rest(cupy):
    pooling = L.BandReducerLayer(mode="Avg", alpha=2.0)
    network = L.PipelineNetwork(layers=[pooling, L.ActivationLayer()])
    for layer, device in (pooling, "cuda"), (network, "cpu"):
        run, expected = layer.compile("auto"), layer.compile("reference")(IMAGES)
        assert run.device == device
        assert_close(run(IMAGES), expected)
        assert_close(run(cupy.asarray(IMAGES)).get(), expected)
        assert run.device == device

    run = pooling.compile("auto")
    y, backward = run.vjp(cupy.asarray(IMAGES))
    (gradient,) = backward(cupy.full(y.shape, 24, y.dtype)).inputs
    assert run.device == "cpu"
    assert_close(gradient.get(), np.ones_like(IMAGES))


# What only the stand-in can see, or bring about


@pytest.mark.parametrize("case", POOLING, ids=repr)
def test_cudnn_pools_on_the_callers_stream_with_no_copy_to_the_host(standin, case):
    cupy, run = standin.cupy, case.layer.compile("cuda")
    cupy.downloads, standin.cudnn.poolings = 0, []
    with cupy.cuda.Stream() as stream:
        y = run(cupy.asarray(*case.inputs()))
    assert isinstance(y, cupy.ndarray) and cupy.downloads == 0
    assert {call.stream for call in standin.cudnn.poolings} == {stream.ptr}


@pytest.mark.parametrize("mode", ["Avg", "Sum"])
def test_what_cudnn_can_express_takes_one_call_and_no_copy(standin, mode):
    run = L.PoolingLayer(mode=mode, window=3, stride=2, padding=1).compile("cuda")
    x = standin.cupy.asarray(IMAGES)
    standin.cupy.largest_allocation, standin.cudnn.poolings = IMAGES.nbytes // 4, []
    run(x)
    assert [(call.shape, call.dtype) for call in standin.cudnn.poolings] == [(x.shape, x.dtype)]


def test_a_numbered_gpu_and_the_current_one(standin):
    cupy, layer = standin.cupy, L.PoolingLayer(mode="Sum")
    whole = (IMAGES * 9).astype(np.int32)
    anywhere, second = layer.compile("cuda"), layer.compile("cuda:1")
    assert (anywhere.device, second.device) == ("cuda", "cuda:1")
    with cupy.cuda.Device(1):
        x = cupy.asarray(whole)
        assert anywhere(x).device.id == 1
    assert second(x).device.id == 1
    assert_agrees(layer, whole, "cuda:1")
    assert cupy.cuda.runtime.getDevice() == 0
    assert [handle.device for handle in standin.cudnn.handles] == [0, 1]
    with pytest.raises(lb.DeviceError, match="input is on cuda:1, but the layer runs on cuda:0"):
        anywhere(x)


def test_short_lived_threads_reuse_a_handle(standin):
    run = L.PoolingLayer().compile("cuda")
    for _ in range(5):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run, IMAGES).result()
    assert len(standin.cudnn.handles) == 1


@pytest.mark.parametrize("room", [IMAGES.nbytes - 1, IMAGES.nbytes])
def test_out_of_memory_is_an_error_after_which_the_model_works(standin, room):
    layer = L.PoolingLayer(window=3, padding=[[0, 2], [0, 2]], stride=1)
    run = layer.compile("cuda")
    standin.cupy.largest_allocation = room
    with pytest.raises(lb.DeviceError, match="cuda is out of memory; use a smaller batch"):
        run(IMAGES)
    assert_close(run(IMAGES[:1]), layer.compile("reference")(IMAGES[:1]))


def test_a_cudnn_failure_is_an_error_after_which_the_model_works(standin):
    run = L.PoolingLayer().compile("cuda")
    standin.cudnn.status["cudnnPoolingForward"] = 5000
    with pytest.raises(lb.DeviceError, match="cudnnPoolingForward failed: CUDNN_STATUS_EXECUTION"):
        run(IMAGES)
    standin.cudnn.status.clear()
    assert_close(run(IMAGES), L.PoolingLayer().compile("reference")(IMAGES))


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
