"""The signature of an imported model: names, lengths, the batch and types."""

import numpy as np
import pytest

import layerbook as lb
from layerbook.ops.types import named
from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import assert_same, graph, loaded, noise, one_at_a_time, onnx, runtime


def shapes(ports):
    return [port.shape for port in ports]


def test_the_signature_is_the_files(tmp_path):
    text = """(float[batch, 2, time] wave, double gain, uint8[5] codes) => (pooled, echo) {
        pooled = MaxPool<kernel_shape=[2], strides=[2]>(wave) echo = Identity(codes) }"""
    stated = lb.from_json(loaded(graph(text), tmp_path).to_json()).check().signature
    assert [(port.name, port.dtype, port.shape) for port in (*stated.inputs, *stated.outputs)] == [
        ("wave", "float32", ("batch", 2, "time")),
        ("gain", "float64", ()),
        ("codes", "uint8", (5,)),
        ("pooled", "float32", ("batch", 2, "time//2")),
        ("echo", "uint8", (5,)),
    ]


@pytest.mark.parametrize(
    ("declared", "names"),
    [
        (["?", "?", "?"], ("N", "H", "W")),
        ([-1, "-1", "None"], ("N", "H", "W")),
        (["any", "any", "any"], ("any", "any_2", "any_3")),
        (["batch size", "2*s0", "if"], ("batch_size", "_2_s0", "_if")),
        (["N", "höhe", "h-he"], ("N", "h_he", "h_he_2")),
    ],
)
def test_lengths_get_names_of_their_own(declared, names, tmp_path):
    model = graph("(float[n, 3, h, w] x) => (y) { y = Relu(x) }")
    for axis, length in zip((0, 2, 3), declared):
        field = "dim_param" if isinstance(length, str) else "dim_value"
        setattr(model.graph.input[0].type.tensor_type.shape.dim[axis], field, length)
    network = loaded(model, tmp_path)
    assert shapes(network.signature.inputs) == [(names[0], 3, *names[1:])]
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 3, 4, 5))


@pytest.mark.parametrize(
    ("nodes", "second", "length"),
    [("y = Add(a, b)", "t", 3), ("m = ReduceMean(b, axis) y = Add(a, m)", "t_2", 5)],
)
def test_inputs_share_a_name_where_the_graph_ties_them(nodes, second, length, tmp_path):
    text = f"(float[n, t] a, float[n, t] b) => (y) {{ {nodes} }}"
    network = loaded(graph(text, axis=[1]), tmp_path)
    assert shapes(network.signature.inputs) == [("n", "t"), ("n", second)]
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 3), noise(2, length))


def test_first_axes_that_the_graph_tells_apart_may_differ(tmp_path):
    text = "(float[n, 2] a, float[n, 2] b) => (y) { y = Gemm<transB=1>(a, b) }"
    network = loaded(graph(text), tmp_path)
    assert shapes(network.signature.outputs) == [("n", "n_2")]
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(2, 2), noise(3, 2))


def batched(nodes, batch, folder):
    constants = {
        "rows": [batch, -1],
        "windows": [-1, 4],
        "back": [batch, 3, 4],
        "size": [batch, 3, 8],
        "first": [0],
        "end": [batch],
        "parts": [1, batch - 1],
        "turned": [3, batch, 4],
        "tokens": np.tile(noise(1, 1, 4), (batch, 1, 1)),
        "each": noise(batch, 3, 4),
    }
    network = loaded(graph(f"(float[{batch}, 3, 4] x) => (y) {{ {nodes} }}", **constants), folder)
    assert shapes(network.check().signature.inputs) == [(batch, 3, 4)]
    return network, runtime(folder / "model.onnx")


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Reshape(x, rows)",
        "w = Reshape(x, windows) s = Softmax(w) y = Reshape(s, back)",
        "y = Resize(x, , , size)",
        "y = Slice(x, first, end, first)",
        "y = Concat<axis=1>(tokens, x)",
        "m = ReduceMax<keepdims=1>(x, last) y = Expand(m, back)",
        "s = Shape(x) c = ConstantOfShape<value=float[1] {2}>(s) y = Add(x, c)",
    ],
)
def test_a_file_whose_samples_stay_apart_takes_any_batch(nodes, batch, tmp_path):
    network, run = batched(f"last = Constant<value_ints=[2]>() {nodes}", batch, tmp_path)
    assert network.signature.any_batch and network.signature.outputs[0].shape[0] == batch
    assert_same(network, one_at_a_time(run, batch), noise(6, 3, 4))


@pytest.mark.parametrize(
    ("nodes", "batch"),
    [
        ("m = ReduceMin(x) y = Sub(x, m)", 1),
        ("s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)", 1),
        ("y = Softmax<axis=0>(x)", 1),
        ("y = Squeeze(x)", 1),
        ("y = Add(x, each)", 2),
        ("y, unused = Split(x, parts)", 2),
        ("t = Transpose<perm=[1, 0, 2]>(x) r = Reshape(t, windows) y = Reshape(r, turned)", 2),
    ],
)
def test_any_other_file_refuses_another_batch(nodes, batch, tmp_path):
    network, run = batched(nodes, batch, tmp_path)
    assert not network.signature.any_batch
    assert_same(network, run, noise(batch, 3, 4))
    with pytest.raises(lb.ShapeError, match=rf"needs x of shape \({batch}, 3, 4\)"):
        network.compile("reference")(noise(4, 3, 4))


@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Flatten<axis=0>(x)",
        "a = Mul(x, x) b = Sub(k, a) c = Add(b, x) y = Sub(c, k)",
        "y = Div(x, k)",
        "y = Mod(x, k)",
        "y = Mod<fmod=1>(x, k)",
        "a = Abs(x) b = Neg(a) y = Max(b, k)",
        "y = Clip(x, k)",
        "y = ReduceSum(x)",
        "y = ReduceMin(x)",
        "a = Less(x, k) b = GreaterOrEqual(x, k) c = Not(b) d = And(a, c) y = Or(d, a)",
        "a = Equal(x, k) b = Greater(x, k) c = Xor(a, b) y = Where(c, x, k)",
        "a = Cast<to=11>(x) b = Div(a, half) y = Cast<to=7>(b)",
        "a = Cast<to=9>(x) y = Cast<to=2>(a)",
        "y = Pad(x, pads, k)",
        "y = Concat<axis=0>(x, row)",
    ],
)
def test_integers_and_booleans_are_exact(nodes, kind, tmp_path):
    constants = {"k": np.array(-3, kind), "row": np.full((1, 3), 2**24 + 1, kind)}
    text = f"({kind}[n, 3] x) => (y) {{ {nodes} }}"
    network = loaded(graph(text, half=2.5, pads=[0, 1, 0, 0], **constants), tmp_path)
    x = np.array([[2**24 + 1, -7, 0], [-3, 8, -(2**24) - 3]], kind)
    (actual,), (expected,) = (
        outputs(network.compile("reference")(x)),
        runtime(tmp_path / "model.onnx")(x),
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert network.signature.outputs[0].dtype == expected.dtype.name


@pytest.mark.parametrize("external", [False, True])
def test_bfloat16_weights_and_inputs_are_widened(external, tmp_path):
    x, w = (noise(3, 3, seed=seed).astype(named("bfloat16")) for seed in (0, 1))
    model = graph("(bfloat16[n, 3] x) => (y) { y = MatMul(x, w) }", w=w)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external, size_threshold=0)
    assert_close(lb.load(tmp_path / "model.onnx")(x), x.astype("float32") @ w.astype("float32"))


@pytest.mark.parametrize("node", ["Sign(x)", "Relu(x)", "Pow(x, three)", "Clip(x, three, length)"])
def test_integers_stay_exact(node, tmp_path):
    text = f"""(int32[n] x) => (y) {{
        size = Size(x)
        length = Cast<to = 6>(size)
        y = {node}
    }}"""
    model = loaded(graph(text, three=np.int32(3)), tmp_path)
    x = np.int32([-1001, -1, 0, 1, 5, 999])
    np.testing.assert_array_equal(model(x), runtime(tmp_path / "model.onnx")(x)[0], strict=True)


def test_floats_are_clipped_to_bounds_that_are_inputs(tmp_path):
    model = loaded(graph("(float[n] x, float cap) => (y) { y = Clip(x, , cap) }"), tmp_path)
    assert_same(model, runtime(tmp_path / "model.onnx"), noise(9), np.array(0.2, np.float32))
