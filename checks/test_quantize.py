"""`quantize` on the zoo, judged on inputs that it has not seen. With -s, it prints the figures."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import layerbook as lb
from layerbook.inference.config import MAX_PIXELS
from layerbook.inference.images import opened, preprocessed
from tests.conftest import shared  # noqa: F401 (a fixture)

ROOT = Path(__file__).parents[1]
CLASSIFIERS = [
    "resnet18", "resnet50", "mobilenetv2", "mobilenetv3-small", "efficientnet-b0", "vgg16",
    "convnext-tiny", "vit-base",
]  # fmt: skip


def views(path, steps):
    """A photo, its mirror image, and two corners, which are harder since they cut the subject."""
    photo = Image.open(path)
    width, height = photo.size
    corners = (0, 0, width * 2 // 3, height * 2 // 3), (width // 3, height // 3, width, height)
    images = photo, ImageOps.mirror(photo), *map(photo.crop, corners)
    return np.stack([preprocessed(opened(each, MAX_PIXELS), steps, MAX_PIXELS) for each in images])


@pytest.mark.parametrize("many", [8, 100])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_best_class_stays_on_unseen_photos(name, many, shared, tmp_path):  # noqa: F811
    photos, model = sorted((shared / "photos").glob("*.jpg")), lb.load(name)
    small, report = lb.quantize(model, photos[::2][:many], report=True)
    lb.save(small, tmp_path / "small.json")
    small = lb.load(tmp_path / "small.json")
    batches = (views(photo, model.preprocessing) for photo in photos[1::2])
    agreement = np.mean([small(x).argmax(1) == model(x).argmax(1) for x in batches])
    print(f"\n{name}, from {many} photos: {agreement:.2%} on unseen ones\n{report}")
    assert agreement >= 0.97 and "Int8" in report.precisions.values()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 0.52 * report.original_size


def test_embeddings_stay_near_on_unseen_sentences():
    import transformers  # which the checks on photos do without

    model = lb.load("minilm")
    name = model.source.removeprefix("https://huggingface.co/")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    manual = " ".join((ROOT / "docs/architecture.md").read_text().split())
    sentences = re.findall(r"[A-Z][a-z ,]{30,150}\.", manual)
    samples, unseen = (
        dict(tokenizer(some, padding=True, return_tensors="np", return_token_type_ids=False))
        for some in (sentences[::2], sentences[1::2])
    )
    small, report = lb.quantize(model, samples, report=True)
    error = np.linalg.norm(small(unseen) - model(unseen)) / np.linalg.norm(model(unseen))
    print(f"\nminilm: an error of {error:.2g} on unseen sentences\n{report}")
    assert error < 0.03 and report.size < 0.5 * report.original_size
    assert "Int8" in report.precisions.values()
