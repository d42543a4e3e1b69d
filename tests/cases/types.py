from layerbook import layers as L
from layerbook.layers.fields import choices
from tests.cases.case import Case

ROWS = 3, 5
WITH_ZEROS = L.EachLayer(layer=L.ActivationLayer(mode="ReLU"))


def as_floats(*layers):
    """The checks need floats, which any layer that does not keep integers gives."""
    return L.PipelineNetwork(layers=[*layers, L.ActivationLayer(mode="Identity")])


CASES = [
    *(Case(as_floats(L.CastLayer(dtype=name)), ROWS) for name in ("int32", "bool")),
    *(
        Case(as_floats(L.ComparisonLayer(mode=mode)), *[ROWS] * (1 if "Is" in mode else 2))
        for mode in choices(L.ComparisonLayer, "mode")
    ),
    *(
        Case(as_floats(WITH_ZEROS, L.LogicLayer(mode=mode)), *[ROWS] * (1 if mode == "Not" else 2))
        for mode in choices(L.LogicLayer, "mode")
    ),
    Case(as_floats(L.DetachLayer(), L.ActivationLayer(mode="Sign")), ROWS),
    Case(L.TriangleLayer(mode="Upper", diagonal=1), (2, 4, 5)),
    Case(L.TriangleLayer(mode="Lower"), (2, 4, 5)),
    *(Case(L.DivisionLayer(mode=mode), ROWS, ROWS) for mode in choices(L.DivisionLayer, "mode")),
]
