"""Which loss `fit` takes for which targets, and what it records of the outputs' meaning."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook import ops

X = np.random.default_rng(0).standard_normal((60, 4)).astype(np.float32)
TAGS = X[:, :3] > 0
YES = TAGS[:, 0]
CLASSES = X[:, :3].argmax(axis=1)
ONE_HOT = np.eye(3)[CLASSES]
SIGMOID, SOFTMAX = L.ActivationLayer(mode="Sigmoid"), L.SoftmaxLayer()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def network(outputs, *ending, **fields):
    layers = [L.FullyConnectedLayer(name="fc", outputs=outputs, **fields), *ending]
    return L.PipelineNetwork(input_shape=(4,), layers=layers).initialized(0)


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def binary_loss(z, targets):
    return np.mean(np.logaddexp(0, z) - targets * z)


def categorical_loss(z):
    return np.mean(np.log(np.exp(z).sum(axis=1)) - (z * ONE_HOT).sum(axis=1))


def one_step(model, targets, inputs=X, **options):
    """The trained model, and the loss of the untrained one."""
    losses = {}
    options |= {"epochs": 1, "batch_size": len(inputs), "on_epoch": losses.__setitem__}
    return lb.fit(model, inputs, targets, **options), losses[1]


def rows(model):
    np.save("x.npy", X)
    return lb.run(model=model, inputs="x.npy").rows


def scores(model):
    return np.array([[p.score for p in sorted(row.predictions)] for row in rows(model)])


def through(name, model):
    lb.save(model, name)
    return lb.load(name)


class Squash(lb.Layer):
    def lower(self, scope, x):
        return ops.sigmoid(x)


class AbsoluteError(lb.Layer):
    def lower(self, scope, y, target):
        return ops.reduce("Avg", abs(y - target), 1)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("ending", [[], [SIGMOID]], ids=["logits", "sigmoid"])
def test_binary_cross_entropy_is_exact_where_a_sigmoid_saturates(device, ending):
    z = np.float32([-200, -30, -1, 0, 2, 30, 200]).repeat(3)[:, None]
    targets = np.tile(np.float32([0, 0.25, 1]), 7)[:, None]
    layers = [
        L.PipelineNetwork(name="head", layers=ending),
        L.LossLayer(name="loss", mode="BinaryCrossEntropy"),
    ]
    links = {"head": ["z"], "loss": ["head", "target"]}
    model = L.DAGNetwork(inputs=["z", "target"], layers=layers, links=links)
    losses, backward = model.compile(device).vjp(z, targets)
    dz, dt = backward(np.ones_like(losses)).inputs
    z, close = z.astype(float), {"rtol": 1e-5, "atol": 1e-30}
    expected = targets * np.logaddexp(0, -z) + (1 - targets) * np.logaddexp(0, z)
    np.testing.assert_allclose(losses, expected[:, 0], **close)
    np.testing.assert_allclose(dz, (1 - targets) * sigmoid(z) - targets * sigmoid(-z), **close)
    np.testing.assert_allclose(dt, -z, **close)


def test_an_infinite_logit_on_the_right_side_costs_nothing():
    loss = L.LossLayer(mode="BinaryCrossEntropy")
    assert loss([[np.inf], [-np.inf], [np.inf]], [1, 0, 0]).tolist() == [0, 0, np.inf]
    with pytest.raises(lb.LayerbookError, match="from 0 to 1"):
        loss([[0.0]], [255])


@pytest.mark.parametrize("dtype", [bool, np.uint8, int, np.float32])
@pytest.mark.parametrize("targets", [YES, YES[:, None], TAGS], ids=["vector", "column", "tags"])
def test_yes_no_targets_get_binary_cross_entropy(targets, dtype):
    columns = targets.reshape(len(X), -1)
    model = network(columns.shape[1])
    trained, loss = one_step(model, targets.astype(dtype))
    assert loss == pytest.approx(binary_loss(model(X), columns), rel=1e-5)
    np.testing.assert_allclose(scores(trained), sigmoid(trained(X)), rtol=1e-5)


def test_masks_get_binary_cross_entropy():
    images = X.reshape(10, 2, 3, 4)
    model = L.ConvolutionLayer(bands=1, window=1).initialized(0, (2, 3, 4))
    masks = images[:, 0] > 0
    loss = one_step(model, masks, images)[1]
    assert loss == pytest.approx(binary_loss(model(images)[:, 0], masks), rel=1e-5)


ENDS_IN_A_SIGMOID = {
    "layer": lambda fc: [fc, SIGMOID],
    "field": lambda fc: [fc.replace(activation="Sigmoid")],
    "layer in the field": lambda fc: [fc.replace(activation=SIGMOID)],
    "nested": lambda fc: [L.DAGNetwork(layers=[fc, L.PipelineNetwork(layers=[SIGMOID])])],
    "reshaped": lambda fc: [fc, SIGMOID, L.ReshapeLayer(shape=(0,))],
    "a user's": lambda fc: [fc, Squash()],
    "half": lambda fc: [fc, SIGMOID.replace(precision="Half")],
}


@pytest.mark.parametrize("layers", ENDS_IN_A_SIGMOID.values(), ids=ENDS_IN_A_SIGMOID)
@pytest.mark.parametrize(
    "loss", [None, "BinaryCrossEntropy", L.LossLayer(mode="BinaryCrossEntropy")]
)
def test_a_saturated_sigmoid_learns_as_its_logits_do(layers, loss):
    bare = L.FullyConnectedLayer(outputs=1, weight=np.zeros((1, 4), "f4"), bias=np.float32([128]))
    model = L.PipelineNetwork(input_shape=(4,), layers=layers(bare))
    trained, value = one_step(model, YES, loss=loss, optimizer="SGD")
    weight, _ = trained.parameters().values()
    assert value == pytest.approx(128 * np.mean(~YES), rel=1e-5)
    np.testing.assert_allclose(weight.array[0], -0.01 * ~YES @ X / len(X), rtol=1e-4)
    assert trained.scores == "Probabilities"


def test_a_sigmoid_is_found_on_the_way_in_and_out_of_onnx():
    pytest.importorskip("onnx", reason="needs the onnx extra")
    model = network(3, SIGMOID, L.FlattenLayer())
    expected = pytest.approx(binary_loss(network(3)(X), TAGS), rel=1e-5)
    assert one_step(through("model.onnx", model), TAGS)[1] == expected
    with_loss = L.DAGNetwork(
        inputs=["x", "target"],
        input_shape=[(4,), (3,)],
        layers=[model.replace(name="model"), L.LossLayer(name="loss", mode="BinaryCrossEntropy")],
        links={"model": ["x"], "loss": ["model", "target"]},
    )
    assert through("loss.onnx", with_loss)(X, TAGS.astype("f4")).mean() == expected


def test_other_outputs_from_0_to_1_are_taken_as_probabilities():
    heads = [
        L.FullyConnectedLayer(name="a", outputs=3, activation="Sigmoid"),
        L.FullyConnectedLayer(name="b", outputs=3, activation="HardSigmoid"),
        L.SumLayer(name="mean", mode="Avg"),
    ]
    model = L.DAGNetwork(layers=heads, links={"b": ["input"], "mean": ["a", "b"]})
    p = model.initialized(0, (4,))(X)
    trained, loss = one_step(model, TAGS)
    assert loss == pytest.approx(-np.log(np.where(TAGS, p, 1 - p)).mean(), rel=1e-5)
    np.testing.assert_allclose(scores(trained), trained(X), rtol=1e-5)


@pytest.mark.parametrize("targets", [CLASSES, ONE_HOT], ids=["indices", "one-hot"])
def test_one_class_for_each_sample(targets):
    z = network(3)(X)
    for model, meaning, expected in [
        (network(3), "Logits", categorical_loss(z)),
        (network(3, SOFTMAX), "Probabilities", categorical_loss(z)),
        (network(3, activation=SOFTMAX), "Probabilities", categorical_loss(z)),
        (network(3, SOFTMAX.replace(mode="Log")), "Logits", categorical_loss(z)),
        (network(3, SIGMOID), "Probabilities", binary_loss(z, ONE_HOT)),
    ]:
        trained, loss = one_step(model, targets)
        assert (trained.scores, loss) == (meaning, pytest.approx(expected, rel=1e-5))


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (network(3), X[:, :3]),
        (network(3, SIGMOID), sigmoid(X[:, :3])),
        (network(3, activation="ReLU"), TAGS),
        (network(1).replace(labels=["age"]), CLASSES[:, None]),
        (network(3).layers[0], X[:, :3]),
    ],
    ids=["plain", "sigmoid", "ReLU", "counts", "lone layer"],
)
def test_a_regression_gives_its_values(model, targets):
    trained, loss = one_step(model, targets)
    assert loss == pytest.approx(np.mean((model(X) - targets) ** 2), rel=1e-5)
    np.testing.assert_array_equal([row.values for row in rows(trained)], trained(X))


@pytest.mark.parametrize("name", ["model.json", "model.onnx"])
@pytest.mark.parametrize("model", [network(3), network(3).layers[0].replace(input_shape=(4,))])
def test_the_meaning_survives_a_file(model, name):
    if name.endswith("onnx"):
        pytest.importorskip("onnx", reason="needs the onnx extra")
    for targets, meaning in (TAGS, "MultiLabelLogits"), (X[:, :3], "Values"):
        assert through(name, one_step(model, targets)[0]).scores == meaning


def test_predict_reads_tags_and_values_as_they_were_trained():
    pixels = np.uint8([[0, 255], [128, 64]])
    model = network(3).replace(input_shape=(1, 2, 2))
    for targets, reading in (TAGS, sigmoid), (X[:, :3], np.asarray):
        trained = one_step(model, targets, X.reshape(-1, 1, 2, 2))[0]
        expected = reading(trained(pixels[None, None] / 255))[0]
        found = [p.score for p in sorted(trained.predict(pixels))]
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_no_meaning_outlives_its_training():
    tagger = one_step(network(3), TAGS)[0]
    assert one_step(tagger, CLASSES)[0].scores == "Logits"
    assert one_step(tagger, TAGS, loss="MeanSquare")[0].scores == "Values"
    assert one_step(tagger, ONE_HOT)[0].scores == "MultiLabelLogits"
    assert one_step(tagger, TAGS, loss=AbsoluteError())[0].scores == "MultiLabelLogits"
    wrapped = one_step(L.PipelineNetwork(layers=[tagger]), X[:, :3], loss=AbsoluteError())[0]
    assert (wrapped.scores, wrapped.layers[0].scores) == ("Values", None)
    assert one_step(network(3).replace(scores="Probabilities"), TAGS)[0].scores == tagger.scores


@pytest.mark.parametrize(("targets", "last"), [(TAGS, SIGMOID), (CLASSES, SOFTMAX)])
def test_a_last_layer_added_after_training_is_not_applied_twice(targets, last):
    trained = one_step(network(3), targets)[0]
    longer = trained.replace(layers=[*trained.layers, last])
    np.testing.assert_allclose(scores(longer), scores(trained), rtol=1e-5)


def test_a_users_own_field_called_scores_is_left_alone():
    class Weighted(lb.Layer):
        scores: lb.Weight = None

        def lower(self, scope, x):
            return x * scope.weight("scores", x.shape[1:], 1.0)

    assert one_step(Weighted(), 2 * X)[0].scores.array == pytest.approx(np.full(4, 1.001))


@pytest.mark.parametrize(
    ("model", "targets", "loss", "message"),
    [
        (network(1), YES, "CrossEntropy", "two classes or more.*BinaryCrossEntropy"),
        (network(1, SIGMOID), YES, "ProbabilityCrossEntropy", "two classes or more"),
        (network(1, SOFTMAX), YES, None, "softmax over one class"),
        (network(1, SOFTMAX.replace(mode="Log")), YES, None, "softmax over one class"),
        (network(3, SOFTMAX), TAGS, None, "gives each sample one class.*sample 0 has 2"),
        (network(3, SIGMOID), CLASSES, "ProbabilityCrossEntropy", "ends in a sigmoid"),
        (network(1), YES * 255, "BinaryCrossEntropy", "from 0 to 1; sample 0 has 255"),
        (network(1, activation="ReLU"), YES, "BinaryCrossEntropy", "lie from 0 to inf"),
        (network(1), YES, "BCEWithLogitsLoss", "did you mean BinaryCrossEntropy"),
    ],
)
def test_what_could_learn_nothing_is_refused(model, targets, loss, message):
    with pytest.raises(lb.LayerbookError, match=message):
        lb.fit(model, X, targets, loss=loss)


@pytest.mark.parametrize("mode", ["CrossEntropy", "ProbabilityCrossEntropy"])
def test_a_cross_entropy_over_one_class_loads_but_does_not_run(mode):
    loss = through("loss.json", L.LossLayer(mode=mode, input_shape=[(1,), (1,)]))
    with pytest.raises(lb.ShapeError, match="two classes or more"):
        loss(X[:, :1], TAGS[:, :1])


@pytest.mark.parametrize("targets", [TAGS * 2 - 1, TAGS + 1, TAGS.astype(np.uint8) * 255])
def test_yes_and_no_in_another_code_are_refused_for_probabilities(targets):
    with pytest.raises(lb.LayerbookError, match="must be 0 and 1; sample"):
        lb.fit(network(3, SIGMOID), X, targets)
    assert lb.fit(network(3), X, targets, epochs=1).scores == "Values"


@pytest.mark.parametrize(
    ("mode", "targets", "expected"),
    [
        ("BinaryCrossEntropy", TAGS, "MultiLabelLogits"),
        ("MeanSquare", X[:, :3], "Values"),
        ("CrossEntropy", ONE_HOT * 0.7 + 0.1, None),
    ],
)
def test_a_users_loss_leaves_no_softmax_on_tags_or_values(mode, targets, expected):
    loss = L.PipelineNetwork(layers=[L.LossLayer(mode=mode)])
    assert lb.fit(network(3), X, targets, loss=loss, epochs=1).scores == expected


def test_labels_outlast_a_sigmoid_that_is_put_after_their_network():
    tagger = network(3).replace(labels=("a", "b", "c"))
    np.save("x.npy", X[:1])
    (row,) = lb.run(model=L.PipelineNetwork(layers=[tagger, SIGMOID]), inputs="x.npy").rows
    assert row.predictions[0].label == "abc"[tagger(X[:1]).argmax()]
