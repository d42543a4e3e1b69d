"""A sample's answer never depends on the other samples of a job."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
RELU, ACROSS = L.ActivationLayer(name="relu", mode="ReLU"), L.SoftmaxLayer(axis=(0, 1))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    np.save("x.npy", X)


class Branching(lb.Layer):
    """Each branch keeps samples apart, but which is taken depends on the length of an axis."""

    axis: int

    def lower(self, scope, x):
        return 2 * x if x.shape[self.axis] > 1 else x


class Listed(lb.Layer):
    def lower(self, scope, x):
        return x * {1: 1.0, 4: 2.0, 6: 3.0}[x.shape[0]]


class MixesWideSamples(lb.Layer):
    def lower(self, scope, x):
        return x - ops.reduce("Max", x, (0, 1) if x.shape[1] > 4 else 1)


def network(*layers, batch=None, **signature):
    ports = [{"name": "x", "shape": [batch, 4]}]
    return L.PipelineNetwork(layers=layers, signature={"inputs": ports, **signature})


def guarded(batch, *layers):
    """As format 1 files from ONNX have it, where the layers suit only one batch."""
    guard = L.ReshapeLayer(name="fixed_batch", shape=(batch, 0))
    return L.PipelineNetwork(input_shape=(4,), layers=[guard, *layers])


def run(model, **settings):
    return lb.run(**{"model": model, "inputs": "x.npy", "raw": True, "batch_size": 4} | settings)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (RELU, 4),
        (network(RELU, batch=1, any_batch=True), 4),
        (network(RELU, batch=1), 4),
        (Branching(axis=1), 4),
        (ACROSS, 1),
        (network(ACROSS, batch=1), 1),
        (guarded(1, RELU), 1),
        (Branching(axis=0), 1),
        (Listed(), 1),
    ],
)
def test_a_model_is_batched_only_where_that_is_proved(model, batch):
    report = run(model)
    alone = np.concatenate([model(x[None]) for x in X])
    np.testing.assert_array_equal([row.values for row in report.rows], alone)
    assert (report.batch_size, "one sample at a time" in str(report.notes)) == (batch, batch == 1)


def test_features_are_batched_if_only_later_layers_mix():
    assert run(network(RELU, ACROSS), features="relu").batch_size == 4


def test_each_shape_of_sample_has_its_own_proof():
    wide = np.tile(X, 2)
    np.save("wide.npy", wide)
    report = run(MixesWideSamples(), inputs=["x.npy", "wide.npy"], batch_size=6)
    assert report.batch_size == 6
    found = [row.values for row in report.rows[6:]]
    np.testing.assert_array_equal(found, wide - wide.max(axis=1, keepdims=True))


def test_a_larger_fixed_batch_is_right_or_refused():
    rows = run(network(RELU, batch=5)).rows
    np.testing.assert_array_equal([row.values for row in rows], np.maximum(X, 0))
    for model in network(ACROSS, batch=3), guarded(3, RELU):
        with pytest.raises(lb.LayerbookError, match="batches of exactly 3"):
            run(model)


def test_predict_with_a_fixed_batch():
    signature = {"inputs": [{"name": "x", "shape": [3, 1, 1, 2]}]}
    model = L.PipelineNetwork(signature=signature, layers=[L.FlattenLayer()])
    assert model.predict(np.uint8([[0, 255]]))[0] == (1, None, pytest.approx(np.e / (1 + np.e)))
    with pytest.raises(lb.ShapeError, match="batches of exactly 3"):
        model.replace(layers=[L.FlattenLayer(), ACROSS]).predict(np.uint8([[0, 255]]))


def test_resuming_gives_the_rows_of_a_fresh_run():
    np.save("x.npy", X[:3])
    run(ACROSS, output="y.npy")
    np.save("x.npy", X)
    assert run(ACROSS, output="y.npy", resume=True).kept == 3
    np.testing.assert_array_equal(np.load("y.npy"), np.concatenate([ACROSS(x[None]) for x in X]))


def test_a_sample_that_the_model_refuses_costs_only_its_row():
    np.save("x.npy", np.int64([[1, 2], [300, 4], [5, 6]]))
    model = L.FlattenLayer(signature={"inputs": [{"name": "x", "dtype": "uint8"}]})
    assert run(model, output="y.npy").failed == 1
    np.testing.assert_array_equal(np.load("y.npy"), np.uint8([[1, 2], [0, 0], [5, 6]]), strict=True)


@pytest.mark.parametrize("output", ["y.jsonl", "y.csv"])
def test_integers_are_written_exactly(output):
    np.save("x.npy", np.int64([[2**60 + 1, -1]]))
    model = L.FlattenLayer(signature={"inputs": [{"name": "x", "dtype": "int64"}]})
    lb.run(model=model, inputs="x.npy", output=output)
    with open(output) as file:
        assert f"{2**60 + 1},-1" in file.read()


def test_fit_with_a_fixed_batch_is_right_or_refused():
    linear = L.FullyConnectedLayer(outputs=4, weight=np.eye(4, dtype="f"))

    def fitted(model, inputs=X, **options):
        return lb.fit(model, inputs, 2 * X, epochs=2, **options)

    trained = fitted(network(linear, batch=1), {"x": X})
    assert trained.parameters() == fitted(network(linear)).parameters()
    assert trained.signature.inputs[0].shape == (1, 4) and not trained.signature.any_batch
    free = fitted(network(linear, ACROSS), batch_size=3).parameters()
    assert fitted(network(linear, ACROSS, batch=3), batch_size=3).parameters() == free
    for model in network(linear, ACROSS, batch=3), guarded(3, linear):
        with pytest.raises(lb.ShapeError, match="needs batch_size=3"):
            fitted(model)
    with pytest.raises(lb.LayerbookError, match="input x is missing"):
        fitted(network(linear), {"image": X})
