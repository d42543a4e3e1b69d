"""The zoo's files, and weights that come from the hub."""

import errno
import json
import shutil
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import layerbook as lb
from layerbook.serialization import hub
from tests.helpers.model_files import edit, model, refusal, saved, weights_of
from tests.helpers.sweeps import thorough
from tests.helpers.zoo import from_hub, prepared, relative_error

TIMMS = "efficientnet-b0", "mobilenetv2", "mobilenetv3-small", "resnet18", "resnet50", "vgg16"
A_FINE_FILM = -0.04685, 0.002101, -0.008631, -0.024747  # how its embedding starts


@pytest.fixture(scope="module", params=[thorough(x) if x == "vgg16" else x for x in TIMMS])
def known(request, shared):
    """A zoo model, its input for the reference photo, and what timm gives."""
    network = from_hub(request.param)
    x = prepared(shared / "images/reference.png", network.preprocessing)
    return network, x, json.loads((shared / "zoo/expected.json").read_text())[request.param]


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


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (401, {}, "private"),
        (404, {"X-Error-Code": "RepoNotFound"}, "does not exist, or is private"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "the revision v2 does not exist"),
        (404, {"X-Error-Code": "EntryNotFound"}, "the file does not exist at revision v2"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "has been disabled"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "was refused"),
        (403, {}, "was refused"),
        (404, {}, "check the spelling"),
        (410, {}, "answered with an error"),
    ],
)
def test_the_hubs_refusal_is_named(published, local_hub, status, headers, cause):
    path, blob = published
    blob.unlink()
    local_hub.answer = lambda _: (status, headers, b"")
    edit(path, lambda it: it["weights"].update(revision="v2"))
    message = refusal(path, lb.WeightsError)
    assert cause in message and "owner/name" in message
    assert "network" not in message.replace(str(path), "")


def test_a_name_that_the_hub_forbids_is_not_blamed_on_the_network(cache, offline):
    with pytest.raises(lb.WeightsError, match="check the spelling"):
        hub.download("owner/a--b", None, "w.safetensors")


def test_a_full_disk_is_not_blamed_on_the_network(cache, monkeypatch):
    full = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", full)
    with pytest.raises(lb.WeightsError, match="No space left on device\nmake room"):
        hub.download("owner/name", None, "w.safetensors")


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


def test_minilm_gives_the_embedding_of_transformers_however_it_is_padded():
    ids = np.array([[101, 1037, 2986, 2143, 1012, 102, 0, 0]])  # "A fine film."
    (y,) = from_hub("minilm").compile("reference")({"input_ids": ids, "attention_mask": ids > 0})
    assert y[:4] == pytest.approx(A_FINE_FILM, abs=1e-5)
    assert np.linalg.norm(y) == pytest.approx(1)


def test_minilm_embeds_a_text_file_as_sentence_transformers_does(command, tmp_path):
    from_hub("minilm")
    (tmp_path / "lines.txt").write_text("A fine film.\n")
    status, *_ = command("run", "minilm", tmp_path / "lines.txt", "-o", tmp_path / "vectors.npy")
    (y,) = np.load(tmp_path / "vectors.npy")
    assert status == 0 and y[:4] == pytest.approx(A_FINE_FILM, abs=1e-5)
