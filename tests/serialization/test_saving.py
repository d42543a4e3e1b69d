"""Saving loses nothing, however it ends."""

import enum
import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import layerbook as lb
from layerbook import layers
from layerbook.layers import base
from layerbook.serialization import reading, writing
from tests.cases import CASES
from tests.helpers.model_files import architecture, edit, model, names, refusal, saved, weights_of


@pytest.mark.parametrize("most_inline", [0, 10**6], ids=["weights file", "inline"])
def test_every_layer_survives_and_saves_to_the_same_bytes(tmp_path, monkeypatch, most_inline):
    monkeypatch.setattr(writing, "MOST_INLINE", most_inline)
    monkeypatch.setattr(os, "fsync", lambda handle: None)  # hundreds of them take seconds
    for case in CASES:
        for layer in case.layer, case.architecture:
            path = saved(tmp_path, layer)
            text = path.read_bytes()
            assert lb.load(path) == layer, case
            assert saved(tmp_path, lb.load(path)).read_bytes() == text


def test_few_weights_stay_inline_as_the_shortest_numbers(tmp_path):
    layer = layers.BiasLayer(bias=np.float32([0.1, 2]))
    assert saved(tmp_path, layer).read_text() == layer.to_json()
    assert '"data": [0.1, 2.0]' in layer.to_json()
    assert names(tmp_path) == ["model.json"]


def test_many_weights_go_to_a_standard_safetensors_file(tmp_path):
    path = saved(tmp_path)
    document = json.loads(path.read_text())
    assert weights_of(path).name == f"model.{document['weights']['sha256'][:16]}.safetensors"
    assert [layer["bias"] for layer in document["layers"]] == [True, False, True]
    stored = safetensors.numpy.load_file(weights_of(path))
    assert {key: lb.Tensor(x) for key, x in stored.items()} == model().parameters()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_transposed_weights_keep_their_values_and_type(tmp_path, dtype):
    weight = np.arange(2000).astype(dtype).reshape(40, 50).T
    path = saved(tmp_path, layers.FullyConnectedLayer(outputs=50, weight=weight))
    loaded = lb.load(path).weight.array
    assert loaded.dtype == dtype
    assert loaded[1, :2].tolist() == [1, 51]
    with pytest.raises(ValueError, match="WRITEABLE"):
        loaded.flags.writeable = True


def test_a_layer_given_only_a_weight_comes_back_without_a_bias(tmp_path):
    layer = layers.FullyConnectedLayer(outputs=50, weight=np.ones((50, 40)))
    assert lb.load(saved(tmp_path, layer)) == layer


def test_a_shared_weight_is_stored_once_and_stays_shared(tmp_path):
    first = layers.FullyConnectedLayer(name="a", outputs=40, weight=np.eye(40), bias=False)
    tied = first.replace(name="b", weight=lb.Shared("a.weight"))
    network = layers.PipelineNetwork(layers=[first, tied, layers.SharedLayer(layer="a")])
    path = saved(tmp_path, network)
    assert list(safetensors.numpy.load_file(weights_of(path))) == ["a.weight"]
    assert lb.load(path) == network


def test_large_constants_go_to_the_weights_file(tmp_path):
    mask = layers.ConstantLayer(name="mask", value=np.full((1, 5000), -np.inf, np.float32))
    inner = layers.DAGNetwork(
        layers=[mask, layers.ConstantLayer(name="two", value=[2.0]), layers.SumLayer(name="sum")],
        links={"sum": ["input", "mask", "two"]},
    )
    network = layers.PipelineNetwork(layers=[inner])
    path = saved(tmp_path, network)
    assert '"value": {"stored": "0.mask.value"}' in path.read_text()
    assert path.stat().st_size < 1000
    assert lb.load(path) == network
    edit(path, lambda it: it["layers"][0]["layers"][0].update(value={"stored": "other"}))
    assert "lacks these constants: other" in refusal(path, lb.WeightsError)


def test_a_model_with_some_of_its_weights_comes_back_as_it_was(tmp_path):
    given = {key: x for key, x in model().parameters().items() if not key.startswith("fc")}
    backbone = architecture().with_parameters(given)
    path = saved(tmp_path, backbone)
    assert json.loads(path.read_text())["weights"]["absent"] == ["fc.weight", "fc.bias"]
    assert lb.load(path) == backbone


def test_changing_one_stride_changes_one_line(tmp_path):
    network = model().replace(input_shape=None)
    first, *rest = network.layers
    before = saved(tmp_path, network).read_text().splitlines()
    changed = network.replace(layers=[first.replace(stride=2), *rest])
    after = saved(tmp_path, changed).read_text().splitlines()
    assert sum(a != b for a, b in zip(before, after, strict=True)) == 1


def too_deep():
    layer = layers.ActivationLayer()
    for _ in range(65):
        layer = layers.PipelineNetwork(layers=[layer])
    return layer


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (model().with_parameters({"fc.bias": [0, np.nan, 0]}), "NaN or infinity.*fc.bias"),
        (model().replace(input_shape=(4, 8, 8)), "conv1.weight has shape"),
        (model().replace(labels=["\ud800", "b", "c"]), r"labels\[0\].*surrogate"),
        (too_deep(), "nested more than 64 deep"),
    ],
    ids=["NaN", "shapes", "surrogate", "deep"],
)
def test_what_could_not_be_loaded_is_not_saved(tmp_path, layer, message):
    path = saved(tmp_path)
    with pytest.raises(lb.LayerbookError, match=message):
        lb.save(layer, path)
    assert lb.load(path) == model()


@pytest.mark.parametrize("name", ["model.json", "model.onnx"])
def test_a_wrong_number_of_labels_is_not_saved(tmp_path, name):
    if name.endswith("onnx"):
        pytest.importorskip("onnx", reason="needs the onnx extra")
    path = saved(tmp_path, name=name)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    wrong = model().replace(labels=["cat", "dog"])
    pooled = wrong.replace(layers=[wrong.layers[0], layers.BandReducerLayer()])
    nested = layers.PipelineNetwork(input_shape=(3, 8, 8), layers=[wrong, layers.SoftmaxLayer()])
    for layer in wrong, pooled.replace(input_shape=(3, None, None)), nested:
        with pytest.raises(lb.ShapeError, match=f"{name}: the model has 2 labels for [38] outputs"):
            lb.save(layer, path)
    if name.endswith("onnx"):  # whose file has a shape even if the model has none
        with pytest.raises(lb.ShapeError, match="2 labels for 8 outputs"):
            lb.save(pooled.replace(input_shape=None), path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_labels_are_not_counted_against_a_free_length(tmp_path):
    free = layers.PipelineNetwork(input_shape=(None,), labels=["a", "b"], layers=[])
    assert lb.load(saved(tmp_path, free)) == free


def test_a_users_field_that_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "REGISTRY", base.REGISTRY.copy())
    side = enum.Enum("Side", {"LEFT": "left"})

    @lb.register
    class Mixer(lb.Layer):
        weights: tuple[float, ...] = ()
        start: side | None = None

    with pytest.raises(lb.FormatError, match="its own use for weights"):
        saved(tmp_path, Mixer(weights=[0.5]))
    with pytest.raises(lb.FormatError, match="could not be loaded again: start"):
        saved(tmp_path, Mixer(start=side.LEFT))
    assert names(tmp_path) == []
    inside = layers.PipelineNetwork(layers=[Mixer(weights=[0.5])])
    assert lb.load(saved(tmp_path, inside)) == inside


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.pt", ".json or .onnx"), ("no/model.json", "no folder"), ("folder.json", "not a file")],
)
def test_a_bad_destination_is_refused(tmp_path, name, message):
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(lb.LayerbookError, match=message):
        lb.save(model(), tmp_path / name)
    assert names(tmp_path) == ["folder.json"]


def test_saving_again_removes_the_old_weights_and_no_others(tmp_path):
    other = saved(tmp_path, model(0), "model.v2.json")
    path = saved(tmp_path, model(0))
    (tmp_path / "model.0123456789abcdef.safetensors").write_text("not named by the old model")
    before = set(names(tmp_path)) - {weights_of(path).name}
    saved(tmp_path, model(1))
    assert set(names(tmp_path)) == before | {weights_of(path).name}
    assert (lb.load(path), lb.load(other)) == (model(1), model(0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["copy.json", "model.json.bak"])
def test_weights_that_a_copy_names_are_kept(tmp_path, name, encoding):
    (tmp_path / name).write_text(saved(tmp_path).read_text(), encoding)
    saved(tmp_path, model(1))
    assert lb.load(tmp_path / name) == model(0)


def test_saving_over_a_copy_keeps_the_originals_weights(tmp_path):
    path = saved(tmp_path)
    path.rename(tmp_path / "copy.json")
    saved(tmp_path, model(1), "copy.json")
    assert len(list(tmp_path.glob("model.*.safetensors"))) == 1


def test_saving_again_mends_damaged_weights(tmp_path):
    weights_of(saved(tmp_path)).write_bytes(b"damaged")
    assert lb.load(saved(tmp_path)) == model()


def test_a_save_goes_through_a_link_and_keeps_the_files_private(tmp_path):
    (tmp_path / "runs").mkdir()
    real, link = saved(tmp_path / "runs"), tmp_path / "best.json"
    real.chmod(0o600)
    link.symlink_to(real)
    lb.save(model(1), link)
    assert link.is_symlink()
    assert lb.load(link) == lb.load(real) == model(1)
    assert [path.stat().st_mode & 0o777 for path in real.parent.iterdir()] == [0o600, 0o600]


@pytest.mark.parametrize("writes", [0, 1], ids=["in the weights", "in the JSON"])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, writes):
    path = saved(tmp_path)
    before, allowed = names(tmp_path), iter(range(writes))

    def sync(handle):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(lb.LayerbookError, match=r"model\.json: No space left"):
        lb.save(model(1), path)
    assert names(tmp_path) == before
    assert lb.load(path) == model(0)


# A child for each n dies, with no cleaning up, at the n-th thing that a save asks of the system.
KILLER = """
import itertools, os, pathlib, sys
import layerbook as lb
from tests.helpers.model_files import model, saved
old, new = model(0), model(1)
for n in itertools.count():
    folder = pathlib.Path(sys.argv[1], f"{n:03}")
    folder.mkdir()
    path = saved(folder, old)
    if os.fork() == 0:
        events = itertools.count()
        def hook(event, arguments):
            if event.startswith(("open", "os.", "fcntl")) and next(events) == n:
                os._exit(9)
        sys.addaudithook(hook)
        lb.save(new, path)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.parametrize("in_git", [False, True])
def test_a_save_killed_at_any_moment_leaves_one_model_whole(tmp_path, pytestconfig, in_git):
    if in_git:
        (tmp_path / ".git").mkdir()
        (tmp_path := tmp_path / "models").mkdir()
    subprocess.run([sys.executable, "-c", KILLER, tmp_path], check=True, cwd=pytestconfig.rootpath)
    versions = [model(0), model(1)]
    survivors = [versions.index(lb.load(path)) for path in sorted(tmp_path.glob("*/model.json"))]
    assert survivors == sorted(survivors)
    assert min(survivors.count(0), survivors.count(1)) > 3
    assert list(tmp_path.glob("*/.*.partial"))
    for folder in tmp_path.iterdir():
        saved(folder)
    assert not list(tmp_path.glob("*/.*.partial"))


def test_loads_and_saves_at_once_always_meet_a_whole_model(tmp_path):
    path, versions = saved(tmp_path), [model(seed) for seed in range(3)]

    def work(n):
        lb.save(versions[n % 3], path)
        return lb.load(path) in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(60)))
    assert names(tmp_path) == [weights_of(path).name, "model.json"]


def test_a_load_that_a_save_overtakes_gives_the_new_model(tmp_path, monkeypatch):
    path, read = saved(tmp_path), reading.read

    def overtaken(*arguments):
        monkeypatch.undo()
        lb.save(model(1), path)
        return read(*arguments)

    monkeypatch.setattr(reading, "read", overtaken)
    assert lb.load(path) == model(1)


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run(
        ["git", *identity, *map(str, words)], cwd=folder, check=True, capture_output=True
    )


def test_a_model_under_git_survives_retraining(tmp_path, caplog):
    (folder := tmp_path / "work" / "models").mkdir(parents=True)
    path, before = saved(folder), names(folder)
    git(folder.parent, "init"), git(folder, "add", "."), git(folder, "commit", "-m", "First")
    for seed in 1, 2, 0:
        saved(folder, model(seed))
        git(folder, "commit", "-am", "Again"), git(tmp_path, "clone", "work", seed)
        assert lb.load(tmp_path / str(seed) / "models" / "model.json") == model(seed)
        assert names(folder) == before
    assert not caplog.text

    # A copy still needs the old weights, so the new ones are a new file, which the user is told of.
    (folder / "copy.json").write_bytes(saved(folder, model(1)).read_bytes())
    for seed in 2, 0:
        assert lb.load(saved(folder, model(seed))) == model(seed)
        assert lb.load(folder / "copy.json") == model(1)
        assert caplog.text.strip().endswith(f"git add {weights_of(path)}")
        caplog.clear()  # and is told again, until it has been added

    git(folder, "add", "."), path.unlink()
    saved(folder, model(3))
    assert caplog.text.strip().endswith(f"git add {weights_of(path)}")
    caplog.clear()
    for seed in 1, 2:  # a model that git does not track is none of its business
        lb.save(model(seed), folder / "draft.json")
    assert not caplog.text
