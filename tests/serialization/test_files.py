"""Loading: files as people save them, damaged and hostile ones, and the limits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import layerbook as lb
from layerbook import jsontext, layers
from layerbook.serialization import limits
from tests.helpers.model_files import edit, give_weights, model, refusal, saved, weights_of


def written(folder, text):
    (folder / "model.json").write_text(text)
    return folder / "model.json"


def test_every_mistake_is_reported_at_once_with_its_place_and_a_spelling(tmp_path):
    path = written(
        tmp_path,
        """{"class": "PipelineNetwork", "labels": "absent.txt", "weights": {"fil": "w"}, "layers": [
          {"class": "ConvolutionLayer", "name": "c", "bands": 2, "window": 3, "strids": 2},
          {"class": "PolingLayer"},
          {"class": "PoolingLayer", "mode": "Avrg", "stride": true, "window": 2, "window": 3},
          {"class": "FullyConnectedLayer", "outputs": 2, "bias": "false"}
        ]}""",
    )
    lines = refusal(path, lb.FormatError).splitlines()
    assert all(line.startswith(f"{path}: ") for line in lines)
    found = dict(line.split(": ", 2)[1:] for line in lines)
    assert found["layers[0].strids"] == "unknown field; did you mean stride? (layer c)"
    assert found["layers[1]"] == "unknown layer class PolingLayer; did you mean PoolingLayer?"
    assert found["layers[2].mode"].endswith("did you mean Avg?")
    assert found["layers[2].window"] == "this key is given more than once"
    assert found["weights.fil"] == "unknown field; did you mean file?"
    assert {"layers[2].stride", "layers[3].bias", "weights.sha256", "labels"} < set(found)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n  "class": "PoolingLayer",\n}', "trailing comma at line 2, column 26"),
        ('{\n  // pools\n  "class": "PoolingLayer"}', "line 2, column 3: .*no comments"),
        ("{'class': 'PoolingLayer'}", "line 1, column 2: .*double quotes"),
        ('{"class": "Pool', "truncated"),
        ('{"class": "PoolingLayer",\n', "truncated"),
        ("", "there is no text"),
        ("[1]", "a model is a JSON object"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ('{"format": 99, "class": "New", "weights": 1}', r"^[^\n]*format 99.* 1; upgrade[^\n]*$"),
        ('{"format": true, "class": "PoolingLayer"}', "format: needs a whole number"),
        ('{"class": "PoolingLayer", "alpha": NaN}', "alpha: should be a finite number"),
    ],
)
def test_bad_text_is_explained(tmp_path, text, message):
    with pytest.raises(lb.FormatError, match=message):
        lb.load(written(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_from_a_windows_editor_load(tmp_path, encoding):
    path = edit(saved(tmp_path), lambda it: it.update({"labels": "names.txt", "$schema": "s.json"}))
    text = json.dumps(json.loads(path.read_text()) | {"name": "né"}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    (tmp_path / "names.txt").write_text("café\nsea lion \n猫\n\n", encoding, newline="\r\n")
    assert lb.load(path) == model().replace(name="né", labels=["café", "sea lion", "猫"])


@pytest.mark.parametrize(
    ("content", "message"), [(b"a\n\nb\n", "line 2 of names.txt is blank"), (b"caf\xe9\n", "UTF-8")]
)
def test_ambiguous_labels_are_refused(tmp_path, content, message):
    (tmp_path / "names.txt").write_bytes(content)
    assert message in refusal(edit(saved(tmp_path), lambda it: it.update(labels="names.txt")))


def test_from_json_points_to_load_when_other_files_are_needed(tmp_path):
    path = edit(saved(tmp_path), lambda it: it.update(labels="names.txt"))
    with pytest.raises(lb.FormatError) as caught:
        lb.from_json(path.read_text())
    assert ["lb.load" in problem for problem in caught.value.problems] == [True, True]


def test_what_is_no_model_file_is_told_apart(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    assert "did you mean resnet18?" in refusal("resnet-18")
    assert "the zoo has convnext-tiny, detr-resnet50, digits" in refusal("alexnet")
    assert "no such file" in refusal(tmp_path / "absent.json")
    assert "a folder" in refusal(tmp_path)
    assert "a pipe" in refusal(tmp_path / "pipe.json")
    assert "only weights" in refusal(weights_of(saved(tmp_path)))
    assert "from_json" in refusal(layers.PoolingLayer().to_json())
    assert "needs the path" in refusal(None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[: len(raw) // 2], "is truncated"),
        (lambda raw: raw[:-1], "is truncated"),
        (lambda raw: raw[:40], "is truncated"),
        (lambda raw: b"", "is truncated"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "fails its checksum"),
        (lambda raw: raw + b"\n", "fails its checksum"),
        (lambda raw: b"<html>Please sign in</html>", "fails its checksum"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_kinds_of_damage_are_told_apart(tmp_path, damage, message):
    weights = weights_of(path := saved(tmp_path))
    weights.write_bytes(damage(weights.read_bytes()))
    assert message in refusal(path, lb.WeightsError)
    weights.unlink()
    assert f"{weights.name} is missing" in refusal(path, lb.WeightsError)


def test_missing_unused_and_misshapen_weights_make_one_error(tmp_path):
    tensors = model().parameters() | {"extra": np.ones(1), "fc.bias": np.ones(4)}
    del tensors["conv2.weight"], tensors["conv1.bias"]
    missing, unused, misshapen = refusal(give_weights(saved(tmp_path), tensors)).splitlines()
    assert missing.endswith("lacks these weights: conv1.bias, conv2.weight")
    assert unused.endswith(": extra")
    assert misshapen.endswith("fc.bias has shape (4,), but (3,) is needed")


def test_only_ignored_tensors_may_be_of_other_types(tmp_path):
    path = give_weights(saved(tmp_path), model().parameters() | {"bn.steps": np.complex64([7])})
    assert "unlike bn.steps (C64)" in refusal(path, lb.WeightsError)
    assert lb.load(edit(path, lambda it: it["weights"].update(ignore=["*.steps"]))) == model()


def entry(shape, start, stop):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry([2], 0, 8), "b": entry([0, 2**40], 8, 8)}, "limit is 2,147,483,647 values"),
        ({"a": entry([2] + [1] * 98, 0, 8)}, "99 axes"),
        ({"a": entry([8], 0, 8) | {"dtype": "F8_E4M3"}}, "unlike a (F8_E4M3)"),
        ({"a": entry([2**20, 2**20], 0, 2**42)}, "no valid safetensors file"),
        ({"a": entry([4], 0, 16)}, "no valid safetensors file"),
        ({"a": entry([2], 0, 8), "b": entry([2], 0, 8)}, "no valid safetensors file"),
        ({"a": entry([-2], 0, 8)}, "no valid safetensors file"),
        ([], "no valid safetensors file"),
    ],
)
def test_a_false_header_is_refused_though_the_checksum_is_right(tmp_path, header, message):
    text = json.dumps(header).encode()
    path = give_weights(saved(tmp_path), len(text).to_bytes(8, "little") + text + bytes(8))
    assert message in refusal(path, lb.WeightsError)


def test_loaded_weights_do_not_follow_the_file(tmp_path):
    loaded = lb.load(path := saved(tmp_path))
    weights_of(path).write_bytes(bytes(weights_of(path).stat().st_size))
    assert loaded == model()


@pytest.mark.parametrize("way", ["../{}", "..\\{}", "{folder}/{}", "link"])
def test_nothing_outside_the_models_folder_is_read(tmp_path, way):
    outside = weights_of(saved(tmp_path))
    (tmp_path / "secret.txt").write_text("a\nb\nc\n")
    (inner := tmp_path / "inner").mkdir()
    (inner / "link").symlink_to(outside)
    (inner / "link.txt").symlink_to(tmp_path / "secret.txt")
    name = way.format(outside.name, folder=tmp_path)
    assert "folder" in refusal(edit(saved(inner), lambda it: it["weights"].update(file=name)))
    name = way.format("secret", folder=tmp_path) + ".txt"
    path = edit(saved(inner), lambda it: it.update(labels=name))
    assert "model's" in refusal(path, lb.FormatError).partition("labels: ")[2]


@pytest.mark.parametrize("field", ["repository", "revision", "file"])
def test_a_hub_path_cannot_leave_the_cache(tmp_path, field):
    place = {"repository": "owner/name", field: "a/../../b"}
    path = edit(saved(tmp_path), lambda it: it["weights"].update(place))
    assert "a/../../b" in refusal(path, lb.FormatError)


def test_loading_imports_nothing_that_a_file_names_and_nothing_slow(tmp_path):
    path = saved(tmp_path)
    (tmp_path / "bad.json").write_text('{"class": "this.Layer"}')
    script = """if True:
        import contextlib, sys, layerbook as lb
        lb.load(sys.argv[1])
        with contextlib.suppress(lb.FormatError):
            lb.load(sys.argv[2])
        unwanted = {"this", "ml_dtypes", "numba", "cupy", "onnx", "PIL", "huggingface_hub"}
        print(*unwanted & set(sys.modules))
    """
    command = [sys.executable, "-c", script, path, tmp_path / "bad.json"]
    assert subprocess.check_output(command).strip() == b""


NESTINGS = {
    "networks": ('{"class": "PipelineNetwork", "layers": [', "]}"),
    "activations": ('{"class": "FullyConnectedLayer", "outputs": 1, "activation": ', "}"),
}


def nested(kind, depth):
    start, end = NESTINGS[kind]
    return start * depth + '{"class": "ActivationLayer"}' + end * depth


@pytest.mark.parametrize("kind", NESTINGS)
def test_the_deepest_model_loads_runs_and_saves(tmp_path, kind):
    deep = lb.load(written(tmp_path, nested(kind, limits.DEEPEST))).initialized(input_shape=[1])
    assert lb.load(saved(tmp_path, deep)) == deep
    assert deep.compile("reference")(np.ones((2, 1))).shape == (2, 1)


@pytest.mark.parametrize("depth", [limits.DEEPEST + 1, 300, 100_000])
@pytest.mark.parametrize("kind", NESTINGS)
def test_deeper_nesting_is_refused(tmp_path, kind, depth):
    assert "nested more than" in refusal(written(tmp_path, nested(kind, depth)), lb.FormatError)
    with pytest.raises(lb.FormatError, match="nested more than"):
        lb.from_json(f'{{"class": "BiasLayer", "bias": {"[" * 5 * depth}{"]" * 5 * depth}}}')


def test_too_many_layers_are_refused():
    with pytest.raises(lb.FormatError, match="200000 layers at most"):
        jsontext.check_structure([{"class": "SumLayer"}] * (limits.MOST_LAYERS + 1))


def test_oversized_files_are_refused_unread(tmp_path):
    path = saved(tmp_path)
    os.truncate(weights_of(path), limits.MOST_UNPACKED_BYTES + 1)
    assert "the limit is 17,179,869,184" in refusal(path)
    weights_of(path).unlink()
    os.truncate(path, limits.MOST_FILE_BYTES + 1)
    assert "the limit is 2,147,483,648" in refusal(path)
    path.unlink()


def test_a_long_network_needs_no_recursion(tmp_path):
    count = 2 * sys.getrecursionlimit()
    chain = [layers.BiasLayer(name=f"b{i}", bias=[1.0]) for i in range(count)]
    links = {f"b{i}": [f"b{i - 1}"] for i in range(1, count)}
    network = layers.DAGNetwork(input_shape=[1], layers=chain, links=links)
    loaded = lb.load(saved(tmp_path, network))
    assert loaded == network
    assert loaded.compile("reference")(np.zeros((1, 1))).item() == count


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_mutated_files_give_only_a_model_or_our_error(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.helpers.file_mutation", tmp_path, "3000", "0"]
    outcomes = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    assert min(outcomes["loaded"], outcomes["refused"]) > 100


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("net.pt", b"PK\x03\x04", "export this one as ONNX"),
        ("net.H5", b"\x89HDF\r\n", "export this one as ONNX"),
        ("cat.jpg", b"\xff\xd8\xff", "this looks like an input"),
    ],
)
def test_a_file_of_another_kind_is_told_what_can_be_read(tmp_path, name, start, words):
    (tmp_path / name).write_bytes(start + bytes(64))
    assert words in refusal(tmp_path / name, lb.FormatError)
