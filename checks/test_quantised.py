"""Real networks, quantised by ONNX Runtime's tools, against ONNX Runtime.

A last bit can round a value to the next integer, and that spreads through the later layers. So the
yardstick is not 1e-4, but how far the runtime is from itself, and from the network in floats.
"""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quant_pre_process

import layerbook as lb
from tests.conftest import shared  # noqa: F401 (a fixture)
from tests.helpers.quantized import quantize_statically, run_quantized, steps
from tests.helpers.zoo import from_hub, prepared


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def saved_and_loaded(network, folder):
    lb.save(network, folder / "model.json")
    return lb.load(folder / "model.json")


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_resnet18(layout, per_channel, shared, tmp_path):  # noqa: F811
    resnet, floats = from_hub("resnet18"), tmp_path / "floats.onnx"
    photos = sorted((shared / "photos").glob("*.jpg"))[:24]
    x = np.concatenate([prepared(photo, resnet.preprocessing) for photo in photos])
    lb.save(resnet, tmp_path / "exported.onnx")
    quant_pre_process(tmp_path / "exported.onnx", floats, skip_symbolic_shape=True)
    options = {"per_channel": per_channel, "activation_type": QuantType.QUInt8}
    path = quantize_statically(
        floats, tmp_path / "model.onnx", [{"input": x[:8]}], layout, **options
    )
    network, x = lb.load(path), x[8:]
    assert steps(network).count("Convolution") == 20 and len(steps(network)) < 120
    y, (plain,) = network.compile("cpu")(x), run_quantized(path, x, optimised=layout != "QDQ")
    np.testing.assert_array_equal(saved_and_loaded(network, tmp_path).compile("cpu")(x), y)
    print("from ONNX Runtime:", distance(y, plain))
    if layout == "QDQ":
        assert distance(y, plain) < 2 * distance(run_quantized(path, x, optimised=True)[0], plain)
    assert distance(y, plain) < distance(plain, run_quantized(floats, x)[0]) / 2


def nudged(path, target):
    """A copy in which each weight of the first normalisation is the next float up."""
    model = onnx.load(path)
    (tensor,) = (t for t in model.graph.initializer if t.name == "embeddings.LayerNorm.weight")
    values = np.nextafter(onnx.numpy_helper.to_array(tensor), np.inf)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, target)
    return target


def test_minilm(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    network, other = lb.load(path), nudged(path, tmp_path / "nudged.onnx")
    assert steps(network).count("DynamicFake") == 24 and len(steps(network)) < 120
    run, again = network.compile("cpu"), saved_and_loaded(network, tmp_path).compile("cpu")
    ours, own = [], []
    for seed, shape in enumerate([(1, 8)] * 5 + [(2, 64), (3, 128), (4, 96)] * 3):
        ids = np.random.default_rng(seed).integers(1000, 20000, shape)
        inputs = ids, np.ones_like(ids), np.zeros_like(ids)
        y, (expected,) = run(*inputs), run_quantized(path, *inputs, optimised=True)
        np.testing.assert_array_equal(again(*inputs), y)
        ours.append(distance(y, expected))
        own.append(distance(run_quantized(other, *inputs, optimised=True)[0], expected))
    print("from ONNX Runtime:", np.array(ours), "and itself after a nudge:", np.array(own))
    # A short text has few values, so as a rule none of them rounds the other way.
    assert np.median(ours[:5]) < 1e-5 and max(ours) < 2 * max(own)
