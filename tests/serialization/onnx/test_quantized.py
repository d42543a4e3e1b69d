"""Quantised files, against ONNX Runtime and against integer arithmetic."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import layerbook as lb
from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import graph, loaded, noise, onnx
from tests.helpers.quantized import quantize_statically, run_quantized, steps

F, U8, I8 = np.float32, np.uint8, np.int8


def integers(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)


def contrib(text, **weights):
    model = graph(text, 21, **weights)
    model.ir_version = 10
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def assert_survives(network, folder, *inputs, check=assert_close):
    """A save and a load, in either format, change nothing, and ONNX Runtime runs the export."""
    expected = outputs(network.compile("reference")(*inputs))
    for name in "again.json", "again.onnx":
        lb.save(network, folder / name)
        again = outputs(lb.load(folder / name).compile("reference")(*inputs))
        for pair in zip(again, expected, strict=True):
            check(*pair)
    for pair in zip(run_quantized(folder / name, *inputs), expected, strict=True):
        check(*pair)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def exact(model, folder, *inputs, expected=None, device="reference"):
    network = loaded(model, folder)
    expected = expected or run_quantized(folder / "model.onnx", *inputs)
    for pair in zip(outputs(network.compile(device)(*inputs)), expected, strict=True):
        assert_equal(*pair)
    assert_survives(network, folder, *inputs, check=assert_equal)
    return network


@pytest.mark.parametrize("kind", ["uint8", "int8", "uint16", "int16", "uint4", "int4"])
@pytest.mark.parametrize(
    ("shape", "settings"), [((), ""), ((5,), "<axis=-1>"), ((4, 2), "<axis=1, block_size=3>")]
)
def test_a_pair_is_one_layer(kind, shape, settings, tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    model = contrib(
        f"""(float[4, 5] x) => (float[4, 5] y) {{
            q = QuantizeLinear{settings}(x, s, z) y = DequantizeLinear{settings}(q, s, z)
        }}""",
        s=F(2.0) ** (integers(U8, *shape) % 4 - F(2)),
        z=(integers(U8, *shape, seed=1) % 7).astype(dtype),
    )
    x = np.round(noise(4, 5) * 40) / 8  # many are ties
    x[0, :2] = 1e6, -1e6
    assert steps(exact(model, tmp_path, x)) == ["Fake"]


def test_scales_may_be_inputs(tmp_path):
    model = graph("""(float[n, 3] x, float[3] s, int8[3] z) => (int8[n, 3] q, float[n, 3] y) {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }""")
    exact(model, tmp_path, noise(4, 3), F([0.5, 2**-7, 2**-4]), I8([0, -100, 7]))


def test_weights_of_four_bits_may_lie_in_another_file(tmp_path):
    weight = (integers(U8, 5, 3) % 16 - 8.0).astype(onnx.helper.tensor_dtype_to_np_dtype(22))
    nodes = "w = DequantizeLinear<axis=0, block_size=4>(q, s) y = MatMul(x, w)"
    model = contrib(f"(float[n, 5] x) => (float[n, 3] y) {{ {nodes} }}", q=weight, s=noise(2, 3))
    x = noise(2, 5)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    network = lb.load(tmp_path / "model.onnx")
    assert steps(network) == ["FullyConnected"]
    assert_close(network.compile("reference")(x), expected)


@pytest.mark.parametrize("inputs", [64, 3000])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_integer_products_are_exact(inputs, device, tmp_path):
    """With 3,000 large terms, the sums are past the whole numbers that float32 holds."""
    x, w = integers(U8, 2, inputs) | 192, integers(U8, inputs, 3, seed=1) | 192
    model = graph(
        f"""(uint8[n, {inputs}] x) => (int32[n, 3] y, int32[n, 3, 1] z) {{
            y = MatMulInteger(x, w, a, b)
            signal = Unsqueeze(x, last) z = ConvInteger(signal, f, a, b)
        }}""",
        w=w,
        f=w.T[..., None],
        a=U8(3),
        b=U8([0, 1, 200]),
        last=[2],
    )
    y = (x.astype(np.int32) - 3) @ (w - np.int32([0, 1, 200]))
    network = exact(model, tmp_path, x, expected=[y, y[..., None]], device=device)
    assert ("Double" in network.to_json()) == (inputs == 3000)
    in_half = network.compile("reference", precision="Half")(x)[0]  # whose range ends at 65,504
    np.testing.assert_allclose(in_half, y, 1e-3)


def test_both_factors_may_be_inputs_with_a_zero_point_for_each_row(tmp_path):
    text = """(uint8[2, k] a, int8[k, 3] b, uint8[2] z) => (int32[2, 3] y) {
        y = MatMulInteger(a, b, z)
    }"""
    a, b, z = integers(U8, 2, 7), integers(I8, 7, 3), U8([9, 250])
    exact(graph(text), tmp_path, a, b, z, expected=[(a.astype(np.int32) - z[:, None]) @ b])


@pytest.mark.parametrize("bands", [(), (4,)])
def test_a_quantised_convolution_rounds_as_the_runtime_does(bands, tmp_path):
    model = graph(
        """(uint8[n, 4, 9, 9] x) => (uint8[n, 4, 9, 9] y) {
            y = QLinearConv<pads=[1, 1, 1, 1], group=2>(x, xs, xz, w, ws, wz, ys, yz, b)
        }""",
        xs=F(0.1),
        ws=np.full(bands, 0.1, F),
        ys=F(1),
        xz=U8(120),
        yz=U8(128),
        w=integers(I8, 4, 2, 3, 3) // 4,
        wz=np.zeros(bands, I8),
        b=np.int32([0, 50, -3000, 7]),
    )
    exact(model, tmp_path, integers(U8, 3, 4, 9, 9))  # one sum in a hundred is a near tie


NETWORK = """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1) b = Relu(a) c = Conv(b, w2) d = Add(b, c)
    e = Sigmoid(d) f = Mul(d, e) g = LeakyRelu(c) h = Concat<axis=1>(f, g)
    i = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(h) j = MaxPool<kernel_shape=[2, 2]>(i)
    k = GlobalAveragePool(j) l = Flatten(k) m = Gemm<transB=1>(l, w3, b3) o = MatMul(m, w4)
    y = Softmax(o)
}"""


@pytest.fixture
def floats(tmp_path):
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 4, 1, 1), "w3": (6, 8), "b3": (6,)}
    weights = {key: noise(*shape, seed=i) / 4 for i, (key, shape) in enumerate(shapes.items())}
    onnx.save(graph(NETWORK, **weights, w4=noise(6, 5)), tmp_path / "floats.onnx")
    return tmp_path / "floats.onnx"


def within_a_step(actual, expected):
    """Of a softmax in 8 bits. A value that is nearly a tie may round the other way."""
    np.testing.assert_allclose(actual, expected, atol=1.01 / 255, strict=True)


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_statically_quantised_network(layout, per_channel, floats, tmp_path):
    from onnxruntime.quantization import QuantType

    x, path = noise(8, 3, 8, 8), tmp_path / "model.onnx"
    options = {"per_channel": per_channel, "activation_type": QuantType.QUInt8}
    network = lb.load(quantize_statically(floats, path, [{"x": x}], layout, **options))
    (expected,) = run_quantized(path, x, optimised=layout == "QOperator")
    within_a_step(network.compile("reference")(x), expected)
    assert_survives(network, tmp_path, x, check=within_a_step)
    assert steps(network).count("Convolution") == steps(network).count("FullyConnected") == 2
    if layout == "QDQ":
        assert not {"Quantize", "Dequantize", "Constant"} & set(steps(network))
        _, backward = network.compile("reference").vjp(x)
        assert all(each.any() for each in backward(noise(8, 5)).parameters.values())


def test_a_dynamically_quantised_network(floats, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    x, path = noise(8, 3, 8, 8), tmp_path / "model.onnx"
    quantize_dynamic(floats, path, weight_type=QuantType.QUInt8)
    network = lb.load(path)
    assert_close(network.compile("reference")(x), run_quantized(path, x)[0])
    assert_survives(network, tmp_path, x)
    assert steps(network).count("DynamicFake") == 4 and "Cast" not in steps(network)


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_quantised_text_model_has_ordinary_layers(is_dynamic, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    text = """(int64[1, t] ids) => (float[1, t, 6] y) {
        x = Gather(table, ids) h = Tanh(x) q = MatMul(h, w1) a = Add(q, bias) k = MatMul(h, w2)
        y = Mul(a, k)
    }"""
    if not is_dynamic:  # the table's integers then go straight into the products
        text = text.replace("MatMul(h", "MatMul(x").replace("h = Tanh(x)", "")
    weights = {
        "table": noise(20, 8),
        "w1": noise(8, 6),
        "w2": noise(8, 6, seed=1),
        "bias": noise(6),
    }
    onnx.save(graph(text, 11, **weights), path := tmp_path / "model.onnx")
    quantize_dynamic(path, path, per_channel=True)
    network, ids = lb.load(path), np.array([[3, 19, 0, 7]])
    assert_close(network.compile("reference")(ids), run_quantized(path, ids, optimised=True)[0])
    linear = ["FullyConnected", "FullyConnected", "Product"]
    assert steps(network) == ["Embedding", *["Activation", "DynamicFake"] * is_dynamic, *linear]
    assert network.signature.any_batch != is_dynamic  # a dynamic range is the whole batch's


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        "q, t, u = DynamicQuantizeLinear(x) "
        "y = com.microsoft.MatMulIntegerToFloat(q, w, t, s, u, z, b)",
    ],
)
def test_the_runtimes_fused_dynamic_products(nodes, tmp_path):
    weights = {"w": integers(I8, 8, 3), "s": F([0.1, 0.02, 1]), "z": I8([0, 5, -9]), "b": noise(3)}
    model = contrib(f"(float[n, 2, 8] x) => (float[n, 2, 3] y) {{ {nodes} }}", **weights)
    network, x = loaded(model, tmp_path), noise(3, 2, 8)
    assert_close(network.compile("reference")(x), run_quantized(tmp_path / "model.onnx", x)[0])
    assert steps(network) == ["DynamicFake", "FullyConnected"]


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, U8), (4, F), (8, None), (8, U8)])
def test_matrices_of_few_bits(bits, zeros, tmp_path):
    weights = {"w": integers(U8, 5, 3, 2 * bits), "s": abs(noise(5, 3)) / 10}
    if zeros:
        weights["z"] = integers(U8, 5, -(-3 * bits // 8)) if zeros is U8 else 8 + noise(5, 3)
    node = f"MatMulNBits<K=40, N=5, bits={bits}, block_size=16>(x, {', '.join(weights)})"
    model = contrib(
        f"(float[n, 40] x) => (float[n, 5] y) {{ y = com.microsoft.{node} }}", **weights
    )
    network, x = loaded(model, tmp_path), noise(3, 40)
    assert_close(network.compile("reference")(x), run_quantized(tmp_path / "model.onnx", x)[0])
    assert steps(network) == ["FullyConnected"]


@pytest.mark.parametrize("kind", ["UINT8", "INT4", "UINT4"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_tables_of_few_bits(kind, has_zeros, tmp_path):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    per_byte = 2 if kind == "UINT8" else 1
    weights = {"w": integers(U8, 6, 64 // per_byte).astype(dtype), "s": noise(6, 4)}
    if has_zeros:
        weights["z"] = integers(U8, 6, 4 // per_byte, seed=1).astype(dtype)
    node = f"GatherBlockQuantized<block_size=16>(w, ids, s{', z' * has_zeros})"
    model = contrib(f"(int64[n] ids) => (float[n, 64] y) {{ y = com.microsoft.{node} }}", **weights)
    assert steps(exact(model, tmp_path, np.array([5, 0, 2]))) == ["Embedding"]
