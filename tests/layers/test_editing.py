"""Reaching into a model by path: getting, replacing, cutting, freezing, and inner gradients."""

import numpy as np
import pydantic
import pytest

import layerbook as lb
from layerbook import layers as L

X = np.random.default_rng(0).standard_normal((2, 3, 6, 6))


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def conv(name=None, **fields):
    return L.ConvolutionLayer(name=name, bands=3, window=3, padding=1, **fields)


BLOCK = L.DAGNetwork(
    layers=[conv(), L.DropoutLayer(name="same"), conv("conv"), conv(), L.SumLayer(name="add")],
    links={"same": "input", "add": ["0", "3", "input"]},
    alpha=0.5,
)
MODEL = L.PipelineNetwork(
    input_shape=(3, None, None),
    labels=("a", "b"),
    scores="Logits",
    preprocessing=L.Preprocessing(resize=6),
    layers=[
        conv("stem"),
        L.PipelineNetwork(name="body", layers=[BLOCK, BLOCK]),
        L.ConvolutionLayer(name="wide", bands=4, window=6),
        L.BandReducerLayer(name="pool"),
        L.FullyConnectedLayer(name="fc", outputs=2),
    ],
).initialized()
PATHS = [row.path for row in MODEL.summary((3, 6, 6)).rows]


def trained_layers(model):
    y, backward = model.vjp(X)
    return {key.rpartition(".")[0] for key in backward(y).parameters}


def test_layers_and_weights_are_found_by_path():
    assert MODEL["body.1.conv"] is MODEL.layers[1].layers[1].layers[2] is MODEL[1][-1]["conv"]
    assert MODEL["fc.weight"] is MODEL["fc"].weight
    assert "body.0.add" in MODEL and "fc.bias" in MODEL and "body.2" not in MODEL
    with pytest.raises(KeyError, match=r"did you mean body\.1\.conv"):
        MODEL["body.1.konv"]
    with pytest.raises(lb.LayerbookError, match=r"could be body\.0\.conv, body\.1\.conv"):
        MODEL["conv"]


def test_a_new_head_keeps_the_rest_and_loses_labels_that_no_longer_fit(tmp_path):
    edited = MODEL.with_layers({"fc": L.FullyConnectedLayer(outputs=5)}).initialized()
    assert edited(X).shape == (2, 5) and edited.labels is None and MODEL(X).shape == (2, 2)
    assert edited.layers[:-1] == MODEL.layers[:-1] and "fc.weight" in edited
    lb.save(edited, tmp_path / "model.json")
    tanh = MODEL["body.0.conv"].replace(activation="Tanh", name="other")
    inner = MODEL.with_layers({"body.0.conv": tanh})
    assert inner.labels == MODEL.labels and inner.parameters() == MODEL.parameters()
    assert not np.allclose(inner(X), MODEL(X))
    with pytest.raises(lb.ShapeError, match=r"body\.0\.0\.weight has shape"):
        MODEL.with_layers({"stem": L.ConvolutionLayer(bands=5, window=1)})


@pytest.mark.parametrize("path", PATHS)
def test_a_cut_gives_what_the_layer_gave_and_keeps_its_paths(path):
    cut = lb.from_json(MODEL.cut(path).to_json())
    np.testing.assert_array_equal(cut(X), MODEL.compile(outputs=[path])(X))
    assert cut.parameters().items() <= MODEL.parameters().items()
    assert cut.preprocessing == MODEL.preprocessing
    assert (cut.labels, cut.scores) == ((("a", "b"), "Logits") if path == "fc" else (None, None))


def test_a_cut_drops_branches_and_may_end_before_a_layer():
    assert "body.0.0" not in MODEL.cut("body.0.3")
    assert MODEL.cut(before="fc") == MODEL.cut("pool")
    *_, last = taken = MODEL.cut(before="body.0.add")(X)
    np.testing.assert_allclose(sum(taken) / 2, MODEL.cut("body.0")(X))
    np.testing.assert_array_equal(last, MODEL.cut(before="body.0.0")(X))


def test_a_cut_keeps_a_shared_weight_whose_owner_it_drops():
    tied = {"weight": lb.Shared("c.weight")}
    layers = [conv("a", **tied), conv("b", **tied), conv("c")]
    model = L.PipelineNetwork(layers=layers).initialized(0, (3, 6, 6))
    cut = model.cut("b")
    assert (
        cut.parameters() == {"a.weight": model["c.weight"]} and cut["b.weight"] == cut["a.weight"]
    )
    np.testing.assert_array_equal(cut(X), model.compile(outputs="b")(X))


def test_freezing_and_thawing():
    everything = trained_layers(MODEL)
    assert trained_layers(MODEL.freeze("stem", "body")) == {"wide", "fc"}
    assert trained_layers(MODEL.freeze("*.conv")) == everything - {"body.0.conv", "body.1.conv"}
    thawed = MODEL.freeze().unfreeze("fc", "body.1.conv")
    assert trained_layers(thawed) == {"fc", "body.1.conv"}
    assert thawed.unfreeze() == MODEL == MODEL.freeze("body.0.3").unfreeze("body")
    with pytest.raises(lb.LayerbookError, match="no layer's path matches"):
        MODEL.freeze("head.*")


def test_gradients_at_inner_layers():
    y, backward = MODEL.vjp(X, inner=["body", "body.1.same"])
    found = backward(y)
    np.testing.assert_array_equal(backward.inner["body"], MODEL.cut("body")(X))
    _, rest = L.PipelineNetwork(layers=MODEL.layers[2:]).vjp(backward.inner["body"])
    np.testing.assert_allclose(found.inner["body"], rest(y).inputs[0])
    # A layer that only hands its input on gets none of the gradient of that input's other uses.
    branch = L.PipelineNetwork(layers=MODEL["body.1"].layers[2:4])
    _, rest = branch.vjp(backward.inner["body.1.same"])
    np.testing.assert_allclose(found.inner["body.1.same"], rest(found.inner["body"] / 2).inputs[0])
    np.testing.assert_allclose(found.inputs[0], MODEL.vjp(X)[1](y).inputs[0])


def test_only_what_the_outputs_need_is_run_and_checked():
    small, headless = X[..., :4, :4], MODEL.with_layers({"fc": L.FullyConnectedLayer(outputs=2)})
    np.testing.assert_array_equal(headless.compile(outputs="body")(small), MODEL.cut("body")(small))
    with pytest.raises(lb.ShapeError, match="wide"):
        headless.compile(outputs="pool")(small)
    with pytest.raises(lb.WeightsError, match=r"missing: fc\.weight"):
        headless.compile(outputs="fc")(X)
    ports = [L.Port(name="rows"), L.Port(name="positive")]
    pair = L.DAGNetwork(
        layers=[
            L.EmbeddingLayer(name="table", entries=2, outputs=1),
            L.ActivationLayer(name="relu"),
        ],
        links={"relu": "input"},
        outputs=("table", "relu"),
        signature=L.Signature(outputs=ports),
    ).initialized(0, (1,))
    assert pair.compile(outputs="positive")(np.array([[7.0]])) == 7
    with pytest.raises(lb.LayerbookError, match="ids must be"):
        pair.compile(outputs="rows")(np.array([[7.0]]))


def test_weights_are_read_only_arrays():
    weight = MODEL["fc"].weight
    array = np.array(weight)
    for f in (lambda w: w.T @ w - 2 * w[0], lambda w: abs(w).max(axis=1), np.tanh, np.mean, list):
        np.testing.assert_array_equal(f(weight), f(array), strict=True)
    assert (weight == array).all() and (weight != 0).all() and (weight.ndim, len(weight)) == (2, 2)
    with pytest.raises(ValueError, match="read-only"):
        weight *= 2
    with pytest.raises(ValueError, match="read-only"):
        weight[0] = 0
    with pytest.raises(ValueError, match="read-only"):
        np.add.at(weight, 0, 1)
    assert array[1, 1] in weight and 99 not in weight and int(lb.Tensor(3)) == 3
    assert MODEL.with_parameters({"fc.weight": array}) == MODEL


def test_a_batch_normalisation_refuses_a_weight_of_another_length():
    norm = L.BatchNormalizationLayer().initialized(input_shape=(4,))
    with pytest.raises(lb.ShapeError, match=r"weight has shape \(3,\), but .*\(4\)"):
        norm.replace(weight=np.ones(3))


@pytest.mark.parametrize(
    "give",
    [
        lambda w: MODEL.with_parameters({"fc.weight": w}),
        lambda w: MODEL.replace(input_shape=None).with_parameters({"fc.weight": w}),
        lambda w: L.FullyConnectedLayer(outputs=2).with_parameters({"weight": w}),
        lambda w: L.FullyConnectedLayer(outputs=2, weight=w),
        lambda w: MODEL["fc"].replace(weight=w),
    ],
)
def test_a_wrong_shape_is_refused_when_it_is_given(give):
    with pytest.raises(lb.ShapeError, match=r"weight has shape \(4, 2\), but"):
        give(MODEL["fc.weight"].T)


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: L.ConvolutionLayer(bands=3, kernel_size=3), "did you mean window"),
        (lambda: conv(in_channels=3), "it follows from the input"),
        (lambda: conv(activation="swish"), "here that is SiLU"),
        (lambda: conv().replace(precision="fp16"), "did you mean Half"),
        (lambda: L.PipelineNetwork(layers=[{"class": "Dense"}]), "that is FullyConnectedLayer"),
        (lambda: L.ConvolutionLayer(3, 3), "by name: bands, window"),
        (lambda: L.MaxPool2d, "here that is PoolingLayer with mode Max"),
    ],
)
def test_constructors_give_the_hints_that_files_get(make, hint):
    with pytest.raises((pydantic.ValidationError, TypeError, AttributeError)) as caught:
        make()
    assert str(caught.value).count(hint) == 1
