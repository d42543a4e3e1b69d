from layerbook import layers as L
from tests.cases.case import Case

VOLUMES = 2, 3, 5, 4, 6

CASES = [
    Case(L.ConvolutionLayer(bands=4, window=(3, 2, 3), stride=(2, 1, 1), padding=1), VOLUMES),
    Case(L.ConvolutionLayer(bands=6, window=2, dilation=2, groups=3, activation="ReLU"), VOLUMES),
    Case(L.TransposedConvolutionLayer(bands=2, window=3, stride=2, padding=1), VOLUMES),
    Case(L.PoolingLayer(window=3, stride=2, padding=1, ceil=True), VOLUMES),
    Case(L.PoolingLayer(mode="Avg", window=3, stride=(2, 1, 2), padding="SameUpper"), VOLUMES),
    Case(L.BandReducerLayer(), VOLUMES),
    Case(L.StochasticPoolingLayer(), VOLUMES, training=True),
    Case(L.FractionalMaxPoolingLayer(output_size=(3, 2, 4)), VOLUMES),
    Case(L.UnpoolingLayer(), (2, 3, 2, 2, 3), VOLUMES),
    Case(L.ResizeLayer(mode="Linear", scale=(2, 0.5, 1.5)), VOLUMES),
]
