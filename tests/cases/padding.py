from layerbook import layers as L
from tests.cases.case import Case

IMAGES = (2, 3, 4, 5)
TANH, SINE = L.ActivationLayer(mode="Tanh"), L.ActivationLayer(mode="Sin")

CASES = [
    *(
        Case(L.PaddingLayer(mode=mode, padding=[[1, 2], [11, -1]]), IMAGES)
        for mode in ("Constant", "Reflect", "Symmetric", "Edge", "Wrap")
    ),
    Case(L.PaddingLayer(size=(7, 3), value=1.5), IMAGES),
    Case(L.PaddingLayer(mode="Edge", multiple=4, align="Start", axis=(1, -1)), IMAGES),
    Case(L.PaddingLayer(multiple=(3, 4), remainder=(0, 3)), IMAGES),
    Case(L.PaddingLayer(mode="Reflect", window=(3, 5), stride=2), IMAGES),
    Case(L.PaddingLayer(mode="Symmetric", padding=[[6, 1], [-1, 7]], repeat=False), IMAGES),
    Case(L.CropLayer(multiple=(3, 2), remainder=(2, 0)), IMAGES),
    Case(L.CropLayer(size=(3, 2)), IMAGES),
    Case(L.CropLayer(align="End"), IMAGES, (2, 1, 2, 4)),
    Case(L.SwitchLayer(axis=3, modulus=3, ranges=[[0, 1]], layers=[TANH, SINE]), IMAGES),
    Case(L.SwitchLayer(mode="Fit", layers=[L.CropLayer(size=9), L.BiasLayer()]), IMAGES),
    Case(L.EachLayer(layer=SINE), IMAGES, (2, 3)),
    Case(L.FlatLayer(layer=L.ProductLayer()), (2, 1), IMAGES, (2, 60)),
    Case(L.ExpandLayer(rank=4), (2, 5)),
    Case(L.ExpandLayer(), (2, 4, 1), IMAGES),
    Case(L.StraightThroughLayer(layer=L.ActivationLayer(mode="Linear", offset=2)), IMAGES),
    Case(L.FilterBankLayer(filters=6, window=(3, 2), stride=(1, 2), padding=1), IMAGES),
]
