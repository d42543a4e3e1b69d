"""`quantize` on tiny models. checks/test_quantize.py has the zoo."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.quantizing.rounding import Moments, in_int8

DIGITS = Path(lb.__file__).parent / "models/samples"


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(name, outputs=32, **fields):
    return L.FullyConnectedLayer(name=name, outputs=outputs, **fields)


def network(*layers, **fields):
    return L.PipelineNetwork(layers=layers, **{"input_shape": (32,)} | fields).initialized()


def classifier(*ending, **fields):
    hidden = dense("a", 64, activation="ReLU"), dense("b", 64, activation="ReLU")
    return network(*hidden, dense("c", 10), *ending, **fields)


def distance(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def agreement(model, small, x, device=None):
    return np.mean(model(x).argmax(1) == small.compile(device)(x).argmax(1))


@pytest.fixture(scope="module")
def quantized():
    model = network(dense("a", activation="ReLU"), dense("b", 8), dense("c", 40), scores="Values")
    return model, *lb.quantize(model, normal(40, 32), device="reference", report=True)


def test_weights_are_stored_as_their_precisions_imply(quantized):
    model, small, report = quantized
    assert report.precisions == {"a": "Int8", "b": "Int8", "c": "Half"}
    weights = small.parameters()
    assert [weights[f"{name}.weight"].dtype for name in "abc"] == ["int8", "int8", "float16"]
    assert (np.abs(weights["a.weight"].array).max(1) == 127).all()
    assert report.size == sum(t.array.nbytes for t in weights.values()) < report.original_size / 2
    x = normal(200, 32, seed=1)
    assert small(x).dtype == np.float32 and report.agreement is None
    assert distance(small(x), model(x)) == pytest.approx(report.error, rel=0.3)


def test_the_file_runs_on_every_device_and_exports(quantized, tmp_path, opencl, command):
    model, small, _ = quantized
    x, path = normal(50, 32, seed=1), tmp_path / "small.json"
    lb.save(small, path), lb.save(small, tmp_path / "small.onnx")
    assert lb.load(path) == small
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    answers = [lb.load(path).compile(device)(x) for device in ("cpu", "opencl")]
    for y in *answers, session.run(None, {"input": x})[0], lb.load(tmp_path / "small.onnx")(x):
        assert y.dtype == np.float32 and distance(y, model(x)) < 0.03
    lb.save(model, tmp_path / "model.json")
    assert "Int8" in command("show", path)[1]
    assert "written in floats" in command("convert", path, tmp_path / "again.onnx")[2]
    assert "Int8" in command("diff", tmp_path / "model.json", path)[1]


@pytest.mark.parametrize("ending", [(), (L.SoftmaxLayer(),)], ids=["logits", "probabilities"])
@pytest.mark.parametrize("easy", [False, True])
@pytest.mark.parametrize("asked", [0.97, 0.995])
def test_agreement_holds_on_unseen_inputs_from_few_samples(ending, easy, asked):
    model, x = classifier(*ending, scores=None if ending else "Logits"), normal(5000, 32, seed=1)
    samples = normal(40, 32)
    if easy:
        samples = samples[np.argsort(np.diff(np.sort(model(samples)))[:, -1])[20:]]
    small, report = lb.quantize(model, samples[:12], agreement=asked, report=True)
    assert min(agreement(model, small, x, "cpu"), report.expected_agreement) >= asked
    assert small.precision == "Half"


def test_a_sensitive_layer_is_left_in_half():
    # One large input, which the first layer ignores, takes up all the steps of its inputs.
    model, x = classifier(scores="Logits"), normal(2000, 32)
    weight = np.array(model.parameters()["a.weight"])
    x[:, 0], weight[:, 0] = 500, 0
    model = model.with_parameters({"a.weight": weight})
    small, report = lb.quantize(model, x[:64], agreement=0.9, report=True)
    assert report.precisions == {"a": "Half", "b": "Int8", "c": "Int8"}
    assert agreement(model, small, x[64:], "cpu") > 0.9


def test_samples_that_show_nothing_leave_every_layer_in_half():
    _, report = lb.quantize(classifier(scores="Logits"), np.zeros((9, 32)), report=True)
    assert {*report.precisions.values()} == {"Half"}


def test_what_half_cannot_promise_stays_as_it_is(caplog):
    model = classifier(scores="Values")
    assert lb.quantize(model, normal(8, 32), error=1e-6) is model
    assert "even Half" in caplog.text


def test_what_float16_cannot_hold_stays_in_float():
    model = network(dense("a"), dense("b"), dense("c"), dense("d"), scores="Values")
    weights = {key: np.array(model.parameters()[key]) for key in ("a.weight", "b.weight")}
    model = model.with_parameters(
        {"a.weight": weights["a.weight"] * 1e6, "b.weight": weights["b.weight"] * 1e-6}
    )
    small, report = lb.quantize(model, x := normal(16, 32), report=True)
    assert [*report.precisions.values()] == ["Float", "Float", "Int8", "Int8"]
    assert distance(small(x), model(x)) < 0.03


def test_stated_precisions_sharing_and_keys_survive():
    model = network(
        dense("kept", precision="Float"),
        dense("owner"),
        dense("tied", weight=lb.Shared("owner.weight")),
        dense("twice", transposed=True, frozen=True, weight_keys={"weight": "kernel"}),
        L.SharedLayer(layer="twice"),
        scores="Values",
        precision="Float",
    )
    small, report = lb.quantize(model, x := normal(16, 32), report=True)
    assert [*report.precisions.values()] == ["Float", "Half", "Half", "Int8"]
    assert {*small.parameters()} - {*model.parameters()} == {"twice.weight_scale"}
    assert distance(lb.from_json(small.to_json())(x), model(x)) < 0.03
    with pytest.raises(lb.LayerbookError, match="already quantised"):
        lb.quantize(small, x)


def test_attention_with_named_inputs_of_several_lengths():
    ports = [{"name": name, "dtype": "int64", "shape": ["N", "T"]} for name in ("ids", "mask")]
    model = L.DAGNetwork(
        signature={"inputs": ports},
        layers=[
            L.EmbeddingLayer(name="table", entries=50, outputs=32),
            L.AttentionLayer(name="attend", heads=2, mask="Keys", qkv=96, output=32),
        ],
        links={"table": "ids", "attend": ["table", "mask"]},
    ).initialized()
    ids = np.random.default_rng(0).integers(50, size=(6, 9))
    batches = [{"ids": ids[:, :n], "mask": np.ones((6, n), int)} for n in (5, 9)]
    small, report = lb.quantize(model, batches, error=0.05, report=True)
    assert report.precisions == {"table": "Half", "attend.qkv": "Int8", "attend.output": "Int8"}
    assert small.parameters()["table.weight"].dtype == np.float16
    assert small.signature == model.signature
    assert distance(small(batches[1]), model(batches[1])) < 0.05
    arrays = tuple(batches[1].values())
    assert lb.quantize(model, arrays) == lb.quantize(model, *arrays)


def test_several_outputs_with_an_integer_among_them():
    model = L.DAGNetwork(
        layers=[dense("hidden"), dense("scores", 5), L.ArgMaxLayer(name="best", axis=1)],
        outputs=["best", "hidden"],
        input_shape=(32,),
    ).initialized()
    small, x = lb.quantize(model, normal(32, 32)), normal(3000, 32, seed=1)
    y, expected = small.compile("cpu")(x), model(x)
    assert y["best"].dtype == np.int64 and np.mean(y["best"] == expected["best"]) >= 0.97
    assert 0 < distance(y["hidden"], expected["hidden"]) < 0.03


@pytest.mark.parametrize(
    "fields", [{"stride": 2, "padding": 1}, {"mode": "Convolution", "groups": 2, "dilation": 2}]
)
def test_rounding_with_samples_beats_rounding_to_nearest(fields):
    model = L.ConvolutionLayer(bands=8, window=3, input_shape=(32, 12, 12), **fields).initialized()
    x = normal(40, 32, 12, 12).cumsum(2).cumsum(3) + 9 * normal(40, 1, 12, 12, seed=1)
    small, y = lb.quantize(model, x[:32]), model(x[32:])
    nearest = model.compile(precision="Int8")(x[32:])
    assert small.precision == "Int8" and distance(small(x[32:]), y) < 0.8 * distance(nearest, y)


def test_rounding_keeps_each_largest_weight_and_every_row_of_zeros():
    weight, moments = normal(6, 600), Moments()
    weight[2] = 0
    moments.add(normal(50, 1, 600) + 3)
    whole, scales = in_int8(weight, 1, moments)
    assert np.abs(whole).max(1).tolist() == [127, 127, 0, 127, 127, 127]
    assert distance(whole * scales[:, None], weight) < 0.02


def test_the_command_reads_files_as_a_job_does(command, tmp_path, caplog):
    (tmp_path / "broken.png").write_text("no image")
    arguments = "quantize", "digits", DIGITS, tmp_path / "broken.png", "-o", tmp_path / "small.json"
    status, output, _ = command(*arguments, "--layers")
    assert status == 0 and "broken.png: passed over" in caplog.text
    assert all(word in output for word in ("agreement", "speed", "size", "conv2"))
    assert lb.load(tmp_path / "small.json").predict(DIGITS / "seven.png")[0].label == "7"
    assert "--overwrite" in command(*arguments)[2]
    assert command("run", "digits", DIGITS, "--precision", "int8")[0] == 0
    assert "only a .json" in command("quantize", "digits", DIGITS, "-o", tmp_path / "a.onnx")[2]


def test_the_command_reads_the_columns_that_are_named(command, tmp_path):
    model, table = network(dense("a"), input_shape=(2,), scores="Values"), tmp_path / "in.csv"
    lb.save(model, path := tmp_path / "model.json")
    table.write_text("name;a;b\nx;1,5;2\ny;3;-4\n")
    columns = "--column", "a", "--column", "b"
    status, output, _ = command("quantize", path, table, *columns, "-o", tmp_path / "small.json")
    assert status == 0 and "so few samples" in output


def test_samples_of_a_model_that_states_no_preprocessing_get_a_warning(caplog):
    lb.quantize(lb.load("digits").replace(preprocessing=None), DIGITS)
    assert "states no preprocessing" in caplog.text


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "needs samples"),
        (normal(0, 32), {}, "needs samples"),
        (normal(4, 31), {}, "31"),
        (normal(4, 32) * np.nan, {}, "NaN in Float for sample 0"),
        ("nowhere", {}, "no file or folder"),
        (normal(4, 32), {"agreement": 97}, "at most 1, got 97"),
        (normal(4, 32), {"error": 0}, "above 0"),
        (normal(4, 32), {"agreement": 0.99}, "gives values"),
        (normal(4, 32), {"colum": "a"}, "did you mean column"),
        (normal(4, 32), {"column": "a"}, "these samples are arrays"),
    ],
)
def test_bad_arguments_are_refused(quantized, samples, options, message):
    with pytest.raises(lb.LayerbookError, match=message):
        lb.quantize(quantized[0], samples, **options)


def test_fit_needs_int8_layers_to_be_frozen(quantized):
    small, x, y = quantized[1], normal(16, 32), normal(16, 40)
    with pytest.raises(lb.WeightsError, match=r"stored as int8.*a\.weight"):
        lb.fit(small, x, y)
    frozen = [layer.replace(frozen=layer.precision == "Int8") for layer in small.layers]
    trained = lb.fit(small.replace(layers=frozen), x, y, learning_rate=0.01)
    assert distance(trained(x), y) < distance(small(x), y)


def test_scales_cannot_be_parted_from_their_integers(quantized):
    model, small, _ = quantized
    with pytest.raises(lb.WeightsError, match="whole numbers that fit int8"):
        small.with_parameters(model.parameters())(normal(1, 32))
    sharing = small.layers[0], dense("tied", weight=lb.Shared("a.weight"))
    with pytest.raises(lb.LayerbookError, match="same weight_scale"):
        L.PipelineNetwork(layers=sharing)(normal(1, 32))


def test_a_dead_unit_is_stored_as_zeros():
    weight = normal(32, 32)
    weight[3] *= 1e-7
    small = lb.quantize(network(dense("a", weight=weight), scores="Values"), np.zeros((8, 32), "f"))
    expected = weight.astype(np.float16)
    expected[3] = 0
    np.testing.assert_array_equal(small.parameters()["a.weight"], expected)
