"""Jobs on real models, against what transformers and PyTorch give for the same files."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

import layerbook as lb
from layerbook import pretrained

CAT = Path(__file__).parents[1] / "examples/cat.png"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A gripping, tender film.",
    "Dull; I left early",
    'She said "never again",\nand meant it',
    "Naïve café décor, 東京, 🙂",
    "ok",
    "It goes on and on, and then on again. " * 70,
    *(" ".join(["not", "bad", "really"][: 1 + i % 3] * i) for i in range(1, 40)),
]


@pytest.fixture
def photos(tmp_path):
    """The cat, as a phone stores it in each way up, and in a folder inside."""
    (folder := tmp_path / "photos" / "inner").mkdir(parents=True)
    cat = Image.open(CAT).convert("RGB").resize((1001, 667), Image.Resampling.BICUBIC)
    turns = {1: 0, 3: 180, 6: 90, 8: 270}
    for orientation, degrees in turns.items():
        (exif := Image.Exif())[274] = orientation
        place = folder if orientation == 8 else folder.parent
        cat.rotate(degrees, expand=True).save(place / f"{orientation}.jpg", exif=exif, quality=95)
    return folder.parent


def upright(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def test_an_embedder_that_was_saved_with_its_pretraining_head():
    name = "sentence-transformers/all-mpnet-base-v2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    with torch.no_grad():
        mean = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state[0].mean(0)
    found = pretrained.fetch(f"transformers:{name}").network().predict(TEXTS[0])
    assert np.allclose(found, mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize("source", ["detr-resnet50", "transformers:facebook/detr-resnet-50"])
def test_detr(source, photos):
    model = pretrained.fetch(source).network() if ":" in source else source
    detect = transformers.pipeline("object-detection", "facebook/detr-resnet-50")
    rows = lb.run(model=model, inputs=photos).rows
    assert len(rows) == 4
    for row in rows:
        expected = sorted(detect(upright(row.input), threshold=0.5), key=lambda d: -d["score"])
        assert [d.label for d in row.detections] == [d["label"] for d in expected] != []
        for ours, theirs in zip(row.detections, expected):
            assert ours.score == pytest.approx(theirs["score"], abs=1e-3)
            assert ours.box == pytest.approx(tuple(theirs["box"].values()), abs=2)


@pytest.mark.parametrize("source", ["minilm", f"transformers:{MINILM}"])
def test_minilm(source, tmp_path):
    model = pretrained.fetch(source).network() if ":" in source else lb.load(source)
    assert (model.tokenizer.max_tokens, model.tokenizer.padding) == (256, "Masked")
    lb.save(model, tmp_path / "model.json")
    lines = [text.replace("\n", " ") for text in TEXTS]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    lb.run(model=tmp_path / "model.json", inputs=tmp_path / "lines.txt", output=tmp_path / "y.npy")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(lines, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(MINILM)(**tokens).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * tokens.attention_mask[..., None]).sum(1))
    assert np.abs(np.load(tmp_path / "y.npy") - expected.numpy()).max() < 1e-5


@pytest.mark.parametrize("source", ["distilbert-sst2", f"transformers:{SENTIMENT}"])
def test_sentiment(source, tmp_path):
    model = pretrained.fetch(source).network() if ":" in source else source
    with open(tmp_path / "reviews.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Id", "Review"), *enumerate(TEXTS)])
    output = tmp_path / "out.jsonl"
    lb.run(model=model, inputs=tmp_path / "reviews.csv", column="review", output=output)
    expected = transformers.pipeline("text-classification", SENTIMENT)(TEXTS, truncation=True)
    for line, theirs in zip(output.read_text().splitlines(), expected, strict=True):
        best = json.loads(line)["predictions"][0]
        assert best["label"] == theirs["label"]
        assert best["score"] == pytest.approx(theirs["score"], abs=1e-4)


def test_pairs_of_texts():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Where is Paris?", text) for text in ("Paris is in France.", *TEXTS[:6])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(*map(list, zip(*pairs)), padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**tokens)
    found = pretrained.fetch(f"transformers:{name}").network().predict(pairs)
    assert np.abs(np.array(found) - expected.logits.numpy()).max() < 1e-3


def test_speech(tmp_path):
    import soundfile

    name = "facebook/wav2vec2-base-960h"
    sound = np.sin(np.arange(12_000) ** 1.3 / 90).astype(np.float32) / 4
    soundfile.write(tmp_path / "a.wav", sound, 16_000, "FLOAT")
    checkpoint = pretrained.fetch(f"transformers:{name}")
    (row,) = lb.run(model=checkpoint.network(), inputs=tmp_path).rows
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    (expected,) = checkpoint(
        [extractor(sound, sampling_rate=16_000, return_tensors="np").input_values]
    )
    assert np.abs(row.values - expected[0]).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("resize", [None, 200])
def test_masks(resize, photos, tmp_path):
    """The weights are random, with statistics from a photo so that many classes appear."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    torch.manual_seed(0)
    module = lraspp_mobilenet_v3_large(weights_backbone=None)
    steps = {"resize": resize and (resize, resize)}
    x = torch.tensor(lb.layers.PipelineNetwork(layers=[]).preprocess(CAT, preprocessing=steps))
    with torch.no_grad():
        for _ in range(60):
            module(x)
        module.classifier.low_classifier.bias -= module.eval()(x)["out"].mean((0, 2, 3))
    free = {"input": {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}}
    example = torch.zeros(1, 3, *((resize,) * 2 if resize else (667, 1001)))
    model = lb.from_torch(module.eval(), example, dynamic_shapes=free if resize else None)
    lb.run(
        model=model, inputs=photos, task="Segment", preprocessing=steps, output=tmp_path / "masks"
    )
    for path in photos.rglob("*.jpg"):
        photo = upright(path)
        pixels = photo.resize((resize, resize), Image.Resampling.BILINEAR) if resize else photo
        with torch.no_grad():
            logits = module(torch.tensor(np.array(pixels)).permute(2, 0, 1)[None] / 255)["out"]
        scores = torch.nn.functional.interpolate(logits, photo.size[::-1], mode="bilinear")[0]
        mask = np.array(
            Image.open(tmp_path / "masks" / path.relative_to(photos).with_suffix(".png"))
        )
        differs = mask != scores.argmax(0).numpy()
        first, second = scores.topk(2, dim=0).values.numpy()
        assert len(np.unique(mask)) > 3
        # Only where two classes tie, to rounding, may the choice differ.
        assert (first - second)[differs].max(initial=0) < 1e-4 * scores.abs().max()
        assert differs.mean() < 1e-4
