"""The zoo's transformers, and ConvNeXt, against timm and transformers with the same weights."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import layerbook as lb
from checks.helpers import CAT, assert_prepares_as
from layerbook.cli.convert import difference
from tests.helpers.onnx_files import outputs, runtime

SENTENCES = ["A fine film.", "It was far too long, and nobody in it seemed to care.", "Hm"]


def repository(model):
    return model.source.removeprefix("https://huggingface.co/")


def original(model, kind):
    return kind.from_pretrained(repository(model)).eval()


def images(*shapes):
    """Of a photo, turned. On noise, float32 rounding alone moves PyTorch's DETR by 6e-5."""
    photo, calls = Image.open(CAT), []
    for n, height, width in shapes:
        pixels = np.float32([photo.rotate(30 * i).resize((width, height)) for i in range(n)])
        calls.append([pixels.transpose(0, 3, 1, 2) / 64 - 2])
    return calls


def texts(model):
    """Padded batches, and one that is as long as the model allows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository(model))
    batches = SENTENCES, SENTENCES[:1], [SENTENCES[1] * 50, SENTENCES[0]]
    options = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "np"}
    encoded = [tokenizer(batch, **options) for batch in batches]
    return [[each["input_ids"], each["attention_mask"]] for each in encoded]


@pytest.fixture
def agrees(tmp_path):
    """Compares the model on the CPU, and its export in ONNX Runtime, with a function of tensors."""

    def check(model, function, calls):
        lb.save(model, path := tmp_path / "model.onnx")
        runs = model.compile("cpu"), runtime(path)
        path.unlink()
        for inputs in calls:
            with torch.no_grad():
                expected = [y.numpy() for y in outputs(function(*map(torch.tensor, inputs)))]
            actual = outputs(runs[0](*inputs)), runs[1](*inputs)
            assert max(difference(each, expected) for each in actual) < 1e-4

    return check


def assert_has_the_processors_steps(model):
    processor = transformers.AutoImageProcessor.from_pretrained(repository(model), backend="pil")
    assert_prepares_as(model.preprocessing, lambda image: processor(image)["pixel_values"][0])


def test_vit_base(agrees):
    model = lb.load("vit-base")
    module = original(model, transformers.ViTForImageClassification)
    agrees(model, lambda x: module(x).logits, images((1, 224, 224), (2, 224, 224)))
    assert_has_the_processors_steps(model)
    assert model.predict(CAT)[0].label == "Egyptian cat"


def test_convnext_tiny(agrees):
    model = lb.load("convnext-tiny")
    module = timm.create_model(f"hf-hub:{repository(model)}", pretrained=True).eval()
    agrees(model, module, images((1, 224, 224), (3, 97, 130)))
    settings = timm.data.resolve_model_data_config(module)
    assert_prepares_as(model.preprocessing, timm.data.create_transform(**settings))
    assert model.predict(CAT)[0].label in ("Egyptian cat", "tabby", "tiger cat")


def test_dinov2_small(agrees):
    model = lb.load("dinov2-small")
    module = original(model, transformers.Dinov2Model)
    calls = images((1, 224, 224), (3, 100, 153), (1, 518, 518))
    agrees(model, lambda x: module(x).pooler_output, calls)
    assert_has_the_processors_steps(model)


def test_detr_resnet50(agrees):
    model = lb.load("detr-resnet50")
    module = original(model, transformers.DetrForObjectDetection)
    agrees(model, lambda x: module(x)[:2], images((1, 320, 416), (2, 225, 130)))
    assert_has_the_processors_steps(model)
    assert model.labels[:-1] == tuple(name for _, name in sorted(module.config.id2label.items()))


def test_minilm(agrees):
    model = lb.load("minilm")
    module = original(model, transformers.BertModel)

    def embedding(ids, mask):
        total = (module(ids, mask).last_hidden_state * mask[..., None]).sum(1)
        return torch.nn.functional.normalize(total / mask.sum(1, keepdim=True))

    agrees(model, embedding, texts(model))


def test_distilbert_sst2(agrees):
    model = lb.load("distilbert-sst2")
    module = original(model, transformers.DistilBertForSequenceClassification)
    agrees(model, lambda ids, mask: module(ids, mask).logits, texts(model))
    assert dict(enumerate(model.labels)) == module.config.id2label
