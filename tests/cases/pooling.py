from layerbook import layers as L
from tests.cases.case import Case, Fixed

IMAGES, SIGNALS = (2, 3, 7, 9), (3, 2, 37)
MODES = "Max", "Avg", "Sum", "MaxAbs", "Lp"

CASES = [
    *(Case(L.PoolingLayer(mode=mode), IMAGES) for mode in MODES),
    *(Case(L.BandReducerLayer(mode=mode), IMAGES) for mode in MODES),
    Case(L.BandReducerLayer(mode="Lp", p=3), SIGNALS),
    Case(L.PoolingLayer(window=3, stride=2, padding=1, ceil=True), (2, 2, 6, 70)),
    Case(L.PoolingLayer(window=(2, 3), stride=(1, 2), dilation=2, padding=1), IMAGES),
    Case(L.PoolingLayer(window=5, stride=4, padding=[[1, 2]]), (2, 2, 150)),
    Case(L.PoolingLayer(mode="Avg", window=3, stride=1, padding="SameLower"), IMAGES),
    Case(L.PoolingLayer(mode="Avg", window=3, padding=1, ceil=True, count_padding=True), IMAGES),
    Case(L.PoolingLayer(mode="Avg", window=3, stride=2, dilation=3, padding=2), SIGNALS),
    Case(L.PoolingLayer(mode="Lp", p=1.5, window=(3, 2), padding="SameUpper"), IMAGES),
    Case(L.AdaptivePoolingLayer(output_size=(3, 4)), IMAGES),
    Case(L.AdaptivePoolingLayer(mode="Avg", output_size=(9, 2)), IMAGES),
    Case(L.AdaptivePoolingLayer(mode="Avg", output_size=1), SIGNALS),
    *(
        Case(L.StochasticPoolingLayer(mode=mode, **fields), IMAGES, training=training)
        for mode, fields in [
            ("Positive", {}),
            ("Abs", {"window": (3, 2), "stride": (2, 1)}),
            ("Positive", {"depool": True}),
        ]
        for training in (False, True)
    ),
    Case(L.StochasticPoolingLayer(window=3), SIGNALS, training=True),
    Case(L.FractionalMaxPoolingLayer(output_size=(4, 6), seed=3), IMAGES),
    Case(L.FractionalMaxPoolingLayer(window=(3, 2), output_ratio=0.7), IMAGES, training=True),
    Case(L.FractionalMaxPoolingLayer(output_ratio=(0.5, 0.3)), (2, 6, 80), mixes_samples=True),
    Case(L.MeanPoolingLayer(), (3, 5)),
    Case(L.MeanPoolingLayer(axis=0), (3, 5), mixes_samples=True),
    Case(L.MeanPoolingLayer(axis=1), (3, 5, 4), Fixed([5, 1, 3])),
    Case(L.MeanPoolingLayer(axis=-1), SIGNALS, Fixed([37, 20, 2])),
    Case(L.UnpoolingLayer(), (2, 3, 3, 4), IMAGES),
    Case(L.UnpoolingLayer(window=3, stride=2), (2, 3, 3, 4), IMAGES),
    Case(L.UnpoolingLayer(mode="Avg", window=3, stride=2), (3, 2, 18), SIGNALS),
    Case(L.DropoutLayer(), IMAGES),
    *(
        Case(L.DropoutLayer(mode=mode, ratio=0.3), IMAGES, training=True)
        for mode in ("Element", "Band", "Shared")
    ),
]
