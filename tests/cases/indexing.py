from layerbook import layers as L
from tests.cases.case import Case, Fixed

# These take or give integers.
INTEGER_CASES = [
    Case(L.EmbeddingLayer(entries=5, outputs=3), Fixed([[4, 0], [1, 1], [2, 4]])),
]
