"""The schema takes what `load` takes, and catches the mistakes that an editor can."""

import json

import pytest
from jsonschema import Draft202012Validator

from layerbook import models
from layerbook.inference import RunConfig
from layerbook.serialization.schema import either_schema
from tests.cases import CASES
from tests.helpers.model_files import saved

POOL = {"class": "PoolingLayer"}


def network(*layers, **fields):
    return {"class": "PipelineNetwork", "layers": list(layers), **fields}


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(either_schema(RunConfig))


def test_it_is_a_valid_schema_that_describes_fields(validator):
    Draft202012Validator.check_schema(validator.schema)
    fields = validator.schema["$defs"]["ConvolutionLayer"]["properties"]
    assert fields["bands"]["description"] == "How many bands the output has."


def test_what_we_write_is_valid(validator, tmp_path, pytestconfig):
    fixtures = pytestconfig.rootpath.glob("tests/fixtures/format*/*.json")
    texts = [path.read_text() for path in (models.files()["resnet18"], saved(tmp_path), *fixtures)]
    for case in CASES:
        texts += [case.layer.to_json(), case.architecture.to_json(defaults=True)]
    for text in texts:
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    "document",
    [
        POOL | {"$schema": "schema.json", "mode": "AVG", "precision": "double"},
        {"class": "ConvolutionLayer", "bands": 1, "window": 1, "activation": "relu"},
        {"class": "DAGNetwork", "inputs": ["x"], "layers": [POOL], "links": {"0": "x"}},
        {"$schema": "schema.json", "model": "m.json", "inputs": ["a"], "preprocessing": {}},
    ],
)
def test_what_people_write_is_valid(validator, document):
    validator.validate(document)


@pytest.mark.parametrize(
    ("document", "place"),
    [
        (network(POOL, POOL | {"strids": 2}), "$.layers[1]"),
        (network(POOL | {"mode": "Mean"}), "$.layers[0].mode"),
        (network({"class": "Pooling"}), "$.layers[0].class"),
        (network(POOL | {"format": 1}), "$.layers[0]"),
        (network(network(labels="names.txt")), "$.layers[0].labels"),
        (network(weights={"file": "w.safetensors"}), "$.weights"),
        (POOL | {"stride": True}, "$.stride"),
        (POOL | {"format": 2}, "$.format"),
        ({"model": "resnet18", "inputs": ["a"], "top_k": 0}, "$.top_k"),
    ],
)
def test_a_mistake_is_one_error_in_its_own_place(validator, document, place):
    assert [error.json_path for error in validator.iter_errors(document)] == [place]
