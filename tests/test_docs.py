"""The manual's examples run, and what it says is there."""

import doctest
import re
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from layerbook.layers import base
from layerbook.layers.cudnn import band_reducer, pooling
from tests.helpers.zoo import from_hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_layer_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs/write_layers.py"))["page"]()
    assert (ROOT / "docs/layers.md").read_text() == written, "run python docs/write_layers.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
