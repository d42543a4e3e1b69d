from functools import partial

from layerbook import layers as L
from tests.cases.case import Case

IMAGES, GRID = (3, 2, 4, 5), (3, 3, 4, 2)

costly = partial(Case, many_kernels=True)

CASES = [
    costly(
        L.GridSampleLayer(mode="Nearest", outside="Reflection"), (3, 2, 3, 4, 5), (3, 2, 2, 2, 3)
    ),
    costly(L.GridSampleLayer(mode="Cubic", outside="Border", align_corners=True), IMAGES, GRID),
    costly(L.GridSampleLayer(), (3, 8, 4, 5), GRID),
    costly(L.AffineGridLayer(size=(3, 4)), (3, 2, 3)),
]
