from layerbook import layers as L
from tests.cases.case import Case

IMAGES = (2, 3, 4, 5)

CASES = [
    Case(L.ResizeLayer(scale=2), IMAGES),
    Case(L.ResizeLayer(size=(3, 8), alignment="HalfPixel", rounding="HalfDown"), IMAGES),
    Case(L.ResizeLayer(mode="Linear", scale=(2.5, 0.7)), IMAGES),
    Case(L.ResizeLayer(mode="Linear", size=50, alignment="Corners"), (2, 2, 9)),
]
