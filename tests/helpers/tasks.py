"""Small models for each task, whose right answers can be worked out by hand."""

import json

import numpy as np
from PIL import Image

import layerbook as lb
from layerbook import layers as L
from layerbook.layers.signature import Port, Signature

WORDS = ["[PAD]", "[UNK]", "[CLS]", "good", "bad", "film", "café", ","]
DEFINITION = json.dumps(
    {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", 2],
            "sep": ["[CLS]", 2],
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
)


def signature(requires=(), **inputs):
    ports = [Port(name=name, dtype=dtype, shape=shape) for name, (dtype, *shape) in inputs.items()]
    return Signature(inputs=ports, requires=requires)


def words(*after, padding="Masked", length="T", **fields):
    """Gives each token as a one-hot vector, whatever its mask."""
    port = "int64", "N", length
    return L.DAGNetwork(
        signature=signature(["T <= 40"] * (length == "T"), input_ids=port, attention_mask=port),
        tokenizer=L.Tokenizer(definition=DEFINITION, padding=padding),
        layers=[
            L.EmbeddingLayer(
                name="one_hot", entries=8, outputs=8, weight=np.eye(8, dtype=np.float32)
            ),
            *after,
        ],
        links={"one_hot": ["input_ids"]},
        **fields,
    )


SHARES = words(task=lb.tasks.Embed(unit_length=False))


def shares(*tokens):
    """What SHARES gives for a text of these words."""
    ids = [2, *map(WORDS.index, tokens), 2]
    return np.bincount(ids, minlength=8) / len(ids)


def fixed_outputs(size=(40, 80), **outputs):
    """Gives these arrays for any image."""
    layers = [
        L.ReductionLayer(mode="Avg", axis=(1, 2, 3), keep_axes=False),
        L.ReshapeLayer(name="zero", shape=(0, 1, 1), alpha=0.0),
    ]
    for name, y in outputs.items():
        layers += [
            L.ConstantLayer(name=f"{name}_value", value=np.float32(y)),
            L.SumLayer(name=name),
        ]
    links = {name: ["zero", f"{name}_value"] for name in outputs}
    return L.DAGNetwork(input_shape=(3, *size), layers=layers, links=links, outputs=[*outputs])


class Finder(lb.Layer):
    """Gives the box around an image's red pixels, as YOLO would."""

    def lower(self, scope, x):
        ops = lb.ops
        red = ops.cast(x[:, 0] - x[:, 1] > 0.5, x.dtype)
        parts = []
        for axis in 1, 2:
            inside = ops.reduce("Max", red, (axis,)).reshape((x.shape[0], -1))
            places = ops.constant(np.arange(inside.shape[1], dtype=x.dtype) + 0.5)
            length = ops.reduce("Sum", inside, (1,))
            parts.append((ops.reduce("Sum", inside * places, (1,)) / length, length))
        (left, width), (top, height) = parts
        rows = [y.reshape((-1, 1, 1)) for y in (left, top, width, height, width * 0 + 0.9)]
        return ops.concat(rows, 1)


def phone_photo(path, box, size=(300, 200), orientation=1):
    """Blue, with a red box, stored so that this orientation turns it upright."""
    photo = Image.new("RGB", size, "blue")
    photo.paste("red", box)
    turns = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # Pillow's numbers for the way back
    (exif := Image.Exif())[274] = orientation
    stored = photo.transpose(Image.Transpose(turns[orientation])) if orientation > 1 else photo
    stored.save(path, exif=exif)
    return photo


PASSING = L.PipelineNetwork(
    input_shape=(3, None, None), layers=[L.ActivationLayer(mode="Identity")]
)
