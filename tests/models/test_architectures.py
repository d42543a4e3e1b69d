"""The zoo's larger files, without their weights. checks/test_zoo.py has their answers."""

import json
from math import prod

import pytest

from layerbook import models
from layerbook.layers.batching import Batching
from layerbook.layers.lowering import Trace
from layerbook.layers.tree import Tree
from layerbook.ops.graph import FLOAT, placeholder
from layerbook.serialization import reading

IMAGE, TEXT = [(3, 224, 224)], [(9,), (9,)]


@pytest.mark.parametrize(
    ("name", "samples", "outputs", "size", "key"),
    [
        (
            "vit-base",
            IMAGE,
            [(2, 1000)],
            86_567_656,
            "vit.encoder.layer.11.attention.output.dense.bias",
        ),
        ("convnext-tiny", [(3, 97, 130)], [(2, 1000)], 28_589_128, "stages.2.blocks.8.gamma"),
        (
            "dinov2-small",
            [(3, 100, 153)],
            [(2, 384)],
            22_056_192,
            "encoder.layer.0.layer_scale1.lambda1",
        ),
        (
            "detr-resnet50",
            IMAGE,
            [(2, 100, 92), (2, 100, 4)],
            41_631_008,
            "model.decoder.layers.5.fc1.bias",
        ),
        ("minilm", TEXT, [(2, 384)], 22_565_376, "encoder.layer.5.attention.self.key.weight"),
        ("distilbert-sst2", TEXT, [(2, 2)], 66_955_010, "distilbert.embeddings.LayerNorm.bias"),
    ],
)
def test_each_has_its_makers_weights_and_keeps_samples_apart(name, samples, outputs, size, key):
    path = models.files()[name]
    model = reading.read(json.loads(path.read_bytes()) | {"weights": None}, [], path.parent)
    trace = Trace(Tree(model))
    results = trace.lower([placeholder((2, *shape), FLOAT) for shape in samples], FLOAT)
    assert [y.shape for y in results] == outputs
    assert key in trace.slots
    assert sum(prod(slot.value.shape) for slot in trace.slots.values()) == size
    assert Batching.of(model, samples).is_safe
