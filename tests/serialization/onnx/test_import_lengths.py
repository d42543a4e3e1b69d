"""Arithmetic on free lengths, as imported, against ONNX Runtime at every small length."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.onnx_files import assert_same, graph, kinds, loaded, noise, runtime

NUMBERS = {
    **{f"i{n}".replace("-", "_"): np.int64([n]) for n in (-7, -3, -1, 0, 1, 2, 3, 4, 7, 16)},
    **{f"f{n}".replace(".", "_"): np.float32([n]) for n in (0.5, 0.7, 1, 2, 3)},
    "zero": 0,
    "one": 1,
    "minus_two": -2,
    "zeros": [0, 0],
    "table": noise(64),
}


def signal(nodes, folder):
    """A model of x, which has a length that is `t` as an integer and `f` as a float."""
    lengths = "t = Shape<start=2>(x) f = Cast<to=1>(t)"
    model = graph(f"(float[n, 1, T] x) => (y) {{ {lengths} {nodes} }}", 19, **NUMBERS)
    network = lb.from_json(loaded(model, folder).to_json()).check()
    return network, runtime(folder / "model.onnx")


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Sub(t, i16) y = Div(a, i3)",
        "a = Sub(t, i16) y = Div(a, i_3)",
        "y = Div(i_7, t)",
        "a = Sub(t, i16) y = Mod(a, i_7)",
        "a = Sub(t, i16) y = Mod<fmod=1>(a, i7)",
        "a = Sub(t, i16) b = Abs(a) c = Max(b, i3) y = Min(c, t)",
        "a = Less(t, i16) b = Equal(t, i3) c = Not(b) d = And(a, c) y = Where(d, t, i_1)",
        "a = GreaterOrEqual(t, i16) b = LessOrEqual(t, i3) c = Or(a, b) y = Cast<to=7>(c)",
        "a = Pow(t, i2) y = Clip(a, one)",
        "s = Shape(x) y = ReduceSum(s)",
        "a = Div(f, f3) b = Ceil(a) y = Cast<to=7>(b)",
        "a = Div(f, f3) b = Sub(f2, a) y = Cast<to=7>(b)",
        "a = Mul(f, f0_7) b = Floor(a) y = Cast<to=7>(b)",
        "a = Mul(f0_7, f) b = Ceil(a) y = Cast<to=7>(b)",
        "a = Mul(f, f0_5) b = Round(a) y = Cast<to=7>(b)",
    ],
)
def test_shape_arithmetic_becomes_one_expression(nodes, tmp_path):
    network, run = signal(nodes, tmp_path)
    assert kinds(network) == ["Length"]
    for length in range(1, 41):
        x = noise(2, 1, length)
        np.testing.assert_array_equal(network.compile("reference")(x), run(x)[0], strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Sqrt(f) y = Div(x, r)",
        "a = Div(f3, f) b = Mul(f, f0_7) c = Concat<axis=0>(a, b) y = Reshape(c, i_1)",
        "a = Div(f, f3) b = Mul(a, f0_7) c = Ceil(b) y = Mul(x, c)",
        "p = Slice(table, i0, t) y = Add(x, p)",
        "s = Squeeze(t) r = Range(zero, s, one) p = Cast<to=1>(r) y = Add(x, p)",
        "s = Squeeze(t) r = Range(s, one, minus_two) y = Cast<to=1>(r)",
        "a = Sub(t, i7) y = Slice(x, a, t, i2, i2)",
        "a = Sub(t, i7) y = Slice(x, i1, a, i2)",
        "y = Slice(x, i_3, i_7, i2, i_1)",
        "a = Sub(t, i7) b = Sub(i16, t) y = Slice(x, a, b, i2)",
        "a = Sub(i7, t) y = Slice(x, a, i0, i2, i_1)",
        "y, z = Split<axis=2, num_outputs=2>(w) ",
        "s = Concat<axis=0>(i2, t, i1) y = Expand(x, s)",
        "s = Concat<axis=0>(i1, i2, t) y = Tile(x, s)",
        "s = Concat<axis=0>(t, i3) c = ConstantOfShape<value=float[1] {2}>(s) y = CumSum(c, one)",
        'a = Div(t, i3) p = Concat<axis=0>(zeros, a, zeros, i1) y = Pad<mode="edge">(x, p)',
        "a = Sub(i1, t) p = Concat<axis=0>(zeros, i2, zeros, a) y = Pad(x, p)",
        'a = Add(t, i3) y = Resize<axes=[2], mode="linear">(x, , , a)',
        'a = Resize<axes=[2], keep_aspect_ratio_policy="not_larger">(x, , , i7) y = Relu(a)',
    ],
)
def test_lengths_reach_fields_and_data(nodes, tmp_path):
    network, run = signal(f"w = Concat<axis=2>(x, x, x) {nodes}", tmp_path)
    for length in range(1, 20):
        assert_same(network, run, noise(2, 1, length))


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_same_padding_joins_its_convolution_at_any_depth(stride, tmp_path):
    step = """t{i} = Shape<start=2>(x{i}) f{i} = Cast<to=1>(t{i}) q{i} = Div(f{i}, s)
        c{i} = Ceil(q{i}) m{i} = Mul(c{i}, s) a{i} = Add(m{i}, extra) d{i} = Sub(a{i}, f{i})
        n{i} = Cast<to=7>(d{i}) e{i} = Max(n{i}, zero) b{i} = Div(e{i}, two) r{i} = Sub(e{i}, b{i})
        p{i} = Concat<axis=0>(zeros, b{i}, zeros, r{i}) y{i} = Pad(x{i}, p{i})
        x{j} = Conv<strides=[{stride}]>(y{i}, w) """
    nodes = "".join(step.format(i=i, j=i + 1, stride=stride) for i in range(3))
    numbers = {"s": np.float32(stride), "extra": np.float32(3 - stride), "zero": 0, "two": 2}
    text = f"(float[n, 1, t] x0) => (x3) {{ {nodes} }}"
    network = loaded(graph(text, w=noise(1, 1, 3), zeros=[0, 0], **numbers), tmp_path)
    assert [layer.padding for layer in network.layers] == ["SameUpper"] * 3
    for length in range(1, 30):
        assert_same(network, runtime(tmp_path / "model.onnx"), noise(1, 1, length))


def test_a_centre_crop_refuses_an_input_that_is_too_small(tmp_path):
    nodes = "a = Sub(t, i7) b = Div(a, i2) c = Add(b, i7) y = Slice(x, b, c, i2)"
    network, run = signal(nodes, tmp_path)
    assert kinds(network) == ["Crop"] and network.signature.outputs[0].shape == ("n", 1, 7)
    for length in range(7, 12):
        assert_same(network, run, noise(2, 1, length))
    with pytest.raises(lb.ShapeError, match="cannot crop"):
        network.compile("reference")(noise(2, 1, 4))


def test_a_gather_of_all_elements_in_order_is_a_reshape(tmp_path):
    text = """(float[n, 3] x) => (y) {
        flat = Reshape(x, i_1) s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)
        scaled = Mul(r, stride) rows = Unsqueeze(scaled, i1) i = Add(rows, columns)
        y = Gather(flat, i) }"""
    network = loaded(graph(text, stride=3, columns=[[0, 1, 2]], **NUMBERS), tmp_path)
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(4, 3))
    assert "Gather" not in kinds(network)
    network = loaded(graph(text, stride=2, columns=[[0, 1, 2]], **NUMBERS), tmp_path)
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(4, 3))


def test_a_gather_takes_indices_that_are_an_input(tmp_path):
    text = "(int64[n, t] ids) => (y) { y = Gather(table, ids) }"
    network = loaded(graph(text, table=noise(5, 3)), tmp_path)
    lb.save(network, tmp_path / "again.onnx")
    for name in "model.onnx", "again.onnx":
        assert_same(network, runtime(tmp_path / name), np.int64([[4, 0, -1], [2, 2, -5]]))
    with pytest.raises(lb.LayerbookError, match="from -5 to 4"):
        network.compile("reference")(np.int64([[5]]))


@pytest.mark.parametrize("step", ["Mul(a{i}, a{i})", "Mul(a{i}, c{i})", "Mod(c{i}, a{i})"])
def test_an_expression_that_explodes_is_refused(step, tmp_path):
    each = "b{i} = Mul(a{i}, i3) c{i} = Add(b{i}, i7) d{i} = " + step + " a{j} = Add(d{i}, t) "
    nodes = "".join(each.format(i=i, j=i + 1) for i in range(100))
    with pytest.raises(lb.FormatError, match="expression"):
        signal(f"a0 = Add(t, i1) {nodes} y = Reshape(x, a100)", tmp_path)
