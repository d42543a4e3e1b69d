"""The operators that ONNX Runtime's optimiser writes, against ONNX Runtime."""

import numpy as np
import pytest

import layerbook as lb
from tests.helpers.onnx_files import assert_as_runtime, graph, kinds, loaded, noise

TOKENS = noise(2, 3, 8)
WEIGHTS = {
    "w": noise(3, 3, 3), "b": noise(3), "m": noise(8, 24) / 3, "c": noise(24),
    "g": noise(8, seed=1), "h": noise(8, seed=2), "k": noise(8, seed=3), "table": noise(9, 8),
}  # fmt: skip
INPUTS = {
    "x": TOKENS, "z": noise(2, 3, 8, seed=1), "rows": noise(2, 8), "stack": noise(3, 2, 8),
    "longer": noise(2, 5, 8), "past": noise(2, 2, 2, 4, 4), "heads": noise(2, 2, 4, 4),
    "scores": noise(2, 2, 3, 3), "ids": np.int32([[1, 8, 0], [3, 3, 2]]),
    "ends": np.int32([3, 1]), "spans": np.int32([3, 2, 1, 0]),
    "mask": np.int32([[1, 1, 0], [1, 0, 0]]), "pairs": np.int32(noise(2, 3, 3) > -0.5),
}  # fmt: skip


def with_node(node):
    """A model of one node, which takes the tensors above by their names."""
    given, call = node.split(" = ")
    names = dict.fromkeys(name.strip() for name in call.rpartition("(")[2][:-1].split(","))
    inputs = {name: INPUTS[name] for name in names if name in INPUTS}
    declared = ", ".join(
        f"{x.dtype.name.replace('float32', 'float')}{list(x.shape)} {name}"
        for name, x in inputs.items()
    )
    used = ", ".join(name for name in given.split(", ") if name.startswith("y"))
    domain = "" if call.startswith(("Layer", "Simplified")) else "com.microsoft."
    model = graph(f"({declared}) => ({used}) {{ {given} = {domain}{call} }}", 14, **WEIGHTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, inputs.values()


@pytest.mark.parametrize(
    "node",
    [
        'y = FusedConv<activation="Relu", pads=[1, 1]>(x, w, b, z)',
        'y = FusedConv<activation="Clip", activation_params=[-0.5, 2.0], strides=[2]>(x, w)',
        'y = FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w, b)',
        'y = FusedGemm<activation="LeakyRelu", activation_alpha=0.3, alpha=2.0>(rows, m, c)',
        "y = FusedMatMul<transB=1, alpha=0.5>(x, z)",
        "y = FusedMatMul<transA=1>(x, z)",
        "y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(stack, stack)",
        "y = Gelu(x)",
        "y = BiasGelu(x, g)",
        "y = FastGelu(x, g)",
        "y = QuickGelu(x)",
        "y = LayerNormalization<epsilon=0.1>(x, g, h)",
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        "y, mean, scale, y2 = SkipLayerNormalization<epsilon=0.1>(x, z, g, h, k)",
        "y = SkipSimplifiedLayerNormalization(x, z, g, h)",
        "y, y2 = EmbedLayerNormalization(ids, mask, table, table, table, g, h, mask)",
        "y, n, y2 = EmbedLayerNormalization(ids, , table, table, , g, h, , ids)",
        "y = Attention<num_heads=2>(x, m, c, ends)",
        "y = Attention<num_heads=2, scale=0.2>(x, m, c, spans)",
        "y = Attention<num_heads=2, unidirectional=1>(x, m, c, mask)",
        "y = Attention<num_heads=2, mask_filter_value=-2.0>(x, m, c, pairs, , scores)",
        "y = Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 16]>(x, m, c)",
        "y, y2 = Attention<num_heads=2, unidirectional=1>(x, m, c, , past)",
        "y = MultiHeadAttention<num_heads=2>(x, longer, longer, c)",
        "y = MultiHeadAttention<num_heads=2>(x, heads, heads, c)",
        "y = MultiHeadAttention<num_heads=2, unidirectional=1>(x, z, x, , mask, scores)",
        "y, y2, y3 = MultiHeadAttention<num_heads=2,unidirectional=1>(x, z, x, , , , heads, heads)",
    ],
)
def test_against_the_runtime(node, tmp_path):
    model, inputs = with_node(node)
    assert_as_runtime(model, tmp_path, *inputs)


def test_a_fused_convolution_is_one_layer_with_weights(tmp_path):
    network = loaded(with_node('y = FusedConv<activation="Tanh">(x, w, b)')[0], tmp_path)
    assert kinds(network) == ["Convolution"] and len(network.parameters()) == 2


def test_a_named_attention_is_one_layer_with_its_projections(tmp_path):
    model, inputs = with_node("y = Attention<num_heads=2>(x, m, c)")
    model.graph.node[0].name = "Fused_0"
    assert kinds(assert_as_runtime(model, tmp_path, *inputs)) == ["Attention"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('y = FusedConv<activation="Exp">(x, w)', "activation 'Exp' is not supported"),
        ("y = FusedConv<activation=3>(x, w)", "activation 3 is not supported"),
        ("y = Gelu<colour=1>(x)", "attribute 'colour' is not supported"),
        ("y = Attention<num_heads=2, do_rotary=1>(x, m, c)", "do_rotary 1 is not supported"),
        ("a, y = SkipLayerNormalization(x, z, g)", "an optional output, which is not supported"),
    ],
)
def test_refusals(node, message, tmp_path):
    with pytest.raises(lb.FormatError, match=message):
        loaded(with_node(node)[0], tmp_path)
