from layerbook import layers as L
from tests.cases.case import Case, Fixed
from tests.cases.types import as_floats

ROWS, PLACES = (3, 5), Fixed([[4, 0, 4], [1, -1, 1], [2, 2, 2]])
POINTS = Fixed([[2, -1], [0, 3], [2, 4]])


def top_k(**fields):
    """The values times their indices, since the checks need floats."""
    layers = [L.TopKLayer(name="top", **fields), L.ProductLayer(name="product")]
    return L.DAGNetwork(layers=layers, links={"product": ["top", "top:1"]})


CASES = [
    Case(L.GatherLayer(indices=[[4, 0], [-1, 1]]), ROWS),
    Case(as_floats(L.ArgMaxLayer()), ROWS),
    Case(as_floats(L.ArgMaxLayer(mode="Min", ties="Last", keep_axis=True)), ROWS),
    Case(top_k(k=2), ROWS),
    Case(top_k(mode="Min", axis=1), (3, 5, 2)),
    Case(L.CumulativeSumLayer(), ROWS),
    Case(L.CumulativeSumLayer(exclusive=True, reverse=True), (3, 4, 2)),
]
# These take integers.
INTEGER_CASES = [
    Case(L.EmbeddingLayer(entries=5, outputs=3), Fixed([[4, 0], [1, 1], [2, 4]])),
    Case(L.GatherLayer(mode="Elements"), ROWS, PLACES),
    Case(L.GatherLayer(mode="Points", batch_axes=1), (3, 3, 5, 2), POINTS),
    *(
        Case(L.ScatterLayer(reduction=r), ROWS, PLACES, (3, 3))
        for r in ("Replace", "Product", "Min")
    ),
    Case(L.ScatterLayer(mode="Points", reduction="Sum"), ROWS, POINTS, (3,), mixes_samples=True),
]
