"""The one table of layer cases. Every check in test_layers.py runs on every row."""

from tests.cases import general, padding, pooling, resizing, types

FLOAT_CASES = [*pooling.CASES, *general.CASES, *padding.CASES, *resizing.CASES]
CASES = [*types.CASES, *FLOAT_CASES]
