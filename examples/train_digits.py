"""Trains the zoo's `digits` model, and writes it with a few sample images.

    python examples/train_digits.py [FOLDER]

Needs scikit-learn, for its copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0): 1,797 images of 8 x 8 cells.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import layerbook as lb
from layerbook import layers as L

ARCHITECTURE = L.PipelineNetwork(
    name="digits",
    input_shape=(1, 8, 8),
    description="Handwritten digits, light on dark, trained on data by E. Alpaydin and C. Kaynak",
    source="https://archive.ics.uci.edu/dataset/80/optical+recognition+of+handwritten+digits",
    licence="CC-BY-4.0",
    preprocessing=L.Preprocessing(resize=(8, 8), filter="Box", bands="Grey"),
    scores="Logits",
    labels=tuple("0123456789"),
    layers=[
        L.ConvolutionLayer(name="conv1", bands=16, window=3, padding=1, bias=False),
        L.BatchNormalizationLayer(name="norm1"),
        L.ActivationLayer(),
        L.ConvolutionLayer(name="conv2", bands=32, window=3, padding=1, bias=False),
        L.BatchNormalizationLayer(name="norm2"),
        L.ActivationLayer(),
        L.StochasticPoolingLayer(),
        L.ConvolutionLayer(name="conv3", bands=32, window=3, padding=1, activation="ReLU"),
        L.DropoutLayer(ratio=0.3),
        L.FullyConnectedLayer(name="classify", outputs=10),
    ],
)


def splits():
    """(images, labels) for training, and for the quarter that is held out. Pixels are 0 to 1."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    held_out, training = np.split(np.random.default_rng(0).permutation(len(images)), [450])
    return [(images[part], digits.target[part]) for part in (training, held_out)]


def train(images, labels):
    return lb.fit(ARCHITECTURE, images, labels, epochs=30, learning_rate=0.003, schedule="Cosine")


def accuracy(model, images, labels):
    return np.mean(model(images).argmax(axis=1) == labels)


def main(folder="."):
    training, (images, labels) = splits()
    model = train(*training)
    print(f"held-out accuracy: {accuracy(model, images, labels):.1%} of {len(labels)}")
    samples = Path(folder, "samples")
    samples.mkdir(parents=True, exist_ok=True)
    lb.save(model, Path(folder, "digits.json"))
    for digit, name in (3, "three"), (4, "four"), (7, "seven"):
        pixels = np.round(images[labels == digit][0, 0] * 255).astype(np.uint8)
        Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(samples / f"{name}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
