"""Links, pipes and files that change while they are used give a row or an error."""

import os
import socket
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job, images, reading, run
from layerbook.inference.inputs import npy
from layerbook.serialization import disk
from tests.helpers.jobs import COLOURS, folder, job, paint, rows_of  # noqa: F401
from tests.helpers.model_files import edit, model, saved, weights_of


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)


ODD = {
    "pipe": os.mkfifo,
    "socket": make_socket,
    "device": lambda path: os.symlink("/dev/zero", path),
    "self-link": lambda path: os.symlink(os.path.basename(path), path),
    "dangling link": lambda path: os.symlink("absent/file", path),
}
each_odd_file = pytest.mark.parametrize("kind", ODD)


@pytest.mark.parametrize("pattern", ["g", "g/*", "g/**", "g/**/", "g/**/*", "g/**/**/*.png"])
def test_link_loops_give_each_file_once(pattern):
    expected = ["g/a.png", *(f"g/{i}/b.png" for i in range(12))]
    for name in expected:
        paint(name)
    for i, j in permutations(range(12), 2):
        os.symlink(f"../{j}", f"g/{i}/to-{j}")
    for target, link in ("..", "g/0/up"), (".", "g/self"), ("loop", "g/loop"):
        os.symlink(target, link)
    assert [row.input for row in rows_of(inputs=pattern)] == sorted(expected)


def test_a_link_to_another_folder_is_followed():
    os.mkdir("g")
    os.symlink("../photos", "g/linked")
    for pattern in "g", "g/*", "g/*/*.png", "g/**/*.png", "**/linked/*", os.path.abspath("g/**"):
        names = [Path(row.input).parts[-2:] for row in rows_of(inputs=pattern)]
        assert names == [("linked", f"{i}.png") for i in range(7)]


@each_odd_file
@pytest.mark.parametrize("name", ["photos/!.png", "photos/!.npy"])
def test_an_odd_input_gets_an_error_row(kind, name):
    run(**job(output="out.csv"))
    ODD[kind](name)
    for inputs in "photos", "photos/**/*.*", [name, "photos"]:
        first, *rest = rows_of(inputs=inputs)
        assert first.input == name and first.error and len(rest) == 7
    with pytest.raises(lb.FormatError):
        COLOURS.predict(name)
    os.rename(name, "photos/0.png")
    assert run(**job(output="out.csv", resume=True)).failed == 2


@each_odd_file
@pytest.mark.parametrize("name", ["out.csv", "out.npy.csv", ".out.csv.record"])
def test_an_odd_output_is_an_error(kind, name):
    ODD[kind](name)
    output = "out.npy" if "npy" in name else "out.csv"
    if kind == "dangling link":  # Missing folders are made, so this one leads through a file.
        Path("absent").touch()
    for choice in {}, {"resume": True}, {"overwrite": True}:
        with pytest.raises(lb.LayerbookError, match=r"out\."):
            run(**job(output=output, **choice))


@each_odd_file
def test_an_odd_model_weights_file_or_config_is_an_error(kind, tmp_path):
    weights = weights_of(path := saved(tmp_path))
    weights.unlink()
    for name in "odd.json", "odd.onnx", weights.name:
        ODD[kind](name)
    for source in "odd.json", "odd.onnx", path:
        with pytest.raises(lb.LayerbookError):
            run(**job(model=source))
    with pytest.raises(lb.FormatError, match=r"odd\.json"):
        run("odd.json")


@pytest.mark.parametrize("shape", [(10, 3), (90, 3), (60, 3), (60, 4), None])
def test_an_array_that_is_rewritten_gives_error_rows(shape):
    np.save("x.npy", np.ones((60, 3)))
    before = os.stat("x.npy")
    settings = job(model=L.FlattenLayer(), inputs="x.npy", raw=True, batch_size=4)
    batches = Job(**settings).batches()
    assert [row.values.sum() for row in next(batches)] == [3] * 4
    if shape:
        np.save("x.npy", np.zeros(shape))
    else:
        os.truncate("x.npy", 200)
    os.utime("x.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [row.error for batch in batches for row in batch] == [npy.CHANGED] * 56


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(7,), (7, 2, 3), (5000, 2, 3), (600, 30, 20)])
def test_samples_are_read_in_either_order(shape, order, monkeypatch):
    monkeypatch.setattr(npy, "_AHEAD_BYTES", 100)
    reader = npy.Reader()
    x = np.random.default_rng(0).random(shape).astype(">f4", order=order)
    np.save("x.npy", x)
    for positions in [2, 3, 4], [6, 1, 1], [len(x) - 1]:
        np.testing.assert_array_equal(reader.read("x.npy", positions), x[positions])
    np.testing.assert_array_equal(reader.read("x.npy", [None])[0], x)


def test_an_image_that_is_rewritten_as_it_is_read_gets_an_error_row(monkeypatch):
    decode = images.decode

    def racing(*arguments):
        image = decode(*arguments)
        paint("photos/0.png", size=(50, 50))
        return image

    monkeypatch.setattr(images, "decode", racing)
    assert "changed while it was being read" in rows_of(inputs="photos/0.png")[0].error


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("most_in_memory", [0, 2**26])
def test_a_tiff_that_is_truncated_as_it_is_decoded(most_in_memory, monkeypatch):
    """libtiff maps the file whose descriptor it gets, so that must not be the input's."""
    Image.new("RGB", (300, 300), "blue").save("a.tif", compression="tiff_lzw")
    monkeypatch.setattr(reading, "_MOST_IN_MEMORY", most_in_memory)
    assert COLOURS.predict("a.tif")[0].label == "blue"
    original, descriptors = Image._getdecoder, []

    def racing(mode, name, arguments, *rest):
        descriptors.append(arguments[1])
        assert not arguments[1] or not os.path.samestat(os.fstat(arguments[1]), os.stat("a.tif"))
        os.truncate("a.tif", 100)
        return original(mode, name, arguments, *rest)

    monkeypatch.setattr(Image, "_getdecoder", racing)
    assert rows_of(inputs="a.tif")[0].error
    assert os.path.getsize("a.tif") == 100 and bool(descriptors[0]) == (not most_in_memory)


def test_the_hubs_weights_do_not_follow_the_file(tmp_path):
    weights = weights_of(path := saved(tmp_path))
    place = {}
    edit(path, lambda it: place.update(it["weights"]) or it["weights"].update(repository="a/b"))
    blob = tmp_path / "hub/models--a--b/blobs" / place["sha256"]
    blob.parent.mkdir(parents=True)
    weights.rename(blob)
    script = (
        f"import os, layerbook as lb; model = lb.load({str(path)!r}); "
        f"os.truncate({str(blob)!r}, 0); lb.save(model, 'again.json')"
    )
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)
    assert lb.load("again.json") == model()


def test_onnx_data_that_changes_between_two_tensors_is_refused(monkeypatch):
    onnx = pytest.importorskip("onnx")
    lb.save(model(), "net.onnx")
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(onnx.load("net.onnx"), "net.onnx", **options)
    assert lb.load("net.onnx").parameters()
    beside, calls = disk.beside, []

    def racing(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            Path("new").write_bytes(Path("data").read_bytes())
            os.replace("new", "data")
        return beside(*arguments)

    monkeypatch.setattr(disk, "beside", racing)
    with pytest.raises(lb.FormatError, match="data changed while it was being read"):
        lb.load("net.onnx")
