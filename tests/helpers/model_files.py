"""What the tests of model files share: a small model, and ways to edit its files."""

import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy

import layerbook as lb
from layerbook.layers import ConvolutionLayer, FullyConnectedLayer, PipelineNetwork


def architecture():
    return PipelineNetwork(
        input_shape=(3, 8, 8),
        layers=[
            ConvolutionLayer(name="conv1", bands=8, window=3, activation="ReLU"),
            ConvolutionLayer(name="conv2", bands=16, window=3, bias=False),
            FullyConnectedLayer(name="fc", outputs=3),
        ],
    )


def model(seed=0):
    """Large enough to be saved with a weights file."""
    return architecture().initialized(seed)


def saved(folder, layer=None, name="model.json"):
    lb.save(layer or model(), folder / name)
    return folder / name


def weights_of(path):
    return path.parent / json.loads(path.read_bytes())["weights"]["file"]


def edit(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))
    return path


def give_weights(path, content):
    """Replace a model's weights file by these bytes or arrays, and keep the checksum right."""
    if isinstance(content, dict):
        content = safetensors.numpy.save({key: np.asarray(x) for key, x in content.items()})
    weights_of(path).write_bytes(content)
    return edit(path, lambda it: it["weights"].update(sha256=hashlib.sha256(content).hexdigest()))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def refusal(path, kind=lb.LayerbookError):
    with pytest.raises(kind) as caught:
        lb.load(path)
    return str(caught.value)
