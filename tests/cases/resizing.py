from layerbook import layers as L
from tests.cases.case import Case

IMAGES = (2, 3, 4, 5)

CASES = [
    Case(L.ResizeLayer(scale=2), IMAGES),
    Case(L.ResizeLayer(size=(3, 8), alignment="HalfPixel", rounding="HalfDown"), IMAGES),
    Case(L.ResizeLayer(mode="Linear", scale=(2.5, 0.7)), IMAGES),
    Case(L.ResizeLayer(mode="Linear", size=50, alignment="Corners"), (2, 2, 9)),
    Case(L.ResizeLayer(mode="Linear"), IMAGES, (2, 1, 7, 9)),
    Case(L.ResizeLayer(mode="Linear", size=4, antialias=True, edges="Exclude"), (2, 2, 19, 11)),
    Case(L.ResizeLayer(mode="Linear", scale=1.7, alignment="HalfPixelCentred"), IMAGES),
    Case(L.ResizeLayer(mode="Linear", size=(1, 3), alignment="HalfPixelOrFirst"), IMAGES),
    Case(L.ResizeLayer(mode="Linear", size=6, region=[[0.1, 0.8], [-0.3, 1.2]], value=2), IMAGES),
    Case(L.ResizeLayer(mode="Cubic", size=9, fit="Inside"), IMAGES),
    Case(L.ResizeLayer(mode="Cubic", scale=0.6, antialias=True, coefficient=-0.5), (2, 2, 17)),
]
