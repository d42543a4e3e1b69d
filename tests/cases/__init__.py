"""The one table of layer cases. Every check in test_layers.py runs on every row."""

from tests.cases import (
    attention,
    functions,
    general,
    indexing,
    normalization,
    padding,
    pooling,
    quantization,
    recurrent,
    resizing,
    sampling,
    types,
    volumes,
    windows,
)

FLOAT_CASES = [
    *windows.CASES,
    *functions.CASES,
    *attention.CASES,
    *quantization.CASES,
    *volumes.CASES,
    *pooling.CASES,
    *general.CASES,
    *padding.CASES,
    *resizing.CASES,
    *normalization.CASES,
    *recurrent.CASES,
    *indexing.CASES,
    *sampling.CASES,
]
CASES = [
    *windows.INTEGER_CASES,
    *types.CASES,
    *indexing.INTEGER_CASES,
    *functions.INTEGER_CASES,
    *FLOAT_CASES,
]
