from layerbook import layers as L
from tests.cases.case import Case

IMAGES = (2, 3, 4, 5)

CASES = [
    *(
        Case(L.PaddingLayer(mode=mode, padding=[[1, 2], [11, -1]]), IMAGES)
        for mode in ("Constant", "Reflect", "Symmetric", "Edge", "Wrap")
    ),
    Case(L.PaddingLayer(size=(7, 3), value=1.5), IMAGES),
    Case(L.PaddingLayer(mode="Edge", multiple=4, align="Start", axis=(1, -1)), IMAGES),
    Case(L.CropLayer(size=(3, 2)), IMAGES),
    Case(L.CropLayer(align="End"), IMAGES, (2, 1, 2, 4)),
]
