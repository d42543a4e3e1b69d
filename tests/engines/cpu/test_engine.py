"""What the CPU engine promises beyond agreeing with the reference on small inputs."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.engines.cpu import library, pooling, target
from tests.cases.general import conv, transposed
from tests.helpers.checks import assert_close, assert_engines_agree
from tests.helpers.cpu import BLOCK, before_a_hole, images, steps

MODEL = L.PipelineNetwork(
    layers=[conv(32, 3, stride=2, padding=1), BLOCK, L.PoolingLayer(), conv(10, 1)]
).initialized(0, (3, 48, 48))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (conv(70, 3, padding=1), (3, 40, 61, 59)),  # Winograd in blocks
        (conv(200, 3, padding=1), (1, 300, 13, 14)),  # Winograd in stages
        (conv(256, 3, padding=1), (1, 256, 5, 6)),  # Winograd with small tiles
        (conv(130, 3, stride=2), (2, 700, 15, 15)),  # sums of several passes
        (conv(40, 5, groups=40, padding=2), (3, 40, 45, 50)),
        (transposed(24, 4, stride=2, padding=1), (2, 48, 30, 31)),
        (L.FullyConnectedLayer(outputs=300), (70, 3000)),
        (L.PoolingLayer(window=3, stride=2), (5, 7, 201, 333)),
        (L.StochasticPoolingLayer(), (5, 7, 101, 133)),
        (L.BatchNormalizationLayer(), (9, 3, 300, 200)),
        (L.SoftmaxLayer(axis=0), (3000, 70)),
        (L.ReductionLayer(mode="Max"), (2, 300_000)),
        (L.TransposeLayer(axes=(2, 0, 1)), (30, 170, 301)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_inputs_large_enough_to_be_cut_into_pieces(layer, shape):
    assert_engines_agree(layer.initialized(0, shape[1:]), [images(*shape)], training=True, seed=0)


@pytest.mark.parametrize(
    "after",
    [
        L.FullyConnectedLayer(outputs=3),
        L.SoftmaxLayer(axis=0),
        L.BatchNormalizationLayer(),
        L.DropoutLayer(),
        L.FractionalMaxPoolingLayer(output_ratio=0.7),
        L.TransposeLayer(axes=(1, 0, 3, 2)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_large_batch_is_taken_in_slices(after):
    # With as many bands as samples, an operand could be mistaken for one that has a batch axis.
    layers = [conv(32, 3, padding=1), BLOCK, L.PoolingLayer(mode="Avg"), after]
    model, x = L.PipelineNetwork(layers=layers), images(32, 3, 18, 20)
    model = model.replace(precision="Double").initialized(0, x.shape[1:])
    assert "on each slice" in steps(model, x)[0]
    assert_engines_agree(model, [x], training=True, seed=0)


@pytest.mark.parametrize("shape", [(1, 20_000_000), (4_000_000, 3)])
def test_long_sums_stay_accurate(shape):
    y = L.ReductionLayer(mode="Avg", axis=int(np.argmax(shape)))(np.full(shape, 0.1, "f"))
    np.testing.assert_allclose(y, 0.1, rtol=3e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["Exp", "Log", "Tanh", "Erf", "ELU", "Softplus", "Sin", "Cos"])
def test_functions_are_right_to_a_few_units_in_the_last_place(mode, dtype):
    info = np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 3000)
    sizes = [*sizes, *np.linspace(0, 6, 6000), *np.linspace(6, 800, 2000), np.inf, np.nan]
    x, layer = np.array([sizes, np.negative(sizes)], dtype), L.ActivationLayer(mode=mode)
    with np.errstate(over="ignore"):
        expected = layer.compile("reference", precision="Double")(x).astype(dtype)
    np.testing.assert_allclose(layer(x), expected, 4 * info.eps, 2 * info.smallest_subnormal)


def test_sigmoid_is_right_over_its_whole_range():
    x = np.array([*np.linspace(-80, 30, 9000), 0, -1e30, 1e30, -np.inf, np.inf, np.nan], "f")
    with np.errstate(over="ignore"):
        expected = 1 / (1 + np.exp(-x.astype("d")))
    y = L.ActivationLayer(mode="Sigmoid")(x)
    np.testing.assert_array_equal(y[-6:], expected[-6:])
    # As near as the rounding of x itself allows.
    assert (abs(y[:-6] / expected[:-6] - 1) <= 3e-7 + 1e-7 * np.maximum(-x[:-6], 0)).all()


def test_powers_have_the_special_cases_of_c():
    values = np.array([0, 0.5, 1, 2, 3, 2.5, np.inf, np.nan])
    base, exponent = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            L.BinaryLayer(mode="Power")(base, exponent), base**exponent, 1e-14
        )


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_gate_before_a_convolution(groups, batch):
    layers = [L.ProductLayer(), conv(10, 3, padding=1, groups=groups)]
    model = L.PipelineNetwork(layers=layers).initialized(0, [(12, 30, 30), (12, 1, 1)])
    assert_engines_agree(model, [images(batch, 12, 30, 30), images(batch, 12, 1, 1)])


@pytest.mark.parametrize("shape", [(1, 40, 7, 9), (1, 96, 5, 30), (3, 21, 40, 15)])
def test_a_depthwise_convolution_sums_its_rows_for_the_average_after_it(shape):
    bands = shape[1]
    layers = [
        conv(bands, 5, groups=bands, padding=2, activation="SiLU"),
        L.BandReducerLayer(mode="Avg"),
    ]
    assert_engines_agree(
        L.PipelineNetwork(layers=layers).initialized(0, shape[1:]), [images(*shape)]
    )


def test_batch_norm_residual_and_activation_cost_no_steps():
    x, bare = images(1, 32, 20, 20), conv(32, 3, padding=1, bias=False)
    whole, alone = (steps(each.initialized(0, x.shape[1:]), x) for each in (BLOCK, bare))
    assert len(whole) == len(alone)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (conv(5, 3), (2, 3, 6, 7)),
        (conv(5, 3), (2, 3, 9)),
        (transposed(5, 3, stride=2), (2, 3, 6, 7)),
        (L.FullyConnectedLayer(outputs=5), (2, 7)),
    ],
)
def test_an_activation_is_fused_whether_it_is_a_field_or_the_next_layer(layer, shape):
    x, activation = images(*shape), L.ActivationLayer(mode="LeakyReLU", slope=0.2)
    layer = layer.initialized(0, shape[1:])
    inside, after = (
        layer.replace(activation=activation),
        L.PipelineNetwork(layers=[layer, activation]),
    )
    assert steps(inside, x) == steps(after, x) and len(steps(after, x)) == len(steps(layer, x))
    z, first = layer.vjp(x)
    y, second = activation.vjp(z)
    apart = first(second(y).inputs[0])
    for fused in inside, after:
        assert_close(fused(x), y)
        together = fused.vjp(x)[1](y)
        assert_close(together.inputs[0], apart.inputs[0])
        for a, b in zip(together.parameters.values(), apart.parameters.values(), strict=True):
            assert_close(a, b)


@pytest.mark.parametrize(
    "layer", [L.FlattenLayer(), L.ActivationLayer(), L.ActivationLayer(mode="Square")]
)
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_results_belong_to_the_caller(layer, device):
    run, x = layer.compile(device), images(300, 1000)
    y, backward = run.vjp(x)
    kept, dy = y.copy(), np.ones_like(y)
    expected = backward(dy).inputs[0]
    held = run(x)[5:]
    for _ in range(3):
        run(-x)
    np.testing.assert_array_equal(held, kept[5:])
    assert not np.shares_memory(y, x) and y.flags.writeable and y.flags.c_contiguous
    x[:], y[:] = -7, -7
    np.testing.assert_array_equal(backward(dy).inputs[0], expected)


def test_many_threads_get_the_same_bits():
    run, batches = MODEL.compile("cpu"), [images(n, 3, 48, 48) for n in (1, 2, 3, 4)] * 40
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(run, batches))
    for x, y in zip(batches, together):
        np.testing.assert_array_equal(y, run(x))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_same_bits_while_its_parent_is_busy():
    run, x, context = (
        MODEL.compile("cpu"),
        images(4, 3, 48, 48),
        multiprocessing.get_context("fork"),
    )
    expected = run(x)

    def child():
        assert_close(run(x[:3]), expected[:3])  # a new plan
        sys.exit(not all((run(x) == expected).all() for _ in range(20)))

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: [run(x) for _ in range(300)])
        children = [context.Process(target=child) for _ in range(3)]
        for each in children:
            each.start()
        for each in children:
            each.join(120)
    assert [each.exitcode for each in children] == [0] * 3
    assert all((y == expected).all() for y in busy.result())


def test_a_compiled_layer_can_be_pickled():
    x = images(1, 3, 48, 48)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(MODEL.compile("cpu")))(x), MODEL(x))


def test_a_call_too_large_for_memory_is_an_error_and_the_model_still_works():
    layers = [L.PaddingLayer(multiple=2**18, axis=(0, 1)), L.ActivationLayer()]
    run = L.PipelineNetwork(layers=layers).compile("cpu", precision="Double")
    with pytest.raises(lb.LayerbookError, match=r"not enough memory.*GiB"):
        run(np.ones((1, 1)))
    assert run(np.ones((0, 0), "f")).shape == (0, 0)


POOL = """
import sys, layerbook as lb
print(lb.layers.PoolingLayer()([[[1.0, 3.0, 2.0, 0.0]]]).tolist(), "numba" in sys.modules)
"""


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_kernels_are_cached_and_damaged_ones_are_built_again(tmp_path):
    assert python("-c", POOL, LAYERBOOK_CACHE=tmp_path) == "[[[3.0, 2.0]]] True"
    assert python("-c", POOL, LAYERBOOK_CACHE=tmp_path) == "[[[3.0, 2.0]]] False"
    for path in (tmp_path / "kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert python("-c", POOL, LAYERBOOK_CACHE=tmp_path) == "[[[3.0, 2.0]]] True"


def test_it_runs_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    assert python("-c", POOL, LAYERBOOK_CACHE=tmp_path / "file") == "[[[3.0, 2.0]]] True"


WIDE = """
import hashlib, numpy as np, layerbook as lb
layer = lb.layers.ConvolutionLayer(bands=256, window=3, padding=1).initialized(0, (256, 14, 14))
x = np.random.default_rng(0).standard_normal((2, 256, 14, 14), np.float32)
print(hashlib.sha256(layer.compile("cpu", threads=1)(x)).hexdigest())
"""


def test_the_bits_do_not_depend_on_numpys_own_threads():
    assert python("-c", WIDE, OMP_NUM_THREADS=1) == python("-c", WIDE, OMP_NUM_THREADS=2)


def test_a_new_image_size_compiles_no_kernel():
    MODEL(images(1, 3, 48, 48))
    kernels = set(library._addresses)
    for shape in (1, 3, 7, 9), (5, 3, 64, 33), (2, 3, 200, 150), (16, 3, 99, 99):
        MODEL(images(*shape))
    assert set(library._addresses) == kernels


INTEGERS = """
from layerbook.engines.cpu.variants import narrowest
x = images(13, 1100)
x[3, 5] = np.inf
for precision, bits, tolerance in ("Half", 16, 1e-3), ("Int8", 8, 2e-2):
    layer = L.FullyConnectedLayer(outputs=100, bias=False).initialized(0, (1100,))
    if target.CONVERTS_HALF:
        layer = layer.replace(precision=precision)
        assert narrowest(bits).name in steps(layer, x)[0]
        assert_close(layer(x), layer.compile("reference")(x), tolerance)
"""
NARROWER = (
    """
from tests.engines.cpu.test_engine import *
assert target.VECTOR_BYTES == {}
for precision in "Float", "Double":
    for layer in MODEL, conv(18, 3, groups=18), L.FractionalMaxPoolingLayer(output_ratio=0.6):
        shape = (2, 3 if layer is MODEL else 18, 37, 41)
        run, x = layer.replace(precision=precision).initialized(0, shape[1:]), images(*shape)
        assert_close(run(x), run.compile("reference")(x))
"""
    + INTEGERS
)


def test_narrower_vectors():
    """On x86 the AVX2 path, and SSE, whose lanes and generic code are those of Arm."""
    paths = [(16, "generic", "")] + [(32, "haswell", "+avx2,+fma")] * target.AVX2
    for size, name, features in paths:
        python("-c", NARROWER.format(size), NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


@pytest.mark.skipif(not target.X86, reason="needs an x86 processor")
def test_integers_with_avx_vnni():
    """A processor that lacks it takes the path without."""
    script = f"from tests.engines.cpu.test_engine import *{INTEGERS}"
    python("-c", script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+avxvnni")


@pytest.mark.parametrize(
    "layer",
    [
        L.PoolingLayer(window=3, stride=2, padding=1),
        L.PoolingLayer(window=3, stride=1, padding=1, dilation=(2, 19)),
        L.PoolingLayer(mode="Avg", window=3, stride=1, padding=1),
        L.PoolingLayer(mode="Avg", window=(2, 40), stride=(3, 37), ceil=True, padding=(0, 19)),
        L.PoolingLayer(window=11, stride=1, padding=5),
        L.AdaptivePoolingLayer(mode="Avg", output_size=(5, 3)),
        L.ResizeLayer(mode="Linear", scale=1.5),
        L.BandReducerLayer(),
        L.PoolingLayer(mode="MaxAbs", window=3, stride=(2, 1), padding=1, dilation=(1, 2)),
        L.StochasticPoolingLayer(),
    ],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.parametrize("distant_bytes", [0, 1 << 30])  # as if in main memory, and as if cached
def test_pooling_planes_of_every_proportion_reads_nothing_past_its_input(
    layer, distant_bytes, monkeypatch
):
    monkeypatch.setattr(pooling, "_UNCACHED_BYTES", distant_bytes)
    run, reference = layer.compile("cpu"), layer.compile("reference")
    for shape in (3, 43, 7, 39), (1, 9, 90, 41), (1, 1, 70, 131), (2, 1, 3, 1500), (1, 3, 400, 37):
        x = images(*shape)
        x.flat[::997] = np.nan
        assert_close(run(before_a_hole(x)), reference(x))
