"""Numbers from tables, named arrays, recordings, lists of paths, and HEIC photos."""

import io
import json
import sys
import wave
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import run
from tests.helpers.jobs import COLOURS, folder, job, paint, rows_of, table  # noqa: F401
from tests.helpers.tasks import PASSING, signature

SAME = L.PipelineNetwork(layers=[L.ActivationLayer(mode="Identity")], task="Values")
PAIR = SAME.replace(input_shape=(2,))
BOTH = L.DAGNetwork(
    signature=signature(price=("float32", "N", 1), count=("int32", "N", 1)),
    layers=[L.ProductLayer(name="total"), L.ActivationLayer(name="root", mode="Sqrt")],
    outputs=["total", "root"],
)
NUMBERS = [[1234.5, -2], [0.25, 1.5]]


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def rows_for(text, model=PAIR, **settings):
    Path("in.csv").write_text(text)
    return rows_of(model=model, inputs="in.csv", **settings)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("a,b\n1234.5,-2\n0.25,1.5", {}),
        ("1234.5,-2\n.25,+15e-1\n", {}),
        ("Sepal.Length,Sepal.W\n1234.5,-2\n0.25,1.5", {}),
        (",a,b\n0,1234.5,-2\n1,0.25,1.5\n", {}),
        ("a;b\n1234,5;-2\n0,25;1,500\n", {}),
        ("1.234,5;\u22122\n0,25;1,5\n", {}),
        ("a;b\n1\u00a0234,5;-2\n0,25;1,5\n", {}),
        ("a;b\n1'234.5;-2\n0.25;1.500\n", {}),
        ('a,b\n"1,234.5",-2\n0.25,1.500\n', {}),
        ('Prices\n\na,b,,\n"1234,5",-2,,\n,,,\n"0,25","1,5",,\n', {}),
        ("B,id,a\n-2,x,1234.5\n1.5,y,0.25\n", {"column": ["a", "b"]}),
        ("B;id;a\n-2;x;1234,5\n1,5;y;0,25\n", {"column": "a, b"}),
        ("B,id,a\n-2,x,1234.5\n1.5,y,0.25\n", {"model": PAIR.replace(columns=["a", "b"])}),
        ("0,1\n1234.5,-2\n0.25,1.5", {"header": True}),
    ],
)
def test_numbers_as_people_write_them(text, settings):
    assert [row.values.tolist() for row in rows_for(text, **settings)] == NUMBERS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1.234;2\n", "1.234 on line 2 could be 1234 or 1.234.*--decimal"),
        ('a,b\n"1,234",2\n', "could be 1234 or 1.234"),
        ('a,b\n1.234,"1,5"\n', "could be 1234 or 1.234"),
        ("0,1\n3,4\n", "could be a header or a sample"),
        ("a,b,c\n1,2,3\n", "takes 2 numbers.*gives 3.*among a, b, c"),
    ],
)
def test_numbers_that_have_two_readings_are_refused(text, message):
    with pytest.raises(lb.LayerbookError, match=message):
        rows_for(text)


@pytest.mark.parametrize(("mark", "value"), [(",", 1125), (".", 1.125)])
def test_a_stated_decimal_mark(mark, value):
    assert rows_for("a;b\n1.125;2\n", decimal=mark)[0].values[0] == value


@pytest.mark.parametrize(
    "cell", ["", "NA", "nan", "inf", "1_0", "5%", "1e99", "1.2.3", "1-2", "9" * 5000]
)
def test_a_cell_that_is_no_number_costs_its_row(cell):
    bad, good = rows_for(f"a,b\n1,{cell}\n3,4\n")
    assert bad.error and good.values.tolist() == [3, 4]


def test_several_inputs_take_the_columns_of_their_names_and_several_outputs_have_names():
    text = "id,Count,price\nx,8,2\ny,1.5,2\n"
    first, second = rows_for(text, BOTH)
    assert {name: y.tolist() for name, y in first.values.items()} == {"total": [16], "root": [4]}
    assert "count takes int32, which cannot hold 1.5" in second.error
    rows_for(text, BOTH, output="out.csv"), rows_for(text, BOTH, output="out.jsonl")
    assert table("out.csv")[0] == {
        "input": "in.csv[0]",
        "total_0": "16.0",
        "root_0": "4.0",
        "error": "",
    }
    assert json.loads(Path("out.jsonl").read_text().split("\n")[0])["values"] == {
        "total": [16],
        "root": [4],
    }
    assert rows_for(text, BOTH, task={"class": "Values", "outputs": ["root"]})[0].values == [4]
    with pytest.raises(lb.LayerbookError, match="cannot hold several outputs"):
        rows_for(text, BOTH, output="out.npy")


def test_predict_takes_numbers():
    assert PAIR.predict([1, 2.5]).tolist() == [1, 2.5]
    assert np.array_equal(PAIR.predict(NUMBERS), NUMBERS)
    assert np.array_equal(PAIR.predict(np.array(NUMBERS)), NUMBERS)
    assert PAIR.replace(columns=["a", "b"]).predict({"B": 1, "a": 2, "id": "x"}).tolist() == [2, 1]
    assert BOTH.predict({"count": [8], "price": [2.0]})["root"] == [4]
    assert BOTH.predict({"count": 8, "price": 2.0})["root"] == [4]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_of_named_inputs(save):
    prices = np.arange(700, dtype=np.float32)[:, None]
    save("batch.npz", count=np.full((700, 1), 2, np.int32), price=np.asfortranarray(prices))
    save("one.npz", count=np.int32([3]), price=np.float32([5]))
    save("other.npz", count=np.int32([3]), prize=np.float32([5]))
    save("objects.npz", count=np.array([None]), price=np.float32([5]))
    Path("cut.npz").write_bytes(Path("batch.npz").read_bytes()[:300])
    names = [f"{name}.npz" for name in ("batch", "one", "other", "objects", "cut")]
    *batch, one, other, objects, cut = rows_of(model=BOTH, inputs=names)
    assert [(row.input, *row.values["total"]) for row in batch] == [
        (f"batch.npz[{i}]", 2 * i) for i in range(700)
    ]
    assert (one.input, one.values["total"]) == ("one.npz", [15])
    assert (
        "did you mean price" in other.error
        and "of numbers" in objects.error
        and "whole" in cut.error
    )


def test_an_archive_with_a_state_and_a_scalar(shared):
    path = shared / "onnx/silero_vad_16k_op15.onnx"
    sound = np.sin(np.arange(576, dtype=np.float32) / 9)[None]
    arrays = {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    np.savez("call.npz", **arrays)
    (row,), (speech, state) = rows_of(model=path, inputs="call.npz"), lb.load(path)(arrays)
    assert np.array_equal(row.values["output"], speech[0]) and np.array_equal(
        row.values["stateN"], state
    )


def record(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32768).astype("<i2").tobytes())


def tone(rate):
    return np.sin(np.arange(rate // 10) * (2 * np.pi * 440 / rate))[:, None] / 2


@pytest.mark.parametrize("shape", [(None,), (1, None), (None, 1)])
def test_recordings_are_mixed_and_resampled(shape):
    Path("sounds").mkdir()
    record("sounds/a.wav", tone(8000))
    record("sounds/b.WAV", tone(44100) * [1.5, 0.5], 44100)
    Path("sounds/cut.wav").write_bytes(Path("sounds/a.wav").read_bytes()[:900])
    model = SAME.replace(input_shape=shape, audio={"rate": 8000})
    a, b, cut = rows_of(model=model, inputs="sounds")
    expected = tone(8000).reshape([n or -1 for n in shape])
    assert a.values.shape == b.values.shape == expected.shape and "truncated" in cut.error
    assert np.abs(a.values - expected).max() < 2e-5
    assert np.abs(b.values - expected).ravel()[100:-100].max() < 1e-4
    assert np.array_equal(model.predict(Path("sounds/b.WAV").read_bytes()), b.values)


def test_without_a_rate_recordings_must_share_one():
    record("a.wav", tone(8000)), record("b.wav", tone(16000), 16000)
    report = run(**job(model=SAME, inputs="*.wav"))
    assert (
        "keep theirs, 8000" in report.notes[0] and "16000 samples a second" in report.rows[1].error
    )
    y = SAME.predict("a.wav", audio={"normalize": True, "length": 1000})
    assert (y.shape, round(float(y[:800].std()), 4), y[800:].any()) == ((1000,), 1, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "photos/2.png\r\n\r\nphotos/gone.png\r\nphotos\\0.png\r\n"),
        ("photos/list.txt", '2.png\ngone.png\n"0.png"'),
        ("lists/list.txt", "photos/2.png\nphotos/gone.png\nphotos/0.png"),
        ("list.csv", "id;File\n1;photos/2.png\n2;photos/gone.png\n3;./photos/0.png"),
        ("list.csv", "photos/2.png\nphotos/gone.png\nphotos/0.png"),
    ],
)
def test_a_list_of_paths(name, text):
    Path("lists").mkdir(), Path(name).write_text(text)
    blue, gone, red = rows_of(inputs=name)
    assert [row.input for row in (blue, gone, red)] == [f"photos/{n}.png" for n in (2, "gone", 0)]
    assert (blue.predictions[0].label, red.predictions[0].label) == ("blue", "red")
    assert "No such file" in gone.error


def test_predict_takes_a_list_of_anything():
    green = Path("photos/1.png").read_bytes()
    inputs = ["photos/0.png", green, Image.new("RGB", (9, 9), "blue"), Path("photos/4.png")]
    for model in COLOURS, COLOURS.compile("reference"):
        assert [best.label for (best,) in model.predict(inputs, 1)] == [
            "red",
            "green",
            "blue",
            "green",
        ]
        assert np.array_equal(model.preprocess(inputs)[:, :, 0, 0].argmax(1), [0, 1, 2, 1])
    assert COLOURS.predict(io.BytesIO(green))[0].label == "green"
    with pytest.raises(lb.LayerbookError, match=r"photos/3\.png: not an image"):
        COLOURS.predict(["photos/0.png", "photos/3.png"])


def test_heic_is_turned_upright_once(monkeypatch):
    """The file is red on the left and blue on the right once upright, and is stored on its side."""
    path = Path(__file__).parents[1] / "fixtures/turned.heic"
    (x,) = PASSING.preprocess(path)
    assert x.shape == (3, 64, 96) and x[:, 32, [10, 85]].argmax(0).tolist() == [0, 2]
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    assert "layerbook[heic]" in rows_of(inputs=path)[0].error


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Detcet", "did you mean Detect"),
        (
            {"class": "Embed", "polling": "Max"},
            "task: polling: unknown field; did you mean pooling",
        ),
        ({"class": "Classify", "threshold": 50}, "less than or equal to 1"),
        ("Segment", "name a folder"),
        ({"class": "Classify", "output": "nothing"}, "nothing"),
    ],
)
def test_mistakes_in_a_task(task, message):
    with pytest.raises(lb.LayerbookError, match=message):
        rows_of(task=task)


def test_further_tables_are_read_by_the_names_of_the_first():
    for name, text in enumerate(["a,b\n1,2", "id,B,a\n9,2,1", "1,2", "x,y\n2,1"]):
        Path(f"{name}.csv").write_text(text)
    *good, bad = rows_of(model=PAIR, inputs="*.csv")
    assert [row.values.tolist() for row in good] == [[1, 2]] * 3
    assert "first table's columns, but there is no column a" in bad.error


def test_columns_that_name_only_some_inputs_are_not_taken_by_position():
    with pytest.raises(lb.LayerbookError, match="none is price"):
        rows_for("count,cost\n1,2\n", BOTH)


def test_numbers_between_spaces_and_columns_by_number():
    np.savetxt("in.txt", NUMBERS)
    assert [row.values.tolist() for row in rows_of(model=PAIR, inputs="in.txt")] == NUMBERS
    rows = rows_for("-2,x,1234.5\n1.5,y,0.25", header=False, column=["3", "1"])
    assert [row.values.tolist() for row in rows] == NUMBERS


def test_a_missing_value_keeps_its_row_and_blank_rows_are_reported():
    Path("in.csv").write_text('a\n1\n""\n\n3\n\n')
    report = run(**job(model=SAME.replace(input_shape=(1,)), inputs="in.csv"))
    first, missing, last = report.rows
    assert (first.values, last.values) == (1, 3) and "line 3" in missing.error
    assert "in.csv has 1 blank row, which the results' numbers leave out" in report.notes


@pytest.mark.parametrize(
    ("output", "settings"),
    [
        ("data/b.csv", {"inputs": "data"}),
        ("names.csv", {"inputs": "data", "labels": "names.csv", "task": "Classify"}),
        ("x.npy", {"inputs": "list.txt"}),
    ],
)
def test_overwrite_spares_what_the_job_reads(output, settings):
    Path("data").mkdir(), Path("names.csv").write_text("p\nq"), Path("list.txt").write_text("x.npy")
    Path("data/a.csv").write_text("a,b\n1,2"), Path("data/b.csv").write_text("a,b\n3,4")
    np.save("x.npy", np.float32(NUMBERS))
    before = Path(output).read_bytes()
    with pytest.raises(lb.LayerbookError, match="is read by this job"):
        rows_of(model=PAIR, output=output, overwrite=True, **settings)
    assert Path(output).read_bytes() == before


def test_an_earlier_output_among_the_tables_is_replaced():
    Path("data").mkdir(), Path("data/a.csv").write_text("a,b\n1,2")
    for _ in range(2):
        assert (
            run(**job(model=PAIR, inputs="data", output="data/out.csv", overwrite=True)).done == 1
        )


def test_predict_takes_data_frames():
    frame = pandas.DataFrame({"price": [2.0, 3.0], "count": [8, 3]})
    named = PAIR.replace(columns=["count", "price"])
    assert np.array_equal(PAIR.predict(frame), [[2, 8], [3, 3]])
    assert np.array_equal(named.predict(frame), [[8, 2], [3, 3]])
    assert named.predict(frame.iloc[0]).tolist() == [8, 2]
    assert [row["root"] for row in BOTH.predict(frame)] == [4, 3]
    paths = pandas.Series(["photos/2.png", "photos/0.png"])
    assert [best.label for (best,) in COLOURS.predict(paths, 1)] == ["blue", "red"]
    with pytest.raises(lb.LayerbookError, match="one of them is None"):
        PAIR.predict([1, None])


def test_unstated_preprocessing_is_noted(caplog):
    note = "the model states no preprocessing, so pixels are only scaled to 0-1"
    assert note in run(**job(model=PASSING, inputs="photos/0.png")).notes
    PASSING.compile().predict("photos/0.png")
    assert note in caplog.text


def test_embed_refuses_scores_unless_they_are_named():
    with pytest.raises(lb.LayerbookError, match="is no embedding"):
        rows_of(task="Embed")
