"""Commands show a model's signature, and take sizes and types that it accepts."""

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.cli import convert

# It takes only lengths that are a multiple of 5, which 224 is not.
FRAMES = L.PipelineNetwork(
    signature={
        "inputs": [{"name": "audio", "dtype": "int16", "shape": ["N", "T"]}],
        "outputs": [{"name": "frames"}],
    },
    layers=[L.ReshapeLayer(shape=(0, -1, 5))],
)
TAKES, GIVES = "audio: int16 (N, T)", "frames: int16 (N, T//5, 5)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    lb.save(FRAMES, "model.json")


def test_show_and_check_give_the_signature(command):
    summary = FRAMES.summary()
    assert summary.root.inputs == ((1, 225),) and "T = 225" in summary.note
    views = summary.page(), FRAMES._repr_html_()
    for text in *views, command("show", "model.json")[1], command("check", "model.json")[1]:
        assert TAKES in text and GIVES in text


def test_show_takes_a_fixed_batch_and_a_limited_length():
    model = L.DAGNetwork(
        signature={"inputs": [{"name": "x", "shape": [3, "T"]}]},
        layers=[
            L.ConstantLayer(name="table", value=np.ones((1, 77), "f")),
            L.SliceLayer(name="cut", axis=1, stop="T"),
            L.SumLayer(name="add"),
        ],
        links={"table": [], "add": ["x", "cut"]},
    )
    summary = model.summary()
    assert summary.root.inputs == ((3, 56),) and "for a batch of 3" in summary.text(200)


def test_bench_takes_a_size_that_the_model_accepts(command, monkeypatch):
    monkeypatch.setattr("layerbook.cli.bench._peak", lambda threads: 1e9)
    assert "ms for (2, 225)" in command("bench", "model.json", "--batch-size", 2)[1]


def test_compare_tries_several_sizes(command):
    status, output, _ = command("convert", "model.json", "new.json", "--compare")
    assert status == 0
    assert all(f"int16 {shape}: 0" in output for shape in [(2, 225), (3, 5), (5, 20), (1, 305)])


def test_compare_finds_a_fault_that_shows_at_one_size(command, monkeypatch):
    truncated = FRAMES.replace(layers=[L.SliceLayer(axis=1, stop=300), *FRAMES.layers])
    monkeypatch.setattr(convert, "save", lambda it, path: lb.save(truncated, path))
    status, output, _ = command("convert", "model.json", "new.json", "--compare")
    assert status == 1 and "(2, 225): 0" in output and "(1, 305): inf" in output


def test_compare_checks_a_freed_batch_against_the_file_at_its_own(command):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[2,3] x) => (float[2,3] y) {y = Abs(x)}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    status, output, _ = command("convert", "m.onnx", "new.json", "--compare")
    assert status == 0 and "(2, 3): 0" in output and "(10, 3): 0" in output
