"""Repaints a photo in the style of another picture, with vgg16 (Gatys, Ecker and Bethge, 2016).

    python examples/style_transfer.py PHOTO OUTPUT [STYLE]

The change to the photo is the only weight that is trained. Without a STYLE, it is a mosaic.
"""

import sys

import numpy as np
from PIL import Image, ImageOps

import layerbook as lb
from layerbook import layers as L

STYLE_LAYERS, CONTENT_LAYER = ("0", "5", "10", "17"), "19"  # conv1_1 to conv4_1, and conv4_2


def repainted(photo, style, steps=300, style_weight=30):
    vgg = lb.load("vgg16")
    mean, std = (
        np.float32(x)[:, None, None] for x in (vgg.preprocessing.mean, vgg.preprocessing.std)
    )
    x, s = ((np.float32(p).transpose(2, 0, 1)[None] / 255 - mean) / std for p in (photo, style))

    features = vgg["features"].cut(CONTENT_LAYER).children()
    grams = {f"gram{name}": name for name in STYLE_LAYERS}
    network = L.DAGNetwork(
        layers=[
            L.BiasLayer(name="change", mode="Element", bias=np.zeros_like(x[0])),
            *(layer.replace(name=name, frozen=True) for name, layer in features),
            *(L.GramianLayer(name=name) for name in grams),
        ],
        links=grams,
        outputs=[CONTENT_LAYER, *grams],
    )
    targets = network(x)[0], *network(s)[1:]
    # Each loss is relative to the size of its target.
    weights = [w / np.mean(t**2) for w, t in zip([1, *[style_weight / len(grams)] * 4], targets)]
    options = {"learning_rate": 0.1, "schedule": "Cosine", "epochs": steps}
    trained = lb.fit(network, x, targets, loss="MeanSquare", loss_weights=weights, **options)
    pixels = ((x[0] + trained["change.bias"]) * std + mean).clip(0, 1) * 255
    return Image.fromarray(pixels.round().astype(np.uint8).transpose(1, 2, 0))


def mosaic(size):
    """Tiles of a few colours, with dark joints."""
    rng, (width, height) = np.random.default_rng(0), size
    centres = rng.random((width * height // 250, 2)) * (height, width)
    palette = np.array(
        [(20, 70, 140), (60, 150, 190), (240, 190, 60), (210, 90, 40), (245, 235, 210)]
    )
    colours, rows = rng.choice(palette, len(centres)), []
    for row in range(height):
        distances = np.hypot(row - centres[:, 0], np.arange(width)[:, None] - centres[:, 1])
        nearest, second = np.sort(distances)[:, :2].T
        rows.append(colours[distances.argmin(1)] * np.clip((second - nearest) / 3, 0.1, 1)[:, None])
    return Image.fromarray(np.uint8(rows))


def main(photo, output, style=None, side=384, steps=300):
    def opened(path):
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")

    photo = ImageOps.contain(opened(photo), (side, side))
    style = ImageOps.fit(opened(style), photo.size) if style else mosaic(photo.size)
    repainted(photo, style, steps).save(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
