"""The engine on OpenCL, which runs the planner and the kernels that CUDA runs."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.gpu import probe, source
from layerbook.engines.gpu.windows import Regions
from layerbook.engines.reference import evaluate
from layerbook.layers.pooling import _region_starts
from layerbook.ops.graph import constant
from tests.cases import CASES
from tests.cases.case import Case
from tests.helpers import strategies
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.gpu_samples import (
    DTYPES,
    SAMPLES,
    VECTOR_SAMPLES,
    check,
    launches,
    plans,
    small_network,
    step_names,
)
from tests.helpers.sweeps import sampled
from tests.helpers.zoo import from_hub, prepared, relative_error

pytestmark = pytest.mark.usefixtures("opencl")
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 6, 8)).astype(np.float32)


@pytest.mark.parametrize("case", sampled(CASES), ids=repr)
def test_every_case_agrees_with_reference(case):
    assert_engines_agree(case.layer, case.inputs(np.float32), "opencl", **case.options)


def test_resnet18_gives_timms_answer(shared, opencl, monkeypatch):
    monkeypatch.setattr(opencl, "_options", opencl._options[:-1])  # here, optimising pays
    network = from_hub("resnet18")
    x = prepared(shared / "images/reference.png", network.preprocessing)
    expected = json.loads((shared / "zoo/expected.json").read_text())["resnet18"]
    run = network.compile("opencl")
    assert relative_error(run(x)[0], expected) < 1e-4
    assert sum(name.startswith("convolution") for name in step_names(run, x)) == 20


@pytest.mark.parametrize("seed", range(12))
def test_pooling_with_ties_nan_and_infinities_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape = strategies.image_shape(rng)
    layer = strategies.fitting(rng, strategies.pooling, shape).initialized(seed, shape[1:])
    x = strategies.awkward_array(rng, shape, "float32")
    assert_engines_agree(layer, [x], "opencl", training=seed % 2 == 0, seed=seed)


@pytest.mark.parametrize("name", ["max", "average", "long rows", "tiles", "thin", "parts"])
def test_an_empty_batch(name):
    case = SAMPLES[name]
    assert_engines_agree(case.layer, [x[:0] for x in case.inputs(np.float32)], "opencl")


@pytest.mark.parametrize(
    "layer",
    [L.BandReducerLayer(mode="Avg"), L.PoolingLayer(mode="Sum", window=399, stride=1)],
    ids=["reduction", "window"],
)
def test_long_sums_stay_within_tolerance(layer):
    x = np.full((1, 1, 400, 400), 0.1, np.float32)
    assert_close(layer.compile("opencl")(x), layer.compile("reference")(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fractional_regions_stay_where_the_gradient_looks_for_them(dtype):
    rng = np.random.default_rng(0)
    draws = constant(np.array([0, 2**-24, 0.5, 1 - 2**-24, *rng.random(4)], dtype)[:, None])
    small = [(n, size, m) for n in range(2, 14) for size in (1, 2) for m in range(1, n - size + 2)]
    for length, size, count in *small, (4099, 3, 2731), (2**20, 64, 2**16 - 1), (2**20, 64, 3):
        (starts,) = evaluate([_region_starts(draws, length, size, count)], {})
        first, cells, *_ = Regions(length, count, size).runs()
        assert (first <= starts).all() and (starts + size <= first + cells).all()


def test_the_gradient_of_fractional_pooling_has_a_thread_for_each_cell():
    run = SAMPLES["regions"].layer.compile("opencl")
    assert step_names(run, IMAGES, training=True, gradients=True)[-1] == "unpool"


def test_a_product_of_several_tiles_and_parts():
    check(Case(L.MatMulLayer(), (2, 70, 530), (2, 530, 67)), "Float", "opencl")


@pytest.mark.parametrize("name", VECTOR_SAMPLES)
def test_vectors_with_ties_nan_and_infinities(small_vectors, name):
    case, rng = VECTOR_SAMPLES[name], np.random.default_rng(0)
    inputs = [
        rng.choice(np.float32([0, 1, 1, 2, -3] * 4 + [np.nan, -np.inf]), x) for x in case.shapes
    ]
    assert_engines_agree(case.layer, inputs, "opencl", **case.options)


def test_a_length_that_vectors_do_not_fill():
    run, x = (
        L.ActivationLayer(mode="ReLU").compile("opencl"),
        np.sin(np.arange(2**18 + 3, dtype="f")),
    )
    np.testing.assert_array_equal(run(x[None])[0], np.maximum(x, 0))
    assert len(step_names(run, x[None])) == 2


@pytest.mark.parametrize(
    ("precision", "queries", "keys", "depth", "width", "causal"),
    [
        ("Float", 70, 140, 20, 24, True),
        ("Float", 1, 3000, 8, 8, False),
        ("Half", 20, 70, 8, 150, False),
        ("Double", 40, 33, 17, 3, True),
    ],
)
def test_attention_is_one_kernel_that_keeps_no_scores(
    precision, queries, keys, depth, width, causal
):
    layer = L.AttentionLayer(
        mode="Separate", heads=None, mask="Keys", causal=causal, precision=precision
    )
    rng, dtype = np.random.default_rng(0), DTYPES[precision]
    shapes = (queries, depth), (keys, depth), (keys, width)
    inputs = [rng.normal(size=(3, 2, *shape)).astype(dtype) for shape in shapes]
    inputs[0][0, 0, 0, 0], inputs[1][0, 1, 0, 0] = np.nan, np.inf
    inputs.append(np.arange(keys) >= np.array([[0], [keys - 3], [keys]]))  # all, the last, and none
    run = layer.compile("opencl")
    assert_close(run(*inputs), layer.compile("reference")(*inputs))
    (plan,) = plans(run, *inputs)
    names = [step.name.partition(",")[0] for step in plan.steps]
    assert names.count("attention") == 1 and not {"product", "reduce sum"} & {*names}


def test_heads_are_split_and_merged_with_no_copy():
    layer = L.AttentionLayer(heads=2, qkv=24, output=6, precision="Half")
    run = Case(layer, (3, 5, 8)).layer.compile("opencl")
    names = step_names(run, np.ones((3, 5, 8), np.float16))
    assert [name.partition(",")[0] for name in names] == ["product", "attention", "product"]


def test_an_expression_with_too_many_operands_for_one_kernel_is_cut(opencl, monkeypatch):
    monkeypatch.setattr(opencl, "most_parameter_bytes", 1024)  # all that OpenCL guarantees
    run, inputs = L.SumLayer().compile("opencl"), [IMAGES + i for i in range(64)]
    assert_close(run(*inputs), sum(inputs))
    sizes = [step.parameter_bytes for step in launches(plans(run, *inputs)[0].steps)]
    assert 1 < len(sizes) < 8 and max(sizes) <= 1024
    monkeypatch.setattr(opencl, "most_parameter_bytes", 40)
    with pytest.raises(
        lb.DeviceError, match=r"needs \d+ bytes of parameters, and opencl allows 40"
    ):
        run(IMAGES, IMAGES)


def test_a_new_size_or_alpha_compiles_nothing(opencl):
    L.PoolingLayer(mode="Avg", alpha=2.0).compile("opencl")(IMAGES)
    built = opencl.kernel.cache_info().misses
    L.PoolingLayer(mode="Avg", alpha=3.0).compile("opencl")(np.ones((5, 2, 9, 11), np.float32))
    assert opencl.kernel.cache_info().misses == built


def test_half_is_stored_in_half_and_a_block_is_one_kernel_for_each_convolution():
    convolution = L.ConvolutionLayer(bands=3, window=3, padding=1, bias=False)
    block = L.DAGNetwork(
        layers=[convolution.replace(name="a"), convolution.replace(name="b"), L.SumLayer(name="c")],
        links={"c": ("a", "b")},
        precision="Half",
        alpha=2.0,
    )
    block, x = Case(block, IMAGES.shape).layer, IMAGES.astype(np.float16)
    assert_close(block.compile("opencl")(x), block.compile("reference")(x))
    (plan,) = plans(block.compile("opencl"), x)
    rows = sorted(line.split()[:2] for line in str(plan).splitlines())
    assert rows == [["a", "convolution,"], ["b", "convolution,"]]
    varying = [x for step in plan.steps for x in step.buffers if x.block.owner is None]
    assert {x.dtype.name for x in varying} == {"float16"}


def test_half_is_saved_in_half():
    layer = Case(L.ConvolutionLayer(bands=3, window=3, precision="Half"), IMAGES.shape).layer
    forward, _ = plans(layer.compile("opencl"), IMAGES.astype(np.float16), gradients=True)
    assert [x.dtype.name for x in forward.schedule.results] == ["float16", "float16"]


def test_plans_share_their_weights():
    run = Case(L.FullyConnectedLayer(outputs=3), (2, 5)).layer.compile("opencl")
    (one,), (two,) = (plans(run, np.ones((n, 5), np.float32)) for n in (1, 2))
    memories = [{x.memory for x in plan.schedule._constants.values()} for plan in (one, two)]
    assert memories[0] == memories[1] and len(memories[0]) == 2


def test_threads_with_different_shapes():
    network = small_network()
    run, reference = network.compile("opencl"), network.compile("reference")
    inputs = [np.tile(IMAGES, (i % 3 + 1, 1, 1, 1)) * i for i in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, y in zip(inputs, list(threads.map(run, inputs))):
            assert_close(y, reference(x))


def test_arrays_past_32_bits_get_wide_indices(monkeypatch):
    monkeypatch.setattr(source, "NARROW", 1)
    check(SAMPLES["max"], "Float", "opencl")


def test_out_of_memory_is_an_error_after_which_the_model_works():
    run = L.MatMulLayer().compile("opencl")
    column = np.ones((1, 2**18, 1), np.float32)
    with pytest.raises(lb.DeviceError, match="opencl is out of memory; use a smaller batch"):
        run(column, column.mT)
    assert run(column[:, :2], column[:, :2].mT).tolist() == [[[1, 1], [1, 1]]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_after_a_fork_there_is_an_error_with_the_remedy():
    run = L.PoolingLayer().compile("opencl")
    run(IMAGES)
    if (child := os.fork()) == 0:
        status = 1
        try:
            for use in lambda: run(IMAGES), lambda: L.PoolingLayer().compile("opencl"):
                with pytest.raises(lb.DeviceError, match='the "spawn" method'):
                    use()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_why_opencl_is_not_available(monkeypatch):
    with pytest.raises(lb.DeviceError, match="opencl:99 is not available: there is no such device"):
        L.PoolingLayer().compile("opencl:99")
    monkeypatch.setattr(probe, "_verdicts", {})
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(lb.DeviceError, match=r"not installed \(install layerbook\[opencl\]\)"):
        L.PoolingLayer().compile("opencl")
