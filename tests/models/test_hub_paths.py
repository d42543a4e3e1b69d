"""Models that are named by hf:// paths, from a server of our own in the hub's place."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import layerbook as lb
from layerbook.serialization.hub import Address
from tests.helpers.model_files import edit, model, refusal, saved, weights_of

PATH = "hf://owner/name/nets/model.json"
X = np.ones((2, 3, 8, 8), np.float32)


@pytest.fixture
def publish(tmp_path, cache, local_hub):
    """Makes a commit with a model in its folder `nets`, points `main` at it, and gives the file."""
    commits, folder = {}, tmp_path / "repository"

    def answer(url):
        revision, _, file = url.removeprefix("/owner/name/resolve/").partition("/")
        commit = commits.get(unquote(revision), revision)
        with suppress(OSError):
            content = (folder / commit / unquote(file)).read_bytes()
            etag = hashlib.sha256(content).hexdigest()
            return (
                200,
                {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": len(content)},
                content,
            )
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def commit(seed=0, name="model.json", tag="main"):
        commits["main"] = commits[tag] = f"{seed:040}"
        (nets := folder / commits["main"] / "nets").mkdir(parents=True)
        return saved(nets, model(seed), name)

    local_hub.answer = answer
    return commit


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("hf://a/b/onnx/m.onnx", ("a/b", None, "onnx/m.onnx", None)),
        ("hf://a/b@v1.0/m@2.json", ("a/b", "v1.0", "m@2.json", None)),
        ("hf://a/b@refs/pr/7/x/m.json", ("a/b", "refs/pr/7", "x/m.json", None)),
        ("hf://spaces/a/b@new%2Fhead/m.json", ("a/b", "new/head", "m.json", "space")),
    ],
)
def test_paths_are_read_as_the_hub_writes_them(text, address):
    assert Address.parse(text) == address


def test_a_model_comes_with_its_weights_and_labels_and_then_works_offline(publish, monkeypatch):
    path = edit(publish(), lambda it: it.update(labels="names.txt"))
    path.with_name("names.txt").write_text("a\nb\nc\n")
    assert lb.load(PATH) == model().replace(labels=("a", "b", "c"))
    shutil.rmtree(path.parent)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lb.load(Path(PATH)).labels == ("a", "b", "c")
    assert "connect to the network" in refusal("hf://owner/name/other.json")


def test_a_revision_holds_for_every_file(publish):
    publish(0, tag="v1")
    publish(1)
    assert lb.load("hf://owner/name@v1/nets/model.json") == model(0)
    assert lb.load(PATH) == model(1)


def with_external_data(path, location):
    graph = onnx.load(path)
    onnx.save(graph, path, save_as_external_data=True, location="weights.data")
    for tensor in graph.graph.initializer:
        for entry in tensor.external_data:
            entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(graph.SerializeToString())


def test_onnx_comes_with_its_external_data(publish, command, tmp_path):
    with_external_data(publish(name="model.onnx"), "weights.data")
    source = "hf://owner/name/nets/model.onnx"
    status, output, _ = command("convert", source, tmp_path / "m.json", "--compare")
    assert status == 0 and f"{source} in ONNX Runtime" in output
    assert np.allclose(lb.load(tmp_path / "m.json")(X), model()(X), atol=1e-5)


def test_a_data_file_cannot_be_in_another_repository(publish, cache):
    path = publish(name="model.onnx")
    with_external_data(path, "../../../../models--other--name/weights.data")
    (cache / "models--other--name").mkdir(parents=True)
    shutil.copy(path.with_name("weights.data"), cache / "models--other--name")
    assert "outside the model's folder" in refusal("hf://owner/name/nets/model.onnx")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://owner/name", "a repository and a file in it"),
        ("hf://owner/name@v1/nets/", "a repository and a file in it"),
        ("hf://owner/name/../../model.json", "inside the repository"),
        ("hf://owner/name//model.json", "inside the repository"),
        ("hf://owner/name@..%2F../model.json", "inside the repository"),
        ("hf://owner/name/model.safetensors", "only weights"),
        ("hf://owner/name/pytorch_model.bin", "export this one as ONNX"),
        ("timm:resnet18", "layerbook convert timm:resnet18"),
    ],
)
def test_what_can_be_no_model_is_refused_before_any_download(cache, offline, source, cause):
    assert cause in refusal(source, lb.FormatError)


def test_a_file_that_the_repository_lacks_is_named(publish):
    (weights := weights_of(publish())).unlink()
    assert f"{PATH}: nets/{weights.name} is not in the cache" in refusal(PATH)
    assert "the file does not exist at revision main" in refusal("hf://owner/name/typo.json")


def test_the_hub_is_not_saved_to():
    with pytest.raises(lb.FormatError, match="only read from"):
        lb.save(model(), PATH)


def test_the_commands_take_them(publish, command, tmp_path):
    path = publish()
    assert "conv2" in command("show", PATH)[1]
    assert f"{PATH}: ok" in command("check", PATH)[1]
    assert command("diff", PATH, path)[:2] == (0, "the models are the same\n")
    assert "name the inputs" in command("run", PATH)[2]


def test_a_job_resumes_only_while_the_branch_has_the_same_model(publish, tmp_path):
    publish(0)
    np.save(tmp_path / "x.npy", X)
    config = tmp_path / "run.json"
    config.write_text(json.dumps({"model": PATH, "inputs": "x.npy", "output": "y.jsonl"}))
    assert lb.run(config).done == lb.run(config, resume=True).kept == 2
    publish(1)
    with pytest.raises(lb.LayerbookError, match="model"):
        lb.run(config, resume=True)
