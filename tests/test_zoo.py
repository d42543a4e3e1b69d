"""The zoo's files, and weights that come from the hub."""

import json
import shutil
import socket

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image

import layerbook as lb
from layerbook import models
from tests.model_files import edit, model, refusal, saved, weights_of


def from_hub(name):
    try:
        return lb.load(name)
    except lb.WeightsError as error:
        if "could not be downloaded" in str(error):
            pytest.skip("needs the Hugging Face hub")
        raise


def prepared(photo, steps):
    """A landscape photo as timm prepares it."""
    image = Image.open(photo).convert("RGB")
    width = int(steps.resize * image.width / image.height)
    image = image.resize((width, steps.resize), Image.Resampling[steps.filter.upper()])
    left, top = (round((n - steps.crop) / 2) for n in image.size)
    pixels = np.array(image)[top : top + steps.crop, left : left + steps.crop] / steps.divisor
    return np.float32((pixels - steps.mean) / steps.std).transpose(2, 0, 1)[None]


@pytest.fixture(scope="module", params=[name for name in models.files() if name != "digits"])
def known(request, shared):
    """A zoo model, its input for the reference photo, and what timm gives."""
    network = from_hub(request.param)
    x = prepared(shared / "images/reference.png", network.preprocessing)
    return network, x, json.loads((shared / "zoo/expected.json").read_text())[request.param]


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected["logits"]) / np.linalg.norm(expected["logits"])


def test_each_export_gives_timms_answer_in_onnx_runtime(known, tmp_path):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    network, x, expected = known
    session = runtime.InferenceSession(path := saved(tmp_path, network, "model.onnx"))
    path.unlink()
    (logits,) = session.run(None, {session.get_inputs()[0].name: x})
    assert relative_error(logits[0], expected) < 1e-4


def test_each_model_gives_timms_answer(known):
    network, x, expected = known
    (logits,) = network.compile("reference")(x)
    assert relative_error(logits, expected) < 1e-4
    best = [network.labels[i] for i in np.argsort(-logits)[:5]]
    assert best == [row["label"] for row in expected["top5"]]
    assert (network.licence.lower(), network.scores) == (expected["licence"], "Logits")
    assert network.output_shape((2, 3, 256, 331)) == (2, 1000)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def test_a_model_is_downloaded_once_and_then_works_offline(cache, request):
    first = from_hub("mobilenetv3-small")
    assert list(cache.glob("*/snapshots/*/model.safetensors"))
    request.getfixturevalue("offline")
    assert lb.load("mobilenetv3-small") == first


def test_with_no_network_and_no_cache_the_message_says_what_to_do(cache, offline, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = refusal("resnet18", lb.WeightsError)
    assert "timm/resnet18.a1_in1k" in message
    assert "connect to the network" in message
    assert str(cache) in message


@pytest.fixture
def published(tmp_path, cache):
    """A model whose weights are in the hub cache, and their file there."""
    path = saved(tmp_path)
    blob = cache / "models--owner--name/blobs" / json.loads(path.read_text())["weights"]["sha256"]
    blob.parent.mkdir(parents=True)
    weights_of(path).rename(blob)
    edit(path, lambda it: it["weights"].update(repository="owner/name", file="w.safetensors"))
    return path, blob


def test_cached_weights_are_checked_on_every_load(published, offline):
    path, blob = published
    assert lb.load(path) == model()
    blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    message = refusal(path, lb.WeightsError)
    assert "fails its checksum" in message
    assert f"delete {blob}" in message


def test_a_cache_without_links_works_offline(published, offline):
    path, blob = published
    repository, commit = blob.parents[1], "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    blob.rename(repository / "snapshots" / commit / "w.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert lb.load(path) == model()


def test_a_document_with_a_mistake_starts_no_download(published, offline):
    path, blob = published
    shutil.rmtree(blob.parents[1])
    assert "alhpa" in refusal(edit(path, lambda it: it.update(alhpa=2)), lb.FormatError)


def test_a_model_in_a_downloaded_snapshot_loads_through_its_links(tmp_path, cache):
    (blobs := cache / "models--owner--name/blobs").mkdir(parents=True)
    (snapshot := blobs.parent / "snapshots/commit").mkdir(parents=True)
    path = saved(tmp_path)
    for number, file in enumerate([weights_of(path), path]):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert lb.load(snapshot / "model.json") == model()
