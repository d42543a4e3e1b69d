"""Lookups, gathers, scatters and sorting, into ONNX and out of it."""

import warnings

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from tests.cases.indexing import INTEGER_CASES
from tests.helpers.checks import assert_close
from tests.helpers.onnx_files import assert_same, graph, kinds, loaded, noise, onnx, runtime

torch = pytest.importorskip("torch", reason="needs PyTorch to export from")


@pytest.mark.parametrize("case", INTEGER_CASES, ids=repr)
def test_inputs_that_are_indices_are_written_as_integers(case, tmp_path):
    layer, path = case.layer.replace(input_shape=[s[1:] for s in case.shapes]), tmp_path / "m.onnx"
    lb.save(layer, path)
    onnx.checker.check_model(path, full_check=True)
    for model in layer, lb.load(path):
        assert_same(model, runtime(path), *case.inputs(np.float32))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = torch.nn.Embedding(30, 4), torch.nn.Embedding(20, 4)
        self.head = torch.nn.Linear(4, 30, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids) + self.positions((ids != 0).long().cumsum(1)))


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_tied_table_is_one_weight(dynamo, tmp_path):
    module, ids = Tied().eval(), torch.tensor([[3, 0, 29], [7, 7, 1]])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (ids,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    module(ids).sum().backward()
    lb.save(network := lb.load(tmp_path / "model.onnx"), tmp_path / "again.onnx")
    for model in network, lb.load(tmp_path / "again.onnx"):
        y, backward = model.compile("reference").vjp(ids.numpy())
        gradients = backward(np.ones_like(y)).parameters
        assert set(gradients) == {"words.weight", "positions.weight"}
        assert_close(gradients["words.weight"], module.words.weight.grad.numpy())


def test_a_gather_from_a_table_takes_negative_ids(tmp_path):
    model = graph("(int64[n, t] ids) => (y) { y = Gather(weight, ids) }", weight=noise(5, 3))
    network = loaded(model, tmp_path)
    assert kinds(network) == ["Embedding"]
    assert_same(network, runtime(tmp_path / "model.onnx"), np.array([[-5, -1, 4]]))
    with pytest.raises(lb.LayerbookError, match="from -5 to 4"):
        network.compile("reference")(np.array([[-6]]))


def test_any_constant_indices_are_one_layer(tmp_path):
    order = np.random.default_rng(0).permutation(5000) - 2500
    network = loaded(
        graph("(float[1, t] x) => (y) { y = Gather<axis=1>(x, i) }", i=order), tmp_path
    )
    assert kinds(network) == ["Gather"] and network.signature.any_batch
    assert_same(network, runtime(tmp_path / "model.onnx"), noise(1, 2500))


def test_constants_and_shapes_fold_exactly(tmp_path):
    text = """(float[n, t] x) => (y, z) {
        sums = CumSum(big, zero) top, at = TopK(sums, two) y = ScatterElements(big, at, top)
        s = Shape(x) swapped = GatherElements(s, order) s2 = ScatterElements(swapped, first, minus)
        z = Reshape(x, s2) }"""
    constants = {"big": [2**60 + 1, 1, 1], "zero": 0, "two": [2], "order": [1, 0]}
    network = loaded(graph(text, **constants, first=[0], minus=[-1]), tmp_path)
    assert sorted(kinds(network)) == ["Constant", "Reshape"]
    y, z = network.compile("reference")(noise(2, 3))
    assert y.tolist() == [2**60 + 1, 2**60 + 2, 2**60 + 3] and z.shape == (3, 2)


def test_free_lengths_are_written_and_read(tmp_path):
    layers = [L.CumulativeSumLayer(reverse=True), L.TopKLayer(k="(T + 1)//2")]
    signature = L.Signature(inputs=[L.Port(name="x", shape=["N", "T"], dtype="int32")])
    lb.save(L.PipelineNetwork(layers=layers, signature=signature), path := tmp_path / "m.onnx")
    for shape in (1, 1), (3, 8):
        x = (noise(*shape) * 2).astype(np.int32)
        for actual, expected in zip(lb.load(path).compile("reference")(x), runtime(path)(x)):
            np.testing.assert_array_equal(actual, expected, strict=True)
