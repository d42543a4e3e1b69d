"""Training with real models: the command from end to end, kills, and PyTorch's loss curve."""

import json
import random
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

import layerbook as lb

COMMAND = sys.executable, "-m", "layerbook"


@pytest.fixture
def digits(tmp_path, monkeypatch):
    """Pictures of three digits: 20 of each in `train`, and 20 more in `unseen`."""
    data = pytest.importorskip("sklearn.datasets").load_digits()
    monkeypatch.chdir(tmp_path)
    for digit in 0, 4, 7:
        for i, pixels in enumerate(data.images[data.target == digit][:160:4]):
            folder = tmp_path / ("train", "unseen")[i % 2] / f"digit {digit}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(pixels * 15)).resize((96, 96)).save(folder / f"{i}.jpg")


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "dinov2-small"])
def test_sixty_pictures_teach_a_zoo_model_three_classes(digits, name):
    subprocess.run([*COMMAND, "train", name, "train", "-o", "mine.json"], check=True)
    subprocess.run([*COMMAND, "run", "mine.json", "unseen", "-o", "rows.jsonl"], check=True)
    with open("rows.jsonl") as file:
        rows = [json.loads(line) for line in file]
    assert len(rows) == 60
    assert sum(row["predictions"][0]["label"] in row["input"] for row in rows) >= 54


def test_a_run_that_is_killed_again_and_again_gives_the_same_model(digits):
    words = [*COMMAND, "train", "mobilenetv3-small", "train", "-o", "mine.json", "--overwrite"]
    words += "--epochs", "6", "--whole-epochs", "6"
    subprocess.run(words, check=True)  # which also compiles the kernels
    start = time.monotonic()
    subprocess.run(words, check=True)
    seconds, expected = time.monotonic() - start, lb.load("mine.json")
    rng, kills = random.Random(0), 0
    while True:
        try:  # on a timeout, the process gets SIGKILL
            limit = rng.uniform(0.1, 0.5 + 0.02 * kills) * seconds
            subprocess.run([*words, "--checkpoint", "state"], check=True, timeout=limit)
            break
        except subprocess.TimeoutExpired:
            kills += 1
    assert kills >= 2 and lb.load("mine.json") == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("float64", 1e-9)])
@pytest.mark.parametrize(("optimizer", "rate"), [("SGD", 0.001), ("Adam", 0.0001)])
def test_resnet18_follows_pytorchs_loss_curve(optimizer, rate, dtype, tolerance):
    """Training magnifies rounding: by step 8, PyTorch's float32 is 1e-3 from its own float64."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    twin = timm.create_model("resnet18.a1_in1k", pretrained=True).train().to(getattr(torch, dtype))
    options = {"momentum": 0.9} if optimizer == "SGD" else {}
    theirs = getattr(torch.optim, optimizer)(twin.parameters(), rate, **options)
    ours = lb.Trainer(lb.load("resnet18"), optimizer=optimizer, learning_rate=rate, device="cpu")
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((4, 16, 3, 96, 96), dtype), rng.integers(0, 5, (4, 16))
    for step in range(8):
        inputs, targets = x[step % 4], y[step % 4]
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(inputs)), torch.tensor(targets))
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert ours.step(inputs, targets) == pytest.approx(loss.item(), rel=tolerance)
    np.testing.assert_allclose(ours.model["bn1.running_var"], twin.bn1.running_var, rtol=1e-3)
