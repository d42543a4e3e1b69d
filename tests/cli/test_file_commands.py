"""`layerbook check`, `init`, `convert`, `schema`, `zoo` and `diff`."""

import importlib.metadata
import importlib.util
import io
import json
import sys

import numpy as np
import pytest
from huggingface_hub import constants
from jsonschema import Draft202012Validator

import layerbook as lb
from layerbook import layers
from layerbook.cli import convert
from layerbook.serialization.differences import differences
from tests.helpers.model_files import architecture, edit, model, names, saved, weights_of


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")  # the engines have tests of their own


def test_check_goes_through_every_file_and_keeps_names_as_text(command, tmp_path):
    saved(tmp_path, name="good.json")
    saved(tmp_path, architecture(), "empty.json")
    edit(saved(tmp_path, name="bad.json"), lambda it: it.update({"alhpa": 1, "\x1b[2J": 0}))
    status, output, errors = command("check", "bad.json", "good.json", "empty.json")
    assert status == 1
    assert output.splitlines() == [
        "good.json: ok, 3 layers and 2,147 weights",
        "empty.json: ok, 3 layers and 0 weights; "
        "still to be initialized: conv1.weight, conv1.bias, conv2.weight and 2 more",
    ]
    assert errors.splitlines() == [
        "bad.json: alhpa: unknown field; did you mean alpha?",
        "bad.json: \\x1b[2J: unknown field",
    ]
    assert command("check", "good.json")[0] == 0
    assert command("check", "bad.json", "absent.json")[0] == 2


def test_check_counts_labels(command, tmp_path):
    edit(saved(tmp_path), lambda it: it.update(labels=["cat", "dog"]))
    errors = "model.json: the model has 2 labels for 3 outputs\n"
    assert command("check", "model.json") == (2, "", errors)


def test_check_finds_weights_that_are_not_numbers(command, tmp_path):
    (tmp_path / "model.json").write_text('{"class": "BiasLayer", "bias": [1, NaN]}')
    errors = "model.json: these weights hold NaN or infinity: bias\n"
    assert command("check", "model.json") == (2, "", errors)


def test_check_reports_mistakes_of_different_kinds_together(command, tmp_path):
    weights_of(edit(saved(tmp_path), lambda it: it.update(alhpa=1))).unlink()
    field, weights = command("check", "model.json")[2].splitlines()
    assert "did you mean alpha?" in field and "safetensors is missing" in weights
    (tmp_path / "model.json").write_text(
        '{"class": "PipelineNetwork", "input_shape": [2], "labels": ["cat"],'
        ' "layers": [{"class": "BiasLayer", "bias": [1, NaN]}]}'
    )
    labels, weights = command("check", "model.json")[2].splitlines()
    assert "1 labels for 2 outputs" in labels and "NaN or infinity: 0.bias" in weights


def test_a_name_that_the_terminal_cannot_show_is_spelled_out(command, tmp_path, monkeypatch):
    saved(tmp_path, name="café.json")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert command("check", "café.json")[0] == 0
    terminal.flush()
    assert terminal.buffer.getvalue().startswith(b"caf\\xe9.json: ok")


def test_check_takes_a_run_config_and_leaves_its_output_alone(command, tmp_path):
    saved(tmp_path)
    np.save("x.npy", np.zeros((3, 8, 8), np.float32))
    config, output = tmp_path / "run.json", tmp_path / "out.csv"
    config.write_text(json.dumps({"model": "model.json", "inputs": "x.npy", "output": "out.csv"}))
    output.write_text("earlier results")
    assert command("check", "run.json") == (0, "run.json: ok, a run of model.json on 1 input\n", "")
    assert output.read_text() == "earlier results"
    edit(config, lambda it: it.update(topk=1, batch_size="2"))
    status, _, errors = command("check", "run.json")
    assert (status, len(errors.splitlines())) == (2, 2)
    assert "run.json: topk: unknown field; did you mean top_k?" in errors.splitlines()


@pytest.mark.parametrize("shape", ["3,8,8", "3x8x8", "[3, 8, 8]"])
def test_init_gives_the_seeds_weights(command, tmp_path, shape):
    saved(tmp_path, architecture().replace(input_shape=None))
    assert command("init", "model.json", "new.json", "--seed", 4, "--input-shape", shape)[0] == 0
    assert lb.load("new.json") == model(4)


@pytest.mark.parametrize("shape", [[], ["--input-shape", "3,0,8"], ["--input-shape", "3,8.5,8"]])
def test_init_asks_for_the_input_shape_that_it_needs(command, tmp_path, shape):
    saved(tmp_path, architecture().replace(input_shape=None))
    status, _, errors = command("init", "model.json", "new.json", *shape)
    assert (status, names(tmp_path)) == (2, ["model.json"])
    assert "--input-shape" in errors


def test_convert_takes_a_shape_for_each_input(command, tmp_path):
    saved(tmp_path, layers.SumLayer())
    shapes = "--input-shape", "3,any", "--input-shape", "3,1"
    status, output, _ = command("convert", "model.json", "new.json", *shapes, "--compare")
    assert (status, lb.load("new.json").input_shape) == (0, ((3, None), (3, 1)))
    assert "by 0 of the largest output" in output


@pytest.mark.parametrize("runtime", ["ONNX Runtime", "layerbook"])
def test_convert_to_onnx_and_back(command, tmp_path, monkeypatch, runtime):
    pytest.importorskip("onnx")
    if runtime == "layerbook":
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    else:
        pytest.importorskip("onnxruntime")
    saved(tmp_path, model().replace(input_shape=None))
    status, _, errors = command("convert", "model.json", "model.onnx")
    assert (status, "--input-shape 3,224,224" in errors) == (2, True)
    for step in ["model.json", "model.onnx", "--input-shape", "3,8,8"], ["model.onnx", "new.json"]:
        status, output, errors = command("convert", *step, "--compare")
        assert ("install onnxruntime" in errors) == (runtime == "layerbook")
        assert (status, f"model.onnx in {runtime}" in output) == (0, True)
    x = np.random.default_rng(0).normal(size=(5, 3, 8, 8)).astype(np.float32)
    np.testing.assert_allclose(lb.load("new.json")(x), model()(x), atol=1e-5)


@pytest.mark.parametrize("name", ["init", "convert"])
def test_the_output_may_be_named_with_a_flag(command, tmp_path, name):
    saved(tmp_path)
    assert command(name, "model.json", "-o", "new.json")[0] == 0
    assert lb.load("new.json") == model()
    for rest in [], ["one.json", "-o", "other.json"]:
        status, _, errors = command(name, "model.json", *rest)
        assert (status, "name one file to write" in errors) == (2, True)


def test_convert_needs_no_input_shape_that_the_layers_tell(command, tmp_path):
    pytest.importorskip("onnx")
    saved(tmp_path, layers.BandReducerLayer(mode="Avg"))
    assert command("convert", "model.json", "model.onnx")[0] == 0
    assert lb.load("model.onnx").input_shape == (None, None, None)


def test_version(command):
    assert command("--version")[:2] == (0, f"layerbook {importlib.metadata.version('layerbook')}\n")


def test_convert_fails_when_the_outputs_differ(command, tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr(convert, "save", lambda it, path: lb.save(it.replace(alpha=1.01), path))
    status, output, errors = command("convert", "model.json", "new.json", "--compare")
    assert (status, "by 0.01 of" in output, "tolerance" in errors) == (1, True, True)


@pytest.mark.parametrize(
    ("actual", "expected", "gap"),
    [
        ([np.nan, np.inf, 3], [np.nan, np.inf, 4], 0.25),
        ([np.nan, 1], [1, 1], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([1], [1, 1], np.inf),
        ([1], [0], np.inf),
        ([0], [0], 0),
    ],
)
def test_the_measure_of_difference_misses_nothing(actual, expected, gap):
    assert convert.difference([np.float32(actual)], [np.float32(expected)]) == gap


@pytest.mark.parametrize("kind", [[], ["model"], ["run"]])
def test_schema_covers_models_and_run_configs(command, kind):
    status, output, _ = command("schema", *kind)
    validator = Draft202012Validator(json.loads(output))
    assert status == 0
    assert validator.is_valid({"class": "PoolingLayer"}) == (kind != ["run"])
    assert validator.is_valid({"model": "resnet18", "inputs": "."}) == (kind != ["model"])


def test_zoo_lists_sizes_licences_and_sources(command, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    status, output, _ = command("zoo")
    rows = {line.split()[0]: line.split() for line in output.splitlines()[1:]}
    assert (status, len(rows)) == (0, 13)
    assert rows["digits"][:5] == ["digits", "78", "kB", "yes", "CC-BY-4.0"]
    assert rows["minilm"][:5] == ["minilm", "91", "MB", "no", "Apache-2.0"]
    source = "https://huggingface.co/timm/vgg16.tv_in1k"
    assert rows["vgg16"] == ["vgg16", "553", "MB", "no", "BSD-3-Clause", "Classify", source]


def test_diff_names_layers_fields_and_weights(command, tmp_path):
    conv1, _, fc = model().replace(input_shape=None).layers
    old = layers.PipelineNetwork(layers=[conv1, layers.PoolingLayer(name="pool"), fc])
    changed = [
        conv1.replace(stride=(1, 2), bias=False),
        fc.replace(bias=fc.bias.array + np.float32([0, 0.5, -0.25])),
        layers.SoftmaxLayer(),
    ]
    saved(tmp_path, old, "old.json")
    saved(tmp_path, old.replace(layers=changed, licence="MIT"), "new.json")
    status, output, _ = command("diff", "old.json", "new.json")
    assert status == 1
    assert output.splitlines() == [
        '~ licence: none -> "MIT"',
        "- pool (PoolingLayer)",
        "~ conv1.stride: 1 -> [1, 2]",
        "~ conv1.bias: float32[8] -> false",
        "~ fc.bias: 2 of 3 values differ, by up to 0.5",
        "+ 2 (SoftmaxLayer)",
    ]
    assert command("diff", "old.json", "old.json") == (0, "the models are the same\n", "")


def row(*parts, **fields):
    return layers.DAGNetwork(layers=parts, **fields)


RELU, POOL = layers.ActivationLayer(), layers.PoolingLayer()
A, B = RELU.replace(name="a"), POOL.replace(name="b")
LABELS = [f"class {i}" for i in range(50)]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (row(RELU, POOL), row(layers.SumLayer(), RELU, POOL), "+ 0 (SumLayer)"),
        (row(RELU, POOL), row(RELU, POOL.replace(window=3)), "~ 1.window: 2 -> 3"),
        (row(A, B), row(B, A), "~ layers: in another order"),
        (row(A, B), row(A, B, links={"b": "input"}), '~ links.b: none -> ["input"]'),
        (row(), row(A), "+ a (ActivationLayer)"),
        (POOL, layers.BandReducerLayer(), "~ class: PoolingLayer -> BandReducerLayer"),
        (
            row(labels=LABELS),
            row(labels=[*LABELS[:48], "x", "y"]),
            '~ labels[48]: "class 48" -> "x" (and 1 more)',
        ),
        (
            row(preprocessing={"crop": 8}),
            row(preprocessing={"crop": 9}),
            "~ preprocessing.crop: 8 -> 9",
        ),
        (
            layers.BiasLayer(bias=np.float32([1])),
            layers.BiasLayer(bias=np.float16([1])),
            "~ bias: float32 -> float16",
        ),
    ],
)
def test_one_change_is_one_line(old, new, line):
    assert differences(old, new) == [line]
