"""Rules for free sizes hold far from the usual ones, in both directions."""

import pytest

import layerbook as lb
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, runtime

IMAGE, SIGNAL = "float[n, 1, h, w]", "float[n, 1, t]"
PLANE = "s = Shape<start=2>(a) "
PAD_BY_GAP = 'pads = Concat<axis=0>(zeros, gap) y = Pad<mode="edge">(a, pads)'
PAD_TO_MULTIPLE = f"{PLANE} minus = Neg(s) gap = Mod(minus, k) {PAD_BY_GAP}"
WHOLE = {"zeros": [0] * 6, "zero": 0, "one": [1], "two": [2], "free": [-1], "inner": [3, 5]}


def patches(side):
    """The maximum of each patch, by a reshape that takes only multiples of its side."""
    return f"""side = Constant<value_ints=[{side}]>() batch = Shape<end=2>(x)
        height = Shape<start=2, end=3>(x) rows = Div(height, side)
        width = Shape<start=3>(x) columns = Div(width, side)
        down = Concat<axis=0>(batch, rows, side, columns, side)
        parts = Reshape(x, down) a = ReduceMax<keepdims=0>(parts, inner)"""


def pooled(window):
    return f"a = MaxPool<kernel_shape={window}, strides={window}>(x)"


RULES = {
    "the first step of a coarse signal": (
        SIGNAL, f"{pooled([1024])} y = Gather<axis=2>(a, zero)", 0, [(1024,), (16000,)],
    ),
    "a long window": (SIGNAL, f"{pooled([4096])} y = Relu(a)", 0, [(4096,), (48000,)]),
    "at least, after a window": (
        IMAGE,
        f"a = MaxPool<kernel_shape=[11, 11]>(x) {PLANE} d = Sub(k, s) gap = Max(d, zero) "
        + PAD_BY_GAP,
        32,
        [(11, 20), (50, 33)],
    ),
    **{
        f"a multiple of {k}": (IMAGE, f"a = Relu(x) {PAD_TO_MULTIPLE}", k, [(7, 48), (257, 30)])
        for k in (10, 24, 256)
    },
    **{
        f"an even count of patches of {side}": (
            IMAGE, patches(side) + " " + PAD_TO_MULTIPLE, 2, [(side, 2 * side), (3 * side, side)],
        )
        for side in (10, 14, 64, 256)
    },
    "half the size, rounded down": (
        IMAGE,
        f'a = Relu(x) {PLANE} half = Div(s, k) y = Resize<axes=[2, 3], mode="linear">(a, , , half)',
        2,
        [(2, 3), (15, 8)],
    ),
    "one less than the cells": (
        IMAGE,
        f"a = Relu(x) {PLANE} cells = ReduceProd(s) m = Mul(cells, k) less = Sub(m, one) "
        "divisor = Cast<to=1>(less) y = Div(a, divisor)",
        3,
        [(1, 1), (15, 8)],
    ),
    "a constant as large as the input": (
        IMAGE,
        "s = Shape(x) c = ConstantOfShape<value=float[1] {2}>(s) y = Concat<axis=1>(x, c)",
        0,
        [(4, 9)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("rule", RULES)
def test_rules(rule, tmp_path):
    declared, nodes, k, sizes = RULES[rule]
    network = loaded(graph(f"({declared} x) => (y) {{ {nodes} }}", k=k, **WHOLE), tmp_path)
    assert network.input_shape == (1, *[None] * len(sizes[0]))
    lb.save(network, tmp_path / "again.onnx")
    for size in sizes:
        for name in "model.onnx", "again.onnx":
            assert_same(network, runtime(tmp_path / name), noise(4, 1, *size))


@pytest.mark.parametrize(("declared", "most"), [(IMAGE, 2000), (IMAGE, 20000), (SIGNAL, 480_000)])
def test_a_limit_that_only_large_inputs_meet_is_not_lost(declared, most, tmp_path):
    nodes = """length = Shape<start=2, end=3>(x) counted = Min(length, k)
        divisor = Cast<to=1>(counted) y = Div(x, divisor)"""
    network = loaded(graph(f"({declared} x) => (y) {{ {nodes} }}", k=most), tmp_path)
    for length in most - 1, most + 1:
        x = noise(1, 1, length, *[1] * (declared == IMAGE))
        assert_same(network, runtime(tmp_path / "model.onnx"), x)


def test_a_file_whose_free_lengths_must_have_one_product(tmp_path):
    text = f"({IMAGE} x) => (y) {{ rows = Flatten(x) y = MatMul(rows, weight) }}"
    network = loaded(graph(text, weight=noise(28 * 28, 2)), tmp_path)
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 1, 14, 56))
    with pytest.raises(lb.ShapeError):
        network.compile("reference")(noise(2, 1, 28, 27))


def test_free_bands_are_those_of_the_first_convolution(tmp_path):
    text = "(float[n, c, h, w] x) => (y) { y = Conv<group=2>(x, weight) }"
    network = loaded(graph(text, weight=noise(4, 3, 2, 2)), tmp_path)
    assert network.input_shape == (6, None, None)
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 6, 5, 4))
