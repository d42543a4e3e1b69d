"""Text in, by lines and columns, through a tokenizer and in batches by length."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job, run
from layerbook.serialization.schema import model_schema
from tests.helpers.jobs import folder, job, rows_of  # noqa: F401
from tests.helpers.tasks import DEFINITION, SHARES, shares, words

EXPECTED = [shares("good", "film"), shares("bad", ",", "bad", "café"), shares("film")]
CSV = 'id,text\n1,good film\n2,"bad, bad café"\n3,film\n'


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")


def rows_for(content, name="in.csv", model=SHARES, **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return rows_of(model=model, inputs=name, **settings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", "good film\nbad, bad café\nfilm"),
        ("in.TXT", "\ufeff\r\ngood film \r\n\r\nbad, bad café\r\n \t\r\n\ufefffilm\r\n\r\n"),
        ("in.txt", "good film\rbad, bad café\rfilm\r".encode("utf-16")),
        ("in.csv", CSV),
        ("in.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("in.csv", "Id; TEXT \n1;good film\n;\n\n2;bad, bad café\n3;film\n"),
        ("in.csv", 'sep=;\ntext;id;;\n"good\r\nfilm";1;;\nbad, bad café\nfilm;3;;'),
        ("in.csv", "Reviews, 2024\n\nid|day|text\n1||good film\n2||bad, bad café\n3||film\n"),
        ("in.csv", "review\ngood film\nbad, bad café\nfilm\n"),
        ("in.csv", CSV.replace(",", ", ")),
        ("in.tsv", "id\ttext\n1\tgood film\n2\tbad, bad café\n3\tfilm\n".encode("utf-16")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content):
    rows = rows_for(content, name)
    assert [row.input for row in rows] == [f"{name}[{i}]" for i in range(3)]
    assert np.allclose([row.values for row in rows], EXPECTED)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CSV.encode("cp1252"), {}, "line 3 is not text in UTF-8.*--encoding cp1252"),
        (CSV.replace('é"', "é"), {}, "line 3 has a quote that is unclosed"),
        (CSV, {"column": "txt"}, "no column txt; did you mean text"),
        (CSV.replace("text", "body"), {}, "--column; it has id, body"),
        ("Text,TEXT\na,b\n", {}, "2 columns have the name text"),
        ("good film\nbad\n", {}, "could be a header or a sample"),
        ("id,text\n", {}, "a header, and no rows"),
        ("\n\n", {}, "the file is empty"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(content, settings, message):
    with pytest.raises(lb.LayerbookError, match=message):
        rows_for(content, **settings)


def test_what_was_unclear_can_be_stated():
    assert np.allclose(rows_for(CSV.encode("cp1252"), encoding="cp1252")[1].values, EXPECTED[1])
    assert np.allclose(rows_for("good film\nbad\n", header=False)[0].values, EXPECTED[0])
    pair = rows_for("a,b\ngood,film\n", column=["a", "b"])[0].values
    assert np.allclose(pair, shares("good", "[CLS]", "film"))


def test_a_bad_row_costs_only_itself():
    rows = rows_for("id,text\n1,\n2,bad, bad\n3,film\n")
    assert rows[0].error == "line 2: column text is empty"
    assert "line 3: there are more cells" in rows[1].error
    assert np.allclose(rows[2].values, EXPECTED[2])


@pytest.mark.parametrize(("padding", "most_calls"), [("Masked", 6), ("Never", 38)])
def test_texts_are_batched_by_length_and_keep_their_order(padding, most_calls):
    counts = np.random.default_rng(0).integers(1, 50, 200)
    Path("in.txt").write_text("\n".join("good " * n for n in counts))
    work = Job(**job(model=words(padding=padding, task=SHARES.task), inputs="in.txt"))
    compiled, masks = work.predictor.compiled, []

    class Spy:
        device = compiled.device

        def __call__(self, ids, mask):
            masks.append(mask)
            return compiled(ids, mask)

    work.predictor.compiled = Spy()
    values = [row.values for rows in work.batches() for row in rows]
    assert np.allclose(values, [shares(*["good"] * min(n, 38)) for n in counts])  # T <= 40
    assert work.report.truncated == (counts >= 38).sum()
    assert len(masks) <= most_calls and all(mask.all() for mask in masks) == (padding == "Never")


def test_values_for_each_token_have_no_padding():
    rows = rows_for(CSV, raw=True)
    assert [row.values.argmax(1).tolist() for row in rows] == [
        [2, 3, 5, 2],
        [2, 4, 7, 4, 6, 2],
        [2, 5, 2],
    ]


@pytest.mark.parametrize("length", ["T", 12])
def test_pooling_leaves_padding_out(length):
    model, texts = words(length=length), ["good bad bad", "film"]

    def pooled(pooling, **more):
        return model.predict(texts, task={"class": "Embed", "pooling": pooling, **more})

    assert np.allclose(pooled("Mean")[0], np.array([0, 0, 2, 1, 2, 0, 0, 0]) / 3)
    assert pooled("Max", unit_length=False)[1].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    assert [y.argmax() for y in pooled("First") + pooled("Last")] == [2] * 4


def test_predict_and_preprocess():
    run = SHARES.compile("reference", precision="Double")
    assert np.allclose(run.predict("good film"), EXPECTED[0]) and run.predict("a").dtype == "f8"
    assert np.allclose(SHARES.predict([b"good film", "bad, bad café", "film"]), EXPECTED)
    assert np.allclose(SHARES.predict("good film bad", max_tokens=4), EXPECTED[0])
    assert SHARES.predict([]) == []
    batch = SHARES.preprocess(["good film", "bad"])
    assert batch["input_ids"].tolist() == [[2, 3, 5, 2], [2, 4, 2, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    with pytest.raises(lb.LayerbookError, match="input 1: the model takes a text"):
        SHARES.predict(["good", None])


@pytest.mark.parametrize("name", ["saved/model.json", "saved/model.onnx"])
def test_a_saved_model_keeps_its_tokenizer_and_task(name):
    Path("saved").mkdir()
    lb.save(SHARES, name)
    loaded = lb.load(name)
    assert (loaded.tokenizer, loaded.task) == (SHARES.tokenizer, SHARES.task)
    assert np.allclose(loaded.predict("good film"), EXPECTED[0])
    if name.endswith(".json"):
        document = json.loads(Path(name).read_text())
        jsonschema.validate(document, model_schema())
        Path("saved", document["tokenizer"]["file"]).unlink()
        with pytest.raises(lb.FormatError, match=r"tokenizer: tokenizer\.\w+\.json is missing"):
            lb.load(name)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("../model.json", "in the model's own folder"),
        ({"file": "words.json", "sha256": "0" * 64}, "fails its checksum"),
        ({"file": "words.json", "max_token": 4}, "max_token: unknown field"),
        ({"file": "words.json", "repository": "a/b"}, "needs its sha256"),
    ],
)
def test_mistakes_in_naming_a_tokenizer(stated, message):
    Path("words.json").write_text(DEFINITION)
    Path("model.json").write_text(json.dumps(SHARES.document() | {"tokenizer": stated}))
    with pytest.raises(lb.FormatError, match=message):
        lb.load("model.json")


def test_a_config_supplies_all_that_a_bare_file_lacks(command):
    Path("job").mkdir()
    layers = (
        L.ReductionLayer(mode="Sum", axis=1, keep_axes=False),
        L.SliceLayer(axis=1, start=3, stop=5),
    )
    lb.save(words(*layers).replace(tokenizer=None), "job/bare.onnx")
    for name, text in {"words.json": DEFINITION, "labels.txt": "yes\nno\n", "in.csv": CSV}.items():
        Path("job", name).write_text(text)
    config = {
        "model": "bare.onnx",
        "inputs": "in.csv",
        "tokenizer": "words.json",
        "labels": "labels.txt",
    }
    Path("job/job.json").write_text(json.dumps(config | {"task": "MultiLabel", "threshold": 0.6}))
    status, shown, _ = command("run", "job/job.json")
    lines = [line.split()[-2:] for line in shown.splitlines()[1:]]
    assert (status, lines) == (0, [["yes", "0.731"], ["no", "0.881"], ["film", "none"]])


@pytest.mark.parametrize("output", ["out.npy", "out.csv"])
def test_resuming_runs_the_rows_that_changed(output):
    rows_for(CSV, output=output)
    Path("in.csv").write_text(CSV.replace("3,film", "3,bad\n4,good"))
    assert run(**job(model=SHARES, inputs="in.csv", output=output, resume=True)).kept == 2
    rows_of(model=SHARES, inputs="in.csv", output=f"fresh-{output}")
    assert Path(output).read_bytes() == Path(f"fresh-{output}").read_bytes()


def test_a_file_that_changes_gives_errors_and_every_row():
    Path("in.csv").write_text(CSV)
    work = Job(**job(model=SHARES, inputs="in.csv"))
    Path("in.csv").write_text("id,text\n1,bad\n")
    assert ["changed" in row.error for rows in work.batches() for row in rows] == [True] * 3


def test_quotes_that_are_left_bare_between_tabs_are_text():
    rows = rows_for('id\ttext\n1\t"good\n2\tbad"\n3\t"film" good\n', "in.tsv")
    assert [row.text for row in rows] == ['"good', 'bad"', '"film" good']
    rows = rows_for('id\ttext\n1\t"good\nfilm"\n2\t"""bad"""\n', "in.tsv")
    assert [row.text for row in rows] == ["good\nfilm", '"bad"']


def test_messages_name_the_cause():
    with pytest.raises(lb.LayerbookError, match=r"from a file named \.txt"):
        rows_for("good film", "in.md")
    with pytest.raises(lb.LayerbookError, match="has no tokenizer"):
        rows_for("good film\nbad\n", "in.txt", SHARES.replace(tokenizer=None))
    with pytest.raises(lb.LayerbookError, match="values for each token"):
        rows_for(CSV, model=words(), output="out.npy")
    with pytest.raises(lb.LayerbookError, match="--column; it has 1, 2"):
        rows_for("1,good\n", header=False)


def test_two_texts_in_a_tuple_are_not_taken_for_a_pair():
    with pytest.raises(lb.LayerbookError, match="one pair of texts"):
        SHARES.predict(("good", "film"))
    assert len(SHARES.predict([("good", "film")])) == 1
