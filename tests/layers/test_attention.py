"""Attention against its formula in PyTorch, whole and a block at a time."""

from math import inf

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.ops import attention
from layerbook.ops.graph import ordered
from layerbook.ops.passes import expanded
from layerbook.program import Call
from tests.helpers.checks import assert_close, assert_engines_agree

torch = pytest.importorskip("torch", reason="needs PyTorch")


def by_formula(layer, query, key, value, *others):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (layer.scale or query.shape[-1] ** -0.5)
    if layer.cap:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    if layer.bias:
        scores = scores + others[-1]
    if layer.mask:
        mask = others[0][:, None, None] if layer.mask == "Keys" else others[0]
        scores = scores.masked_fill(mask == 0, layer.masked_score)
    if layer.causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -inf)
    return torch._safe_softmax(scores, -1) @ value


@pytest.mark.parametrize("most_scores", [1 << 22, 1], ids=["whole", "blocks"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (40, 100), (100, 40)])
@pytest.mark.parametrize(
    ("fields", "key_heads", "shapes"),
    [
        ({}, 4, []),
        ({"causal": True, "mask": "Keys"}, 2, ["NS"]),
        ({"mask": "Pairs", "masked_score": -3.0, "bias": True, "cap": 2.0}, 1, ["N1TS", "HTS"]),
        ({"causal": True, "bias": True, "scale": 0.9}, 2, ["N11S"]),
        ({"mask": "Pairs", "bias": True}, 4, ["T1", "T1"]),
    ],
    ids=str,
)
def test_values_and_gradients(fields, key_heads, shapes, queries, keys, most_scores, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", most_scores)
    layer = L.AttentionLayer(mode="Separate", heads=None, **fields)
    rng, lengths = np.random.default_rng(0), {"N": 2, "H": 4, "T": queries, "S": keys, "1": 1}
    shapes = [[lengths[letter] for letter in shape] for shape in shapes]
    shapes[:0] = (2, 4, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 5)
    inputs = [rng.normal(size=shape) for shape in shapes]
    if layer.mask:
        inputs[3] = (inputs[3] > 0) * 1.0
    y, backward = layer.compile("reference").vjp(*inputs)
    dy = rng.normal(size=y.shape)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    expected = by_formula(layer, *tensors)
    expected.backward(torch.tensor(dy))
    assert_close(y, expected.detach().numpy())
    for gradient, tensor in zip(backward(dy).inputs, tensors):
        wanted = np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
        np.testing.assert_allclose(gradient, wanted, atol=1e-11)


def test_blocks_on_the_cpu(monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 1)
    layer = L.AttentionLayer(heads=2, causal=True, mask="Keys")
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(2, 70, 16)).astype("f"), rng.random((2, 70)) > 0.3
    assert_engines_agree(layer, [x, mask])


def test_projections_are_those_of_pytorch():
    twin = torch.nn.MultiheadAttention(12, 3, batch_first=True).double()
    keys = {"weight": "in_proj_weight", "bias": "in_proj_bias"}
    layer = L.AttentionLayer(
        heads=3,
        mask="Keys",
        qkv={"outputs": 36, "weight_keys": keys},
        output={"outputs": 12, "name": "out_proj"},
    ).with_parameters({k: torch.nn.init.normal_(x).numpy() for k, x in twin.state_dict().items()})
    x, mask = torch.randn(2, 5, 12, dtype=torch.double), torch.arange(5) < torch.tensor([[3], [5]])
    expected = twin(x, x, x, key_padding_mask=~mask)[0].detach().numpy()
    assert_close(layer.compile("reference")(x.numpy(), mask.numpy()), expected)


@pytest.mark.parametrize("rotary", ["Halves", "Interleaved"])
def test_rotary_positions_multiply_by_complex_numbers(rotary):
    x = np.random.default_rng(0).normal(size=(1, 9, 6))
    a, b = ([0, 1], [2, 3]) if rotary == "Halves" else ([0, 2], [1, 3])
    turned = x.copy()
    pairs = (x[..., a] + 1j * x[..., b]) * np.exp(1j * np.outer(range(9), [1, 0.1]))
    turned[..., a], turned[..., b] = pairs.real, pairs.imag
    layer = L.AttentionLayer(rotary=rotary, rotary_base=100.0, rotary_width=4)
    expected = L.AttentionLayer(mode="Separate").compile("reference")(turned, turned, x)
    assert_close(layer.compile("reference")(x), expected)


@pytest.mark.parametrize("fields", [{}, {"causal": True}], ids=str)
def test_no_value_grows_with_the_square_of_the_length(fields):
    layer = L.AttentionLayer(heads=12, **fields).compile("reference")
    program = layer.program(Call((((1, 4096, 768), np.dtype("f")),), gradients=True))
    values = [x for g in (program.graph, program.backward) for x in ordered(expanded(g).results)]
    assert max(x.size for x in values) <= 3 * 4096 * 768
    assert sum(x.size for x in values if x.constant) < 4096**2 / 4


def test_a_nan_reaches_only_what_attends_to_it():
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 4, 8)).astype("f")
    key[0, 3], query[1, 1, 0] = np.nan, np.nan
    layer = L.AttentionLayer(mode="Separate", heads=2, causal=True)
    expected = np.zeros((2, 4, 8), bool)
    expected[0, 3] = expected[1, 1, :4] = True
    for device in "reference", "cpu":
        assert (np.isnan(layer.compile(device)(query, key, value)) == expected).all()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (L.AttentionLayer(heads=3), [(1, 4, 8)], "8 does not divide into 3 heads"),
        (L.AttentionLayer(), [(4, 8)], r"needs sequences of shape \(batch, tokens, width\)"),
        (L.AttentionLayer(mask="Keys"), [(1, 4, 8), (1, 5)], r"mask of shape \(batch, 4\)"),
        (L.AttentionLayer(mask="Keys"), [(1, 4, 8)], "takes 2 inputs"),
        (L.AttentionLayer(mode="Cross"), [(1, 4, 8), (1, 4, 6)], "keys of width 6"),
        (L.AttentionLayer(bias=True), [(1, 1, 8), (3, 3)], "is not for 1 queries"),
    ],
)
def test_shapes_that_do_not_fit(layer, shapes, message):
    with pytest.raises(lb.ShapeError, match=message):
        layer.output_shape(*shapes)
