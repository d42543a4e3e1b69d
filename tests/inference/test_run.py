"""Jobs, from Python and from the command line, on a model that names an image's main colour."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job, RunConfig, images, predict, run
from tests.helpers.jobs import COLOURS, LABELS, folder, job, paint, rows_of, table  # noqa: F401
from tests.helpers.zoo import from_hub

SURE, UNSURE = np.e / (np.e + 2), 1 / (np.e + 2)  # the softmax of (1, 0, 0)


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def command(command):
    return partial(command, "run")


# Rows


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3, 100])
def test_one_row_for_each_input_from_one_plan(batch_size):
    work = Job(**job(batch_size=batch_size))
    compiled, shapes = work.predictor.compiled, set()

    class Spy:
        device, program = compiled.device, compiled.program

        def __call__(self, x):
            shapes.add(x.shape)
            return compiled(x)

    work.predictor.compiled = Spy()
    rows = [row for batch in work.batches() for row in batch]
    assert [row.input for row in rows] == [f"photos/{i}.png" for i in range(7)]
    best = [row.predictions[0].label if row.predictions else None for row in rows]
    assert best == ["red", "green", "blue", None, "green", "blue", "red"]
    assert "not an image" in rows[3].error
    assert (work.report.done, work.report.failed, work.report.device) == (7, 1, "reference")
    assert shapes == {(min(batch_size or 7, 7), 3, 4, 4)}


def test_the_three_files_hold_the_same():
    for name in "out.jsonl", "out.csv", "deep/er/out.npy":
        assert run(**job(output=name)).rows == []
    lines, cells = json_lines("out.jsonl"), table("out.csv")
    assert lines[0] == {
        "input": "photos/0.png",
        "predictions": [
            {"index": i, "label": LABELS[i], "score": pytest.approx(score)}
            for i, score in enumerate([SURE, UNSURE, UNSURE])  # the tie goes to the lower index
        ],
        "error": None,
    }
    assert lines[3]["predictions"] == []
    for line, row in zip(lines, cells, strict=True):
        assert (line["input"], line["error"] or "") == (row["input"], row["error"])
        for rank, found in enumerate(line["predictions"], 1):
            assert all(str(found[key]) == row[f"{key}_{rank}"] for key in found)
    values = np.load("deep/er/out.npy")
    assert values.shape == (7, 3) and values[0].tolist() == [1, 0, 0] and np.isnan(values[3]).all()
    named = [(row["input"], row["error"]) for row in table("deep/er/out.npy.csv")]
    assert named == [(row["input"], row["error"]) for row in cells]


def test_features_of_an_inner_layer():
    assert rows_of(features="pool")[0].values.tolist() == [[[v] * 2] * 2 for v in (1, 0, 0)]
    with pytest.raises(lb.LayerbookError, match="did you mean pool"):
        rows_of(features="pol")


def test_raw_values_keep_their_bits_and_stay_strict_json():
    np.save("x.npy", np.array([[0.1, np.nan, np.inf, -np.inf]], np.float32))
    for name in "out.jsonl", "out.csv":
        run(**job(model=L.FlattenLayer(), inputs="x.npy", raw=True, output=name))
    assert json_lines("out.jsonl")[0]["values"] == [0.1, "NaN", "Infinity", "-Infinity"]
    assert [*table("out.csv")[0].values()][1:] == ["0.1", "NaN", "Infinity", "-Infinity", ""]
    (row,) = rows_of(model=L.FlattenLayer(), inputs="x.npy")
    assert "NaN" in row.error and not row.predictions


def test_names_and_labels_stay_text_in_a_spreadsheet():
    names = ["=1+1.png", "+a.png", "-a.png", "@a.png", " =a.png", 'é "a",;=b\n.png']
    for name in names:
        paint(name)
    model = COLOURS.replace(labels=("=red", "green", "blue"))
    settings = job(model=model, inputs=names, output="out.csv")
    run(**settings)
    rows = table("out.csv")
    assert [row["input"] for row in rows] == [f"./{name}" for name in names[:-1]] + names[-1:]
    assert rows[0]["label_1"] == "'=red"
    assert run(**settings, resume=True).kept == len(names) == len(table("out.csv"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_name_that_is_not_utf8():
    paint(name := os.fsdecode(b"old/caf\xe9.png"))
    run(**job(inputs=["old", name], output="out.jsonl"))
    rows = json_lines("out.jsonl")
    assert [(row["input"], row["error"]) for row in rows] == [("old/caf\\xe9.png", None)] * 2


# Models of every sort


def test_probabilities_are_not_softmaxed_twice():
    softmax = L.SoftmaxLayer(name="softmax")
    for model in [
        COLOURS.replace(layers=[*COLOURS.layers, softmax]),
        COLOURS.replace(layers=[*COLOURS.layers[:2], softmax, L.FlattenLayer()]),
        COLOURS.replace(layers=[*COLOURS.layers, softmax.replace(mode="Log")]),
        L.PipelineNetwork(layers=[COLOURS, softmax]),
        L.DAGNetwork(layers=[COLOURS.replace(name="logits"), softmax], outputs=["logits"]),
    ]:
        assert rows_of(model=model)[0].predictions[0] == (0, "red", pytest.approx(SURE))
    stated = COLOURS.replace(scores="Probabilities")
    assert rows_of(model=stated)[0].predictions[0].score == 1
    each = COLOURS.replace(layers=[*COLOURS.layers, L.ActivationLayer(mode="Sigmoid")])
    assert rows_of(model=each)[0].predictions[1].score == 0.5


def test_one_output_is_a_value_unless_it_is_called_a_logit():
    model = L.PipelineNetwork(layers=[L.FullyConnectedLayer(outputs=1, weight=[[2.0, 3.0]])])
    np.save("x.npy", np.array([1.0, -1.0]))
    assert rows_of(model=model, inputs="x.npy")[0].values.tolist() == [-1]
    (row,) = rows_of(model=model.replace(scores="Logits"), inputs="x.npy")
    assert (row.input, row.predictions) == ("x.npy", ((0, None, pytest.approx(1 / (1 + np.e))),))


def test_a_model_without_labels_or_preprocessing(command):
    lb.save(COLOURS.replace(labels=None, preprocessing=None), "bare.json")
    paint("wide.png", 2, (20, 4))
    status, out, err = command("bare.json", "photos/0.png", "wide.png", "--top-k", 1)
    assert status == 0 and "no preprocessing" in err
    assert [line.split() for line in out.splitlines()[1:]] == [
        ["photos/0.png", "class", "0", "0.576"],
        ["wide.png", "class", "2", "0.576"],
    ]


def test_images_take_the_declared_bands_and_size():
    values = rows_of(model=L.FlattenLayer(input_shape=(1, 2, 2)), raw=True)[0].values
    assert values.tolist() == pytest.approx([76 / 255] * 4)  # the luma of pure red


def test_a_config_changes_only_the_steps_that_it_names():
    row = rows_of(features="pool", preprocessing={"bands": "bgr", "divisor": 1})[0]
    assert row.values.tolist() == [[[v] * 2] * 2 for v in (0, 0, 255)]


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8", "f2", "u1"])
def test_a_lone_layer_on_arrays(dtype, command):
    x = np.arange(5 * 2 * 4 * 6).reshape(5, 2, 4, 6).astype(dtype, order="F")
    np.save("x.npy", x)
    lb.save(L.PoolingLayer(), "pool.json")
    words = "--batch-size", 2, "--device", "reference"
    assert command("pool.json", "x.npy", "-o", "y.npy", *words)[:2] == (0, "")
    expected = L.PoolingLayer().compile("reference")(x)
    np.testing.assert_array_equal(np.load("y.npy"), x[..., 1::2, 1::2])
    assert np.load("y.npy").dtype == expected.dtype
    assert "x.npy[4]  199 201" in command("pool.json", "x.npy", *words)[1]


def test_bad_arrays_get_one_row_each():
    os.mkdir("arrays")
    np.save("arrays/batch.npy", np.ones((2, 3, 4, 4)))
    np.save("arrays/empty.npy", np.ones((0, 3, 4, 4)))
    np.save("arrays/misfit.npy", np.ones((9, 4, 4, 4)))
    np.save("arrays/objects.npy", np.array([{}]))
    np.save("arrays/one.npy", np.ones((3, 4, 4)))
    np.save("arrays/text.npy", np.array(["a"]))
    Path("arrays/cut.npy").write_bytes(Path("arrays/batch.npy").read_bytes()[:-1])
    rows = rows_of(model=COLOURS.replace(input_shape=(3, None, None)), inputs="arrays")
    good = [row.input.removeprefix("arrays/") for row in rows if row.error is None]
    assert good == ["batch.npy[0]", "batch.npy[1]", "one.npy"] and len(rows) == 8
    assert "(9, 4, 4, 4)" in rows[4].error


def test_outputs_of_several_shapes_need_json_lines():
    paint("large.png", size=(8, 8))
    settings = job(model=L.PoolingLayer(), inputs=["photos/0.png", "large.png"], batch_size=2)
    assert run(**settings, output="out.jsonl").failed == 0
    assert [np.shape(row["values"]) for row in json_lines("out.jsonl")] == [(3, 2, 3), (3, 4, 4)]
    assert run(**settings, output="out.npy").failed == 1
    assert "write .jsonl" in table("out.npy.csv")[1]["error"]


def test_a_model_made_for_one_sample_at_a_time():
    model = COLOURS.replace(layers=[*COLOURS.layers, L.ReshapeLayer(shape=(1, -1))])
    assert [row.predictions for row in rows_of(model=model)] == [r.predictions for r in rows_of()]


def test_predict_takes_a_path_an_image_or_pixels():
    with Image.open("photos/0.png") as image:
        for source in "photos/0.png", Path("photos/0.png"), image, np.asarray(image):
            assert predict(COLOURS, source, top_k=1) == ((0, "red", pytest.approx(SURE)),)
    assert [found.label for found in COLOURS.predict("photos/1.png")] == ["green", "red", "blue"]
    for source in "photos/3.png", "absent.png", np.zeros((3, 8, 8)), 7:
        with pytest.raises(lb.FormatError):
            predict(COLOURS, source)
    with pytest.raises(lb.LayerbookError, match="top_k"):
        predict(COLOURS, "photos/0.png", top_k=0)


# Finding inputs


def test_folders_and_globs():
    for name in "b.PNG", "a/z.png", "a [1].png", "._b.png", ".cache/c.png", "notes.txt":
        paint(f"more/{name}")
    os.symlink(os.path.abspath("more"), "more/a/loop")
    report = run(**job(inputs="more/"))
    everything = ["more/a [1].png", "more/a/z.png", "more/b.PNG"]
    assert [row.input for row in report.rows] == everything
    assert report.passed_over == ["more/._b.png", "more/.cache", "more/notes.txt"]
    os.remove("more/a/loop")
    for inputs, expected in [
        ("more/*.png", everything[::2]),
        ("more/**/*.png", everything),
        ("more/**", everything),
        ("more/a [1].png", everything[:1]),
        (["more/b.PNG", "./more", "more/a"], everything[2:] + everything[:2]),
    ]:
        assert [row.input for row in rows_of(inputs=inputs)] == expected


def test_either_spelling_of_an_accent_finds_the_file():
    paint("cafe\u0301.png")
    assert rows_of(inputs="caf\u00e9.png")[0].error is None


def test_the_output_is_never_an_input():
    for _ in range(2):
        assert run(**job(output="photos/out.npy", overwrite=True)).done == 7
    with pytest.raises(lb.LayerbookError, match="both an input and the output"):
        run(**job(inputs="photos/out.npy", output="photos/out.npy", overwrite=True))


# Checks


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": ["photos", "*.jpg"]}, "no file or folder matches"),
        ({"inputs": "*.json"}, "no images or .npy arrays, only model.json"),
        ({"inputs": []}, "inputs: needs a path"),
        ({"model": COLOURS.replace(labels=LABELS[:2])}, "2 labels for 3 outputs"),
        ({"model": COLOURS.replace(layers=[L.FullyConnectedLayer(outputs=3)])}, "are missing"),
        ({"model": COLOURS.replace(layers=[]), "top_k": 2}, "one score each"),
        ({"preprocessing": {"resize": [1, 1]}}, "pool"),
        ({"output": "out.txt"}, "must end in"),
        ({"output": "model.json/out.csv"}, "cannot write"),
        ({"device": "cuda:99"}, "cuda"),
        ({"resume": True, "overwrite": True}, "not both"),
    ],
)
def test_mistakes_show_before_any_image_or_file(changes, message, monkeypatch):
    monkeypatch.delattr(images, "decode")
    with pytest.raises(lb.LayerbookError, match=message):
        Job(**job(output="out.csv") | changes)
    assert sorted(os.listdir()) == ["model.json", "photos"]


def test_every_mistake_in_a_config_is_named():
    Path("job.json").write_text(
        '{"model": "a", "model": "b", "inputs": [3], "topk": 1, "batch_size": "4",'
        ' "preprocessing": {"filter": "bicubik"}}'
    )
    with pytest.raises(lb.FormatError) as caught:
        run("job.json")
    assert len(caught.value.problems) == 5
    assert all(problem.startswith("job.json: ") for problem in caught.value.problems)
    assert "did you mean top_k?" in str(caught.value) and "mean Bicubic?" in str(caught.value)


def test_paths_are_relative_to_the_config_and_flags_to_the_working_folder(command, monkeypatch):
    config = job(model="model.json", inputs=["photos/[01].png"], output="out.jsonl", top_k=2)
    Path("job.json").write_text(json.dumps(config | {"$schema": "run.json"}), "utf-8-sig")
    assert run(RunConfig(**config), output=None).done == 2
    monkeypatch.chdir("photos")
    assert command("../job.json")[0] == command("../job.json", "-o", "here.npy")[0] == 0
    assert [row["input"] for row in json_lines("../out.jsonl")] == ["photos/0.png", "photos/1.png"]
    assert np.load("here.npy").shape == (2, 3)


# Earlier outputs


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.npy"])
def test_another_file_is_destroyed_only_on_request(name):
    Path(name).write_text("precious")
    for changes in {}, {"resume": True}, {"overwrite": True, "device": "cuda:99"}:
        with pytest.raises(lb.LayerbookError):
            run(**job(output=name, **changes))
        assert Path(name).read_text() == "precious"
    assert run(**job(output=name, overwrite=True)).done == 7
    assert b"precious" not in Path(name).read_bytes()


def test_only_our_own_table_of_names_is_replaced():
    run(**job(output="out.npy"))
    os.remove("out.npy")
    assert run(**job(output="out.npy")).done == 7
    Path("other.npy.csv").write_text("precious")
    for resume in False, True:
        with pytest.raises(lb.LayerbookError, match=r"other\.npy\.csv exists"):
            run(**job(output="other.npy", resume=resume))


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.npy"])
def test_resuming_after_a_cut_anywhere(name):
    settings = job(output=name, resume=True, batch_size=2, top_k=None if "npy" in name else 1)
    run(**settings)
    whole = {path: path.read_bytes() for path in Path().glob("out.*")}
    size = len(whole[Path(name)])
    for cut in [0, *(range(128, size, 5) if "npy" in name else range(3, size, 23)), size - 1, size]:
        os.truncate(name, cut)
        report = run(**settings)
        assert (report.done, report.failed) == (7, 1)
        assert {path: path.read_bytes() for path in whole} == whole


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.npy"])
def test_resuming_takes_new_files_but_not_another_job(name):
    run(**job(output=name))
    before = Path(name).read_bytes()
    for changes in [
        {"model": COLOURS.replace(alpha=1.1)},
        {"features": "pool"},
        {"preprocessing": {"bands": "BGR"}},
        {"inputs": os.path.abspath("photos")},
    ]:
        with pytest.raises(lb.LayerbookError, match="cannot resume"):
            run(**job(output=name, resume=True, **changes))
    assert Path(name).read_bytes() == before
    paint("photos/00.png")
    report = run(**job(output=name, resume=True))
    assert (report.kept, report.done) == (7, 8)


@pytest.mark.parametrize("name", ["out.csv", "out.npy"])
def test_a_killed_job_resumes(name):
    settings = job(model="model.json", output=name, batch_size=2)
    script = (
        "import os; from layerbook.inference import Job\n"
        f"batches = Job({settings}).batches(); next(batches); next(batches); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert run(settings, resume=True).kept == 4
    run(settings, output=f"whole-{name}")
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_decoding_keeps_only_a_little_ahead(monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(1) or decode(*given))
    for i in range(60):
        paint(f"many/{i}.png")
    work = Job(**job(inputs="many", batch_size=4, threads=2))
    for _ in work.batches():
        assert len(decoded) <= work.report.done + 8
    assert work.report.done == len(decoded) == 60


# The command


def test_exit_status_and_what_goes_where(command):
    paint("photos/\x1b[2J\n.png")
    Path("photos/notes.txt").touch()
    status, out, err = command("model.json", "photos", "--top-k", 1, "--device", "reference")
    assert status == 1 and len(out.splitlines()) == 9 and "\x1b" not in out + err
    assert out.splitlines()[2].split() == ["photos/0.png", "red", "0.576"]
    assert "photos/notes.txt" in err and "7 results, 1 error" in err and "on reference" in err
    for words in ["model.json", "photos/3.png"], ["model.json"], ["absent.json"], ["resnet18"]:
        assert command(*words)[0] == 2


def test_resnet18_on_the_reference_photo(shared, command):
    from_hub("resnet18")
    expected = json.loads((shared / "zoo/expected.json").read_bytes())["resnet18"]
    photo = shared / "images/reference.png"
    status, out, _ = command("resnet18", photo)
    assert status == 0 and out.splitlines()[1].split()[-3:] == ["Egyptian", "cat", "0.940"]
    assert command("resnet18", photo, "-o", "out.npy")[0] == 0
    error = np.load("out.npy")[0] - expected["logits"]
    assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected["logits"])


def test_the_awkward_folder(shared):
    report = run(**job(inputs=shared / "images", batch_size=4))
    failed = [Path(row.input).name for row in report.rows if row.error]
    assert report.done == 25 and failed == ["bad_empty.jpg", "bad_text.jpg", "bad_truncated.jpg"]
