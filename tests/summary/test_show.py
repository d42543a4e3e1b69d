"""`layerbook show`, `summary()`, the page, and what a notebook shows."""

import re
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.program import Call
from layerbook.serialization.weights import WeightsFile
from layerbook.text import printable, rounded
from tests.helpers.pages import NAMES, Page, conv, twins

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures/format1").glob("*.json"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


def counts(summary):
    return summary.parameters, summary.trainable, summary.statistics, summary.multiply_adds


@pytest.mark.parametrize(
    "name, parameters, work",
    [("resnet18", "11,689,512", "1,814,073,344"), ("resnet50", "25,557,032", "4,089,184,256")],
)
def test_zoo_totals_need_no_weights(command, monkeypatch, name, parameters, work):
    monkeypatch.delattr(WeightsFile, "read")
    status, output, errors = command("show", name)
    assert (status, errors) == (0, "")
    assert f"{parameters} parameters, all trainable" in output and f"{work} multiply-adds" in output
    assert re.search(r"\nconv1 +ConvolutionLayer 7x7 +1x64x112x112 +9,408 +118 M\n", output)
    assert max(map(len, output.splitlines())) <= 80


def test_shared_weights_count_once_and_shared_work_each_time():
    for model in twins(), twins().initialized():
        summary = model.summary()
        assert counts(summary) == (156, 156, 8, 2 * 64 * 144)
        rows = {row.path: (row.parameters, row.multiply_adds) for row in summary.rows}
        assert rows["block"] == (156, 9216) and rows["block.conv"] == (148, 9216)
        assert rows["again"] == (0, 9216)
        assert summary.root.outputs == ((1, 8, 8, 8), (1, 4, 8, 8))
    tied = L.PipelineNetwork(layers=[conv("a", frozen=True), conv(weight=lb.Shared("a.weight"))])
    assert counts(tied.summary((4, 2, 2))) == (148, 0, 0, 2 * 4 * 144)


def test_multiply_adds_agree_with_the_cpu_engine():
    layers = [conv(stride=2), conv(groups=2), L.FullyConnectedLayer(outputs=5)]
    model = L.PipelineNetwork(input_shape=(3, 9, 9), layers=layers).initialized()
    plan = model.compile("cpu").prepared(Call((((1, 3, 9, 9), np.dtype("float32")),))).forward
    assert 2 * model.summary().multiply_adds == sum(step.flops for step in plan.schedule.steps)
    spread = L.TransposedConvolutionLayer(bands=6, window=2, stride=2, groups=2)
    assert spread.summary((4, 5, 5)).multiply_adds == 4 * 25 * 3 * 4


def test_a_switch_counts_only_the_layer_that_runs():
    wrong = conv(weight=np.ones((4, 7, 3, 3)))
    summary = L.SwitchLayer(mode="Fit", layers=[wrong, conv(window=1, padding=0)]).summary(
        (2, 3, 3)
    )
    assert [row.multiply_adds for row in summary.rows] == [72, 0, 72]
    assert summary.rows[1].outputs is None


def test_a_users_layer_has_its_own_work_and_that_of_its_layers():
    class Mixer(lb.Layer):
        inner: lb.Layer
        weight: lb.Weight = None

        def lower(self, scope, x):
            mixed = lb.ops.matmul(x, scope.weight("weight", (5, 2)))
            return scope.apply(L.GramianLayer(), scope.apply(self.inner, mixed))

    summary = Mixer(inner=conv(window=1, padding=0)).summary((3, 5))
    rows = [(row.name, row.parameters, row.multiply_adds) for row in summary.rows]
    assert rows == [("Mixer", 26, 30 + 24 + 32), ("inner", 16, 24)]
    assert len(Page(summary.page()).drawn()) == 2


@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: file.stem)
def test_every_kind_of_layer_is_listed_and_drawn(command, file):
    assert command("show", file)[0] == command("show", file, "-o", "m.html")[0] == 0
    summary, page = lb.load(file).summary(), Page(Path("m.html").read_text("utf-8"))
    assert len(page.drawn()) == len(summary.rows) > 0
    held = sum(tensor.array.size for tensor in lb.load(file).parameters().values())
    assert summary.parameters + summary.statistics == held


def test_where_the_input_shape_comes_from(command):
    free = L.PipelineNetwork(input_shape=(3, None, None), layers=[conv()])
    assert free.summary().root.inputs == ((1, 3, 224, 224),) and "224" in free.summary().note
    stated = free.replace(preprocessing=L.Preprocessing(resize=40, crop=(32, 24)))
    for model in stated, stated.replace(input_shape=None), L.PipelineNetwork(layers=[stated]):
        assert (model.summary().root.inputs, model.summary().note) == (((1, 3, 32, 24),), "")
    lb.save(stated, "m.json")
    assert "1x3x5x24 -> 1x4x5x24" in command("show", "m.json", "--input-shape", "3,5,any")[1]
    with pytest.raises(lb.ShapeError):
        free.initialized().summary((2, 8, 8))


def test_layers_are_listed_without_shapes():
    unshaped = twins(input_shape=None).summary()
    assert counts(unshaped) == (None, None, None, None)
    assert "--input-shape" in str(unshaped) and "BatchNormalizationLayer" in str(unshaped)
    assert counts(twins().initialized().replace(input_shape=None).summary()) == (156, 156, 8, None)
    narrow = L.FullyConnectedLayer(outputs=1, weight=np.ones((1, 6)), input_shape=(None,))
    assert narrow.summary().root.inputs == ((1, 6),)
    assert "no shapes for an input of 1x5" in narrow.replace(input_shape=(5,)).summary().note


@pytest.mark.parametrize("name", ["mobilenetv3-small", "efficientnet-b0", "vgg16"])
def test_a_zoo_model_has_a_line_a_layer_at_80_columns(command, name):
    lines = command("show", name)[1].splitlines()
    assert max(map(len, lines)) <= 80
    assert all(
        re.match(r" *\S+ +\w+(Layer|Network)", line) for line in lines[4:-4] if "--" not in line
    )


def test_a_long_name_is_never_cut(command, monkeypatch):
    lb.save(conv("n" * 70, input_shape=(4, 8, 8)), "m.json")
    assert re.search(r"\nn{70}\n +ConvolutionLayer", command("show", "m.json")[1])
    monkeypatch.setenv("COLUMNS", "200")
    assert re.search(r"\nn{70}  ConvolutionLayer", command("show", "m.json")[1])


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_names_stay_text(command, name):
    def named(text):
        layers = [conv(f"{text}1"), L.SharedLayer(layer=f"{text}1")]
        about = {"name": text, "description": text, "labels": [text], "inputs": [text]}
        return L.DAGNetwork(layers=layers, input_shape=(4, 8, 8), outputs=[f"{text}1"], **about)

    lb.save(named(name), "m.json")
    output = command("show", "m.json")[1]
    assert f"\n{printable(name)}1" in output and output.replace("\n", "").isprintable()
    for render in lb.Layer._repr_html_, lambda model: model.summary().page():
        text, plain = render(named(name)), render(named("plain"))
        assert text.replace("\n", "").isprintable()
        found, expected = (
            [e for e in Page(t).elements if e["tag"] != "code"] for t in (text, plain)
        )
        assert [e["tag"] for e in found] == [e["tag"] for e in expected]
        assert {*(key for e in found for key in e)} == {*(key for e in expected for key in e)}
    table = Page(named(name)._repr_html_())
    assert f"{printable(name)}1" in [e.get("text") for e in table.elements]
    assert Page(text).having("tag", "title")[0]["text"] == printable(name)
    whole, first, _ = Page(text).model()["layers"]
    assert dict(whole["fields"])["description"] == printable(name)
    assert first["name"] == f"{printable(name)}1"


FAMILY = "\N{MAN}\u200d\N{WOMAN}\u200d\N{GIRL}"
# Names with a half-space, wide and no-break spaces, joiners and a direction mark, and their widths.
WRITING = {
    "\u0645\u06cc\u200c\u0631\u0648\u0645": 5,
    "\u5165\u529b\u3000\u5c64": 8,
    "a\xa0b\u202fc": 5,
    FAMILY: 2,
    "\N{HEAVY BLACK HEART}\ufe0f\u200d\N{FIRE}": 2,
    "\u05d0\u200f1": 2,
}


def test_ordinary_writing_is_shown_as_it_is_in_aligned_columns(command):
    model = L.PipelineNetwork(layers=[conv(name) for name in WRITING], input_shape=(4, 8, 8))
    lb.save(model, "m.json")
    output = command("show", "m.json")[1]
    for name, width in WRITING.items():
        assert f"\n{name}{' ' * (10 - width)}ConvolutionLayer" in output
        assert name in model._repr_html_()
        assert name in [layer["label"][0] for layer in Page(model.summary().page()).drawn()]


def test_a_long_name_is_shortened_between_its_emoji():
    page = conv(FAMILY * 40).summary().page()
    shown = Page(page).drawn()[0]["label"][0]
    assert re.fullmatch(f"({FAMILY})+ ?\N{HORIZONTAL ELLIPSIS} ?({FAMILY})+", shown)


def test_controls_separators_overrides_and_surrogates_are_escaped():
    assert printable("\0\t\x7f\x85\u2028\u2029\u202a\u202d\u2069\udc80") == (
        r"\x00\t\x7f\x85\u2028\u2029\u202a\u202d\u2069\udc80"
    )


def test_only_an_earlier_page_is_replaced_unasked(command):
    page = Path("m.html")
    page.write_text("<!doctype html>\nmine")
    status, _, errors = command("show", "digits", "-o", page)
    assert status == 2 and "--overwrite" in errors and page.read_text().endswith("mine")
    assert command("show", "digits", "-o", page, "--overwrite") == (0, "wrote m.html\n", "")
    assert command("show", "resnet18", "-o", page)[0] == 0 and b"resnet18" in page.read_bytes()
    for wrong in "m.json", "absent/m.html":
        assert command("show", "digits", "-o", wrong)[0] == 2 and not Path(wrong).exists()


def test_a_notebook_gets_a_bounded_table_and_no_error():
    class Broken(lb.Layer):
        def lower(self, scope, x):
            raise KeyError

    assert "156 parameters" in twins()._repr_html_()
    assert Broken(input_shape=(1,))._repr_html_() is None
    long = L.PipelineNetwork(input_shape=(1,), layers=[L.ActivationLayer()] * 5001)._repr_html_()
    assert long.count("<tr") == 501 and "4,501 more layers" in long and "than 5,000 layers" in long


def test_a_repr_is_short():
    assert repr(L.BiasLayer(bias=np.ones(3))) == "BiasLayer(mode='Band', bias=Tensor(float64[3]))"
    assert len(repr(L.PipelineNetwork(layers=[conv()] * 99, labels=["cat"] * 999))) < 600


def test_rounding_carries_into_the_next_unit():
    numbers = 999, 1000, 999_499, 999_999, 4_089_184_256
    assert list(map(rounded, numbers)) == ["999", "1 k", "999 k", "1 M", "4.09 G"]


def test_a_text_model_with_integer_inputs_and_weights_under_keys_of_their_own():
    model = L.DAGNetwork(
        signature={"inputs": [{"name": "ids", "dtype": "int64", "shape": ["N", 6]}]},
        layers=[
            L.EmbeddingLayer(name="words", entries=50, outputs=8),
            L.ParameterLayer(name="positions", shape=(1, 6, 8)),
            L.SumLayer(name="add"),
            L.RecurrentLayer(name="lstm", units=4, direction="Both", bias=False),
        ],
        links={"add": ["words", "positions"]},
    )
    for summary in model.summary(), model.initialized().summary():
        assert [(row.kind, row.parameters, row.multiply_adds) for row in summary.rows] == [
            ("EmbeddingLayer 50x8", 400, 0),
            ("ParameterLayer", 48, 0),
            ("SumLayer", 0, 0),
            ("RecurrentLayer LSTM Both", 2 * 16 * (8 + 4), 6 * 2 * 16 * (8 + 4)),
        ]
    assert Page(summary.page()).drawn()[1]["weights"][0][1].endswith("stored as positions")


def test_attention_counts_its_two_products_and_its_projections():
    projections = {"query": 16, "key": 8, "value": 6, "output": 10}
    layer = L.AttentionLayer(mode="Cross", heads=4, key_heads=2, causal=True, **projections)
    summary = L.PipelineNetwork(layers=[layer]).summary([(5, 10), (7, 3)])
    attention, *inner = summary.rows
    assert [row.multiply_adds for row in inner] == [5 * 10 * 16, 7 * 3 * 8, 7 * 3 * 6, 5 * 12 * 10]
    products = attention.multiply_adds - sum(row.multiply_adds for row in inner)
    assert products == 4 * 5 * 7 * (4 + 3)
    assert attention.kind == "AttentionLayer Cross causal 4 heads"
    assert attention.parameters == 11 * 16 + 4 * 8 + 4 * 6 + 13 * 10


def test_classes_are_shortened_to_keep_a_deep_layer_on_one_line():
    model = L.LayerNormalizationLayer(name="post_attention_layernorm")
    for _ in range(4):
        model = L.PipelineNetwork(layers=[model])
    summary = model.summary((197, 768))
    assert re.search(r"layernorm  LayerNormalization  1x197x768", summary.text(80))
    assert re.search(r"layernorm  LayerNormalizationLayer  1x197x768", summary.text(90))


def test_the_advice_on_free_lengths_suits_the_model(command):
    ports = [{"name": name, "dtype": "int64", "shape": ["N", "T"]} for name in ("ids", "mask")]
    lb.save(L.ProductLayer(signature={"inputs": ports}), "m.json")
    note = lb.load("m.json").summary().note
    assert "--input-shape 224 --input-shape 224 or summary(input_shape=[(224,), (224,)])" in note
    assert "1x9 and 1x9 -> 1x9" in command("show", "m.json", *["--input-shape", "9"] * 2)[1]
