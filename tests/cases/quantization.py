"""Rounding has no slope for finite differences to find, so each of these ends in integers."""

import numpy as np

from layerbook import layers as L
from tests.cases.case import Case

ROWS = 3, 5
BY_COLUMN = {"scale": np.float32([0.5, 0.03, 0.11, 1, 0.007]), "zero_point": [0, 3, -7, 100, -128]}


def quantized(*layers):
    back = L.QuantizationLayer(mode="Dequantize", scale=0.25, zero_point=1)
    return L.PipelineNetwork(layers=[*layers, back])


CASES = [
    Case(
        quantized(
            L.QuantizationLayer(dtype="int8", **BY_COLUMN),
            L.QuantizationLayer(mode="Quantize", scale=0.0371, zero_point=100),
        ),
        ROWS,
    ),
    Case(
        L.DAGNetwork(
            layers=[
                L.QuantizationLayer(mode="DynamicFake"),
                L.QuantizationLayer(name="again", mode="DynamicQuantize"),
                quantized().replace(name="back"),
            ],
            links={"back": ["again:0"]},
        ),
        ROWS,
        mixes_samples=True,
    ),
]
