from layerbook import layers as L
from tests.cases.case import Case, Fixed

TOKENS = 3, 5, 8
PADDING = Fixed([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]])

CASES = [
    Case(L.AttentionLayer(heads=2, qkv=24, output=6, mask="Keys"), TOKENS, PADDING),
    Case(
        L.AttentionLayer(
            mode="Cross", heads=4, key_heads=2, query=16, key=8, value=4, rotary="Halves"
        ),
        TOKENS,
        (3, 7, 6),
    ),
    Case(
        L.AttentionLayer(mode="Separate", heads=None, causal=True, bias=True, cap=3.0, scale=0.3),
        (3, 2, 5, 4),
        (3, 2, 6, 4),
        (3, 2, 6, 3),
        (3, 1, 5, 6),
    ),
    Case(L.RotaryLayer(), TOKENS, (3, 5, 4), (3, 5, 4)),
    Case(L.RotaryLayer(mode="Interleaved"), TOKENS, (3, 1, 3), (3, 1, 3)),
]
