"""No softmax or sigmoid is applied twice, in `run`, `predict` or `fit`, however it is spelt."""

from typing import Any

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops

X = np.random.default_rng(0).normal(0, 2, (8, 6)).astype(np.float32)
SIGNED = np.random.default_rng(1).normal(size=(6, 6)).astype(np.float32)
ONES = np.ones((6, 1), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    np.save("x.npy", X)


class Formula(lb.Layer):
    function: Any

    def lower(self, scope, x):
        return self.function(x)


def soft(x):
    return ops.softmax(x, 1)


def total(x):
    return ops.reduce("Sum", x, 1)


def largest(x):
    return ops.reduce("Max", x, 1)


def heads(x):
    """Two softmaxes of three classes."""
    return ops.softmax(ops.reshape(x, (x.shape[0], 2, 3)), 2)


def flat(x):
    return ops.reshape(x, (x.shape[0], x.size // x.shape[0]))


def flipped(x):
    return ops.transpose(x, (1, 0))


def gate(x):
    return ops.reshape(soft(ops.section(x, 1, 0, 2)), (x.shape[0], 2, 1))


def attention(x):
    rows = ops.reshape(x, (x.shape[0], 2, 3))
    return flat(ops.matmul(ops.softmax(ops.matmul(rows, ops.transpose(rows, (0, 2, 1))), 2), rows))


ONE_CLASS = {
    "exp over its sum": lambda x: ops.exp(x) / total(ops.exp(x)),
    "shifted": lambda x: (e := ops.exp(x - largest(x))) * (1 / total(e)),
    "with an epsilon": lambda x: x * x / (total(x * x) + 1e-9),
    "L1 normalised": lambda x: ops.softplus(x) / ops.maximum(total(abs(ops.softplus(x))), 1e-9),
    "exp of log-softmax": lambda x: ops.exp(ops.log_softmax(x, 1)),
    "exp of log-sum-exp": lambda x: ops.exp(x - ops.log(total(ops.exp(x)))),
    "a difference as layers write it": lambda x: ops.exp(x + ops.log(total(ops.exp(x))) * -1),
    "over a mean": lambda x: ops.exp(x) / (6 * ops.reduce("Avg", ops.exp(x), 1)),
    "over a product": lambda x: ops.exp(x) / ops.matmul(ops.exp(x), ops.constant(ONES)),
    "transposed": lambda x: flipped(flipped(ops.exp(x)) / flipped(total(ops.exp(x)))),
    "cast": lambda x: ops.cast(soft(x), np.dtype("f8")),
    "mean": lambda x: (soft(x) + soft(-x)) / 2,
    "weighted mean": lambda x: 0.3 * soft(x) + 0.7 * soft(-x),
    "mean of heads": lambda x: flat(ops.reduce("Avg", heads(x), 1)),
    "constant weights": lambda x: flat(total(heads(x) * np.float32([[0.2], [0.8]]))),
    "mixture": lambda x: flat(total(gate(x) * heads(x))),
    "mixture by product": lambda x: flat(ops.matmul(ops.transpose(gate(x), (0, 2, 1)), heads(x))),
    "gated": lambda x: (g := ops.sigmoid(total(x))) * soft(x) + (1 - g) * soft(-x),
    "clipped": lambda x: ops.clip(soft(x), 1e-7, 1 - 1e-7),
    "sliced": lambda x: ops.section(soft(x), 1, 1, None),
    "gathered": lambda x: ops.gather(soft(x), ops.constant(np.int64([[4, 0, 2]])), 1),
    "maximum": lambda x: flat(largest(heads(x))),
    "percent": lambda x: 100 * soft(x),
}
YES_OR_NO = {
    "by exp": lambda x: 1 / (1 + ops.exp(-x)),
    "by exp twice": lambda x: ops.exp(x) / (1 + ops.exp(x)),
    "scaled by 1": lambda x: ops.exp(x) / (ops.exp(x) * 1 + 1),
    "less its softplus": lambda x: ops.exp(x - ops.softplus(x)),
    "by tanh": lambda x: 0.5 * (1 + ops.tanh(x / 2)),
    "by softplus": lambda x: ops.exp(-ops.softplus(-x)),
    "complement": lambda x: 1 - ops.sigmoid(x),
    "geometric mean": lambda x: ops.sqrt(ops.sigmoid(x) * ops.sigmoid(2 * x)),
}
LOGARITHMS = {
    "log-softmax, sliced": lambda x: ops.section(ops.log_softmax(x, 1), 1, 1, None),
    "log of softmax": lambda x: ops.log(ops.maximum(soft(x), 1e-12)),
    "log-sum-exp": lambda x: x - (largest(x) + ops.log(total(ops.exp(x - largest(x))))),
    "two logarithms": lambda x: ops.log(x * x) - ops.log(total(x * x)),
    "softplus, spelt out": lambda x: ops.log(1 + ops.exp(-x)) * -1,
    "log of sigmoid": lambda x: ops.log(ops.sigmoid(x)),
    "softplus": lambda x: -ops.softplus(-x),
}
LOGITS = {
    "attention": attention,
    "a layer after a softmax": lambda x: ops.matmul(soft(x), ops.constant(SIGNED)),
    "residual": lambda x: x + soft(x),
    "gating": lambda x: ops.clip(x, 0, 6) * ops.sigmoid(x),
    "capped": lambda x: 3 * ops.tanh(x),
    "signed over its sum": lambda x: x / total(x),
    "over another sum": lambda x: ops.exp(x / 4) / total(ops.exp(-x)),
    "over a mean alone": lambda x: ops.exp(x) / (2 * ops.reduce("Avg", ops.exp(x), 1)),
    "plus log-sum-exp": lambda x: x + ops.log(total(ops.exp(x))),
    "beside a softmax": lambda x: ops.concat([soft(x), x], 1),
}


def softmax(z):
    powers = np.exp(z - z.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def assert_scores(model, reading):
    report = lb.run(model=model, inputs="x.npy", top_k=99)
    found = [[p.score for p in sorted(row.predictions)] for row in report.rows]
    np.testing.assert_allclose(found, reading(model(X).astype(float)), rtol=1e-5, atol=1e-9)
    return report


@pytest.mark.parametrize("name", [*ONE_CLASS, *YES_OR_NO, *LOGARITHMS, *LOGITS])
def test_a_job_reads_each_spelling(name):
    model = Formula(function=(ONE_CLASS | YES_OR_NO | LOGARITHMS | LOGITS)[name])
    reading = softmax if name in LOGITS else np.exp if name in LOGARITHMS else np.asarray
    report = assert_scores(model, reading)
    assert any("taken as logits" in note for note in report.notes) == (name in LOGITS)


@pytest.mark.parametrize("name", [*ONE_CLASS, *YES_OR_NO])
def test_fit_reads_each_spelling(name):
    last = Formula(function=(ONE_CLASS | YES_OR_NO)[name])
    model = L.PipelineNetwork(layers=[L.FullyConnectedLayer(outputs=6, weight=SIGNED / 4), last])
    p, losses = model(X).astype(float), {}
    targets = np.arange(8) % 3 if name in ONE_CLASS else X > 0
    chance = p[np.arange(8), targets] if name in ONE_CLASS else np.where(targets, p, 1 - p)
    trained = lb.fit(model, X, targets, epochs=1, on_epoch=losses.__setitem__)
    assert losses[1] == pytest.approx(-np.log(chance).mean(), rel=1e-5)
    assert trained.scores == "Probabilities"


@pytest.mark.parametrize(
    "layers",
    [
        [L.SoftmaxLayer(precision="Half"), L.FlattenLayer()],
        [L.SoftmaxLayer(alpha=0.5)],
        [
            L.ReshapeLayer(shape=(0, 2, 3)),
            L.SoftmaxLayer(),
            L.TransposeLayer(axes=(0, 2, 1)),
            L.FlattenLayer(),
        ],
        [
            L.ReshapeLayer(shape=(0, 3, 1, 2)),
            L.SoftmaxLayer(),
            L.BandReducerLayer(mode="Avg"),
            L.FlattenLayer(),
        ],
        [
            L.ActivationLayer(mode="Exp", precision="Half"),
            Formula(function=lambda x: x / total(x)),
        ],
    ],
)
def test_layers_around_a_softmax(layers):
    assert_scores(L.PipelineNetwork(layers=layers), np.asarray)


def test_stated_scores_keep_their_meaning():
    clipped = Formula(function=lambda x: ops.clip(x, 0, 1))
    assert not assert_scores(clipped.replace(scores="Logits"), softmax).notes
    assert_scores(L.SoftmaxLayer(alpha=5.0, scores="Logits"), softmax)
    assert_scores(L.SoftmaxLayer(scores="Logits"), np.asarray)
    tags = L.PipelineNetwork(layers=[L.FlattenLayer(scores="MultiLabelLogits")], alpha=2.0)
    assert_scores(tags, lambda z: 1 / (1 + np.exp(-z)))
    assert lb.run(model=L.SoftmaxLayer(scores="Values"), inputs="x.npy").rows[0].predictions == ()


def test_an_inner_statement_reaches_the_output():
    said = Formula(function=lambda x: x * x / 99, scores="Probabilities")
    assert_scores(
        L.PipelineNetwork(layers=[said, Formula(function=lambda p: (p + p * p) / 2)]), np.asarray
    )
    tags = L.ActivationLayer(mode="Square", scores="MultiLabelLogits")
    half = L.PipelineNetwork(layers=[tags, L.SliceLayer(axis=1, start=1)], precision="Half")
    assert_scores(half, lambda z: 1 / (1 + np.exp(-z)))


def test_a_lone_number_is_a_class_only_after_a_sigmoid():
    clipped, squashed = (
        lb.run(model=Formula(function=function), inputs="x.npy").rows[0]
        for function in (lambda x: ops.clip(total(x), 0, 1), lambda x: 1 / (1 + ops.exp(total(x))))
    )
    assert clipped.values.tolist() == [np.clip(X[0].sum(), 0, 1)]
    assert squashed.predictions[0].score == pytest.approx(1 / (1 + np.exp(X[0].sum())), rel=1e-5)


def test_predict_reads_a_spelling_as_a_job_does():
    last = Formula(function=ONE_CLASS["mean"])
    model = L.PipelineNetwork(input_shape=(1, 1, 2), layers=[L.FlattenLayer(), last])
    assert [p.score for p in model.predict(np.uint8([[0, 255]]))] == pytest.approx([0.5, 0.5])
    model = model.replace(layers=[L.FlattenLayer(), Formula(function=ONE_CLASS["sliced"])])
    assert model.predict(np.uint8([[0, 255]]))[0].score == pytest.approx(np.e / (1 + np.e))
