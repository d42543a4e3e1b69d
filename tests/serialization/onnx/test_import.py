"""What an imported network computes, how it reads, and what is refused."""

import warnings

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import (
    assert_same,
    graph,
    kinds,
    loaded,
    noise,
    one_at_a_time,
    onnx,
    runtime,
)


@pytest.fixture
def load(tmp_path):
    return lambda *text, **weights: loaded(graph(*text, **weights), tmp_path)


@pytest.fixture
def run(tmp_path):
    """ONNX Runtime on the file that was loaded last."""
    return lambda *inputs: runtime(tmp_path / "model.onnx")(*inputs)


CEIL = "kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1"


@pytest.mark.parametrize(
    ("node", "values", "expected"),
    [
        (f"AveragePool<{CEIL}, count_include_pad=1>(x)", [1, 2, 3, 4], [1, 3, 2]),
        (f"AveragePool<{CEIL}>(x)", [1, 2, 3, 4], [1.5, 3, 4]),
        (f"MaxPool<{CEIL.replace('[3]', '[2]')}>(x)", [-1, -2, -3], [-1, -2]),
        ('Conv<strides=[2], auto_pad="SAME_UPPER">(x, w)', [1, 2, 3, 4], [6, 7]),
        ('Conv<strides=[2], auto_pad="SAME_LOWER">(x, w)', [1, 2, 3, 4], [3, 9]),
    ],
)
def test_borders(load, node, values, expected):
    network = load(f"(float[1, 1, n] x) => (y) {{ y = {node} }}", w=np.ones((1, 1, 3), "f4"))
    assert network.compile("reference")(np.float32([[values]])).tolist() == [[expected]]


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_the_files_opset_decides_what_an_operator_means(load, opset, expected):
    network = load("(float[1, 2, 2] x) => (y) { y = Softmax(x) }", opset)
    assert (network.compile("reference")(np.zeros((1, 2, 2))) == expected).all()


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)"),
        (9, 'Upsample<mode="linear">(x, up)'),
        (9, "Slice<starts=[1, -3], ends=[9, -1], axes=[1, 3]>(x)"),
        (9, "Pad<pads=[0, 1, 0, 2, 0, 0, 1, 0], value=1.5>(x)"),
        (9, "Clip<min=-0.5>(x)"),
        (9, "Unsqueeze<axes=[1, 5]>(x)"),
        (10, "Resize(x, up)"),
        (10, "Resize(x, down)"),
        (11, "ReduceMax<axes=[1, -1], keepdims=0>(x)"),
        (
            11,
            'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", '
            'nearest_mode="floor">(x, none, up)',
        ),
        (13, 'Resize<mode="linear">(x, , channels_last)'),
    ],
)
def test_older_forms(load, run, opset, node):
    scales = {
        "up": [1, 1, 2, 3],
        "down": [1, 1, 0.6, 0.6],
        "channels_last": [1, 2, 2, 1],
        "none": [],
    }
    weights = {name: np.float32(values) for name, values in scales.items()}
    network = load(f"(float[n, 3, 5, 6] x) => (y) {{ y = {node} }}", opset, **weights)
    assert_same(network, run, noise(2, 3, 5, 6))


def test_a_chain_reads_as_a_pipeline_with_a_variable_batch(load, run):
    network = load(
        """(float[1, 3, 8, 8] x) => (y) {
            padded = Pad(x, pads)
            c = Conv(padded, w)
            biased = Add(c, b)
            gate = Sigmoid(biased)
            act = Mul(biased, gate)
            mean = ReduceMean(act, plane)
            flat = Reshape(mean, shape)
            product = MatMul(flat, m)
            y = Add(product, d)
        }""",
        w=noise(4, 3, 3, 3),
        b=noise(4, 1, 1),
        m=noise(4, 2),
        d=noise(2),
        pads=[0, 0, 1, 1] * 2,
        plane=[-1, -2],
        shape=[1, -1],
    )
    assert type(network) is L.PipelineNetwork and network.input_shape == (3, 8, 8)
    assert [layer.name for layer in network.layers] == ["conv1", "global_pool1", "flatten1", "fc1"]
    assert (network.layers[0].padding, network.layers[0].activation) == (1, "SiLU")
    assert list(network.parameters()) == ["conv1.weight", "conv1.bias", "fc1.weight", "fc1.bias"]
    assert lb.from_json(network.to_json()) == network
    assert_same(network, one_at_a_time(run), noise(3, 3, 8, 8))


def test_transposes_of_a_channels_last_file_cancel(load, run):
    network = load(
        """(float[n, h, w, 3] x) => (y) {
            a = Transpose<perm=[0, 3, 1, 2]>(x)
            b = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(a, w1)
            c = Transpose<perm=[0, 2, 3, 1]>(b)
            d = Add(c, bias)
            e = Relu(d)
            f = Concat<axis=-1>(e, d)
            g = Pad(f, pads)
            i = Transpose<perm=[0, 3, 1, 2]>(g)
            j = Conv(i, w2)
            k = Transpose<perm=[0, 2, 3, 1]>(j)
            y = ReduceMean<keepdims=0>(k, plane)
        }""",
        w1=noise(4, 3, 3, 3),
        bias=noise(4),
        w2=noise(5, 8, 2, 2),
        pads=[0, 0, 0, 0, 0, 1, 1, 0],
        plane=[1, 2],
    )
    assert kinds(network) == [
        *("Transpose", "Convolution", "Activation", "Concat", "Convolution"),
        *("BandReducer", "Flatten"),
    ]
    assert_same(network, run, noise(2, 9, 12, 3))


@pytest.mark.parametrize(
    "second", ["MatMul(h, w)", "Gemm(h, w)", "Gemm<transB=1>(h, w)", "MatMul(h, turned)"]
)
def test_a_weight_used_twice_is_stored_once(load, run, second):
    nodes = f"h = MatMul(x, w) turned = Transpose(w) y = {second}"
    network = load(f"(float[n, 2] x) => (y) {{ {nodes} }}", w=noise(2, 2))
    if second in ("MatMul(h, w)", "Gemm(h, w)"):
        assert network.layers[1].weight == lb.Shared("fc1.weight")
    for each in network, lb.from_json(network.to_json()):
        assert sum(tensor.array.size for tensor in each.parameters().values()) == 4
        assert_same(each, run, noise(3, 2))


def test_weights_that_are_merely_equal_stay_apart(load):
    text = "(float[n, 2] x) => (y) { v = Identity(w) h = MatMul(x, w) y = MatMul(h, v) }"
    assert list(load(text, w=noise(2, 2)).parameters()) == ["fc1.weight", "fc2.weight"]


def test_precision_follows_the_file(load, run):
    network = load("(uint8[n, 4] x) => (y) { f = Cast<to=11>(x) y = Sqrt(f) }")
    assert_same(network, run, np.uint8([[1, 2, 3, 200]]))
    assert load("(float16[n, 4] x) => (y) { y = Relu(x) }").precision == "Half"


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    model = graph(
        """(float[1, 1, 4, 4, 4] x) => (y) {
            [first] a = NonZero(x)
            [second] b = MaxPool<kernel_shape=[2, 2, 2]>(a)
            [third] c = Conv(b, w)
            [fine] d = Relu(c)
            [fifth] e = Pad<mode="spiral", colour=3>(d, pads)
            f = com.example.Relu(e)
            [ninth] i = BatchNormalization<training_mode=1>(f, w, w, w, w)
            [tenth] y = ReduceSum(i, x)
        }""",
        w=noise(1, 1, 2, 2, 2),
        pads=[0] * 10,
    )
    with pytest.raises(lb.FormatError) as caught:
        loaded(model, tmp_path)
    assert [": ".join(problem.split(": ")[1:3]) for problem in caught.value.problems] == [
        "node 'first' (NonZero): this operator is not supported",
        "node 'fifth' (Pad): mode 'spiral' is not supported, only constant, reflect, edge, wrap",
        "node 'fifth' (Pad): attribute 'colour' is not supported",
        "node 5 (Relu): this operator of the domain 'com.example' is not supported",
        "node 'ninth' (BatchNormalization): training mode is not supported",
        "node 'tenth' (ReduceSum): its input 'x' must be a constant",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Relu(x)", 0, "opset 0"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = Gelu(x)", 13, "opset 13 has no such operator"),
        ("y = Relu(z)", 13, "nothing before it gives 'z'"),
        ("y = Conv(x, x)", 13, "its weight needs a fixed shape"),
        ("i = Cast<to=7>(x) y = Softmax(i)", 14, "for floats, not for int64"),
        (
            "s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) i = Cast<to=7>(r) y = Reshape(x, i)",
            13,
            r"node 4 \(Reshape\): its input 'i' must be a constant, or an expression",
        ),
        ("c = ConstantOfShape(huge) y = Add(x, c)", 13, "weights at most"),
        ("c = ConstantOfShape(huge) y = Add(c, c)", 13, "constant values at most"),
    ],
)
def test_refusals(load, nodes, opset, message):
    with pytest.raises(lb.FormatError, match=message):
        load(f"(float[1, 1, h, w] x) => (y) {{ {nodes} }}", opset, huge=[2**30, 1, 1, 1])


@pytest.fixture
def external(tmp_path):
    """Loads a model whose weight is at a given location. There is one in each of two folders."""
    folder = tmp_path / "model"
    folder.mkdir()
    for place in tmp_path, folder:
        (place / "data").write_bytes(b"skip" + np.float32([2, 3]).tobytes())

    def load(location):
        model = graph("(float[n, 2] x) => (y) { y = Mul(x, w) }", w=np.zeros(2, "f4"))
        (tensor,) = model.graph.initializer
        onnx.external_data_helper.set_external_data(tensor, str(location), offset=4, length=8)
        tensor.ClearField("raw_data")
        return loaded(model, folder)

    return load


def test_external_data_is_read_only_from_the_models_folder(external, tmp_path):
    assert external("data").compile("reference")(np.ones((1, 2))).tolist() == [[2, 3]]
    (tmp_path / "model/link").symlink_to(tmp_path / "data")
    for location in "../data", tmp_path / "data", "link":
        with pytest.raises(lb.FormatError, match="outside the model's folder"):
            external(location)


def test_external_data_that_is_absent_or_cut_short(external, tmp_path):
    with pytest.raises(lb.WeightsError, match="missing"):
        external("other")
    (tmp_path / "model/data").write_bytes(b"short")
    with pytest.raises(lb.WeightsError, match="truncated"):
        external("data")


# What PyTorch's exporter makes of the shape arithmetic that real networks have.


def same_padded(torch, x):
    pads = [max(((n + 1) // 2 - 1) * 2 + 3 - n, 0) for n in x.shape[:1:-1]]
    x = torch.nn.functional.pad(x, [side for n in pads for side in (n // 2, n - n // 2)])
    return torch.conv2d(x, torch.tensor(noise(2, 4, 3, 3)), stride=2)


def shuffled(torch, x):
    n, bands, height, width = x.shape
    return x.view(n, 2, bands // 2, height, width).transpose(1, 2).reshape(n, -1, height, width)


def resized_like(torch, x):
    return x + torch.nn.functional.interpolate(x[:, :, ::2, ::3], x.shape[2:], mode="bilinear")


def padded_like(torch, x):
    y = torch.nn.functional.interpolate(torch.max_pool2d(x, 4), scale_factor=4)
    rows, columns = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
    pads = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
    return torch.cat([x, torch.nn.functional.pad(y, pads)], 1)


def cropped_like(torch, x):
    y = torch.nn.functional.interpolate(x[:, :, ::2, ::2], scale_factor=2)
    return x * y[:, :, : x.shape[2], : x.shape[3]]


def group_normalized(torch, x):
    return torch.nn.functional.gelu(torch.group_norm(x, 2, torch.tensor(noise(4))))


def pixel_shuffled(torch, x):
    return torch.pixel_shuffle(x, 2).squeeze(1)


def gramian(torch, x):
    rows = torch.cat([x, x.new_ones(x.shape[0], 1, *x.shape[2:])], 1).flatten(2)
    return rows @ rows.transpose(1, 2) / (2 * x.shape[2] * x.shape[3])


def with_token(torch, x):
    token = torch.tensor(noise(1, 1, 4)).expand(x.shape[0], -1, -1)
    return torch.cat([token, x.flatten(2).transpose(1, 2)], 1).softmax(1)


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        *(same_padded, shuffled, resized_like, padded_like, cropped_like),
        *(group_normalized, pixel_shuffled, gramian, with_token),
    ],
)
def test_networks_exported_from_pytorch_at_batch_1(forward, free, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch to export from")
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: forward(torch, x)})()
    axes = {"x": {0: "n", 2: "h", 3: "w"}} if free else None
    with warnings.catch_warnings(action="ignore"):
        example, path = (torch.zeros(1, 4, 10, 14),), tmp_path / "model.onnx"
        torch.onnx.export(
            module,
            example,
            path,
            input_names=["x"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    network = lb.load(path)
    assert network.signature.any_batch != free
    assert network.input_shape == ((4, None, None) if free else (4, 10, 14))
    for size in [(10, 14), (7, 8), (17, 11), (16, 32)] if free else [(10, 14)]:
        x = noise(3, 4, *size)
        assert_close(network.compile("reference")(x), forward(torch, torch.tensor(x)).numpy())


@pytest.mark.parametrize(
    ("nodes", "mode"),
    [
        ("a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", "GELU"),
        ("a = Div(x, root) b = Erf(a) c = Add(one, b) d = Mul(half, x) y = Mul(d, c)", "GELU"),
        ("a = Softplus(x) b = Tanh(a) y = Mul(b, x)", "Mish"),
        ("a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)", "HardSigmoid"),
        ("a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)", "HardSwish"),
        ("a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)", "HardSwish"),
        ("a = Mul(x, half) y = Sub(a, one)", "Linear"),
        ("a = HardSigmoid(x) y = Mul(x, a)", None),
        ("a = Div(x, three) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", None),
    ],
)
def test_spelt_out_activations_become_one_layer(load, run, nodes, mode):
    numbers = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "three": 3, "six": 6}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    network = load(f"(float[n, 50] x) => (y) {{ {nodes} }}", **weights)
    first, *more = network.layers
    assert (None if more else first.mode, first.alpha) == (mode, 1)
    assert_same(network, run, 3 * noise(2, 50))
