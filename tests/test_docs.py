"""The manual's examples run, and what it says is there."""

import doctest
import re
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import layerbook as lb
from layerbook.layers import base
from layerbook.layers.cudnn import band_reducer, pooling
from tests.helpers.jobs import paint
from tests.helpers.zoo import from_hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_THE_REFERENCE = "fine-tuning.md", "editing.md", "recipes.md"  # to spare compiling their kernels


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "models.md",
        "training.md",
        "files.md",
        "running.md",
        "serving.md",
        "attention.md",
        "recurrence.md",
        "pytorch.md",
        "quantisation.md",
        *ON_THE_REFERENCE,
    ],
)
def test_examples_run(name, tmp_path, monkeypatch):
    (text,) = (page.read_text() for page in PAGES if page.name == name)
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    if "resnet18" in "".join(examples):
        from_hub("resnet18")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base, "REGISTRY", base.REGISTRY.copy())
    base.REGISTRY.pop("GateLayer", None)
    Path("photos").mkdir(), Path("scans").mkdir(), Path("examples").mkdir()
    for copy in "cat.png", "examples/cat.png", "photos/cat.png", "scans/cat.tif":
        shutil.copy(ROOT / "examples/cat.png", copy)
    if name in ON_THE_REFERENCE:
        from_hub("mobilenetv3-small"), pytest.importorskip("torch", reason="needs PyTorch")
        monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
        for i in range(6):
            paint(f"pets/{'ab'[i // 3]}/{i}.png", i // 3, level=255 - i)
    for config in re.findall(r'```json\n(\{\s*"model".*?)```', text, re.DOTALL):
        Path("job.json").write_text(config)
    exec("\n".join(examples), {"__name__": "manual"})


def test_the_web_service():
    from fastapi.testclient import TestClient

    from_hub("resnet18")
    text, service = (ROOT / "docs/serving.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1], service)
    kind = {"Content-Type": "application/octet-stream"}
    post = partial(TestClient(service["app"], headers=kind).post, "/predict")
    cat = ROOT / "examples/cat.png"
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda body: post(content=body), [cat.read_bytes()] * 3)
    assert [answer.json()[0]["label"] for answer in answers] == ["Egyptian cat"] * 3
    refusal = post(content=bytes(cat))
    assert refusal.status_code == 422 and "not an image" in refusal.text


@pytest.mark.parametrize("module", [pooling, band_reducer])
def test_docstring_examples_run(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize("name", ["layers", "ops"])
def test_the_reference_is_up_to_date(name):
    written = runpy.run_path(str(ROOT / f"docs/write_{name}.py"))["page"]()
    assert (ROOT / f"docs/{name}.md").read_text() == written, f"run python docs/write_{name}.py"


def test_style_transfer_brings_a_photo_nearer_to_the_styles_colours(tmp_path, monkeypatch):
    vgg = from_hub("vgg16")
    monkeypatch.setattr(lb, "load", {"vgg16": vgg}.get)  # so that it is read only once
    monkeypatch.setenv("LAYERBOOK_DEVICE", "reference")
    paint(style := tmp_path / "blue.png", 2)
    main = runpy.run_path(str(ROOT / "examples/style_transfer.py"))["main"]
    main(ROOT / "examples/cat.png", tmp_path / "out.png", style, side=24, steps=8)
    before, after = (Image.open(path) for path in (ROOT / "examples/cat.png", tmp_path / "out.png"))
    assert after.size == (24, 16)
    assert np.mean(after, (0, 1))[2] > np.mean(before, (0, 1))[2] + 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
