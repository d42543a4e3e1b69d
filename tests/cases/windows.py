from layerbook import layers as L
from tests.cases.case import Case, Fixed
from tests.cases.types import as_floats

IMAGES = 2, 2, 4, 5
MAXIMA = [[[1, 3, 3]], [[0, 5, 2]]]
COMPUTED = L.DAGNetwork(
    layers=[
        L.ParameterLayer(name="direction", shape=(3, 2, 2, 2)),
        L.ActivationLayer(name="weight", mode="Tanh"),
        L.ConvolutionLayer(name="conv", bands=3, window=2, weight_input=True, bias=True),
    ],
    links={"direction": [], "conv": ["input", "weight"]},
)

CASES = [
    Case(COMPUTED, IMAGES),
    Case(L.FoldLayer(size=(4, 5), window=(3, 2), stride=(1, 2), padding=1), (2, 12, 12)),
    Case(as_floats(L.ArgMaxPoolingLayer(column_major=True)), IMAGES),
    Case(as_floats(L.ArgMaxPoolingLayer(mode="Batch")), IMAGES, mixes_samples=True),
    Case(L.DeformableConvolutionLayer(bands=3, window=(2, 1)), IMAGES, (2, 4, 3, 5), (2, 2, 3, 5)),
]
# These take integers.
INTEGER_CASES = [
    Case(L.MaxUnpoolingLayer(size=6), (2, 1, 3), Fixed(MAXIMA)),
    Case(L.MaxUnpoolingLayer(mode="Batch", size=3), (2, 1, 3), Fixed(MAXIMA), mixes_samples=True),
    *(
        Case(layer, IMAGES, (2, 4), Fixed([1, 0]), positive=True, mixes_samples=True)
        for layer in (
            L.RegionAlignLayer(output_size=2),
            L.RegionAlignLayer(mode="Max", output_size=(3, 2)),
        )
    ),
]
