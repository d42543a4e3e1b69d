"""`convert timm:NAME` and `transformers:NAME`, with stand-ins. checks/ has the real libraries."""

import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import layerbook as lb
from layerbook import pretrained
from layerbook.pretrained.checkpoint import Checkpoint, image


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_missing_library_is_named_with_its_extra(command, monkeypatch, tmp_path, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"layerbook.pretrained.from_{library}", raising=False)
    status, _, errors = command("convert", f"{library}:name", tmp_path / "m.json")
    assert status == 2 and f'pip install "layerbook[{library}]"' in errors


def test_a_wrong_output_is_refused_before_anything_is_loaded(command, tmp_path):
    assert "must end in .json or .onnx" in command("convert", "timm:name", tmp_path / "m.pt")[2]


class Residual(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.conv, self.size = torch.nn.Conv2d(3, 3, 1), size

    def forward(self, x):
        assert self.size in (None, x.shape[2])
        return {"logits": (self.conv(x) + x).mean((2, 3))}


@pytest.mark.parametrize(("size", "shape"), [(None, ("N", 3, "H", "W")), (8, ("N", 3, 8, 8))])
def test_sizes_are_free_where_the_module_allows(command, monkeypatch, tmp_path, size, shape):
    module, fields = Residual(size), {"labels": ["a", "b", "c"]}
    checkpoint = Checkpoint("timm", module, {"x": image((3, 8, 8))}, fields, input_name="input")
    monkeypatch.setattr(pretrained, "fetch", lambda _: checkpoint)
    status, output, errors = command("convert", "timm:name", tmp_path / "m.json", "--compare")
    assert status == 0 and "from the original in timm" in output
    assert ("takes only (N, 3, 8, 8)" in errors) == bool(size)
    model = lb.load(tmp_path / "m.json")
    assert model.signature.inputs[0].shape == shape
    assert (model.labels, [*model.parameters()]) == (("a", "b", "c"), [*module.state_dict()])
    assert model({"input": np.ones((5, 3, 8, 8), np.float32)}).shape == (5, 3)


def test_other_sizes_can_be_asked_for():
    checkpoint = Checkpoint("timm", Residual(None), {"x": image((3, 8, 8), is_free=False)}, {})
    checkpoint.resize([(3, 5, None)])
    assert checkpoint.network().signature.inputs[0].shape == ("N", 3, 5, "W")
    with pytest.raises(lb.FormatError, match=r"like those of x \(3, 5, 8\)"):
        checkpoint.resize([(5, 8)])
