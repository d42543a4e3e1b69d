from layerbook import layers as L
from tests.cases.case import Case

IMAGES = 3, 4, 4, 6

CASES = [
    Case(L.RMSNormalizationLayer(), (3, 5)),
    Case(L.GroupNormalizationLayer(groups=2), IMAGES),
    Case(L.InstanceNormalizationLayer(), IMAGES),
    Case(L.PixelShuffleLayer(factor=2), IMAGES),
    Case(L.PixelShuffleLayer(mode="Unshuffle", factor=2, order="PixelsFirst"), IMAGES),
]
