"""MindsEye documents, written as MindsEye writes them."""

import base64
import json
import uuid
import zipfile
from itertools import count

import numpy as np

from layerbook.serialization import mindseye

PACKAGE = "com.simiacryptus.mindseye."
_serial = count(1)


def new_id():
    return str(uuid.UUID(int=next(_serial)))


def layer(kind, **fields):
    plain = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in fields.items()}
    name = kind.rpartition(".")[2]
    return {"class": PACKAGE + kind, "id": new_id(), "isFrozen": False, "name": name} | plain


def java(kind, **fields):
    return layer(f"layers.java.{kind}", **fields)


def cudnn(kind, **fields):
    return layer(f"layers.cudnn.{kind}", **{"precision": "Double"} | fields)


def xy(**pairs):
    """Fields ending in Y and X, from (height, width) pairs."""
    return {stem + end: int(n) for stem, pair in pairs.items() for end, n in zip("YX", pair)}


def network(inputs, *nodes, labels=None):
    """Each node is (layer, *positions of its inputs), counting inputs first. The last is head."""
    ids = [new_id() for _ in range(inputs + len(nodes))]
    return layer(
        "network.PipelineNetwork",
        inputs=ids[:inputs],
        nodes={node: made["id"] for node, (made, *_) in zip(ids[inputs:], nodes)},
        layers={made["id"]: made for made, *_ in nodes},
        links={node: [ids[i] for i in taken] for node, (_, *taken) in zip(ids[inputs:], nodes)},
        labels={label: ids[i] for label, i in (labels or {}).items()},
        head=ids[-1],
    )


def in_a_row(*layers):
    return network(1, *((made, i) for i, made in enumerate(layers)))


def dense(weights, **fields):
    outputs, inputs = np.shape(weights)
    return java(
        "FullyConnectedLayer", inputDims=[inputs], outputDims=[outputs], weights=weights, **fields
    )


def encoded(length, precision, raw):
    return {"length": length, "precision": precision, "base64": base64.b64encode(raw).decode()}


def write_zip(path, document, method=zipfile.ZIP_DEFLATED, **resources):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in {"model.json": json.dumps(document), **resources}.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return path


read = mindseye.read_document
