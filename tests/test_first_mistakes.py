"""The mistakes that a newcomer makes, each of which is answered with what to write."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job
from layerbook.layers import other_names
from layerbook.layers.base import REGISTRY
from layerbook.layers.fields import choices
from tests.helpers.model_files import architecture, saved

CONV = {"class": "ConvolutionLayer", "bands": 4, "window": 3}
SAMPLES = Path(lb.__file__).parent / "models/samples"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def refusal(text):
    with pytest.raises(lb.FormatError) as caught:
        lb.from_json(text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        ({"class": "Conv2d"}, "Conv2d; here that is ConvolutionLayer"),
        ({"class": "nn.Conv1d"}, "here that is ConvolutionLayer"),
        ({"class": "Conv2DTranspose"}, "here that is TransposedConvolutionLayer"),
        ({"class": "Linear"}, "here that is FullyConnectedLayer"),
        ({"class": "MaxPooling2D"}, "here that is PoolingLayer with mode Max"),
        ({"class": "LeakyReLU"}, "here that is ActivationLayer with mode LeakyReLU"),
        ({"class": "Conv3d"}, "unknown layer class Conv3d"),
        (CONV | {"kernel_size": 3}, "did you mean window?"),
        (CONV | {"filters": 3}, "did you mean bands?"),
        (CONV | {"units": 3}, "units: unknown field"),
        (CONV | {"in_channels": 3}, "it follows from the input"),
        (CONV | {"trainable": False}, "frozen, its opposite"),
        (CONV | {"precision": "fp16"}, "did you mean Half?"),
        (CONV | {"activation": "swish"}, "here that is SiLU"),
        (CONV | {"activation": "softmax"}, "a SoftmaxLayer after this layer"),
        ({"class": "PoolingLayer", "ceil_mode": True}, "did you mean ceil?"),
        ({"class": "PoolingLayer", "mode": "mean"}, "did you mean Avg?"),
        ({"class": "DropoutLayer", "p": 0.5}, "did you mean ratio?"),
    ],
)
def test_other_libraries_names_are_translated(layer, advice):
    assert refusal(json.dumps({"class": "PipelineNetwork", "layers": [layer]})).endswith(advice)


def test_translations_name_what_exists():
    for advice in other_names._LAYERS:
        name, mode = re.match(r"(\w+)(?: with mode (\w+))?", advice).groups()
        assert mode in (None, *choices(REGISTRY[name], "mode"))
    fields = {field for layer in REGISTRY.values() for field in layer.model_fields}
    assert fields >= set(other_names._FIELDS)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('{"input_shape": [3, None]}', "column 21: not valid JSON: Python's None"),
        ('{"bias": False}', "null, true and false"),
        ('{"window": (3, 3)}', "square brackets"),
        ('{"alpha": .5}', "as in 0.5"),
        ('{class: "SumLayer"}', "double quotes"),
        ('{"mode": Max}', "double quotes"),
        (r'{"output": "C:\Users\out.csv"}', "a backslash in text is written twice"),
        ("```json\n{}\n```", "backticks"),
        ("model.json", "starts with 'model.json'"),
    ],
)
def test_what_is_nearly_json(text, advice):
    assert advice in refusal(text)


@pytest.mark.parametrize("name", ["init", "convert"])
def test_another_model_is_not_overwritten_unasked(command, tmp_path, name):
    saved(tmp_path, architecture())
    saved(tmp_path, trained := architecture().initialized(seed=7), "trained.json")
    error = "error: trained.json exists; use --overwrite to replace it\n"
    assert command(name, "model.json", "trained.json") == (2, "", error)
    assert lb.load("trained.json") == trained
    assert command(name, "model.json", "trained.json", "--overwrite")[0] == 0
    assert lb.load("trained.json") != trained
    assert command(name, "model.json", "./model.json")[0] == 0


@pytest.mark.parametrize("shape", ["224,224,3", "1,224,224"])
def test_show_refuses_a_shape_that_a_zoo_models_weights_do_not_fit(command, shape):
    status, output, errors = command("show", "resnet18", "--input-shape", shape)
    assert (status, output, "needs an input of shape (batch, 3," in errors) == (2, "", True)
    assert "11,689,512 parameters" in command("show", "resnet18", "--input-shape", "3,64,any")[1]


@pytest.mark.parametrize(
    ("shape", "noted"), [((28, 28, 3), True), ((3, 28, 28), False), ((64, 3, 3), False)]
)
def test_check_notices_bands_last(command, shape, noted):
    layers = [L.ConvolutionLayer(bands=4, window=3)]
    lb.save(L.PipelineNetwork(input_shape=shape, layers=layers), "model.json")
    status, output, _ = command("check", "model.json")
    assert (status, "seems to end in bands" in output) == (0, noted)


def activation(mode, **fields):
    return {"class": "ActivationLayer", "mode": mode, **fields}


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        (activation("LeakyReLU", alpha=0.2), "alpha of LeakyReLU, set slope"),
        (activation("ReLU", alpha=0.2), "set mode LeakyReLU and slope"),
        (activation("ReLU", alpha=0.5), None),
        (activation("elu", alpha=0.5), "alpha of ELU, set scale"),
        (activation("HardSigmoid", alpha=0.2, offset=0.5), "alpha of HardSigmoid, set slope"),
        ({"class": "LocalResponseNormalizationLayer", "alpha": 1e-4}, "set scale"),
        (CONV | {"activation": "LeakyReLU", "alpha": 0.1}, "set slope in an ActivationLayer"),
        (CONV | {"activation": activation("ELU"), "alpha": 0.1}, "set scale in an ActivationLayer"),
        (CONV | {"activation": activation("LeakyReLU", alpha=0.1)}, "0.activation by 0.1"),
        (activation("LeakyReLU", alpha=1.4, slope=0.01), None),
        ({"class": "LocalResponseNormalizationLayer", "alpha": 2.0, "scale": 1e-4}, None),
        (activation("LeakyReLU"), None),
        (CONV | {"activation": "ReLU", "alpha": 0.1}, None),
        (CONV | {"alpha": 0.1}, None),
    ],
)
def test_check_notices_an_alpha_that_was_meant_as_a_slope(command, layer, advice):
    Path("model.json").write_text(json.dumps({"class": "PipelineNetwork", "layers": [layer]}))
    status, output, _ = command("check", "model.json")
    assert status == 0 and (advice in output if advice else "alpha" not in output)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([SAMPLES / "seven.png", "digits"], "the model comes first"),
        ([SAMPLES], "the model comes first"),
        (["digits", SAMPLES, "out.csv"], "use -o out.csv"),
    ],
)
def test_arguments_in_the_wrong_place(command, arguments, advice):
    status, _, errors = command("run", *arguments)
    assert (status, advice in errors) == (2, True)


def test_a_table_that_the_shell_lists_among_images_costs_only_its_row(command):
    Path("notes.csv").write_text("name")
    assert "1 result, 1 error" in command("run", "digits", SAMPLES / "seven.png", "notes.csv")[2]


def test_an_interrupted_job_says_how_to_finish_it(command, monkeypatch):
    def one_batch(job, batches=Job.batches):
        yield next(batches(job))
        raise KeyboardInterrupt

    arguments = "run", "digits", *[SAMPLES / "seven.png"] * 3, "-o", "out.csv", "--batch-size", 2
    with monkeypatch.context() as patch:
        patch.setattr(Job, "batches", one_batch)
        assert "stopped after 2 rows; use --resume to finish out.csv" in command(*arguments)[2]
    assert "3 results, 2 rows kept from before" in command(*arguments, "--resume")[2]


def test_help_has_its_short_flag(command):
    assert command("run", "-h") == command("run", "--help")


def test_run_is_imported_on_first_use():
    code = "import sys, layerbook as lb; assert 'PIL' not in sys.modules; print(lb.run.__module__)"
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found == "layerbook.inference.job\n"
    assert not hasattr(lb, "walk")
