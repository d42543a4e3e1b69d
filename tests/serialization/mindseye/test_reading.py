"""What an imported model looks like, and what is refused."""

import json
import struct
import zipfile

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.serialization import mindseye
from layerbook.serialization.mindseye import archive, reader, tensors
from tests.helpers.mindseye_files import (
    cudnn,
    dense,
    encoded,
    in_a_row,
    java,
    layer,
    network,
    read,
    write_zip,
    xy,
)


def square(**fields):
    return java("SqActivationLayer", **fields)


def pooling(**fields):
    sizes = xy(window=(2, 2), stride=(2, 2), padding=(0, 0))
    return cudnn("PoolingLayer", **{"mode": 0} | sizes | fields)


def problems(document):
    with pytest.raises(lb.FormatError) as caught:
        read(document)
    return caught.value.problems


def test_only_mindseye_classes_are_recognised():
    assert mindseye.is_mindseye(square())
    assert not any(map(mindseye.is_mindseye, [{"class": "PoolingLayer"}, {"class": 1}, {}, [], 1]))


def test_simple_classes_become_one_plain_layer():
    reducer = cudnn("BandReducerLayer", mode=2, alpha=2.0, precision="Float", isFrozen=True)
    assert read(reducer) == L.BandReducerLayer(mode="Avg", alpha=2, precision="Float", frozen=True)
    assert read(pooling()) == L.PoolingLayer(padding="SameUpper", precision="Double")
    filters = np.arange(9.0).reshape(1, 3, 3)
    fields = {"inputBands": 1, "outputBands": 1, **xy(stride=(1, 1))}
    assert read(cudnn("conv.ConvolutionLayer", filter=filters, **fields)) == L.ConvolutionLayer(
        bands=1, window=3, padding=1, weight=8 - filters[None], bias=False, precision="Double"
    )


def test_a_chain_becomes_a_pipeline_of_plain_layers():
    model = read(in_a_row(dense(np.eye(2)), java("BiasLayer", bias=[1, 2]), java("SoftmaxLayer")))
    assert type(model) is L.PipelineNetwork
    assert [type(x) for x in model.layers] == [L.FullyConnectedLayer, L.BiasLayer, L.SoftmaxLayer]
    assert list(model.parameters()) == ["fully_connected1.weight", "bias1.bias"]


def test_names_come_from_labels_then_names_then_classes():
    layers = [
        square(name="overruled"),
        square(name="conv1/7x7.s2:\x1b"),
        pooling(name="MaxPooling [2/2 x 2/2]"),
        square(name="SqActivationLayer/cafdb95d-7ae7-410f-9b00-000000000001"),
        square(name="sq_activation1"),
        square(name="hidden"),
        java("VariableLayer", inner=square(name="wrapped")),
    ]
    model = read(network(1, *((x, i) for i, x in enumerate(layers)), labels={"hidden": 1}))
    assert [x.name for x in model.layers] == [
        "hidden", "conv1/7x7_s2__", "pooling1", "sq_activation2", "sq_activation1", "hidden_1",
        "wrapped",
    ]  # fmt: skip


def test_a_layer_used_twice_stays_shared_and_a_frozen_one_frozen():
    twice, fixed = dense([[2.0]], name="twice"), dense([[5.0]], name="fixed", isFrozen=True)
    model = lb.from_json(read(in_a_row(twice, fixed, twice)).to_json())
    assert list(model.parameters()) == ["twice.weight", "fixed.weight"]
    y, backward = model.compile("reference").vjp(np.ones((1, 1)))
    gradients = backward(np.ones((1, 1))).parameters
    assert y.item() == 20 and {k: g.item() for k, g in gradients.items()} == {"twice.weight": 20}


def test_key_order_and_unused_nodes_do_not_matter():
    document = network(1, (square(), 0), (java("MaxMetaLayer"), 0), (java("SumInputsLayer"), 0, 1))
    turned = {k: dict(reversed(v.items())) if type(v) is dict else v for k, v in document.items()}
    assert read(turned) == read(document)
    assert read(document).compile("reference")(np.array([[3.0]])).item() == 12


def test_a_long_network_needs_no_recursion():
    nodes = [(cudnn("SumInputsLayer"), i, 0) for i in range(5000)]
    assert read(network(1, *nodes)).compile("reference")(np.ones((1, 1))).item() == 5001


def test_every_unsupported_class_and_bad_layer_is_named_at_once():
    hidden = layer("layers.LoggingWrapperLayer", inner=java("UnpoolingLayer"))
    bad = pooling(mode=1, name="first")
    noise = java("DropoutNoiseLayer")
    found = problems(in_a_row(noise, bad, in_a_row(hidden), noise | {"id": "again"}))
    assert [line.rpartition(".")[2] for line in found[:3]] == [
        "DropoutNoiseLayer", "LoggingWrapperLayer", "UnpoolingLayer",
    ]  # fmt: skip
    assert found[3:] == (f"layers.{bad['id']}.mode: needs 0 or 2, got 1 (PoolingLayer first)",)


def looped():
    document = in_a_row(square(), square())
    return document | {"links": {node: [document["head"]] for node in document["nodes"]}}


def nested(depth):
    return square() if depth == 0 else in_a_row(nested(depth - 1))


def bias(tensor):
    return java("BiasLayer", bias=tensor)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (pooling(windowX=None), "windowX: this field is required"),
        (pooling(strideY=True), "strideY: needs a whole number from 1, got True"),
        (pooling(strideY=10**9), "strideY: the limit is 256"),
        (pooling(alpha=10**400), "alpha: needs a finite number"),
        (pooling(precision="Half"), "precision: needs Double or Float"),
        (java("GaussianActivationLayer", mean=0, stddev=1e-300), "past what ActivationLayer"),
        (cudnn("ImgTileAssemblyLayer", rows=10**6, columns=10**6), "the limit is 4096 tiles"),
        (dense(np.ones((2, 3))) | {"weights": [[1, 1]] * 3}, "needs shape (2, 3), got (3, 2)"),
        (looped(), "depends on itself"),
        (in_a_row(square()) | {"head": "lost"}, "head: there is no node 'lost'"),
        (nested(64), "nested more than 64 deep"),
        (bias([[1], [1, 2]]), "lists of equal length"),
        (bias([]), "needs some values, got 0"),
        (bias(encoded([3], "Float", bytes(8))), "needs 12 bytes, and its base64 has 8"),
        (bias(encoded([10**6] * 2, "Float", b"")), "the limit is 2,147,483,647 values"),
        (bias({"length": [1], "precision": "Float", "resource": "r"}), "load the zip"),
    ],
)
def test_a_mistake_says_where_it_is(document, message):
    assert message in "\n".join(problems(document))


def test_the_deepest_nesting_allowed_runs_and_is_saved():
    model = lb.from_json(read(nested(63)).to_json())
    assert model.compile("reference")(np.array([[3.0]])).item() == 9


def test_layers_are_counted_as_translated(monkeypatch):
    monkeypatch.setattr(reader, "MOST_LAYERS", 100)
    many = [java("NthPowerActivationLayer", power=0.5) for _ in range(10)]
    assert "100 layers at most" in problems(in_a_row(*many))[0]


def resource(count):
    return bias({"length": [count], "precision": "Double", "resource": "r"})


def test_base64_wins_over_a_resource_and_unused_entries_are_ignored(tmp_path):
    document = bias(encoded([1], "Float", struct.pack(">f", 2.5)) | {"resource": "r"})
    model = lb.load(write_zip(tmp_path / "m.zip", document, r=bytes(4), spare=b"?"))
    assert model.bias == lb.Tensor(np.float32([2.5]))


def test_zip_mistakes(tmp_path):
    def refused(message, *parts, **resources):
        with pytest.raises(lb.FormatError, match=message):
            lb.load(write_zip(tmp_path / "m.zip", *parts, **resources))

    refused("needs one zip entry named 'r', got 0", resource(2))
    refused("needs 16 bytes, and entry 'r' has 1000000", resource(2), r=bytes(10**6))
    refused("stored or deflated", resource(2), zipfile.ZIP_BZIP2, r=bytes(16))
    refused("a MindsEye model is a JSON object", [])
    whole = write_zip(
        tmp_path / "m.zip", resource(1), zipfile.ZIP_STORED, r=b"abcdefgh"
    ).read_bytes()
    for message, content in ("truncated", whole[:-30]), ("CRC", whole.replace(b"gh", b"hg")):
        (tmp_path / "m.zip").write_bytes(content)
        with pytest.raises(lb.FormatError, match=message):
            lb.load(tmp_path / "m.zip")


def test_unpacked_size_is_limited_however_it_is_reached(tmp_path, monkeypatch):
    document = in_a_row(*(resource(1000) for _ in range(3)))
    path = write_zip(tmp_path / "m.zip", document, r=bytes(8000))
    assert len(lb.load(path).parameters()) == 3
    for module, limit, most, message in [
        (archive, "MOST_DOCUMENT_BYTES", len(json.dumps(document)) - 1, "model.json has"),
        (archive, "MOST_UNPACKED_BYTES", 8000, "the unpacked zip has"),
        (tensors, "MOST_UNPACKED_BYTES", 20_000, "has 24,000 bytes"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(lb.FormatError, match=message):
            patch.setattr(module, limit, most)
            lb.load(path)
