from layerbook import layers as L
from tests.cases.case import Case

IMAGES, GRID = (3, 2, 4, 5), (3, 3, 4, 2)


CASES = [
    Case(L.GridSampleLayer(mode="Nearest", outside="Reflection"), (3, 2, 3, 4, 5), (3, 2, 2, 2, 3)),
    Case(L.GridSampleLayer(mode="Cubic", outside="Border", align_corners=True), IMAGES, GRID),
    Case(L.GridSampleLayer(), (3, 8, 4, 5), GRID),
    Case(L.AffineGridLayer(size=(3, 4)), (3, 2, 3)),
]
