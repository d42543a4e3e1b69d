"""`layerbook convert timm:NAME` and `transformers:NAME`, on the hub's models and on tiny ones."""

import json
import pickle
from pathlib import Path

import pytest
import timm
import torch
import transformers as tf
import typer

import layerbook as lb
from checks.helpers import assert_prepares_as
from layerbook import pretrained
from layerbook.cli.convert import convert
from layerbook.pretrained import from_timm, processors

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
LABELS = {"id2label": {0: "no", 1: "yes", 2: "maybe"}}
TOKENS = ["input_ids", "attention_mask"]


def converted(source, path):
    """Fails unless the file agrees with the original to 1e-4, at several batches and sizes."""
    try:
        convert(source, str(path), compare=True)
    except typer.Exit:
        pytest.fail("the converted model differs")
    return lb.load(path)


def names(ports):
    return [port.name for port in ports]


def test_a_timm_model_comes_as_the_zoo_has_it(tmp_path):
    name = "mobilenetv3_small_100.lamb_in1k"
    model, known = converted(f"timm:{name}", tmp_path / "m.json"), lb.load("mobilenetv3-small")
    assert model.signature.inputs[0].shape == ("N", 3, "H", "W")
    assert model.parameters() == known.parameters()
    for field in "preprocessing", "labels", "scores", "source":
        assert getattr(model, field) == getattr(known, field)
    assert model.licence == "apache-2.0"


@pytest.mark.parametrize(
    ("changes", "is_expressed"),
    [
        ({}, True),
        ({"crop_mode": "squash", "input_size": (3, 96, 64), "interpolation": "bilinear"}, True),
        ({"crop_mode": "border"}, False),
        ({"input_size": (3, 96, 64)}, False),
    ],
)
def test_timms_preprocessing(changes, is_expressed):
    data = timm.data.resolve_data_config({"crop_pct": 0.9}) | changes
    steps = from_timm._preprocessing(data)
    assert bool(steps) == is_expressed
    if steps:
        assert_prepares_as(steps, timm.data.create_transform(**data))


@pytest.mark.parametrize(
    "kind",
    ["ViT", "DeiT", "CLIP", "Bit", "ConvNext", "PoolFormer", "MobileViT", "Segformer", "Detr"],
)
def test_an_image_processors_steps(tmp_path, kind):
    sizes = {"size": {"shortest_edge": 288}} if kind == "MobileViT" else {}  # as its checkpoints
    (processor := getattr(tf, f"{kind}ImageProcessorPil")(**sizes)).save_pretrained(tmp_path)
    steps, _ = processors.read(str(tmp_path), tf.ViTConfig())
    assert_prepares_as(steps, lambda image: processor(image)["pixel_values"][0])


def test_a_processor_that_cannot_be_expressed_is_left_out(tmp_path):
    tf.ViTModel(tf.ViTConfig(**SMALL)).save_pretrained(tmp_path)
    tf.GLPNImageProcessorPil().save_pretrained(tmp_path)
    checkpoint = pretrained.fetch(f"transformers:{tmp_path}")
    assert checkpoint.fields["preprocessing"] is None and "no preprocessing" in checkpoint.notes[0]


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "outputs"),
    [
        ("BertForSequenceClassification", LABELS, [*TOKENS, "token_type_ids"], ["logits"]),
        (
            "RobertaForQuestionAnswering",
            {"type_vocab_size": 1},
            TOKENS,
            ["start_logits", "end_logits"],
        ),
        ("LlamaForCausalLM", {"vocab_size": 128}, TOKENS, ["logits"]),
        (
            "T5ForConditionalGeneration",
            {"num_decoder_layers": 1},
            [*TOKENS, "decoder_input_ids"],
            ["logits"],
        ),
        ("ViTForImageClassification", LABELS | {"image_size": 32}, ["pixel_values"], ["logits"]),
        ("Wav2Vec2ForCTC", {"conv_dim": [8] * 7}, ["input_values"], ["logits"]),
    ],
)
def test_the_checkpoints_head_is_converted(tmp_path, kind, settings, inputs, outputs):
    torch.manual_seed(0)
    kind = getattr(tf, kind)
    (module := kind(kind.config_class(**SMALL, **settings))).save_pretrained(tmp_path)
    model = converted(f"transformers:{tmp_path}", tmp_path / "m.json")
    assert (names(model.signature.inputs), names(model.signature.outputs)) == (inputs, outputs)
    assert set(model.parameters()) <= set(module.state_dict())
    assert model.labels == (("no", "yes", "maybe") if "id2label" in settings else None)
    first = model.signature.inputs[0].shape
    assert first in (("N", "T"), ("N", 3, 32, 32))


def test_the_file_may_be_onnx(tmp_path):
    config = tf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4, **LABELS)
    tf.ConvNextForImageClassification(config).save_pretrained(tmp_path)
    tf.ConvNextImageProcessorPil(size={"shortest_edge": 64}).save_pretrained(tmp_path)
    model = converted(f"transformers:{tmp_path}", tmp_path / "m.onnx")
    assert (model.preprocessing.resize, model.labels[1], model.scores) == (73, "yes", "Logits")


@pytest.fixture
def bert(tmp_path):
    """A folder with a model, and a function that changes its config and gives the refusal."""
    tf.BertModel(tf.BertConfig(**SMALL)).save_pretrained(tmp_path)

    def refusal(**changes):
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        with pytest.raises(lb.FormatError) as caught:
            pretrained.fetch(f"transformers:{tmp_path}")
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("model_type", ["bert", "own"])
def test_a_repositorys_code_is_not_run(bert, tmp_path, model_type):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Own"}
    assert "own code" in bert(model_type=model_type, architectures=["Own"], auto_map=classes)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_of_more_than_tensors_is_not_loaded(bert, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(), 2))
    assert "cannot load" in bert()
    assert not (tmp_path / "ran").exists()


def test_a_head_without_weights_is_refused(bert):
    assert "classifier.weight" in bert(architectures=["BertForSequenceClassification"])
