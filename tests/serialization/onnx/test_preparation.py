"""Files as they are found: unsorted, old, with functions, sparse weights or undeclared ranks."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.checks import assert_close, outputs
from tests.helpers.onnx_files import assert_as_runtime, graph, kinds, loaded, noise, onnx

X = noise(3, 4)


def with_functions(main, functions):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]> test '
    own = '<domain: "own", opset_import: ["": 18, "own": 1]> '
    return onnx.parser.parse_model(header + main + "".join(own + each for each in functions))


def test_nodes_in_any_order(tmp_path):
    model = graph("(float[n, 4] x) => (y) { y = Sub(b, a) b = Exp(a) a = Relu(x) }")
    assert_as_runtime(model, tmp_path, X)


def test_nodes_and_weights_that_no_output_needs_are_ignored(tmp_path):
    model = graph("(float[n, 4] x) => (y) { a = NonZero(x) y = Relu(x) }", words=["a", "b"])
    assert kinds(loaded(model, tmp_path)) == ["Activation"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, a) a = Relu(y)", "has a cycle: 'y' is computed from itself"),
        ("y = Add(x, y)", "has a cycle"),
        ("y = Relu(x) y = Exp(x)", "two nodes give 'y'"),
    ],
)
def test_graphs_that_cannot_be_ordered(nodes, message, tmp_path):
    with pytest.raises(lb.FormatError, match=message):
        loaded(graph(f"(float[n, 4] x) => (y) {{ {nodes} }}"), tmp_path)


def test_an_unsupported_operator_is_refused_once_with_a_count_and_a_remedy(tmp_path):
    chain = " ".join(f"[n{i}] a{i + 1} = NonZero(a{i})" for i in range(12))
    model = graph(f"(float[n, 4] a0) => (y) {{ {chain} y = NonMaxSuppression(a12, a12) }}")
    with pytest.raises(lb.FormatError) as caught:
        loaded(model, tmp_path)
    first, second = caught.value.problems
    assert "12 nodes (NonZero), first 'n0'" in first and "torch.where" in first
    assert "node 12 (NonMaxSuppression)" in second and "extract_model" in second


def test_an_old_opset_means_what_it_meant_then(tmp_path):
    nodes = "a = Add<broadcast=1, axis=1>(x, b) y = LeakyRelu<alpha=0.5>(a)"
    model = graph(f"(float[2, 3, 3] x) => (float[2, 3, 3] y) {{ {nodes} }}", 6, b=noise(3))
    total = (x := noise(2, 3, 3)) + noise(3)[:, None]
    assert_close(loaded(model, tmp_path).compile("reference")(x), np.maximum(total, total / 2))


def test_functions_are_inlined_with_their_attributes_and_defaults(tmp_path):
    model = with_functions(
        "(float[n, 4] x) => (y) "
        "{ a = own.Block<s=0.25>(x, w) b = own.Leaky(a) y = own.Block(b, w) }",
        [
            "Leaky<slope: float = 0.5>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }",
            "Block<s>(x, v) => (y) { a = MatMul(x, v) y = own.Leaky<slope: float = @s>(a) }",
        ],
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(4, 4), "w"))
    a = X @ noise(4, 4)
    b = np.maximum(a, a / 8) @ noise(4, 4)
    assert_close(loaded(model, tmp_path).compile("reference")(X), np.maximum(b, b / 2))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0(x) => (y) { y = own.F0(x) }"], "calls itself"),
        (
            [f"F{i}(x) => (y) {{ a = own.F{i + 1}(x) y = own.F{i + 1}(a) }}" for i in range(40)],
            "nodes at most, once inlined",
        ),
    ],
)
def test_functions_that_never_end(functions, message, tmp_path):
    with pytest.raises(lb.FormatError, match=message):
        loaded(with_functions("(float[n, 4] x) => (y) { y = own.F0(x) }", functions), tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = CenterCropPad<axes=[1]>(x, size)",
        "y = ThresholdedRelu<alpha=0.5>(x)",
        "a, mean, y = LayerNormalization(x, w)",  # an output that our own function lacks
        "a = Exp(x) b = ReduceMax<keepdims=0>(a, zero) y = LayerNormalization(x, b)",
    ],
)
def test_operators_are_read_by_onnxs_own_definitions(nodes, tmp_path):
    weights = {"size": [7], "w": noise(4), "zero": [0]}
    assert_as_runtime(graph(f"(float[3, 4] x) => (y) {{ {nodes} }}", **weights), tmp_path, X)


@pytest.mark.parametrize("indices", [[1, 6], [[0, 1], [3, 0]]])
def test_sparse_initializers(indices, tmp_path):
    def model(indices, shape=(4, 2)):
        parts = map(onnx.numpy_helper.from_array, (np.float32([2, 3]), np.array(indices)), "wi")
        result = graph("(float[n, 4] x) => (y) { y = MatMul(x, w) }")
        result.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, shape))
        return result

    (y,) = outputs(loaded(model(indices), tmp_path).compile("reference")(X))
    assert_close(y, X[:, [3, 0]] * np.float32([3, 2]))
    with pytest.raises(lb.FormatError, match="sparse tensor 'w' is damaged"):
        loaded(model(np.negative(indices)), tmp_path)
    with pytest.raises(lb.FormatError, match="values at most"):
        loaded(model(indices, (4, 2**28)), tmp_path)


def test_an_undeclared_rank_is_proved_or_refused(tmp_path):
    nodes = "a = Div(x, two) b = Relu(a) y = Conv(b, w)"
    model = graph(f"(float[] x) => (y) {{ {nodes} }}", two=np.float32(2), w=noise(2, 1, 3))
    assert_as_runtime(model, tmp_path, noise(2, 1, 9))
    with pytest.raises(lb.FormatError, match="no declared rank"):
        loaded(graph("(float[] x) => (y) { y = Relu(x) }"), tmp_path)
